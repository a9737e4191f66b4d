"""llama.cpp, through its own programs and by its own clock."""

import functools
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from peers.race import Decode, Prompt
from specjax import SpecjaxError
from specjax.machine import usable_cores

PROGRAMS = "llama-bench", "llama-completion", "llama-speculative-simple"

_NGRAM = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"
_SPECULATIVE = {
    "draft, k = 2": "--spec-type draft-simple --spec-draft-n-max 2 --spec-draft-p-min 0",
    "draft, k = 3": "--spec-type draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0",
    "draft, k = 7, p-min 0.5": "--spec-type draft-simple --spec-draft-n-max 7 "
    "--spec-draft-p-min 0.5",
    "n-gram": f"--spec-type ngram-simple {_NGRAM}",
    "n-gram and draft, k = 3": f"--spec-type ngram-simple,draft-simple {_NGRAM} "
    "--spec-draft-n-max 3 --spec-draft-p-min 0",
}


@dataclass(frozen=True)
class LlamaCpp:
    binaries: Path
    draft: Path

    def settings(self, target: Path) -> dict[str, Decode]:
        speculative = {
            name: functools.partial(self._speculative, target, flags.split())
            for name, flags in _SPECULATIVE.items()
        }
        return {"plain": functools.partial(self._plain, target)} | speculative

    def rate(self, model: Path, prompt: int, new: int, repeats: int) -> float:
        """Tokens a second, for a prompt or for new tokens."""
        flags = "-m", model, "-p", prompt, "-n", new, "-r", repeats, "-o", "json"
        return json.loads(self._run("llama-bench", *flags).stdout)[0]["avg_ts"]

    def _plain(self, target: Path, prompt: Prompt, budget: int) -> tuple[int, float]:
        log = self._complete("llama-completion", target, prompt, budget, "-no-cnv")
        milliseconds, tokens = _find(r"(?<!prompt) eval time = +([\d.]+) ms / +(\d+) runs", log)
        return int(tokens), float(milliseconds) / 1e3

    def _speculative(
        self, target: Path, flags: list[str], prompt: Prompt, budget: int
    ) -> tuple[int, float]:
        log = self._complete(PROGRAMS[2], target, prompt, budget, "-md", self.draft, *flags)
        tokens, seconds = _find(r"decoded +(\d+) tokens in +([\d.]+) seconds", log)
        return int(tokens), float(seconds)

    def _complete(self, program: str, target: Path, prompt: Prompt, budget: int, *more) -> str:
        context = len(prompt.ids) + budget + 64
        flags = "-m", target, "-p", prompt.text, "--no-escape", "-n", budget, "-c", context
        return self._run(program, *flags, "--temp", 0, *more).stderr

    def _run(self, program: str, *flags: object) -> subprocess.CompletedProcess[str]:
        command = map(str, [self.binaries.resolve() / program, "-t", usable_cores(), *flags])
        done = subprocess.run(
            list(command), stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        if done.returncode:
            raise SpecjaxError(f"{program} failed: {done.stderr[-500:]}")
        return done


def _find(pattern: str, log: str) -> tuple[str, ...]:
    if not (match := re.search(pattern, log)):
        raise SpecjaxError(f"This llama.cpp reports its times in an unknown way: {log[-500:]}")
    return match.groups()
