"""The kernel around each codec. A block takes a frame: it decodes the record, then undoes tables and layout.

A codec gives the device function ``decode(record, context, context_bytes, canvas, work, settings)``. That fills the
*canvas* with the frame's bytes, and says whether the record was whole as far as the calling thread saw. ``context``,
``canvas`` and ``work`` are addresses. Every thread must reach the same barriers, whatever the record holds.
"""

import numpy as np

from sb3buf._kernels.jit import Bytes, Function, Table
from sb3buf._kernels.tables import DECODE
from sb3buf.gpu._blockwise import any_thread, copy, divide, own_turns, read
from sb3buf.gpu._jobs import (
    AREA,
    CHANNELS,
    COLOURS,
    COLUMNS,
    CONTEXT,
    CONTEXT_BYTES,
    GROUP_STEP,
    HEIGHT,
    IN_PLACE,
    ITEMSIZE,
    JOB_COLUMNS,
    OPERATION,
    PIXEL_STEP,
    PLANES,
    RECORD,
    RECORD_BYTES,
    ROW_GAP,
    SETTINGS,
    SPAN,
    TARGET,
    TWIN,
    VALUES,
    WIDTH,
)
from sb3buf.gpu._runtime import cuda, device_function, view


def frame_kernel(decode: Function) -> Function:
    """The kernel that carries out jobs with a codec's ``decode``."""

    def decode_frames(jobs: int, count: int, settings_at: int, scratch: int, stride: int, damage: int) -> None:
        """Carry out ``count`` jobs, and set the byte at ``damage`` if a record is not whole.

        Each block has ``stride`` bytes of ``scratch``: a canvas, unless the output is one, and then its work space.
        """
        settings = view(settings_at, SETTINGS, np.int64)
        in_place = settings[IN_PLACE]
        frame_bytes = settings[HEIGHT] * settings[WIDTH]
        canvas = work = scratch + cuda.blockIdx.x * stride
        if not in_place:
            work += (frame_bytes + 7) & -8

        for number in range(cuda.blockIdx.x, count, cuda.gridDim.x):
            job = view(jobs + 8 * JOB_COLUMNS * number, JOB_COLUMNS, np.int64)
            # Where the frame lies, and its size. A raw record is the frame already, and a blank one has no bytes.
            source = job[RECORD]
            size = job[RECORD_BYTES]
            if job[OPERATION] == DECODE:
                record = view(source, size, np.uint8)
                source = job[TARGET] if in_place else canvas
                size = frame_bytes
                is_whole = decode(record, job[CONTEXT], job[CONTEXT_BYTES], source, work, settings)
                if any_thread(not is_whole):
                    view(damage, 1, np.uint8)[0] = 1
                    source = size = 0
            for column in range(TARGET, TWIN + 1):
                if job[column] and job[column] != source:
                    _deliver(source, size, job[column], settings_at)
            cuda.syncthreads()  # before the canvas is used again

    return decode_frames


@device_function
def decode_raw(record: Bytes, context: int, context_bytes: int, canvas: int, work: int, settings: Table) -> bool:
    """The codec ``none``. Stores write it as raw records, but the format also lets it have keyframes."""
    frame = view(canvas, settings[HEIGHT] * settings[WIDTH], np.uint8)
    for i in own_turns(len(frame)):
        frame[i] = read(record, i)
    return len(record) == len(frame)


@device_function
def _deliver(source: int, size: int, target: int, settings_at: int) -> None:
    """Put a frame, as its codec gives it, into the batch. One without bytes is zeros."""
    settings = view(settings_at, SETTINGS, np.int64)
    if settings[IN_PLACE] and size:
        copy(source, target, size)
        return
    frame = view(source, size, np.uint8)
    values = view(settings_at + 8 * SETTINGS, settings[VALUES], np.int64)
    colours = view(settings_at + 8 * (SETTINGS + len(values)), settings[COLOURS], np.int64)
    # These are read once, as the compiler cannot know that the stores below leave them alone.
    area = settings[AREA]
    itemsize = settings[ITEMSIZE]
    span = settings[SPAN]
    columns = settings[COLUMNS]
    pixel_step = settings[PIXEL_STEP]
    row_gap = settings[ROW_GAP]

    for plane in range(settings[PLANES]):
        group, channel = divide(plane, settings[CHANNELS])
        first = group * settings[GROUP_STEP] + channel
        for i in own_turns(area):
            if len(colours):
                value = (read(colours, read(frame, i)) >> 8 * plane) & 255
            elif len(values):
                value = read(frame, plane * area + i)
            else:
                value = 0
                for byte in range(itemsize):  # a raw record can lie at any address
                    value |= read(frame, (plane * area + i) * itemsize + byte) << 8 * byte
            at = first + i * pixel_step
            if row_gap:
                at += divide(i, columns)[0] * row_gap
            if len(values):
                value = read(values, value)
            _store(target, span, itemsize, at, value)


@device_function
def _store(target: int, span: int, itemsize: int, at: int, value: int) -> None:
    """Set one of the ``span`` elements at an address."""
    if itemsize == 1:
        view(target, span, np.uint8)[at] = value
    elif itemsize == 2:
        view(target, span, np.uint16)[at] = value
    elif itemsize == 4:
        view(target, span, np.uint32)[at] = value
    else:
        view(target, span, np.int64)[at] = value
