"""A store's streams as part of a state, and back again. docs/format.md describes what is stored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sb3buf._kernels.jit import Bytes
from sb3buf._kernels.tables import (
    BLOCK,
    CONTEXT,
    COUNT,
    DELTA,
    ENTRY,
    FIRST,
    OFFSET_BITS,
    OFFSET_MASK,
    PADDING,
    PIPELINE,
    SEGMENT_COLUMNS,
)
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.io.arrays import blank
from sb3buf.io.checksums import verify
from sb3buf.io.states import State, frozen, stored_array
from sb3buf.storage.streams import Streams, as_block, entries_of

_LEADING_REPEAT = DELTA << OFFSET_BITS  # the entry of a delta that ends at offset 0


@dataclass
class _StoredSegment:
    """A row of a state's table, with its bytes."""

    data: Bytes
    stream: int
    first: int
    count: int
    pipeline: int
    context: int  # its position among the state's contexts, or -1


def state_of_streams(streams: Streams) -> State:
    """Only open tails are copied. Sealed blocks are marked as frozen, so that snapshots write each of them once."""
    blocks = streams.blocks
    in_use = streams.in_use()
    rows = streams.segments[in_use]
    segments = []
    for row in rows:
        if blocks.is_open(row[BLOCK]):
            segments.append(streams.copy_segment(row))
        else:
            segments.append(frozen(blocks.arrays[row[BLOCK]]))

    context_blocks = np.setdiff1d(rows[:, CONTEXT], 0)
    contexts = []
    for number in context_blocks:
        context = blocks.used_part(number)
        contexts.append(context if blocks.is_open(number) else frozen(context))

    envs, _ = np.nonzero(in_use)
    positions = np.searchsorted(context_blocks, rows[:, CONTEXT], "right") - 1  # so block 0 becomes -1
    table = np.column_stack([envs, rows[:, [FIRST, COUNT, PIPELINE]], positions])
    return {"table": np.ascontiguousarray(table, np.int64), "segments": segments, "contexts": contexts}


def restore_streams(streams: Streams, state: State, pipelines: Mapping[int, Pipeline]) -> None:
    """Have empty streams take over the segments of a state. What is inside those is checked when it is read."""
    segments = _read_segments(state, streams.envs, pipelines)
    longest = max(Counter(segment.stream for segment in segments).values(), default=1)
    table = blank(longest * streams.segments.nbytes).view(np.int64)
    streams.segments = table.reshape(streams.envs, longest, SEGMENT_COLUMNS)

    # All ids at once, so that the table of blocks has no spare rows, and is no larger than the one that was saved.
    blocks = streams.blocks
    blocks.reserve(len(state["contexts"]) + len(segments))
    context_blocks = {-1: 0}
    for position, data in enumerate(state["contexts"]):
        context = as_block(data, "context")
        context_blocks[position] = blocks.add(context, context.size, 0)
    for segment in segments:
        used = min(segment.data.size - PADDING - ENTRY * segment.count, OFFSET_MASK)
        streams.add_segment(
            segment.stream,
            segment.first,
            segment.count,
            blocks.add(segment.data, used, 0),
            context_blocks[segment.context],
            segment.pipeline,
            pipelines[segment.pipeline].layout.stack,
        )


def _read_segments(state: State, envs: int, pipelines: Mapping[int, Pipeline]) -> list[_StoredSegment]:
    """The segments of a state, checked and mended."""
    table = stored_array(state["table"], np.int64, (len(state["segments"]), 5), "segment table")
    heads = [0] * envs
    segments: list[_StoredSegment] = []
    for row, data in zip(table.tolist(), state["segments"], strict=True):
        stream, first, count, pipeline, context = row
        segment = _StoredSegment(as_block(data, "segment"), *row)
        size = segment.data.size
        if not 0 <= stream < envs:
            raise FormatError("a segment belongs to an env that does not exist")
        if not (heads[stream] <= first < 1 << 60 and 0 <= count <= (size - PADDING) // ENTRY):
            raise FormatError(f"a segment of {size} bytes cannot hold {count} frames from frame {first}")
        if pipeline not in pipelines or not -1 <= context < len(state["contexts"]):
            raise FormatError("a segment names a pipeline or a context that does not exist")
        if segments and heads[stream] == first:
            _rejoin_repeats(segments[-1], segment)
        heads[stream] = first + count
        if segment.count or not count:  # unless all of its frames have just been moved
            segments.append(segment)
    return segments


def _rejoin_repeats(before: _StoredSegment, segment: _StoredSegment) -> None:
    """Move the repeats that start a segment to the end of the one before, where the frame that they repeat is.

    Release 0.2.0 could cut them off when the context changed. Other segments of a mapped file need not be touched.
    """
    is_same_kind = before.stream == segment.stream and before.pipeline == segment.pipeline
    if not is_same_kind or not before.count or before.context == segment.context:
        return
    others = np.flatnonzero(entries_of(segment.data, segment.count) != _LEADING_REPEAT)
    repeats = int(others.min(initial=segment.count))
    if repeats:
        verify([before.data])
        end = entries_of(before.data, before.count)[-1] & OFFSET_MASK
        entries = np.full(repeats, _LEADING_REPEAT | end, "<u4")
        before.data = np.insert(before.data, -ENTRY * before.count, entries.view(np.uint8))
        before.count += repeats
        segment.data = segment.data[: -ENTRY * repeats]
        segment.first += repeats
        segment.count -= repeats
