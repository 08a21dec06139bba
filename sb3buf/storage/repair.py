"""Mending what release 0.2.0 could store: a repeat that starts a segment, cut off from the frame that it repeats."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sb3buf._kernels.tables import DELTA, ENTRY, OFFSET_BITS, OFFSET_MASK
from sb3buf.io.checksums import verify

_LEADING_REPEAT = DELTA << OFFSET_BITS  # the entry of a delta that ends at offset 0


class StoredSegment(NamedTuple):
    stream: int
    first: int
    frames: int
    pipeline: int
    context: int
    data: np.ndarray

    @property
    def entries(self) -> np.ndarray:
        """In the order of the frames."""
        return self.data[self.data.size - ENTRY * self.frames :].view("<u4")[::-1]


def with_repeats_rejoined(segments: Iterable[StoredSegment]) -> list[StoredSegment]:
    """Move such repeats to the end of the segment before. Where that has been dropped, they stay unreadable."""
    mended: list[StoredSegment] = []
    for segment in segments:
        if mended and _follows_new_context(mended[-1], segment) and (repeats := _leading_repeats(segment)):
            mended[-1], rest = _with_repeats(mended[-1], repeats), _without_first(segment, repeats)
            if rest.frames:
                mended.append(rest)
        else:
            mended.append(segment)
    return mended


def _follows_new_context(before: StoredSegment, segment: StoredSegment) -> bool:
    """Only a change of context cut repeats off, so other segments of a mapped file need not be touched."""
    adjacent = (before.stream, before.first + before.frames) == (segment.stream, segment.first)
    return adjacent and before.frames > 0 and before.pipeline == segment.pipeline and before.context != segment.context


def _leading_repeats(segment: StoredSegment) -> int:
    others = np.flatnonzero(segment.entries != _LEADING_REPEAT)
    return int(others[0]) if len(others) else segment.frames


def _with_repeats(segment: StoredSegment, count: int) -> StoredSegment:
    verify([segment.data])
    entries = np.full(count, _LEADING_REPEAT | int(segment.entries[-1]) & OFFSET_MASK, "<u4")
    data = np.insert(segment.data, segment.data.size - ENTRY * segment.frames, entries.view(np.uint8))
    return segment._replace(frames=segment.frames + count, data=data)


def _without_first(segment: StoredSegment, count: int) -> StoredSegment:
    """The first entries lie last in a segment's bytes."""
    data = segment.data[: -ENTRY * count]
    return segment._replace(first=segment.first + count, frames=segment.frames - count, data=data)
