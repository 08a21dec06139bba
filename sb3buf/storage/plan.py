"""From slots to a plan: checked steps that any decoder can carry out. Nothing here writes a pixel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3buf._kernels import tables as t
from sb3buf._kernels.jit import kernel
from sb3buf._kernels.tables import block, find_segment, put_step, record_end, record_kind
from sb3buf._kernels.words import prefetch
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.storage.streams import Streams

# What is known of each wanted item: its reference, the last segment that it lies in, and where its steps begin.
_STREAM, _END, _SEGMENT, _PIPELINE, _FIRST_STEP, _ITEM_COLUMNS = range(6)
_USUAL_SEARCH = 64  # entries, back from an item's last frame to the keyframe of its first
_DAMAGED = "damaged data: a slot refers to a frame that its segments do not hold"


class Plan(NamedTuple):
    steps: np.ndarray
    items: int  # how many it fills
    decoded: int  # how many steps need the codec


class Request:
    """Where the items of one read lie. It holds only while the store's lock does.

    :param slots: an array for each of one or two columns, from ``column`` on.
    :param pipelines: by number, the newest last. That one also takes the items that were never written.
    """

    def __init__(
        self, streams: Streams, pipelines: dict[int, Pipeline], references: np.ndarray,
        slots: Sequence[np.ndarray], column: int,
    ) -> None:  # fmt: skip
        self.blocks, self._segments = streams.blocks, streams.segments
        self.count, self.columns = len(slots[0]), len(slots)
        self._items = np.empty((self.count, self.columns, _ITEM_COLUMNS), np.int64)
        lowest, highest = _find_items(
            references, slots[0], slots[-1], column, next(reversed(pipelines)),
            streams.segments, streams.counts, self.blocks.table, self._items,
        )  # fmt: skip
        if highest < 0:
            raise IndexError(f"a slot is out of bounds for a store of {len(references):,}")
        if lowest > highest:
            raise FormatError(_DAMAGED)
        self.pipelines = {number: it for number, it in pipelines.items() if lowest <= number <= highest}

    def identity(self) -> bytes:
        """The same for two reads of a store only if they give the same items, for no frame's number is used again."""
        return self._items[..., _STREAM : _END + 1].tobytes()

    def plan(self, number: int, column_stride: int, piece: slice | None = None) -> Plan:
        """The steps for those items, of a piece of the slots, that have this pipeline.

        Their frames, as the codec sees them, go one after another; columns start ``column_stride`` bytes apart.
        """
        pipeline, items = self.pipelines[number], self._items if piece is None else self._items[piece]
        stack = pipeline.layout.stack
        steps = np.empty((len(items) * self.columns * stack, t.STEP_COLUMNS), np.int64)
        listed, found, decoded = _list_steps(
            items, number, stack, pipeline.coded.nbytes, column_stride, self._segments, self.blocks.table, steps
        )
        if listed < 0:
            raise FormatError(_DAMAGED)
        return Plan(steps[:listed], found, decoded)

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The blocks whose entries planning reads, and where those start and stop in each."""
        items = self._items.reshape(-1, _ITEM_COLUMNS)
        stream, row = items[:, _STREAM], items[:, _SEGMENT]
        rows = np.concatenate([self._segments[stream, row], self._segments[stream, np.maximum(row - 1, 0)]])
        frames = np.tile(items[:, _END], 2) - rows[:, t.FIRST]  # of its segment, up to an item's end
        reached = (frames > 0) & (frames - rows[:, t.STACK] < rows[:, t.COUNT])
        numbers, frames = rows[reached, t.BLOCK], np.minimum(frames, rows[:, t.COUNT])[reached]
        starts = self.blocks.table[numbers, t.SIZE] - t.ENTRY * frames  # entries run backwards from a block's end
        return numbers, starts, starts + t.ENTRY * _USUAL_SEARCH

    def first_steps(self, places: np.ndarray) -> list[int]:
        """Where the latest plan's steps begin for some slots. A slot's steps need no other slot's."""
        return self._items[:, 0, _FIRST_STEP][places].tolist()

    def has(self, number: int, piece: slice) -> np.ndarray:
        """Which items have this pipeline, as (columns, slots)."""
        return (self._items[piece, :, _PIPELINE] == number).T


