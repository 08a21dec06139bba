"""How `planes` lays a frame out while it works on it.

A *chunk* is 64 pixels, which are the lanes of one vector, and a *group* is 8. So one integer can hold a bit for each
pixel of a chunk, or a byte for each of its groups. WIDENED turns a bit for each group into such bytes, of 0 or 255.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sb3buf._kernels.jit import helper
from sb3buf._kernels.lanes import LANES
from sb3buf.codecs.contract import FormatError, FrameType

_NARROWEST, _MOST_PLANES, _LARGEST_FRAME = 8, 16, 64 << 20


class Geometry(NamedTuple):
    """A frame as planes of bytes. A channel of wider values has a plane for each of their bytes."""

    planes: int
    area: int
    width: int
    itemsize: int
    colour: int  # 1 where red and blue are stored less green
    lead: int  # the zeros before each plane of the canvas, which stand for the row above the first
    stride: int  # from one plane of the canvas to the next


class Workspace(NamedTuple):
    """Kernels allocate nothing, so they are given these."""

    canvas: np.ndarray  # the frame, as planes
    errors: np.ndarray  # those of the listed pixels, plane by plane
    notes: np.ndarray  # on each chunk. Its last 64 bytes hold the order of a shuffle.


@helper
def workspace_sizes(geometry: Geometry) -> tuple[int, int, int]:
    canvas = geometry.planes * geometry.stride
    return canvas, canvas + 2 * geometry.planes * LANES, geometry.stride // 4 + 2 * LANES


def workspace_for(geometry: Geometry) -> Workspace:
    return Workspace(*map(_aligned, workspace_sizes(geometry)))


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + LANES, np.uint8)
    return memory[-memory.ctypes.data % LANES :][:size]


def fits(frame: FrameType) -> bool:
    height, width = (1, 1, *frame.shape)[-2:]
    area, largest = height * width, min(_MOST_PLANES * height * width, _LARGEST_FRAME)
    return frame.dtype.itemsize in (1, 2, 4) and width >= _NARROWEST and LANES <= area <= frame.nbytes <= largest


@lru_cache(maxsize=16)
def geometry_of(frame: FrameType) -> Geometry:
    if not fits(frame):
        raise FormatError(f"damaged planes data: frames of {frame.shape} {frame.dtype} are never stored as planes")
    height, width = (1, *frame.shape)[-2:]
    area, itemsize = height * width, frame.dtype.itemsize
    planes, lead = frame.nbytes // area, width + -width % LANES
    colour = int(itemsize == 1 and planes in (3, 4))
    return Geometry(planes, area, width, itemsize, colour, lead, lead + area + -area % LANES)
