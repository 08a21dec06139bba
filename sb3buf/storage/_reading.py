"""The kernels of a read, from slots to pixels.

:func:`read_items` takes a few slots at a time through the others: :func:`find_items` looks up where their items lie,
:func:`list_steps` makes a plan, the codec's own kernel carries that out, and :func:`join_items` undoes the transforms.
Where the codec is no kernel, or runs on a GPU, Python calls the same three.
"""

from typing import TypeAlias

import numpy as np

from sb3buf._kernels.calls import STAGE_ADDRESS, STAGE_BYTES, STAGE_SETTINGS, Program, call_decoding, call_stage
from sb3buf._kernels.jit import Bytes, Table, helper, kernel
from sb3buf._kernels.tables import (
    ADDRESS,
    BLANK,
    BLOCK,
    CONTEXT,
    COPY_OUTPUT,
    COPY_RAW,
    DECODE,
    DELTA,
    ENTRY,
    FIRST,
    PIPELINE,
    RAW,
    SIZE,
    USED,
    ZERO,
    block,
    find_keyframe,
    find_segment,
    has_frame,
    put_step,
    record_end,
    record_kind,
)
from sb3buf._kernels.team import Team, add_shared, call_again_in_each_thread, call_for_number
from sb3buf._kernels.words import CACHE_LINE, address_of, prefetch
from sb3buf.codecs.contract import FormatError

# These are plain tuples, since numba takes longer to recognise a named one.
Tables: TypeAlias = tuple[np.ndarray, Table, Table, Table]  # a store's references, segments, their counts, and blocks
Wanted: TypeAlias = tuple[Table, Table, int]  # the slots of the first column and of the last, and the first's number
Place: TypeAlias = tuple[Bytes, int, int]  # an output, with the strides of its columns and of its items
Memory: TypeAlias = tuple[Table, Table, Table, Bytes]  # for each thread: counters, items, their steps, and scratch

# What is known of each wanted item: its stream, its reference, the index of the last segment that it lies in, and that
# segment's pipeline.
ITEM_STREAM, ITEM_END, ITEM_SEGMENT, ITEM_PIPELINE, ITEM_COLUMNS = range(5)

# The threads of one read have a row of counters each, which is wide enough to keep their cache lines apart. It counts
# the slots that have been taken from that thread's share, and the slots and items that the thread itself has finished.
# The first row also counts the calls that were told of a team.
_TAKEN, _FINISHED, _FILLED, _CALLS = range(4)
COUNTERS = 16

_DAMAGED = "damaged data: a slot refers to a frame that its segments do not hold"


@kernel
def read_items(
    tables: Tables,
    wanted: Wanted,
    number: int,
    newest: int,
    program: Program,
    place: Place,
    memory: Memory,
    team: Team,
    seat: int,
) -> int:
    """Decode the items that have one pipeline, and return how many there were; or -1 for a damaged record.

    Threads may call this at once, each for its own seat. The result holds once all have returned.

    :param newest: the number of the pipeline that takes the items which were never written.
    :param team: one whose threads are to make those calls, or NO_TEAM.
    """
    slots, second_slots, column = wanted
    out, column_stride, item_stride = place
    counters, items, steps, scratch = memory
    seats, longest = items.shape[:2]
    start_team, find_seat = team
    if start_team and add_shared(counters[0], _CALLS, 1):
        seat = call_for_number(find_seat)
        if seat >= seats:
            return 0
    elif start_team:
        call_again_in_each_thread(start_team)
        if _total(counters, _FINISHED) < len(slots):  # they cannot raise an error, so meet it again alone
            counters[:] = 0

    # A thread begins with the same share of each batch, whose memory may still be in its cache. Then it helps others.
    for turn in range(seats):
        while True:
            first, end = _take_piece(counters, (seat + turn) % seats, len(slots), longest, is_own=turn == 0)
            if first >= end:
                break
            piece = items[seat][: end - first]
            find_items(tables, (slots[first:end], second_slots[first:end], column), newest, piece)
            own_place = (out[first * item_stride :], column_stride, item_stride)
            filled = _decode_piece(tables, piece, number, program, own_place, steps[seat], scratch[seat])
            if filled < 0:
                return -1
            counters[seat, _FILLED] += filled
            counters[seat, _FINISHED] += end - first
    return _total(counters, _FILLED) if _total(counters, _FINISHED) == len(slots) else -1


