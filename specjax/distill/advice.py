"""What a run's measurements say about using its draft."""

from enum import Enum

from specjax.distill.result import Result

_LEAST_USEFUL = 0.2
"""A draft that cost nothing would give at most 1 / (1 - alpha) tokens a round. Below this alpha,
the cost of drafting and of verifying takes all of that gain."""
_TIMING_ERROR = 0.03
"""Timing the steps of two different drafts moves their predicted speeds by about this share."""


class Verdict(Enum):
    """Each value says it to the user."""

    USELESS = (
        "It is accepted too rarely for its cost to speed up decoding, so do not use it yet. "
        "A larger budget may raise its acceptance."
    )
    NO_BETTER = (
        "It is predicted to be no faster than the draft that it was trained from, so keep that "
        "one. A larger budget extends the run."
    )
    UNSURE = (
        "The held-out prompts cannot show that it is faster than the draft that it was trained "
        "from, so keep that one unless `specjax plan` measures a gain."
    )
    BETTER = "It is predicted to be faster than the draft that it was trained from."


def judge(result: Result, is_cut: bool) -> Verdict:
    """`is_cut` says that the draft lost layers or tokens, and so costs less than the given one.

    Otherwise the weights of step 0 are the given ones, whatever the measurements say.
    """
    before, after, margin = result.speedup_before, result.speedup_after, result.margin_of_gain
    if result.alpha_after < _LEAST_USEFUL:
        return Verdict.USELESS
    if not is_cut and not result.best_step:
        return Verdict.NO_BETTER
    if after is not None and after <= 1:
        return Verdict.USELESS
    if before is not None and after is not None and after <= before:
        return Verdict.NO_BETTER
    if before is None or after is None or margin is None:
        return Verdict.UNSURE
    is_clear = after - before > margin + is_cut * _TIMING_ERROR * before
    return Verdict.BETTER if is_clear else Verdict.UNSURE


def describe_speed(result: Result) -> str:
    """The prediction as a sentence. A result of an earlier release has none."""

    def figure(value: float, margin: float | None, sign: str = "") -> str:
        return f"{value:{sign}.2f}" + ("" if margin is None else f" ± {margin:.2f}")

    before, after = result.speedup_before, result.speedup_after
    if before is None or after is None:
        return "This run has no prediction of speed."
    return (
        f"Predicted speed-up {figure(before, result.margin_before)} before, "
        f"{figure(after, result.margin_after)} after: "
        f"a change of {figure(after - before, result.margin_of_gain, '+')}."
    )
