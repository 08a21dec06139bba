"""The mask codec: follow each run's end from the row above, as fax machines do. docs/format.md has the tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import (
    JOB_END,
    JOB_FRAME,
    JOB_KIND,
    KEYFRAME,
    RAW,
    STEP_START,
    STEP_STOP,
    STEP_TARGET,
    carry_out_plain,
    step_bytes,
)
from sb3buf._kernels.team import share
from sb3buf._kernels.words import (
    bit_length,
    copy,
    differences,
    equal,
    fill,
    load8,
    load64,
    lowest_bit,
    prefetch,
    store64,
    view,
)
from sb3buf.codecs.contract import Batch, Encoder, FormatError, FrameType
from sb3buf.codecs.kernel_codec import KERNEL_TRAITS, KernelCodec

MOVE, SLOPE, PASS, FINISH, SAME, NEW_ABOVE, NEW_LATEST, NEW_EARLIER, NEW_LITERAL, _INVALID = range(10)

# (operation, code bits, lowest number, extra bits that are added to it). The format depends on this table.
_LENGTH_CLASSES = [(8, 0, 0), *((8 + n // 4, 1 << n, n) for n in range(9)), (11, 512, 30)]
SYMBOLS = [
    (FINISH, 2, 0, 0),
    *((MOVE, bits, shift, 0) for bits, shift in [(2, 0), (4, -1), (4, 1), (5, -2), (5, 2)]),
    *((MOVE, bits, low, n) for bits, n in [(7, 1), (7, 2), (8, 3)] for low in (-(2 << n), (1 << n) + 1)),
    *((SLOPE, bits, change, 0) for bits, change in [(5, 0), (6, -1), (6, 1)]),
    *((PASS, 7, runs, 0) for runs in (1, 2)),
    *((SAME, bits, 1 << n, n) for n, bits in enumerate([5, 6, 7, 8, 9, 9, 9, 10])),
    *((source, *length) for source in range(NEW_ABOVE, _INVALID) for length in _LENGTH_CLASSES),
]
_CODE_BITS = 11
_REACH = 16  # the furthest MOVE

# Writing too much and painting over it is cheaper than a loop of unpredictable length.
_NARROW_BRUSH, _BRUSH, _LINE = 32, 256, 64

# A row's runs lie in a flat scratch array, three numbers each.
_END, _VALUE, _SHIFT, _RUN = range(4)

# MOVE, SLOPE and FINISH are read from a table of their own, so that no branch tells them apart. _BITS is 0 for other
# tokens, and the last two columns are masks.
_BITS, _NUMBER, _SLOPED, _FINISHES, _COMMON_COLUMNS = range(5)


def _build_tables() -> tuple[np.ndarray, np.ndarray]:
    """The canonical prefix code, by (operation, number class) for writing and by next bits for reading."""
    writing = np.zeros((_INVALID, 2 * _REACH + 1), np.int32)
    reading = np.full(1 << _CODE_BITS, _INVALID, np.int32)
    used = 0
    for operation, bits, low, extra in sorted(SYMBOLS, key=lambda symbol: symbol[1]):
        code = int(f"{used >> (_CODE_BITS - bits):0{bits}b}"[::-1], 2)
        used += 1 << (_CODE_BITS - bits)
        reading[code :: 1 << bits] = operation | bits << 4 | extra << 8 | low << 16
        if operation < SAME:
            for offset in range(1 << extra):
                writing[operation, low + offset + _REACH] = (code | offset << bits) << 8 | bits + extra
        else:
            writing[operation, low.bit_length()] = code << 8 | bits
    return writing, reading


def _build_common(reading: np.ndarray) -> np.ndarray:
    operation, bits, extra = reading & 15, reading >> 4 & 15, reading >> 8 & 255
    number = (reading >> 16) + (np.arange(len(reading)) >> bits & (1 << extra) - 1)
    common = np.isin(operation, (MOVE, SLOPE, FINISH))
    columns = bits + extra, number, -1 * (operation == SLOPE), -1 * (operation == FINISH)
    return (np.column_stack(columns) * common[:, None]).astype(np.int8).ravel()


_WRITING, READING = _build_tables()
_COMMON = _build_common(READING)


class Edges(KernelCodec):
    """For class masks and other images of flat regions."""

    name, traits = "edges", KERNEL_TRAITS

    def decoding_time(self, frame: FrameType, size: float) -> float:
        return 0.05 * frame.nbytes + 12 * size

    def start_encoding(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        return _EdgeEncoder(self, frame)

    def decode_batch(self, batch: Batch) -> None:
        frame, longest = batch.frame, int((batch.plan[:, STEP_STOP] - batch.plan[:, STEP_START]).max(initial=0))
        run_bytes = 4 * _RUN * (min(4 * longest, frame.nbytes) + 1)  # a token takes at least two bits
        settings = frame.height, frame.width, run_bytes, _COMMON
        if not batch._share(_decode_all, run_bytes + frame.nbytes + _BRUSH, settings):
            raise FormatError("damaged edges data: its runs do not make up the frame")


class _EdgeEncoder(Encoder):
    def run(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        frame = self.frame
        payload = np.empty(len(jobs) * frame.nbytes + 32, np.uint8)
        _encode_all(frames, jobs, frame.height, frame.width, np.empty(2 * _RUN * frame.width, np.int32), payload)
        return payload, len(jobs)


@helper
def _put(runs: np.ndarray, run: int, end: int, value: int, shift: int) -> None:
    runs[np.uint64(run + _END)], runs[np.uint64(run + _VALUE)], runs[np.uint64(run + _SHIFT)] = end, value, shift


@helper
def _get(runs: np.ndarray, at: int) -> int:
    return runs[np.uint64(at)]  # unsigned, so numba does not test for a negative index


@helper
def _small_token(operation: int, number: int) -> tuple[int, int]:
    entry = _WRITING[operation, np.uint64(number + _REACH)]
    return entry >> 8, entry & 255


@helper
def _counted_token(operation: int, number: int) -> tuple[int, int]:
    size = min(bit_length(number), 10)
    entry = _WRITING[operation, size]
    extra = 30 if size == 10 else max(size - 1, 0)
    return entry >> 8 | (number - (1 << size >> 1)) << (entry & 255), (entry & 255) + extra


@helper
def _write(out: np.ndarray, bit: int, pending: int, token: tuple[int, int]) -> tuple[int, int]:
    """Append a token at ``bit``. ``pending`` holds the bits already in that byte."""
    pending |= token[0] << (bit & 7)
    store64(out, bit >> 3, pending)
    return bit + token[1], pending >> ((bit & 7) + token[1] & ~7)


@helper
def _differences(frames: np.ndarray, at: int, back: int, count: int) -> int:
    """Bit n is set where byte ``at + n`` differs from the one ``back`` before it, for up to 32 bytes."""
    if at + 32 <= len(frames):
        return differences(frames, at, frames, at - back) & (1 << count) - 1
    found = 0
    for n in range(count):
        found |= int(load8(frames, at + n) != load8(frames, at + n - back)) << n
    return found


@helper
def _next_fresh_row(frames: np.ndarray, start: int, y: int, height: int, width: int, fresh: int) -> tuple[int, int]:
    """The first row after ``y`` that is no repeat, or ``height``; and ``fresh`` for the next call.

    Narrow rows are compared many at a time, without a branch. Bit n of ``fresh`` is set if row y + n is no repeat,
    and the highest bit is the first row that has not been compared.
    """
    if width > 32:
        y += 1
        while y < height and equal(frames, start + y * width, frames, start + (y - 1) * width, width):
            y += 1
        return y, 0
    while True:
        if fresh <= 1:
            count = min(height - y, 62)
            fresh = 1 << count
            for n in range(1, count):
                fresh |= int(_differences(frames, start + (y + n) * width, width, width) != 0) << n
        skipped = lowest_bit(fresh >> 1) + 1
        y, fresh = y + skipped, fresh >> skipped
        if fresh > 1 or y == height or _differences(frames, start + y * width, width, width):
            return y, fresh


@helper
def _find_runs(frames: np.ndarray, row: int, width: int, runs: np.ndarray, run: int) -> int:
    """List a row's runs from ``run`` on, and return the last."""
    x = 0
    while x < width - 1:
        if width > 32:
            start = min(x, width - 33)
            changes = differences(frames, row + start, frames, row + start + 1) >> (x - start)
        else:
            changes = _differences(frames, row + 1, 1, width - 1)
        while changes:
            last = x + lowest_bit(changes)
            _put(runs, run, last + 1, load8(frames, row + last), 0)
            run += _RUN
            changes &= changes - 1
        x += 32
    _put(runs, run, width, load8(frames, row + width - 1), 0)
    return run


