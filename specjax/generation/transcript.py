"""One prompt's progress, from the device's arrays to pieces and a completion."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from specjax.decode import State, Status
from specjax.errors import NumericalError
from specjax.generation.completion import Completion, Piece, Stats
from specjax.generation.request import Request
from specjax.text.stops import StopStrings
from specjax.text.tokenizer import TextStream, Tokenizer


class Transcript:
    """Making one starts the clock for the prompt's first token."""

    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: Tokenizer | None,
        known: Mapping[str, object],
        streams: bool,
    ) -> None:
        """`known` are the statistics that decoding does not count.

        Only if it `streams` does each piece have top logprobs, which take a transfer of their own.
        """
        self._streams, self._top = streams, request.options.top_logprobs
        self.index, self._known, self._started = index, known, perf_counter()
        self._prompt_seconds = self._time_to_first_token = self._decode_seconds = 0.0
        self._compile_seconds = 0.0
        self._stream = TextStream(tokenizer, request.skips_space) if tokenizer else None
        self._stops, self._least = StopStrings(request.stop), int(request.options.min_new_tokens)
        self._drafted = self._accepted = 0
        self._constrained = request.constraint is not None
        self._tokens: list[int] = []
        self._texts: list[str] = []

    def add_time(self, start: float, end: float, compile_seconds: float) -> None:
        """Counts one dispatch of rounds. `compile_seconds` is all of the batch's so far."""
        self._compile_seconds = compile_seconds
        if not self._time_to_first_token:
            self._prompt_seconds = start - self._started
            self._time_to_first_token = end - self._started
        self._decode_seconds += end - start

    def update(self, state: State, row: int, tops: Callable[[int], list[np.ndarray]]) -> Piece:
        """What the latest rounds added. With stop strings, there must have been only one."""
        status, old = Status(int(state.status[row])), len(self._tokens)
        new = state.tokens[row, state.prompt_lengths[row] + old : state.lengths[row]].tolist()
        text = self._read(new, status)
        if status == Status.INVALID and not self._stops.found:
            first = "The constraint allows no token, or the" if self._constrained else "Its"
            raise NumericalError(
                f"The target's logits were NaN or infinite after {len(self._tokens)} new tokens of "
                f"prompt {self.index}. {first} weights are damaged, or overflow in float16: try "
                "bfloat16 or float32."
            )
        tokens, counts = self._tokens[old:], state.counts
        drafted = int(counts.drafted[row]) - self._drafted
        accepted = min(int(counts.accepted[row]) - self._accepted, len(tokens))
        self._texts.append(text)
        self._drafted += drafted
        self._accepted += accepted
        ended = status != Status.RUNNING or self._stops.found
        start, end = (int(state.prompt_lengths[row]) + n for n in (old, len(self._tokens)))
        likeliest = tops(row) if self._top and (ended or self._streams) else []
        return Piece(
            text=text,
            tokens=tokens,
            drafted=drafted,
            accepted=accepted,
            logprobs=state.logprobs[row, start:end].tolist(),
            top_logprobs=self._top_logprobs(likeliest, slice(start, end)) if self._streams else [],
            completion=self._completion(state, row, likeliest) if ended else None,
        )

    def _top_logprobs(self, likeliest: list[np.ndarray], span: slice) -> list[dict[int, float]]:
        """The batch may record more of them, for the sake of another request."""
        columns = (array[span, : self._top].tolist() for array in likeliest if self._top)
        return [dict(zip(*top, strict=True)) for top in zip(*columns, strict=True)]

    def _read(self, tokens: list[int], status: Status) -> str:
        """Takes tokens up to the one that completes a stop string, and returns their text."""
        if self._stream is None:
            self._tokens += tokens
            return ""
        text = ""
        for left, token in zip(reversed(range(len(tokens))), tokens, strict=True):
            self._tokens.append(token)
            ends = status == Status.STOP and not left
            piece = "" if ends else self._stream.push(token)
            text += self._stops.push(piece, may_stop=len(self._tokens) > self._least)
            if self._stops.found:
                return text
        if status == Status.RUNNING:
            return text
        text += self._stops.push(self._stream.flush(), may_stop=len(self._tokens) > self._least)
        return text + self._stops.flush()

    def _completion(self, state: State, row: int, likeliest: list[np.ndarray]) -> Completion:
        start = int(state.prompt_lengths[row])
        span = row, slice(start, start + len(self._tokens))
        counts: dict[str, Any] = {n: x[row].item() for n, x in state.counts._asdict().items()}
        counts |= {"accepted": self._accepted} | dict(self._known)
        stats = Stats(
            prompt_tokens=start,
            new_tokens=len(self._tokens),
            **counts,
            prompt_seconds=self._prompt_seconds,
            decode_seconds=self._decode_seconds,
            compile_seconds=self._compile_seconds,
            time_to_first_token=self._time_to_first_token,
        )
        stopped = self._stops.found or state.status[row] == Status.STOP
        return Completion(
            text="".join(self._texts),
            tokens=self._tokens,
            logprobs=state.logprobs[span].tolist(),
            sampling_logprobs=state.sampling_logprobs[span].tolist(),
            top_logprobs=self._top_logprobs(likeliest, span[1]),
            finish_reason="stop" if stopped else "length",
            stats=stats,
        )
