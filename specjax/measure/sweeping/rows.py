"""From a sweep's records to the rows of its two tables."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.measure.estimates import jackknife, ratio
from specjax.measure.sweeping.damage import is_right, repeats
from specjax.measure.sweeping.trial import CONTROL, Trial, Way

Runs = Sequence[Mapping[str, Any]]
Row = dict[str, Any]

_SPANS = 4


def rows(trial: Trial, records: Runs, answers: Sequence[str | None]) -> tuple[list[Row], list[Row]]:
    """`records` are in the order of the trial's runs."""
    runs = {way.name: records[i :: len(trial.ways)] for i, way in enumerate(trial.ways)}
    edges = np.unique(np.linspace(0, trial.options["max_new_tokens"], _SPANS + 1).round())
    spans = list(itertools.pairwise(edges.astype(int).tolist()))
    return (
        [_verifier(way, runs, answers, spans) for way in trial.ways if way.table == "verifiers"],
        [_temperature(way, runs[way.name]) for way in trial.ways if way.table == "temperatures"],
    )


def _verifier(
    way: Way, runs: Mapping[str, Runs], answers: Sequence[str | None], spans: list[tuple[int, int]]
) -> Row:
    own, control = runs[way.name], runs[CONTROL]
    tokens = _column(own, "new_tokens")
    times = (_column(x, name) for x in (own, control) for name in ("new_tokens", "decode_seconds"))
    marks = [is_right(r["completion"], a) for r, a in zip(own, answers, strict=False) if a]
    return {
        "name": way.name,
        "lossy": any(_column(own, "lossy")),
        **_speed(own),
        "speed_over_exact": jackknife(lambda n, t, m, s: n / t / (m / s), *times),
        "distance_per_token": ratio([record["distance"] for record in own], tokens),
        "log_loss": _log_loss(own, 0, None),
        "log_loss_by_position": [
            {"start": start, "end": end, "log_loss": _log_loss(own, start, end)}
            for start, end in spans
        ],
        "repetition": ratio(*zip(*(repeats(record["tokens"]) for record in own), strict=True)),
        "accuracy": ratio(marks, [1] * len(marks)),
    }


def _temperature(way: Way, own: Runs) -> Row:
    judged = _column(own, "judged")
    return {
        "temperature": way.options["temperature"],
        "top_k": way.options["top_k"],
        "acceptance": ratio(_column(own, "accepted"), judged),
        "overlap": ratio(_column(own, "overlap"), judged),
        **_speed(own),
    }


def _speed(own: Runs) -> Row:
    tokens = _column(own, "new_tokens")
    return {
        "tokens_per_second": ratio(tokens, _column(own, "decode_seconds")),
        "tokens_per_round": ratio(tokens, _column(own, "rounds")),
    }


def _log_loss(own: Runs, start: int, end: int | None) -> Any:
    parts = [record["logprobs"][start:end] for record in own]
    return ratio([-sum(part) for part in parts], list(map(len, parts)))


def _column(own: Runs, name: str) -> list[float]:
    return [record["stats"][name] for record in own]
