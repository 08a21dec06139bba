"""The tokens of ``edges`` and their prefix code, which docs/format.md explains. Changing them makes another format."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sb3buf._kernels.jit import helper

MOVE, SLOPE, PASS, FINISH, SAME, NEW_ABOVE, NEW_LATEST, NEW_EARLIER, NEW_LITERAL, INVALID = range(10)
CODE_BITS = 11  # of the longest code
REACH = 16  # the furthest MOVE
LONG_RUN = 512  # from this length on, the runs of a NEW share one code

# Both kernels keep runs in a flat array, as three numbers each. A run is known by the index of its first.
Runs: TypeAlias = NDArray[np.int32]
END, VALUE, SHIFT, RUN = range(4)


@helper
def put_run(runs: Runs, run: int, end: int, value: int, shift: int) -> None:
    # Unsigned, so that numba does not test for a negative index.
    runs[np.uint64(run + END)] = end
    runs[np.uint64(run + VALUE)] = value
    runs[np.uint64(run + SHIFT)] = shift


def _symbols() -> Iterator[tuple[int, int, int, int]]:
    """For each code: its length, its operation, its lowest number, and how many extra bits add to that number."""
    yield 2, FINISH, 0, 0
    yield 2, MOVE, 0, 0
    for length, nearest, extra in ((4, 1, 0), (5, 2, 0), (7, 3, 1), (7, 5, 2), (8, 9, 3)):
        furthest = nearest + (1 << extra) - 1
        yield length, MOVE, -furthest, extra
        yield length, MOVE, nearest, extra
    yield 5, SLOPE, 0, 0
    yield 6, SLOPE, -1, 0
    yield 6, SLOPE, 1, 0
    yield 7, PASS, 1, 0
    yield 7, PASS, 2, 0
    for extra, length in enumerate((5, 6, 7, 8, 9, 9, 9, 10)):
        yield length, SAME, 1 << extra, extra
    for operation in range(NEW_ABOVE, INVALID):
        yield 8, operation, 0, 0
        for extra in range(9):
            yield 8 + extra // 4, operation, 1 << extra, extra
        yield CODE_BITS, operation, LONG_RUN, 30


# For writing, by operation and by number plus REACH: a token's bits, above a byte that counts them.
WRITING = np.zeros((INVALID, REACH + LONG_RUN + 1), np.int32)

# For reading, by the next CODE_BITS bits: the operation, the code's length, the extra bits and the lowest number, from
# bits 0, 4, 8 and 16.
READING = np.full(1 << CODE_BITS, INVALID, np.int32)

# MOVE, SLOPE and FINISH are most of a record, so they have a table of their own, with which no branch tells them apart.
# It has a token's length, which is 0 for all others, its number, and two masks that say which of them it is.
LENGTH, NUMBER, IS_SLOPE, IS_FINISH = range(4)
COMMON = np.zeros((1 << CODE_BITS, 4), np.int8)
_MASKS = {MOVE: (0, 0), SLOPE: (-1, 0), FINISH: (0, -1)}


def _fill_tables() -> None:
    """Hand out the canonical code: each symbol, shortest first, takes the next of the patterns of CODE_BITS bits."""
    patterns_taken = 0
    for length, operation, lowest, extra in sorted(_symbols(), key=lambda symbol: symbol[0]):
        digits = format(patterns_taken, f"0{CODE_BITS}b")[:length]
        code = int(digits[::-1], 2)  # the first digit is read first, and so is the lowest bit
        patterns_taken += 1 << (CODE_BITS - length)
        READING[code :: 1 << length] = operation | length << 4 | extra << 8 | lowest << 16
        token_length = length + extra
        for number in range(lowest, min(lowest + (1 << extra), LONG_RUN + 1)):
            token = code | (number - lowest) << length
            WRITING[operation, number + REACH] = token << 8 | token_length
            if operation in _MASKS:
                COMMON[token :: 1 << token_length] = (token_length, number, *_MASKS[operation])


_fill_tables()
