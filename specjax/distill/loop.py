"""The loop of updates, with its evaluations and checkpoints."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import jax
import numpy as np

from specjax.distill import export, student
from specjax.distill.budget import Budget, learning_rate
from specjax.distill.checkpoints import Checkpoints, Progress
from specjax.distill.data.corpus import Corpus
from specjax.distill.data.feed import Feed
from specjax.distill.data.packing import Batch, arrange, deal, pack
from specjax.distill.display import Display, plot_curve
from specjax.distill.folder import Folder
from specjax.distill.scoring import Objective, Sums
from specjax.distill.step import TrainState, evaluate, train_step
from specjax.errors import NumericalError
from specjax.models.model import Description, Pretrained
from specjax.placement import fetch

_EVALUATIONS = 6
_LEAST_STEPS = 15  # between two of them
_SAVE_SECONDS = 300


@dataclass
class Loop:
    folder: Folder
    corpus: Corpus
    checkpoints: Checkpoints
    display: Display
    description: Description
    """Of the draft in training."""
    dtype: str
    """The precision that it is exported in."""
    state: TrainState
    progress: Progress
    _longest: dict[str, float] = field(default_factory=dict, init=False)
    """Seconds to keep in hand for one more of each kind of work."""

    def __post_init__(self) -> None:
        self.settings = settings = self.corpus.settings
        how = settings.loss, float(settings.temperature), settings.compute_dtype, settings.remat
        self.mesh, self.hosts = self.corpus.target.mesh, self.corpus.hosts
        self.objective = Objective(self.description.config, *how, self.mesh, settings.unroll)
        self.held_out = _batches(self.corpus)

    def run(self, budget: Budget, shards: int, closing: float) -> None:
        """Trains until the budget is spent, but for `closing` seconds."""
        progress = self.progress
        feed = Feed(self.corpus, shards, progress.position, self.folder.responses)

        def done() -> float:
            committed = self.folder.seconds + closing + sum(self._longest.values())
            return self.hosts.first(budget.progress, progress.step, progress.seconds, committed)

        self.folder.rewind(progress.step if progress.step else -1)
        if not self.reviews():
            self.review()
        share, saved = done(), perf_counter()
        reviewed = max(record["step"] for record in self.reviews())
        with _deferred_interrupt() as interrupted, self.display.bar("Training", share) as show:
            while share < 1:
                alpha = self.update(feed, share)
                before, share = share, done()
                show(share, f"step {progress.step}, alpha {alpha:.2f}")
                crossed = int(share * _EVALUATIONS) > int(before * _EVALUATIONS)
                if due := share == 1 or (crossed and progress.step >= reviewed + _LEAST_STEPS):
                    reviewed = progress.step
                    self.review()
                signs = self.hosts.each(tuple, (interrupted(), perf_counter() - saved))
                stopping, unsaved = np.max(signs, 0)
                if due or stopping or unsaved > _SAVE_SECONDS:
                    self.save()
                    self.hosts.first(feed.forget_the_past)
                    saved = perf_counter()
                if stopping:
                    self.display.say(f"Saved at step {progress.step}. Run it again to go on.")
                    raise KeyboardInterrupt
        if reviewed != progress.step or not self.hosts.first(export.exported, self.folder.path):
            self.review()  # the budget ran out before this start could take a step

    def update(self, feed: Feed, share: float) -> float:
        progress, start = self.progress, perf_counter()
        rate = learning_rate(self.settings.learning_rate, progress.step, share)
        batch = deal(self.mesh, feed.next(self.writer))
        self._longest["batch"] = max(self._longest.get("batch", 0), perf_counter() - start)
        self.state, *report = train_step(self.objective, self.state, batch, np.float32(rate))
        sums, norm = jax.device_get(report)
        loss, tokens, norm = float(sums.loss), int(sums.tokens), float(norm)
        self._require_finite(loss + norm, progress.step + 1)
        progress.step, progress.tokens = progress.step + 1, progress.tokens + tokens
        progress.seconds += perf_counter() - start
        self._log(loss=loss / tokens, alpha=sums.alpha, learning_rate=rate, gradient_norm=norm)
        return sums.alpha

    def review(self) -> None:
        """Measures the held-out acceptance, and exports the draft if it is the best so far."""
        start, step, path = perf_counter(), self.progress.step, self.folder.path
        sums = self._measure()
        alpha, slots = sums.alpha, (sums.overlap / sums.judged.clip(1)).tolist()
        by_slot = {"held_out_slots": slots} if self.description.is_head else {}
        self._log(held_out_loss=float(sums.loss / sums.tokens), held_out_alpha=alpha, **by_slot)
        self.display.say(f"Step {step}: held-out acceptance {alpha:.3f}")
        if (best := self.hosts.first(export.exported, path)) is None or alpha > best.alpha:
            pupil = fetch(self.state.student) if self.mesh else self.state.student
            how = self.description, self.corpus.target.description, self.dtype, self.settings.unroll
            self.hosts.first(export.export, path, pupil, *how, export.Best(step, alpha))
        self.hosts.first(plot_curve, path / "curve.png", self.folder.metrics())
        self._longest["review"] = perf_counter() - start

    def reviews(self) -> list[dict[str, Any]]:
        return [record for record in self.folder.metrics() if "held_out_alpha" in record]

    def save(self) -> None:
        start = perf_counter()
        self._require_sound()
        self.checkpoints.save(self.state, self.progress)
        self.folder.save()
        self._longest["save"] = perf_counter() - start

    def writer(self) -> Pretrained:
        """The draft as it is now, for the decoder."""
        self._require_sound()
        return student.beside(self.corpus.target, self.state.student, self.description, self.dtype)

    def _measure(self) -> Sums:
        parts = [evaluate(self.objective, self.state.student, batch) for batch in self.held_out]
        sums = jax.tree.map(lambda *x: np.array(x, np.float64).sum(0), *parts)
        self._require_finite(sums.loss, self.progress.step)
        return sums

    def _log(self, **values: Any) -> None:
        self.folder.log(step=self.progress.step, tokens=self.progress.tokens, **values)

    def _require_sound(self) -> None:
        """An update that has just ruined the weights would show only in the next loss."""
        probe = evaluate(self.objective, self.state.student, self.held_out[0])
        self._require_finite(float(probe.loss), self.progress.step)

    def _require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            saved = self.checkpoints.latest()
            kept = "" if saved is None else f" The checkpoint of step {saved} is whole."
            raise NumericalError(
                f"The loss or its gradient was NaN or infinite at step {step}.{kept} "
                "Check the draft's weights, or start a new run with a lower learning rate."
            )


def _batches(corpus: Corpus) -> list[Batch]:
    size, length = corpus.settings.batch_size, corpus.settings.sequence_length
    rows = arrange(map(corpus.scored, corpus.held_out().samples), length)
    rows += [[]] * (-len(rows) % size)
    packed = (pack(rows[i : i + size], length) for i in range(0, len(rows), size))
    return [deal(corpus.target.mesh, batch) for batch in packed]


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C is only noted, so that the step can end and be saved. A second is obeyed."""
    heard = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield heard.is_set
        return

    def note(*_: object) -> None:
        heard.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, note)
    try:
        yield heard.is_set
    finally:
        signal.signal(signal.SIGINT, previous)
