"""The store: slots that refer to shared, encoded frames."""

import math
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from sb3buf._kernels.tables import NEEDS
from sb3buf.codecs import Codec, get
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.selection import TICK, Selector, Tally
from sb3buf.codecs.transforms import TableFull, Transform
from sb3buf.io.arrays import copy_filled
from sb3buf.io.checksums import verify
from sb3buf.io.packs import PackWriter
from sb3buf.io.scratch import is_in_memory
from sb3buf.io.states import LARGEST_ITEM, MOST_ENVS, stored_array, stored_dtype, stored_shape
from sb3buf.storage._writer import Writer
from sb3buf.storage.atomic import Journal, finish, wholly
from sb3buf.storage.budget import Budget, MemoryLimitError
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.history import SHORT_STEPS, newest_slots, spread_slots
from sb3buf.storage.plan import Request
from sb3buf.storage.references import count_all, pin, refer, slots_to_move, unpin
from sb3buf.storage.spilling import spill
from sb3buf.storage.streams import SEGMENTS_PER_STREAM, Streams

_MOST_TO_UNIFY, _MOST_BYTES_TO_UNIFY = 1 << 14, 64 << 20  # items held, and bytes of items rewritten
_FEW_ROWS = 64
_FEWEST_ROWS_TO_SWEEP = 4
_MOST_NARROW_FRAMES = (1 << 32) - (1 << 24)  # in a stream, before references get 64 bits
_GROWTH_TO_COMPACT = 17 / 16
_MOST_PIPELINES = 16  # a batch takes one pass for each; beyond this many, no new table is started


class Prepared:
    """A row whose frames are stored already. It passes through SB3's ``array[pos] = np.array(row)``."""

    __slots__ = ("ends", "envs", "newest")

    def __init__(self, envs: np.ndarray, ends: np.ndarray, newest: bool) -> None:
        self.envs, self.ends, self.newest = envs, ends, newest


