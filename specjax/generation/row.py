"""One prompt's progress, from the device's arrays to pieces and a completion."""

from collections.abc import Sequence

from specjax.decode import State, Status
from specjax.errors import NumericalError
from specjax.generation.completion import Completion, Piece, Stats
from specjax.text.tokenizer import TextStream, Tokenizer


class Row:
    def __init__(
        self, index: int, tokenizer: Tokenizer | None, started: float, compile_seconds: float
    ) -> None:
        self.index = index
        self._stream = TextStream(tokenizer) if tokenizer else None
        self._started, self._compile_seconds = started, compile_seconds
        self._first_token = self._decode_seconds = 0.0
        self._tokens: list[int] = []
        self._texts: list[str] = []

    def update(self, state: State, slot: int, start: float, end: float) -> Piece:
        """What the rounds between two times added."""
        status = Status(int(state.status[slot]))
        span = slice(int(state.prompt_lengths[slot]), int(state.lengths[slot]))
        if status == Status.INVALID:
            raise NumericalError(
                f"The target's logits were NaN or infinite after {span.stop - span.start} new "
                f"tokens of prompt {self.index}. Its weights are damaged, or overflow in float16: "
                "try bfloat16 or float32."
            )
        new = state.tokens[slot, span][len(self._tokens) :].tolist()
        if not self._tokens:
            self._first_token = end - self._started
        self._decode_seconds += end - start
        self._tokens += new
        self._texts.append(self._text(new, status))
        completion = None if status == Status.RUNNING else self._completion(state, slot, span)
        return Piece(text=self._texts[-1], tokens=new, completion=completion)

    def _text(self, tokens: Sequence[int], status: Status) -> str:
        if self._stream is None:
            return ""
        text = "".join(map(self._stream.push, tokens[:-1] if status == Status.STOP else tokens))
        return text if status == Status.RUNNING else text + self._stream.flush()

    def _completion(self, state: State, slot: int, span: slice) -> Completion:
        stats = Stats(
            prompt_tokens=span.start,
            new_tokens=len(self._tokens),
            **{name: values[slot].item() for name, values in state.counts._asdict().items()},
            decode_seconds=self._decode_seconds,
            time_to_first_token=self._first_token,
            compile_seconds=self._compile_seconds,
        )
        tops = (state.top_tokens[slot, span].tolist(), state.top_logprobs[slot, span].tolist())
        return Completion(
            text="".join(self._texts),
            tokens=self._tokens,
            logprobs=state.logprobs[slot, span].tolist(),
            sampling_logprobs=state.sampling_logprobs[slot, span].tolist(),
            top_logprobs=[
                dict(zip(*top, strict=True)) for top in zip(*tops, strict=True) if top[0]
            ],
            finish_reason="stop" if state.status[slot] == Status.STOP else "length",
            stats=stats,
        )
