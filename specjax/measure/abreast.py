"""Ways of decoding that take turns every few rounds, so that a slow spell falls on all alike."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from specjax.generation.api import checked_job
from specjax.generation.completion import Stats
from specjax.models import Model

_ROUNDS = 4


def abreast(
    target: Model, prompts: Sequence[Any], ways: Mapping[Any, Mapping[str, Any]]
) -> Iterator[tuple[Hashable, Stats]]:
    """Completes the prompts as one batch in each way. The furthest behind goes next."""
    running = {
        name: checked_job(target, prompts, len(prompts), options).run(_ROUNDS)
        for name, options in ways.items()
    }
    written = dict.fromkeys(ways, 0)
    while running:
        name = min(running, key=written.__getitem__)
        _, piece = next(running[name], (None, None))
        if piece is None:
            del running[name]
            continue
        written[name] += len(piece.tokens)
        if piece.completion:
            yield name, piece.completion.stats
