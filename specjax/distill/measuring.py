"""Measures a draft's acceptance on the held-out prompts, as the decoder would run it."""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from specjax.distill.data.corpus import Corpus
from specjax.distill.data.packing import Batch, pack
from specjax.distill.data.responses import options_for
from specjax.distill.objective import Labels, Objective, compare_logits
from specjax.distill.students import Student
from specjax.draft.pairing import respelling_for
from specjax.generation.api import checked_job
from specjax.generation.completion import Piece
from specjax.generation.reading import read_texts
from specjax.models import Head, Pretrained
from specjax.ops import Block

LEAST_DRAFTS = 300
"""Decoding is never cut short before so many rounds of a row, each with a verified draft. They
give a standard error of at most 0.03."""


class Measurement(NamedTuple):
    counts: Float[np.ndarray, "prompts 2"]
    """For each prompt, the expected number of accepted drafts and the number that were judged."""
    slots: list[float]
    """For a head, the share of the verified drafts that were accepted in each slot."""
    is_whole: bool = True

    @property
    def alpha(self) -> float:
        return alpha_of(self.counts)


def alpha_of(counts: np.ndarray) -> float:
    accepted, judged = counts.sum(0)
    return min(1.0, float(accepted / max(1, judged)))


def measure(
    corpus: Corpus, student: Student, draft: Pretrained | Head, deadline: float = math.inf
) -> Measurement:
    """A model is compared with the scores that exist already.

    A head's slots need the decoder, and so does a model that has another tokenizer.
    """
    with corpus.store.stages("measuring"):
        if isinstance(draft, Head) or respelling_for(student.target, draft):
            return _by_decoding(corpus, draft, deadline)
        return corpus.store.agreed(_by_scores(corpus, draft))


def _by_scores(corpus: Corpus, draft: Pretrained) -> Measurement:
    """One pass of the draft over the target's responses. The target does no work."""
    settings, samples = corpus.settings, corpus.scored(corpus.held_out().samples)
    objective = Objective(draft.config, draft.placement, "kl", float(settings.temperature))
    read = functools.partial(_acceptance, objective, corpus.target.vocab_size)
    packed = (pack([[s._replace(features=None)]], len(s.tokens) - 1) for s in samples)
    rows = [jax.tree.map(lambda x: x[0], batch) for batch in packed]
    labels = [(row, sample.tokens[1:]) for row, sample in zip(rows, samples, strict=True)]
    found = read_texts(
        draft,
        read,
        [row.tokens for row in rows],
        labels,
        settings.batch_size,
        settings.sequence_length,
    )
    counts = [(x.sum(), row.response.sum()) for x, row in zip(found, rows, strict=True)]
    return Measurement(np.nan_to_num(np.array(counts, np.float64)), [])


@jax.jit(static_argnames=("objective", "vocab"), donate_argnames="cache")
def _acceptance(
    objective: Objective,
    vocab: int,
    draft: Pretrained,
    block: Block,
    cache: PyTree,
    given: tuple[Batch, Int[Array, "rows length"]],
) -> tuple[Array, PyTree]:
    """A draft's vocabulary may be padded otherwise than the target's, which has `vocab` tokens."""
    (batch, following), (kept, head) = given, draft.shortlist or (None, None)
    logits, _, cache = draft.read_block(block, cache, head=head)
    logits, labels = logits[..., :vocab], Labels.of(batch, kept)
    labels = labels._replace(
        columns=jnp.where(labels.columns < logits.shape[-1], labels.columns, -1),
        written=batch.top_tokens == following[..., None],
    )
    return jax.vmap(functools.partial(_unbiased_alpha, objective))(logits, labels), cache


def _unbiased_alpha(
    objective: Objective, logits: Float[Array, "positions vocab"], labels: Labels
) -> Float[Array, " positions"]:
    """An estimate of sum(min(p, q)), at positions whose tokens the target sampled.

    The sum is exact over all the top tokens but the last. Over the others it is the expectation,
    under p, of min(1, q / p), so the sampled token stands for them if it is one of them.
    """
    response, columns, log_p, written, _ = labels
    log_q = jnp.take_along_axis(
        jax.nn.log_softmax(logits / (objective.temperature or 1)), columns, -1
    )
    shared = jnp.where(response[:, None] & (columns >= 0), jnp.exp(jnp.minimum(log_p, log_q)), 0)
    accepted = compare_logits(objective, logits, labels).accepted
    return shared[:, :-1].sum(-1) + jnp.where(written[:, :-1].any(-1), 0, accepted)


def _by_decoding(corpus: Corpus, draft: Pretrained | Head, deadline: float) -> Measurement:
    """Drafts the slots that were trained, under the verifier that the training assumes.

    It stops early at `deadline`, a second of the run, and then counts the drafts accepted so far.
    """
    k, size = corpus.settings.unroll, len(corpus.held_out().samples)
    pieces = _decode(corpus, {"draft": draft, "num_draft": k, "verifier": "rejection"}, deadline)
    prompt, accepted, drafted = np.array([(i, p.accepted, p.drafted) for i, p in pieces]).T
    slots = np.arange(k)[:, None]
    verified, kept = (slots <= accepted) & (slots < drafted), slots < accepted
    counts = np.stack([np.bincount(prompt, x.sum(0), size) for x in (kept, verified)], 1)
    finished = {i: piece.completion.stats for i, piece in pieces if piece.completion}
    for index, stats in finished.items():  # the overlap varies less than what was kept
        counts[index] = stats.overlap, stats.judged
    shares = kept.sum(1) / verified.sum(1).clip(1)
    return Measurement(counts, shares.tolist(), len(finished) == size)


def _decode(corpus: Corpus, options: dict[str, object], deadline: float) -> list[tuple[int, Piece]]:
    """What each round added to each prompt."""
    store, size = corpus.store, corpus.settings.writing_batch_size
    prompts = [sample.prompt for sample in corpus.held_out().samples]
    options = options | options_for(prompts, corpus.settings) | {"seed": 1}
    job, pieces = checked_job(corpus.target, prompts, size, options), []
    with contextlib.closing(job.run(rounds=1)) as running:
        for piece in running:
            pieces.append(piece)
            may_stop = (
                deadline < math.inf and len(pieces) >= LEAST_DRAFTS and not len(pieces) % size
            )
            if may_stop and store.agreed(store.seconds > deadline):
                break
    return pieces
