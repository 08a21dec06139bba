"""The layout of a segment and of the table that finds it, with the kernels that write and read them.

Each env has a *stream* of frames, numbered from 0. A stream lies in segments: flat byte arrays with
records from the front and one uint32 entry for each frame from the back, at least PADDING apart. An
entry is the record's kind (top two bits) and the offset at which it ends. No record depends on another
segment. A *reference* to an item is the number of the frame after its last; 0 means never written.
"""

from typing import Any

import numpy as np

from sb3buf.codecs._jit import helper, kernel
from sb3buf.codecs._records import (
    BLANK,
    DELTA,
    JOB_END,
    JOB_FRAME,
    JOB_KIND,
    JOB_STREAM,
    KEY,
    PADDING,
    RAW,
    SPAN_CONTEXT,
    SPAN_CONTEXT_SIZE,
    SPAN_SIZE,
    SPAN_SOURCE,
    SPAN_TARGET,
)
from sb3buf.codecs._words import copy, fill, load32, prefetch, store32, view

# The table is (streams, segments, COLUMNS), each stream's segments in order.
# SEAL_AT is the size at which an open segment is due to be sealed, and 0 once it is.
FIRST, COUNT, ADDRESS, SIZE, FORMAT, CONTEXT, CONTEXT_SIZE, SEAL_AT, COLUMNS = range(9)
ENTRY = 4
OFFSET_BITS = 30
OFFSET_MASK = (1 << OFFSET_BITS) - 1


_signed: Any = np.int64  # numba would turn a mix of uint64 and int64 into floats


@helper
def _entry(segment: np.ndarray, frame: int) -> int:
    return load32(segment, len(segment) - ENTRY * (frame + 1)) if frame >= 0 else 0


@kernel
def append(
    jobs: np.ndarray, first_job: int, frames: np.ndarray, frame_bytes: int, payload: np.ndarray,
    table: np.ndarray, counts: np.ndarray, heads: np.ndarray,
) -> tuple[int, int, int]:  # fmt: skip
    """Append records until one finds no room. Returns that job, its size, and the bytes written."""
    written = 0
    for job in range(first_job, len(jobs)):
        stream, kind = jobs[job, JOB_STREAM], jobs[job, JOB_KIND]
        start = jobs[job - 1, JOB_END] if job else 0
        size = frame_bytes if kind == RAW else jobs[job, JOB_END] - start
        last = counts[stream] - 1
        if last < 0 or not table[stream, last, SEAL_AT]:
            return job, size, written
        segment, count = view(table[stream, last, ADDRESS], table[stream, last, SIZE]), table[stream, last, COUNT]
        used = _entry(segment, count - 1) & OFFSET_MASK
        due = (kind == KEY or kind == RAW) and used + ENTRY * count >= table[stream, last, SEAL_AT]  # noqa: SIM109
        if due or used + size + PADDING + ENTRY * (count + 1) > len(segment):
            return job, size, written
        if kind == RAW:
            copy(segment, used, frames, jobs[job, JOB_FRAME] * frame_bytes, size)
        else:
            copy(segment, used, payload, start, size)
        store32(segment, len(segment) - ENTRY * (count + 1), kind << OFFSET_BITS | used + size)
        table[stream, last, COUNT] += 1
        heads[stream] += 1
        written += size + ENTRY
    return len(jobs), 0, written


@helper
def _find(table: np.ndarray, stream: int, segments: int, frame: int) -> int:
    """The last of a stream's segments that starts at or before ``frame``; else the first."""
    found = 0
    while segments > 1:
        half = segments >> 1
        found += half * (table[stream, np.uint64(found + half), FIRST] <= frame)
        segments -= half
    return found


