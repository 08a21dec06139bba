"""How ``edges`` paints a frame from its tokens."""

import numpy as np

from sb3buf._kernels.jit import Address, Bytes, Table, helper, kernel
from sb3buf._kernels.tables import PADDING, STEP_TARGET, carry_out_plain, step_bytes
from sb3buf._kernels.words import (
    CACHE_LINE,
    address_of,
    choose,
    copy,
    fill,
    get,
    load64,
    mask_if,
    move,
    opaque,
    prefetch,
    view,
)
from sb3buf.codecs.edges._format import (
    CODE_BITS,
    COMMON,
    END,
    INVALID,
    IS_FINISH,
    IS_SLOPE,
    LENGTH,
    NEW_ABOVE,
    NEW_EARLIER,
    NEW_LITERAL,
    NUMBER,
    PASS,
    READING,
    RUN,
    SAME,
    SHIFT,
    VALUE,
    Runs,
    put_run,
)

# Writing too much and painting over it is cheaper than a loop of unpredictable length. So each run is painted with a
# *brush* of this many bytes, or with the narrow one if that covers a whole row.
BRUSH = 256
_NARROW_BRUSH = 32


@kernel
def decode_steps(plan: Table, blocks: Table, out: Bytes, scratch: Bytes, settings: Table) -> bool:
    """Carry out a plan, or return False at a damaged record."""
    height, width, run_bytes = settings
    area = height * width
    runs = scratch[:run_bytes].view(np.int32)
    spare = scratch[run_bytes:]
    for step in range(len(plan)):
        next_step = min(step + 1, len(plan) - 1)
        next_record, _ = step_bytes(plan, next_step, blocks)
        for line in range(4):
            prefetch(next_record + line * CACHE_LINE)
        if carry_out_plain(plan, step, blocks, out):
            continue

        source, size = step_bytes(plan, step, blocks)
        record = view(source, size + PADDING)
        next_output = address_of(out) + plan[next_step, STEP_TARGET]
        # The brush goes past the frame's end, which is harmless only where a later step paints over that.
        target = plan[step, STEP_TARGET]
        in_place = area >= BRUSH and _is_painted_later(plan, step, target + area)
        canvas = out[target:] if in_place else spare
        if width <= _NARROW_BRUSH:  # each call is compiled for its own constant, which saves a register
            is_valid = _paint_frame(record, height, width, runs, canvas, next_output, narrow=True)
        else:
            is_valid = _paint_frame(record, height, width, runs, canvas, next_output, narrow=False)
        if not is_valid:
            return False
        if not in_place:
            copy(out, target, spare, 0, area)
    return True


@helper
def _is_painted_later(plan: Table, step: int, target: int) -> bool:
    for later in range(step + 1, min(step + 10, len(plan))):  # noqa: SIM110 (numba has no generator expressions)
        if plan[later, STEP_TARGET] == target:
            return True
    return False


