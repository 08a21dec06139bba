"""Uploads from pinned memory, which do not make the host wait. They serve ``decode_on="gpu"`` alone."""

import torch as th

from sb3buf.gpu.support import torch_dtype
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.plan import Request


def pinned_bytes(size: int, device: th.device) -> th.Tensor:
    """Memory to upload from. torch reuses it, but not before each copy that was queued from it is over."""
    return th.empty(size, dtype=th.uint8, device="cpu", pin_memory=device.type == "cuda")


def read_on_host(decoder: HostDecoder, request: Request, device: th.device) -> list[th.Tensor]:
    """Decode straight into pinned memory, and upload that."""
    memory = pinned_bytes(decoder.output_bytes(request), device)
    columns = decoder.read_into(request, memory.numpy())
    tensors = []
    for number, array in enumerate(columns):
        start = number * decoder.column_bytes(request.count)
        pinned = memory[start : start + array.nbytes].view(torch_dtype(array.dtype)).view(array.shape)
        tensors.append(pinned.to(device, non_blocking=True))
    return tensors
