"""A pattern's automaton over tokens. Tokens that act alike in every state share a column."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from time import monotonic

import numpy as np

from specjax.errors import OptionError
from specjax.grammar import worker
from specjax.text.tokenizer import Tokenizer

SECONDS = 10.0
MAX_ENTRIES = 2**24

_REMEDY = "Lower its lengths and counts, or nest less."


@dataclass(frozen=True, eq=False)
class Automaton:
    """State 0 is dead and 1 is the start. Each allowed token is an end token, or leads to one."""

    pattern: str
    table: np.ndarray
    """[states, columns]: the next state. The last column has the one token allowed, or -1."""
    columns: np.ndarray
    """Each token's."""


@functools.lru_cache(maxsize=64)
def compile_pattern(
    pattern: str, tokenizer: Tokenizer, vocab_size: int, stop_tokens: tuple[int, ...]
) -> Automaton:
    """The end tokens are allowed where the pattern has matched, and nowhere else."""
    spellings = tokenizer.spellings
    words = [b"\0" if i in stop_tokens else _usable(spellings.get(i)) for i in range(vocab_size)]
    return over_words(pattern, words)


def _usable(word: bytes | None) -> bytes | None:
    return word if word and 0 not in word else None


def over_words(pattern: str, words: list[bytes | None]) -> Automaton:
    """From each token's bytes: a zero for an end token, and None for one that is never allowed."""
    deadline = monotonic() + SECONDS
    by_byte = _over_bytes(pattern)
    table, columns = _over_tokens(by_byte, words, deadline)
    table = _without_dead_ends(table, ends=by_byte[:, 0][by_byte[:, 0] > 0])
    if not table[1].any():
        raise OptionError("This model's tokens cannot spell anything that the grammar allows.")
    allowed, examples = table > 0, np.unique(columns, return_index=True)[1]
    alone = allowed.sum(1) == 1
    only = allowed.argmax(1)
    forced = np.where(alone & (np.bincount(columns)[only] == 1), examples[only], -1)
    return Automaton(pattern, np.column_stack([table, forced.astype(np.int32)]), columns)


def _over_bytes(pattern: str) -> np.ndarray:
    command = sys.executable, "-P", worker.__file__
    paths = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(
            command, input=pattern.encode(), capture_output=True, timeout=SECONDS, env=paths
        )
    except subprocess.TimeoutExpired:
        raise _too_slow() from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().partition("\n")[0] or "it was killed"
        raise OptionError(
            f"The grammar is too large, or cannot be compiled: {reason:.200}. {_REMEDY}"
        )
    return np.frombuffer(done.stdout, np.uint16).reshape(-1, 256)


def _over_tokens(
    by_byte: np.ndarray, words: list[bytes | None], deadline: float
) -> tuple[np.ndarray, np.ndarray]:
    """A word's effect is where it takes each state. Few differ, so each is worked out once."""
    by_byte, dead = np.ascontiguousarray(by_byte.T), 1
    effects = [np.arange(by_byte.shape[1], dtype=np.uint16).tobytes(), bytes(by_byte[0].nbytes)]
    known = {effect: number for number, effect in enumerate(effects)}

    @functools.cache
    def after(effect: int, byte: int) -> int:
        new = by_byte[byte].take(np.frombuffer(effects[effect], np.uint16)).tobytes()
        if known.setdefault(new, len(effects)) == len(effects):
            effects.append(new)
        if len(effects) * by_byte.shape[1] > 4 * MAX_ENTRIES:
            raise _too_large()
        if monotonic() > deadline:
            raise _too_slow()
        return known[new]

    firsts: dict[bytes, int] = {}
    alike = bytes(firsts.setdefault(row.tobytes(), byte) for byte, row in enumerate(by_byte))
    found = [functools.reduce(after, w.translate(alike), 0) if w else dead for w in words]
    used, columns = np.unique(found, return_inverse=True)
    if (len(used) + 1) * by_byte.shape[1] > MAX_ENTRIES:
        raise _too_large()
    table = np.column_stack([np.frombuffer(effects[effect], np.uint16) for effect in used])
    return table, columns.astype(np.int32)


def _without_dead_ends(table: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A vocabulary may lack a byte, or its only token for one may be an end token."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    states, columns = np.array(np.nonzero(table), np.int32)  # older SciPy takes no wider index
    back = coo_array(
        (np.ones(len(states), bool), (table[states, columns], states)), (len(table),) * 2
    )
    steps = csgraph.dijkstra(back.tocsr(), indices=np.unique(ends), unweighted=True, min_only=True)
    return np.where(np.isfinite(steps)[table], table, 0)


def _too_slow() -> OptionError:
    return OptionError(f"The grammar took over {SECONDS:g} seconds to compile. {_REMEDY}")


def _too_large() -> OptionError:
    return OptionError(f"The grammar is too large: over {MAX_ENTRIES:,} transitions. {_REMEDY}")
