"""How fast a provider answered."""

from collections.abc import Iterable, Mapping
from typing import Any

from specjax.measure.estimates import ratio


def speeds(records: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """By temperature, over whole requests: so the network and the prompt are included."""
    groups: dict[float, list[Mapping[str, Any]]] = {}
    for record in records:
        timed = all(_is_amount(record.get(name)) for name in ("seconds", "temperature"))
        if timed and record["seconds"] and isinstance(record.get("completion"), str):
            groups.setdefault(record["temperature"], []).append(record)
    return [{"temperature": heat} | _speed(groups[heat]) for heat in sorted(groups)]


def _speed(records: list[Mapping[str, Any]]) -> dict[str, Any]:
    counted = [record for record in records if _is_amount(record.get("completion_tokens"))]
    tokens = ratio([r["completion_tokens"] for r in counted], [r["seconds"] for r in counted])
    letters = ratio([len(r["completion"]) for r in records], [r["seconds"] for r in records])
    rates = {"tokens_per_second": tokens and tokens.value, "error": tokens and tokens.error}
    return {"requests": len(records), **rates, "characters_per_second": letters and letters.value}


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**53
