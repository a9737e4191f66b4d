"""Train one draft in several ways, each for the same time, writing its data included."""

import dataclasses
import itertools
import json
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Annotated

import jax
import numpy as np
import optax
from typer import Option

import specjax
from specjax.cli import run
from specjax.distill import Settings, step
from specjax.distill.budget import learning_rate
from specjax.distill.checkpoints import DataPosition
from specjax.distill.data import prompts as prompting
from specjax.distill.data.corpus import Corpus
from specjax.distill.data.feed import Feed
from specjax.distill.data.packing import assign_rows, pack
from specjax.distill.data.shard import Sample, Scores
from specjax.distill.objective import Objective
from specjax.distill.store import Store
from specjax.distill.students import ModelStudent
from specjax.files import cache_folder
from specjax.text.chat import common_length

_AVERAGE = 0.9
"""The decay of the moving average of the weights: over about the last fifth of such a run."""


@dataclasses.dataclass
class WithPromptScores(Corpus):
    """Also learns the prompts, from the end of the opening that they share."""

    _made: dict = dataclasses.field(default_factory=dict)

    def shard(self, number):
        shard = super().shard(number)
        if number < 0:
            return shard
        if number not in self._made:
            first = shard.samples[0].tokens.tolist()
            start = min(common_length(first, s.tokens.tolist()) for s in shard.samples) or 1
            asked = self.scored([Sample(sample.prompt, start) for sample in shard.samples])
            self._made[number] = [
                Sample(
                    s.tokens, start, Scores(*map(np.vstack, zip(a.scores, s.scores, strict=True)))
                )
                for a, s in zip(asked, shard.samples, strict=True)
            ]
        return shard._replace(samples=self._made[number])


def main(
    target: str,
    draft: str,
    prompts: Annotated[Path, Option(help="Acceptance is measured on some of these.")],
    variant: Annotated[list[str], Option(help="Changes to --base, as JSON. Repeatable.")],
    base: Annotated[str, Option(help="Settings, as JSON.")] = "{}",
    seconds: float = 120,
) -> None:
    """The target writes its own training prompts. Compiling is not timed.

    Beside the settings there are "shards" to write (2), "prompt_scores" and "average". The last
    holds the rate at its peak, and measures a moving average of the weights.
    """
    model, given = specjax.load(target), specjax.load(draft)
    identity, common = ModelStudent.fingerprint(model), json.loads(base)
    store = Store(Path(tempfile.mkdtemp()), cache_folder() / "distill", 1e10, model.placement)
    usual = Settings(held_out=32, max_new_tokens=64)
    asked = prompting.read(prompts, model.description, usual, None, False)
    rows = assign_rows(Corpus(model, identity, asked, usual, store).held_out().samples, 512, True)
    held_out = [pack([row], 512, share=True) for row in rows]

    print("| Variant | Steps | Seconds a step | Uses of a token | alpha |\n|---|---|---|---|---|")
    for text in variant:
        options = common | json.loads(text)
        shards, average = options.pop("shards", 2), options.pop("average", False)
        kind = WithPromptScores if options.pop("prompt_scores", False) else Corpus
        student = ModelStudent(given, model, settings := Settings(**options))
        corpus = kind(model, identity, None, settings, store)
        written = [corpus.shard(number) for number in range(shards)]
        labels = sum(len(s.tokens) - s.start for shard in written for s in shard.samples)
        left = seconds - sum(shard.seconds for shard in written)
        feed = Feed(corpus, shards, DataPosition(), share=True)
        steps, tokens, took, alpha = _train(student, feed, left, average, held_out)
        print(
            f"| {text} | {steps} | {took:.2f} | {tokens / labels:.1f} | {alpha:.3f} |", flush=True
        )


def _train(student, feed, seconds, average, held_out):
    """The steps, the tokens, the seconds of a step and the acceptance. No time means no step."""
    settings = student.settings
    objective = Objective.of(student.description.config, student.target.placement, settings)
    state = step.initial_state(student.initial_parameters(None), objective)
    fixed, times, tokens = student.fixed_weights(None), [], 0
    mean = jax.tree.map(np.array, state.student.weights) if average else None
    for number in itertools.count():
        # The first step compiles, so it counts as long as the second.
        if (spent := sum(times[1:]) + sum(times[1:2])) >= seconds:
            break
        rate = learning_rate(settings.learning_rate, number, 0 if average else spent / seconds)
        start, batch = perf_counter(), feed.next(None)
        state, sums, _ = step.train_step(objective, state, batch, np.float32(rate), fixed)
        tokens += int(sums.tokens)
        times.append(perf_counter() - start)
        mean = mean and optax.incremental_update(state.student.weights, mean, 1 - _AVERAGE)
    trained = state.student._replace(weights=mean or state.student.weights)
    parts = [step.evaluate(objective, trained, batch, fixed) for batch in held_out]
    alpha = jax.tree.map(lambda *x: sum(x), *parts).alpha
    return len(times), tokens, float(np.median(times or [0])), alpha


if __name__ == "__main__":
    run(main)
