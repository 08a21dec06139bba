"""The memory of a store: for each env, sealed segments and one open tail."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3buf.codecs._base import Context, FormatError, address
from sb3buf.codecs._records import JOB_KIND, JOB_STREAM, KEY, PADDING, RAW
from sb3buf.storage import _segments
from sb3buf.storage._segments import (
    ADDRESS,
    COLUMNS,
    CONTEXT,
    CONTEXT_SIZE,
    COUNT,
    ENTRY,
    FIRST,
    FORMAT,
    OFFSET_MASK,
    SEAL_AT,
    SIZE,
)
from sb3buf.storage._state import frozen, stored_array

_ARRAY_OVERHEAD = 160  # an ndarray object, its shape, its list slot and malloc's header
_SMALLEST_SEAL, _LARGEST_SEAL = 16 << 10, 64 << 20
SEGMENTS_PER_STREAM = 256  # so that the open tail and the half-dead oldest segment are each 0.4% of a stream


class Streams:
    """Append-only frames. Kernels reach segments by address, and this object keeps them alive.

    Ctrl-C can strike at any call. So memory is held before the table points to it, and what must change
    together does so without a call in between.
    """

    def __init__(self, streams: int, rows: int, claim: Callable[[int], None]) -> None:
        self.table = np.zeros((streams, 1, COLUMNS), np.int64)
        self.counts = np.zeros(streams, np.int64)
        self.heads = np.zeros(streams, np.int64)
        self.record_bytes = self.context_bytes = 0  # ever written
        self._segments: list[list[np.ndarray]] = [[] for _ in range(streams)]
        self._segment_bytes = [0] * streams
        self._contexts: dict[int, np.ndarray] = {}
        self._context: Context | None = None
        self._context_used = 0
        self._context_data = self._no_context = np.zeros(0, np.uint8)
        self._fewest_records = min(rows // SEGMENTS_PER_STREAM, 32)
        self._claim = claim

    @property
    def nbytes(self) -> int:
        contexts = sum(data.nbytes + _ARRAY_OVERHEAD for data in self._contexts.values())
        return sum(self._segment_bytes) + contexts + self.table.nbytes + self.counts.nbytes + self.heads.nbytes

    def formats(self) -> set[int]:
        return set(self.table[self._in_use(), FORMAT].tolist())

    def append(
        self, jobs: np.ndarray, frames: np.ndarray, frame_bytes: int, payload: np.ndarray, format_id: int
    ) -> None:
        job = 0
        while True:
            job, size, written = _segments.append(
                jobs, job, frames, frame_bytes, payload, self.table, self.counts, self.heads
            )
            self.record_bytes += written
            if job == len(jobs):
                return
            self._make_room(int(jobs[job, JOB_STREAM]), size, jobs[job, JOB_KIND] in (KEY, RAW), format_id)

    def use(self, context: Context | None) -> None:
        """Say what the next records refer to. Call it again when the context has grown."""
        if context is not self._context:
            self.seal()
            if self._context:  # it will grow no more
                self._move_context(self._context_data[: self._context_used].copy())
            self._context, self._context_data, self._context_used = context, self._no_context, 0
        if context:
            if context.data is not self._context_data:
                self._move_context(context.data)
            self.context_bytes += context.used - self._context_used
            self._context_used = context.used

    def seal(self) -> None:
        """Seal every tail."""
        for stream, count in enumerate(self.counts.tolist()):
            if count and self.table[stream, count - 1, SEAL_AT]:
                self._replace_tail(stream, self._resized_tail(stream))
                self.table[stream, count - 1, SEAL_AT] = 0

    def drop_unused(self, index: np.ndarray, stack: int) -> None:
        """Free each segment that neither a reference nor the next item can need."""
        live = self.table[..., SEAL_AT] > 0
        _segments.mark_live(index, self.table, self.counts, stack, live)
        if live.any():
            _segments.mark_live(self.heads.astype(index.dtype).reshape(1, -1, 1), self.table, self.counts, stack, live)
        dead = self._in_use() & ~live
        for stream in np.flatnonzero(dead.any(axis=1)).tolist():
            kept = np.flatnonzero(live[stream])
            segments = [self._segments[stream][row] for row in kept.tolist()]
            rows = np.zeros_like(self.table[stream])
            rows[: len(kept)] = self.table[stream, kept]
            self.table[stream], self.counts[stream], self._segments[stream] = rows, len(kept), segments
            self._segment_bytes[stream] = int(rows[:, SIZE].sum()) + _ARRAY_OVERHEAD * len(kept)
        if len(self._contexts) > bool(self._context):
            needed = {*np.unique(self.table[..., CONTEXT]).tolist(), address(self._context_data)}
            self._contexts = {key: data for key, data in self._contexts.items() if key in needed}

    def state(self) -> dict[str, Any]:
        numbers = {key: number for number, key in enumerate(self._contexts)}
        rows, segments = [], []
        for stream, count in enumerate(self.counts.tolist()):
            for row, segment in zip(self.table[stream, :count].tolist(), self._segments[stream], strict=True):
                rows.append([stream, row[FIRST], row[COUNT], row[FORMAT], numbers.get(row[CONTEXT], -1)])
                segments.append(frozen(self._resized_tail(stream) if row[SEAL_AT] else segment))
        contexts = [
            frozen(data[: self._context_used] if data is self._context_data else data)
            for data in self._contexts.values()
        ]
        return {"table": np.array(rows, np.int64).reshape(-1, 5), "segments": segments, "contexts": contexts}

    def restore(self, state: dict[str, Any], formats: set[int]) -> None:
        """Take over the segments of a state. What is inside them is checked when it is read."""
        contexts = [stored_array(data, np.uint8, (None,), "context", writable=False) for data in state["contexts"]]
        rows = stored_array(state["table"], np.int64, (len(state["segments"]), 5), "segment table")
        if len(rows) and not 0 <= rows[:, 0].min() <= rows[:, 0].max() < len(self.counts):
            raise FormatError("a segment belongs to an env that does not exist")
        longest = int(np.bincount(rows[:, 0], minlength=1).max())
        if longest * len(self.counts) > max(1 << 22, 64 * len(rows)):
            raise FormatError("the segments are spread too unevenly over the envs")
        self.table = np.zeros((len(self.counts), longest + 1, COLUMNS), np.int64)
        self._contexts = {address(data): data for data in contexts}
        for (stream, first, count, format_id, context), data in zip(rows.tolist(), state["segments"], strict=True):
            segment = stored_array(data, np.uint8, (None,), "segment", writable=False)
            if not (self.heads[stream] <= first < 1 << 60 and 0 <= count <= (segment.size - PADDING) // ENTRY):
                raise FormatError(f"a segment of {segment.size} bytes cannot hold {count} frames from frame {first}")
            if format_id not in formats or not -1 <= context < len(contexts):
                raise FormatError("a segment names a format or a dictionary that does not exist")
            self.heads[stream] = first
            self._add_segment(stream, segment, format_id, contexts[context] if context >= 0 else self._no_context, 0)
            self.table[stream, self.counts[stream] - 1, COUNT] = count
            self.heads[stream] += count

    def _move_context(self, data: np.ndarray) -> None:
        old, new = address(self._context_data), address(data)
        self._contexts[new] = data
        self.table[self.table[..., CONTEXT] == old, CONTEXT : CONTEXT_SIZE + 1] = new, data.size
        self._context_data = data
        self._contexts.pop(old, None)

    def _in_use(self) -> np.ndarray:
        return np.arange(self.table.shape[1]) < self.counts[:, None]

    def _make_room(self, stream: int, size: int, independent: bool, format_id: int) -> None:
        count = int(self.counts[stream])
        seal_at = int(self.table[stream, count - 1, SEAL_AT]) if count else 0
        needed = size + ENTRY + PADDING
        if seal_at:
            tail = self._segments[stream][-1]
            filled = sum(self._extent(stream))
            if not (independent and filled >= seal_at):
                roomy = min(2 * tail.size, max(seal_at, tail.size) * 9 // 8)
                capacity = max(filled + needed, roomy)
                self._claim(capacity - tail.size)
                self._replace_tail(stream, self._resized_tail(stream, capacity))
                return
            self._claim(filled + PADDING + _ARRAY_OVERHEAD + self._table_growth(stream))
            self._replace_tail(stream, self._resized_tail(stream))
            self.table[stream, count - 1, SEAL_AT] = 0
        else:
            self._claim(max(needed, 1024) + _ARRAY_OVERHEAD + self._table_growth(stream))
            tail = np.empty(max(needed, 1024), np.uint8)
        share = max(self._segment_bytes[stream] // SEGMENTS_PER_STREAM, self._fewest_records * size)
        self._add_segment(stream, tail, format_id, self._context_data, min(max(share, _SMALLEST_SEAL), _LARGEST_SEAL))

    def _table_growth(self, stream: int) -> int:
        """How many bytes the table needs for one more segment of this stream."""
        full = self.counts[stream] == self.table.shape[1]
        return (self.table.shape[1] // 4 + 1) * self.table[:, 0].nbytes if full else 0

    def _add_segment(self, stream: int, data: np.ndarray, format_id: int, context: np.ndarray, seal_at: int) -> None:
        if growth := self._table_growth(stream):
            self.table = np.pad(self.table, ((0, 0), (0, growth // self.table[:, 0].nbytes), (0, 0)))
        at = address(context) if context.size else 0
        row = self.heads[stream], 0, address(data), data.size, format_id, at, context.size, seal_at
        self.table[stream, self.counts[stream]] = row
        self._segments[stream] += [data]
        self.counts[stream] += 1
        self._segment_bytes[stream] += data.size + _ARRAY_OVERHEAD

    def _extent(self, stream: int) -> tuple[int, int]:
        """The bytes that the tail's records take, and its entries."""
        entries = ENTRY * int(self.table[stream, self.counts[stream] - 1, COUNT])
        newest = self._segments[stream][-1][-entries:][:ENTRY].tobytes() if entries else b""
        return int.from_bytes(newest, "little") & OFFSET_MASK, entries

    def _resized_tail(self, stream: int, capacity: int = 0) -> np.ndarray:
        """A copy of the tail, by default as small as it can be."""
        tail, (records, entries) = self._segments[stream][-1], self._extent(stream)
        resized = np.empty(capacity or records + PADDING + entries, np.uint8)
        resized[:records], resized[records : records + PADDING] = tail[:records], 0
        resized[resized.size - entries :] = tail[tail.size - entries :]
        return resized

    def _replace_tail(self, stream: int, data: np.ndarray) -> None:
        row, old = self.table[stream, self.counts[stream] - 1], self._segments[stream][-1]
        row[ADDRESS : SIZE + 1], self._segments[stream][-1] = (address(data), data.size), data
        self._segment_bytes[stream] += data.size - old.size
