"""What the user sees of a run: messages, a bar, a plot and a model card."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from time import perf_counter
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from specjax.distill.advice import Verdict, describe_speed, judge
from specjax.distill.result import Result
from specjax.distill.students import Student
from specjax.escapes import harmless
from specjax.figures import panels

_LINE_SECONDS = 60
"""The time between two lines of progress in a log."""


class Display:
    """Writes to standard error. Where that is not a terminal, a bar is a line each minute."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False)

    def say(self, message: str) -> None:
        message = harmless(message) if self._console.is_terminal else message
        self._console.print(message, markup=False, emoji=False, soft_wrap=True)

    def show_stages(self, stages: Mapping[str, float]) -> None:
        listed = [f"{name} {seconds:.0f} s" for name, seconds in stages.items() if seconds >= 0.5]
        self.say(f"The time went into: {', '.join(listed) or 'nothing that took a second'}.")

    @contextlib.contextmanager
    def bar(self, title: str, done: float = 0.0) -> Iterator[Callable[[float, str], None]]:
        """Gives a function to call with the share that is done, and a remark."""
        started = shown = perf_counter()
        columns = title, BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        live = self._console.is_terminal
        with Progress(*columns, console=self._console, auto_refresh=False, disable=not live) as bar:
            task = bar.add_task("", total=1)
            bar.update(task, completed=done)

            def update(share: float, remark: str) -> None:
                nonlocal shown
                now, share = perf_counter(), min(share, 1)
                left = (now - started) * (1 - share) / (share - done) if share > done else None
                remark += "" if left is None else f", {timedelta(seconds=round(left))} left"
                bar.update(task, completed=share, description=remark, refresh=True)
                if not live and now - shown > _LINE_SECONDS:
                    shown = now
                    self.say(f"{title}: {share:.0%}, {remark}")

            yield update


def plot_curve(path: Path, metrics: Sequence[dict[str, Any]]) -> None:
    """Plots the acceptance against the time of the run."""
    curves: dict[str, dict[str, Any]] = {
        "alpha": {"label": "training batches", "linewidth": 0.8, "alpha": 0.4},
        "held_out_alpha": {"label": "held out", "marker": "o"},
    }
    with panels(path, 1, 1, width=6.5) as (axes,):
        for key, style in curves.items():
            points = [record for record in metrics if key in record]
            axes.plot([p["seconds"] / 60 for p in points], [p[key] for p in points], **style)
        axes.set(xlabel="minutes since the run began", ylabel="acceptance (alpha)")
        axes.set_xlim(left=0)
        axes.legend()


def model_card(student: Student, prompts: object, result: Result) -> str:
    """The README of a run's folder. `prompts` are as `train` was given them."""
    source = "prompts that the target wrote" if prompts is None else "a list of prompts"
    if isinstance(prompts, str | Path):
        source = f"prompts from {Path(prompts).name}"
    listed = "\n".join(f"| {name} | {value} |" for name, value in asdict(student.settings).items())
    verdict = judge(result, is_cut=bool(student.settings.layers or student.settings.vocab))
    usage = f" Give this folder to specjax as `--draft`, or {student.usage}"
    return f"""\
---
library_name: {student.library}
tags: [speculative-decoding, specjax]
---

# A draft for {student.target.name}

Distilled with specjax from {student.draft.name}, on {source}, for {result.steps} steps
({result.tokens:,} response tokens, {result.seconds / 60:.1f} minutes). These are the weights of
step {result.best_step}, the best on held-out prompts.

| Alpha on held-out prompts at temperature {student.settings.temperature} | |
|---|---|
| Before, as given | {result.alpha_before:.3f} |
| After | {result.alpha_after:.3f} |

{describe_speed(result)}
{verdict.value}{usage if verdict is Verdict.BETTER else ""}

| Setting | Value |
|---|---|
{listed}
"""
