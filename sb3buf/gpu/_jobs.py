"""What the host tells a kernel: the settings of a pipeline, and a job for each frame to decode."""

import math

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.tables import (
    COPY_OUTPUT,
    DECODE,
    STEP_CONTEXT,
    STEP_OPERATION,
    STEP_SEGMENT,
    STEP_START,
    STEP_STOP,
    STEP_TARGET,
    USED,
    ZERO,
)
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.transforms import ColourTable, ValueTable

# A job, with addresses on the device. TWIN is a second target, for a frame that obs and next_obs share, or else 0.
OPERATION, RECORD, RECORD_BYTES, CONTEXT, CONTEXT_BYTES, TARGET, TWIN, JOB_COLUMNS = range(8)

# Settings. The codec gives HEIGHT rows of WIDTH bytes, whose elements take CODED_ITEMSIZE. IN_PLACE says that those
# are the output already. Otherwise the frame is PLANES of AREA elements, in rows of COLUMNS, and element i of plane p
# belongs at p // CHANNELS * GROUP_STEP + p % CHANNELS + i * PIXEL_STEP + i // COLUMNS * ROW_GAP, which is below SPAN.
# The entries of the value table and of the colour table follow the settings; VALUES and COLOURS count them.
HEIGHT, WIDTH, CODED_ITEMSIZE, IN_PLACE, ITEMSIZE, PLANES, AREA, COLUMNS = range(8)
CHANNELS, GROUP_STEP, PIXEL_STEP, ROW_GAP, SPAN, VALUES, COLOURS, SETTINGS = range(8, 16)


class Arrangement:
    """Where the frames of a pipeline go within an item."""

    def __init__(self, pipeline: Pipeline) -> None:
        layout, coded, itemsize = pipeline.layout, pipeline.coded, pipeline.dtype.itemsize
        area, columns = math.prod(layout.frame_shape[-2:]), layout.frame_shape[-1]
        channels, group_step, pixel_step, row_gap, frame_step = 1, area, 1, 0, pipeline.shared.planes * area
        if layout.order == "last":
            channels, pixel_step = layout.frame_shape[-3], layout.shape[-1]
            group_step, frame_step = area * pixel_step, channels if len(layout.shape) == 3 else frame_step
        elif layout.order == "wide":
            group_step, row_gap, frame_step = area * layout.stack, layout.shape[-1] - columns, columns
        span = math.prod(layout.shape) - (layout.stack - 1) * frame_step
        self.frame_step = frame_step * itemsize  # bytes from one frame's first element to the next one's
        self._fixed = [
            coded.height, coded.width, coded.dtype.itemsize, pipeline.decodes_in_place, itemsize, pipeline.shared.planes, area,
            columns, channels, group_step, pixel_step, row_gap, span,
        ]  # fmt: skip
        self._tables = {type(it): it for it in pipeline.transforms}
        self._settings = np.zeros(0, np.int64)

    def settings(self) -> np.ndarray:
        """With the tables as they are now, for they grow."""
        tables = [self._tables[it].entries if it in self._tables else () for it in (ValueTable, ColourTable)]
        if len(self._settings) != SETTINGS + sum(map(len, tables)):
            parts = [*self._fixed, *map(len, tables)], *tables
            self._settings = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        return self._settings


@kernel
def list_jobs(
    steps: np.ndarray, frame_bytes: int, stack: int, count: int, blocks: np.ndarray, addresses: np.ndarray,
    outputs: tuple[int, int], item_bytes: int, frame_step: int, jobs: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Turn a plan for ``count`` slots into jobs that need no order. Returns their number, and the longest to decode.

    :param addresses: of each block on the device.
    :param outputs: the address of each column's batch.
    """
    listed = longest = 0
    for step in range(len(steps)):
        operation, start = steps[step, STEP_OPERATION], steps[step, STEP_START]
        size, place = steps[step, STEP_STOP] - start, steps[step, STEP_TARGET] // frame_bytes
        item = place // stack
        column = np.int64(item >= count)
        target = outputs[column] + (item - column * count) * item_bytes + (place - item * stack) * frame_step
        if operation == COPY_OUTPUT:  # of the last frames of the item before
            for frame in range(size // frame_bytes):
                jobs[listed - size // frame_bytes + frame, TWIN] = target + frame * frame_step
            continue
        context, frames = steps[step, STEP_CONTEXT], 1
        if operation == ZERO:
            size, frames = 0, size // frame_bytes
        for frame in range(frames):
            jobs[listed, OPERATION], jobs[listed, RECORD_BYTES] = operation, size
            jobs[listed, RECORD] = addresses[steps[step, STEP_SEGMENT]] + start
            jobs[listed, CONTEXT], jobs[listed, CONTEXT_BYTES] = addresses[context], blocks[context, USED]
            jobs[listed, TARGET], jobs[listed, TWIN] = target + frame * frame_step, 0
            listed += 1
        longest = max(longest, size * (operation == DECODE))
    return listed, longest
