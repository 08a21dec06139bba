"""The mask codec: follow each run's end from the row above, as fax machines do. docs/format.md has the tokens."""

from collections.abc import Callable

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import JOB_END, JOB_FRAME, JOB_KIND, KEYFRAME, RAW, STEP_TARGET, carry_out_plain, step_bytes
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
_BRUSH = 128  # writing too much and painting over it is cheaper than a loop of unpredictable length

# A row's runs lie in a flat scratch array, three numbers each.
_END, _VALUE, _SHIFT, _RUN = range(4)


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


_WRITING, _READING = _build_tables()


class Edges(KernelCodec):
    """For class masks and other images of flat regions."""

    name, traits = "edges", KERNEL_TRAITS

    def decoding_cost(self, frame: FrameType, size: float) -> float:
        return 1.7 if 16 * size > frame.nbytes else 1.0  # the time grows with the record, and here passes zstd's

    def start_encoding(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        return _EdgeEncoder(self, frame)

    def decode_batch(self, batch: Batch) -> None:
        if not batch.run(_decode_all, batch.frame.height, batch.frame.width, _two_rows(batch.frame)):
            raise FormatError("damaged edges data: its runs do not make up the frame")


class _EdgeEncoder(Encoder):
    def run(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        frame = self.frame
        payload = np.empty(len(jobs) * frame.nbytes + 32, np.uint8)
        _encode_all(frames, jobs, frame.height, frame.width, _two_rows(frame), payload)
        return payload, len(jobs)


def _two_rows(frame: FrameType) -> np.ndarray:
    return np.empty(2 * _RUN * frame.width, np.int32)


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
def _find_runs(frames: np.ndarray, row: int, width: int, runs: np.ndarray, run: int) -> int:
    """List a row's runs from ``run`` on, and return the last."""
    x = 0
    while x < width - 1:
        if width > 32:
            start = min(x, width - 33)
            changes, step = differences(frames, row + start, frames, row + start + 1) >> (x - start), 32
        else:
            changes, step = int(load8(frames, row + x) != load8(frames, row + x + 1)), 1
        while changes:
            last = x + lowest_bit(changes)
            _put(runs, run, last + 1, load8(frames, row + last), 0)
            run += _RUN
            changes &= changes - 1
        x += step
    _put(runs, run, width, load8(frames, row + width - 1), 0)
    return run


@helper
def _encode(frames: np.ndarray, start: int, height: int, width: int, runs: np.ndarray, out: np.ndarray, at: int) -> int:
    """Write one frame from byte ``at``. Returns where it ends, or -1 if raw bytes are smaller."""
    bit, pending, limit = 8 * at, 0, 8 * (at + height * width - 1)
    above, last_above, latest, earlier, repeats = 0, 0, 1, 2, 0
    _put(runs, above, width, 0, 0)
    for y in range(height):
        row = start + y * width
        same = y > 0 and equal(frames, row, frames, row - width, width)
        repeats += same
        if repeats and (not same or repeats == 255 or y == height - 1):
            bit, pending = _write(out, bit, pending, _counted_token(SAME, repeats))
            repeats = 0
        if same:
            continue
        first = _RUN * width - above
        last = _find_runs(frames, row, width, runs, first)
        cursor, x = above, 0
        for run in range(first, last + 1, _RUN):
            end, value = _get(runs, run + _END), _get(runs, run + _VALUE)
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
        above, last_above = first, last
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
def _paint(out: np.ndarray, start: int, stop: int, value: int, limit: int) -> None:
    if stop + _BRUSH > limit:
        fill(out, start, value, stop - start)
        return
    while start < stop:
        fill(out, start, value, _BRUSH)
        start += _BRUSH


@helper
def _decode(data: np.ndarray, height: int, width: int, runs: np.ndarray, out: np.ndarray, row: int) -> bool:
    bit, bits, top, limit = 0, 8 * (len(data) - 8), row, row + height * width
    above, last_above, cursor, latest, earlier = 0, 0, 0, 1, 2
    run, x = _RUN * width, 0
    _put(runs, above, width, 0, 0)
    while row < limit:
        if bit >= bits:
            return False
        word = load64(data, bit >> 3) >> (bit & 7)
        entry = _READING[np.uint64(word & ((1 << _CODE_BITS) - 1))]
        operation, length, extra = entry & 15, entry >> 4 & 15, entry >> 8 & 255
        number = (entry >> 16) + (word >> length & ((1 << extra) - 1))
        bit += length + extra
        shift = 0
        if operation <= SLOPE:
            shift = number + _get(runs, cursor + _SHIFT) * operation
            end, value = _get(runs, cursor + _END) + shift, _get(runs, cursor + _VALUE)
            cursor = min(cursor + _RUN, last_above)
        elif operation == FINISH:
            end, value = width, _get(runs, last_above + _VALUE)
        elif operation == PASS:
            cursor = min(cursor + number * _RUN, last_above)
            continue
        elif operation == SAME:
            if x or row == top or row + number * width > limit:
                return False
            for _ in range(number):
                if above == last_above:
                    _paint(out, row, row + width, _get(runs, above + _VALUE), limit)
                else:
                    copy(out, row, out, row - width, width)
                row += width
            continue
        elif operation == _INVALID:
            return False
        else:
            while _get(runs, cursor + _END) <= x:
                cursor += _RUN
            if operation == NEW_ABOVE:
                value = _get(runs, cursor + _VALUE)
            else:
                if operation == NEW_LITERAL:
                    earlier = word >> (length + extra) & 255
                    bit += 8
                if operation != NEW_LATEST:
                    latest, earlier = earlier, latest
                value = latest
            end = x + number if number else width
            while cursor < last_above and _get(runs, cursor + _END) <= end:
                cursor += _RUN
        if not x < end <= width:
            return False
        _paint(out, row + x, row + end, value, limit)
        _put(runs, run, end, value, shift)
        if end < width:
            run, x = run + _RUN, end
        else:
            above, last_above, run = _RUN * width - above, run, above
            cursor, x, row = above, 0, row + width
    return bits - 8 < bit <= bits


@kernel
def _decode_all(
    plan: np.ndarray, blocks: np.ndarray, out: np.ndarray, height: int, width: int, runs: np.ndarray
) -> bool:
    for step in range(len(plan)):
        for line in range(0, 256, 64):
            prefetch(step_bytes(plan, min(step + 1, len(plan) - 1), blocks)[0] + line)
        if not carry_out_plain(plan, step, blocks, out):
            source, size = step_bytes(plan, step, blocks)
            if not _decode(view(source, size + 8), height, width, runs, out, plan[step, STEP_TARGET]):
                return False
    return True
