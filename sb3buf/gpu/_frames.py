"""The kernel around each codec. A block takes a frame: it decodes the record, then undoes tables and layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3buf._kernels.tables import DECODE
from sb3buf.gpu._blockwise import copy, divide, read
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
from sb3buf.gpu._runtime import THREADS, cuda, device_function, view


@device_function
def _store(target: int, span: int, itemsize: int, at: int, value: int) -> None:
    if itemsize == 1:
        view(target, span, np.uint8)[at] = value
    elif itemsize == 2:
        view(target, span, np.uint16)[at] = value
    elif itemsize == 4:
        view(target, span, np.uint32)[at] = value
    else:
        view(target, span, np.int64)[at] = value


@device_function
def _deliver(source: int, size: int, target: int, address: int) -> None:
    """Put a frame, as its codec gives it, into the batch. One without bytes is zeros."""
    settings = view(address, SETTINGS, np.int64)
    if settings[IN_PLACE] and size:
        copy(source, target, size)
        return
    frame, values = view(source, size, np.uint8), view(address + 8 * SETTINGS, settings[VALUES], np.int64)
    colours = view(address + 8 * (SETTINGS + len(values)), settings[COLOURS], np.int64)
    area, itemsize, span, columns = settings[AREA], settings[ITEMSIZE], settings[SPAN], settings[COLUMNS]
    pixel_step, row_gap = settings[PIXEL_STEP], settings[ROW_GAP]
    for plane in range(settings[PLANES]):
        group, channel = divide(plane, settings[CHANNELS])
        first = group * settings[GROUP_STEP] + channel
        for i in range(cuda.threadIdx.x, area, THREADS):
            if len(colours):
                value = read(colours, read(frame, i)) >> 8 * plane & 255
            elif len(values):
                value = read(frame, plane * area + i)
            else:
                value = 0
                for byte in range(itemsize):  # a raw record can lie at any address
                    value |= read(frame, (plane * area + i) * itemsize + byte) << 8 * byte
            at = first + i * pixel_step + (divide(i, columns)[0] * row_gap if row_gap else 0)
            _store(target, span, itemsize, at, read(values, value) if len(values) else value)


def frame_kernel(decode: Any) -> Callable[..., None]:
    """The kernel for a codec's ``decode(record, context, context_bytes, canvas, work, settings)``.

    That fills the canvas, and says whether the record was whole as far as the calling thread saw. ``context``,
    ``canvas`` and ``work`` are addresses. Every thread must reach the same barriers, whatever the record holds.
    """

    def decode_frames(jobs: int, count: int, address: int, scratch: int, stride: int, damage: int) -> None:
        """Each block has ``stride`` bytes of ``scratch``: a canvas, unless the output is one, then its work space."""
        settings = view(address, SETTINGS, np.int64)
        in_place, frame_bytes = settings[IN_PLACE], settings[HEIGHT] * settings[WIDTH]
        canvas = scratch + cuda.blockIdx.x * stride
        work = canvas if in_place else canvas + (frame_bytes + 7 & -8)
        for number in range(cuda.blockIdx.x, count, cuda.gridDim.x):
            job = view(jobs + 8 * JOB_COLUMNS * number, JOB_COLUMNS, np.int64)
            source, size = job[RECORD], job[RECORD_BYTES]
            if job[OPERATION] == DECODE:
                record, source, size = view(source, size, np.uint8), job[TARGET] if in_place else canvas, frame_bytes
                whole = decode(record, job[CONTEXT], job[CONTEXT_BYTES], source, work, settings)
                if cuda.syncthreads_or(np.int32(not whole)):
                    view(damage, 1, np.uint8)[0], source, size = 1, 0, 0
            for column in range(TARGET, TWIN + 1):
                if job[column] and job[column] != source:
                    _deliver(source, size, job[column], address)
            cuda.syncthreads()  # before the canvas is used again

    return decode_frames
