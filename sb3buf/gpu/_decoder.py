"""Carrying out a store's request on a device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch as th

from sb3buf.codecs.contract import FormatError, as_bytes
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.tiles import Tiles
from sb3buf.gpu import _edges, _planes, _tiles
from sb3buf.gpu._frames import decode_raw, frame_kernel
from sb3buf.gpu._jobs import JOB_COLUMNS, Route, list_jobs
from sb3buf.gpu._mirror import Mirror
from sb3buf.gpu._runtime import MOST_BLOCKS, Stream, launch
from sb3buf.gpu._transfer import Transfer, pinned_bytes
from sb3buf.gpu.support import KernelError, torch_dtype
from sb3buf.storage.plan import Plan, Request
from sb3buf.storage.store import Store

Columns = list[th.Tensor]  # a batch of items for each column

KERNELS: dict[type, Callable] = {
    Raw: frame_kernel(decode_raw),
    Edges: frame_kernel(_edges.decode),
    Tiles: frame_kernel(_tiles.decode),
    Planes: frame_kernel(_planes.decode),
}
_WORK_BYTES = {Edges: _edges.work_bytes, Planes: _planes.work_bytes}  # for each block; a multiple of 8
_SCRATCH_BYTES = 256 << 20  # beyond this, fewer blocks are launched


class _Launch(NamedTuple):
    """The frames of one pipeline in one batch."""

    route: Route
    table: th.Tensor  # the settings, and then the jobs
    settings_bytes: int
    jobs: int
    scratch_bytes: int  # for each block
    needs_codec: bool


class DeviceDecoder:
    """A store's ``device_decoder``."""

    def __init__(self, device: th.device) -> None:
        self.device = device
        self._mirror = Mirror()
        self._routes: WeakKeyDictionary[Pipeline, Route] = WeakKeyDictionary()
        self._damage = pinned_bytes(1, device).zero_()  # kernels set this, and the host reads it without waiting
        self._streams: set[Stream] = set()  # those that have had a kernel

    @property
    def nbytes(self) -> int:
        return self._mirror.nbytes

    def forget(self) -> None:
        """Free the mirror. The next read makes a new one."""
        self._mirror = Mirror()

    def begin(self, store: Store, request: Request, transfer: Transfer) -> Callable[[], Columns]:
        """Add what a read needs to a transfer. Once that is sent, the function returned gives the batch.

        Call :meth:`forget` if the transfer is not sent.
        """
        if self._damage.item():
            self._damage.numpy().fill(0)
            raise FormatError("damaged data: a record did not decode, so an earlier batch had zeros in its place")
        if transfer.stream not in self._streams:
            # Once a stream has copied pinned memory, torch does not reuse that while the stream has earlier work.
            self._damage.to(self.device, non_blocking=True)
            self._streams.add(transfer.stream)

        on_host = []
        for number, pipeline in store.pipelines.items():
            if pipeline not in self._routes:
                self._routes[pipeline] = Route(pipeline)
            if not self._routes[pipeline].on_device:
                on_host.append(number)
        self._mirror.catch_up(store.streams, on_host, transfer)
        if request.pipelines.keys() <= set(on_host):
            return partial(self._read_on_host, store, request)

        shape = (request.count, *store.item_shape)
        outputs = [th.empty(shape, dtype=torch_dtype(store.dtype), device=self.device) for _ in range(request.columns)]
        launches = []
        for number, pipeline in request.pipelines.items():
            if number in on_host:
                _put_from_host(store, request, number, outputs, transfer)
                continue
            item_bytes = pipeline.layout.stack * pipeline.coded.nbytes
            plan = request.plan(number, request.count * item_bytes, item_bytes)
            if plan.items:
                launches.append(self._prepare(store, pipeline, plan, outputs, transfer))
        return partial(self._decode, store, request, launches, outputs, transfer.stream)

    def _read_on_host(self, store: Store, request: Request) -> Columns:
        """Decode straight into pinned memory, and upload that."""
        stride = store.decoder.column_bytes(request.count)
        memory = pinned_bytes(request.columns * stride, self.device)
        store.decoder.decode(request.slots, request.column, (memory.numpy(), stride, store.item_bytes))
        tensors = []
        for start in range(0, request.columns * stride, stride):
            pinned = memory[start : start + request.count * store.item_bytes].view(torch_dtype(store.dtype))
            tensors.append(pinned.view(request.count, *store.item_shape).to(self.device, non_blocking=True))
        return tensors

    def _prepare(self, store: Store, pipeline: Pipeline, plan: Plan, outputs: Columns, transfer: Transfer) -> _Launch:
        """Add the jobs of a plan to the transfer."""
        route = self._routes[pipeline]
        frame = pipeline.coded
        stack = pipeline.layout.stack
        slots = len(outputs[0])
        settings = route.settings()
        table = np.empty(len(settings) + len(outputs) * slots * stack * JOB_COLUMNS, np.int64)
        table[: len(settings)] = settings
        jobs = table[len(settings) :].reshape(-1, JOB_COLUMNS)
        count, longest_record = list_jobs(
            plan.steps,
            frame.nbytes,
            stack,
            slots,
            store.streams.blocks.table,
            self._mirror.addresses,
            (outputs[0].data_ptr(), outputs[-1].data_ptr()),
            store.item_bytes,
            route.frame_step,
            jobs,
        )
        uploaded = transfer.tensor(table[: len(settings) + count * JOB_COLUMNS])

        scratch_bytes = 0
        if not pipeline.decodes_in_place:
            scratch_bytes += frame.nbytes + -frame.nbytes % 8  # a canvas
        if route.codec in _WORK_BYTES:
            scratch_bytes += _WORK_BYTES[route.codec](frame, longest_record)
        return _Launch(route, uploaded, settings.nbytes, count, scratch_bytes, plan.needs_codec)

    def _decode(
        self, store: Store, request: Request, launches: list[_Launch], outputs: Columns, stream: Stream
    ) -> Columns:
        """Launch the kernels. A pipeline's first batch is also decoded on the host, and compared."""
        untried = [work for work in launches if work.needs_codec not in work.route.compared]
        expected = []
        if untried:  # the host goes first, for it raises on damage
            expected = store.decoder.read(request.slots, request.column)
        for work in launches:
            self._launch(work, stream)

        for tensor, array in zip(outputs, expected, strict=False):
            if tensor.cpu().numpy().tobytes() != array.tobytes():  # the one place where the host waits for the device
                names = ", ".join(map(str, request.pipelines.values()))
                raise KernelError(f"{self.device} decoded a batch of {names} differently from the host")
        for work in untried:
            work.route.compared.add(work.needs_codec)
        return outputs

    def _launch(self, work: _Launch, stream: Stream) -> None:
        blocks = min(work.jobs, MOST_BLOCKS)
        scratch_address = 0
        if work.scratch_bytes:
            blocks = min(blocks, max(_SCRATCH_BYTES // work.scratch_bytes, 1))
            scratch = th.empty(blocks * work.scratch_bytes, dtype=th.uint8, device=self.device)
            scratch_address = scratch.data_ptr()
        settings = work.table.data_ptr()
        jobs = settings + work.settings_bytes
        arguments = jobs, work.jobs, settings, scratch_address, work.scratch_bytes, self._damage.data_ptr()
        launch(KERNELS[work.route.codec], stream, blocks, *arguments)


def _put_from_host(store: Store, request: Request, number: int, outputs: Columns, transfer: Transfer) -> None:
    """Decode the items of one pipeline on the host, for the transfer to put among the others."""
    for column, has_pipeline in enumerate(request.has(number)):
        [items] = store.decoder.read([request.slots[column][has_pipeline]], request.column + column, reuse=True)
        for position, item in zip(np.flatnonzero(has_pipeline).tolist(), items, strict=True):
            transfer.put(outputs[column], position * store.item_bytes, as_bytes(item))