@helper
def _paint_frame(  # noqa: C901 (one hot loop, whose state stays in registers)
    record: Bytes, height: int, width: int, runs: Runs, canvas: Bytes, ahead: Address, narrow: bool
) -> bool:
    """Paint a frame and up to BRUSH bytes beyond it, and say whether its record is valid. Meanwhile, fetch ``ahead``.

    The runs of all rows form one list, so the run after the ``last`` of the row above is the first of this row.
    """
    area = height * width
    bits = 8 * (len(record) - PADDING)
    bit = row = x = cursor = last = 0
    latest = 1
    earlier = 2
    put_run(runs, 0, width, 0, 0)
    run = RUN
    word = load64(record, 0)
    while row < area:
        if bit >= bits:
            return False
        if run == len(runs):  # the list is full, so drop the runs that have been passed
            passed = min(cursor, last)
            move(runs.view(np.uint8), 0, runs.view(np.uint8), 4 * passed, 4 * (run - passed))
            cursor -= passed
            last -= passed
            run -= passed
        code = word & ((1 << CODE_BITS) - 1)  # from the bits at hand, so that the look-up does not wait for the load
        word = load64(record, bit >> 3) >> (bit & 7)
        length = COMMON[code, LENGTH]
        if length:
            # A MOVE, a SLOPE or a FINISH. The mask `ends_row` makes the cursor huge, so FINISH takes the last run.
            word >>= length
            bit += length
            ends_row = COMMON[code, IS_FINISH]
            cursor = int(np.int64(min(np.uint64(cursor | ends_row), np.uint64(last))))
            shift = COMMON[code, NUMBER] + (get(runs, cursor + SHIFT) & COMMON[code, IS_SLOPE])
            end = get(runs, cursor + END) + shift
            value = get(runs, cursor + VALUE)
            cursor += RUN
            if end <= x:
                return False
            if end + ends_row >= width:  # the format lets a MOVE end a row, though the encoder writes none that does
                if end > width:
                    return False
                ends_row = -1
                cursor = last + RUN
        else:
            entry = READING[code]
            operation = entry & 15
            code_length = entry >> 4 & 15
            extra = entry >> 8 & 255
            number = (entry >> 16) + (word >> code_length & ((1 << extra) - 1))
            word >>= code_length + extra
            bit += code_length + extra
            if operation == PASS:
                cursor += number * RUN
                continue
            if operation == SAME:
                stop = row + number * width
                if x or row == 0 or stop > area:
                    return False
                _repeat_row(canvas, row, stop, width, narrow)
                row = stop
                continue

            # One of the four NEW operations.
            end = choose(mask_if(number == 0), width, x + number)
            if operation == INVALID or end > width:
                return False
            shift = 0
            cursor = min(cursor, last)
            while get(runs, cursor + END) <= x:
                cursor += RUN
            # A literal replaces `earlier`, and then goes on as NEW_EARLIER does, which swaps the two recent values.
            is_literal = mask_if(operation == NEW_LITERAL)
            earlier = choose(is_literal, word & 255, earlier)
            bit += 8 & is_literal
            swap = (latest ^ earlier) & mask_if(operation >= NEW_EARLIER)
            latest ^= swap
            earlier ^= swap
            value = choose(mask_if(operation == NEW_ABOVE), get(runs, cursor + VALUE), latest)
            # Pass the runs above that this one covers. The first step takes no branch, so the loop seldom runs.
            ends_row = mask_if(end == width)
            next_x = end & ~ends_row
            cursor += RUN & mask_if(get(runs, cursor + END) <= next_x)
            while get(runs, cursor + END) <= next_x:
                cursor += RUN
            cursor = choose(ends_row, last + RUN, cursor)
            word = load64(record, min(bit, bits) >> 3) >> (bit & 7)

        if narrow:
            fill(canvas, row + x, value, _NARROW_BRUSH)
        else:
            prefetch(ahead)
            prefetch(ahead + CACHE_LINE)
            ahead += 2 * CACHE_LINE
            _paint_run(canvas, row + x, row + end, value)
        put_run(runs, run, end, value, shift)
        # `ends_row` is all ones at the end of a row, and 0 elsewhere.
        last = choose(ends_row, run, last)
        run += RUN
        row += width & ends_row
        x = end & ~ends_row
    return bits - 8 < bit <= bits


@helper
def _paint_run(canvas: Bytes, start: int, stop: int, value: int) -> None:
    # A store across two cache lines costs double, so all but the first start on one.
    fill(canvas, start, value, CACHE_LINE)
    start += CACHE_LINE - ((address_of(canvas) + start) & (CACHE_LINE - 1))
    fill(canvas, start, value, BRUSH - CACHE_LINE)  # outside the loop, which LLVM turns into a call
    for at in range(start + BRUSH - CACHE_LINE, stop, BRUSH):
        fill(canvas, at, value, BRUSH)


@helper
def _repeat_row(canvas: Bytes, start: int, stop: int, width: int, narrow: bool) -> None:
    """Fill the rows from ``start`` to ``stop`` with the one before."""
    above = start - width
    if narrow:
        for n in range(4):  # whatever their number, which is seldom more
            move(canvas, start + n * width, canvas, above, _NARROW_BRUSH)
        for row in range(start + 4 * width, stop, width):
            move(canvas, row, canvas, above, _NARROW_BRUSH)
        return
    row = start
    while row < stop:
        x = 0
        while x < width:
            move(canvas, row + x, canvas, above + x, CACHE_LINE)
            move(canvas, row + x + CACHE_LINE, canvas, above + x + CACHE_LINE, CACHE_LINE)
            x = opaque(x + 2 * CACHE_LINE)
        row = opaque(row + width)
