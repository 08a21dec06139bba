"""Gathering fields as tensors on a device."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch as th

from sb3buf.gpu.support import KernelError, runs_kernels, torch_dtype
from sb3buf.storage.fields import Fields, Row

_without_kernels: WeakSet[Fields] = WeakSet()  # those for which a kernel has failed


def load_kernels() -> None:
    """Import them, or say which extra is missing."""
    import sb3buf.gpu._decoder  # noqa: F401


def decodes_there(fields: Fields, device: th.device | str) -> bool:
    if fields.device_codecs is None or fields in _without_kernels:
        return False
    return runs_kernels(th.device(device))


def gather(
    fields: Fields,
    slots: Sequence[np.ndarray],
    device: th.device,
    arrays: Sequence[np.ndarray] = (),
    keys: Collection[Any] | None = None,
) -> tuple[list[Row], list[th.Tensor]]:
    """What ``fields.gather`` gives, for all keys or for some; and tensors of arrays that nothing else will use."""
    if keys is None:
        keys = fields.items
    with fields.lock:
        if decodes_there(fields, device):
            try:
                return _gather_on_device(fields, slots, device, arrays, keys)
            except KernelError as error:
                _give_up(fields, error)
        decoded = fields.gather(*slots, keys=keys)
    rows = [{key: th.from_numpy(array).to(device) for key, array in row.items()} for row in decoded]
    return rows, [th.from_numpy(array).to(device) for array in arrays]


def _gather_on_device(
    fields: Fields, slots: Sequence[np.ndarray], device: th.device, arrays: Sequence[np.ndarray], keys: Collection[Any]
) -> tuple[list[Row], list[th.Tensor]]:
    """Send all that the batch needs in one transfer, and then launch the kernels."""
    from sb3buf.gpu import _decoder, _transfer  # they need numba-cuda

    if device.type == "cuda":
        current = th.device("cuda", th.cuda.current_device())
        if device.index not in (None, current.index):
            with th.cuda.device(device):  # kernels are loaded and launched on the current device
                return _gather_on_device(fields, slots, device, arrays, keys)
        device = current
    transfer = _transfer.Transfer(device)
    rows: list[Row] = [{} for _ in slots]
    decoders = []
    pending = {}
    try:
        for key in keys:
            store, column = fields.source(key) or (None, 0)
            # An elem_type of floats is widened on the host, for a device may change the bits of a NaN.
            is_exact = store is not None and (store.dtype == fields.items[key][1] or store.dtype.kind in "biu")
            request = store.request(*slots, column=column) if store and is_exact else None
            if store is None or request is None:
                for row, decoded in zip(rows, fields.gather(*slots, keys=[key]), strict=True):
                    row[key] = transfer.tensor(decoded[key])
                continue
            if store.device_decoder is None or store.device_decoder.device != device:
                store.device_decoder = _decoder.DeviceDecoder(device, store.dtype)
            decoders.append(store.device_decoder)
            pending[key] = store.device_decoder.begin(store, request, transfer)
            for row in rows:
                row[key] = None  # so that the keys keep their order
        tensors = [transfer.tensor(array) for array in arrays]
        transfer.send()
    except BaseException:
        for decoder in decoders:  # their mirrors have counted on the transfer
            decoder.forget()
        raise

    for key, decode in pending.items():
        dtype = torch_dtype(fields.items[key][1])
        for row, tensor in zip(rows, decode(), strict=True):
            row[key] = tensor if tensor.dtype == dtype else tensor.to(dtype)
    return rows, tensors


def _give_up(fields: Fields, error: KernelError) -> None:
    """``decode_on`` stays as it is, since it also says whether batches are tensors."""
    _without_kernels.add(fields)
    for store, _ in filter(None, map(fields.source, fields.items)):
        store.device_decoder = None
    warnings.warn(
        f"This buffer's batches are decoded on the host from now on, and stay exact, because {error}. "
        "Check that the installed packages fit sb3buf's 'cuda' extra.",
        RuntimeWarning,
        stacklevel=2,
    )
