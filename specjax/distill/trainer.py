"""A whole run: measure, write data, train, export, measure again."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from specjax.distill import surgery
from specjax.distill.board import Board
from specjax.distill.budget import Budget
from specjax.distill.data import prompts as prompting
from specjax.distill.data.corpus import Corpus
from specjax.distill.defaults import scaled_settings
from specjax.distill.display import Display, model_card
from specjax.distill.forecast import forecast
from specjax.distill.loop import Loop
from specjax.distill.measuring import Measurement, alpha_of, measure
from specjax.distill.models import Given, Models
from specjax.distill.prediction import Trial, predict, step_costs
from specjax.distill.result import Result
from specjax.distill.run_files import RECORD, stored_settings
from specjax.distill.settings import check_number
from specjax.distill.store import Store
from specjax.distill.students import ModelStudent, Student
from specjax.errors import OptionError, StorageError
from specjax.files import cache_folder
from specjax.mesh import MeshLike
from specjax.models import Head, Pretrained, load

_OVERRUN = 1.1
"""A run that takes more than this share of its minutes says so."""


def train(
    target: Given,
    draft: Given | None = None,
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
    tensorboard: str | Path | None = None,
    **settings: object,
) -> Result:
    """Trains a draft to agree with a target, and exports it to `out`. Call it again to resume.

    This is knowledge distillation for speculative decoding, as in DistillSpec (Zhou et al., arXiv
    2310.08461). The target writes responses to the prompts. At each response token, the draft's
    distribution q is moved towards the target's p by one of the `losses`. The weights with the
    best acceptance on held-out prompts, sum(min(p, q)), are exported.

    Args:
        target: A hub id, a folder, or a model from `load`.
        draft: The model or the head to train, given in the same ways. With `layers`, it may be the
            target itself.
        out: A new folder, or that of the run to resume.
        head: With no `draft`, train a new EAGLE-3 head. The setting `head_type` makes other kinds.
        prompts: A file, or a list of prompts or of entries as a file has them. Without one, the
            target writes its own.
        steps: A budget of updates. The weights then depend on nothing but the arguments.
        minutes: Or a budget of time for the whole run, from loading to the last measurement; 30 by
            default. One that is too small for a single step is refused at the start.
        field: The field of the file that holds each prompt.
        raw: Take text as it is, and not as a user's message.
        cache: The folder for the target's responses and scores.
        cache_limit: The gigabytes of them to keep for this data. Past that, only the text is kept,
            and it is scored at each use.
        mesh: As `load` takes it, for the target and for training. By default a loaded target's.
        quiet: Print nothing.
        tensorboard: A folder to log to for TensorBoard, as well as to the run's own log.
        **settings: The fields of `Settings`, such as `temperature`, `loss` and `layers`.
            Those that are left out are chosen by the budget, or are the resumed run's.

    Returns:
        The acceptance and the predicted speed-up before and after, and what the run took.
        `load(out)` gives the draft.

    Raises:
        OptionError: A setting is invalid, or differs from that of the run in `out`, or `minutes`
            is too small.
        ModelError: The draft does not suit the target, or training does not fit in memory.
        PromptError: A prompt cannot be read, or fewer than two are usable.
        StorageError: `out` is in use, is not a run's, is damaged or cannot be written.
        NumericalError: The loss became NaN or infinite. The last checkpoint is whole.

    Examples:
        >>> import specjax
        >>> result = specjax.distill.train(
        ...     "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M", "rivers",
        ...     prompts=["Name a river.", "Name a sea.", "Name a lake."],
        ...     steps=2, max_new_tokens=8, shard_size=2, epochs=100, quiet=True,
        ... )
        >>> result.steps
        2
        >>> draft = specjax.load("rivers")
    """
    started = perf_counter()
    if out is None or (draft is None and not head and not settings.get("head_type")):
        raise OptionError(
            "Training needs a draft (--draft) or a new head (--head, --head-type), and out (--out)."
        )
    budget, out = Budget.of(steps, minutes), Path(out).expanduser()
    check_number("cache_limit", cache_limit, zero=True)
    if prompts is None and (settings.get("data") == "text" or field):
        raise OptionError("Given text, or a field of it, needs a file: give prompts (--prompts).")
    board = None if tensorboard is None else Board(tensorboard)
    models = Models(target, draft, head, settings, mesh)
    stored = models.placement.hosts.first(stored_settings, out)
    chosen = scaled_settings(settings, stored, models, budget)
    cache = Path(cache or cache_folder() / "distill").expanduser()
    store = Store(out, cache, cache_limit * 1e9, models.placement, board)
    display = Display(quiet or store.silent)
    given = prompting.read(prompts, models.target, chosen, field, raw)
    for remark in given.remarks if given else ():
        display.say(remark)

    with store.opened(started):
        _allow_for_new_rendering(store, given, display)
        asked = asdict(chosen) | {"prompts": given and given.digest}
        store.claim("prompts, settings or budgets", asked, budget)
        with store.stages("loading"):
            student = models.load(chosen)
            identity = ModelStudent.fingerprint(student.target)
            store.claim("drafts", {"target": identity, "draft": student.fingerprint(student.draft)})
        if result := _finished(store, budget):
            display.say("This budget is already spent. A larger one extends the run.")
            return result
        corpus = Corpus(student.target, identity, given, chosen, store, student.target_layers)
        corpus.draft = student.draft if chosen.speculate else None
        result = _run(corpus, student, budget, display)
        store.drop_earlier_checkpoint()
        store.save_card(model_card(student, prompts, result))
        store.save_record(result=asdict(result), budget={"steps": steps, "minutes": budget.minutes})
    display.show_stages(result.stages)
    if budget.minutes and result.seconds > _OVERRUN * 60 * budget.minutes:
        display.say("The run went over its budget: a stage took longer than was left for it.")
    return result


def _allow_for_new_rendering(
    store: Store, given: prompting.UserPrompts | None, display: Display
) -> None:
    """A run that records no `template_args` is from a release that left out tools and reasoning.

    The same file may give other tokens now, so such a run goes on with those.
    """
    stored = store.record["settings"]
    if (
        given
        and "template_args" not in stored
        and stored.get("prompts") not in (None, given.digest)
    ):
        display.say("The prompts now give other tokens than this run began with. It uses the new.")
        stored["prompts"] = given.digest


def _finished(store: Store, budget: Budget) -> Result | None:
    """The stored result, if it has already used this budget."""
    if not store.record.get("result") or not store.exported():
        return None
    result = Result(**store.record["result"])
    minutes = max(store.record["budget"]["minutes"] or 0, result.seconds / 60)
    spent = (budget.steps or 0) <= result.steps and (budget.minutes or 0) <= minutes
    return result if spent else None


def _run(corpus: Corpus, student: Student, budget: Budget, display: Display) -> Result:
    store = corpus.store
    with store.stages("loading"):
        given = student.as_decoded(student.draft)
    if store.record.get("result") and store.saved_step() is None:
        raise StorageError(
            f"The run in {store.path} cannot be extended, since its checkpoint is gone. "
            "Give the folder as the draft of a new run."
        )
    if "before" not in store.record:
        budget = _begin(corpus, student, given, budget, display)
    before = store.record["before"]
    budget = budget.reserving(before["seconds"], before.get("predicting", 0.0))
    if (earlier := store.record.get("result")) and not _has_time(store, budget):
        display.say("This budget leaves no time for another step. A larger one extends the run.")
        return Result(**earlier | {"seconds": store.agreed(store.seconds)})
    store.save_record(result=None)
    shards = _prepare(corpus, student, budget, display)
    corpus.free_decoder()
    with store.stages("loading"):
        loop = Loop(corpus, student, display, shards)
    progress = loop.run(budget)
    del loop  # whose arrays need not be held beside the drafts that are measured

    display.say("Measuring the trained draft.")
    best, evaluations = store.exported(), store.evaluations
    assert best is not None
    return Result(
        **_compare(corpus, student, given, budget, display),
        held_out_alpha_start=evaluations[min(evaluations)]["held_out_alpha"],
        held_out_alpha=best.alpha,
        best_step=best.step,
        steps=progress.step,
        tokens=progress.tokens,
        seconds=store.agreed(store.seconds),
        held_out_slots=evaluations.get(best.step, {}).get("held_out_slots", []),
        stages=store.agreed(store.stages.seconds),
    )


def _begin(
    corpus: Corpus, student: Student, given: Pretrained | Head, budget: Budget, display: Display
) -> Budget:
    """Checks that a new run's minutes will do, and measures the draft as it was given."""
    store, allowed, predicting = corpus.store, math.inf, 0.0
    if budget.minutes:
        with store.stages("measuring"):
            needs, spent = forecast(corpus, student), store.agreed(store.seconds)
        budget.require(needs, spent, corpus.settings)
        allowed, predicting = budget.measuring_seconds(needs, spent), needs.predicting
        budget = replace(budget, overhead=needs.training)
    store.save_record(result=None)
    store.check_board()
    display.say("Measuring the draft on held-out prompts.")
    corpus.held_out()  # written first, so that only the measuring is timed
    start = store.agreed(store.seconds)
    if given.description.folders:
        found = _measure(corpus, student, given, start + allowed, display)
    else:  # a new head is noise, which the fewest rounds will show
        found = measure(corpus, student, given, deadline=0)
    before = {"alpha": found.alpha, "counts": found.counts.tolist(), "predicting": predicting}
    store.save_record(before=before | {"seconds": store.seconds - start})
    return budget


