"""What generation returns."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a completion cost. docs/metrics.md defines each figure."""

    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    rounds: int
    drafted: int
    accepted: int
    judged: int
    overlap: float
    lossy: bool
    """Whether a verifier that is not exact judged the drafts."""
    distance: float | None
    """Summed over the tokens. None if the verifier is lossy and cannot tell."""
    decode_seconds: float
    time_to_first_token: float
    compile_seconds: float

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
        """Of decoding alone: without the prompt and without compiling."""
        return self.new_tokens / self.decode_seconds

    def as_dict(self) -> dict[str, Any]:
        """The fields and the rates, ready for JSON."""
        rates = ["alpha", "acceptance_rate", "tokens_per_round", "tokens_per_second"]
        rates += ["distance_per_token"]
        return {name: getattr(self, name) for name in rates + [f.name for f in fields(self)]}


def total(parts: Iterable[Stats]) -> Stats:
    """The sum of runs that were made one after another."""
    runs = list(parts)
    columns = {f.name: [getattr(run, f.name) for run in runs] for f in fields(Stats)}
    sums: dict[str, Any] = {name: None if None in x else sum(x) for name, x in columns.items()}
    return Stats(**sums | {"lossy": any(columns["lossy"])})


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The target's answer to one prompt."""

    text: str
    """Without the end token or stop string. Empty if the model has no tokenizer."""
    tokens: list[int]
    """The new ids, the end token included."""
    logprobs: list[float]
    """Of each token under the target's raw logits."""
    sampling_logprobs: list[float]
    """The same after all the options: of the distribution that it was drawn from."""
    top_logprobs: list[dict[int, float]]
    """For each token, the likeliest ids and their raw logprobs, likeliest first, if asked for."""
    finish_reason: Literal["stop", "length"]
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one round added to a stream."""

    text: str
    tokens: list[int]
    drafted: int
    accepted: int
    """How many of the tokens, from the first, were drafts."""
    completion: Completion | None = None
    """The whole, in the last piece."""
