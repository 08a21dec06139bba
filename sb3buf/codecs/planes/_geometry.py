"""How ``planes`` lays a frame out while it works on it.

A *chunk* is 64 pixels, which are the lanes of one vector, and a *group* is 8. So one integer can hold a bit for each
pixel of a chunk, or a byte for each of its groups. WIDENED turns a bit for each group into such bytes, of 0 or 255.
"""

from typing import NamedTuple

from sb3buf._kernels.jit import Bytes, helper
from sb3buf.codecs.planes._lanes import LANES

KEY_FIELD = 4  # the bytes at the start of a record that say where its key lies. A bit for each chunk follows them.


class Geometry(NamedTuple):
    """A frame as planes of bytes. A channel of wider values has a plane for each of their bytes."""

    planes: int
    area: int
    width: int
    itemsize: int
    is_colour: bool  # red and blue are stored less green
    chunks: int  # in each plane
    lead: int  # the zeros before each plane of the canvas, which stand for the row above the first
    stride: int  # from one plane of the canvas to the next


class Workspace(NamedTuple):
    """The parts of a kernel's scratch memory."""

    order: Bytes  # of a shuffle, which LLVM needs to find in memory
    canvas: Bytes  # the frame, as planes
    errors: Bytes  # those of the listed pixels, plane by plane, and then two vectors for each plane
    notes: Bytes  # on each chunk


@helper
def workspace_sizes(geometry: Geometry) -> tuple[int, int, int, int]:
    canvas = geometry.planes * geometry.stride
    return LANES, canvas, canvas + 2 * geometry.planes * LANES, geometry.stride // 4 + LANES
