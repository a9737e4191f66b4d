"""Prompts that are known at the start, run through the scheduler in the caller's thread."""

import itertools
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from typing import Any

from specjax.decode import State
from specjax.errors import ModelError, SpecjaxError
from specjax.generation import cache
from specjax.generation.completion import Piece
from specjax.generation.decoding import Decoding, Shapes
from specjax.generation.request import Request
from specjax.generation.scheduler import REMEDY, Scheduler
from specjax.generation.sharing import agree_on_requests
from specjax.machine import allocating
from specjax.models import Model, as_target
from specjax.sampling.values import check_whole

Failures = dict[int, SpecjaxError]

ROUNDS = 16
"""Rounds between returns to Python, which is when Ctrl-C is heard: a few seconds on a CPU."""
_GPU_ROUNDS = 64
"""Under a second for an 8B pair on an H100, where each return costs half of a plain round."""


class Job:
    """Making one checks its input; `run` does the work."""

    def __init__(
        self,
        target: Model,
        requests: Sequence[Request],
        batch_size: int,
        settings: Mapping[str, Any],
    ) -> None:
        check_whole("batch_size", batch_size, least=1)
        hosts = as_target(target).placement.hosts
        size = min(hosts.first(int, batch_size), len(requests))
        self._requests = agree_on_requests(hosts, requests)
        self._decoding = decoding = Decoding.of(target, settings)
        self._size = decoding.rows(size)
        self._shapes = Shapes.of(self._requests, decoding.target) if requests else None
        self._cache = settings.get("cache") if decoding.target.rewinds else None
        self._scheduler: Scheduler | None = None
        hosts.require_alike("drafts, verifiers, num_draft or tree", decoding.outline)

    @property
    def state(self) -> State | None:
        """The batch while `run` waits at a piece. The row of a last piece still holds its text."""
        return self._scheduler.state if self._scheduler else None

    def run(
        self, rounds: int | None = None, skip: Container[int] = (), failures: Failures | None = None
    ) -> Generator[tuple[int, Piece]]:
        """Yields each prompt's index and its new piece, at least every `rounds` rounds.

        Given `failures`, a prompt that fails by its own fault is put there, and the others go on.
        """
        waiting = {i: request for i, request in enumerate(self._requests) if i not in skip}
        if not waiting:
            return
        decoding, size = self._decoding, self._size
        rounds = rounds or (_GPU_ROUNDS if decoding.target.placement.platform == "gpu" else ROUNDS)
        loan = cache.Loan(self._cache or cache.PromptCache(), (decoding.target, decoding.drafter))
        self._scheduler = scheduler = Scheduler(
            decoding,
            size,
            self._shapes,
            earlier=loan.take(size),
            shares=self._shares(),
            streams=rounds == 1,
        )
        scheduler.waiting |= waiting
        try:
            with allocating(f"decoding a batch of {size}", REMEDY):
                yield from _pieces(scheduler, rounds, failures)
        finally:
            self._scheduler = None
            if self._cache:
                loan.give_back(scheduler.state)

    def _shares(self) -> bool:
        """Between devices a prefix must travel, which pays only for a whole prompt."""
        if self._cache or self._decoding.target.placement.ways("batch") == 1:
            return True
        pairs = itertools.pairwise(request.tokens.tobytes() for request in self._requests)
        return any(one == other for one, other in pairs)


def _pieces(
    scheduler: Scheduler, rounds: int, failures: Failures | None
) -> Iterator[tuple[int, Piece]]:
    while scheduler.waiting or scheduler.running:
        for index, outcome in scheduler.step(rounds):
            if isinstance(outcome, Piece):
                yield index, outcome
            elif failures is None or isinstance(outcome, ModelError):
                raise outcome
            else:
                failures[index] = outcome
