"""Uploads from pinned memory, which do not make the host wait. None of this needs numba-cuda."""

import warnings

import numpy as np
import torch as th

from sb3buf.gpu.support import torch_dtype
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.plan import Request

_pins = True  # until that fails once


def pinned_bytes(size: int, device: th.device) -> th.Tensor:
    """Memory to upload from. torch reuses it, but not before each copy that was queued from it is over.

    Where pinning fails, it is ordinary memory. CUDA has read all of that by the time a copy from it returns.
    """
    global _pins
    if _pins and device.type == "cuda":
        try:
            return th.empty(size, dtype=th.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            _pins = False
            warnings.warn(
                f"Pinning {size:,} bytes failed, so from now on batches are uploaded from ordinary memory, as SB3 "
                f"uploads them. The cause: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
    return th.empty(size, dtype=th.uint8, device="cpu")


def upload(array: np.ndarray, device: th.device) -> th.Tensor:
    """A tensor of an array that nothing else will use."""
    tensor = th.from_numpy(array)
    if device.type != "cuda" or not tensor.is_contiguous():  # its strides must stay as SB3's do
        return tensor.to(device)
    staged = pinned_bytes(array.nbytes, device).view(tensor.dtype).view(tensor.shape)
    return staged.copy_(tensor).to(device, non_blocking=True)


def read_on_host(decoder: HostDecoder, request: Request, device: th.device) -> list[th.Tensor]:
    """Decode straight into pinned memory, and upload that."""
    if (ready := decoder.take_ahead(request)) is None:
        memory = pinned_bytes(decoder.output_bytes(request), device)
        decoder.read_into(request, memory.numpy())
    else:
        memory = th.as_tensor(ready)
    tensors = []
    for part, array in enumerate(decoder.columns_in(request, memory.numpy())):
        start = part * decoder.column_bytes(request.count)
        pinned = memory[start : start + array.nbytes].view(torch_dtype(array.dtype)).view(array.shape)
        tensors.append(pinned.to(device, non_blocking=True))
    return tensors
