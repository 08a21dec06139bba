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
        self.has_journal = False  # a write that may be undone is under way, and needs the frames that it has replaced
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

    def recount(self, envs: int | None = None) -> None:
        """Work out the reference counts afresh, for every env or for the first few. That is a pass over the slots."""
        _count_all(self.references, self.streams.segments[:envs], self.streams.counts)

    def restore(self, references: References) -> None:
        """Take over stored references to the restored streams, and count them."""
        if (references.max(axis=(0, 2)) > self.streams.heads).any():
            raise FormatError("a slot refers to a frame beyond the last one stored")
        self.by_slot = references.reshape(-1, self.columns)
        self.recount()


@helper
def _count(segments: Table, counts: Table, env: int, end: int, guess: int, change: int) -> int:
    """Change the counts of each segment that a reference's item has a frame in. Returns the index of the last.

    :param guess: that index, if it is known. A right guess spares the search.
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
        segments[env, index, EVER] += max(change, 0)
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
            _count(segments, counts, env, new, counts[env] - 1, 1)
            _count(segments, counts, env, old, 0, -1)
            if old:
                replaced += 1
    return replaced


@kernel
def _count_all(references: References, segments: Table, counts: Table) -> None:
    rows, _, columns = references.shape
    for env in range(len(segments)):
        segments[env, :, REFERENCE_COUNT] = 0
        segments[env, :, EVER] = 0
        guess = 0
        for row in range(rows):
            for column in range(columns):
                guess = _count(segments, counts, env, np.int64(references[row, env, column]), guess, 1)
