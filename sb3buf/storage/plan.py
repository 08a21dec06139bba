"""A read's plan, for the decoders that Python drives: a library's, a user's or a GPU's.

A :class:`Request` looks up where the items of a read lie. Its :meth:`~Request.plan` then lists, for one pipeline, a
step for each frame: decode these bytes, copy them, or fill in zeros. ``_kernels/tables.py`` has the layout of a step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3buf._kernels.jit import Bytes, Table
from sb3buf._kernels.tables import BLOCK, COUNT, DECODE, ENTRY, FIRST, SIZE, STACK, STEP_COLUMNS, STEP_OPERATION
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.storage._reading import (
    ITEM_COLUMNS,
    ITEM_END,
    ITEM_PIPELINE,
    ITEM_SEGMENT,
    ITEM_STREAM,
    Place,
    Tables,
    find_items,
    join_items,
    list_steps,
)
from sb3buf.storage.blocks import Mask
from sb3buf.storage.references import Index

_USUAL_SEARCH = 64  # entries, back from an item's last frame to the keyframe of its first
_EVERY_SLOT = slice(None)


class Plan(NamedTuple):
    steps: Table
    items: int  # how many it fills

    @property
    def needs_codec(self) -> bool:
        return DECODE in self.steps[:, STEP_OPERATION]


class Request:
    """Where the items of one read lie. That stays true only while the store's lock is held.

    :param pipelines: by number, the newest last. That one also takes the items that were never written.
    :param slots: an array for each of one or two columns, from ``column`` on.
    """

    def __init__(self, index: Index, pipelines: dict[int, Pipeline], slots: Sequence[Table], column: int) -> None:
        self.slots = slots
        self.column = column
        self.count = len(slots[0])
        self.columns = len(slots)
        self.blocks = index.streams.blocks
        self._tables = tables_of(index)
        self._items = np.empty((self.count, self.columns, ITEM_COLUMNS), np.int64)
        find_items(self._tables, (slots[0], slots[-1], column), next(reversed(pipelines), 0), self._items)
        self.pipelines = pipelines  # those that the items have
        if len(pipelines) > 1:
            self.pipelines = {number: pipelines[number] for number in pipelines if self.has(number).any()}

    def plan(self, number: int, column_stride: int, item_stride: int, piece: slice = _EVERY_SLOT) -> Plan:
        """The steps for those items, of a piece of the slots, that have this pipeline.

        Items, as the codec sees them, start ``item_stride`` bytes apart, and columns ``column_stride`` bytes.
        """
        program = self.pipelines[number].program
        items = self._items[piece]
        steps = np.empty((len(items) * self.columns * program.stack, STEP_COLUMNS), np.int64)
        listed, found = list_steps(self._tables, items, number, program, column_stride, item_stride, steps)
        return Plan(steps[:listed], found)

    def join(self, number: int, frames: Bytes, place: Place, piece: slice) -> None:
        """Undo the steps before the codec, once a plan for a piece of the slots has filled ``frames``."""
        program = self.pipelines[number].program
        join_items(self._items[piece], number, program, frames, place, np.empty(program.spare_bytes, np.uint8))

    def has(self, number: int) -> Mask:
        """Which items have this pipeline, as (columns, slots)."""
        return (self._items[..., ITEM_PIPELINE] == number).T

    def entry_ranges(self) -> tuple[Table, Table, Table]:
        """The blocks whose entries planning will read, and where those start and stop in each."""
        # An item's frames lie in its last segment, and perhaps in the one before.
        indices = np.maximum(self._items[..., ITEM_SEGMENT, None] - [0, 1], 0)
        segments = self._tables[1][self._items[..., ITEM_STREAM, None], indices]
        frames = self._items[..., ITEM_END, None] - segments[..., FIRST]  # of the segment, up to the item's end
        is_reached = (frames > 0) & (frames - segments[..., STACK] < segments[..., COUNT])
        numbers = segments[is_reached, BLOCK]
        frames = np.minimum(frames, segments[..., COUNT])[is_reached]
        starts = self.blocks.table[numbers, SIZE] - ENTRY * frames  # entries run backwards from a block's end
        return numbers, starts, starts + ENTRY * _USUAL_SEARCH


def tables_of(index: Index) -> Tables:
    streams = index.streams
    return index.by_slot, streams.segments, streams.counts, streams.blocks.table
