"""How fast a provider answered."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from specjax.measure.estimates import Estimate, ratio


class Speed(NamedTuple):
    """The rate over whole requests, which includes the network and the reading of the prompt."""

    temperature: float
    requests: int
    tokens_per_second: float | None
    """None if the provider counts no tokens."""
    error: float | None
    characters_per_second: float

    def __str__(self) -> str:
        rate = f"{self.characters_per_second:.0f} characters/s (it counts no tokens)"
        if self.tokens_per_second is not None:
            rate = f"{Estimate(self.tokens_per_second, self.error):.1f} tokens/s"
        return f"At temperature {self.temperature:g}: {rate}, over {self.requests} requests."


def speeds(records: Iterable[Mapping[str, Any]]) -> Iterator[Speed]:
    """The speed at each temperature, from those records that were timed."""
    timed = [r for r in records if _is_size(r.get("seconds")) and _is_size(r.get("temperature"))]
    timed = [r for r in timed if r["seconds"] and isinstance(r.get("completion"), str)]
    for temperature in sorted({record["temperature"] for record in timed}):
        group = [record for record in timed if record["temperature"] == temperature]
        counted = [record for record in group if _is_size(record.get("completion_tokens"))]
        tokens = ratio([r["completion_tokens"] for r in counted], [r["seconds"] for r in counted])
        characters = sum(len(r["completion"]) for r in group) / sum(r["seconds"] for r in group)
        rate, error = tokens or (None, None)
        yield Speed(temperature, len(group), rate, error, characters)


def _is_size(value: Any) -> bool:
    """Whether a value from JSON is a number that is not negative, and that a float holds."""
    return type(value) in (int, float) and 0 <= value < 2**53
