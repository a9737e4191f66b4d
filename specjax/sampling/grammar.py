"""Each row's automaton, on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.loops import short_scan

_SMALLEST = 2**20


class Grammar(NamedTuple):
    """The table is flat, so that automata of many shapes share one program."""

    table: Int[Array, "*batch size"]
    """For each state: the next by column, 0 if none, and then the only token allowed or -1."""
    width: Int[Array, "*batch"]
    columns: Int[Array, "*batch vocab"]
    state: Int[Array, "*batch"]

    @classmethod
    def of(cls, automaton: Any, size: int, vocab: int) -> "Grammar":
        """One row's, on the host. With no automaton, it allows everything."""
        table = automaton.table if automaton else np.array([[0, -1], [1, -1]], np.int32)
        columns = automaton.columns if automaton else np.zeros(vocab, np.int32)
        padded = np.pad(table.ravel(), (0, size - table.size))
        arrays: Any = padded, np.int32(table.shape[1]), columns, np.int32(1)
        return cls(*arrays)

    def after(self, states: Int[Array, " batch"], tokens: Int[Array, " batch"]) -> Array:
        columns = jnp.take_along_axis(self.columns, tokens[:, None], 1, mode="clip")
        return self._cells(states[:, None], columns[:, None])[:, 0, 0]

    def path(self, tokens: Int[Array, "batch k"], steps: Int[Array, "batch n"]) -> Array:
        """The states after each number of the tokens."""

        def advance(states: Array, column: Array) -> tuple[Array, Array]:
            return self.after(states, column), states

        last, earlier = short_scan(advance, self.state, tokens.T)
        return jnp.take_along_axis(jnp.concatenate([earlier, last[None]]).T, steps, 1, mode="clip")

    def allowed(self, states: Int[Array, "batch slots"]) -> Bool[Array, "batch slots vocab"]:
        return self._cells(states, self.columns[:, None]) > 0

    def forced(self, states: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """The only token that each state allows, or -1."""
        return self._cells(states[:, None], self.width[:, None, None] - 1)[:, 0, 0]

    def _cells(self, states: Array, columns: Array) -> Array:
        at = (states * self.width[:, None])[..., None] + columns
        return jax.vmap(lambda table, at: table.at[at].get(mode="promise_in_bounds"))(
            self.table, at
        )


def table_size(automata: list[Any]) -> int:
    """Room for the largest, as a power of 4 so that few shapes are compiled. 0 if there is none."""
    most = max((automaton.table.size for automaton in automata if automaton), default=0)
    return most and max(_SMALLEST, 4 ** -(-(most - 1).bit_length() // 2))