@kernel
def locate(
    index: np.ndarray, slots: np.ndarray, column: int, table: np.ndarray, counts: np.ndarray, format_id: int,
    stack: int, frame_bytes: int, out: np.ndarray, start: int, column_stride: int, found: np.ndarray,
    spans: np.ndarray, firsts: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """List the spans that make up those items which have this format, and mark the items in ``found``.

    ``index`` is (slots, columns) of references, and ``found`` is (columns wanted, len(slots)). Blank and
    raw frames go straight to ``out``. Slot i's spans, which need no others, run from ``firsts[i]`` to
    ``firsts[i + 1]``. Returns the number of spans (-1: damaged) and of items found.
    """
    streams, item_bytes, listed, items = len(counts), stack * frame_bytes, 0, 0

    # A first pass with no data-dependent branch, so that its cache misses overlap.
    for i in range(len(slots)):
        prefetch(index.ctypes.data + slots[i] * index.strides[0])
    for i in range(len(slots)):
        stream, frame = slots[i] % streams, _signed(index[slots[i], column]) - 1
        if counts[stream]:
            row = _find(table, stream, counts[stream], frame)
            entry = table[stream, row, SIZE] - ENTRY * (frame - table[stream, row, FIRST])
            for line in range(-8, 184, 64):
                prefetch(table[stream, row, ADDRESS] + entry + line)
            firsts[i] = row  # borrowed until the second pass

    for i in range(len(slots)):
        stream, row = slots[i] % streams, firsts[i]
        firsts[i] = listed
        earlier, earlier_listed, seen, seen_key = 0, listed, -1, 0
        for part in range(len(found)):
            end, target = _signed(index[slots[i], column + part]), start + part * column_stride + i * item_bytes
            if found[part, i]:
                continue
            if end == 0:
                fill(out, target, 0, item_bytes)
                found[part, i], items = True, items + 1
                continue
            if not counts[stream]:
                return -1, items
            if not 0 < end - table[stream, row, FIRST] <= table[stream, row, COUNT]:
                row = _find(table, stream, counts[stream], end - 1)
            if table[stream, row, FORMAT] != format_id:
                continue
            found[part, i], items = True, items + 1

            # Frames that the column before has already (obs, for next_obs) are copied from there.
            shared = stack - (end - earlier) if earlier and 0 <= end - earlier < stack else 0
            if shared:
                source = target - column_stride + (stack - shared) * frame_bytes
                if listed == earlier_listed:
                    copy(out, target, out, source, shared * frame_bytes)
                else:
                    spans[listed, SPAN_SOURCE], spans[listed, SPAN_TARGET] = source, target
                    spans[listed, SPAN_SIZE] = -shared * frame_bytes
                    listed += 1
            earlier, target = end, target + shared * frame_bytes

            for frame in range(end - stack + shared, end):
                if not 0 <= frame - table[stream, row, FIRST] < table[stream, row, COUNT]:
                    row = _find(table, stream, counts[stream], frame)
                first, count = table[stream, row, FIRST], table[stream, row, COUNT]
                if not 0 <= frame - first < count or table[stream, row, FORMAT] != format_id:
                    return -1, items
                segment = view(table[stream, row, ADDRESS], table[stream, row, SIZE])
                entry = _entry(segment, frame - first)
                if entry >> OFFSET_BITS == BLANK:
                    fill(out, target, 0, frame_bytes)
                    target += frame_bytes
                    continue
                key = frame - first
                if entry >> OFFSET_BITS == DELTA and seen == frame - 1 and seen >= first:
                    key = seen_key
                while key >= 0 and DELTA <= _entry(segment, key) >> OFFSET_BITS <= BLANK:
                    key -= 1
                seen, seen_key = frame, key
                begin, stop = _entry(segment, key - 1) & OFFSET_MASK, entry & OFFSET_MASK
                if key < 0 or not begin <= stop <= len(segment) - ENTRY * count - PADDING:
                    return -1, items
                if _entry(segment, key) >> OFFSET_BITS == RAW:
                    if stop - begin != frame_bytes:
                        return -1, items
                    copy(out, target, segment, begin, frame_bytes)
                else:
                    spans[listed, SPAN_SOURCE] = table[stream, row, ADDRESS] + begin
                    spans[listed, SPAN_SIZE], spans[listed, SPAN_TARGET] = stop - begin, target
                    spans[listed, SPAN_CONTEXT] = table[stream, row, CONTEXT]
                    spans[listed, SPAN_CONTEXT_SIZE] = table[stream, row, CONTEXT_SIZE]
                    listed += 1
                target += frame_bytes
    firsts[len(slots)] = listed
    return listed, items


@kernel
def mark_live(index: np.ndarray, table: np.ndarray, counts: np.ndarray, stack: int, live: np.ndarray) -> None:
    """Mark each segment that holds one of the ``stack`` frames before a reference in (rows, streams, columns)."""
    for stream in range(len(counts)):
        low, high = 0, 0  # references within these need only a segment that is already marked
        for slot in range(len(index) if counts[stream] else 0):
            for column in range(index.shape[2]):
                end = _signed(index[slot, stream, column])
                if low <= end <= high or end == 0:
                    continue
                row = _find(table, stream, counts[stream], end - 1)
                low, high = table[stream, row, FIRST] + stack, table[stream, row, FIRST] + table[stream, row, COUNT]
                while row >= 0 and table[stream, row, FIRST] + table[stream, row, COUNT] > end - stack:
                    live[stream, row] = True
                    row -= 1
