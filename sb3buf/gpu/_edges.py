"""``edges`` on the device. Its tokens can only be read in turn, so one thread lists the runs, and all then paint.

The list starts with an entry for each row, which packs the numbers of its first and last run. The runs follow, and each
packs its end, its value and its shift. docs/format.md explains the tokens.
"""

import numpy as np

from sb3buf._kernels.jit import Bytes, Table
from sb3buf.codecs.contract import FrameType
from sb3buf.codecs.edges import FINISH, NEW_ABOVE, NEW_EARLIER, NEW_LITERAL, PASS, READING, SAME, SLOPE
from sb3buf.gpu._blockwise import any_thread, copy_elements, divide, read
from sb3buf.gpu._jobs import HEIGHT, WIDTH
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide
from sb3buf.gpu.support import SIMULATED

_SHORT_LIST = 128 if SIMULATED else 1536  # entries that fit in shared memory
_SHORT_RECORD = _SHORT_LIST // 4
_LONGEST_TOKEN = 49  # bits
_CODE_MASK = len(READING) - 1

# The bits of a run, and of a row's entry.
_END_MASK = 0xFFFFFF
_VALUE_AT = 24
_SHIFT_AT = 32
_LAST_RUN_MASK = 0xFFFFFFFF
_FIRST_RUN_AT = 32


def work_bytes(frame: FrameType, longest_record: int) -> int:
    return 8 * _most_entries.py_func(frame.height, frame.width, longest_record)


@device_function
def _most_entries(height: int, width: int, record_bytes: int) -> int:
    return height + 1 + min(4 * record_bytes, height * width)  # a run takes two bits and one byte at the least


@device_function
def decode(record: Bytes, context: int, context_bytes: int, canvas: int, work: int, settings: Table) -> bool:
    shared_runs = cuda.shared.array(_SHORT_LIST, np.int64)
    shared_record = cuda.shared.array(_SHORT_RECORD, np.uint8)
    height = settings[HEIGHT]
    width = settings[WIDTH]
    entries = _most_entries(height, width, len(record))
    if entries > _SHORT_LIST or len(record) > _SHORT_RECORD:
        return _list_and_paint(record, view(work, entries, np.int64), canvas, height, width)
    copy_elements(record, shared_record)  # so that the lone reader never waits for memory
    cuda.syncthreads()
    return _list_and_paint(shared_record[: len(record)], shared_runs, canvas, height, width)


@device_function
def _list_and_paint(record: Bytes, runs: Table, canvas: int, height: int, width: int) -> bool:
    is_whole = True
    if cuda.threadIdx.x == 0:
        is_whole = _list_runs(record, height, width, runs)
    if any_thread(not is_whole):
        return False
    step = 1 if width & 3 else 4  # bytes that a thread paints at a time
    for at in range(cuda.threadIdx.x * step, height * width, THREADS * step):
        y, x = divide(at, width)
        if step == 4:
            view(canvas, height * width >> 2, np.uint32)[at >> 2] = _pixels(runs, y, x, 4)
        else:
            view(canvas, height * width, np.uint8)[at] = _pixels(runs, y, x, 1)
    return True


@device_function
def _list_runs(record: Bytes, height: int, width: int, runs: Table) -> bool:  # noqa: C901  # a branch for each token
    """Read all tokens into the list of runs, and say whether they fill the frame and end with the record."""
    # The row above has its runs up to `last`, and `cursor` is the next to continue. Above row 0 is one of zeros.
    cursor = last = height
    runs[cursor] = width
    first = run = height + 1  # this row's first run, and its next
    y = x = 0
    latest = 1  # the two values that new runs have had last
    earlier = 2
    word = held = taken = 0  # `word` holds the next `held` bits, and `taken` bytes have been read

    while y < height:
        while held < _LONGEST_TOKEN:
            word |= read(record, taken) << held
            held += 8
            taken += 1
        # A token is a code of `length` bits, then `extra` bits of its number, and perhaps a literal value.
        entry = wide(READING[word & _CODE_MASK])
        operation = entry & 15
        length = (entry >> 4) & 15
        extra = (entry >> 8) & 255
        number = (entry >> 16) + ((word >> length) & ((1 << extra) - 1))
        length += extra
        literal = (word >> length) & 255
        if operation == NEW_LITERAL:
            length += 8
        word >>= length
        held -= length
        if operation > NEW_LITERAL or 8 * taken - held > 8 * len(record):
            return False

        if operation == PASS:
            cursor = min(cursor + number, last)
            continue
        if operation == SAME:
            if x or not y or y + number > height:
                return False
            row_above = runs[y - 1]
            for row in range(y, y + number):
                runs[row] = row_above
            y += number
            continue

        if operation < NEW_ABOVE:  # a run of the row above goes on
            source = last if operation == FINISH else cursor
            above = runs[source]
            shift = number
            if operation == SLOPE:
                shift += above >> _SHIFT_AT
            end = (above & _END_MASK) + shift
            value = _value(above)
            cursor = min(cursor + 1, last)
        else:
            cursor = _run_over(runs, cursor, last, x)
            if operation == NEW_LITERAL:
                earlier = latest
                latest = literal
            elif operation == NEW_EARLIER:
                latest, earlier = earlier, latest
            end = x + number if number else width
            shift = 0
            value = _value(runs[cursor]) if operation == NEW_ABOVE else latest
            cursor = _run_over(runs, cursor, last, end)
        if not x < end <= width:
            return False

        runs[run] = end | value << _VALUE_AT | shift << _SHIFT_AT
        run += 1
        x = end
        if end == width:
            cursor = first
            last = run - 1
            runs[y] = first << _FIRST_RUN_AT | last
            first = run
            y += 1
            x = 0
    return (8 * taken - held + 7) >> 3 == len(record)


@device_function
def _value(run: int) -> int:
    return (run >> _VALUE_AT) & 255


@device_function
def _run_over(runs: Table, cursor: int, last: int, x: int) -> int:
    """The number of the run, from ``cursor`` to ``last``, that covers column ``x``."""
    while cursor < last and runs[cursor] & _END_MASK <= x:
        cursor += 1
    return cursor


@device_function
def _pixels(runs: Table, y: int, x: int, count: int) -> int:
    """``count`` bytes of a row, as one integer."""
    # Bisect the row's runs for the one that covers x.
    run = runs[y] >> _FIRST_RUN_AT
    last = runs[y] & _LAST_RUN_MASK
    while run < last:
        middle = (run + last) >> 1
        if runs[middle] & _END_MASK <= x:
            run = middle + 1
        else:
            last = middle

    word = 0
    current = runs[run]
    for i in range(count):
        if current & _END_MASK <= x + i:
            run += 1
            current = runs[run]
        word |= _value(current) << 8 * i
    return word
