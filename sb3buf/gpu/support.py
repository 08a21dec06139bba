"""What can be decoded on a device, and on which. None of this needs numba-cuda."""

from functools import cache

import numba
import numpy as np
import torch as th

from sb3buf.codecs.contract import Codec
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.tiles import Tiles
from sb3buf.codecs.transforms import ColourTable, ValueTable

SIMULATED = bool(getattr(numba.config, "ENABLE_CUDASIM", False))
CODECS: frozenset[type[Codec]] = frozenset((Raw, Edges, Tiles, Planes))
_WIDEST_ROW = (1 << 24) - 1  # in bytes: the edges kernel packs a run into one integer


class KernelError(RuntimeError):
    """A kernel could not be compiled for a device, or it decoded a batch differently from the host."""


def resolve_device(device: th.device | str | None) -> th.device:
    """None stands for the current CUDA device, where there is one."""
    if device is None:
        return th.device("cuda" if th.cuda.is_available() and not SIMULATED else "cpu")
    return th.device(device)


def runs_kernels(device: th.device) -> bool:
    return device.type == ("cpu" if SIMULATED else "cuda")


def has_kernel(pipeline: Pipeline) -> bool:
    return (
        type(pipeline.codec) in CODECS
        and all(type(it) in (ValueTable, ColourTable) for it in pipeline.transforms)
        and pipeline.dtype.itemsize <= 8
        and pipeline.coded.width <= _WIDEST_ROW
    )


@cache
def torch_dtype(dtype: np.dtype) -> th.dtype:
    return th.from_numpy(np.empty(0, dtype)).dtype
