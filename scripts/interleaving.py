"""Timings in which the things compared take turns, so that a slow spell falls on all alike."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from specjax import Model, Stats
from specjax.generation.api import checked_job
from specjax.generation.request import Prompt

_ROUNDS_PER_TURN = 4
"""Few enough that a turn is short next to a change in the machine's speed."""


def interleaved_timing(
    target: Model, prompts: Sequence[Prompt], variants: Mapping[Hashable, Mapping[str, Any]]
) -> Iterator[tuple[Hashable, Stats]]:
    """Completes the prompts as one batch under each variant's options, a few rounds at a time.

    The variant that has written the fewest tokens goes next. Yields a variant's name and the
    stats of each completion as it ends.
    """
    running = {
        name: checked_job(target, prompts, len(prompts), options).run(_ROUNDS_PER_TURN)
        for name, options in variants.items()
    }
    written = dict.fromkeys(variants, 0)
    while running:
        name = min(running, key=written.__getitem__)
        _, piece = next(running[name], (None, None))
        if piece is None:
            del running[name]
            continue
        written[name] += len(piece.tokens)
        if piece.completion:
            yield name, piece.completion.stats
