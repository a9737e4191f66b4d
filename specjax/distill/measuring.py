"""A draft's acceptance in the real decoder, on the held-out prompts."""

from typing import Any, NamedTuple

import numpy as np

from specjax.distill.data.corpus import Corpus
from specjax.distill.data.responses import options_for
from specjax.generation.api import checked_job
from specjax.generation.completion import total


class Decoded(NamedTuple):
    alpha: float
    slots: list[float]
    """In each slot, the share that was kept of the drafts that were judged."""


def decode(corpus: Corpus, draft: Any) -> Decoded:
    """A head drafts as many slots as it trains, and so with the verifier that training assumes."""
    settings = corpus.settings
    asked: Any = [sample.tokens[: sample.start] for sample in corpus.held_out().samples]
    options = options_for(asked, settings) | {"draft": draft, "num_draft": 2, "seed": 1}
    if draft.description.is_head:
        options |= {"num_draft": settings.unroll, "verifier": "rejection"}
    job = checked_job(corpus.target, asked, settings.slots, options)
    pieces = [piece for _, piece in job.run(rounds=1)]
    alpha = total(piece.completion.stats for piece in pieces if piece.completion).alpha
    accepted, drafted = np.array([(piece.accepted, piece.drafted) for piece in pieces]).T
    slots = np.arange(options["num_draft"])[:, None]
    judged = ((slots <= accepted) & (slots < drafted)).sum(1)
    return Decoded(alpha or 0.0, ((slots < accepted).sum(1) / judged.clip(1)).tolist())
