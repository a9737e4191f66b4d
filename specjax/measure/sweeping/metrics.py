"""The metrics in a sweep's two tables, computed from the records of its completions."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.measure.estimates import Estimate, jackknife, ratio
from specjax.measure.sweeping.trial import Variant

Records = Sequence[Mapping[str, Any]]
Metrics = dict[str, Any]
"""One line of a table. `Sweep` lists the keys."""

_SPANS = 4
"""The log-loss is also given for each quarter of the budget, to show whether errors build up."""
_NGRAM = 4
"""The length of the runs of tokens that count as repeated. Shorter ones recur in any text."""
_NUMBER = r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?"


def verifier_metrics(
    name: str, records: Records, control: Records, answers: Sequence[str | None], budget: int
) -> Metrics:
    """The speed and the damage of one verifier. `control` has the records of exact speculation."""
    tokens, seconds = _stat(records, "new_tokens"), _stat(records, "decode_seconds")
    exact = _stat(control, "new_tokens"), _stat(control, "decode_seconds")
    right = [is_right(r["completion"], a) for r, a in zip(records, answers, strict=False) if a]
    edges = np.unique(np.linspace(0, budget, _SPANS + 1).round()).astype(int).tolist()
    return {
        "name": name,
        "lossy": any(_stat(records, "lossy")),
        **_speed(records),
        "speed_over_exact": jackknife(lambda n, t, m, s: n / t / (m / s), tokens, seconds, *exact),
        "distance_per_token": ratio([record["distance"] for record in records], tokens),
        "log_loss": _log_loss(records, 0, None),
        "log_loss_by_position": [
            {"start": start, "end": end, "log_loss": _log_loss(records, start, end)}
            for start, end in itertools.pairwise(edges)
        ],
        "repetition": ratio(*zip(*(repeats(record["tokens"]) for record in records), strict=True)),
        "accuracy": ratio(right, [1] * len(right)),
    }


def temperature_metrics(variant: Variant, records: Records) -> Metrics:
    return {
        "temperature": variant.options["temperature"],
        "top_k": variant.options["top_k"],
        "acceptance": ratio(_stat(records, "accepted"), _stat(records, "judged")),
        "overlap": ratio(_stat(records, "overlap"), _stat(records, "judged")),
        **_speed(records),
    }


def repeats(tokens: list[int]) -> tuple[int, int]:
    """How many runs of four tokens came earlier too, and how many runs there are.

    >>> repeats([1, 2, 1, 2, 1, 2, 1])
    (2, 4)
    """
    ngrams = [tuple(tokens[i : i + _NGRAM]) for i in range(len(tokens) - _NGRAM + 1)]
    return len(ngrams) - len(set(ngrams)), len(ngrams)


def is_right(text: str, answer: str) -> bool:
    """A numeric answer must be the text's last number. Any other must be in it as whole words.

    >>> is_right("3 x 400 = $1,200.", "1200"), is_right("12, or 13", "12")
    (True, False)
    >>> is_right("It is paris.", "Paris"), is_right("I know.", "no")
    (True, False)
    """
    if not re.fullmatch(_NUMBER, number := answer.lstrip("$")):
        return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text, re.IGNORECASE))
    numbers = [float(n.replace(",", "")) for n in [number, *re.findall(_NUMBER, text)]]
    return len(numbers) > 1 and numbers[-1] == numbers[0]


def _speed(records: Records) -> Metrics:
    return {
        "tokens_per_second": ratio(_stat(records, "new_tokens"), _stat(records, "decode_seconds")),
        "tokens_per_round": ratio(_stat(records, "new_tokens"), _stat(records, "rounds")),
    }


def _log_loss(records: Records, start: int, end: int | None) -> Estimate | None:
    parts = [record["logprobs"][start:end] for record in records]
    return ratio([-sum(part) for part in parts], list(map(len, parts)))


def _stat(records: Records, name: str) -> list[float]:
    return [record["stats"][name] for record in records]
