"""The frames of a store. Each env has a *stream* of them, numbered from 0: sealed segments, and one open tail."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from sb3buf._kernels import tables as t
from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import block, record_kind
from sb3buf._kernels.words import copy, store32
from sb3buf.codecs.contract import Context, FormatError
from sb3buf.io.arrays import blank
from sb3buf.io.packs import PackWriter
from sb3buf.io.states import frozen, stored_array
from sb3buf.storage.blocks import ARRAY_OVERHEAD, Blocks
from sb3buf.storage.repair import StoredSegment, with_repeats_rejoined
from sb3buf.storage.spilling import spill_block

_SMALLEST_TAIL, _USUAL_SEAL, _LARGEST_SEAL = 1 << 10, 16 << 10, 64 << 20
# Where sealed segments are in files, the open tails are kept small: all of them together, or with many envs, each.
_TAILS_BESIDE_DISK, _TAIL_BESIDE_DISK = 4 << 20, 256 << 10
_SEGMENT_OVERHEAD = 256  # its array, and its rows in the tables
SEGMENTS_PER_STREAM = 256  # so that the open tail and the half-dead oldest segment are each 0.4% of a stream


class Streams:
    """Append-only frames. A block exists before a segment names it, so Ctrl-C can at worst leave one unused."""

    def __init__(self, streams: int, rows: int, claim: Callable[[int], None]) -> None:
        self.blocks = Blocks()
        self.segments = np.zeros((streams, 1, t.SEGMENT_COLUMNS), np.int64)
        self.counts = np.zeros(streams, np.int64)  # of each stream's segments
        self.heads = np.zeros(streams, np.int64)  # and of its frames
        self.record_bytes = self.context_bytes = 0  # ever written
        self._context: Context | None = None
        self.context_block = self._context_used = 0
        self.claim = claim
        self.packs: PackWriter | None = None  # where sealed blocks go, if they leave memory
        self.wants_keyframes = False  # a tail is due to leave memory, and only a keyframe can start the next
        self.rows_left: int | None = None  # before everything is dropped; None for streams that go round
        self._rows = rows
        self._lap_start, self._lap_row_bytes = 0, 0.0

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.segments.nbytes + self.counts.nbytes + self.heads.nbytes

    def payload_bytes(self) -> int:
        return int(self.blocks.table[:, t.USED].sum() + t.ENTRY * self.segments[..., t.COUNT].sum())

    def tail_slack(self) -> int:
        blocks = self.blocks.table[self.segments[..., t.BLOCK]]
        room = blocks[..., t.SIZE] - blocks[..., t.USED] - t.ENTRY * self.segments[..., t.COUNT]
        return int(room[blocks[..., t.SEAL_AT] > 0].sum())

    def newest_record(self, stream: int) -> bytes:
        segment = self.segments[stream, self.counts[stream] - 1]
        data = self.blocks.arrays[segment[t.BLOCK]]
        entries = data[data.size - t.ENTRY * segment[t.COUNT] :].view("<u4")[::-1]
        start, stop = [0, 0, *entries[-2:] & t.OFFSET_MASK][-2:]
        return data[start:stop].tobytes()

    def pipelines(self) -> set[int]:
        return set(self.segments[self.in_use(), t.PIPELINE].tolist())

    def append(
        self, jobs: np.ndarray, frames: np.ndarray, size: int, payload: np.ndarray, pipeline: int, stack: int
    ) -> None:
        """Add the records of encoded jobs. A raw one comes from ``frames``, which take ``size`` bytes each."""
        job = 0
        while True:
            job, wanted, written = _append(
                jobs, job, frames, size, payload, self.segments, self.counts, self.heads, self.blocks.table
            )
            self.record_bytes += written
            if job == len(jobs):
                return
            self._make_room(jobs[job:], wanted, size, pipeline, stack)

    def use(self, context: Context | None) -> None:
        """Say what the next records refer to. Call it again when the context has grown."""
        blocks, number = self.blocks, self.context_block
        if context is not self._context:
            self.seal()
            if number:
                blocks.seal(number, blocks.arrays[number][: blocks.table[number, t.USED]].copy())
            number = blocks.add([_bytes_of(context)], 0, _LARGEST_SEAL)[0] if context else 0
            self._context, self.context_block, self._context_used = context, number, 0
        if context and (context.used != self._context_used or context.data is not blocks.arrays[number]):
            if context.data is not blocks.arrays[number]:
                blocks.move(number, _bytes_of(context))
            self.context_bytes += context.used - self._context_used
            self._context_used = blocks.table[number, t.USED] = min(context.used, context.data.size)

    def seal(self) -> None:
        """Seal every tail."""
        self.wants_keyframes = False
        for stream in np.flatnonzero(self.blocks.table[self._tails(), t.SEAL_AT]).tolist():
            self._seal(self.segments[stream, self.counts[stream] - 1])

    def drop_unused(self, writing: bool) -> None:
        """Free each segment that no reference needs, nor, while ``writing``, the next item."""
        segments, in_use = self.segments, self.in_use()
        live = self._live(segments[..., t.NEEDS], writing)
        streams = np.flatnonzero((in_use & ~live).any(axis=1))
        if len(streams):
            live, longest = live[streams], segments.shape[1]
            order, counts = np.argsort(~live, axis=1, kind="stable") + longest * streams[:, None], live.sum(axis=1)
            kept = segments.reshape(-1, t.SEGMENT_COLUMNS).take(order, axis=0)  # several times as fast as indexing
            kept[np.arange(longest) >= counts[:, None]] = 0
            segments[streams], self.counts[streams] = kept, counts
        self.blocks.keep_only(np.append(segments[..., t.BLOCK : t.CONTEXT + 1], self.context_block))

    def bytes_needed(self, needs: np.ndarray) -> int:
        """The memory of the blocks that would stay, while writing, if the segments had these needs."""
        live = self.segments[self._live(needs, writing=True)]
        numbers = np.unique(np.append(live[:, t.BLOCK : t.CONTEXT + 1], self.context_block))
        in_memory = numbers[self.blocks.files[numbers] == 0]
        return int(self.blocks.table[in_memory, t.SIZE].sum()) + ARRAY_OVERHEAD * int(np.count_nonzero(numbers))

    def drop_all(self) -> None:
        self._lap_row_bytes = (self.record_bytes - self._lap_start) / (len(self.counts) * self._rows)
        self._lap_start, self.segments[...], self.counts[...] = self.record_bytes, 0, 0
        self.drop_unused(writing=False)

    def state(self) -> dict[str, Any]:
        blocks, rows = self.blocks, self.segments[self.in_use()]
        contexts = np.setdiff1d(rows[:, t.CONTEXT], 0)
        numbers = np.where(rows[:, t.CONTEXT], np.searchsorted(contexts, rows[:, t.CONTEXT]), -1)
        table = np.column_stack([np.nonzero(self.in_use())[0], rows[:, [t.FIRST, t.COUNT, t.PIPELINE]], numbers])

        def stored(number: int, data: np.ndarray) -> np.ndarray:
            """Snapshots keep what is not frozen apart, since the next one may have no use for it."""
            return data if blocks.table[number, t.SEAL_AT] else frozen(data)

        segments = (
            self._copy(it) if blocks.table[it[t.BLOCK], t.SEAL_AT] else blocks.arrays[it[t.BLOCK]] for it in rows
        )
        return {
            "table": np.ascontiguousarray(table, np.int64),
            "segments": list(map(stored, rows[:, t.BLOCK], segments)),
            "contexts": [stored(it, blocks.arrays[it][: blocks.table[it, t.USED]]) for it in contexts],
        }

    def restore(self, state: dict[str, Any], stacks: dict[int, int]) -> None:
        """Take over the segments of a state, given each pipeline's stack. What is inside is checked when it is read."""
        contexts = [stored_array(data, np.uint8, (None,), "context", writable=False) for data in state["contexts"]]
        stored = with_repeats_rejoined(_checked_segments(state, len(self.counts), stacks))
        longest = max(Counter(it.stream for it in stored).values(), default=1)
        # All at once, so that the table of blocks has no spare rows, and is no larger than the one that was saved.
        records = [min(it.data.size - t.PADDING - t.ENTRY * it.frames, t.OFFSET_MASK) for it in stored]
        numbers = self.blocks.add(contexts + [it.data for it in stored], [it.size for it in contexts] + records, 0)
        table = blank(longest * self.segments[:, 0].nbytes).view(np.int64)
        self.segments = table.reshape(len(self.counts), longest, t.SEGMENT_COLUMNS)
        for (stream, first, count, pipeline, context, _), number in zip(stored, numbers[len(contexts) :], strict=True):
            row = first, count, number, numbers[context] if context >= 0 else 0, pipeline, stacks[pipeline]
            self.segments[stream, self.counts[stream], : t.NEEDS] = row
            self.counts[stream], self.heads[stream] = self.counts[stream] + 1, first + count

    def in_use(self) -> np.ndarray:
        return np.arange(self.segments.shape[1]) < self.counts[:, None]

    def _live(self, needs: np.ndarray, writing: bool) -> np.ndarray:
        if not writing:
            return needs > 0
        ends = self.segments[..., t.FIRST] + self.segments[..., t.COUNT] + self.segments[..., t.STACK]
        return (needs > 0) | (self.in_use() & (ends > self.heads[:, None]))

    def _tails(self) -> np.ndarray:
        """The block of each stream's last segment, or 0."""
        return self.segments[np.arange(len(self.counts)), self.counts - 1, t.BLOCK]

    def _make_room(self, jobs: np.ndarray, size: int, frame_bytes: int, pipeline: int, stack: int) -> None:
        """Make room for the first job's record, of ``size`` bytes: in a larger tail, or in a new one."""
        blocks, (stream, _, kind, _) = self.blocks, jobs[0].tolist()
        row, needed = self.segments[stream, self.counts[stream] - 1], size + t.ENTRY + t.PADDING
        _, capacity, used, is_open, _ = blocks.table[row[t.BLOCK]].tolist()
        filled = used + t.ENTRY * int(row[t.COUNT])
        if is_open and not (kind in (t.KEYFRAME, t.RAW) and filled >= is_open):
            # It doubles, but to little more than its size at sealing, which may have to wait for a keyframe.
            larger = max(filled + needed, min(2 * capacity, max(is_open, capacity) * 9 // 8))
            self.claim(larger - capacity)
            blocks.move(row[t.BLOCK], self._copy(row, larger))
            if self.packs and size and filled >= is_open:
                self.wants_keyframes = True
            return
        if is_open:
            streams = np.array([stream])
        else:  # with thousands of envs, it pays to open all their tails at once
            streams = np.intersect1d(jobs[:, t.JOB_STREAM], np.flatnonzero(blocks.table[self._tails(), t.SEAL_AT] == 0))
        seal_at, rest = self._tail_sizes(size, frame_bytes)
        fresh, longest = max(rest or _SMALLEST_TAIL, needed), self.segments.shape[1]
        more = longest // 4 + 1 if longest in self.counts[streams].tolist() else 0
        oversized = self.packs and capacity > self._largest_seal * 9 // 8
        recycled = is_open and not rest and not oversized  # the sealed segment moves out, and leaves its memory
        growth = filled + t.PADDING if recycled else fresh
        self.claim(blocks.cost(growth, len(streams)) + more * self.segments[:, 0].nbytes)
        roomy = [self._seal(row)] if is_open else []
        if is_open and self.packs:  # at once, since every env's tail may be sealed in this one step
            spill_block(blocks, row[t.BLOCK], self.packs)
        if more:
            self.segments = np.pad(self.segments, ((0, 0), (0, more), (0, 0)))
        tails = roomy if recycled else [np.empty(fresh, np.uint8) for _ in range(len(streams))]
        numbers = np.array(blocks.add(tails, 0, seal_at))
        _start_segments(streams, numbers, self.context_block, pipeline, stack, self.segments, self.counts, self.heads)

    @property
    def _largest_seal(self) -> int:
        if self.packs:
            return max(_TAILS_BESIDE_DISK // len(self.counts), _TAIL_BESIDE_DISK)
        return _LARGEST_SEAL

    def _tail_sizes(self, size: int, frame_bytes: int) -> tuple[int, int]:
        """When to seal a tail that starts with such a record; and its size, if it can be the last, or else 0.

        Long segments waste the room in the open tail, and the dead part of the oldest. Short ones waste their overhead.
        """
        # A segment is a fixed share of its stream. While that is still short, the share is guessed from this record.
        share = self.blocks.nbytes // len(self.counts) // SEGMENTS_PER_STREAM
        largest = self._largest_seal
        seal_at = min(max(share, min(self._rows // SEGMENTS_PER_STREAM, 32) * size), largest)
        if self.rows_left is None:
            # A ring of n bytes in segments of s wastes about s + overhead × n / s, which is least at this root.
            usual = self.record_bytes // int(self.heads.sum()) if self.record_bytes else size
            balanced = math.isqrt(_SEGMENT_OVERHEAD * self._rows * min(size, usual))
            return max(seal_at, _SMALLEST_TAIL, min(balanced, _USUAL_SEAL)), 0
        # A rollout is filled once, so its last tail is given just the room that the remaining rows should need.
        # Records that barely shrink are all alike. Of others, only earlier rows tell anything: those of this rollout
        # once it is half full, and until then those of the one before.
        alike = size + t.ENTRY + (size < frame_bytes) * size / 32
        done, row_bytes = self._rows - self.rows_left, self._lap_row_bytes
        if done > self.rows_left:
            row_bytes = (self.record_bytes - self._lap_start) / (len(self.counts) * done)
        rest = int(self.rows_left * (alike if 2 * size > frame_bytes else 1.25 * row_bytes))
        longest_last = min(2 * max(seal_at, _USUAL_SEAL), largest)
        if 0 < rest <= longest_last:
            return longest_last, rest + t.PADDING
        return max(seal_at, _USUAL_SEAL), 0

    def _seal(self, row: np.ndarray) -> np.ndarray:
        """Shrink a tail to its content. Returns its former memory, which is as roomy as the next one needs."""
        roomy, small = self.blocks.arrays[row[t.BLOCK]], self._copy(row)
        self.blocks.seal(row[t.BLOCK], small)
        return roomy

    def _copy(self, row: np.ndarray, capacity: int = 0) -> np.ndarray:
        """A segment's block in another size, by default as small as it can be."""
        number, entries = row.item(t.BLOCK), t.ENTRY * row.item(t.COUNT)
        old, used = self.blocks.arrays[number], self.blocks.table.item(number, t.USED)
        new = np.empty(capacity or used + t.PADDING + entries, np.uint8)
        new[:used], new[used : used + t.PADDING], new[new.size - entries :] = old[:used], 0, old[old.size - entries :]
        return new


def _checked_segments(state: dict[str, Any], streams: int, pipelines: Collection[int]) -> Iterator[StoredSegment]:
    rows, heads = stored_array(state["table"], np.int64, (len(state["segments"]), 5), "segment table"), [0] * streams
    for (stream, first, count, pipeline, context), data in zip(rows.tolist(), state["segments"], strict=True):
        segment = stored_array(data, np.uint8, (None,), "segment", writable=False)
        if not 0 <= stream < streams:
            raise FormatError("a segment belongs to an env that does not exist")
        if not (heads[stream] <= first < 1 << 60 and 0 <= count <= (segment.size - t.PADDING) // t.ENTRY):
            raise FormatError(f"a segment of {segment.size} bytes cannot hold {count} frames from frame {first}")
        if pipeline not in pipelines or not -1 <= context < len(state["contexts"]):
            raise FormatError("a segment names a pipeline or a context that does not exist")
        heads[stream] = first + count
        yield StoredSegment(stream, first, count, pipeline, context, segment)


def _bytes_of(context: Context) -> np.ndarray:
    return stored_array(context.data, np.uint8, (None,), "context", writable=False)


@helper
def _can_continue(segment: np.ndarray, count: int, size: int) -> bool:
    """Whether a delta of this size can follow a segment's records: after a keyframe, or as a repeat of a raw frame."""
    while count and t.DELTA <= record_kind(segment, count - 1) <= t.BLANK:
        count -= 1
    return count > 0 and (not size or record_kind(segment, count - 1) == t.KEYFRAME)


@kernel
def _append(
    jobs: np.ndarray, first_job: int, frames: np.ndarray, frame_bytes: int, payload: np.ndarray,
    segments: np.ndarray, counts: np.ndarray, heads: np.ndarray, blocks: np.ndarray,
) -> tuple[int, int, int]:  # fmt: skip
    """Append records until one finds no room. Returns that job, its size, and the bytes written."""
    written = 0
    for job in range(first_job, len(jobs)):
        stream, kind = jobs[job, t.JOB_STREAM], jobs[job, t.JOB_KIND]
        start = jobs[job - 1, t.JOB_END] if job else 0
        size, last = jobs[job, t.JOB_END] - start, counts[stream] - 1
        number, count = segments[stream, last, t.BLOCK], segments[stream, last, t.COUNT]
        segment, used, seal_at = block(blocks, number, t.SIZE), blocks[number, t.USED], blocks[number, t.SEAL_AT]
        # A new context seals every tail, perhaps between a frame and its repeat. No record may need another segment.
        if kind == t.DELTA and not (seal_at and _can_continue(segment, count, size)):
            kind = jobs[job, t.JOB_KIND] = t.RAW
        if kind == t.RAW:
            size = frame_bytes
        due = (kind == t.KEYFRAME or kind == t.RAW) and used + t.ENTRY * count >= seal_at
        if due or not seal_at or used + size + t.PADDING + t.ENTRY * (count + 1) > blocks[number, t.SIZE]:
            return job, size, written
        if kind == t.RAW:
            copy(segment, used, frames, jobs[job, t.JOB_FRAME] * frame_bytes, size)
        else:
            copy(segment, used, payload, start, size)
        store32(segment, len(segment) - t.ENTRY * (count + 1), kind << t.OFFSET_BITS | used + size)
        blocks[number, t.USED] += size
        segments[stream, last, t.COUNT] += 1
        heads[stream] += 1
        written += size + t.ENTRY
    return len(jobs), 0, written


@kernel
def _start_segments(
    streams: np.ndarray, numbers: np.ndarray, context: int, pipeline: int, stack: int,
    segments: np.ndarray, counts: np.ndarray, heads: np.ndarray,
) -> None:  # fmt: skip
    for i in range(len(streams)):
        stream, row = streams[i], counts[streams[i]]
        segments[stream, row, t.FIRST], segments[stream, row, t.BLOCK] = heads[stream], numbers[i]
        segments[stream, row, t.CONTEXT], segments[stream, row, t.PIPELINE] = context, pipeline
        segments[stream, row, t.STACK], counts[stream] = stack, row + 1
