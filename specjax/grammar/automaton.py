"""Compiles a pattern to a finite automaton over a model's tokens."""

import contextlib
import functools
import warnings
from dataclasses import dataclass, replace

import numpy as np

from specjax.errors import OptionError
from specjax.grammar.cache import Cache
from specjax.grammar.limits import REMEDY, TooLargeError, check_time, time_limit
from specjax.grammar.patterns import Pattern
from specjax.grammar.terms import byte_table
from specjax.text.tokenizer import Tokenizer

MAX_ENTRIES = 2**24
"""The most entries in an automaton's table: 64 MiB on the device, as int32."""
_MAX_WORKING_ENTRIES = 4 * MAX_ENTRIES
"""Building the table takes more room, since the tokens' prefixes have columns too."""

_TOO_LARGE = f"The grammar is too large: over {MAX_ENTRIES:,} transitions. {REMEDY}"


@dataclass(frozen=True, eq=False)
class Automaton:
    """A deterministic automaton over tokens.

    State 0 is dead and state 1 is the start. A token is allowed if it leads to a state other than
    0. Every allowed token is an end token, or leads to a state from which one can be reached.
    Tokens that have the same next state in every state share one column of the table.
    """

    table: np.ndarray
    """The next state, as [states, columns]. An extra last column holds each state's forced token:
    its only allowed token, or -1 if it does not have exactly one."""
    columns: np.ndarray
    """The table's column for each token id."""
    skips_space: bool = False
    """Whether a space at the very start is no part of the text."""
    warnings: tuple[str, ...] = ()
    """What the user should know of how the pattern was read."""

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + self.columns.nbytes


_CACHE: Cache[Automaton] = Cache(max_count=64, max_bytes=2**28)
"""Holds every schema of a usual program, and four tables of the largest size."""


def compile_pattern(
    pattern: Pattern, tokenizer: Tokenizer, vocab_size: int, stop_tokens: tuple[int, ...]
) -> Automaton:
    """Builds a model's automaton. It allows `stop_tokens` only where the pattern has matched."""

    def build() -> Automaton:
        words = words_of(tokenizer, vocab_size, stop_tokens)
        return over_words(pattern, words, tokenizer.has_dummy_space)

    automaton = _CACHE.get((pattern, tokenizer, vocab_size, stop_tokens), build)
    for message in automaton.warnings:
        warnings.warn(message, stacklevel=2)
    return automaton


def check_pattern(pattern: Pattern) -> None:
    """Raises what `compile_pattern` would, in far less time, unless the fault is the size."""
    with contextlib.suppress(TooLargeError, RecursionError), time_limit():
        next(pattern.candidates(), None)


def words_of(
    tokenizer: Tokenizer, vocab_size: int, stop_tokens: tuple[int, ...]
) -> list[bytes | None]:
    """The bytes of each token: one NUL for an end token, and None for one that is never allowed."""
    usable = {i: word for i, word in tokenizer.spellings.items() if word and b"\0" not in word}
    return [b"\0" if i in stop_tokens else usable.get(i) for i in range(vocab_size)]


def over_words(pattern: Pattern, words: list[bytes | None], dummy_space: bool = False) -> Automaton:
    """Builds the automaton of a vocabulary, from the first of the pattern's candidates that fits.

    `words` is as `words_of` returns it. With `dummy_space`, a text's first word is spelt with a
    space that decoding drops.
    """
    fault = f"The grammar is too large. {REMEDY}"
    try:
        with time_limit():
            for term, notes in pattern.candidates():
                try:
                    automaton = _from_bytes(byte_table(term), words, dummy_space)
                    return replace(automaton, warnings=notes)
                except TooLargeError as error:
                    fault = str(error)
    except RecursionError:
        fault = "The grammar is nested too deep, or a $ref leads back to itself."
    except OptionError as error:
        fault = str(error)
    raise OptionError(fault)  # Raised here, it keeps no half-built automaton alive.


def _from_bytes(by_byte: np.ndarray, words: list[bytes | None], dummy_space: bool) -> Automaton:
    """Builds the automaton over tokens from the next state for each state and byte."""
    if skips_space := dummy_space and not by_byte[1, ord(" ")]:
        by_byte = _after_optional_space(by_byte)
    table, columns = _over_tokens(by_byte, words)
    table = _without_dead_ends(table, ends=by_byte[:, 0][by_byte[:, 0] > 0])
    if not table[1].any():
        raise OptionError("This model's tokens cannot spell anything that the grammar allows.")
    allowed, first_tokens = table > 0, np.unique(columns, return_index=True)[1]
    single = allowed.sum(1) == 1
    only = allowed.argmax(1)
    forced = np.where(single & (np.bincount(columns)[only] == 1), first_tokens[only], -1)
    return Automaton(np.column_stack([table, forced.astype(np.int32)]), columns, skips_space)


def _after_optional_space(by_byte: np.ndarray) -> np.ndarray:
    """The old start moves to the last state, and the new one also leads there by a space."""
    table = np.vstack([by_byte, by_byte[1]])
    table[table == 1] = table[1, ord(" ")] = len(by_byte)
    return table


def _over_tokens(by_byte: np.ndarray, words: list[bytes | None]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the table over tokens, and the column of each token in it.

    The *effect* of some bytes is the state to which they take each state. Most tokens share their
    effect with others, so each distinct effect is computed once and becomes one column. Effect 0
    is that of no bytes, and effect 1 takes every state to the dead one.
    """
    by_byte, dead = np.ascontiguousarray(by_byte.T), 1
    effects = [np.arange(by_byte.shape[1], dtype=np.uint16).tobytes(), bytes(by_byte[0].nbytes)]
    known = {effect: number for number, effect in enumerate(effects)}

    @functools.cache
    def after(effect: int, byte: int) -> int:
        new = by_byte[byte].take(np.frombuffer(effects[effect], np.uint16)).tobytes()
        if known.setdefault(new, len(effects)) == len(effects):
            effects.append(new)
        if len(effects) * by_byte.shape[1] > _MAX_WORKING_ENTRIES:
            raise TooLargeError(_TOO_LARGE)
        check_time()
        return known[new]

    firsts: dict[bytes, int] = {}
    canonical = bytes(firsts.setdefault(row.tobytes(), byte) for byte, row in enumerate(by_byte))
    found = [functools.reduce(after, w.translate(canonical), 0) if w else dead for w in words]
    used, columns = np.unique(found, return_inverse=True)
    if (len(used) + 1) * by_byte.shape[1] > MAX_ENTRIES:
        raise TooLargeError(_TOO_LARGE)
    table = np.column_stack([np.frombuffer(effects[effect], np.uint16) for effect in used])
    return table, columns.astype(np.int32)


def _without_dead_ends(table: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Removes the transitions into states from which no tokens lead to an end.

    Such states arise when a vocabulary lacks a byte, or has it only in an end token.
    """
    from scipy.sparse import coo_array, csgraph  # slow to import

    states, columns = np.array(np.nonzero(table), np.int32)  # older SciPy takes no wider index
    reversed_edges = table[states, columns], states
    back = coo_array((np.ones(len(states), bool), reversed_edges), (len(table),) * 2)
    steps = csgraph.dijkstra(back.tocsr(), indices=np.unique(ends), unweighted=True, min_only=True)
    return np.where(np.isfinite(steps)[table], table, 0)
