"""Budgets of minutes, on a clock that only the run's own work moves, and the closing advice."""

import re
from dataclasses import replace

import numpy as np
import pytest

import specjax
from specjax.distill import Result, forecast, measuring, step, surgery, trainer
from specjax.distill.advice import Verdict, judge
from specjax.distill.data import responses
from specjax.distill.loop import Loop
from specjax.distill.prediction import Trial, predict
from specjax.distill.stages import Stages
from specjax.distill.store import Store
from specjax.generation.transcript import Transcript
from tests.support.training import train


@pytest.fixture
def run(monkeypatch, folders, tmp_path):
    """Trains on a slow machine, where each kind of work takes so many seconds."""
    now = [0.0]

    def charge(owner, name, seconds, when=lambda *_: True):
        work = getattr(owner, name)

        def charged(*arguments, **options):
            now[0] += seconds * when(*arguments)
            return work(*arguments, **options)

        monkeypatch.setattr(owner, name, charged)

    for module in "trainer", "store", "loop", "stages", "data.corpus":
        monkeypatch.setattr(f"specjax.distill.{module}.perf_counter", lambda: now[0])
    monkeypatch.setattr(Stages, "_hear", lambda *_, **__: None)  # JAX reports by the real clock
    monkeypatch.setattr(forecast, "time_target", lambda _: forecast.Speed(4.0, 0.005, 0.2))
    charge(responses, "respond", 10)
    charge(Transcript, "update", 0.1)
    charge(measuring, "_by_scores", 4)
    charge(trainer, "step_costs", 6)
    charge(Loop, "_report", 9, when=lambda loop: loop._running is not None)  # it waits for a step
    charge(step, "evaluate", 1)
    charge(Store, "save_checkpoint", 3)

    def run(minutes, **changes):
        changes |= {"steps": None, "minutes": minutes, "cache": tmp_path / "cache"}
        draft = None if changes.get("head") else folders["far"]
        return train(folders["llama"], draft, tmp_path / "run", **changes)

    return run


def test_too_few_minutes_are_refused_with_a_number_that_is_then_kept(run, tmp_path):
    with pytest.raises(specjax.OptionError, match=r"too little.*writing data") as refused:
        run(0.5, loss="tv")
    assert not (tmp_path / "cache").exists()
    assert not (tmp_path / "run" / "run.json").exists()  # so other settings may still be given
    enough = float(re.search(r"--minutes ([\d.]+)", str(refused.value))[1])
    result = run(enough)
    assert result.steps > 1
    assert result.seconds == pytest.approx(60 * enough, rel=0.1)
    assert result.stages["training"] == pytest.approx(9 * result.steps, abs=1)  # tracing evaluates
    assert sum(result.stages.values()) == pytest.approx(result.seconds, abs=0.1)

    extended = run(max(enough, result.seconds / 60) + 0.01)
    assert extended == replace(result, seconds=extended.seconds)


@pytest.mark.real
def test_a_heads_measurement_stops_at_its_deadline_and_still_estimates_alpha(run, monkeypatch):
    found, measure = [], measuring.measure

    def hurried(corpus, student, draft, deadline):
        found.extend(measure(corpus, student, draft, end) for end in (deadline, float("inf")))
        raise KeyboardInterrupt

    monkeypatch.setattr("specjax.distill.trainer.measure", hurried)
    with pytest.raises(KeyboardInterrupt):
        run(600, prompts=[f"Count to {i}." for i in range(200)], held_out=40, head=True)
    short, whole = found
    assert (short.is_whole, whole.is_whole) == (False, True)
    assert short.alpha == pytest.approx(whole.alpha, abs=0.07)


def test_the_work_of_choosing_layers_counts_each_stage():
    passes = (30 * 29 + 23 * 22 + 17 * 16 + 10 * 9) / 30
    assert surgery.work_of_choosing(30, 4) == (4, pytest.approx(3 * 64 * passes))
    assert surgery.work_of_choosing(2, 2) == (0, 0)


@pytest.mark.parametrize(
    ("alpha", "speedup", "margin", "best_step", "is_cut", "verdict"),
    [
        (0.6, 1.6, 0.05, 9, False, Verdict.BETTER),
        (0.4, 1.7, 0.05, 9, True, Verdict.BETTER),
        (0.6, 1.54, 0.05, 9, False, Verdict.UNSURE),
        (0.6, 1.9, None, 9, False, Verdict.UNSURE),
        (0.6, 1.56, 0.05, 9, True, Verdict.UNSURE),
        (0.6, None, None, 9, False, Verdict.UNSURE),
        (0.6, 1.4, 0.05, 9, True, Verdict.NO_BETTER),
        (0.6, 1.6, 0.05, 0, False, Verdict.NO_BETTER),
        (0.6, 1.0, 0.05, 9, False, Verdict.USELESS),
        (0.1, 1.6, 0.05, 9, True, Verdict.USELESS),
    ],
)
def test_the_verdict_follows_the_predicted_speed(
    alpha, speedup, margin, best_step, is_cut, verdict
):
    result = Result(
        alpha_before=0.5,
        alpha_after=alpha,
        held_out_alpha_start=0.5,
        held_out_alpha=alpha,
        best_step=best_step,
        steps=9,
        tokens=900,
        seconds=1.0,
        speedup_before=speedup and 1.5,
        speedup_after=speedup,
        margin_of_gain=margin,
    )
    assert judge(result, is_cut) is verdict


def test_the_margins_cover_the_true_speedup_and_gain_nineteen_times_in_twenty():
    """Prompts differ far more than the two drafts do, so an unpaired margin would be too wide."""
    rng, covered = np.random.default_rng(0), []
    old, new = (Trial(np.array([[alpha, 1]]), 0.1).speedup() for alpha in (0.6, 0.63))
    for _ in range(200):
        alphas = rng.normal(0.6, 0.08, 12)
        pair = alphas, alphas + rng.normal(0.03, 0.01, 12)
        found = predict(*(Trial(np.c_[100 * x, np.full(12, 100)], 0.1) for x in pair))
        before, after = found["speedup_before"], found["speedup_after"]
        errors = np.abs([before - old, after - new, after - before - new + old])
        covered.append(errors <= [found[f"margin_{x}"] for x in ("before", "after", "of_gain")])
    np.testing.assert_allclose(np.mean(covered, 0), 0.95, atol=0.04)
