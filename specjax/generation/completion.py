"""What generation returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a completion cost. docs/metrics.md says how to read the rates.

    Attributes:
        prompt_tokens: The length of the prompt.
        cached_tokens: How many of those were not read, since a cache held them.
        new_tokens: The length of the output.
        rounds: The passes of the target that wrote it.
        drafted: Drafts that went to the verifier.
        accepted: Drafts that were committed.
        judged: Drafts whose whole prefix was committed.
        overlap: The sum of min(p, q) over the judged drafts.
        lossy: Whether a verifier that is not exact judged the drafts.
        distance: The total variation from the target's distribution, summed over the tokens. None
            if the verifier is lossy and cannot tell.
        decode_seconds: The time spent in rounds.
        time_to_first_token: Seconds from the start of reading the prompt to the first new token.
        compile_seconds: The time to compile, calibrate and allocate, which is in no other figure.
        prompt_seconds: Seconds from the start of reading the prompt to the start of the first
            round. Generation always gives it. Without it, the figures that need it are None.

    Examples:
        >>> import specjax
        >>> stats = specjax.generate(specjax.testing.toy_model(0), [0], max_new_tokens=4).stats
        >>> stats.new_tokens, stats.tokens_per_round, stats.alpha
        (4, 1.0, None)
    """

    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    rounds: int
    drafted: int
    accepted: int
    judged: int
    overlap: float
    lossy: bool
    distance: float | None
    decode_seconds: float
    time_to_first_token: float
    compile_seconds: float
    prompt_seconds: float | None = None

    @property
    def alpha(self) -> float | None:
        """The mean of sum(min(p, q)) over drafts whose prefix was kept. None without drafts."""
        return self.overlap / self.judged if self.judged else None

    @property
    def acceptance_rate(self) -> float | None:
        """Drafts kept over drafts made. None without drafts."""
        return self.accepted / self.drafted if self.drafted else None

    @property
    def distance_per_token(self) -> float | None:
        """The mean total variation between a token's distribution and the target's. 0 if exact."""
        return None if self.distance is None else self.distance / self.new_tokens

    @property
    def tokens_per_round(self) -> float:
        """Tokens for each pass of the target, its own token included."""
        return self.new_tokens / self.rounds

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding alone, without reading the prompt or compiling."""
        return self.new_tokens / self.decode_seconds

    @property
    def prompt_tokens_per_second(self) -> float | None:
        """The speed at which the target and the draft read the part of the prompt not cached."""
        read = self.prompt_tokens - self.cached_tokens
        return read / self.prompt_seconds if self.prompt_seconds else None

    @property
    def request_seconds(self) -> float | None:
        """The time of the whole request: reading the prompt and decoding, without compiling."""
        return None if self.prompt_seconds is None else self.prompt_seconds + self.decode_seconds

    @property
    def request_tokens_per_second(self) -> float | None:
        """New tokens over the time of the whole request."""
        return self.new_tokens / self.request_seconds if self.request_seconds else None

    def as_dict(self) -> dict[str, Any]:
        """The fields and the rates, ready for JSON."""
        rates = ["alpha", "acceptance_rate", "tokens_per_round", "tokens_per_second"]
        rates += ["distance_per_token", "prompt_tokens_per_second", "request_tokens_per_second"]
        return {name: getattr(self, name) for name in rates + [f.name for f in fields(self)]}


def total(parts: Iterable[Stats]) -> Stats:
    """The sum of runs that were made one after another."""
    runs = list(parts)
    columns = {f.name: [getattr(run, f.name) for run in runs] for f in fields(Stats)}
    sums: dict[str, Any] = {name: None if None in x else sum(x) for name, x in columns.items()}
    return Stats(**sums | {"lossy": any(columns["lossy"])})


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The target's answer to one prompt.

    Attributes:
        text: The new text, without an end token or stop string. Empty if there is no tokenizer.
        tokens: The new ids, the end token included.
        logprobs: Each token's log-probability under the target's raw logits.
        sampling_logprobs: The same under the distribution that it was drawn from.
        top_logprobs: If asked for: at each token, the likeliest ids with their raw logprobs.
        finish_reason: "stop" for an end token or a stop string, "length" for the budget or context.
        stats: What it cost.

    Examples:
        >>> import specjax
        >>> out = specjax.generate(specjax.testing.toy_model(0), [0], max_new_tokens=4)
        >>> len(out.tokens), out.finish_reason, out.sampling_logprobs  # greedy choices are certain
        (4, 'length', [0.0, 0.0, 0.0, 0.0])
    """

    text: str
    tokens: list[int]
    logprobs: list[float]
    sampling_logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: Literal["stop", "length"]
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one round added to a stream.

    Attributes:
        text: The new text. It may lag behind the tokens, until a character is whole or is known not
            to start a stop string.
        tokens: The new ids.
        drafted: The drafts that went to the verifier.
        accepted: How many of the tokens, from the first, were drafts.
        completion: The whole result, in the last piece only.
        logprobs: Those of the new ids, as in `Completion`.
        top_logprobs: Likewise, if asked for.

    Examples:
        >>> import specjax
        >>> pieces = specjax.stream(specjax.testing.toy_model(0), [0], max_new_tokens=2)
        >>> [(len(piece.tokens), piece.completion is None) for piece in pieces]
        [(1, True), (1, False)]
    """

    text: str
    tokens: list[int]
    drafted: int
    accepted: int
    completion: Completion | None = None
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
