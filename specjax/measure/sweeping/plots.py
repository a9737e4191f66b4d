"""A sweep's two figures. Bars are one standard error."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjax.figures import panels
from specjax.measure.estimates import Estimate
from specjax.measure.sweeping.rows import Row

_AGAINST_SPEED = {
    "distance_per_token": "distance from p, a token",
    "repetition": "repeated runs of four tokens",
    "accuracy": "right answers",
    "log_loss": "the target's log-loss, nats a token",
}


def verifiers(path: Path, rows: Sequence[Row]) -> None:
    """Each kind of damage against speed, and the log-loss along the text."""
    keys = [key for key in _AGAINST_SPEED if any(row[key] for row in rows)][:3]
    with panels(path, 2, 2, width=5) as (*others, cascade):
        for number, row in enumerate(rows):
            marker = "o" if row["lossy"] else "s"
            style = {"color": f"C{number % 10}", "marker": marker, "label": row["name"]}
            style |= {"markerfacecolor": "white"} if number >= 10 else {}
            for axes, key in zip(others, keys, strict=False):
                _draw(axes, [row["speed_over_exact"]], [row[key]], linestyle="none", **style)
                axes.set(xlabel="speed over exact speculation", ylabel=_AGAINST_SPEED[key])
            spans = row["log_loss_by_position"]
            middles = [Estimate((span["start"] + span["end"]) / 2, None) for span in spans]
            _draw(cascade, middles, [span["log_loss"] for span in spans], **style)
        cascade.set(xlabel="position in the output", ylabel=_AGAINST_SPEED["log_loss"])
        cascade.figure.legend(
            *cascade.get_legend_handles_labels(), loc="outside upper left", ncols=5
        )


def temperatures(path: Path, rows: Sequence[Row]) -> None:
    with panels(path, 1, 2, width=5) as (kept, speed):
        for number, cut in enumerate(dict.fromkeys(row["top_k"] for row in rows)):
            own = [row for row in rows if row["top_k"] == cut or not row["temperature"]]
            heats, colour = [Estimate(row["temperature"], None) for row in own], f"C{number}"
            name = f"top_k = {cut}" if cut else "no top_k"
            for axes, key, style in [
                (kept, "acceptance", {"fmt": "o", "label": f"measured, {name}"}),
                (kept, "overlap", {"label": f"1 - D_LK, {name}"}),
                (speed, "tokens_per_second", {"fmt": "o-", "label": name}),
            ]:
                _draw(axes, heats, [row[key] for row in own], color=colour, **style)
        kept.set(xlabel="temperature", ylabel="acceptance", ylim=(0, 1))
        speed.set(xlabel="temperature", ylabel="tokens a second", ylim=(0, None))
        kept.legend(), speed.legend()


def _draw(axes: Any, xs: Sequence[Any], ys: Sequence[Any], **style: Any) -> None:
    points = [(x, y) for x, y in zip(xs, ys, strict=True) if x and y]
    values, errors = (
        [[getattr(point[axis], name) or 0 for point in points] for axis in (0, 1)]
        for name in Estimate._fields
    )
    axes.errorbar(*values, xerr=errors[0], yerr=errors[1], elinewidth=0.6, **style)
