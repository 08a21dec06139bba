"""The index: which frames each slot refers to.

A slot's *reference* is the number of the frame after its item's last, in its env's stream, or 0 if it was never
written. Each segment has a *reference count*: the references to items with a frame in it. So finding the dead segments
does not take a pass over the slots. Each kernel here changes references and counts together, out of Ctrl-C's reach.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sb3buf._kernels.jit import Table, helper, kernel
from sb3buf._kernels.tables import COUNT, EVER, FIRST, REFERENCE_COUNT, STACK, find_segment, has_frame
from sb3buf.codecs.contract import FormatError
from sb3buf.storage.streams import SEGMENTS_PER_STREAM, Streams

Items = np.ndarray  # of (n, *item_shape), in a store's dtype
References = NDArray[np.unsignedinteger]

NO_PIN = -1  # in place of a pinned reference, before it is taken and after it is dropped
_FEWEST_ROWS_TO_SWEEP = 4


@dataclass(eq=False, slots=True)
class Prepared:
    """A row whose frames are stored already. It is no tuple, so as to pass through SB3's ``np.array(row)``."""

    envs: Table  # those that the row has
    ends: Table  # the reference of each, by env
    newest: bool  # no later column was prepared with it, so the store may learn from it
    member_ends: dict["Index", Table] = field(default_factory=dict)  # in each member's index, if the row is in groups

    def part_in(self, member: "Index") -> "Prepared":
        """What a member's index is to refer to. That is nothing, unless the row is in the member's grouping."""
        if member in self.member_ends:
            return Prepared(self.envs, self.member_ends[member], self.newest)
        return Prepared(self.envs, np.zeros_like(self.ends), newest=False)


class Index:
    """The references of a store's slots, in one column or two. They are uint32 until a stream outgrows that."""

    def __init__(self, streams: Streams, columns: int) -> None:
        self.streams = streams
        self.columns = columns
        self.by_slot: References = np.zeros((streams.rows * streams.envs, columns), np.uint32)
        self.replaced = 0  # references, since the last sweep
        self.unpinned = 0  # references, since the last journal was tidied up after
        self.may_have_pins = False
        rows_to_sweep = max(streams.rows // SEGMENTS_PER_STREAM, _FEWEST_ROWS_TO_SWEEP)
        self.sweep_at = rows_to_sweep * streams.envs * columns  # a sweep is due once so many have been replaced

    @property
    def references(self) -> References:
        """The same memory as ``by_slot``, as (rows, envs, columns)."""
        return self.by_slot.reshape(-1, self.streams.envs, self.columns)

    def refer(self, row: int, column: int, first: Prepared, last_column: int, last: Prepared) -> None:
        """Have a row refer to prepared items in two columns, which may be the same."""
        streams = self.streams
        self.replaced += _refer(
            self.by_slot, row, column, last_column, first.envs, first.ends, last.ends, streams.segments, streams.counts
        )

    def pin(self, slots: Table, column: int, pins: Table) -> None:
        """Copy the references of some slots to ``pins``, and count the copies too, so that their frames stay."""
        self.may_have_pins = True
        _pin(self.by_slot, slots, column, pins, self.streams.segments, self.streams.counts)

    def unpin(self, slots: Table, column: int, pins: Table, undo: bool) -> None:
        """Drop the pins, or with ``undo``, put them back in their slots. This may be repeated."""
        self.unpinned += _unpin(self.by_slot, slots, column, pins, undo, self.streams.segments, self.streams.counts)

    def pinned_bytes(self) -> int:
        """What is held only in case a write has to be undone. Finding that takes a pass over the slots."""
        if not self.may_have_pins:
            return 0
        streams = self.streams
        without_pins = streams.segments.copy()
        without_pins[..., REFERENCE_COUNT] = 0
        _count_all(self.references, without_pins, streams.counts)
        return streams.live_bytes(streams.segments) - streams.live_bytes(without_pins)

    def restore(self, references: References) -> None:
        """Take over stored references to the restored streams, and count them."""
        streams = self.streams
        if (references.max(axis=(0, 2)) > streams.heads).any():
            raise FormatError("a slot refers to a frame beyond the last one stored")
        self.by_slot = references.reshape(-1, self.columns)
        _count_all(references, streams.segments, streams.counts)


@helper
def _count(segments: Table, counts: Table, env: int, end: int, guess: int, change: int, ever: int) -> int:
    """Change the counts of each segment that a reference's item has a frame in. Returns the index of the last.

    :param guess: that index, if it is known. A right guess spares the search.
    :param ever: the change of EVER, which neither pins nor overwriting touch.
    """
    if not end:
        return guess
    last = guess
    if not has_frame(segments[env, last], end - 1):
        last = find_segment(segments, env, counts[env], end - 1)
    start = end - segments[env, last, STACK]
    index = last
    while index >= 0 and segments[env, index, FIRST] + segments[env, index, COUNT] > start:
        segments[env, index, REFERENCE_COUNT] += change
        segments[env, index, EVER] += ever
        index -= 1
    return last


@kernel
def _refer(
    by_slot: References,
    row: int,
    first_column: int,
    last_column: int,
    envs: Table,
    first_ends: Table,
    last_ends: Table,
    segments: Table,
    counts: Table,
) -> int:
    """Returns how many references it replaced."""
    replaced = 0
    for column in range(first_column, last_column + 1):
        for env in envs:
            slot = row * len(counts) + env
            old = np.int64(by_slot[slot, column])
            new = last_ends[env] if column == last_column else first_ends[env]
            by_slot[slot, column] = new
            # In a ring, the new item is in the last segment, and the old one in the first.
            _count(segments, counts, env, new, counts[env] - 1, 1, 1)
            _count(segments, counts, env, old, 0, -1, 0)
            if old:
                replaced += 1
    return replaced


@kernel
def _count_all(references: References, segments: Table, counts: Table) -> None:
    rows, envs, columns = references.shape
    for env in range(envs):
        guess = 0
        for row in range(rows):
            for column in range(columns):
                guess = _count(segments, counts, env, np.int64(references[row, env, column]), guess, 1, 1)


@kernel
def _pin(by_slot: References, slots: Table, column: int, pins: Table, segments: Table, counts: Table) -> None:
    for i, slot in enumerate(slots):
        pins[i] = by_slot[slot, column]
        _count(segments, counts, slot % len(counts), pins[i], 0, 1, 0)


@kernel
def _unpin(
    by_slot: References, slots: Table, column: int, pins: Table, undo: bool, segments: Table, counts: Table
) -> int:
    """Returns how many references it dropped."""
    dropped = 0
    for i, slot in enumerate(slots):
        end = pins[i]
        if end == NO_PIN:
            continue
        if undo:
            end = np.int64(by_slot[slot, column])
            by_slot[slot, column] = pins[i]
        pins[i] = NO_PIN
        _count(segments, counts, slot % len(counts), end, 0, -1, 0)
        if end:
            dropped += 1
    return dropped
