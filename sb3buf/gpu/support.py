"""What can be decoded on a device, and on which."""

from functools import cache

import numba
import numpy as np
import torch as th

from sb3buf.codecs.edges import Edges
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.tiles import Tiles

SIMULATED = bool(getattr(numba.config, "ENABLE_CUDASIM", False))
CODECS = {Raw, Edges, Tiles, Planes}


class KernelError(RuntimeError):
    """A kernel could not be compiled for a device, or it decoded a batch differently from the host."""


def resolve_device(device: th.device | str | None) -> th.device:
    """The device that is meant. None stands for the current CUDA device, where there is one."""
    if device is None:
        device = "cuda" if th.cuda.is_available() and not SIMULATED else "cpu"
    return th.device(device)


def runs_kernels(device: th.device) -> bool:
    """Whether kernels can reach this device's tensors. numba's simulator works on the host's."""
    kernels_device = "cpu" if SIMULATED else "cuda"
    return device.type == kernels_device


@cache
def torch_dtype(dtype: np.dtype) -> th.dtype:
    return th.from_numpy(np.empty(0, dtype)).dtype
