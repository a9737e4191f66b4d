"""A whole run: measure, write data, train, export, measure again."""

from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

from specjax.distill import export, student
from specjax.distill import head as heads
from specjax.distill.budget import Budget
from specjax.distill.card import write_card
from specjax.distill.checkpoints import Checkpoints
from specjax.distill.data import prompts as prompting
from specjax.distill.data.corpus import Corpus
from specjax.distill.display import Display
from specjax.distill.folder import Folder, open_folder
from specjax.distill.loop import Loop
from specjax.distill.measuring import decode
from specjax.distill.models import Models, Named
from specjax.distill.result import Result
from specjax.distill.settings import NEW_HEAD, Settings, check_number
from specjax.distill.start import cut, starting_point
from specjax.distill.supply import write_data
from specjax.errors import OptionError, StorageError
from specjax.files import cache_folder
from specjax.hosts import Hosts
from specjax.mesh import MeshLike
from specjax.models import load


def train(
    target: Named,
    draft: Named | None = None,
    out: str | Path | None = None,
    *,
    head: bool = False,
    prompts: prompting.Source | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    field: str | None = None,
    raw: bool = False,
    cache: str | Path | None = None,
    cache_limit: float = 10.0,
    mesh: MeshLike = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Trains a draft to agree with a target, and exports it to `out`. Call it again to resume.

    Args:
        target: A hub id, a folder, or a model from `load`.
        draft: The same. With `layers`, it may be the target itself. An EAGLE-3 head is fine-tuned.
        out: A new folder, or that of the run to resume.
        head: With no `draft`, train a new EAGLE-3 head.
        prompts: A file or a list. Without one, the target writes its own.
        steps: A budget of updates. The weights then depend on nothing but the arguments.
        minutes: Or a budget for the whole run, data included; 30 by default.
        field: The field of the file that holds each prompt.
        raw: Take text as it is, and not as a user's message.
        cache: The folder for the target's responses and scores.
        cache_limit: Gigabytes of them to keep for this data. The rest are scored at each use.
        mesh: As `load` takes it, for the target and for training. By default a loaded target's.
        quiet: Print nothing.
        **settings: The fields of `Settings`, such as `temperature`, `loss` and `layers`.
    """
    started = perf_counter()
    if out is None or (draft is None and not head):
        raise OptionError(
            "Training needs a draft (--draft) or a new head (--head), and out (--out)."
        )
    chosen = Settings.of(settings, NEW_HEAD if draft is None else {})
    budget = Budget.of(steps, minutes)
    check_number("cache_limit", cache_limit, zero=True)
    if prompts is None and (chosen.data == "text" or field):
        raise OptionError("Given text, or a field of it, needs a file: give prompts (--prompts).")
    models = Models(target, draft, head, chosen, mesh)
    hosts = Hosts.of(models.mesh)
    display = Display(quiet or hosts.index > 0)
    given = None if prompts is None else prompting.read(prompts, models.target, chosen, field, raw)
    for remark in given.remarks if given else ():
        display.say(remark)

    asked = asdict(chosen) | {"prompts": given and given.digest}
    hosts.require_alike("prompts, settings or budgets", lambda: (asked, budget))

    with open_folder(Path(out).expanduser(), started, hosts) as folder:
        folder.claim(asked)
        teacher, pupil = models.load(chosen)
        kind = heads if pupil.description.is_head else student
        digests = {"target": student.fingerprint(teacher), "draft": kind.fingerprint(pupil)}
        hosts.require_alike("drafts", lambda: digests)
        folder.claim(digests)
        if (result := hosts.first(_finished, folder, budget)) is None:
            _reopen(folder, Checkpoints(folder.checkpoints, models.mesh))
            store = Path(cache or cache_folder() / "distill").expanduser()
            limit, layers = cache_limit * 1e9, getattr(pupil.config, "features", ())
            corpus = Corpus(teacher, digests["target"], given, chosen, store, limit, layers)
            result = _run(folder, corpus, pupil, budget, display)
            names = {"target": teacher.name, "draft": pupil.name, "prompts": _title(prompts)}
            hosts.first(write_card, folder.path, names, asdict(chosen), result)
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


def _reopen(folder: Folder, checkpoints: Checkpoints) -> None:
    if folder.record.get("result") and checkpoints.latest() is None:
        raise StorageError(
            f"The run in {folder.path} cannot be extended, since its checkpoint is gone. "
            "Give the folder as the draft of a new run."
        )
    folder.save(result=None)


def _run(folder: Folder, corpus: Corpus, draft: Any, budget: Budget, display: Display) -> Result:
    if "before" not in folder.record:
        display.say("Measuring the draft on held-out prompts.")
        corpus.held_out()
        start, alpha = perf_counter(), decode(corpus, draft).alpha
        folder.save(before={"alpha": alpha, "seconds": perf_counter() - start})
    closing = 1.25 * folder.record["before"]["seconds"]
    shards = write_data(folder, corpus, budget, closing, display)

    draft = cut(folder, corpus, draft, display)
    description = student.describe(draft.description, corpus.target.description)
    checkpoints = Checkpoints(folder.checkpoints, corpus.target.mesh)
    state, progress = starting_point(checkpoints, corpus, draft, shards, display)
    loop = Loop(folder, corpus, checkpoints, display, description, draft.dtype, state, progress)
    del state
    loop.run(budget, shards, closing)
    reviews = {review["step"]: review for review in loop.reviews()}
    del loop

    display.say("Measuring the trained draft.")
    best = folder.hosts.first(export.exported, folder.path)
    assert best is not None
    after = decode(corpus, load(folder.path, backend=corpus.target.backend))
    slots = reviews.get(best.step, {}).get("held_out_slots", [])
    return Result(
        alpha_before=folder.record["before"]["alpha"],
        alpha_after=after.alpha,
        held_out_alpha_start=reviews[min(reviews)]["held_out_alpha"],
        held_out_alpha=best.alpha,
        best_step=best.step,
        steps=progress.step,
        tokens=progress.tokens,
        seconds=folder.hosts.first(float, folder.seconds),
        held_out_slots=slots,
        decoded_slots=after.slots if slots else [],
    )


def _title(prompts: object) -> str:
    if isinstance(prompts, str | Path):
        return f"prompts from {Path(prompts).name}"
    return "prompts that the target wrote" if prompts is None else "a list of prompts"
