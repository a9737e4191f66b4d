"""A sweep's two plots. Bars are one standard error."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjax.figures import Axes, panels
from specjax.measure.estimates import Estimate
from specjax.measure.sweeping.metrics import Metrics

_AGAINST_SPEED = {
    "distance_per_token": "distance from p, a token",
    "repetition": "repeated runs of four tokens",
    "accuracy": "right answers",
    "log_loss": "the target's log-loss, nats a token",
}


def verifiers(path: Path, lines: Sequence[Metrics]) -> None:
    """Plots each kind of damage against speed, and the log-loss along the text."""
    keys = [key for key in _AGAINST_SPEED if any(line[key] for line in lines)][:3]
    with panels(path, 2, 2, width=5) as (*others, along):
        for number, line in enumerate(lines):
            marker = "o" if line["lossy"] else "s"
            style = {"color": f"C{number % 10}", "marker": marker, "label": line["name"]}
            style |= {"markerfacecolor": "white"} if number >= 10 else {}  # the colours repeat
            for axes, key in zip(others, keys, strict=False):
                _draw(axes, [line["speed_over_exact"]], [line[key]], linestyle="none", **style)
                axes.set(xlabel="speed over exact speculation", ylabel=_AGAINST_SPEED[key])
            spans = line["log_loss_by_position"]
            middles = [Estimate((span["start"] + span["end"]) / 2, None) for span in spans]
            _draw(along, middles, [span["log_loss"] for span in spans], **style)
        along.set(xlabel="position in the output", ylabel=_AGAINST_SPEED["log_loss"])
        along.figure.legend(*along.get_legend_handles_labels(), loc="outside upper left", ncols=5)


def temperatures(path: Path, lines: Sequence[Metrics]) -> None:
    """Plots acceptance and speed against temperature. Each top-k's curve has the greedy point."""
    with panels(path, 1, 2, width=5) as (kept, speed):
        for number, cut in enumerate(dict.fromkeys(line["top_k"] for line in lines)):
            own = [line for line in lines if line["top_k"] == cut or not line["temperature"]]
            xs, colour = [Estimate(line["temperature"], None) for line in own], f"C{number}"
            name = f"top_k = {cut}" if cut else "no top_k"
            ys = {key: [line[key] for line in own] for key in own[0]}
            _draw(kept, xs, ys["acceptance"], color=colour, fmt="o", label=f"measured, {name}")
            _draw(kept, xs, ys["overlap"], color=colour, label=f"1 - D_LK, {name}")
            _draw(speed, xs, ys["tokens_per_second"], color=colour, fmt="o-", label=name)
        kept.set(xlabel="temperature", ylabel="acceptance", ylim=(0, 1))
        speed.set(xlabel="temperature", ylabel="tokens a second", ylim=(0, None))
        kept.legend(), speed.legend()


def _draw(axes: Axes, xs: list[Estimate], ys: list[Estimate], **style: Any) -> None:
    """Draws the points that have both coordinates, with their error bars."""
    known = [(x, y) for x, y in zip(xs, ys, strict=True) if x and y]
    points = [(x.value, x.error or 0, y.value, y.error or 0) for x, y in known]
    x, dx, y, dy = ([point[i] for point in points] for i in range(4))
    axes.errorbar(x, y, xerr=dx, yerr=dy, elinewidth=0.6, **style)
