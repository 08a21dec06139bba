"""Gathering fields as tensors on a device."""

import warnings
from collections.abc import Collection, Sequence
from weakref import WeakSet

import numpy as np
import torch as th

from sb3buf.gpu.support import KernelError, runs_kernels, torch_dtype
from sb3buf.storage.field import Field
from sb3buf.storage.fields import Fields
from sb3buf.storage.keys import Key
from sb3buf.storage.plan import Request

Arrays = Sequence[np.ndarray]
Gathered = tuple[list[dict[Key, th.Tensor]], list[th.Tensor]]

_without_kernels: WeakSet[Fields] = WeakSet()  # those for which a kernel has failed


def load_kernels() -> None:
    """Import the kernels, or say which extra is missing."""
    import sb3buf.gpu._decoder  # noqa: F401


def decodes_there(fields: Fields, device: th.device | str) -> bool:
    """Whether batches of these fields are decoded on the device itself, and not on the host."""
    if fields.device_codecs is None or fields in _without_kernels:
        return False
    return runs_kernels(th.device(device))


def gather(
    fields: Fields, slots: Arrays, device: th.device, arrays: Arrays = (), keys: Collection[Key] | None = None
) -> Gathered:
    """What ``fields.gather(*slots, keys=keys)`` gives, as tensors; and a tensor for each of ``arrays``.

    The arrays go up with the batch. Nothing else may use them afterwards, as a tensor may share their memory.
    """
    if keys is None:
        keys = fields.items
    with fields.lock:
        if decodes_there(fields, device):
            try:
                return _gather_on_device(fields, slots, device, arrays, keys)
            except KernelError as error:
                _give_up(fields, error)
        decoded = fields.gather(*slots, keys=keys)
    rows = []
    for row in decoded:
        rows.append({key: th.from_numpy(array).to(device) for key, array in row.items()})
    return rows, [th.from_numpy(array).to(device) for array in arrays]


def _gather_on_device(
    fields: Fields, slots: Arrays, device: th.device, arrays: Arrays, keys: Collection[Key]
) -> Gathered:
    """Send all that the batch needs in one transfer, and then launch the kernels."""
    # These need numba-cuda.
    from sb3buf.gpu._decoder import DeviceDecoder
    from sb3buf.gpu._transfer import Transfer

    if device.type == "cuda":
        current = th.device("cuda", th.cuda.current_device())
        if device.index not in (None, current.index):
            with th.cuda.device(device):  # kernels are loaded and launched on the current device
                return _gather_on_device(fields, slots, device, arrays, keys)
        device = current

    transfer = Transfer(device)
    columns = {}  # by key, a tensor for each column
    pending = {}  # by key, the function that gives those once the transfer is sent
    decoders = []
    try:
        for key in keys:
            field = fields.by_key[key]
            store = field.store
            request = _request(field, slots)
            if store is None or request is None:
                columns[key] = [transfer.tensor(array) for array in field.gather(*slots)]
                continue
            if store.device_decoder is None or store.device_decoder.device != device:
                store.device_decoder = DeviceDecoder(device)
            decoders.append(store.device_decoder)
            pending[key] = store.device_decoder.begin(store, request, transfer)
        tensors = [transfer.tensor(array) for array in arrays]
        transfer.send()
    except BaseException:
        for decoder in decoders:  # their mirrors have counted on the transfer
            decoder.forget()
        raise

    for key, decode in pending.items():
        dtype = torch_dtype(fields.by_key[key].spec.dtype)
        columns[key] = [tensor.to(dtype) for tensor in decode()]
    rows = []
    for column in range(len(slots)):
        rows.append({key: columns[key][column] for key in keys})
    return rows, tensors


def _request(field: Field, slots: Arrays) -> Request | None:
    """Where the items lie in the field's store, or None if the host must gather them."""
    store = field.store
    if not store or store.members or not store.pipelines or not len(slots[0]):
        return None
    # An elem_type of floats is widened on the host, for a device may change the bits of a NaN.
    if store.dtype == field.spec.dtype or store.dtype.kind in "biu":
        return store.decoder.request(slots, field.column)
    return None


def _give_up(fields: Fields, error: KernelError) -> None:
    """Leave decoding to the host. ``decode_on`` stays as it is, since it also says whether batches are tensors."""
    _without_kernels.add(fields)
    for field in fields.by_key.values():
        if field.store:
            field.store.device_decoder = None
    warnings.warn(
        f"This buffer's batches are decoded on the host from now on, and stay exact, because {error}. "
        "Check that the installed packages fit sb3buf's 'cuda' extra.",
        RuntimeWarning,
        stacklevel=2,
    )
