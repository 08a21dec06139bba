"""How ``edges`` finds a frame's runs and writes them as tokens."""

from typing import TypeAlias

import numpy as np

from sb3buf._kernels.jit import Bytes, Table, helper, kernel
from sb3buf._kernels.tables import JOB_END, JOB_FRAME, JOB_KIND, KEYFRAME, RAW
from sb3buf._kernels.words import differences, equal, get, load8, store64, trailing_zeros
from sb3buf.codecs.edges._format import (
    CODE_BITS,
    END,
    FINISH,
    LONG_RUN,
    MOVE,
    NEW_ABOVE,
    NEW_EARLIER,
    NEW_LATEST,
    NEW_LITERAL,
    PASS,
    REACH,
    RUN,
    SAME,
    SHIFT,
    SLOPE,
    VALUE,
    WRITING,
    Runs,
    put_run,
)

Token: TypeAlias = tuple[int, int]  # its bits, and how many they are


@kernel
def encode_jobs(frames: Bytes, jobs: Table, height: int, width: int, runs: Runs, payload: Bytes) -> None:
    """Encode every job. ``runs`` has room for those of two rows."""
    end = 0
    for job in jobs:
        if job[JOB_KIND] == KEYFRAME:
            size = _encode(frames[job[JOB_FRAME] * height * width :], height, width, runs, payload[end:])
            if size < height * width:
                end += size
            else:
                job[JOB_KIND] = RAW
        job[JOB_END] = end


