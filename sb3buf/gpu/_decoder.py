"""Carrying out a request on a device."""

import copy
from collections.abc import Callable
from functools import partial
from types import ModuleType
from weakref import WeakKeyDictionary

import numpy as np
import torch as th

from sb3buf.codecs.contract import Codec, FormatError, as_bytes
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.tiles import Tiles
from sb3buf.gpu import _edges, _planes, _raw, _tiles
from sb3buf.gpu._frames import frame_kernel
from sb3buf.gpu._jobs import JOB_COLUMNS, Arrangement, list_jobs
from sb3buf.gpu._mirror import Mirror
from sb3buf.gpu._runtime import grid, launch
from sb3buf.gpu._transfer import Transfer
from sb3buf.gpu.pinned import pinned_bytes, read_on_host
from sb3buf.gpu.support import KernelError, has_kernel, torch_dtype
from sb3buf.storage.plan import Request
from sb3buf.storage.store import Store

# Each has ``decode``, for :func:`frame_kernel`, and ``work_bytes(frame, longest record)``, a multiple of 8.
_MODULES: dict[type[Codec], ModuleType] = {Raw: _raw, Edges: _edges, Tiles: _tiles, Planes: _planes}
KERNELS = {codec: frame_kernel(module.decode) for codec, module in _MODULES.items()}
_SCRATCH_BYTES = 256 << 20  # beyond this, the frames take turns in several launches


class _Route:
    """What is known of a pipeline on this device."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.on_device, self.arrangement = has_kernel(pipeline), Arrangement(pipeline)
        self.compared: set[bool] = set()  # whether the batches that were compared with the host's needed the codec


class DeviceDecoder:
    """A store's ``device_decoder``."""

    def __init__(self, device: th.device, dtype: np.dtype) -> None:
        self.device, self._dtype = device, torch_dtype(dtype)
        self._mirror = Mirror(device)
        self._routes: WeakKeyDictionary[Pipeline, _Route] = WeakKeyDictionary()
        with th.inference_mode(False):  # or they could not be written to outside it
            self._damage = th.empty(1, dtype=th.uint8, device=device).zero_()  # kernels set this
            self._damage_seen = pinned_bytes(1, device).zero_()  # and it is copied here behind them

    @property
    def nbytes(self) -> int:
        return self._mirror.nbytes

    def forget(self) -> None:
        """Free the mirror. The next read makes a new one."""
        self._mirror = Mirror(self.device)

    def begin(self, store: Store, request: Request, transfer: Transfer) -> Callable[[], list[th.Tensor]]:
        """Add a read's needs to a transfer. Once that is sent, the function returned gives a tensor for each column.

        Call :meth:`forget` if the transfer is not sent.
        """
        self._raise_if_damaged()
        routes = {number: self._route(pipeline) for number, pipeline in store.pipelines.items()}
        on_host = [number for number, route in routes.items() if not route.on_device]
        self._mirror.catch_up(store.streams, on_host, transfer)
        if request.pipelines.keys() <= set(on_host):
            return partial(read_on_host, store.decoder, request, self.device)

        shape = (request.count, *store.item_shape)
        outputs = [th.empty(shape, dtype=self._dtype, device=self.device) for _ in range(request.columns)]
        addresses = np.array([it.data_ptr() for it in outputs], np.int64)
        launches, untried = [], []
        for number, pipeline in request.pipelines.items():
            if number in on_host:
                _put_from_host(store, request, number, outputs, transfer)
                continue
            plan = request.plan(number, request.count * pipeline.layout.stack * pipeline.coded.nbytes)
            if plan.items:
                launches.append(self._prepare(store, pipeline, plan.steps, request.count, addresses, transfer))
                if bool(plan.decoded) not in routes[number].compared:
                    untried.append((routes[number], bool(plan.decoded)))

        def finish() -> list[th.Tensor]:
            expected = store.decoder.read(request, False) if untried else None  # first, for it raises on damage
            for each in launches:
                each()
            if expected and not _equal(outputs, expected):
                names = ", ".join(map(str, request.pipelines.values()))
                raise KernelError(f"{self.device} decoded a batch of {names} differently from the host")
            self._damage_seen.copy_(self._damage, non_blocking=True)
            for route, decoded in untried:
                route.compared.add(decoded)
            return outputs

        return finish

    def _route(self, pipeline: Pipeline) -> _Route:
        return self._routes.get(pipeline) or self._routes.setdefault(pipeline, _Route(pipeline))

    def _prepare(
        self, store: Store, pipeline: Pipeline, steps: np.ndarray, slots: int, outputs: np.ndarray, transfer: Transfer
    ) -> Callable[[], None]:
        arrangement, frame, stack = self._route(pipeline).arrangement, pipeline.coded, pipeline.layout.stack
        settings = arrangement.settings()
        table = np.empty(len(settings) + len(outputs) * slots * stack * JOB_COLUMNS, np.int64)
        table[: len(settings)] = settings
        count, longest = list_jobs(
            steps, frame.nbytes, stack, slots, store.streams.blocks.table, self._mirror.addresses, outputs,
            store.item_bytes, arrangement.frame_step, table[len(settings) :].reshape(-1, JOB_COLUMNS),
        )  # fmt: skip
        uploaded = transfer.tensor(table[: len(settings) + count * JOB_COLUMNS])
        codec = type(pipeline.writing_codec)
        canvas = 0 if pipeline.decodes_in_place else frame.nbytes + -frame.nbytes % 8
        stride = canvas + _MODULES[codec].work_bytes(frame, longest)

        def run() -> None:
            room = max(_SCRATCH_BYTES // max(stride, 1), 1)
            at_once = count if room >= min(grid(count), count) else room
            scratch = th.empty(min(grid(at_once), at_once) * stride, dtype=th.uint8, device=self.device)
            address = uploaded.data_ptr()
            for first in range(0, count, at_once):
                jobs, number = address + settings.nbytes + 8 * JOB_COLUMNS * first, min(at_once, count - first)
                arguments = jobs, number, address, scratch.data_ptr(), stride, self._damage.data_ptr()
                launch(KERNELS[codec], self.device, grid(number), *arguments)

        return run

    def _raise_if_damaged(self) -> None:
        if self._damage_seen.item():
            self._damage.zero_()
            self._damage_seen.zero_()
            raise FormatError("damaged data: a record did not decode, so an earlier batch had zeros in its place")


def _equal(tensors: list[th.Tensor], arrays: list[np.ndarray]) -> bool:
    """The one place where the host waits for the device."""
    return all(map(np.array_equal, (as_bytes(it.cpu().numpy()) for it in tensors), map(as_bytes, arrays)))


def _put_from_host(store: Store, request: Request, number: int, outputs: list[th.Tensor], transfer: Transfer) -> None:
    """Decode the items of one pipeline on the host, for the transfer to put among the others."""
    alone = copy.copy(request)
    alone.pipelines = {number: request.pipelines[number]}
    columns = store.decoder.read(alone, True)
    for part, slot in np.argwhere(request.has(number, slice(None))).tolist():
        transfer.put(outputs[part], slot * store.item_bytes, as_bytes(columns[part][slot : slot + 1]))