@helper
def _take_piece(counters: Table, share: int, count: int, longest: int, is_own: bool) -> tuple[int, int]:
    """Where the next piece of one thread's share of ``count`` slots starts and ends. It is empty if none is left."""
    seats = len(counters)
    start = count * share // seats
    stop = count * (share + 1) // seats
    length = longest
    if seats > 1:  # ever shorter pieces let threads finish together
        left = stop - start - add_shared(counters[share], _TAKEN, 0)
        thirds = 2 if is_own else 1
        length = min(max(thirds * left // 3, 1), longest)
    first = start + add_shared(counters[share], _TAKEN, length)
    return first, min(first + length, stop)


@helper
def _total(counters: Table, column: int) -> int:
    total = 0
    for row in counters:
        total += row[column]
    return total


@helper
def _decode_piece(
    tables: Tables, items: Table, number: int, program: Program, place: Place, steps: Table, scratch: Bytes
) -> int:
    """Decode those items of a piece that have one pipeline, and return how many there were, or -1."""
    scratch = scratch[-address_of(scratch) % CACHE_LINE :]
    spare = scratch[program.scratch_bytes :]
    frames = spare[program.spare_bytes :]
    canvas, column_stride, item_stride = place
    if len(program.stages):
        canvas = frames
        item_stride = program.stack * program.frame_bytes
        column_stride = len(items) * item_stride
    listed, found = list_steps(tables, items, number, program, column_stride, item_stride, steps)
    if not call_decoding(
        program.decode, steps[:listed], tables[3], canvas, scratch[: program.scratch_bytes], program.settings
    ):
        return -1
    if len(program.stages):
        join_items(items, number, program, frames, place, spare)
    return found


@kernel
def find_items(tables: Tables, wanted: Wanted, newest: int, items: Table) -> None:
    """Fill ``items`` in, which is (slots, columns, ITEM_COLUMNS).

    Most of the time goes to cache misses. Those overlap, since few branches depend on the data.
    """
    references, segments, counts, blocks = tables
    slots, second_slots, first_column = wanted
    for i in range(len(slots)):
        if not (0 <= slots[i] < len(references) and 0 <= second_slots[i] < len(references)):
            raise IndexError("a slot is out of bounds for its store")
        prefetch(references.ctypes.data + slots[i] * references.strides[0])

    for i in range(len(slots)):
        index = 0
        for column in range(items.shape[1]):
            slot = second_slots[i] if column else slots[i]
            stream = slot % len(counts)
            end = np.int64(references[slot, first_column + column])
            # The second column's item usually ends in the same segment as the first's.
            if not column or not has_frame(segments[stream, index], end - 1):
                index = find_segment(segments, stream, counts[stream], end - 1)
                block_id = segments[stream, index, BLOCK]
                record = end - 1 - segments[stream, index, FIRST]
                entry = blocks[block_id, ADDRESS] + blocks[block_id, SIZE] - ENTRY * record
                for offset in range(-8, 184, 64):  # the three cache lines that the search for a keyframe reads
                    prefetch(entry + offset)
                if end and not has_frame(segments[stream, index], end - 1):
                    raise FormatError(_DAMAGED)
            items[i, column, ITEM_STREAM] = stream
            items[i, column, ITEM_END] = end
            items[i, column, ITEM_SEGMENT] = index
            items[i, column, ITEM_PIPELINE] = segments[stream, index, PIPELINE] if end else newest


@kernel
def list_steps(
    tables: Tables, items: Table, number: int, program: Program, column_stride: int, item_stride: int, steps: Table
) -> tuple[int, int]:
    """Fill ``steps`` in for the items that have one pipeline. Returns the number of steps, and that of the items.

    Where ``item_stride`` is more than an item's frames take, they are spread evenly.
    """
    _, segments, _, blocks = tables
    stack = program.stack
    frame_bytes = program.frame_bytes
    frame_stride = item_stride // stack  # from one frame to the next newer one
    oldest_at = 0
    if program.newest_first:
        oldest_at = (stack - 1) * frame_stride
        frame_stride = -frame_stride

    listed = 0
    found = 0
    for i in range(len(items)):
        earlier_end = 0
        for column in range(items.shape[1]):
            item = items[i, column]
            if item[ITEM_PIPELINE] != number:
                continue
            found += 1
            target = oldest_at + column * column_stride + i * item_stride
            if not item[ITEM_END]:
                for frame in range(stack):
                    listed = put_step(steps, listed, ZERO, 0, 0, 0, frame_bytes, target + frame * frame_stride)
                continue

            # Frames that the column before has already (obs, for next_obs) are copied from there.
            unshared = item[ITEM_END] - earlier_end
            if not (earlier_end and item[ITEM_STREAM] == items[i, 0, ITEM_STREAM] and 0 <= unshared < stack):
                unshared = stack
            for _ in range(stack - unshared):
                start = target - column_stride + unshared * frame_stride
                listed = put_step(steps, listed, COPY_OUTPUT, 0, 0, start, start + frame_bytes, target)
                target += frame_stride
            earlier_end = item[ITEM_END]
            listed = _list_frames(
                item, unshared, frame_bytes, frame_stride, target, segments[item[ITEM_STREAM]], blocks, steps, listed
            )
    return listed, found


@helper
def _list_frames(
    item: Table,
    count: int,
    frame_bytes: int,
    frame_stride: int,
    target: int,
    segments: Table,
    blocks: Table,
    steps: Table,
    listed: int,
) -> int:
    """List a step for each of an item's last ``count`` frames, given its stream's segments. Returns the next step."""
    keyframe = -1  # the latest that has been found, by its number in the stream
    for frame in range(item[ITEM_END] - count, item[ITEM_END]):
        index = item[ITEM_SEGMENT]
        while index and frame < segments[index, FIRST]:
            index -= 1
        segment = segments[index]
        if not has_frame(segment, frame) or segment[PIPELINE] != item[ITEM_PIPELINE]:
            raise FormatError(_DAMAGED)
        first = segment[FIRST]
        block_id = segment[BLOCK]
        data = block(blocks, block_id, SIZE)
        kind = record_kind(data, frame - first)
        if kind == BLANK:
            listed = put_step(steps, listed, ZERO, 0, 0, 0, frame_bytes, target)
        else:
            # The step takes the bytes from the keyframe to this record. A delta shares that of the frame before.
            if kind != DELTA or keyframe < first:
                keyframe = first + find_keyframe(data, frame - first)
            start = record_end(data, keyframe - first - 1)
            stop = record_end(data, frame - first)
            is_raw = record_kind(data, keyframe - first) == RAW
            is_within_block = keyframe >= first and start <= stop <= blocks[block_id, USED]
            if not is_within_block or (is_raw and stop - start != frame_bytes):
                raise FormatError(_DAMAGED)
            operation = COPY_RAW if is_raw else DECODE
            listed = put_step(steps, listed, operation, block_id, segment[CONTEXT], start, stop, target)
        target += frame_stride
    return listed


@kernel
def join_items(items: Table, number: int, program: Program, frames: Bytes, place: Place, spare: Bytes) -> None:
    """Take the decoded frames of the items that have one pipeline through its stages, and so to their places."""
    out, column_stride, item_stride = place
    count, columns = items.shape[:2]
    part_bytes = program.stack * program.frame_bytes // program.parts
    for i in range(count):
        for column in range(columns):
            if items[i, column, ITEM_PIPELINE] != number:
                continue
            for part in range(program.parts):
                start = ((column * count + i) * program.parts + part) * part_bytes
                target = column * column_stride + i * item_stride + part * item_stride // program.parts
                _run_stages(
                    program.stages, frames[start : start + part_bytes], out[target:], spare[: program.spare_bytes]
                )


@helper
def _run_stages(stages: Table, source: Bytes, out: Bytes, spare: Bytes) -> None:
    """Each stage but the last writes to one half of ``spare``, and the next reads from there."""
    for number, stage in enumerate(stages):
        result = spare[number % 2 * len(spare) // 2 :]
        if number == len(stages) - 1:
            result = out
        result = result[: stage[STAGE_BYTES]]
        first, second, third = stage[STAGE_SETTINGS:]
        call_stage(stage[STAGE_ADDRESS], source, result, first, second, third)
        source = result
