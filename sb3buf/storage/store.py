"""The store: slots that refer to shared, encoded frames."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3buf.codecs import Codec, get
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.selection import TICK, Selector, Tally
from sb3buf.codecs.transforms import TableFull
from sb3buf.io.states import LARGEST_ITEM, MOST_ENVS, stored_array, stored_dtype, stored_shape
from sb3buf.storage._writer import Writer
from sb3buf.storage.budget import Budget, MemoryLimitError
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.plan import Request
from sb3buf.storage.streams import SEGMENTS_PER_STREAM, Streams

_HISTORY_STEPS, _HISTORY_ENVS, _HISTORY_BYTES = 8, 4, 2 << 20
_MOST_PIPELINES = 16  # a batch takes one pass for each; beyond this many, no new table is started


class Staged:
    """A row whose frames are stored already. It passes through SB3's ``array[pos] = np.array(row)``."""

    __slots__ = ("references",)

    def __init__(self, references: np.ndarray) -> None:
        self.references = references


class Store:
    """(rows, envs, columns) slots. The columns (``obs`` and ``next_obs``) share their frames.

    Writing has two steps, so that a caller with several stores can refuse a step as a whole:
    :meth:`stage` stores frames, changes no slot and may raise; :meth:`commit` cannot fail.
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
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.lock = budget.lock  # kernels hold addresses that a concurrent write could free
        self._selector = Selector(codec, narrow, self.rows)
        self._pipelines: dict[int, Pipeline] = {}
        self._pipeline: Pipeline | None = None
        self._writer: Writer | None = None
        self._writes = self._next_chore = self._next_sweep = 0
        self._recent: deque[int] = deque(maxlen=2 * TICK)
        budget.enrol(self)

    @property
    def nbytes(self) -> int:
        tables = {table for pipeline in self._pipelines.values() for table in pipeline.transforms}
        held = self._index.nbytes + self.streams.nbytes + sum(table.nbytes for table in tables)
        return held + (self._writer.nbytes if self._writer else 0)

    @property
    def written(self) -> int:
        """Bytes of records, entries and contexts ever written."""
        return self.streams.record_bytes + self.streams.context_bytes

    @property
    def index_bytes(self) -> int:
        return self._index.nbytes

    def describe(self) -> str:
        """The pipeline in use."""
        return str(self._pipeline or self._selector.codec.name)

    # Writing

    def stage(self, *rows: np.ndarray) -> list[Staged]:
        """Store the frames of each (envs, *item_shape) in turn. The results go to :meth:`commit`."""
        with self.lock:
            try:
                return self._stage(rows)
            except MemoryLimitError:
                held = self.nbytes
                self._sweep()
                if self.nbytes >= held:
                    raise
            return self._stage(rows)

    def commit(self, row: int, column: int, staged: Staged) -> None:
        self._index[row, :, column] = staged.references
        if column == self.columns - 1:
            self._recent.append(row)

    def put(self, slots: np.ndarray, items: np.ndarray, column: int) -> None:
        """Write (n, *item_shape) to any slots, in order."""
        rows, envs = np.divmod(slots, self.envs)
        for run in np.split(np.arange(len(slots)), np.flatnonzero(np.diff(rows)) + 1) if len(slots) else ():
            row, given = int(rows[run[0]]), items[run[0] : run[-1] + 1]
            if not np.array_equal(envs[run], np.arange(self.envs)):
                whole = self.read(row * self.envs + np.arange(self.envs), column=column)[0]
                whole[envs[run]] = given
                given = whole
            self.commit(row, column, self.stage(given)[0])

    def clear(self) -> None:
        """Forget every item, but not what was learned about them."""
        with self.lock:
            self._index[...] = 0
            self._recent.clear()
            self.streams.seal()
            if self._writer:
                self._writer.forget()
            self._sweep()

    def _stage(self, rows: Sequence[np.ndarray]) -> list[Staged]:
        try:
            if self._writes >= self._next_chore:
                self._do_chores(rows)
            references = self._write(rows)
        except BaseException:
            self._stop_writing()
            raise
        self._writes += 1
        return references

    def _write(self, rows: Sequence[np.ndarray]) -> list[Staged]:
        streams, references = self.streams, []
        for items in rows:
            while True:
                try:
                    (self._writer or self._start_writing()).write(items, streams)
                    break
                except TableFull as full:
                    assert self._pipeline
                    self._adopt(self._pipeline.before(full.args[0]))
            references.append(Staged(streams.heads.copy()))
        return references

    def _start_writing(self) -> Writer:
        pipeline = self._pipeline
        assert pipeline
        others = {number: it for number, it in self._pipelines.items() if it is not pipeline}
        number = min(self._pipelines.keys() - others.keys(), default=max(others, default=-1) + 1)
        self.budget.claim(sum(table.nbytes for table in pipeline.transforms))
        self.streams.seal()
        self._pipelines = others | {number: pipeline}
        self._writer = Writer(pipeline, number, self.envs, self.budget.claim)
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
        if self._index.dtype == np.uint32 and self.streams.heads.max() > (1 << 32) - (1 << 24):
            self.budget.claim(self._index.nbytes)
            self._set_index(self._index.astype(np.uint64))
        if writes >= max(self._next_sweep, self.rows):
            self._sweep()
        if writes >= TICK and writes & (writes - 1) == 0:
            self.budget.watch(self, writes, self.rows)
        if self._selector.due(writes, self._tally()):
            self._review(rows)
        self._next_chore = min(self._selector.next, (writes // TICK + 1) * TICK)
        if writes + TICK > self.rows:
            self._next_chore = min(self._next_chore, max(self._next_sweep, self.rows))

    def _tally(self) -> Tally:
        return Tally(int(self.streams.heads.sum()), self.streams.record_bytes, self.streams.context_bytes)

    def _review(self, rows: Sequence[np.ndarray]) -> None:
        if self._pipeline and len(self._recent) < min(3, self.rows - 1, self._writes):  # just cleared or loaded
            self._selector.next = self._writes + 1
            return
        room = max(_HISTORY_BYTES // self.item_bytes, 3)
        count = min(self.envs, _HISTORY_ENVS, max(room // _HISTORY_STEPS, 1))
        envs = (np.arange(count) + self._writes // TICK) % self.envs
        recent = list(dict.fromkeys(reversed(self._recent)))[: min(_HISTORY_STEPS, room) - len(rows)][::-1]
        (past,) = self.read((envs[:, None] + self.envs * np.array(recent, np.int64)).ravel(), column=self.columns - 1)
        past = past.reshape(count, len(recent), *self.item_shape)
        history = np.ascontiguousarray(np.concatenate([past, *(items[envs, None] for items in rows)], axis=1))
        fresh = len(self._pipelines) < _MOST_PIPELINES
        chosen = self._selector.review(history, self._pipeline, fresh, self._writes, self._tally())
        if self._pipeline is None or chosen.parts != self._pipeline.parts:
            self._adopt(chosen)
            if 0 < self._writes == len(self._recent):
                self._rewrite(sorted(set(self._recent), key=list(self._recent).index))

    def _rewrite(self, rows: list[int]) -> None:
        """Move the first few rows, stored before there was much to go on, into the pipeline chosen since."""
        for row in rows:
            items = self.read(*[row * self.envs + np.arange(self.envs)] * self.columns)
            written = self._index[row].any(axis=0)
            for column, staged in enumerate(self._write(items)):
                self._index[row, :, column] = staged.references * written[column]
        self._sweep()

    def _sweep(self) -> None:
        self._next_sweep = self._writes + max(self.rows // SEGMENTS_PER_STREAM, 4)
        if self._pipelines:
            self.streams.drop_unused(self._index, max(it.layout.stack for it in self._pipelines.values()))
        if len(self._pipelines) > 1:
            used = self.streams.pipelines()
            self._pipelines = {n: it for n, it in self._pipelines.items() if n in used or it is self._pipeline}

    def _set_index(self, index: np.ndarray) -> None:
        self._index, self._references = index, index.reshape(-1, self.columns)

    # Reading

    def read(self, *slots: np.ndarray, column: int = 0, reuse: bool = False) -> list[np.ndarray]:
        """Decode int64 slots (row × envs + env, in range), each array from the next column, as (n, *item_shape).

        :param reuse: take the output from the pool, as batches should.
        """
        with self.lock:
            if not self._pipelines or not len(slots[0]):
                return [np.zeros((len(each), *self.item_shape), self.dtype) for each in slots]
            return self.decoder.read(Request(self.streams, self._pipelines, self._references, slots, column), reuse)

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
        store._set_index(index)
        store._pipelines = {int(it["number"]): Pipeline.from_state(it, shape, dtype) for it in state["formats"]}
        if not all(0 <= number < 1 << 60 for number in store._pipelines):
            raise FormatError("a pipeline's number is out of range")
        store.streams.restore(state, set(store._pipelines))
        if (index.max(axis=(0, 2)) > store.streams.heads).any():
            raise FormatError("a slot refers to a frame beyond the last one stored")
        store._pipeline = next(reversed(store._pipelines.values()), None)
        # Count the rows that are there as written, so that sweeps start when the ring wraps.
        store._writes = store._next_chore = int(index[..., -1].any(axis=1).sum())
        store._selector.changed(store._writes, store._tally())
        store._selector.next = store._writes + (_HISTORY_STEPS if store._pipeline else 0)
        return store
