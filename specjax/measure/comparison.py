"""Plain and speculative completions of the same prompts, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specjax.errors import OptionError
from specjax.generation import Completion, PerPrompt, Stats
from specjax.generation.completion import total
from specjax.verify import verifier
from specjax.verify.coupled import Coupled


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Sums over the prompts, so a rate is all their tokens over all their time."""

    prompts: int
    plain: Stats
    speculative: Stats
    identical: bool | None
    """Whether every pair has the same tokens. None where only their law is equal."""

    @property
    def speedup(self) -> float:
        return self.speculative.tokens_per_second / self.plain.tokens_per_second

    def as_dict(self) -> dict[str, Any]:
        return {
            "prompts": self.prompts,
            "speedup": self.speedup,
            "plain_tokens_per_second": self.plain.tokens_per_second,
            "tokens_per_second": self.speculative.tokens_per_second,
            "tokens_per_round": self.speculative.tokens_per_round,
            "alpha": self.speculative.alpha,
            "acceptance_rate": self.speculative.acceptance_rate,
            "lossy": self.speculative.lossy,
            "distance_per_token": self.speculative.distance_per_token,
            "identical": self.identical,
            "new_tokens": self.speculative.new_tokens,
            "plain_time_to_first_token": self.plain.time_to_first_token / self.prompts,
            "time_to_first_token": self.speculative.time_to_first_token / self.prompts,
        }


def check_alike(name: str, options: Mapping[str, Any]) -> None:
    """Refuses options under which two runs of a prompt could not be compared."""
    if any(isinstance(value, PerPrompt) for value in options.values()):
        raise OptionError(f"{name} gives every prompt the same options, so none can be PerPrompt.")
    if options.get("cache") is not None:
        raise OptionError(f"{name} reads every prompt afresh, so it takes no cache.")


def should_match(options: Mapping[str, Any]) -> bool:
    """Whether plain and speculative decoding give the same tokens, not just the same law."""
    coupled = isinstance(verifier(options.get("verifier", "block")), Coupled)
    return not options.get("temperature") or (coupled and options.get("seed") is not None)


def compare(pairs: Sequence[tuple[Completion, Completion]], alike: bool) -> Comparison:
    """From each prompt's plain completion and its speculative one."""
    return Comparison(
        prompts=len(pairs),
        plain=total(plain.stats for plain, _ in pairs),
        speculative=total(fast.stats for _, fast in pairs),
        identical=all(plain.tokens == fast.tokens for plain, fast in pairs) if alike else None,
    )