@kernel
def _find_items(
    references: np.ndarray, slots: np.ndarray, second_slots: np.ndarray, column: int, newest: int,
    segments: np.ndarray, counts: np.ndarray, blocks: np.ndarray, items: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Returns the lowest and the highest pipeline. Few branches depend on the data, so cache misses overlap."""
    lowest, highest = 1 << 62, -1
    for i in range(len(slots)):
        if not (0 <= slots[i] < len(references) and 0 <= second_slots[i] < len(references)):
            return 0, -1
        prefetch(references.ctypes.data + slots[i] * references.strides[0])
    for i in range(len(slots)):
        row = 0
        for part in range(items.shape[1]):
            slot = second_slots[i] if part else slots[i]
            stream, end = slot % len(counts), np.int64(references[slot, column + part])
            if not part or not 0 < end - segments[stream, row, t.FIRST] <= segments[stream, row, t.COUNT]:
                row = find_segment(segments, stream, counts[stream], end - 1)
                number, place = segments[stream, row, t.BLOCK], end - 1 - segments[stream, row, t.FIRST]
                for line in range(-8, 184, 64):
                    prefetch(blocks[number, t.ADDRESS] + blocks[number, t.SIZE] - t.ENTRY * place + line)
                if end and not 0 <= place < segments[stream, row, t.COUNT]:
                    return 1, 0
            pipeline = segments[stream, row, t.PIPELINE] if end else newest
            items[i, part, _STREAM], items[i, part, _END] = stream, end
            items[i, part, _SEGMENT], items[i, part, _PIPELINE] = row, pipeline
            lowest, highest = min(lowest, pipeline), max(highest, pipeline)
    return lowest, highest


@kernel
def _list_steps(
    items: np.ndarray, pipeline: int, stack: int, frame_bytes: int, column_stride: int,
    segments: np.ndarray, blocks: np.ndarray, steps: np.ndarray,
) -> tuple[int, int, int]:  # fmt: skip
    """Returns the number of steps (-1: damaged), of items that they fill, and of steps that need the codec."""
    listed, found, decoded = np.int64(0), 0, 0
    for i in range(len(items)):
        items[i, 0, _FIRST_STEP], earlier, seen, seen_keyframe = listed, 0, -1, 0
        for part in range(items.shape[1]):
            if items[i, part, _PIPELINE] != pipeline:
                continue
            stream, end, last = items[i, part, _STREAM], items[i, part, _END], items[i, part, _SEGMENT]
            target, found = part * column_stride + i * stack * frame_bytes, found + 1
            if not end:
                listed = put_step(steps, listed, t.ZERO, 0, 0, 0, stack * frame_bytes, target)
                continue
            if stream != items[i, 0, _STREAM]:
                earlier, seen = 0, -1

            # Frames that the column before has already (obs, for next_obs) are copied from there.
            shared = stack - (end - earlier) if earlier and 0 <= end - earlier < stack else 0
            if shared:
                stop = target - column_stride + stack * frame_bytes
                listed = put_step(steps, listed, t.COPY_OUTPUT, 0, 0, stop - shared * frame_bytes, stop, target)
            earlier, target = end, target + shared * frame_bytes

            for frame in range(end - stack + shared, end):
                row = last
                while row and frame < segments[stream, row, t.FIRST]:
                    row -= 1
                first, number = segments[stream, row, t.FIRST], segments[stream, row, t.BLOCK]
                place, segment = frame - first, block(blocks, number, t.SIZE)
                if not 0 <= place < segments[stream, row, t.COUNT] or segments[stream, row, t.PIPELINE] != pipeline:
                    return -1, 0, 0
                kind, stop = record_kind(segment, place), record_end(segment, place)
                if kind == t.BLANK:
                    listed, target = put_step(steps, listed, t.ZERO, 0, 0, 0, frame_bytes, target), target + frame_bytes
                    continue
                # Search back for the record's keyframe, unless the frame before has just found it.
                keyframe = seen_keyframe if kind == t.DELTA and seen == frame - 1 and seen >= first else place
                while keyframe >= 0 and t.DELTA <= record_kind(segment, keyframe) <= t.BLANK:
                    keyframe -= 1
                seen, seen_keyframe, start = frame, keyframe, record_end(segment, keyframe - 1)
                raw = record_kind(segment, keyframe) == t.RAW
                if keyframe < 0 or not start <= stop <= blocks[number, t.USED] or (raw and stop - start != frame_bytes):
                    return -1, 0, 0
                context = segments[stream, row, t.CONTEXT]
                listed = put_step(steps, listed, t.COPY_RAW if raw else t.DECODE, number, context, start, stop, target)
                decoded, target = decoded + (not raw), target + frame_bytes
    return int(listed), found, decoded
