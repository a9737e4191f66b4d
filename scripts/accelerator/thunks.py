"""What the host does in a GPU program, from XLA's list of thunks."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

GRAPH, LOOP, CONDITIONAL = "CommandBuffer", "While", "Conditional"


class Thunk(NamedTuple):
    kind: str
    inner: list["Thunk"]
    """A graph's commands, a loop's body without its test, or all of a conditional's branches."""

    def main_loop(self) -> "Thunk":
        """The last loop at this level."""
        return [thunk for thunk in self.inner if thunk.kind == LOOP][-1]

    def on_the_host(self) -> Counter[str]:
        """The CUDA graphs and all that is outside them, by kind. A loop's body counts once."""
        return Counter(self._outside())

    def _outside(self) -> Iterator[str]:
        for thunk in self.inner:
            yield thunk.kind
            if thunk.kind != GRAPH:
                yield from thunk._outside()


def parse(text: str) -> Thunk:
    text = re.sub(r"(?ms)^ *condition:$.*?^ *body:$", "", text)
    open_thunks = [(-1, program := Thunk("Program", []))]
    for indent, kind in re.findall(r"(?m)^( *)\d+: k(\w+)", text):
        while open_thunks[-1][0] >= len(indent):
            open_thunks.pop()
        open_thunks[-1][1].inner.append(thunk := Thunk(kind, []))
        open_thunks.append((len(indent), thunk))
    return program