class Store:
    """(rows, envs, columns) slots. The columns (``obs`` and ``next_obs``) share their frames.

    Writing has two steps, so that a caller with several stores can refuse a step as a whole:
    :meth:`prepare` stores frames, changes no slot and may raise; :meth:`commit` cannot fail, and may be repeated.
    """

    def __init__(
        self, slots: tuple[int, int, int], item_shape: tuple[int, ...], dtype: np.dtype, codec: Codec, narrow: bool,
        budget: Budget,
    ) -> None:  # fmt: skip
        self.rows, self.envs, self.columns = slots
        self.item_shape, self.dtype, self.budget = item_shape, dtype, budget
        self.item_bytes = math.prod(item_shape) * dtype.itemsize
        if not 0 < self.item_bytes <= LARGEST_ITEM:
            raise ValueError(f"an item must take 1 to {LARGEST_ITEM:,} bytes; {item_shape} takes {self.item_bytes:,}")
        if self.rows < 1 or not 0 < self.envs <= MOST_ENVS:
            raise ValueError(f"there must be at least 1 row, and 1 to {MOST_ENVS:,} envs; got {slots[:2]}")
        self.streams = Streams(self.envs, self.rows, budget.claim)
        budget.claim(4 * math.prod(slots) + self.streams.nbytes)
        self._set_index(np.zeros(slots, np.uint32))
        self.decoder = HostDecoder(item_shape, dtype, self.rows * self.envs)
        self.device_decoder: Any = None  # sb3buf.gpu keeps one here; it has ``nbytes``
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.clearings = 0
        self.lock = budget.lock  # kernels hold addresses that a concurrent write could free
        self._selector = Selector(codec, narrow, self.rows)
        self._pipelines: dict[int, Pipeline] = {}
        self._pipeline: Pipeline | None = None
        self._writer: Writer | None = None
        self.directory: str | None = None
        self._every_env = np.arange(self.envs)
        self._writes = self._next_chore = self._replaced = self._unpinned = self._recent_column = 0
        rows_to_sweep = max(self.rows // SEGMENTS_PER_STREAM, _FEWEST_ROWS_TO_SWEEP)
        self._sweep_at = self.envs * self.columns * rows_to_sweep  # replaced references
        self._least_bytes = 0  # in blocks, since the last look for sparse segments
        self._recent: deque[int] = deque(maxlen=2 * TICK)
        budget.enrol(self)

    @property
    def nbytes(self) -> int:
        tables = {table for pipeline in self._pipelines.values() for table in pipeline.transforms}
        held = self._index.nbytes + self._every_env.nbytes + self.streams.nbytes + sum(it.nbytes for it in tables)
        return held + (self._writer.nbytes if self._writer else 0)

    @property
    def disk_bytes(self) -> int:
        """The part of ``nbytes`` that lies in files."""
        return self.streams.blocks.disk_bytes

    @property
    def written(self) -> int:
        """Bytes of records, entries and contexts ever written."""
        return self.streams.record_bytes + self.streams.context_bytes

    @property
    def index_bytes(self) -> int:
        return self._index.nbytes

    @property
    def pipelines(self) -> Mapping[int, Pipeline]:
        return self._pipelines

    @property
    def pipeline(self) -> Pipeline | None:
        return self._pipeline

    def suit_device(self, codecs: Collection[type[Codec]] | None) -> None:
        """Have ``auto`` choose among the codecs that a device decodes. None undoes that, and frees the device."""
        if codecs is None:
            self.device_decoder = None
        if self._selector.restrict(codecs, self._pipeline):
            self._next_chore = 0

    def describe(self) -> str:
        """The pipeline in use."""
        return str(self._pipeline or self._selector.codec.name)

    def join(self, budget: Budget) -> None:
        """Count towards another budget from now on."""
        with self.lock:
            finish(self._move, self.budget, budget)

    def _move(self, old: Budget, new: Budget) -> None:
        self._stop_writing()
        old.release(self)
        self.budget, self.streams.claim = new, new.claim
        self._set_directory(new.directory or self.directory)
        new.enrol(self)

    # Writing

    def prepare(self, *rows: np.ndarray, envs: np.ndarray | None = None) -> list[Prepared]:
        """Store the frames of each (envs, *item_shape) in turn. The results go to :meth:`commit`.

        :param envs: those that the rows have, if not all.
        """
        envs = self._every_env if envs is None else envs
        with self.lock:
            try:
                return self._attempt(rows, envs)
            except MemoryLimitError:
                self._sweep()
                self.budget.spill_tails(self.lock)
            return self._attempt(rows, envs)

    def commit(self, row: int, column: int, prepared: Prepared) -> None:
        if not 0 <= row < self.rows:
            row = range(self.rows)[row]
        with self.lock:
            self._refer(row, column, prepared, column, prepared)
            if prepared.newest:
                self._recent.append(row)
                self._recent_column = column

    def commit_row(self, row: int, first: Prepared, last: Prepared) -> None:
        """Commit the first column and the last, which may be the same, at once. Hold the lock."""
        self._refer(row, 0, first, self.columns - 1, last)
        self._recent.append(row)
        self._recent_column = self.columns - 1

    def put(self, slots: np.ndarray, items: np.ndarray, column: int, journal: Journal | None = None) -> None:
        """Write (n, *item_shape) to one or more slots, in order; or raise and change nothing. Hold the lock.

        :param journal: that of a larger write, which this one is a part of.
        """
        rows, envs = np.divmod(slots, self.envs)
        starts = np.flatnonzero((rows[1:] != rows[:-1]) | (envs[1:] <= envs[:-1])) + 1
        if journal:
            journal.keep(self, slots, column)
        elif len(starts):
            return wholly(lambda journal: self.put(slots, items, column, journal))
        for first, end in pairwise([0, *starts.tolist(), len(slots)]):
            self.commit(int(rows[first]), column, self.prepare(items[first:end], envs=envs[first:end])[0])

    def use_directory(self, directory: str | None) -> None:
        """Move the sealed blocks that are in memory there, and later ones too. Hold the lock."""
        self._set_directory(directory)
        if self.streams.packs:
            spill(self.streams.blocks, self.streams.packs)

    def spill_tails(self) -> None:
        """Move even the newest frames to the directory, if there is one. Prepared ones stay valid. Hold the lock."""
        if self.streams.packs:
            self._stop_writing()
            spill(self.streams.blocks, self.streams.packs)

    def verify_frames(self) -> None:
        verify(self.streams.blocks.arrays)

    def _set_directory(self, directory: str | None) -> None:
        if directory == self.directory:
            return
        self._stop_writing()  # tails that were sized for memory would be used again and again
        # Files on tmpfs would take more memory than the frames do, and no limit or forecast would count it.
        self.streams.packs = None if directory is None or is_in_memory(directory) else PackWriter(directory)
        self.directory = directory

    # A journal's calls

    def pin(self, slots: np.ndarray, column: int, pins: np.ndarray) -> None:
        pin(self._references, slots, column, pins, self.streams.segments, self.streams.counts)

    def unpin(self, slots: np.ndarray, column: int, pins: np.ndarray, undo: bool) -> None:
        streams = self.streams
        self._unpinned += unpin(self._references, slots, column, pins, undo, streams.segments, streams.counts)

    def pinned_bytes(self) -> int:
        """What is held only in case a write has to be undone."""
        streams, unpinned = self.streams, self.streams.segments.copy()
        unpinned[..., NEEDS] = 0
        count_all(self._index, unpinned, streams.counts)
        return streams.bytes_needed(streams.segments[..., NEEDS]) - streams.bytes_needed(unpinned[..., NEEDS])

    def tidy(self, undone: bool) -> None:
        """Free what the pins have kept from being swept, or else what an undone write has stored."""
        self._replaced, self._unpinned = max(self._replaced, self._unpinned), 0
        if undone:
            self._stop_writing()
        if undone or self._replaced >= self._sweep_at or not self.budget.has_room(0):
            self._sweep()

    def clear(self) -> None:
        """Forget every item, but not what was learned about them. The store will be cleared again before it wraps."""
        with self.lock:
            if self._writer:
                self._writer.forget()
            self.clearings += 1
            self._index[...] = 0
            self._recent.clear()
            self.decoder.free_batches()  # none is drawn until the store is full again
            self.streams.drop_all()
            self.streams.rows_left = self.rows
            self._sweep()

    def _attempt(self, rows: Sequence[np.ndarray], envs: np.ndarray) -> list[Prepared]:
        """One try at :meth:`prepare`, with whatever housekeeping is due."""
        for items in rows:  # kernels take them as bytes
            if items.dtype != self.dtype or items.nbytes != len(envs) * self.item_bytes:
                wanted = (len(envs), *self.item_shape)
                raise ValueError(f"cannot store {items.dtype} {items.shape} where {self.dtype} {wanted} is expected")
        try:
            if self._writes >= self._next_chore:
                self._do_chores(rows)
            prepared = self._append(rows, envs)
        except BaseException:
            self._writer = None  # before any call, at which a second Ctrl-C could strike
            self._stop_writing()
            raise
        self._writes += 1
        if self.streams.rows_left:
            self.streams.rows_left -= 1
        return prepared

    def _append(self, rows: Sequence[np.ndarray], envs: np.ndarray) -> list[Prepared]:
        streams = self.streams
        # First, so that a full disk refuses these items and leaves nothing half done.
        if streams.packs and streams.blocks.newly_sealed:
            spill(streams.blocks, streams.packs)
        prepared: list[Prepared] = []
        for items in rows:
            while True:
                try:
                    (self._writer or self._start_writing()).append(items, envs, streams)
                    break
                except TableFull as full:
                    assert self._pipeline
                    self._selector.overflowed(self._writes)
                    self._adopt(self._pipeline.before(full.args[0]))
            prepared.append(Prepared(envs, streams.heads.copy(), len(prepared) == len(rows) - 1))
        return prepared

    def _refer(self, row: int, column: int, first: Prepared, last_column: int, last: Prepared) -> None:
        streams = self.streams
        self._replaced += refer(
            self._index, row, column, last_column, first.envs, first.ends, last.ends, streams.segments, streams.counts
        )
        if self._replaced >= self._sweep_at:
            self._next_chore = 0

    def _start_writing(self) -> Writer:
        pipeline = self._pipeline
        assert pipeline
        if self.streams.packs:
            self.streams.packs.open()
        others = {number: it for number, it in self._pipelines.items() if it is not pipeline}
        number = min(self._pipelines.keys() - others.keys(), default=max(others, default=-1) + 1)
        self.budget.claim(sum(table.nbytes for table in pipeline.transforms))
        # A commit of nothing compiles its kernel. A save that interrupts a real one repeats it, and could not.
        nothing = Prepared(self._every_env[:0], self.streams.heads, newest=False)
        self._refer(0, 0, nothing, 0, nothing)
        self.streams.seal()
        self._pipelines = others | {number: pipeline}
        self._writer = Writer(
            pipeline, number, self.envs, self.columns == 1 and self.rows < _FEW_ROWS, self.budget.claim
        )
        return self._writer

    def _stop_writing(self) -> None:
        self._writer = None
        self.streams.seal()
        self.streams.use(None)

    def _adopt(self, pipeline: Pipeline) -> None:
        self._stop_writing()
        self._pipeline = next((known for known in self._pipelines.values() if known.parts == pipeline.parts), pipeline)
        self._selector.changed(self._writes, self._tally())
        self._next_chore = self._selector.next

    # Housekeeping

    def _do_chores(self, rows: Sequence[np.ndarray]) -> None:
        writes = self._writes
        if self._index.dtype == np.uint32 and self.streams.heads.max() > _MOST_NARROW_FRAMES:
            self.budget.claim(self._index.nbytes)
            self._set_index(self._index.astype(np.uint64))
        if self._replaced >= self._sweep_at:
            self._sweep()
            if self.streams.blocks.nbytes > _GROWTH_TO_COMPACT * self._least_bytes:
                self._compact()
            self._least_bytes = min(self._least_bytes, self.streams.blocks.nbytes)
        if writes >= TICK and writes & (writes - 1) == 0:
            self.budget.watch(self, writes, self.rows)
        if self._selector.due(writes, self._tally()) or not self._pipeline:  # Ctrl-C may have ended the first review
            try:
                self._review(rows)
            except FormatError:  # an item of a damaged file must not stop new ones from being written
                self._recent.clear()
                self._review(rows)
        elif len(self._recent) == 2 * TICK and self._selector.long_trial_due(self._tally()):
            with suppress(FormatError):
                self._try_at_length(self._pipeline)
        self._next_chore = min(self._selector.next, (writes // TICK + 1) * TICK)

    def _tally(self) -> Tally:
        return Tally(int(self.streams.heads.sum()), self.streams.record_bytes, self.streams.context_bytes)

    def _review(self, rows: Sequence[np.ndarray]) -> None:
        if self._pipeline and len(self._recent) < min(3, self.rows - 1, self._writes):  # just cleared or loaded
            self._selector.next = self._writes + 1
            return
        recent, envs = list(dict.fromkeys(reversed(self._recent)))[::-1], self._envs_in_turn()
        past = self._read_history(newest_slots(recent, len(rows), envs, self.item_bytes))
        coming = (items[envs[: len(past)] % len(items), None] for items in rows)
        history = np.ascontiguousarray(np.concatenate([past, *coming], axis=1))
        fresh = len(self._pipelines) < _MOST_PIPELINES
        chosen = self._selector.review(history, self._pipeline, fresh, self._writes, self._tally())
        if self._pipeline is None or chosen.parts != self._pipeline.parts:
            self._adopt(chosen)
            if 0 < self._writes == len(self._recent):
                # These few were stored before there was much to go on.
                self._rewrite((row, self._every_env) for row in dict.fromkeys(self._recent))

    def _try_at_length(self, current: Pipeline) -> None:
        order = np.roll(np.arange(self.rows), -1 - self._recent[-1])
        held, envs = order[self._index[order, :, self._recent_column].any(axis=1)], self._envs_in_turn()
        if not len(held):  # the recent writes were undone
            return
        runs = map(self._read_history, spread_slots(held, envs, self.item_bytes // current.layout.stack))
        fresh = len(self._pipelines) < _MOST_PIPELINES
        chosen = self._selector.try_at_length(runs, current, fresh, self._writes, self._tally())
        if chosen.parts != current.parts:
            self._adopt(chosen)
        if len(held) * self.envs <= _MOST_TO_UNIFY:
            self._unify(held)

    def _unify(self, rows: np.ndarray) -> None:
        """Rewrite those of these rows' items that have another pipeline, if they are few. Each costs a batch a pass."""
        others = np.zeros(len(rows) * self.envs, bool)
        if request := self.request((rows[:, None] * self.envs + self._every_env).ravel(), column=self._recent_column):
            for number, pipeline in request.pipelines.items():
                others |= request.has(number, slice(None))[0] & (pipeline is not self._pipeline)
        if others.sum() * self.item_bytes <= _MOST_BYTES_TO_UNIFY:
            places = zip(rows.tolist(), others.reshape(-1, self.envs), strict=True)
            self._rewrite_if_possible((row, np.flatnonzero(envs)) for row, envs in places if envs.any())

    def _envs_in_turn(self) -> np.ndarray:
        return np.roll(self._every_env, -(self._writes // TICK))

    def _read_history(self, slots: np.ndarray) -> np.ndarray:
        return self.read(slots.ravel(), column=self._recent_column)[0].reshape(*slots.shape, *self.item_shape)

    def _compact(self) -> None:
        """Move items out of segments that are mostly dead, as writing out of order leaves them."""
        moving = slots_to_move(self._index, self.streams, self.item_bytes)
        rows = np.flatnonzero(moving.any(axis=1)).tolist()
        self._rewrite_if_possible((row, np.flatnonzero(moving[row])) for row in rows)
        self._least_bytes = self.streams.blocks.nbytes

    def _rewrite_if_possible(self, places: Iterable[tuple[int, np.ndarray]]) -> None:
        try:
            self._rewrite(places)
        except (MemoryError, FormatError, OSError):  # the write that was asked for may still succeed
            self._stop_writing()
            self._sweep()

    def _rewrite(self, places: Iterable[tuple[int, np.ndarray]]) -> None:
        """Store some envs of some rows afresh."""
        rows = list(places)
        if rows:  # damage must not get fresh checksums
            self.verify_frames()
        for row, envs in rows:
            items = self.read(*[row * self.envs + envs] * self.columns)
            for column, prepared in enumerate(self._append(items, envs)):
                prepared.ends *= self._index[row, :, column] > 0
                self._refer(row, column, prepared, column, prepared)
        if self._replaced:
            self._sweep()

    def _sweep(self) -> None:
        self._replaced = 0
        self.streams.drop_unused(writing=self._writer is not None)
        if len(self._pipelines) > 1:
            used = self.streams.pipelines()
            self._pipelines = {n: it for n, it in self._pipelines.items() if n in used or it is self._pipeline}

    def _set_index(self, index: np.ndarray) -> None:
        self._index, self._references = index, index.reshape(-1, self.columns)

    # Reading

    def read(self, *slots: np.ndarray, column: int = 0, reuse: bool = False) -> list[np.ndarray]:
        """Decode int64 slots (row × envs + env), each array from the next column, as (n, *item_shape).

        :param reuse: take the output from the pool, as batches should.
        """
        with self.lock:
            if request := self.request(*slots, column=column):
                return self.decoder.read(request, reuse)
            return [np.zeros((len(each), *self.item_shape), self.dtype) for each in slots]

    def request(self, *slots: np.ndarray, column: int = 0) -> Request | None:
        """What a decoder needs for such a read, or None if there is nothing to decode. Hold the lock."""
        if not self._pipelines or not len(slots[0]):
            return None
        return Request(self.streams, self._pipelines, self._references, slots, column)

    # State

    def state(self) -> dict[str, Any]:
        with self.lock:
            return {
                "index": self._index.copy(),
                "item_shape": list(self.item_shape),
                "dtype": self.dtype.name,
                "codec": self._selector.codec.get_config(),
                "narrow": self._selector.narrow,
                "formats": [{"number": number, **it.state()} for number, it in self._pipelines.items()],
                **self.streams.state(),
            }

    @classmethod
    def from_state(cls, state: dict[str, Any], budget: Budget) -> "Store":
        wide = state["index"].dtype == np.uint64
        index = stored_array(state["index"], np.uint64 if wide else np.uint32, (None, None, None), "index")
        if not 1 <= index.shape[2] <= 2:
            raise FormatError(f"an index has one or two columns, not {index.shape[2]}")
        dtype = stored_dtype(state["dtype"])
        shape = stored_shape(state["item_shape"], dtype)
        store = cls(index.shape, shape, dtype, get(state["codec"]), bool(state["narrow"]), budget)
        store._set_index(copy_filled(index))  # out of a mapped file, whose damage no save would notice
        tables: dict[Any, Transform] = {}
        store._pipelines = {int(it["number"]): Pipeline.from_state(it, shape, dtype, tables) for it in state["formats"]}
        if not all(0 <= number < 1 << 60 for number in store._pipelines):
            raise FormatError("a pipeline's number is out of range")
        store.streams.restore(state, {number: it.layout.stack for number, it in store._pipelines.items()})
        if (index.max(axis=(0, 2)) > store.streams.heads).any():
            raise FormatError("a slot refers to a frame beyond the last one stored")
        count_all(index, store.streams.segments, store.streams.counts)
        store._pipeline = next(reversed(store._pipelines.values()), None)
        store._writes = store._next_chore = int(index[..., -1].any(axis=1).sum())
        store._selector.changed(store._writes, store._tally())
        store._selector.next = store._writes + (SHORT_STEPS if store._pipeline else 0)
        return store
