"""The latest answers of a batch or an engine, for lookup to copy from."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from specjax.draft.lookup import SEPARATOR
from specjax.generation.request import Request

_LEAD_IN = 8
"""The last tokens of a prompt are kept with its answer, so that the answer's start can be found."""


class _Answer(NamedTuple):
    key: bytes
    tokens: np.ndarray


class Answers:
    """Holds about `size` tokens. An answer grows in place, and the oldest are forgotten."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._answers: dict[int, _Answer] = {}

    def record(self, index: int, request: Request, text: np.ndarray) -> None:
        """Takes a request's prompt and its output so far."""
        if self.size:
            own = text[max(0, len(request.tokens) - _LEAD_IN) :]
            self._answers.pop(index, None)
            self._answers[index] = _Answer(request.key.tobytes(), np.append(own, SEPARATOR))

    def memory(self, running: Mapping[int, Request]) -> np.ndarray:
        """The answers that the running requests may copy from, with the latest at the end.

        An answer that was sampled with the same key as another running request is left out. Its
        tokens would foretell that request's random numbers, and so bias the verifier.
        """
        sampled = [(i, r.key.tobytes()) for i, r in running.items() if r.options.temperature]
        texts, room = [], self.size
        for index, (key, tokens) in reversed(list(self._answers.items())):
            if room <= 0:
                del self._answers[index]
            elif not any(key == theirs and index != other for other, theirs in sampled):
                texts.append(tokens)
            room -= len(tokens)
        joined = np.concatenate([np.full(self.size, SEPARATOR), *reversed(texts)])
        return joined[-self.size :].astype(np.int32)
