"""The int64 tables through which stores, codecs and decoders exchange whole batches.

Their columns have numbers, because arrays of structured dtypes made an add a tenth slower.
"""

import numpy as np

from sb3buf._kernels.jit import helper, macro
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

# Segments, as (streams, segments, SEGMENT_COLUMNS), each stream's in order. A segment's block has records from
# the front and one uint32 entry for each frame from the back, at least PADDING apart. An entry is the record's
# kind (top two bits) and the offset at which it ends. No record depends on another segment.
# An item is STACK frames. REFERENCE_COUNT counts the references to items with a frame here, and EVER those
# there have been.
FIRST, COUNT, BLOCK, CONTEXT, PIPELINE, STACK, REFERENCE_COUNT, EVER, SEGMENT_COLUMNS = range(9)
NEEDS = REFERENCE_COUNT  # GOES
ENTRY, PADDING, OFFSET_BITS = 4, 8, 30
OFFSET_MASK = (1 << OFFSET_BITS) - 1

# A plan: steps that each fill the output at STEP_TARGET, from the bytes between STEP_START and STEP_STOP.
STEP_OPERATION, STEP_SEGMENT, STEP_START, STEP_STOP, STEP_CONTEXT, STEP_TARGET, STEP_COLUMNS = range(7)
DECODE = 0  # they are in the segment: a keyframe, and the deltas up to the wanted frame
COPY_RAW = 1  # they are in the segment, and are the frame
COPY_OUTPUT = 2  # they are in the output, where earlier steps have put them
ZERO = 3  # only their number matters


@macro
def block(blocks: np.ndarray, number: int, extent: int) -> np.ndarray:
    """A block's bytes, up to its SIZE or its USED."""
    return view(blocks[np.uint64(number), ADDRESS], blocks[np.uint64(number), extent])


@helper
def _entry(segment: np.ndarray, frame: int) -> int:
    return load32(segment, len(segment) - ENTRY * (frame + 1)) if frame >= 0 else 0


@helper
def record_kind(segment: np.ndarray, frame: int) -> int:
    return _entry(segment, frame) >> OFFSET_BITS


@helper
def record_end(segment: np.ndarray, frame: int) -> int:
    """Where the next record starts, also for frame -1."""
    return _entry(segment, frame) & OFFSET_MASK


@helper
def find_segment(segments: np.ndarray, stream: int, count: int, frame: int) -> int:
    """The last of a stream's ``count`` segments that starts at or before ``frame``; else the first."""
    found = 0
    while count > 1:
        half = count >> 1
        found += half * (segments[stream, np.uint64(found + half), FIRST] <= frame)
        count -= half
    return found


@helper
def put_step(
    plan: np.ndarray, step: int, operation: int, segment: int, context: int, start: int, stop: int, target: int
) -> int:
    """Fill a step in, and return the number of the next."""
    plan[step, STEP_OPERATION], plan[step, STEP_SEGMENT], plan[step, STEP_CONTEXT] = operation, segment, context
    plan[step, STEP_START], plan[step, STEP_STOP], plan[step, STEP_TARGET] = start, stop, target
    return step + 1


@helper
def step_bytes(plan: np.ndarray, step: int, blocks: np.ndarray) -> tuple[int, int]:
    """The address and the size of a step's bytes in its segment. PADDING readable bytes follow them."""
    start = plan[step, STEP_START]
    return blocks[np.uint64(plan[step, STEP_SEGMENT]), ADDRESS] + start, plan[step, STEP_STOP] - start


@helper
def carry_out_plain(plan: np.ndarray, step: int, blocks: np.ndarray, out: np.ndarray) -> bool:
    """Carry a step out unless it needs a codec, and say whether that was so."""
    operation, start, target = plan[step, STEP_OPERATION], plan[step, STEP_START], plan[step, STEP_TARGET]
    if operation == ZERO:
        fill(out, target, 0, plan[step, STEP_STOP] - start)
    elif operation != DECODE:
        source = out if operation == COPY_OUTPUT else block(blocks, plan[step, STEP_SEGMENT], SIZE)
        copy(out, target, source, start, plan[step, STEP_STOP] - start)
    return bool(operation != DECODE)
