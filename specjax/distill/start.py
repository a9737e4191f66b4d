"""Where training starts: the latest checkpoint, or the draft, cut and trimmed as was asked."""

from typing import Any

import jax
import jax.numpy as jnp

from specjax.distill import step, surgery
from specjax.distill.checkpoints import Checkpoints, Progress
from specjax.distill.data.corpus import Corpus
from specjax.distill.display import Display
from specjax.distill.folder import RECORD, Folder
from specjax.distill.student import Student, master_weights
from specjax.errors import StorageError
from specjax.mesh import put, state_specs
from specjax.models import Pretrained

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
    checkpoints: Checkpoints, corpus: Corpus, draft: Pretrained, shards: int, display: Display
) -> tuple[step.TrainState, Progress]:
    settings, target = corpus.settings, corpus.target.description

    def enrol(model: Pretrained, kept: Any) -> Student:
        return Student(master_weights(model, target.vocab_size), kept)

    kept = None
    if draft.shortlist is not None:  # a draft that was trimmed stays so
        kept = draft.shortlist.tokens[draft.shortlist.tokens < target.vocab_size]
    if (saved := checkpoints.latest()) is not None:
        display.say(f"Resuming from step {saved}.")
        kept = jnp.zeros(settings.vocab, jnp.int32) if settings.vocab else kept
        return checkpoints.restore(step.start.eval_shape(jax.eval_shape(enrol, draft, kept)))
    if settings.vocab:
        samples = (s for i in range(min(shards, _VOCAB_SHARDS)) for s in corpus.shard(i).samples)
        kept = jnp.asarray(
            surgery.choose_tokens(map(corpus.scored, samples), settings.vocab, target)
        )
    student, mesh = enrol(draft, kept), corpus.target.mesh
    return step.start(put(mesh, student, mesh and state_specs(mesh, student)), mesh), Progress()
