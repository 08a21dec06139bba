"""``edges`` on the device. Its tokens can only be read in turn, so one thread lists the runs, and all then paint.

The list has an entry for each row, with its first and last run, and then the runs. A run packs its end, its value and
its shift.
"""

import numpy as np

from sb3buf.codecs.contract import FrameType
from sb3buf.codecs.edges import FINISH, NEW_ABOVE, NEW_EARLIER, NEW_LITERAL, PASS, READING, SAME, SLOPE
from sb3buf.gpu._blockwise import divide, read
from sb3buf.gpu._jobs import HEIGHT, WIDTH
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide
from sb3buf.gpu.support import SIMULATED

_SHORT_LIST = 128 if SIMULATED else 1536  # entries that fit in shared memory
_SHORT_RECORD = _SHORT_LIST // 4
_END, _VALUE_AT, _SHIFT_AT = (1 << 24) - 1, 24, 32
_LOW_HALF = (1 << 32) - 1
_LONGEST_TOKEN = 49  # bits
_CODES = len(READING) - 1


def work_bytes(frame: FrameType, longest: int) -> int:
    return 8 * _entries.py_func(frame.height, frame.width, longest)


@device_function
def _entries(height: int, width: int, record_bytes: int) -> int:
    return height + 1 + min(4 * record_bytes, height * width)  # a run takes two bits and one byte at the least


@device_function
def _list_runs(record: np.ndarray, height: int, width: int, runs: np.ndarray) -> bool:
    cursor = last = height
    first = run = height + 1
    runs[cursor], y, x, latest, earlier = width, 0, 0, 1, 2
    word = held = taken = 0
    while y < height:
        while held < _LONGEST_TOKEN:
            word, held, taken = word | read(record, taken) << held, held + 8, taken + 1
        entry = wide(READING[word & _CODES])
        operation, length, extra = entry & 15, entry >> 4 & 15, entry >> 8 & 255
        number, literal = (entry >> 16) + (word >> length & (1 << extra) - 1), word >> length + extra & 255
        length += extra + (8 if operation == NEW_LITERAL else 0)
        word, held = word >> length, held - length
        if operation > NEW_LITERAL or 8 * taken - held > 8 * len(record):
            return False
        if operation == PASS:
            cursor = min(cursor + number, last)
            continue
        if operation == SAME:
            if x or not y or y + number > height:
                return False
            rows = runs[y - 1]
            for row in range(y, y + number):
                runs[row] = rows
            y += number
            continue

        if operation < NEW_ABOVE:
            above = runs[last if operation == FINISH else cursor]
            shift = number + (above >> _SHIFT_AT if operation == SLOPE else 0)
            end, value, cursor = (above & _END) + shift, above >> _VALUE_AT & 255, min(cursor + 1, last)
        else:
            while cursor < last and runs[cursor] & _END <= x:
                cursor += 1
            if operation >= NEW_EARLIER:
                latest, earlier = literal if operation == NEW_LITERAL else earlier, latest
            end, shift = x + number if number else width, 0
            value = runs[cursor] >> _VALUE_AT & 255 if operation == NEW_ABOVE else latest
            while cursor < last and runs[cursor] & _END <= end:
                cursor += 1
        if not x < end <= width:
            return False
        runs[run], run, x = end | value << _VALUE_AT | shift << _SHIFT_AT, run + 1, end
        if end == width:
            runs[y], y, x = first << 32 | run - 1, y + 1, 0
            cursor, last, first = first, run - 1, run
    return (8 * taken - held + 7) >> 3 == len(record)


@device_function
def _pixels(runs: np.ndarray, y: int, x: int, count: int) -> int:
    """Some bytes of a row, as one integer."""
    run, last = runs[y] >> 32, runs[y] & _LOW_HALF
    while run < last:
        middle = run + last >> 1
        if runs[middle] & _END <= x:
            run = middle + 1
        else:
            last = middle
    word, current = 0, runs[run]
    for i in range(count):
        if current & _END <= x + i:
            run += 1
            current = runs[run]
        word |= (current >> _VALUE_AT & 255) << 8 * i
    return word


@device_function
def _decode_with(record: np.ndarray, runs: np.ndarray, canvas: int, height: int, width: int) -> bool:
    whole = _list_runs(record, height, width, runs) if cuda.threadIdx.x == 0 else True
    if cuda.syncthreads_or(np.int32(not whole)):
        return False
    step = 1 if width & 3 else 4
    for at in range(cuda.threadIdx.x * step, height * width, THREADS * step):
        y, x = divide(at, width)
        if step == 4:
            view(canvas, height * width >> 2, np.uint32)[at >> 2] = _pixels(runs, y, x, 4)
        else:
            view(canvas, height * width, np.uint8)[at] = _pixels(runs, y, x, 1)
    return True


@device_function
def decode(record: np.ndarray, context: int, context_bytes: int, canvas: int, work: int, settings: np.ndarray) -> bool:
    near_runs = cuda.shared.array(_SHORT_LIST, np.int64)
    near_record = cuda.shared.array(_SHORT_RECORD, np.uint8)
    height, width = settings[HEIGHT], settings[WIDTH]
    entries = _entries(height, width, len(record))
    if entries > _SHORT_LIST or len(record) > _SHORT_RECORD:
        return _decode_with(record, view(work, entries, np.int64), canvas, height, width)
    for i in range(cuda.threadIdx.x, len(record), THREADS):  # so that the lone reader never waits for memory
        near_record[i] = record[i]
    cuda.syncthreads()
    return _decode_with(near_record[: len(record)], near_runs, canvas, height, width)
