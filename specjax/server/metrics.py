"""What the server has done since it started, for Prometheus."""

import math
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from specjax.errors import CancelledError
from specjax.generation.engine import Engine
from specjax.generation.submission import Submission

_COUNTS = {
    "prompt_tokens": "The tokens of the prompts.",
    "cached_tokens": "Those of the prompts' tokens that were not read again.",
    "new_tokens": "The tokens written.",
    "rounds": "The rounds that wrote them.",
    "drafted": "The drafts that went to the verifier.",
    "accepted": "The drafts that were kept.",
    "judged": "The drafts whose whole prefix was kept.",
    "overlap": "The sum of min(p, q) over the judged drafts.",
}
"""The fields of `Stats` that are summed over finished completions."""
_SECONDS = [0.01 * 2**power for power in range(16)]
"""From a short round on an accelerator to some minutes on a CPU."""


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        self._overlap = self._judged = 0.0
        ProcessCollector(registry=registry)
        own: dict[str, Any] = {"namespace": "specjax", "registry": registry}
        self.responses = Counter("responses", "Replies, by HTTP status.", ["status"], **own)
        self._ends = Counter("completions", "Completions, by how they ended.", ["reason"], **own)
        self._counts = {name: Counter(name, text, **own) for name, text in _COUNTS.items()}
        self._seconds = Histogram(
            "request_seconds", "From a request's body to its end.", buckets=_SECONDS, **own
        )
        Gauge("pending", "Running or waiting now.", **own).set_function(lambda: engine.pending)
        Gauge("acceptance", "Alpha: overlap over judged.", **own).set_function(self._alpha)

    def record(self, submissions: list[Submission], seconds: float) -> None:
        """Counts the completions of one request, all of which have ended."""
        self._seconds.observe(seconds)
        for submission in submissions:
            try:
                completion = submission.result()
            except Exception as error:
                self._ends.labels(
                    "cancelled" if isinstance(error, CancelledError) else "error"
                ).inc()
                continue
            self._ends.labels(completion.finish_reason).inc()
            self._overlap += completion.stats.overlap
            self._judged += completion.stats.judged
            for name, counter in self._counts.items():
                counter.inc(getattr(completion.stats, name))

    def _alpha(self) -> float:
        return self._overlap / self._judged if self._judged else math.nan
