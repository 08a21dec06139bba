"""Reading items on the host's processors.

:meth:`HostDecoder.decode` leads from slots to pixels, by one compiled call for each pipeline that the items have. Only
a codec that is no kernel needs Python in between. Around that are a pool of memory for the output, and a pager for
frames that lie in files.
"""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sb3buf._kernels.calls import Program
from sb3buf._kernels.jit import Bytes, Table
from sb3buf._kernels.tables import (
    ADDRESS,
    DECODE,
    SIZE,
    STEP_BLOCK,
    STEP_COLUMNS,
    STEP_CONTEXT,
    STEP_OPERATION,
    STEP_START,
    STEP_STOP,
)
from sb3buf._kernels.team import NO_TEAM, Team
from sb3buf._kernels.words import CACHE_LINE
from sb3buf.codecs.contract import Batch
from sb3buf.codecs.kernel_codec import damaged_record
from sb3buf.codecs.raw import copy_steps
from sb3buf.io.mapping import announce
from sb3buf.storage import _threads
from sb3buf.storage._reading import COUNTERS, ITEM_COLUMNS, Memory, Place, read_items
from sb3buf.storage.plan import Request, tables_of
from sb3buf.storage.references import Index, Items
from sb3buf.storage.writer import Writer

if sys.platform != "win32":
    import resource

Decode = Callable[[Sequence[Table], int, Place], None]  # as HostDecoder.decode

_ALIGNMENT = 64  # as torch aligns its own tensors; BLAS may round differently otherwise
_MOST_POOLED_ARRAYS = 12
_MOST_POOLED_BYTES = 256 << 20

_THREADED_BYTES = 4 << 20  # the output from which helpers pay
_TEAM_BYTES = 256 << 10  # a borrowed team is awake already, so it pays much sooner
_ITEM_BYTES = 4096  # however small an item is, it takes about as long as this much more output
_LONG_RECORD = 2048

# A piece is the slots that a thread takes at a time. Where they go through stages, their frames must stay cached.
_LONGEST_PIECE = 64
_PIECE_BYTES = 64 << 10
_PYTHON_PIECE_BYTES = 512 << 10

# Between the working memory of two threads. With less, one's prefetching takes the lines that the other writes to, and
# `planes` gains almost nothing from a second thread.
_SCRATCH_GAP = 32 << 10

_QUIET_READS = 8  # after this many in a row have not needed the disk, announcing would only cost time
_OVERREAD = 128  # kernels copy in blocks


class _Borrowed(threading.local):
    """The threads that torch lends to this thread's reads. See ``buffers/sb3/_torch_threads.py``."""

    team: Team = NO_TEAM  # for a kernel
    helpers: _threads.Helpers | None = None  # the same threads, for work in Python
    is_awake = False  # whether a read has started them


borrowed = _Borrowed()


