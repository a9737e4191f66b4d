"""Where a run's seconds go."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from time import perf_counter

import jax

COMPILING = "compiling"


class Stages:
    """Each second counts for the innermost stage, or for compiling if JAX was doing that."""

    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._current, self._since = "loading", perf_counter()
        self._compilations: list[tuple[float, float]] = []

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    @contextlib.contextmanager
    def counting(self, started: float, earlier: dict[str, float]) -> Iterator[None]:
        """Adds to the seconds of `earlier` starts. The time since `started` went into loading."""
        self._seconds, self._since = Counter(earlier), started
        jax.monitoring.register_event_time_span_listener(self._hear)
        try:
            with self("other"):
                yield
        finally:
            jax.monitoring.unregister_event_time_span_listener(self._hear)

    @property
    def seconds(self) -> dict[str, float]:
        """So far, with the longest stage first."""
        self._switch(self._current)
        return {name: round(seconds, 2) for name, seconds in self._seconds.most_common()}

    def _hear(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if "/compile/" in event:
            self._compilations.append((start_time, end_time))

    def _switch(self, name: str) -> str:
        """Tracing is nested and compiling runs on several threads, so their spans overlap."""
        now, compiling, reached = perf_counter(), 0.0, 0.0
        spans, self._compilations = self._compilations, []
        for start, end in sorted(spans):
            compiling, reached = compiling + max(0, end - max(start, reached)), max(reached, end)
        spent, outer = now - self._since, self._current
        self._seconds.update({COMPILING: min(spent, compiling), outer: max(0, spent - compiling)})
        self._current, self._since = name, now
        return outer
