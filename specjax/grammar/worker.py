"""A script that reads a pattern on standard input, and writes its automaton over bytes.

outlines-core cannot be interrupted, so it runs in this child process, which can be killed. The
output is a table of uint16 with 256 next states for each state. State 0 is dead, state 1 is the
start, and byte 0 ends the text.
"""

import contextlib
import sys
from array import array

MAX_STATES = 2**15
"""State numbers are stored in 16 bits."""
_MAX_BYTES = 2**31
"""The limit on this process's memory, so that an exploding grammar cannot exhaust the machine's."""


def transitions(pattern: str) -> array:
    """Returns the pattern's table, as the module describes it."""
    from outlines_core import Index, Vocabulary

    # The first NUL keeps outlines-core from also building a search for the pattern, which takes
    # exponential time. The last keeps a short match from hiding a longer one, as in a|ab.
    index = Index(rf"\x00(?:{pattern})\x00", Vocabulary(256, {bytes([b]): [b] for b in range(256)}))
    moves = index.get_transitions()
    if len(moves) > MAX_STATES:
        raise ValueError(f"it has {len(moves):,} states, and the limit is {MAX_STATES:,}")
    start = moves.pop(index.get_initial_state())[0]
    numbers = {state: n for n, state in enumerate([start, *sorted(moves.keys() - {start})], 1)}
    table = array("H", bytes(2 * 256 * (len(numbers) + 1)))
    for state, row in moves.items():
        for byte in row.keys() - {256}:
            table[256 * numbers[state] + byte] = numbers.get(row[byte], 0)
    return table


if __name__ == "__main__":
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    try:
        sys.stdout.buffer.write(transitions(sys.stdin.buffer.read().decode()))
    except (ValueError, ImportError) as error:
        sys.exit(str(error))
    except MemoryError:
        sys.exit(f"it needs over {_MAX_BYTES >> 30} GB")
