"""Uploads from pinned memory, which do not make the host wait. None of this needs numba-cuda."""

import numpy as np
import torch as th

from sb3buf.gpu.support import torch_dtype
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.plan import Request


def pinned_bytes(size: int, device: th.device) -> th.Tensor:
    """Memory to upload from. torch reuses it, but not before each copy that was queued from it is over."""
    return th.empty(size, dtype=th.uint8, device="cpu", pin_memory=device.type == "cuda")


def upload(array: np.ndarray, device: th.device) -> th.Tensor:
    """A tensor of an array that nothing else will use."""
    tensor = th.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def read_on_host(decoder: HostDecoder, request: Request, device: th.device) -> list[th.Tensor]:
    """Decode straight into pinned memory, and upload that."""
    memory = pinned_bytes(decoder.output_bytes(request), device)
    columns, tensors = decoder.read_into(request, memory.numpy()), []
    for part, array in enumerate(columns):
        start = part * len(memory) // len(columns)
        pinned = memory[start : start + array.nbytes].view(torch_dtype(array.dtype)).view(array.shape)
        tensors.append(pinned.to(device, non_blocking=True))
    return tensors