def _compare(
    corpus: Corpus, student: Student, given: Pretrained | Head, budget: Budget, display: Display
) -> dict[str, Any]:
    """The fields of the result that set the exported draft against the given one.

    An earlier release recorded no counts, so its run's given draft is measured again.
    """
    store, settings = corpus.store, corpus.settings
    with store.stages("loading"):
        trained = student.as_decoded(load(store.path, backend=student.target.backend))
    after = _measure(corpus, student, trained, budget.deadline, display)
    if len(before := np.array(store.record["before"].get("counts", []))) != len(after.counts):
        before = _measure(corpus, student, given, budget.deadline, display).counts
    with store.stages("measuring"):
        drafts = [given, trained] if settings.layers or settings.vocab else [trained]
        costs = store.agreed(step_costs(student.target, drafts))
    alphas = {"alpha_before": alpha_of(before), "alpha_after": after.alpha}
    speeds = predict(Trial(before, costs[0]), Trial(after.counts, costs[-1]))
    return {**alphas, **speeds, "decoded_slots": after.slots}


def _measure(
    corpus: Corpus, student: Student, draft: Pretrained | Head, deadline: float, display: Display
) -> Measurement:
    found = measure(corpus, student, draft, deadline)
    if not found.is_whole:
        display.say("To keep the budget, only the first tokens of the responses were measured.")
    return found


