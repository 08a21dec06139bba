"""Carrying out a request on the host's processors."""

import math
from itertools import pairwise

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.tables import carry_out_plain
from sb3buf.codecs.contract import Batch
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.storage import _threads
from sb3buf.storage.blocks import Blocks
from sb3buf.storage.paging import Pager
from sb3buf.storage.plan import Request
from sb3buf.storage.pool import ALIGNMENT, Pool, allocate

_THREADED_BYTES = 4 << 20
_ITEM_BYTES = 4096  # however small an item is, it takes about as long as this much more output
_LONG_RECORD = 2048
_CALL_BYTES = 32 << 10  # copying this much takes about as long as a call of join
_PIECE_BYTES = 1 << 19  # what is decoded before the transforms are undone, so that it is still cached


class HostDecoder:
    """A store's ``decoder``."""

    def __init__(self, item_shape: tuple[int, ...], dtype: np.dtype, slots: int) -> None:
        self._shape, self._dtype, self._slots = item_shape, dtype, slots
        self._item_bytes = math.prod(item_shape) * dtype.itemsize
        self._pool, self._pager = Pool(), Pager()

    @property
    def nbytes(self) -> int:
        """The memory of recent batches, which is kept for the next ones."""
        return self._pool.nbytes

    def free_batches(self) -> None:
        self._pool = Pool()

    def read(self, request: Request, reuse: bool) -> list[np.ndarray]:
        """An array of (slots, *item_shape) for each column. ``reuse`` takes them from the pool."""
        size = self.output_bytes(request)
        return self.read_into(request, self._pool.take(size) if reuse else allocate(size))

    def output_bytes(self, request: Request) -> int:
        """The memory that a read takes, in equal shares for its columns."""
        return request.columns * -(-request.count * self._item_bytes // ALIGNMENT) * ALIGNMENT

    def read_into(self, request: Request, out: np.ndarray) -> list[np.ndarray]:
        size, shape = self.output_bytes(request), (request.count, *self._shape)
        stride, paged = size // request.columns, request.blocks.disk_bytes
        if paged:
            self._pager.before(request)
        for number, pipeline in request.pipelines.items():
            threaded = _threads.THREADS > 1 and self._worth_threads(pipeline, request, size)
            if pipeline.decodes_in_place:
                _fill_in_place(request, number, out, stride, threaded)
            else:
                self._fill_in_pieces(request, number, out, stride, threaded)
        if paged:
            self._pager.after()
        return [np.ndarray(shape, self._dtype, out, part * stride) for part in range(request.columns)]

    def _worth_threads(self, pipeline: Pipeline, request: Request, output_bytes: int) -> bool:
        if pipeline.codec.traits.releases_gil:
            work = output_bytes + _ITEM_BYTES * request.columns * request.count
            return work >= _THREADED_BYTES and pipeline.codec.traits.thread_safe
        # Threads that make a short call for each frame only queue for the GIL.
        heavy = 8 * output_bytes >= _THREADED_BYTES and request.blocks.nbytes >= _LONG_RECORD * self._slots
        return heavy and pipeline.codec.traits.thread_safe

    def _fill_in_pieces(self, request: Request, number: int, out: np.ndarray, stride: int, threaded: bool) -> None:
        pipeline, count, columns = request.pipelines[number], request.count, request.columns
        coded = pipeline.layout.stack * pipeline.coded.nbytes
        step = math.ceil(count / (2 * _threads.THREADS)) if threaded else count
        step = min(step, max(_PIECE_BYTES // (coded * columns), 1))
        items = np.ndarray((columns, count, self._item_bytes), np.uint8, out, 0, (stride, self._item_bytes, 1))

        def fill(first: int) -> None:
            piece, length = slice(first, first + step), min(step, count - first)
            plan, frames = request.plan(number, length * coded, piece), np.empty((columns, length, coded), np.uint8)
            _carry_out(pipeline, plan.steps, request.blocks, frames.reshape(-1), plan.decoded)
            for part in range(columns if plan.items else 0):
                if plan.items == columns * length:
                    pipeline.join(frames[part].ravel(), items[part, piece].ravel())
                else:
                    _join_some(pipeline, frames[part], request.has(number, piece)[part], items[part, piece])

        _threads.share(fill, range(0, count, step), threaded)


def _fill_in_place(request: Request, number: int, out: np.ndarray, stride: int, threaded: bool) -> None:
    pipeline, (steps, items, decoded) = request.pipelines[number], request.plan(number, stride)
    if not threaded or 4 * items <= request.columns * request.count:
        _carry_out(pipeline, steps, request.blocks, out, decoded)
        return
    bounds = [*request.first_steps(_threads.tapering(request.count)[:-1]), len(steps)]
    pieces = [steps[first:end] for first, end in pairwise(bounds) if first < end]
    _threads.share(lambda piece: _carry_out(pipeline, piece, request.blocks, out, decoded), pieces, len(pieces) > 1)


def _carry_out(pipeline: Pipeline, steps: np.ndarray, blocks: Blocks, out: np.ndarray, decoded: int) -> None:
    batch = Batch(pipeline.coded, steps, blocks.table, blocks.arrays, out)
    if decoded:
        pipeline.codec.decode_batch(batch)
    if not batch.finished:
        _finish(steps, blocks.table, out)


@kernel
def _finish(steps: np.ndarray, blocks: np.ndarray, out: np.ndarray) -> None:
    for step in range(len(steps)):
        carry_out_plain(steps, step, blocks, out)


def _join_some(pipeline: Pipeline, frames: np.ndarray, marked: np.ndarray, out: np.ndarray) -> None:
    """Join the marked items: a stretch at a time, unless copying them together is cheaper than the calls."""
    stretches = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).tolist()
    if len(stretches) * _CALL_BYTES <= marked.sum() * out[0].nbytes:
        for first, end in stretches:
            pipeline.join(frames[first:end].ravel(), out[first:end].ravel())
    else:
        joined = np.empty((marked.sum(), out.shape[1]), np.uint8)
        pipeline.join(frames[marked].ravel(), joined.ravel())
        out[marked] = joined