class HostDecoder:
    """Reads the items of one store. Hold the store's lock.

    Each method takes ``slots`` as an array for each of one or two columns, from ``column`` on.
    """

    def __init__(self, index: Index, writer: Writer, item_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.item_shape = item_shape
        self.item_bytes = math.prod(item_shape) * dtype.itemsize
        self.ahead: tuple[Table, list[Items]] | None = None  # the slots of an expected read, and its result
        self._index = index
        self._writer = writer
        self._dtype = dtype
        self._pool: list[Bytes] = []
        self._quiet_reads = 0  # those in a row that have not needed the disk

    @property
    def nbytes(self) -> int:
        """The memory of recent batches, which is kept for the next ones."""
        return sum(memory.size for memory in self._pool)

    def free_batches(self) -> None:
        self._pool = []
        self.ahead = None

    def column_bytes(self, count: int) -> int:
        """The memory that so many items take, rounded up so that the next column is aligned."""
        return -(-count * self.item_bytes // _ALIGNMENT) * _ALIGNMENT

    def read(
        self, slots: Sequence[Table], column: int = 0, reuse: bool = False, decode: Decode | None = None
    ) -> list[Items]:
        """An array of (n, *item_shape) for each column.

        :param reuse: take their memory from the pool.
        :param decode: takes the place of :meth:`decode`, for items that lie in groups.
        """
        count = len(slots[0])
        stride = self.column_bytes(count)
        out = self._memory(len(slots) * stride, reuse)
        if count:
            (decode or self.decode)(slots, column, (out, stride, self.item_bytes))
        shape = (count, *self.item_shape)
        first = np.ndarray(shape, self._dtype, out)
        if len(slots) == 1:
            return [first]
        return [first, np.ndarray(shape, self._dtype, out, stride)]

    def request(self, slots: Sequence[Table], column: int) -> Request:
        return Request(self._index, self._writer.pipelines, slots, column)

    def decode(self, slots: Sequence[Table], column: int, place: Place, alone: bool = False) -> None:
        """Fill a place. If its items lie further apart than they need, their frames are spread, and the gaps stay.

        :param alone: use no other thread.
        """
        pipelines = self._writer.pipelines
        if not pipelines:  # nothing has been written
            place[0].fill(0)
            return
        is_on_disk = self._index.streams.blocks.disk_bytes > 0
        if is_on_disk:
            disk_reads = _count_disk_reads()
            if self._quiet_reads < _QUIET_READS:
                announce_bytes(self.request(slots, column))

        missing = len(slots) * len(slots[0])
        for number in reversed(pipelines):  # the newest has most of the items, as a rule
            if not missing:
                break
            work = 0 if alone or _threads.THREADS == 1 else missing * (self.item_bytes + _ITEM_BYTES)
            if pipelines[number].program.decode:
                missing -= self._decode_by_kernel(slots, column, number, place, work)
            else:
                missing -= self._decode_by_python(self.request(slots, column), number, place, work)

        if is_on_disk:
            self._quiet_reads += 1
            if _count_disk_reads() > disk_reads:
                self._quiet_reads = 0

    def _decode_by_kernel(self, slots: Sequence[Table], column: int, number: int, place: Place, work: int) -> int:
        """Decode the items of one pipeline, and return how many there were.

        :param work: what there is to share among threads, in bytes of output.
        """
        pipelines = self._writer.pipelines
        program = pipelines[number].program
        team = borrowed.team if work >= _TEAM_BYTES else NO_TEAM
        is_shared = team is not NO_TEAM or work >= _THREADED_BYTES
        seats = _threads.THREADS if is_shared else 1
        memory = _working_memory(program, seats, len(slots[0]), len(slots))
        wanted = slots[0], slots[-1], column
        arguments = tables_of(self._index), wanted, number, next(reversed(pipelines)), program, place, memory, team
        if team is not NO_TEAM:
            borrowed.is_awake = True
        elif is_shared:  # the call below then finds the work done
            _threads.run_pieces(partial(read_items, *arguments), range(seats), threaded=True)
        filled: int = read_items(*arguments, 0)
        if filled < 0:
            raise damaged_record(pipelines[number].codec)
        return filled

    def _decode_by_python(self, request: Request, number: int, place: Place, work: int) -> int:
        """As :meth:`_decode_by_kernel`, for a codec that only has ``decode_batch``."""
        pipeline = request.pipelines.get(number)
        if not pipeline:
            return 0
        out, column_stride, item_stride = place
        coded_bytes = pipeline.layout.stack * pipeline.coded.nbytes
        blocks = request.blocks

        def decode_piece(piece: slice) -> None:
            target = out[piece.start * item_stride :], column_stride, item_stride
            canvas, *strides = target
            if not pipeline.decodes_in_place:
                column_bytes = (piece.stop - piece.start) * coded_bytes
                canvas = np.empty(request.columns * column_bytes, np.uint8)
                strides = [column_bytes, coded_bytes]
            plan = request.plan(number, strides[0], strides[1], piece)
            if plan.needs_codec:
                pipeline.codec.decode_batch(Batch(pipeline.coded, plan.steps, blocks.table, blocks.arrays, canvas))
            copy_steps(plan.steps, blocks.table, canvas, canvas, pipeline.program.settings)
            if not pipeline.decodes_in_place:
                request.join(number, canvas, target, piece)

        traits = pipeline.codec.traits
        is_threaded = traits.thread_safe and work >= _THREADED_BYTES
        # Threads that make a short call for each frame only queue for the GIL.
        if traits.thread_safe and not traits.releases_gil:
            has_long_records = blocks.nbytes >= _LONG_RECORD * len(self._index.by_slot)
            is_threaded = has_long_records and 8 * work >= _THREADED_BYTES
        length = request.count
        if not pipeline.decodes_in_place:
            length = max(_PYTHON_PIECE_BYTES // (request.columns * coded_bytes), 1)
        in_pieces(decode_piece, request.count, length, is_threaded)
        return int(np.count_nonzero(request.has(number)))

    def _memory(self, size: int, reuse: bool) -> Bytes:
        """Room for a read. With ``reuse``, it is memory that nothing refers to any more, since fresh pages are slow."""
        if not reuse:
            return _allocate(size)
        pool = self._pool
        for number in range(len(pool)):
            if size <= pool[number].size <= 4 * size and _count_references(pool, number) == _UNUSED:
                return pool[number]
        memory = _allocate(size)
        pool.append(memory)
        while len(pool) > _MOST_POOLED_ARRAYS or self.nbytes > _MOST_POOLED_BYTES:
            del pool[0]
        return memory


def in_pieces(work: Callable[[slice], None], count: int, length: int, is_threaded: bool) -> None:
    """Call ``work`` on pieces of some slots, each of at most this length."""
    if is_threaded:
        length = min(length, math.ceil(count / (3 * _threads.THREADS)))
    pieces = [slice(first, min(first + length, count)) for first in range(0, count, length)]
    _threads.run_pieces(work, pieces, is_threaded, borrowed.helpers)


def _working_memory(program: Program, seats: int, count: int, columns: int) -> Memory:
    """Room for each of some threads to decode a piece of ``count`` slots."""
    length = min(count, _LONGEST_PIECE)
    scratch_bytes = CACHE_LINE + program.scratch_bytes
    if seats > 1:
        scratch_bytes += _SCRATCH_GAP
    if len(program.stages):
        slot_bytes = columns * program.stack * program.frame_bytes
        length = min(length, max(_PIECE_BYTES // slot_bytes, 1))
        scratch_bytes += program.spare_bytes + length * slot_bytes
    items = np.empty((seats, length, columns, ITEM_COLUMNS), np.int64)
    steps = np.empty((seats, length * columns * program.stack, STEP_COLUMNS), np.int64)
    return np.zeros((seats, COUNTERS), np.int64), items, steps, np.empty((seats, scratch_bytes), np.uint8)


# Memory for the output


class _Owner(np.ndarray):
    """What owns aligned memory. Views of that refer to it and not to this, for NumPy stops at a change of type."""


def _allocate(size: int) -> Bytes:
    owner = _Owner(size + _ALIGNMENT, np.uint8)
    return np.ndarray(size, np.uint8, owner, -owner.ctypes.data % _ALIGNMENT)


def is_decoded(array: np.ndarray) -> bool:
    """Whether ``array`` came out of a store, so that nothing else will write to it."""
    return type(getattr(array.base, "base", None)) is _Owner


def _count_references(pool: list[Bytes], number: int) -> int:
    return sys.getrefcount(pool[number])


_UNUSED = _count_references([_allocate(0)], 0)  # the count for memory that only its pool refers to


# Frames on disk


def announce_bytes(request: Request) -> None:
    """Tell the system which bytes of mapped files a read will touch, so that it fetches them all at once.

    A page that is touched without notice stalls the read, and drags hundreds of its neighbours in. Each kind of bytes
    is found only through the kind before it, so there are three rounds: entries, records, and parts of contexts.
    """
    blocks = request.blocks

    def fetch(numbers: Table, starts: Table, stops: Table) -> None:
        addresses = blocks.table[numbers, ADDRESS]
        sizes = blocks.table[numbers, SIZE]
        is_wanted = (blocks.files[numbers] != 0) & (starts < sizes)
        starts = addresses + np.maximum(starts, 0)
        stops = addresses + np.minimum(stops, sizes)
        announce(starts[is_wanted], stops[is_wanted])

    fetch(*request.entry_ranges())
    for number, pipeline in request.pipelines.items():
        steps = request.plan(number, 0, 0).steps
        fetch(steps[:, STEP_BLOCK], steps[:, STEP_START], steps[:, STEP_STOP] + _OVERREAD)
        has_context_on_disk = blocks.files[steps[:, STEP_CONTEXT]] != 0
        steps = steps[has_context_on_disk & (steps[:, STEP_OPERATION] == DECODE)]
        batch = Batch(pipeline.coded, steps, blocks.table, blocks.arrays, blocks.arrays[0])
        starts, stops = pipeline.codec.context_ranges(batch)
        fetch(steps[:, STEP_CONTEXT], starts, stops + _OVERREAD)


def _count_disk_reads() -> int:
    if sys.platform == "win32":
        return 0
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
