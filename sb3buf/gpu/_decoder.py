"""Carrying out a request on a device."""

import copy
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple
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
from sb3buf.storage.plan import Plan, Request
from sb3buf.storage.store import Store

# Each has ``decode``, for :func:`frame_kernel`, and ``work_bytes(frame, longest record)``, a multiple of 8.
_MODULES: dict[type[Codec], ModuleType] = {Raw: _raw, Edges: _edges, Tiles: _tiles, Planes: _planes}
KERNELS = {codec: frame_kernel(module.decode) for codec, module in _MODULES.items()}
_SCRATCH_BYTES = 256 << 20  # beyond this, fewer blocks are launched


class _Route:
    """What is known of a pipeline on this device."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.on_device = has_kernel(pipeline)
        self.arrangement = Arrangement(pipeline)
        self.frame = pipeline.coded
        self.frame_bytes = pipeline.coded.nbytes
        self.stack = pipeline.layout.stack
        self.codec = type(pipeline.writing_codec)
        self.canvas_bytes = 0 if pipeline.decodes_in_place else self.frame_bytes + -self.frame_bytes % 8
        self.compared: set[bool] = set()  # whether the batches that were compared with the host's needed the codec


class _Launch(NamedTuple):
    """The frames of one pipeline in one batch."""

    route: _Route
    table: th.Tensor  # the settings, and then the jobs
    settings_bytes: int
    jobs: int
    scratch_bytes: int  # for each block
    needs_codec: bool


class DeviceDecoder:
    """A store's ``device_decoder``."""

    def __init__(self, device: th.device, dtype: np.dtype) -> None:
        self.device = device
        self._dtype = torch_dtype(dtype)
        self._mirror = Mirror(device)
        self._routes: WeakKeyDictionary[Pipeline, _Route] = WeakKeyDictionary()
        self._damage = pinned_bytes(1, device).zero_()  # kernels set this, and the host reads it without waiting
        self._streams: set[th.cuda.Stream | None] = set()  # those that have had a kernel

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
        if self._damage.item():
            self._damage.numpy().fill(0)
            raise FormatError("damaged data: a record did not decode, so an earlier batch had zeros in its place")
        if transfer.stream not in self._streams:
            # Once a stream has copied pinned memory, torch does not reuse that while the stream has earlier work.
            self._damage.to(self.device, non_blocking=True)
            self._streams.add(transfer.stream)
        routes = {number: self._route(pipeline) for number, pipeline in store.pipelines.items()}
        on_host = [number for number, route in routes.items() if not route.on_device]
        self._mirror.catch_up(store.streams, on_host, transfer)
        if request.pipelines.keys() <= set(on_host):
            return partial(read_on_host, store.decoder, request, self.device)

        shape = (request.count, *store.item_shape)
        outputs = [th.empty(shape, dtype=self._dtype, device=self.device) for _ in range(request.columns)]
        launches = []
        for number in request.pipelines:
            route = routes[number]
            if not route.on_device:
                _put_from_host(store, request, number, outputs, transfer)
                continue
            plan = request.plan(number, request.count * route.stack * route.frame_bytes)
            if plan.items:
                launches.append(self._prepare(store, route, plan, outputs, transfer))
        return partial(self._decode, store, request, launches, outputs, transfer.stream)

    def _route(self, pipeline: Pipeline) -> _Route:
        return self._routes.get(pipeline) or self._routes.setdefault(pipeline, _Route(pipeline))

    def _prepare(
        self, store: Store, route: _Route, plan: Plan, outputs: list[th.Tensor], transfer: Transfer
    ) -> _Launch:
        """Add the jobs of a plan to the transfer."""
        slots = outputs[0].size(0)
        settings = route.arrangement.settings()
        table = np.empty(len(settings) + len(outputs) * slots * route.stack * JOB_COLUMNS, np.int64)
        table[: len(settings)] = settings
        count, longest = list_jobs(
            plan.steps,
            route.frame_bytes,
            route.stack,
            slots,
            store.streams.blocks.table,
            self._mirror.addresses,
            (outputs[0].data_ptr(), outputs[-1].data_ptr()),
            store.item_bytes,
            route.arrangement.frame_step,
            table[len(settings) :].reshape(-1, JOB_COLUMNS),
        )
        uploaded = transfer.tensor(table[: len(settings) + count * JOB_COLUMNS])
        scratch_bytes = route.canvas_bytes + _MODULES[route.codec].work_bytes(route.frame, longest)
        return _Launch(route, uploaded, settings.nbytes, count, scratch_bytes, plan.decoded > 0)

    def _decode(
        self,
        store: Store,
        request: Request,
        launches: list[_Launch],
        outputs: list[th.Tensor],
        stream: th.cuda.Stream | None,
    ) -> list[th.Tensor]:
        """Launch the kernels. A pipeline's first batch is also decoded on the host, and compared."""
        untried = [each for each in launches if each.needs_codec not in each.route.compared]
        # The host goes first, for it raises on damage.
        expected = store.decoder.read(request, False) if untried else None
        for each in launches:
            self._launch(each, stream)
        if expected and not _equal(outputs, expected):
            names = ", ".join(map(str, request.pipelines.values()))
            raise KernelError(f"{self.device} decoded a batch of {names} differently from the host")
        for each in untried:
            each.route.compared.add(each.needs_codec)
        return outputs

    def _launch(self, work: _Launch, stream: th.cuda.Stream | None) -> None:
        blocks = grid(work.jobs)
        scratch_address = 0
        if work.scratch_bytes:
            blocks = min(blocks, max(_SCRATCH_BYTES // work.scratch_bytes, 1))
            scratch = th.empty(blocks * work.scratch_bytes, dtype=th.uint8, device=self.device)
            scratch_address = scratch.data_ptr()
        settings = work.table.data_ptr()
        jobs = settings + work.settings_bytes
        arguments = jobs, work.jobs, settings, scratch_address, work.scratch_bytes, self._damage.data_ptr()
        launch(KERNELS[work.route.codec], stream, blocks, *arguments)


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
