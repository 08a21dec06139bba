"""The int64 tables through which stores, codecs and decoders exchange whole batches.

Their columns have numbers, because arrays of structured dtypes made an add a tenth slower. An index that is cast to
uint64 spares numba's test for a negative one.
"""

import numpy as np

from sb3buf._kernels.jit import Address, Bytes, Table, helper, macro
from sb3buf._kernels.words import copy, fill, load32, view

# Kinds of record. A record is one encoded frame.
KEYFRAME = 0  # decodes alone
DELTA = 1  # continues the records since the last keyframe; without bytes, it repeats the frame before
BLANK = 2  # all zeros; no bytes
RAW = 3  # the frame's own bytes

# Jobs: frames to encode. The store proposes KEYFRAME, DELTA or BLANK; the encoder settles the kind and
# says where the record ends in its payload. BLANK and RAW records take no room there.
JOB_STREAM, JOB_FRAME, JOB_KIND, JOB_END, JOB_COLUMNS = range(5)

# Blocks: the byte arrays of segments and contexts, by id. USED bytes are records, or the context so far.
# SEAL_AT is the size at which an open block is due to be sealed, and 0 once it is. SERIAL is 0 for a free id.
ADDRESS, SIZE, USED, SEAL_AT, SERIAL, BLOCK_COLUMNS = range(6)

# Segments, as (streams, segments, SEGMENT_COLUMNS), each stream's in order. No record depends on another segment.
# - FIRST is the number of its first frame in the stream, and COUNT is how many frames it has.
# - BLOCK is the id of its bytes, and CONTEXT that of the context which its records refer to, or 0.
# - PIPELINE is the number of the pipeline that wrote it, in which an item is STACK frames.
# - REFERENCE_COUNT counts the references to items with a frame here. EVER counts the overwritten ones too.
FIRST, COUNT, BLOCK, CONTEXT, PIPELINE, STACK, REFERENCE_COUNT, EVER, SEGMENT_COLUMNS = range(9)

# A segment's block has records from the front, and an entry for each frame from the back. An entry is a uint32: the
# record's kind in the top two bits, and the offset at which it ends in the others.
ENTRY = 4
PADDING = 8  # the fewest bytes between the records and the entries, so that a decoder may read whole words
OFFSET_BITS = 30
OFFSET_MASK = (1 << OFFSET_BITS) - 1

# A plan: steps that each fill the output at STEP_TARGET, from the bytes between STEP_START and STEP_STOP.
# STEP_BLOCK and STEP_CONTEXT are the ids of the segment and of its context.
STEP_OPERATION, STEP_BLOCK, STEP_START, STEP_STOP, STEP_CONTEXT, STEP_TARGET, STEP_COLUMNS = range(7)
DECODE = 0  # the bytes are in the segment: a keyframe, and the deltas up to the wanted frame
COPY_RAW = 1  # they are in the segment, and are the frame
COPY_OUTPUT = 2  # they are in the output, where earlier steps have put them
ZERO = 3  # only their number matters


@macro
def block(blocks: Table, number: int, extent: int) -> Bytes:
    """A block's bytes, up to its SIZE or its USED."""
    row = np.uint64(number)
    return view(blocks[row, ADDRESS], blocks[row, extent])


@helper
def _entry(segment: Bytes, frame: int) -> int:
    if frame < 0:
        return 0
    return load32(segment, len(segment) - ENTRY * (frame + 1))


@helper
def record_kind(segment: Bytes, frame: int) -> int:
    return _entry(segment, frame) >> OFFSET_BITS


@helper
def record_end(segment: Bytes, frame: int) -> int:
    """Where the next record starts, also for frame -1."""
    return _entry(segment, frame) & OFFSET_MASK


@helper
def has_frame(segment: Table, frame: int) -> bool:
    return 0 <= frame - segment[FIRST] < segment[COUNT]


@helper
def find_keyframe(data: Bytes, record: int) -> int:
    """The last keyframe or raw record of a segment, up to this record; or -1."""
    while record >= 0 and DELTA <= record_kind(data, record) <= BLANK:
        record -= 1
    return record


@helper
def find_segment(segments: Table, stream: int, count: int, frame: int) -> int:
    """The last of a stream's ``count`` segments that starts at or before ``frame``; else the first."""
    found = 0
    while count > 1:
        half = count >> 1
        # A binary search, which multiplies because no branch here could be foreseen.
        found += half * (segments[stream, np.uint64(found + half), FIRST] <= frame)
        count -= half
    return found


@helper
def put_step(
    plan: Table, step: int, operation: int, segment: int, context: int, start: int, stop: int, target: int
) -> int:
    """Fill a step in, and return the number of the next."""
    plan[step, STEP_OPERATION] = operation
    plan[step, STEP_BLOCK] = segment
    plan[step, STEP_CONTEXT] = context
    plan[step, STEP_START] = start
    plan[step, STEP_STOP] = stop
    plan[step, STEP_TARGET] = target
    return step + 1


@helper
def step_bytes(plan: Table, step: int, blocks: Table) -> tuple[Address, int]:
    """The address and the size of a step's bytes in its segment. PADDING readable bytes follow them."""
    segment = np.uint64(plan[step, STEP_BLOCK])
    start = plan[step, STEP_START]
    return blocks[segment, ADDRESS] + start, plan[step, STEP_STOP] - start


@helper
def bytes_to_prefetch(plan: Table, step: int, blocks: Table) -> tuple[Address, int]:
    """The bytes of the next step that decodes, if one comes soon; else those of this step."""
    for ahead in range(step + 1, min(step + 3, len(plan))):
        if plan[ahead, STEP_OPERATION] == DECODE:
            step = ahead
            break
    return step_bytes(plan, step, blocks)


@helper
def carry_out_plain(plan: Table, step: int, blocks: Table, out: Bytes) -> bool:
    """Carry a step out unless it needs a codec, and say whether that was so."""
    operation = plan[step, STEP_OPERATION]
    if operation == DECODE:
        return False
    start = plan[step, STEP_START]
    size = plan[step, STEP_STOP] - start
    target = plan[step, STEP_TARGET]
    if operation == ZERO:
        fill(out, target, 0, size)
        return True
    source = out
    if operation == COPY_RAW:
        source = block(blocks, plan[step, STEP_BLOCK], SIZE)
    copy(out, target, source, start, size)
    return True
