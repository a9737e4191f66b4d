"""The results as text and as a plot."""

from pathlib import Path

from specjax.figures import panels

_STAGES = "draft", "verify", "sampling"


def decoding(run: dict) -> str:
    lines = [
        f"Batch {run['batch']}: plain decoding makes {run['plain_tokens_per_second']:.1f} tokens/s "
        f"a row, {run['share_of_roofline']:.0%} of the memory roofline."
    ]
    for row in run["stage_seconds"]:
        times = ", ".join(f"{name} {1e3 * row[name]:.2f}" for name in _STAGES)
        lines += [f"  k = {row['k']}: {times} ms; top-k and top-p add {1e3 * row['filters']:.2f}"]
    for row in run["synthetic"]:
        lines += [
            f"  Synthetic acceptance {row['acceptance']}, k = {row['k']}: {row['speedup']:.2f} "
            f"times plain; theory {row['predicted']:.2f}"
        ]
    compiling = ", ".join(f"{name} {s:.0f} s" for name, s in run["compile_seconds"].items())
    return "\n".join([*lines, f"  Compiling: {compiling}"])


def block(run: dict) -> str:
    rows = run["synthetic"]
    speeds = ", ".join(f"{row['speedup']:.2f} at {row['acceptance']}" for row in rows)
    return f"A DSpark of {rows[0]['k']} drafts, over plain, by synthetic acceptance: {speeds}."


def tree(run: dict) -> str:
    chain, seconds = run["chain_seconds"], run["tree_seconds"]
    return (
        f"A tree of {run['tree']} and depth {run['k']}: {1e3 * seconds:.2f} ms a round. It pays if "
        f"it keeps {seconds / chain:.2f} times the tokens of a chain as deep."
    )


def long(run: dict) -> str:
    (row,) = run["synthetic"]
    return (
        f"After {run['context']:,} tokens: {run['plain_tokens_per_second']:.1f} tokens/s, "
        f"{run['share_of_roofline']:.0%} of the roofline; {row['speedup']:.2f} times that at "
        f"synthetic acceptance {row['acceptance']}."
    )


def stream(run: dict) -> str:
    return (
        f"A stream: {run['plain']:.1f} tokens/s, and {run['speculative']:.1f} at synthetic "
        f"acceptance {run['acceptance']}."
    )


def auto(run: dict) -> str:
    return (
        f"auto, greedy: {run['speedup']:.2f} times plain, after {run['compile_seconds']:.0f} s of "
        "measuring and compiling."
    )


def training(run: dict) -> str:
    return (
        f"Training the draft: {run['tokens_per_second']:,.0f} tokens/s, at "
        f"{run['flop_utilisation']:.0%} of the peak FLOPs."
    )


def traced(run: dict) -> str:
    return (
        f"Rounds of k = {run['k']} at batch {run['batch']}, by a trace: {run['kernels']:.0f} "
        f"kernels and {run['waits']:.1f} waits on the host a round."
    )


def peer(run: dict) -> str:
    if "skipped" in run:
        return f"transformers was skipped: {run['skipped']}."
    return f"transformers, plain, on {run['device']}: {run['tokens_per_second']:.1f} tokens/s."


def real(run: dict) -> str:
    return f"On real prompts, greedy: {run['speedup']:.2f} times plain."


def plot(path: Path, pairs: list[dict]) -> None:
    with panels(path, len(pairs), 2, width=5.5) as every:
        for pair, stages, speed in zip(pairs, every[::2], every[1::2], strict=True):
            for run in pair["decoding"]:
                _draw(stages, speed, run)
            stages.set(title=pair["target"], ylabel="milliseconds a round")
            stages.tick_params(axis="x", labelsize=7)
            speed.set(xlabel="acceptance (synthetic)", ylabel="speed over plain decoding")
            speed.set_title("Points: measured. Lines: theory, from the stages' times.", size=10)
            if pair["decoding"]:
                stages.legend(stages.containers[: len(_STAGES)], _STAGES), speed.legend()


def _draw(stages, speed, run: dict) -> None:
    rows, synthetic = run["stage_seconds"], run["synthetic"]
    names = [f"k = {row['k']}\nbatch {run['batch']}" for row in rows]
    for i, stage in enumerate(_STAGES):
        below = [1e3 * sum(row[name] for name in _STAGES[:i]) for row in rows]
        stages.bar(names, [1e3 * row[stage] for row in rows], bottom=below, color=f"C{i}")
    rates, measured, predicted = (
        [row[key] for row in synthetic] for key in ("acceptance", "speedup", "predicted")
    )
    (line,) = speed.plot(rates, predicted, label=f"batch {run['batch']}")
    speed.plot(rates, measured, "o", color=line.get_color())