def _has_time(store: Store, budget: Budget) -> bool:
    """Whether a finished run could go on. An evaluation and a save take about as long again."""
    return store.agreed(store.seconds + 2 * budget.reserve < budget.deadline)


def _prepare(corpus: Corpus, student: Student, budget: Budget, display: Display) -> int:
    """Cuts the draft and writes the data. Returns how many shards the run has."""
    settings = corpus.settings
    if settings.data == "draft" and not (settings.layers or settings.vocab):
        return 0
    wanted, unit = budget.data_wanted(settings), "tokens" if budget.steps else "seconds"
    display.say(
        f"The target's scores will take about {corpus.expected_size(wanted, unit) / 1e6:.0f} MB in "
        f"{corpus.folder} (the limit is {corpus.store.cache_limit / 1e9:g} GB)."
    )
    if settings.layers:  # first, so that the data gets its share of the time that is really left
        student.draft = _cut(corpus, student.over_target_tokens(), settings.layers, display)
    deadline = budget.writing_deadline(corpus.store.seconds)
    return _write_data(corpus, wanted, unit, deadline, display)


def _write_data(corpus: Corpus, wanted: float, unit: str, deadline: float, display: Display) -> int:
    """Returns the number of shards. A cached one counts for the time that it once took."""
    store, count, have, more = corpus.store, 0, 0.0, True
    with display.bar("Writing data") as show:
        while more:
            count, shard = count + 1, corpus.shard(count)
            have += getattr(shard, unit)
            show(have / max(have, wanted), f"shard {count}")
            store.save_record()
            in_time = store.seconds + shard.seconds < deadline or corpus.path(count).exists()
            short = have * (1 + 0.5 / count) < wanted  # by more than half a shard
            more = store.agreed(in_time and short and count < corpus.most_shards)
    return count


def _cut(corpus: Corpus, draft: Pretrained, count: int, display: Display) -> Pretrained:
    """The draft with only `count` of its layers.

    The choice is recorded for resuming, since layers differ in their windows too.
    """
    store = corpus.store
    if "layers" not in store.record:
        display.say(f"Choosing {count} of {draft.config.layers} layers.")
        with store.stages("choosing layers"):
            store.save_record(layers=surgery.choose_layers(draft, count, corpus.shard(0).samples))
    kept = store.record["layers"]
    known = isinstance(kept, list) and all(type(i) is int for i in kept)
    if not known or len(kept) != count or not set(kept) <= set(range(draft.config.layers)):
        raise StorageError(f"The list of layers in {store.path / RECORD} is damaged. Restore it.")
    return surgery.select_layers(draft, kept)
