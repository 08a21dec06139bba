"""Gathering fields as tensors on a device."""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch as th

from sb3buf.gpu import pinned
from sb3buf.gpu.support import CompileError, runs_kernels, torch_dtype
from sb3buf.storage.fields import Fields, Row
from sb3buf.storage.plan import Request
from sb3buf.storage.store import Store

_Pending = Callable[[], list[th.Tensor]]  # gives a tensor for each column, once the uploads are queued
_without_kernels: WeakSet[Fields] = WeakSet()  # those for which one did not compile


def load_kernels() -> None:
    """Import them, or say which extra is missing."""
    import sb3buf.gpu._decoder  # noqa: F401


def decodes_there(fields: Fields, device: th.device | str) -> bool:
    return fields.device_codecs is not None and runs_kernels(th.device(device))


def gather(
    fields: Fields, slots: Sequence[np.ndarray], device: th.device, arrays: Sequence[np.ndarray] = (),
    keys: Collection[Any] | None = None,
) -> tuple[list[Row], list[th.Tensor]]:  # fmt: skip
    """What ``fields.gather`` gives, for all keys or for some; and tensors of arrays that nothing else will use."""
    if device.type == "cuda" and device.index is None:
        device = th.device("cuda", th.cuda.current_device())
    with fields.lock:
        if decodes_there(fields, device) and fields not in _without_kernels:
            try:
                return _gather(fields, slots, arrays, keys, _OnDevice(device))
            except CompileError as error:
                _give_up(fields, error)
        return _gather(fields, slots, arrays, keys, _OnHost(device))


def _gather(
    fields: Fields, slots: Sequence[np.ndarray], arrays: Sequence[np.ndarray], keys: Collection[Any] | None,
    route: "_OnHost",
) -> tuple[list[Row], list[th.Tensor]]:  # fmt: skip
    rows: list[Row] = [{} for _ in slots]
    try:
        pending = {key: _begin(fields, key, slots, route) for key in (fields.items if keys is None else keys)}
        tensors = list(map(route.tensor, arrays))
        route.send()
    except BaseException:
        route.abandon()
        raise
    for key, finish in pending.items():
        for row, tensor in zip(rows, finish(), strict=True):
            row[key] = tensor
    return rows, tensors


def _give_up(fields: Fields, error: CompileError) -> None:
    """``decode_on`` stays as it is, since it also says whether batches are tensors."""
    _without_kernels.add(fields)
    for store, _ in filter(None, map(fields.source, fields.items)):
        store.device_decoder = None
    warnings.warn(
        f"A GPU kernel did not compile, so this buffer decodes on the host from now on. Check that the installed "
        f"packages fit sb3buf's 'cuda' extra. The cause: {error}",
        RuntimeWarning,
        stacklevel=2,
    )


def _begin(fields: Fields, key: Any, slots: Sequence[np.ndarray], route: "_OnHost") -> _Pending:
    (store, column), dtype = fields.source(key) or (None, 0), fields.items[key][1]
    # An elem_type of floats is widened on the host, for a device may change the bits of a NaN.
    exact = store is not None and (store.dtype == dtype or store.dtype.kind in "biu")
    if store and exact and (request := store.request(*slots, column=column)):
        finish = route.begin(store, request)
        return finish if store.dtype == dtype else lambda: [it.to(torch_dtype(dtype)) for it in finish()]
    return partial(list, [route.tensor(row[key]) for row in fields.gather(*slots, keys=[key])])


class _OnHost:
    def __init__(self, device: th.device) -> None:
        self.device = device

    def tensor(self, array: np.ndarray) -> th.Tensor:
        return pinned.upload(array, self.device)

    def begin(self, store: Store, request: Request) -> _Pending:
        return partial(pinned.read_on_host, store.decoder, request, self.device)

    def send(self) -> None:
        """Queue what has been held back."""

    def abandon(self) -> None:
        """Undo whatever counted on :meth:`send`."""


class _OnDevice(_OnHost):
    def __init__(self, device: th.device) -> None:
        from sb3buf.gpu._decoder import DeviceDecoder
        from sb3buf.gpu._transfer import Transfer

        super().__init__(device)
        self._transfer, self._decoder_class = Transfer(device), DeviceDecoder
        self._decoders: list[DeviceDecoder] = []

    def tensor(self, array: np.ndarray) -> th.Tensor:
        return self._transfer.tensor(array)

    def begin(self, store: Store, request: Request) -> _Pending:
        if store.device_decoder is None or store.device_decoder.device != self.device:
            store.device_decoder = self._decoder_class(self.device, store.dtype)
        self._decoders.append(store.device_decoder)
        return self._decoders[-1].begin(store, request, self._transfer)

    def send(self) -> None:
        self._transfer.send()

    def abandon(self) -> None:
        for decoder in self._decoders:
            decoder.forget()
