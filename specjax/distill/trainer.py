"""A whole run: measure, write data, train, export, measure again."""

from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp

from specjax.distill import export, step, student, surgery
from specjax.distill.budget import Budget
from specjax.distill.checkpoints import Checkpoints, Progress
from specjax.distill.data import prompts as prompting
from specjax.distill.data.corpus import Corpus, default_cache
from specjax.distill.data.responses import complete
from specjax.distill.display import Display
from specjax.distill.folder import Folder, open_folder
from specjax.distill.loop import Loop
from specjax.distill.models import Models, Named
from specjax.distill.result import Result
from specjax.distill.settings import Settings, check_number
from specjax.errors import OptionError
from specjax.generation.completion import total
from specjax.models import Pretrained, load

_VOCAB_SHARDS = 64


def train(
    target: Named,
    draft: Named,
    out: str | Path,
    *,
    prompts: prompting.Source | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    field: str | None = None,
    raw: bool = False,
    cache: str | Path | None = None,
    cache_limit: float = 10.0,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Trains a draft to agree with a target, and exports it to `out`. Call it again to resume.

    Args:
        target: A hub id, a folder, or a model from `load`.
        draft: The same. With `layers`, it may be the target itself.
        out: A new folder, or that of the run to resume.
        prompts: A file or a list. Without one, the target writes its own.
        steps: A budget of updates. The weights then depend on nothing but the arguments.
        minutes: Or a budget for the whole run, data included; 30 by default.
        field: The field of the file that holds each prompt.
        raw: Take text as it is, and not as a user's message.
        cache: The folder for the target's responses and scores.
        cache_limit: Gigabytes of them to keep for this data. The rest are scored at each use.
        quiet: Print nothing.
        **settings: The fields of `Settings`, such as `temperature`, `loss` and `layers`.
    """
    started, display = perf_counter(), Display(quiet)
    chosen, budget = Settings.of(settings), Budget.of(steps, minutes)
    check_number("cache_limit", cache_limit, zero=True)
    if prompts is None and (chosen.data == "text" or field):
        raise OptionError("Given text, or a field of it, needs a file: give prompts (--prompts).")
    models = Models(target, draft, chosen)
    given = None if prompts is None else prompting.read(prompts, models.target, chosen, field, raw)
    if given and given.too_long:
        display.say(f"Skipping {given.too_long} prompts that are too long for sequence_length.")

    with open_folder(Path(out).expanduser(), started) as folder:
        folder.claim(asdict(chosen) | {"prompts": given and given.digest})
        teacher, pupil = models.load(chosen)
        digests = {"target": student.fingerprint(teacher), "draft": student.fingerprint(pupil)}
        folder.claim(digests)
        if (result := _finished(folder, budget)) is None:
            folder.save(result=None)
            store = Path(cache or default_cache()).expanduser()
            corpus = Corpus(teacher, digests["target"], given, chosen, store, cache_limit * 1e9)
            result = _run(folder, corpus, pupil, budget, display)
            names = {"target": teacher.name, "draft": pupil.name, "prompts": _title(prompts)}
            export.write_card(folder.path, names, asdict(chosen), result)
            folder.save(result=asdict(result), budget=asdict(budget))
            if budget.minutes and result.seconds > 66 * budget.minutes:
                display.say("The run went over its budget, which was too small for these models.")
        else:
            display.say("This budget is already spent. A larger one extends the run.")
    return result


def _finished(folder: Folder, budget: Budget) -> Result | None:
    """The stored result, if it already used this budget."""
    if not folder.record.get("result") or export.exported(folder.path) is None:
        return None
    result = Result(**folder.record["result"])
    minutes = max(folder.record["budget"]["minutes"] or 0, result.seconds / 60)
    return (
        result if (budget.steps or 0) <= result.steps and (budget.minutes or 0) <= minutes else None
    )


def _run(
    folder: Folder, corpus: Corpus, draft: Pretrained, budget: Budget, display: Display
) -> Result:
    if "before" not in folder.record:
        display.say("Measuring the draft on held-out prompts.")
        corpus.held_out()
        start, alpha = perf_counter(), _decoded_alpha(corpus, draft)
        folder.save(before={"alpha": alpha, "seconds": perf_counter() - start})
    closing = 1.25 * folder.record["before"]["seconds"]
    shards = _write_data(folder, corpus, budget, closing, display)

    description = student.describe(
        draft.description, corpus.target.description, corpus.settings.layers
    )
    checkpoints = Checkpoints(folder.training / "checkpoints")
    state, progress = _state(checkpoints, corpus, draft, shards, display)
    loop = Loop(folder, corpus, checkpoints, display, description, draft.dtype, state, progress)
    del state
    loop.run(budget, shards, closing)
    del loop

    display.say("Measuring the trained draft.")
    best = export.exported(folder.path)
    assert best is not None
    return Result(
        alpha_before=folder.record["before"]["alpha"],
        alpha_after=_decoded_alpha(corpus, load(folder.path)),
        held_out_alpha=best.alpha,
        best_step=best.step,
        steps=progress.step,
        tokens=progress.tokens,
        seconds=folder.seconds,
    )


def _decoded_alpha(corpus: Corpus, draft: Pretrained) -> float:
    asked = [sample.tokens[: sample.start] for sample in corpus.held_out().samples]
    outputs = complete(corpus.target, asked, corpus.settings, draft=draft, num_draft=2, seed=1)
    return total(out.stats for out in outputs).alpha or 0.0


def _write_data(
    folder: Folder, corpus: Corpus, budget: Budget, closing: float, display: Display
) -> int:
    """Returns how many shards the run has. A cached one counts for the time it once took."""
    settings, sample = corpus.settings, corpus.held_out()
    if settings.data == "draft" and not (settings.layers or settings.vocab):
        return 0
    wanted, unit = budget.data_wanted(settings, closing), "tokens" if budget.steps else "seconds"
    size = min(corpus.limit, sample.size * (1 + max(1, wanted / getattr(sample, unit))))
    display.say(
        f"The target's scores will take about {size / 1e6:.0f} MB in {corpus.folder} "
        f"(the limit is {corpus.limit / 1e9:g} GB)."
    )
    count, have = 0, 0.0
    with display.bar("Writing data") as show:
        while not count or (count < corpus.most_shards and have * (1 + 0.5 / count) < wanted):
            count, have = count + 1, have + getattr(corpus.shard(count), unit)
            show(have / max(have, wanted), f"shard {count}")
            folder.save()
    return count


def _state(
    checkpoints: Checkpoints, corpus: Corpus, draft: Pretrained, shards: int, display: Display
) -> tuple[step.TrainState, Progress]:
    """The latest checkpoint, or else the draft, cut and trimmed as the settings ask."""
    settings, target = corpus.settings, corpus.target.description

    def begin(model: Pretrained, kept: Any) -> step.TrainState:
        return step.start(student.Student(student.master_weights(model, target.vocab_size), kept))

    if (saved := checkpoints.latest()) is not None:
        display.say(f"Resuming from step {saved}.")
        outline = surgery.select_layers(draft, range(settings.layers or draft.config.layers))
        kept = settings.vocab and jnp.zeros(settings.vocab, jnp.int32)
        return checkpoints.restore(jax.eval_shape(begin, outline, kept))
    if settings.layers:
        display.say(f"Choosing {settings.layers} of {draft.config.layers} layers.")
        draft = surgery.cut_layers(draft, settings.layers, corpus.shard(0).samples)
    if not settings.vocab:
        return begin(draft, None), Progress()
    samples = (s for i in range(min(shards, _VOCAB_SHARDS)) for s in corpus.shard(i).samples)
    return begin(
        draft, jnp.asarray(surgery.choose_tokens(samples, settings.vocab, target))
    ), Progress()


def _title(prompts: object) -> str:
    if isinstance(prompts, str | Path):
        return f"prompts from {Path(prompts).name}"
    return "prompts that the target wrote" if prompts is None else "a list of prompts"
