"""The frames of a store. Each env has a *stream* of them, numbered from 0: sealed segments, and one open tail.

A *reference* to an item is the number of the frame after its last; 0 means never written.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.tables import (
    BLOCK,
    CONTEXT,
    COUNT,
    ENTRY,
    FIRST,
    JOB_END,
    JOB_FRAME,
    JOB_KIND,
    JOB_STREAM,
    KEYFRAME,
    OFFSET_BITS,
    OFFSET_MASK,
    PADDING,
    PIPELINE,
    RAW,
    SEAL_AT,
    SEGMENT_COLUMNS,
    SIZE,
    USED,
    block,
    find_segment,
)
from sb3buf._kernels.words import copy, store32
from sb3buf.codecs.contract import Context, FormatError
from sb3buf.io.states import frozen, stored_array
from sb3buf.storage.blocks import Blocks

_SMALLEST_SEAL, _LARGEST_SEAL = 16 << 10, 64 << 20
SEGMENTS_PER_STREAM = 256  # so that the open tail and the half-dead oldest segment are each 0.4% of a stream


class Streams:
    """Append-only frames. A block exists before a segment names it, so Ctrl-C can at worst leave one unused."""

    def __init__(self, streams: int, rows: int, claim: Callable[[int], None]) -> None:
        self.blocks = Blocks()
        self.segments = np.zeros((streams, 1, SEGMENT_COLUMNS), np.int64)
        self.counts = np.zeros(streams, np.int64)  # of each stream's segments
        self.heads = np.zeros(streams, np.int64)  # and of its frames
        self.record_bytes = self.context_bytes = 0  # ever written
        self._context: Context | None = None
        self._context_block = self._context_used = 0
        self._fewest_records = min(rows // SEGMENTS_PER_STREAM, 32)
        self._claim = claim

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.segments.nbytes + self.counts.nbytes + self.heads.nbytes

    def pipelines(self) -> set[int]:
        return set(self.segments[self._in_use(), PIPELINE].tolist())

    def append(self, jobs: np.ndarray, frames: np.ndarray, size: int, payload: np.ndarray, pipeline: int) -> None:
        """Add the records of encoded jobs. A raw one comes from ``frames``, which take ``size`` bytes each."""
        job = 0
        while True:
            job, wanted, written = _append(
                jobs, job, frames, size, payload, self.segments, self.counts, self.heads, self.blocks.table
            )
            self.record_bytes += written
            if job == len(jobs):
                return
            self._make_room(int(jobs[job, JOB_STREAM]), wanted, jobs[job, JOB_KIND] in (KEYFRAME, RAW), pipeline)

    def use(self, context: Context | None) -> None:
        """Say what the next records refer to. Call it again when the context has grown."""
        blocks, number = self.blocks, self._context_block
        if context is not self._context:
            self.seal()
            if number:
                blocks.move(number, blocks.arrays[number][: self._context_used].copy())
                blocks.table[number, SEAL_AT] = 0
            number = blocks.add(context.data, 0, _LARGEST_SEAL) if context else 0
            self._context, self._context_block, self._context_used = context, number, 0
        if context and (context.used != self._context_used or context.data is not blocks.arrays[number]):
            if context.data is not blocks.arrays[number]:
                blocks.move(number, stored_array(context.data, np.uint8, (None,), "context", writable=False))
            self.context_bytes += context.used - self._context_used
            self._context_used = blocks.table[number, USED] = min(context.used, context.data.size)

    def seal(self) -> None:
        """Seal every tail."""
        for stream in np.flatnonzero(self.blocks.table[self._tails(), SEAL_AT]).tolist():
            self._seal(self.segments[stream, self.counts[stream] - 1])

    def drop_unused(self, references: np.ndarray, stack: int) -> None:
        """Free each segment that neither a reference nor the next item can need."""
        live = self.blocks.table[self.segments[..., BLOCK], SEAL_AT] > 0
        if live.any():
            _mark_live(self.heads.astype(references.dtype).reshape(1, -1, 1), self.segments, self.counts, stack, live)
        _mark_live(references, self.segments, self.counts, stack, live)
        for stream in np.flatnonzero((self._in_use() & ~live).any(axis=1)).tolist():
            kept, rows = self.segments[stream, live[stream]], np.zeros_like(self.segments[stream])
            rows[: len(kept)] = kept
            self.segments[stream], self.counts[stream] = rows, len(kept)
        self.blocks.keep_only(np.append(self.segments[..., BLOCK : CONTEXT + 1], self._context_block))

    def state(self) -> dict[str, Any]:
        blocks, rows = self.blocks, self.segments[self._in_use()]
        contexts = np.setdiff1d(rows[:, CONTEXT], 0)
        numbers = np.where(rows[:, CONTEXT], np.searchsorted(contexts, rows[:, CONTEXT]), -1)
        table = np.column_stack([np.nonzero(self._in_use())[0], rows[:, [FIRST, COUNT, PIPELINE]], numbers])
        segments = (self._copy(it) if blocks.table[it[BLOCK], SEAL_AT] else blocks.arrays[it[BLOCK]] for it in rows)
        return {
            "table": np.ascontiguousarray(table, np.int64),
            "segments": list(map(frozen, segments)),
            "contexts": [frozen(blocks.arrays[number][: blocks.table[number, USED]]) for number in contexts],
        }

    def restore(self, state: dict[str, Any], pipelines: set[int]) -> None:
        """Take over the segments of a state. What is inside them is checked when it is read."""
        stored = (stored_array(data, np.uint8, (None,), "context", writable=False) for data in state["contexts"])
        contexts = [*(self.blocks.add(data, data.size, 0) for data in stored), 0]
        rows = stored_array(state["table"], np.int64, (len(state["segments"]), 5), "segment table")
        if len(rows) and not 0 <= rows[:, 0].min() <= rows[:, 0].max() < len(self.counts):
            raise FormatError("a segment belongs to an env that does not exist")
        longest = int(np.bincount(rows[:, 0], minlength=1).max())
        if longest * len(self.counts) > max(1 << 22, 64 * len(rows)):
            raise FormatError("the segments are spread too unevenly over the envs")
        self.segments = np.zeros((len(self.counts), max(longest, 1), SEGMENT_COLUMNS), np.int64)
        for (stream, first, count, pipeline, context), data in zip(rows.tolist(), state["segments"], strict=True):
            segment = stored_array(data, np.uint8, (None,), "segment", writable=False)
            if not (self.heads[stream] <= first < 1 << 60 and 0 <= count <= (segment.size - PADDING) // ENTRY):
                raise FormatError(f"a segment of {segment.size} bytes cannot hold {count} frames from frame {first}")
            if pipeline not in pipelines or not -1 <= context < len(contexts) - 1:
                raise FormatError("a segment names a pipeline or a context that does not exist")
            number = self.blocks.add(segment, min(segment.size - PADDING - ENTRY * count, OFFSET_MASK), 0)
            self.segments[stream, self.counts[stream]] = first, count, number, contexts[context], pipeline
            self.counts[stream], self.heads[stream] = self.counts[stream] + 1, first + count

    def _in_use(self) -> np.ndarray:
        return np.arange(self.segments.shape[1]) < self.counts[:, None]

    def _tails(self) -> np.ndarray:
        """The block of each stream's last segment, or 0."""
        return self.segments[np.arange(len(self.counts)), self.counts - 1, BLOCK]

    def _make_room(self, stream: int, size: int, independent: bool, pipeline: int) -> None:
        blocks, count = self.blocks, int(self.counts[stream])
        row, needed = self.segments[stream, count - 1], size + ENTRY + PADDING
        _, capacity, used, seal_at, _ = blocks.table[row[BLOCK]].tolist()
        filled = used + ENTRY * int(row[COUNT])
        if seal_at and not (independent and filled >= seal_at):
            larger = max(filled + needed, min(2 * capacity, max(seal_at, capacity) * 9 // 8))
            self._claim(larger - capacity)
            blocks.move(row[BLOCK], self._copy(row, larger))
            return
        more = count // 4 + 1 if count == self.segments.shape[1] else 0
        self._claim(blocks.cost(filled + PADDING if seal_at else max(needed, 1024)) + more * self.segments[:, 0].nbytes)
        tail = self._seal(row) if seal_at else np.empty(max(needed, 1024), np.uint8)
        if more:
            self.segments = np.pad(self.segments, ((0, 0), (0, more), (0, 0)))
        share = max(blocks.nbytes // len(self.counts) // SEGMENTS_PER_STREAM, self._fewest_records * size)
        number = blocks.add(tail, 0, min(max(share, _SMALLEST_SEAL), _LARGEST_SEAL))
        row = self.heads[stream], 0, number, self._context_block, pipeline
        self.segments[stream, count], self.counts[stream] = row, count + 1

    def _seal(self, row: np.ndarray) -> np.ndarray:
        """Shrink a tail to its content. Returns its former memory, which is as roomy as the next one needs."""
        roomy, small = self.blocks.arrays[row[BLOCK]], self._copy(row)
        self.blocks.table[row[BLOCK], SEAL_AT] = 0
        self.blocks.move(row[BLOCK], small)
        return roomy

    def _copy(self, row: np.ndarray, capacity: int = 0) -> np.ndarray:
        """A segment's block in another size, by default as small as it can be."""
        old, used, entries = self.blocks.arrays[row[BLOCK]], self.blocks.table[row[BLOCK], USED], ENTRY * row[COUNT]
        new = np.empty(capacity or used + PADDING + entries, np.uint8)
        new[:used], new[used : used + PADDING], new[new.size - entries :] = old[:used], 0, old[old.size - entries :]
        return new


@kernel
def _append(
    jobs: np.ndarray, first_job: int, frames: np.ndarray, frame_bytes: int, payload: np.ndarray,
    segments: np.ndarray, counts: np.ndarray, heads: np.ndarray, blocks: np.ndarray,
) -> tuple[int, int, int]:  # fmt: skip
    """Append records until one finds no room. Returns that job, its size, and the bytes written."""
    written = 0
    for job in range(first_job, len(jobs)):
        stream, kind = jobs[job, JOB_STREAM], jobs[job, JOB_KIND]
        start = jobs[job - 1, JOB_END] if job else 0
        size = frame_bytes if kind == RAW else jobs[job, JOB_END] - start
        last = counts[stream] - 1
        number, count = segments[stream, last, BLOCK], segments[stream, last, COUNT]
        used, seal_at = blocks[number, USED], blocks[number, SEAL_AT]
        due = (kind == KEYFRAME or kind == RAW) and used + ENTRY * count >= seal_at  # noqa: SIM109
        if due or not seal_at or used + size + PADDING + ENTRY * (count + 1) > blocks[number, SIZE]:
            return job, size, written
        segment = block(blocks, number, SIZE)
        if kind == RAW:
            copy(segment, used, frames, jobs[job, JOB_FRAME] * frame_bytes, size)
        else:
            copy(segment, used, payload, start, size)
        store32(segment, len(segment) - ENTRY * (count + 1), kind << OFFSET_BITS | used + size)
        blocks[number, USED] += size
        segments[stream, last, COUNT] += 1
        heads[stream] += 1
        written += size + ENTRY
    return len(jobs), 0, written


@kernel
def _mark_live(references: np.ndarray, segments: np.ndarray, counts: np.ndarray, stack: int, live: np.ndarray) -> None:
    """Mark each segment that holds one of the ``stack`` frames before a reference in (rows, streams, columns)."""
    for stream in range(len(counts)):
        low, high = 0, 0  # references within these need only a segment that is already marked
        for slot in range(len(references) if counts[stream] else 0):
            for column in range(references.shape[2]):
                end = np.int64(references[slot, stream, column])
                if low <= end <= high or end == 0:
                    continue
                row = find_segment(segments, stream, counts[stream], end - 1)
                first = segments[stream, row, FIRST]
                low, high = first + stack, first + segments[stream, row, COUNT]
                while row >= 0 and segments[stream, row, FIRST] + segments[stream, row, COUNT] > end - stack:
                    live[stream, row] = True
                    row -= 1
