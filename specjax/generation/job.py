"""Any number of prompts through a fixed number of slots."""

from collections import deque
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import jax
import numpy as np

from specjax import draft, verify
from specjax.decode.parts import check_pytrees
from specjax.errors import NumericalError, OptionError
from specjax.generation import cache
from specjax.generation.calibration import most_drafts
from specjax.generation.capacity import capacity_for
from specjax.generation.completion import Piece
from specjax.generation.request import Request
from specjax.generation.row import Clock, Row
from specjax.generation.settings import is_automatic
from specjax.generation.sharing import agreed
from specjax.generation.slots import Slots
from specjax.hosts import Hosts
from specjax.mesh import mesh_of, ways
from specjax.models import Model
from specjax.placement import platform_of
from specjax.sampling import Options
from specjax.sampling.grammar import table_size
from specjax.sampling.options import stack
from specjax.sampling.values import is_whole

Failures = dict[int, NumericalError]

ROUNDS = 16
"""Between returns to Python, which is when Ctrl-C is heard."""


class Job:
    """Making one checks its input; `run` does the work."""

    def __init__(
        self,
        target: Model,
        requests: Sequence[Request],
        batch_size: int,
        settings: Mapping[str, Any],
    ) -> None:
        check_batch_size(batch_size)
        hosts, parts = Hosts.of(mesh_of(target)), ways(mesh_of(target), "batch")
        size = min(hosts.first(int, batch_size), len(requests))
        self._size = size + -size % parts if size > 1 else size
        self._requests = agreed(hosts, requests)
        self._target, self._cache = target, settings.get("cache")
        self._drafter = draft.drafter(settings.get("draft"), target)
        self._automatic = is_automatic(settings) and self._drafter is not None
        self._verifier = verify.verifier(settings.get("verifier", "block"))
        check_pytrees(target=target, draft=self._drafter, verifier=self._verifier)
        hosts.require_alike("drafts, verifiers or num_draft", self._outline)

    def _outline(self) -> tuple[Any, ...]:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(self._drafter)]
        rule = getattr(getattr(self._verifier, "judge", None), "__name__", None)
        kinds = [type(part).__name__ for part in (self._drafter, self._verifier)]
        return shapes, kinds, rule, self._automatic

    def run(
        self, rounds: int = ROUNDS, skip: Container[int] = (), failures: Failures | None = None
    ) -> Generator[tuple[int, Piece]]:
        """Yields each prompt's index and its new piece, at least every `rounds` rounds.

        Given `failures`, a row that meets NaN is put there, and the others go on.
        """
        waiting = deque(index for index in range(len(self._requests)) if index not in skip)
        if not waiting:
            return
        table = stack([request.options for request in self._requests])
        if self._automatic:
            table = replace(table, num_draft=most_drafts(self._size, platform_of(self._target)))
        models = self._target, self._drafter
        earlier = cache.take(self._cache, models) if self._cache else None
        capacity = capacity_for(self._target, self._requests)
        shapes = _select(table, np.zeros(self._size, int))
        sizes = capacity, table_size([request.automaton for request in self._requests])
        slots = Slots(*models, self._verifier, shapes, *sizes, earlier, self._automatic)
        try:
            yield from self._decode(slots, table, waiting, rounds, failures)
        finally:
            if self._cache:
                cache.keep(self._cache, models, slots.state)

    def _decode(
        self,
        slots: Slots,
        table: Options,
        waiting: deque[int],
        rounds: int,
        failures: Failures | None,
    ) -> Iterator[tuple[int, Piece]]:
        rows: dict[int, Row] = {}
        while waiting or rows:
            free = [slot for slot in range(self._size) if slot not in rows][: len(waiting)]
            rows |= {slot: self._start(slots, slot, waiting.popleft()) for slot in free}
            held = np.array(
                [rows[slot].index if slot in rows else -1 for slot in range(self._size)]
            )
            # One round times a first token, and lets no row run past a stop string.
            brief = free or any(self._requests[row.index].stop for row in rows.values())
            start = perf_counter()
            state = slots.advance(_select(table, held), 1 if brief else rounds)
            end = perf_counter()
            for slot, row in list(rows.items()):
                row.clock.add(start, end)
                try:
                    piece = row.update(state, slot, slots.tops)
                except NumericalError as error:
                    if failures is None:
                        raise
                    failures[rows.pop(slot).index] = error
                    continue
                if piece.completion:
                    del rows[slot]
                yield row.index, piece

    def _start(self, slots: Slots, slot: int, index: int) -> Row:
        request, clock = self._requests[index], Clock(perf_counter(), slots.compile_seconds)
        known = cache.known_tokens(slots.state, request.tokens) if self._cache else 0
        slots.fill(slot, request, known)
        lossy = self._drafter is not None and not self._verifier.exact
        untold = {"distance": None} if lossy and not hasattr(self._verifier, "emitted") else {}
        tokenizer = getattr(self._target, "tokenizer", None)
        return Row(index, request, tokenizer, clock, cached_tokens=known, lossy=lossy, **untold)


def check_batch_size(batch_size: int) -> None:
    if not is_whole(batch_size) or batch_size < 1:
        raise OptionError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")


def _select(table: Options, held: np.ndarray) -> Options:
    """The options of the request in each slot. An idle slot, -1, has no budget, which ends a row
    that a stop string ended on the host."""
    options = jax.tree.map(lambda column: column[held], table)
    return replace(options, max_new_tokens=np.where(held < 0, 0, options.max_new_tokens))
