"""The comparison as a table and a plot."""

from pathlib import Path

from specjax.figures import panels
from specjax.files import write_text


def write(folder: Path, speeds: dict[str, float], figures: dict[str, str]) -> str:
    """Writes peers.md and peers.png, and returns the first."""
    rates = {name: f"{speed:.1f}" for name, speed in speeds.items()}
    text = f"{_table('Decoder', 'Tokens/s', rates)}\n{_table('Measure', 'Result', figures)}"
    write_text(folder / "peers.md", text)

    names = sorted(speeds, key=speeds.get)
    colours = ["C0" if name.startswith("specjax") else "grey" for name in names]
    with panels(folder / "peers.png", 1, 1, width=8) as (axes,):
        axes.bar_label(axes.barh(names, [speeds[n] for n in names], color=colours), fmt=" %.1f")
        axes.set(xlabel="tokens a second")
        axes.margins(x=0.12)
    return text


def _table(first: str, second: str, rows: dict[str, str]) -> str:
    lines = [(first, second), ("---", "---"), *rows.items()]
    return "".join(f"| {name} | {value} |\n" for name, value in lines)
