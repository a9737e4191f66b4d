"""Where training starts: the latest checkpoint, or the draft, cut and trimmed as was asked."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax.distill import head, step, surgery
from specjax.distill.checkpoints import Checkpoints, Progress
from specjax.distill.data import responses
from specjax.distill.data.corpus import Corpus
from specjax.distill.display import Display
from specjax.distill.folder import RECORD, Folder
from specjax.distill.student import Student, master_weights
from specjax.errors import StorageError
from specjax.mesh import state_specs
from specjax.models import Pretrained
from specjax.models.heads import Head

_VOCAB_SHARDS = 32


def cut(folder: Folder, corpus: Corpus, draft: Pretrained, display: Display) -> Pretrained:
    """The choice is recorded, since layers differ in their windows as well as their weights."""
    if (count := corpus.settings.layers) is None:
        return draft
    if "layers" not in folder.record:
        display.say(f"Choosing {count} of {draft.config.layers} layers.")
        folder.save(layers=surgery.choose_layers(draft, count, corpus.shard(0).samples))
    kept = folder.record["layers"]
    known = isinstance(kept, list) and all(type(i) is int for i in kept)
    if not known or len(kept) != count or not set(kept) <= set(range(draft.config.layers)):
        raise StorageError(f"The list of layers in {folder.path / RECORD} is damaged. Restore it.")
    return surgery.select_layers(draft, kept)


def starting_point(
    checkpoints: Checkpoints, corpus: Corpus, draft: Any, shards: int, display: Display
) -> tuple[step.TrainState, Progress]:
    target, mesh, saved = corpus.target, corpus.target.mesh, checkpoints.latest()
    new_head = isinstance(draft, Head) and not draft.description.folders
    count, kept = len(draft.tokens) if new_head else corpus.settings.vocab, None
    if count and saved is None:
        shown = (s for i in range(min(shards, _VOCAB_SHARDS)) for s in corpus.shard(i).samples)
        scored = (responses.score(target, sample, corpus.settings) for sample in shown)
        kept = surgery.choose_tokens(scored, count, target.description)
    elif count:
        kept = np.zeros(count, np.int32)
    if isinstance(draft, Head):
        student = head.enrol(draft, target, kept)
    else:
        student = _enrol(draft, target.vocab_size, kept)
    if saved is None:
        return step.start(
            target.placement.put(student, mesh and state_specs(mesh, student)), mesh
        ), Progress()
    display.say(f"Resuming from step {saved}.")
    shapes = step.start.eval_shape(student)
    del student
    return checkpoints.restore(shapes)


def _enrol(draft: Pretrained, vocab_size: int, kept: Any) -> Student:
    if kept is None and draft.shortlist is not None:  # a draft that was trimmed stays so
        kept = draft.shortlist.tokens[draft.shortlist.tokens < vocab_size]
    return Student(master_weights(draft, vocab_size), None if kept is None else jnp.asarray(kept))
