"""The loop of updates, with its evaluations and checkpoints."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from specjax import interrupts
from specjax.distill import step, surgery
from specjax.distill.budget import Budget, learning_rate
from specjax.distill.checkpoints import Progress
from specjax.distill.data import responses
from specjax.distill.data.corpus import Corpus
from specjax.distill.data.feed import Feed
from specjax.distill.data.packing import assign_rows, pack
from specjax.distill.data.shard import Sample
from specjax.distill.display import Display
from specjax.distill.objective import Objective, Sums
from specjax.distill.stages import COMPILING
from specjax.distill.store import Export
from specjax.distill.students import Student
from specjax.errors import NumericalError
from specjax.models import Pretrained
from specjax.placement import fetch

_EVALUATIONS = 6
"""How many a run has after its start, at equal shares of its budget."""
_LEAST_STEPS = 15
"""An evaluation is skipped if the last was fewer steps ago, or a short run would do little else."""
_TRAINING_PER_EVALUATION = 15
"""Under a budget of minutes, it also waits until training has taken this many times as long."""
_SAVE_SECONDS = 300
"""The most work that a kill can lose."""
_VOCAB_SHARDS = 32
"""The most shards that are read to start a new draft. They may have to be scored again."""


class _Running(NamedTuple):
    """A step that the device may not have finished."""

    step: int
    tokens: int
    rate: float
    sums: Sums
    norm: Array


class Loop:
    """Trains a student on the first `shards` shards of a corpus, from the latest checkpoint."""

    def __init__(self, corpus: Corpus, student: Student, display: Display, shards: int) -> None:
        self.store, self.student, self.display = corpus.store, student, display
        settings, self.placement = student.settings, student.target.placement
        self.objective = Objective.of(student.description.config, self.placement, settings)
        self.state, self.progress = self._starting_point(corpus, shards)
        shortlist, share = fetch(self.state.student.shortlist), student.shares_openings
        self.fixed = student.fixed_weights(None if shortlist is None else np.asarray(shortlist))
        self.feed = Feed(corpus, shards, self.progress.position, share)
        size, length = settings.batch_size, settings.sequence_length
        rows = assign_rows(corpus.scored(corpus.held_out().samples), length, share)
        rows += [[]] * (-len(rows) % size)
        packed = (pack(rows[i : i + size], length, share) for i in range(0, len(rows), size))
        self._held_out = [step.put_batch(batch, self.placement) for batch in packed]
        self._running: _Running | None = None
        self._evaluated_at = self.progress.seconds
        self._reserve: dict[str, float] = {}
        """The seconds to keep in hand for one more batch, step, evaluation and save."""

    def run(self, budget: Budget) -> Progress:
        """Trains until the budget is spent. The best draft is then in the store."""
        store, progress = self.store, self.progress

        def share_done(evaluations: int = 1) -> float:
            """The share of training that is done, if so many more evaluations are to come."""
            running = self._reserve["training"] if self._running else 0
            committed = store.seconds + running + evaluations * sum(self._reserve.values())
            return store.agreed(budget.progress(progress.step, progress.seconds, committed))

        store.rewind_log(progress.step or -1)
        if not store.evaluations:
            self._evaluate()
        share, saved = share_done(), perf_counter()
        with interrupts.deferred() as interrupt, self.display.bar("Training", share) as show:
            while share < 1:
                self._update(share)
                before, share = share, share_done()
                show(share, f"step {progress.step}, {progress.tokens:,} tokens")
                crossed = int(share * _EVALUATIONS) > int(before * _EVALUATIONS)
                spaced = crossed and progress.step >= max(store.evaluations) + _LEAST_STEPS
                spaced = spaced and (budget.steps is not None or self._has_earned_evaluation())
                if due := share == 1 or (spaced and share_done(evaluations=2) < 1):
                    self._evaluate()
                overdue = perf_counter() - saved > _SAVE_SECONDS
                if store.on_any_host(due or overdue or interrupt.is_set()):
                    self.save()
                    saved = perf_counter()
                    if store.on_any_host(interrupt.is_set()):
                        self.display.say(f"Saved at step {progress.step}. Run it again to go on.")
                        raise KeyboardInterrupt
        if progress.step not in store.evaluations or not store.exported():
            self._evaluate()  # the budget ran out before this start could take a step
        return progress

    def save(self) -> None:
        self._finish_step()
        with self._reserving("saving"):
            self._require_finite_weights()
            self.store.save_checkpoint(self.state, self.progress)

    @contextlib.contextmanager
    def _reserving(self, stage: str) -> Iterator[None]:
        """Times a stage. Its compiling is not reserved, since that will not be needed again."""

        def clock() -> float:
            return perf_counter() - self.store.stages.seconds.get(COMPILING, 0)

        start = clock()
        with self.store.stages(stage):
            yield
        self._reserve[stage] = max(0, clock() - start)

    def _has_earned_evaluation(self) -> bool:
        trained = self.progress.seconds - self._evaluated_at
        cost = self._reserve.get("evaluating", 0)
        return self.store.agreed(trained > _TRAINING_PER_EVALUATION * cost)

    def _starting_point(self, corpus: Corpus, shards: int) -> tuple[step.TrainState, Progress]:
        """The latest checkpoint, or else the student's first state, with its shortlist chosen."""
        student, size = self.student, self.student.shortlist_size
        if (saved := self.store.saved_step()) is not None:
            self.display.say(f"Resuming from step {saved}.")
            stand_in = np.zeros(size, np.int32) if size else None
            shapes = step.state_shapes(student.initial_parameters(stand_in), self.objective)
            return self.store.restore(saved, shapes)
        if not size:
            return step.initial_state(student.initial_parameters(None), self.objective), Progress()

        texts: list[Sample] = []

        def scored(layers: tuple[int, ...]) -> Iterator[Sample]:
            for shard in map(corpus.shard, range(min(shards, _VOCAB_SHARDS))):
                yield from responses.score(corpus.target, shard.samples, corpus.settings, layers)

        def noted(sample: Sample) -> Sample:
            texts.append(Sample(sample.tokens, sample.start))
            return sample

        shortlist = surgery.choose_tokens(map(noted, scored(())), size, corpus.target.description)
        parameters = student.initial_parameters(shortlist)
        parameters = student.fitted(parameters, texts, scored(corpus.layers))
        return step.initial_state(parameters, self.objective), Progress()

    def _update(self, share: float) -> None:
        """Starts a step before it waits for the last, so that the device is never idle."""
        progress, earlier, was_idle = self.progress, dict(self._reserve), self._running is None
        rate = learning_rate(self.student.settings.learning_rate, progress.step, share)
        with self._reserving("packing"):
            batch = self.feed.next(self._current_draft)
        with self._reserving("training"):
            given = self.state, step.put_batch(batch, self.placement), np.float32(rate), self.fixed
            self.state, sums, norm = step.train_step_on(self.placement)(self.objective, *given)
            self._report()
        progress.step += 1
        progress.tokens += int(batch.response.sum())
        progress.seconds += self._reserve["packing"] + self._reserve["training"]
        self._running = _Running(progress.step, progress.tokens, rate, sums, norm)
        self._reserve["packing"] = max(earlier.get("packing", 0), self._reserve["packing"])
        if was_idle:  # no step was waited for, so none has just been timed
            known = earlier.get("training") or self._finish_step()
            self._reserve["training"] = max(known, self._reserve["training"])

    def _finish_step(self) -> float:
        """Returns the seconds that it waited."""
        start = perf_counter()
        with self.store.stages("training"):
            self._report()
        self.progress.seconds += (waited := perf_counter() - start)
        return waited

    def _report(self) -> None:
        """Waits for the step that is running, if there is one, and logs it."""
        if self._running is None:
            return
        (number, tokens, rate, *arrays), self._running = self._running, None
        sums, norm = jax.device_get(arrays)
        self._require_finite(float(sums.loss) + float(norm), number)
        figures = {"loss": float(sums.loss) / int(sums.tokens), "alpha": sums.alpha}
        self.store.log(
            step=number, tokens=tokens, **figures, learning_rate=rate, gradient_norm=float(norm)
        )

    def _evaluate(self) -> None:
        """Measures the held-out acceptance, and exports the draft if it is the best so far."""
        self._finish_step()
        with self._reserving("evaluating"):
            alpha, number = self._held_out_alpha(), self.progress.step
            self.display.say(f"Step {number}: held-out acceptance {alpha:.3f}")
            with self.store.stages("saving"):
                if (best := self.store.exported()) is None or alpha > best.alpha:
                    self.store.export(self.student, self.state.student, Export(number, alpha))
                self.store.save_plot()
        self._evaluated_at = self.progress.seconds
        self._reserve.setdefault("saving", self._reserve["evaluating"])  # until one has been timed

    def _held_out_alpha(self) -> float:
        progress, parameters = self.progress, self.state.student
        parts = [step.evaluate(self.objective, parameters, x, self.fixed) for x in self._held_out]
        sums = jax.tree.map(lambda *x: np.array(x, np.float64).sum(0), *parts)
        self._require_finite(sums.loss, progress.step)
        figures: dict[str, object] = {
            "held_out_loss": float(sums.loss / sums.tokens),
            "held_out_alpha": sums.alpha,
        }
        if self.student.by_slot:
            figures["held_out_slots"] = (sums.overlap / sums.verified.clip(1)).tolist()
        self.store.log(step=progress.step, tokens=progress.tokens, **figures)
        return sums.alpha

    def _current_draft(self) -> Pretrained:
        """The draft as it is now, whole on each of the target's devices, to write responses."""
        self._report()
        self._require_finite_weights()
        parameters = fetch(self.state.student) if self.placement.mesh else self.state.student
        draft = self.placement.put(self.student.to_draft(parameters))
        return replace(draft, placement=self.placement.replicated())

    def _require_finite_weights(self) -> None:
        """An update that has just ruined the weights would otherwise show only in the next loss."""
        probe = step.evaluate(self.objective, self.state.student, self._held_out[0], self.fixed)
        self._require_finite(float(probe.loss), self.progress.step)

    def _require_finite(self, value: float, number: int) -> None:
        if not math.isfinite(value):
            saved = self.store.saved_step()
            kept = "" if saved is None else f" The checkpoint of step {saved} is whole."
            raise NumericalError(
                f"The loss or its gradient was NaN or infinite at step {number}.{kept} "
                "Check the draft's weights, or start a new run with a lower learning rate."
            )