@helper
def _encode(frame: Bytes, height: int, width: int, runs: Runs, record: Bytes) -> int:  # noqa: C901 (one hot loop)
    """Write a record and return its size. Give up as soon as that reaches the frame's own."""
    area = height * width
    limit = 8 * (area - 1)
    bit = pending = 0
    latest = 1
    earlier = 2
    first_above = last_above = 0
    put_run(runs, first_above, width, 0, 0)
    y = new_rows = 0
    while y < height:
        first = RUN * width - first_above  # the rows take turns in the two halves of `runs`
        last = _find_runs(frame, y * width, width, runs, first)
        cursor = first_above
        x = 0
        for run in range(first, last + 1, RUN):
            if bit > limit:
                return area
            end = get(runs, run + END)
            value = get(runs, run + VALUE)
            if end == get(runs, cursor + END) and value == get(runs, cursor + VALUE):  # by far the most common
                bit, pending = _write(record, bit, pending, _token(FINISH if run == last else MOVE, 0))
                cursor += RUN
                x = end
                continue

            # The last run of a row is never moved, since it ends with the row.
            match = -1
            if run < last:
                match = _best_match(runs, end, value, cursor, last_above)
            if match >= 0:
                if match > cursor:
                    bit, pending = _write(record, bit, pending, _token(PASS, (match - cursor) // RUN))
                shift = end - get(runs, match + END)
                change = shift - get(runs, match + SHIFT)
                slope_is_shorter = (abs(shift) > 2) & (abs(change) <= 1)
                token = _token(SLOPE, change) if slope_is_shorter else _token(MOVE, shift)
                put_run(runs, run, end, value, shift)
                cursor = match + RUN
            elif run == last and value == get(runs, last_above + VALUE):
                token = _token(FINISH, 0)
            else:
                while get(runs, cursor + END) <= x:
                    cursor += RUN
                if value == get(runs, cursor + VALUE):
                    operation = NEW_ABOVE
                elif value == latest:
                    operation = NEW_LATEST
                else:
                    operation = NEW_EARLIER if value == earlier else NEW_LITERAL
                    earlier = latest
                    latest = value
                token = _token(operation, 0 if run == last else end - x)
                if operation == NEW_LITERAL:
                    bits, length = token
                    token = (bits | value << length, length + 8)
                while cursor < last_above and get(runs, cursor + END) <= end:
                    cursor += RUN
            bit, pending = _write(record, bit, pending, token)
            x = end

        next_y, new_rows = _next_new_row(frame, y, height, width, new_rows)
        repeats = next_y - y - 1
        while repeats > 0 and bit <= limit:
            bit, pending = _write(record, bit, pending, _token(SAME, min(repeats, 255)))
            repeats -= 255
        first_above = first
        last_above = last
        y = next_y
    return (bit + 7) >> 3


@helper
def _best_match(runs: Runs, end: int, value: int, cursor: int, last_above: int) -> int:
    """Of the three runs above from ``cursor``, the one that is cheapest to move to ``end``; or -1 if none can."""
    match = -1
    least = REACH + 1
    for candidate in range(cursor, min(cursor + 3 * RUN, last_above), RUN):
        shift = end - get(runs, candidate + END)
        cost = abs(shift)
        if abs(shift - get(runs, candidate + SHIFT)) <= 1:  # a SLOPE would do
            cost = min(cost, 3)
        cost += candidate - cursor  # each run that is passed costs as much as a MOVE of three
        if get(runs, candidate + VALUE) == value and cost < least:
            match = candidate
            least = cost
            if least <= RUN:  # no later one can be cheaper
                break
    return match


@helper
def _token(operation: int, number: int) -> Token:
    listed = min(number, LONG_RUN)  # the table ends there, and the rest goes in the token's extra bits
    entry = WRITING[operation, np.uint64(listed + REACH)]
    return entry >> 8 | (number - listed) << CODE_BITS, entry & 255


@helper
def _write(record: Bytes, bit: int, pending: int, token: Token) -> tuple[int, int]:
    """Append a token at ``bit``, whose byte has the ``pending`` bits so far. Return those two for the next token."""
    bits, length = token
    pending |= bits << (bit & 7)
    store64(record, bit >> 3, pending)
    completed = ((bit & 7) + length) & ~7
    return bit + length, pending >> completed


@helper
def _find_runs(frame: Bytes, row: int, width: int, runs: Runs, run: int) -> int:
    """List the runs of the row at byte ``row``, from ``run`` on, and return the last."""
    for x in range(0, width - 1, 32):
        # Bit n of `ends` is set if a run's last byte is x + n.
        if width > 32:
            start = min(x, width - 33)  # the last block overlaps the one before
            ends = differences(frame, row + start, frame, row + start + 1) >> (x - start)
        else:
            ends = _changes(frame, row + 1, 1, width - 1)
        while ends:
            last = x + trailing_zeros(ends)
            put_run(runs, run, last + 1, load8(frame, row + last), 0)
            run += RUN
            ends &= ends - 1  # clears the lowest bit
    put_run(runs, run, width, load8(frame, row + width - 1), 0)
    return run


@helper
def _changes(frame: Bytes, at: int, back: int, count: int) -> int:
    """Bit n is set where byte ``at + n`` differs from the one ``back`` before it, for up to 32 bytes."""
    if at + 32 <= len(frame):
        return differences(frame, at, frame, at - back) & ((1 << count) - 1)
    changes = 0
    for n in range(count):
        if load8(frame, at + n) != load8(frame, at + n - back):
            changes |= 1 << n
    return changes


@helper
def _next_new_row(frame: Bytes, y: int, height: int, width: int, new_rows: int) -> tuple[int, int]:
    """The first row after ``y`` that is no repeat, or ``height``; and ``new_rows`` for the next call.

    Narrow rows are compared many at a time, without a branch. Bit n of ``new_rows`` is set if row y + n is no repeat,
    and the highest bit is the first row that has not been compared.
    """
    if width > 32:
        y += 1
        while y < height and equal(frame, y * width, frame, (y - 1) * width, width):
            y += 1
        return y, 0
    while True:
        if new_rows <= 1:
            count = min(height - y, 62)
            new_rows = 1 << count
            for n in range(1, count):
                new_rows |= min(_changes(frame, (y + n) * width, width, width), 1) << n
        skipped = trailing_zeros(new_rows >> 1) + 1
        y += skipped
        new_rows >>= skipped
        if new_rows > 1 or y == height or _changes(frame, y * width, width, width):
            return y, new_rows
