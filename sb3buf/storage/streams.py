"""Where a store's records lie.

Each env has a *stream* of frames, numbered from 0 in the order in which they were stored. A stream is cut into
*segments*: the newest is its *tail*, which may be open, and the others are sealed. No record depends on another
segment, so each can be dropped alone. ``_kernels/tables.py`` has the layout of a segment, and of the table of them.
"""

import math

import numpy as np

from sb3buf._kernels.jit import Bytes, Table, helper, kernel
from sb3buf._kernels.tables import (
    BLOCK,
    CONTEXT,
    COUNT,
    DELTA,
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
    RAW,
    REFERENCE_COUNT,
    SEAL_AT,
    SEGMENT_COLUMNS,
    SERIAL,
    SIZE,
    STACK,
    USED,
    block,
    find_keyframe,
    record_kind,
)
from sb3buf._kernels.words import copy, store32
from sb3buf.codecs.contract import Claim, Context
from sb3buf.io.states import stored_array
from sb3buf.storage.blocks import ARRAY_OVERHEAD, Blocks, Mask

SEGMENTS_PER_STREAM = 256  # so that the open tail and the half-dead oldest segment are each 0.4% of a stream
_SEGMENT_OVERHEAD = 256  # its array, and its rows in the tables
_SMALLEST_TAIL = 1 << 10
_USUAL_SEAL = 16 << 10
_LARGEST_SEAL = 64 << 20
# Where sealed segments are in files, the open tails are kept small: all of them together, or with many envs, each.
_TAILS_BESIDE_DISK = 4 << 20
_TAIL_BESIDE_DISK = 256 << 10


