"""Any number of prompts through a fixed number of slots."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import jax
import numpy as np

from specjax import draft, verify
from specjax.decode.parts import check_pytrees, check_target
from specjax.errors import OptionError
from specjax.generation.completion import Piece
from specjax.generation.request import Prompt, prepare
from specjax.generation.row import Row
from specjax.generation.slots import Slots, capacity_for
from specjax.models import Model
from specjax.sampling.options import is_whole, stack


class Job:
    """Making one checks its input; `run` does the work."""

    def __init__(
        self, target: Model, prompts: Sequence[Prompt], batch_size: int, settings: Mapping[str, Any]
    ) -> None:
        check_target(target)
        if not is_whole(batch_size) or batch_size < 1:
            raise OptionError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")
        self._requests = prepare(target, prompts, settings)
        self._size = min(int(batch_size), len(prompts))
        self._target = target
        self._drafter = draft.drafter(settings.get("draft"), target)
        self._verifier = verify.verifier(settings.get("verifier", "block"))
        check_pytrees(target=target, draft=self._drafter, verifier=self._verifier)

    def run(self, rounds: int) -> Iterator[tuple[int, Piece]]:
        """Yields each prompt's index and its new piece, at least every `rounds` rounds."""
        if not self._requests:
            return
        table = stack([request.options for request in self._requests])
        held = np.arange(self._size)  # the request in each slot

        def options() -> Any:
            return jax.tree.map(lambda column: column[held], table)

        capacity = capacity_for(self._target, self._requests)
        slots = Slots(self._target, self._drafter, self._verifier, options(), capacity)
        tokenizer = getattr(self._target, "tokenizer", None)
        waiting, rows = deque(range(len(self._requests))), dict[int, Row]()
        while waiting or rows:
            free = [slot for slot in range(self._size) if slot not in rows][: len(waiting)]
            for slot in free:
                held[slot] = index = waiting.popleft()
                rows[slot] = Row(index, tokenizer, perf_counter(), slots.compile_seconds)
                slots.fill(slot, self._requests[index])
            start = perf_counter()
            state = slots.advance(options(), 1 if free else rounds)  # one round times a first token
            end = perf_counter()
            for slot, row in list(rows.items()):
                piece = row.update(state, slot, start, end)
                if piece.completion:
                    del rows[slot]
                yield row.index, piece
