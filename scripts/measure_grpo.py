"""Run grpo.py, and time further rollouts plainly, with its learning draft and with a frozen one."""

import time
from pathlib import Path

import grpo
import numpy as np
from matplotlib.figure import Figure

from specjax.cli import run
from specjax.generation.completion import total


def main(steps: int = 25, every: int = 4, plot: Path = Path("drift.png")) -> None:
    """Every few steps, the three take turns on each prompt, with seeds that were not trained on."""
    rows, frozen = [], None
    for step, (policy, prompts, draft, reward) in enumerate(grpo.train(steps)):
        frozen = frozen or draft
        if step % every:
            continue
        drafts = {"plain": None, "Learner": draft, "frozen": frozen}
        seconds, stats = dict.fromkeys(drafts, 0.0), {name: [] for name in drafts}
        if not rows:
            grpo.rollouts(policy, prompts[:1], None, 0)  # compiles plain decoding
        for index, prompt in enumerate(prompts):
            for name, own in drafts.items():
                start = time.perf_counter()
                outs = grpo.rollouts(policy, [prompt], own, seed=1000 * (step + 1) + index)
                seconds[name] += time.perf_counter() - start
                stats[name] += [out.stats for out in outs]
        sums = {name: total(each) for name, each in stats.items()}
        speed = {name: sums[name].new_tokens / seconds[name] for name in drafts}
        gains = [speed[name] / speed["plain"] for name in ("Learner", "frozen")]
        rows.append([step, reward, sums["Learner"].alpha, sums["frozen"].alpha, *gains])
    print("| Step | Reward | alpha, Learner | alpha, frozen | Speed, Learner | Speed, frozen |")
    print("|---" * 6 + "|")
    for step, *figures in (table := np.array(rows, float)):
        print(f"| {step:.0f} | " + " | ".join(f"{x:.2f}" for x in figures) + " |")
    axes = (figure := Figure(figsize=(6, 3.5), layout="constrained")).subplots()
    axes.plot(table[:, 0], table[:, 2:4], marker="o", label=["With a Learner", "Frozen"])
    axes.set(xlabel="Steps of GRPO", ylabel="Acceptance (alpha)")
    axes.legend()
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    run(main)