class Streams:
    """Append-only frames. A block exists before a segment names it, so Ctrl-C can at worst leave one unused.

    :param rows: how many items a stream has to hold, which tells how long its segments should be.
    :param claim: is called with a number of bytes before they are taken.
    """

    def __init__(self, envs: int, rows: int, claim: Claim) -> None:
        self.envs = envs
        self.rows = rows
        self.claim = claim
        self.blocks = Blocks()
        self.segments = np.zeros((envs, 1, SEGMENT_COLUMNS), np.int64)
        self.counts = np.zeros(envs, np.int64)  # of each stream's segments
        self.heads = np.zeros(envs, np.int64)  # the number of each stream's next frame
        self.record_bytes = 0  # ever written, with their entries
        self.context_bytes = 0  # ever written
        self.wants_keyframes = False  # a tail is due to leave memory, and only a keyframe can start the next

        # What the next records are written with. The writer sets the first three while no tail is open.
        self.pipeline_number = 0
        self.stack = 0
        self.frame_bytes = 0
        self.context_block = 0
        self._context: Context | None = None
        self._context_used = 0

        # A rollout fills its streams once in each *lap*, and then drops everything. A ring has no rows_left.
        self.rows_left: int | None = None
        self._lap_start = 0  # record_bytes at that time
        self._last_lap_item_bytes = 0.0

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.segments.nbytes + self.counts.nbytes + self.heads.nbytes

    @property
    def written(self) -> int:
        return self.record_bytes + self.context_bytes

    def in_use(self) -> Mask:
        """Which rows of ``segments`` are segments, as (envs, rows of the table). The others are zeros."""
        return np.arange(self.segments.shape[1]) < self.counts[:, None]

    # Appending

    def append(self, jobs: Table, frames: Bytes, payload: Bytes) -> None:
        """Add the records of encoded jobs to their streams. A raw one comes from ``frames``."""
        job = 0
        while True:
            job, size, written = _append_records(
                jobs, job, frames, self.frame_bytes, payload, self.segments, self.counts, self.heads, self.blocks.table
            )
            self.record_bytes += written
            if job == len(jobs):
                return
            self._make_room(jobs[job:], size)

    def use_context(self, context: Context | None) -> None:
        """Say what the next records refer to. Call it again when the context has grown."""
        blocks = self.blocks
        number = self.context_block
        if context is not self._context:
            self.seal_tails()  # a segment has one context
            if number:
                blocks.seal(number, blocks.used_part(number).copy())
            number = 0
            if context:
                data = as_block(context.data, "context")
                self.claim(blocks.cost(data.size, 1))  # an encoder's claim leaves out the block's overhead
                number = blocks.add(data, 0, _LARGEST_SEAL)
            # One statement, against Ctrl-C.
            self._context, self.context_block, self._context_used = context, number, 0
        if context is None:
            return
        if context.data is not blocks.arrays[number]:
            data = as_block(context.data, "context")
            self.claim(data.size - blocks.arrays[number].size)  # it may have grown several times in one call
            blocks.put(number, data)
        if context.used != self._context_used:
            self.context_bytes += context.used - self._context_used
            self._context_used = blocks.table[number, USED] = min(context.used, context.data.size)

    def seal_tails(self) -> None:
        self.wants_keyframes = False
        tails = self.tails()
        for tail in tails[self.blocks.is_open(tails[:, BLOCK])]:
            self.blocks.seal(tail[BLOCK], self.copy_segment(tail))

    def tails(self) -> Table:
        """Each stream's last segment, or zeros where it has none."""
        return self.segments[np.arange(self.envs), self.counts - 1]

    def add_segment(self, stream: int, *columns: int) -> None:
        """End a stream with a segment, given its columns from FIRST to STACK. The table must have a spare row."""
        row = self.counts[stream]
        head = columns[FIRST] + columns[COUNT]
        # One statement, against Ctrl-C.
        self.segments[stream, row, :REFERENCE_COUNT], self.counts[stream], self.heads[stream] = columns, row + 1, head

    def copy_segment(self, segment: Table, capacity: int = 0) -> Bytes:
        """A segment's bytes in an array of another size, which is by default as small as it can be."""
        old = self.blocks.arrays[segment.item(BLOCK)]
        used = self.blocks.table.item(segment.item(BLOCK), USED)
        entry_bytes = ENTRY * segment.item(COUNT)
        new = np.empty(capacity or used + PADDING + entry_bytes, np.uint8)
        new[:used] = old[:used]
        new[used : used + PADDING] = 0
        new[new.size - entry_bytes :] = old[old.size - entry_bytes :]
        return new

    def _make_room(self, jobs: Table, size: int) -> None:
        """Make room for the first job's record, of ``size`` bytes: in a larger tail, or in a new one."""
        stream = jobs.item(0, JOB_STREAM)
        kind = jobs.item(0, JOB_KIND)
        tail = self.segments[stream, self.counts[stream] - 1]  # zeros if it has none, and block 0 counts as sealed
        tail_block = self.blocks.table[tail[BLOCK]].tolist()
        capacity = tail_block[SIZE]
        seal_at = tail_block[SEAL_AT]
        filled = tail_block[USED] + ENTRY * tail.item(COUNT)
        is_open = seal_at > 0
        if not is_open:
            # With thousands of envs, it pays to open all their tails at once.
            has_open_tail = self.blocks.is_open(self.tails()[:, BLOCK])
            streams = np.setdiff1d(jobs[:, JOB_STREAM], np.flatnonzero(has_open_tail))
            self._start_tails(streams.tolist(), size)
        elif filled >= seal_at and kind in (KEYFRAME, RAW):
            self._start_tails([stream], size, tail, filled)
        else:
            # The tail doubles, but to little more than its size at sealing, which may have to wait for a keyframe.
            doubled = min(2 * capacity, max(seal_at, capacity) * 9 // 8)
            larger = max(doubled, filled + size + ENTRY + PADDING)
            self.claim(larger - capacity)
            self.blocks.put(tail[BLOCK], self.copy_segment(tail, larger))
            if self.blocks.packs and size and filled >= seal_at:
                self.wants_keyframes = True

    def _start_tails(self, streams: list[int], size: int, full_tail: Table | None = None, filled: int = 0) -> None:
        """Give some streams new tails, each with room for a record of ``size`` bytes.

        :param full_tail: the open tail of the only stream, to be sealed first. It has ``filled`` bytes.
        """
        blocks = self.blocks
        seal_at, last_capacity = self._plan_tail(size)
        capacity = max(last_capacity or _SMALLEST_TAIL, size + ENTRY + PADDING)
        growth = capacity

        # A sealed segment moves to a smaller array, and leaves one that is as roomy as the next tail needs.
        recycled = None
        if full_tail is not None and not last_capacity:
            roomy = blocks.arrays[full_tail[BLOCK]]
            if not blocks.packs or roomy.size <= self._largest_seal() * 9 // 8:
                recycled = roomy
                growth = filled + PADDING

        longest = self.segments.shape[1]
        more_rows = 0
        if longest in self.counts[streams].tolist():
            more_rows = longest // 4 + 1
        self.claim(blocks.cost(growth, len(streams)) + more_rows * self.segments[:, 0].nbytes)

        if full_tail is not None:
            blocks.seal(full_tail[BLOCK], self.copy_segment(full_tail))
            blocks.spill(full_tail[BLOCK])  # at once, since every env's tail may be sealed in this one step
        if more_rows:
            self.segments = np.pad(self.segments, ((0, 0), (0, more_rows), (0, 0)))
        blocks.reserve(len(streams))
        for stream in streams:
            data = np.empty(capacity, np.uint8) if recycled is None else recycled
            number = blocks.add(data, 0, seal_at)
            head = self.heads[stream]
            self.add_segment(stream, head, 0, number, self.context_block, self.pipeline_number, self.stack)

    def _plan_tail(self, size: int) -> tuple[int, int]:
        """When to seal a tail that starts with such a record; and its capacity if it can be its lap's last, or else 0.

        Long segments waste the room in the open tail, and the dead part of the oldest. Short ones waste their overhead.
        """
        # A segment is a fixed share of its stream. While that is still short, the share is guessed from this record.
        share = self.blocks.nbytes // self.envs // SEGMENTS_PER_STREAM
        guessed_share = min(self.rows // SEGMENTS_PER_STREAM, 32) * size
        seal_at = min(max(share, guessed_share), self._largest_seal())
        if self.rows_left is None:
            # A ring of n bytes in segments of s wastes about s + overhead × n / s, which is least at this root.
            if self.record_bytes:
                size = min(size, self.record_bytes // int(self.heads.sum()))
            balanced = math.isqrt(_SEGMENT_OVERHEAD * self.rows * size)
            return max(seal_at, _SMALLEST_TAIL, min(balanced, _USUAL_SEAL)), 0

        # A rollout's last tail is given just the room that the remaining rows should need. Records that barely shrink
        # are all alike. Of others, only earlier rows tell anything: those of this lap once it is half done, and until
        # then those of the one before.
        rows_done = self.rows - self.rows_left
        if size >= self.frame_bytes:
            item_bytes: float = size + ENTRY
        elif 2 * size > self.frame_bytes:
            item_bytes = size + ENTRY + size / 32
        elif rows_done > self.rows_left:
            item_bytes = 1.25 * self._lap_item_bytes(rows_done)
        else:
            item_bytes = 1.25 * self._last_lap_item_bytes
        rest = int(self.rows_left * item_bytes)
        seal_at = max(seal_at, _USUAL_SEAL)
        longest_last = min(2 * seal_at, self._largest_seal())
        if 0 < rest <= longest_last:
            return longest_last, rest + PADDING
        return seal_at, 0

    def _largest_seal(self) -> int:
        if self.blocks.packs:
            return max(_TAILS_BESIDE_DISK // self.envs, _TAIL_BESIDE_DISK)
        return _LARGEST_SEAL

    def _lap_item_bytes(self, rows: int) -> float:
        """What an item has taken on average, in a lap that has had so many rows."""
        return (self.record_bytes - self._lap_start) / (self.envs * rows)

    # Dropping

    def drop_unused(self, writing: bool) -> None:
        """Free each segment that no slot refers to, unless ``writing`` and the next item may share its frames."""
        is_live = self._is_live(writing)
        counts = is_live.sum(axis=1)
        if (counts < self.counts).any():
            kept = np.zeros(self.segments.shape, np.int64)
            kept[np.arange(kept.shape[1]) < counts[:, None]] = self.segments[is_live]
            # One statement, against Ctrl-C.
            self.segments, self.counts = kept, counts
        self.blocks.drop(self._unused_blocks(writing))

    def start_lap(self) -> None:
        """Drop every segment, and expect to do so again once each row has been written."""
        self._last_lap_item_bytes = self._lap_item_bytes(self.rows)
        self._lap_start = self.record_bytes
        self.rows_left = self.rows
        self.counts[...] = 0
        self.segments[...] = 0

    def unused_bytes(self) -> int:
        """The memory that :meth:`drop_unused` would free, while writing."""
        is_freed = self._unused_blocks(writing=True) & (self.blocks.files == 0)
        return int(np.sum(self.blocks.table[is_freed, SIZE] + ARRAY_OVERHEAD))

    def _is_live(self, writing: bool) -> Mask:
        is_live = self.segments[..., REFERENCE_COUNT] > 0
        if writing:
            is_live |= self.in_use() & (reach_of(self.segments) > self.heads[:, None])
        return is_live

    def _unused_blocks(self, writing: bool) -> Mask:
        """Which blocks no live segment names. The present context is used in any case."""
        is_unused = self.blocks.table[:, SERIAL] > 0
        is_unused[self.segments[self._is_live(writing), BLOCK : CONTEXT + 1]] = False
        is_unused[self.context_block] = False
        return is_unused

    # Where the bytes go

    def payload_bytes(self) -> int:
        """The records held, with their entries and contexts: what grows with the frames."""
        return int(self.blocks.table[:, USED].sum() + ENTRY * self.segments[..., COUNT].sum())

    def tail_slack(self) -> int:
        """The room that is left in the open tails."""
        tails = self.tails()
        blocks = self.blocks.table[tails[:, BLOCK]]
        room = blocks[:, SIZE] - blocks[:, USED] - ENTRY * tails[:, COUNT]
        return int(room[blocks[:, SEAL_AT] > 0].sum())

    def newest_record(self, stream: int) -> bytes:
        tail = self.tails()[stream]
        data = self.blocks.arrays[tail[BLOCK]]
        ends = [0, 0, *entries_of(data, tail[COUNT]) & OFFSET_MASK]
        return data[ends[-2] : ends[-1]].tobytes()


def as_block(data: object, what: str) -> Bytes:
    """The array itself, or FormatError if kernels could not read it by its address."""
    return stored_array(data, np.uint8, (None,), what, writable=False)


def entries_of(data: Bytes, count: int) -> np.ndarray:
    """A segment's entries in the order of its frames. They lie backwards from the end of its bytes."""
    return data[data.size - ENTRY * count :].view("<u4")[::-1]


def reach_of(segments: Table) -> Table:
    """For each segment, the lowest reference whose item lies wholly after it."""
    return segments[..., FIRST] + segments[..., COUNT] + segments[..., STACK]


@helper
def _can_continue(data: Bytes, count: int, size: int) -> bool:
    """Whether a delta of this size can follow a segment's records: after a keyframe, or as a repeat of a raw frame."""
    keyframe = find_keyframe(data, count - 1)
    return keyframe >= 0 and (size == 0 or record_kind(data, keyframe) == KEYFRAME)


@kernel
def _append_records(
    jobs: Table,
    first_job: int,
    frames: Bytes,
    frame_bytes: int,
    payload: Bytes,
    segments: Table,
    counts: Table,
    heads: Table,
    blocks: Table,
) -> tuple[int, int, int]:
    """Append records until one finds no room. Returns that job, its record's size, and the bytes written."""
    written = 0
    for job in range(first_job, len(jobs)):
        stream = jobs[job, JOB_STREAM]
        kind = jobs[job, JOB_KIND]
        start = jobs[job - 1, JOB_END] if job else 0
        size = jobs[job, JOB_END] - start

        tail = counts[stream] - 1  # without a segment, this leads to a row of zeros, and so to the empty block 0
        number = segments[stream, tail, BLOCK]
        count = segments[stream, tail, COUNT]
        data = block(blocks, number, SIZE)
        used = blocks[number, USED]
        seal_at = blocks[number, SEAL_AT]
        is_open = seal_at > 0

        # A new context seals every tail, perhaps between a frame and its repeat. No record may need another segment.
        if kind == DELTA and not (is_open and _can_continue(data, count, size)):
            kind = jobs[job, JOB_KIND] = RAW
        if kind == RAW:
            size = frame_bytes
        filled = used + ENTRY * count
        should_seal = kind in (KEYFRAME, RAW) and filled >= seal_at
        has_room = filled + size + ENTRY + PADDING <= len(data)
        if not is_open or should_seal or not has_room:
            return job, size, written

        if kind == RAW:
            copy(data, used, frames, jobs[job, JOB_FRAME] * frame_bytes, size)
        else:
            copy(data, used, payload, start, size)
        store32(data, len(data) - ENTRY * (count + 1), kind << OFFSET_BITS | used + size)
        blocks[number, USED] += size
        segments[stream, tail, COUNT] += 1
        heads[stream] += 1
        written += size + ENTRY
    return len(jobs), 0, written
