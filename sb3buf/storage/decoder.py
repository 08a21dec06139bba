"""Carrying out a request on the host's processors."""

import math
import threading
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import carry_out_plain
from sb3buf._kernels.team import Team, share
from sb3buf.codecs.contract import Batch
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.storage import _threads
from sb3buf.storage.blocks import Blocks
from sb3buf.storage.paging import Pager
from sb3buf.storage.plan import Request
from sb3buf.storage.pool import ALIGNMENT, Pool, allocate
from sb3buf.storage.pool import is_decoded as is_decoded

_THREADED_BYTES = 4 << 20
_TEAM_BYTES = 256 << 10  # a borrowed team is awake already, so it pays much sooner
_ITEM_BYTES = 4096  # however small an item is, it takes about as long as this much more output
_LONG_RECORD = 2048
_CALL_BYTES = 32 << 10  # copying this much takes about as long as a call of join
_PIECE_BYTES = 1 << 19  # what is decoded before the transforms are undone, so that it is still cached


class _Borrowed(threading.local):
    team = 0  # the address that starts an OpenMP team which this thread's reads may use
    helpers: Any = None  # the same threads, for work in Python
    is_awake = False  # whether a read has started those threads


borrowed = _Borrowed()


class HostDecoder:
    """A store's ``decoder``."""

    def __init__(self, item_shape: tuple[int, ...], dtype: np.dtype, slots: int) -> None:
        self._shape, self._dtype, self._slots = item_shape, dtype, slots
        self._item_bytes = math.prod(item_shape) * dtype.itemsize
        self._pool, self._pager = Pool(), Pager()
        self.ahead: tuple[bytes, list[np.ndarray]] | None = None  # the identity of an expected read, and its result

    @property
    def nbytes(self) -> int:
        """The memory of recent batches, which is kept for the next ones."""
        return self._pool.nbytes

    def free_batches(self) -> None:
        self._pool, self.ahead = Pool(), None

    def read(self, request: Request, reuse: bool) -> list[np.ndarray]:
        """An array of (slots, *item_shape) for each column. ``reuse`` takes them from the pool."""
        if self.ahead:
            columns = self.take_ahead(request)
            if columns is not None:
                return columns
        size = self.output_bytes(request)
        return self.read_into(request, self._pool.take(size) if reuse else allocate(size))

    def read_ahead(self, request: Request) -> None:
        """Decode now, and keep the result for an identical request."""
        self.ahead = None
        columns = self.read(request, reuse=True)
        self.ahead = request.identity(), columns

    def take_ahead(self, request: Request) -> list[np.ndarray] | None:
        """What :meth:`read_ahead` has decoded for such a request, or None. It is given only once."""
        ahead = self.ahead
        if not ahead or request.columns > 1 or ahead[0] != request.identity():
            return None
        self.ahead = None
        return ahead[1]

    def column_bytes(self, count: int) -> int:
        return -(-count * self._item_bytes // ALIGNMENT) * ALIGNMENT

    def output_bytes(self, request: Request) -> int:
        """The memory that a read takes, in equal shares for its columns."""
        return request.columns * self.column_bytes(request.count)

    def read_into(self, request: Request, out: np.ndarray) -> list[np.ndarray]:
        stride, paged = self.column_bytes(request.count), request.blocks.disk_bytes
        size = stride * request.columns
        if paged:
            self._pager.before(request)
        for number, pipeline in request.pipelines.items():
            if not pipeline.decodes_in_place:
                self._fill_in_pieces(request, number, out, stride, self._worth_threads(pipeline, request, size))
            elif borrowed.team and _threads.THREADS > 1 and size >= _TEAM_BYTES and pipeline.codec._shares_calls:
                borrowed.is_awake = True
                _fill_as_team(request, number, out, stride, borrowed.team)
            else:
                _fill_in_place(request, number, out, stride, self._worth_threads(pipeline, request, size))
        if paged:
            self._pager.after()
        shape = (request.count, *self._shape)
        return [np.ndarray(shape, self._dtype, out, part * stride) for part in range(request.columns)]

    def _worth_threads(self, pipeline: Pipeline, request: Request, output_bytes: int) -> bool:
        if _threads.THREADS == 1:
            return False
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

        _threads.share(fill, range(0, count, step), threaded, borrowed.helpers)


def _fill_in_place(request: Request, number: int, out: np.ndarray, stride: int, threaded: bool) -> None:
    pipeline, (steps, items, decoded) = request.pipelines[number], request.plan(number, stride)
    if not threaded or 4 * items <= request.columns * request.count:
        _carry_out(pipeline, steps, request.blocks, out, decoded)
        return
    pieces = [steps[first:end] for first, end in pairwise(_bounds(request, steps)) if first < end]
    work = partial(_carry_out, pipeline, blocks=request.blocks, out=out, decoded=decoded)
    _threads.share(work, pieces, len(pieces) > 1, borrowed.helpers)


def _fill_as_team(request: Request, number: int, out: np.ndarray, stride: int, start: int) -> None:
    steps, _, decoded = request.plan(number, stride)
    team = Team(_bounds(request, steps), start, _threads.THREADS)
    _carry_out(request.pipelines[number], steps, request.blocks, out, decoded, team)


def _bounds(request: Request, steps: np.ndarray) -> list[int]:
    """Those of the pieces that threads take of the latest plan."""
    return [*request.first_steps(_threads.tapering(request.count, _threads.THREADS)), len(steps)]


def _carry_out(
    pipeline: Pipeline, steps: np.ndarray, blocks: Blocks, out: np.ndarray, decoded: int, team: Team | None = None
) -> None:
    batch = Batch(pipeline.coded, steps, blocks.table, blocks.arrays, out, _team=team)
    if decoded:
        pipeline.codec.decode_batch(batch)
    if not batch.finished:
        batch._share(_finish, 0, 0)


@helper
def _plain_steps(steps: np.ndarray, blocks: np.ndarray, out: np.ndarray, _scratch: np.ndarray, _settings: int) -> bool:
    for step in range(len(steps)):
        carry_out_plain(steps, step, blocks, out)
    return True


@kernel
def _finish(
    steps: np.ndarray, blocks: np.ndarray, out: np.ndarray, team: np.ndarray, scratch: np.ndarray, settings: int
) -> bool:
    return share(_plain_steps, steps, blocks, out, team, scratch, settings)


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