@helper
def _encode(frames: np.ndarray, start: int, height: int, width: int, runs: np.ndarray, out: np.ndarray, at: int) -> int:
    """Write one frame from byte ``at``. Returns where it ends, or -1 if raw bytes are smaller."""
    bit, pending, limit = 8 * at, 0, 8 * (at + height * width - 1)
    above, last_above, latest, earlier = 0, 0, 1, 2
    _put(runs, above, width, 0, 0)
    y, fresh = 0, 0
    while y < height:
        row = start + y * width
        first = _RUN * width - above
        last = _find_runs(frames, row, width, runs, first)
        cursor, x = above, 0
        for run in range(first, last + 1, _RUN):
            end, value = _get(runs, run + _END), _get(runs, run + _VALUE)
            if end == _get(runs, cursor + _END) and value == _get(runs, cursor + _VALUE):  # by far the most common
                bit, pending = _write(out, bit, pending, _small_token(FINISH if run == last else MOVE, 0))
                cursor, x = cursor + _RUN, end
                if bit > limit:
                    return -1
                continue
            match, best = -1, _REACH + 1
            for candidate in range(cursor, min(cursor + 3 * _RUN, last_above) if run < last else 0, _RUN):
                shift = end - _get(runs, candidate + _END)
                cost = abs(shift) if abs(shift - _get(runs, candidate + _SHIFT)) > 1 else min(abs(shift), 3)
                if _get(runs, candidate + _VALUE) == value and cost + candidate - cursor < best:
                    match, best = candidate, cost + candidate - cursor
                    if best <= _RUN:
                        break
            if match >= 0:
                if match > cursor:
                    bit, pending = _write(out, bit, pending, _small_token(PASS, (match - cursor) // _RUN))
                shift = end - _get(runs, match + _END)
                change = shift - _get(runs, match + _SHIFT)
                sloped = (abs(shift) > 2) & (abs(change) <= 1)
                token = _small_token(SLOPE if sloped else MOVE, change if sloped else shift)
                _put(runs, run, end, value, shift)
                cursor = match + _RUN
            elif run == last and value == _get(runs, last_above + _VALUE):
                token = _small_token(FINISH, 0)
            else:
                while _get(runs, cursor + _END) <= x:
                    cursor += _RUN
                if value == _get(runs, cursor + _VALUE):
                    source = NEW_ABOVE
                elif value == latest:
                    source = NEW_LATEST
                else:
                    source = NEW_EARLIER if value == earlier else NEW_LITERAL
                    latest, earlier = value, latest
                token = _counted_token(source, 0 if run == last else end - x)
                if source == NEW_LITERAL:
                    token = token[0] | value << token[1], token[1] + 8
                while cursor < last_above and _get(runs, cursor + _END) <= end:
                    cursor += _RUN
            bit, pending = _write(out, bit, pending, token)
            if bit > limit:
                return -1
            x = end
        following, fresh = _next_fresh_row(frames, start, y, height, width, fresh)
        above, last_above, repeats, y = first, last, following - y - 1, following
        while repeats > 0 and bit <= limit:
            bit, pending = _write(out, bit, pending, _counted_token(SAME, min(repeats, 255)))
            repeats -= 255
    return (bit + 7) >> 3 if bit <= limit else -1


@kernel
def _encode_all(
    frames: np.ndarray, jobs: np.ndarray, height: int, width: int, runs: np.ndarray, payload: np.ndarray
) -> None:
    size = np.int64(0)
    for job in range(len(jobs)):
        if jobs[job, JOB_KIND] == KEYFRAME:
            end = _encode(frames, jobs[job, JOB_FRAME] * height * width, height, width, runs, payload, size)
            if end < 0:
                jobs[job, JOB_KIND] = RAW
            else:
                size = end
        jobs[job, JOB_END] = size


@helper
def _paint(out: np.ndarray, start: int, stop: int, value: int, narrow: bool) -> None:
    if narrow:
        fill(out, start, value, _NARROW_BRUSH)
        return
    fill(out, start, value, _LINE)
    start += _LINE - (int(np.int64(out.ctypes.data)) + start & _LINE - 1)  # a store across two lines costs double
    fill(out, start, value, _BRUSH - _LINE)  # outside the loop, which LLVM turns into a call
    for at in range(start + _BRUSH - _LINE, stop, _BRUSH):
        fill(out, at, value, _BRUSH)


@helper
def _repeat(out: np.ndarray, row: int, stop: int, width: int, narrow: bool) -> None:
    """Fill the rows from ``row`` to ``stop`` with the one before."""
    if narrow:
        for n in range(4):
            copy(out, row + n * width, out, row - width, _NARROW_BRUSH)
        for at in range(row + 4 * width, stop, width):
            copy(out, at, out, row - width, _NARROW_BRUSH)
        return
    for at in range(row, stop, width):
        for x in range(0, width, 2 * _LINE):
            copy(out, at + x, out, row - width + x, _LINE)
            copy(out, at + x + _LINE, out, row - width + x + _LINE, _LINE)


@helper
def _choose(mask: int, chosen: int, otherwise: int) -> int:
    """A choice by a mask of all ones or all zeros, which the compiler does not turn into a branch."""
    return otherwise + (chosen - otherwise & mask)


@helper
def _decode(
    data: np.ndarray, height: int, width: int, runs: np.ndarray, common: np.ndarray, out: np.ndarray, row: int,
    ahead: int, narrow: bool,
) -> bool:  # fmt: skip
    """Paint a frame from ``row`` on, and up to _BRUSH bytes beyond it. Meanwhile, fetch the memory at ``ahead``.

    The runs of all rows form one list, so the run after the ``last`` of the row above is the first of this row.
    """
    bit, bits, top, limit = 0, 8 * (len(data) - 8), row, row + height * width
    cursor, last, run, x, latest, earlier = 0, 0, _RUN, 0, 1, 2
    _put(runs, 0, width, 0, 0)
    word = load64(data, 0)
    while row < limit:
        if bit >= bits:
            return False
        code = word & (1 << _CODE_BITS) - 1  # from the bits at hand, so that the look-up does not wait for the load
        word, token = load64(data, bit >> 3) >> (bit & 7), code * _COMMON_COLUMNS
        length = int(np.int64(_get(common, token + _BITS)))
        if length:
            word, bit, finishes = word >> length, bit + length, int(np.int64(_get(common, token + _FINISHES)))
            cursor = int(np.int64(min(np.uint64(cursor | finishes), np.uint64(last))))
            shift = _get(common, token + _NUMBER) + (_get(runs, cursor + _SHIFT) & _get(common, token + _SLOPED))
            end, value = _get(runs, cursor + _END) + shift, np.int64(_get(runs, cursor + _VALUE))
            cursor += _RUN
            if end <= x:
                return False
            if end + finishes >= width:  # the format lets a MOVE end a row, though the encoder writes none that does
                if end > width:
                    return False
                finishes, cursor = -1, last + _RUN
        else:
            entry = _get(READING, code)
            operation, length, extra = entry & 15, entry >> 4 & 15, entry >> 8 & 255
            number = (entry >> 16) + (word >> length & (1 << extra) - 1)
            word, bit = word >> length + extra, bit + length + extra
            if operation == PASS:
                cursor += number * _RUN
                continue
            if operation == SAME:
                if x or row == top or row + number * width > limit:
                    return False
                _repeat(out, row, row + number * width, width, narrow)
                row += number * width
                continue
            end, shift, cursor = _choose(-np.int64(number == 0), width, x + number), 0, min(cursor, last)
            if operation == _INVALID or end > width:
                return False
            while _get(runs, cursor + _END) <= x:
                cursor += _RUN
            literal, swaps = -np.int64(operation == NEW_LITERAL), -np.int64(operation >= NEW_EARLIER)
            earlier, bit = _choose(literal, word & 255, earlier), bit + (8 & literal)
            latest, earlier = _choose(swaps, earlier, latest), _choose(swaps, latest, earlier)
            value = _choose(-np.int64(operation == NEW_ABOVE), _get(runs, cursor + _VALUE), latest)
            finishes = -int(np.int64(end == width))
            cursor += _RUN * (_get(runs, cursor + _END) <= end & ~finishes)  # so that the loop seldom runs
            while _get(runs, cursor + _END) <= end & ~finishes:
                cursor += _RUN
            cursor, word = _choose(finishes, last + _RUN, cursor), load64(data, min(bit, bits) >> 3) >> (bit & 7)
        if not narrow:
            prefetch(ahead)
            prefetch(ahead + _LINE)
            ahead += 2 * _LINE
        _paint(out, row + x, row + end, value, narrow)
        _put(runs, run, end, value, shift)
        last, run, row, x = _choose(finishes, run, last), run + _RUN, row + (width & finishes), end & ~finishes
    return bits - 8 < bit <= bits


@helper
def _painted_later(plan: np.ndarray, step: int, target: int) -> bool:
    for later in range(step + 1, min(step + 10, len(plan))):  # noqa: SIM110
        if plan[later, STEP_TARGET] == target:
            return True
    return False


@helper
def _decode_steps(plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, scratch: np.ndarray, settings: Any) -> bool:
    height, width, run_bytes, common = settings
    runs, spare, area = scratch[:run_bytes].view(np.int32), scratch[run_bytes:], height * width
    for step in range(len(plan)):
        following = min(step + 1, len(plan) - 1)
        for line in range(0, 256, _LINE):
            prefetch(step_bytes(plan, following, blocks)[0] + line)
        if carry_out_plain(plan, step, blocks, out):
            continue
        (source, size), target = step_bytes(plan, step, blocks), plan[step, STEP_TARGET]
        data, ahead = view(source, size + 8), np.int64(out.ctypes.data) + plan[following, STEP_TARGET]
        direct = area >= _BRUSH and _painted_later(plan, step, target + area)  # else the brush would do damage
        canvas, top = (out, target) if direct else (spare, 0)
        if width <= _NARROW_BRUSH:  # as a constant, it takes no register
            whole = _decode(data, height, width, runs, common, canvas, top, ahead, np.bool_(True))
        else:
            whole = _decode(data, height, width, runs, common, canvas, top, ahead, np.bool_(False))
        if not whole:
            return False
        if not direct:
            copy(out, target, spare, 0, area)
    return True


@kernel
def _decode_all(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, team: np.ndarray, scratch: np.ndarray, settings: Any
) -> bool:
    return share(_decode_steps, plan, blocks, out, team, scratch, settings)
