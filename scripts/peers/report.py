"""The comparison as a table and a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from specjax.files import replacing, write_text


def write(folder: Path, speeds: dict[str, float], figures: dict[str, str]) -> str:
    """Writes peers.md and peers.png, and returns the first."""
    rates = {name: f"{speed:.1f}" for name, speed in speeds.items()}
    text = f"{_table('Decoder', 'Tokens/s', rates)}\n{_table('Measure', 'Result', figures)}"
    write_text(folder / "peers.md", text)

    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes, names = figure.subplots(), sorted(speeds, key=speeds.get)
    colours = ["C0" if name.startswith("specjax") else "grey" for name in names]
    axes.bar_label(axes.barh(names, [speeds[n] for n in names], color=colours), fmt=" %.1f")
    axes.set(xlabel="tokens a second")
    axes.margins(x=0.12)
    with replacing(folder / "peers.png") as temporary:
        figure.savefig(temporary, format="png", dpi=100)
    return text


def _table(first: str, second: str, rows: dict[str, str]) -> str:
    lines = [(first, second), ("---", "---"), *rows.items()]
    return "".join(f"| {name} | {value} |\n" for name, value in lines)
