"""The store: slots that refer to shared, encoded frames."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3buf import codecs
from sb3buf.codecs._base import Codec, FormatError
from sb3buf.codecs._libraries import Raw
from sb3buf.codecs._palette import PaletteFull
from sb3buf.storage import _pool, _reader
from sb3buf.storage._budget import Budget, MemoryLimitError
from sb3buf.storage._choose import choose
from sb3buf.storage._format import Format
from sb3buf.storage._review import TICK, Reviews, Tally
from sb3buf.storage._state import LARGEST_ITEM, MOST_ENVS, stored_array, stored_dtype, stored_shape
from sb3buf.storage._streams import SEGMENTS_PER_STREAM, Streams
from sb3buf.storage._writer import Writer

_HISTORY_STEPS, _HISTORY_ENVS, _HISTORY_BYTES = 8, 4, 2 << 20
_MOST_FORMATS = 16  # a batch takes one pass for each; beyond this many, no new table is started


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
        self,
        slots: tuple[int, int, int],
        item_shape: tuple[int, ...],
        dtype: np.dtype,
        codec: Codec,
        narrow: bool,
        budget: Budget,
    ) -> None:
        self.rows, self.envs, self.columns = slots
        self.item_shape, self.dtype, self.codec, self.budget = item_shape, dtype, codec, budget
        self.item_bytes = math.prod(item_shape) * dtype.itemsize
        if not 0 < self.item_bytes <= LARGEST_ITEM:
            raise ValueError(f"an item must take 1 to {LARGEST_ITEM:,} bytes; {item_shape} takes {self.item_bytes:,}")
        if self.rows < 1 or not 0 < self.envs <= MOST_ENVS:
            raise ValueError(f"there must be at least 1 row, and 1 to {MOST_ENVS:,} envs; got {slots[:2]}")
        self._narrow = narrow and codec._built_in and not isinstance(codec, Raw)
        self._streams = Streams(self.envs, self.rows, budget.claim)
        budget.claim(4 * math.prod(slots) + self._streams.nbytes)
        self._set_index(np.zeros(slots, np.uint32))
        self._formats: dict[int, Format] = {}
        self._format: Format | None = None
        self._writer: Writer | None = None
        self.pool = _pool.Pool()
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()  # kernels hold addresses that a concurrent write could free

        self._writes = self._next_chore = self._next_sweep = 0
        self._recent: deque[int] = deque(maxlen=2 * TICK)
        self._reviews = Reviews(self.rows)
        budget.enrol(self)

    @property
    def nbytes(self) -> int:
        tables = {table for format in self._formats.values() for table in (format.values, format.colours) if table}
        held = self._index.nbytes + self._streams.nbytes + sum(table.nbytes for table in tables)
        return held + (self._writer.nbytes if self._writer else 0)

    @property
    def written(self) -> int:
        """Bytes of records, entries and dictionaries ever written."""
        return self._streams.record_bytes + self._streams.context_bytes

    @property
    def index_bytes(self) -> int:
        return self._index.nbytes

    def describe(self) -> str:
        """The format in use."""
        format = self._format or next(reversed(self._formats.values()), None)
        if format is None:
            return self.codec.name
        return f"{format}, stacks of {format.layout.stack}" if format.layout.stack > 1 else str(format)

    # Writing

    def stage(self, *rows: np.ndarray) -> list[Staged]:
        """Store the frames of each (envs, *item_shape) in turn. The results go to :meth:`commit`."""
        with self._lock:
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

    def clear(self) -> None:
        """Forget every item, but not what was learned about them."""
        with self._lock:
            self._index[...] = 0
            self._recent.clear()
            self._streams.seal()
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
        streams, references = self._streams, []
        for items in rows:
            while True:
                try:
                    (self._writer or self._start_writing()).write(items, streams)
                    break
                except PaletteFull as full:
                    assert self._format
                    layout, codec, values, _ = self._format.parts
                    self._adopt(Format(layout, self.dtype, codec, None if full.args[0] is values else values))
            references.append(Staged(streams.heads.copy()))
        return references

    def _start_writing(self) -> Writer:
        assert self._format
        known = (number for number, format in self._formats.items() if format is self._format)
        number = next(known, max(self._formats, default=-1) + 1)
        self.budget.claim(sum(table.nbytes for table in self._format.parts[2:] if table))
        self._streams.seal()
        others = {other: format for other, format in self._formats.items() if other != number}
        self._formats = others | {number: self._format}  # last, so that reading tries it first
        self._writer = Writer(self._format, number, self.envs, self.budget.claim)
        return self._writer

    def _stop_writing(self) -> None:
        self._writer = None
        self._streams.seal()
        self._streams.use(None)

    def _adopt(self, format: Format) -> None:
        self._stop_writing()
        self._format = next((known for known in self._formats.values() if known.parts == format.parts), format)
        self._reviews.format_changed(self._writes, self._tally())
        self._next_chore = self._reviews.next

    # Housekeeping

    def _do_chores(self, rows: Sequence[np.ndarray]) -> None:
        writes = self._writes
        if self._index.dtype == np.uint32 and self._streams.heads.max() > (1 << 32) - (1 << 24):
            self.budget.claim(self._index.nbytes)
            self._set_index(self._index.astype(np.uint64))
        if writes >= max(self._next_sweep, self.rows):
            self._sweep()
        if writes >= TICK and writes & (writes - 1) == 0:
            self.budget.watch(self, writes, self.rows)
        if self._reviews.due(writes, self._tally()):
            self._review(rows)
        self._next_chore = min(self._reviews.next, (writes // TICK + 1) * TICK)
        if writes + TICK > self.rows:
            self._next_chore = min(self._next_chore, max(self._next_sweep, self.rows))

    def _tally(self) -> Tally:
        return Tally(int(self._streams.heads.sum()), self._streams.record_bytes, self._streams.context_bytes)

    def _review(self, rows: Sequence[np.ndarray]) -> None:
        if self._format and len(self._recent) < min(3, self.rows - 1, self._writes):  # just cleared or loaded
            self._reviews.next = self._writes + 1
            return
        room = max(_HISTORY_BYTES // self.item_bytes, 3)
        count = min(self.envs, _HISTORY_ENVS, max(room // _HISTORY_STEPS, 1))
        envs = (np.arange(count) + self._writes // TICK) % self.envs
        recent = list(dict.fromkeys(reversed(self._recent)))[: min(_HISTORY_STEPS, room) - len(rows)][::-1]
        past = self.read((envs[:, None] + self.envs * np.array(recent, np.int64)).reshape(-1), self.columns - 1)[0]
        past = past.reshape(count, len(recent), *self.item_shape)
        history = np.concatenate([past, *(items[envs, None] for items in rows)], axis=1)
        new_tables = len(self._formats) < _MOST_FORMATS
        self._reviews.measure(self._tally(), bool(self._format and self._format.codec.name == "tiles"))
        format, expected = choose(
            np.ascontiguousarray(history), self.codec, self._format, self._narrow, new_tables, self._reviews.tile_cost
        )
        self._reviews.held(self._writes, expected)
        if self._format is None or format.parts != self._format.parts:
            self._adopt(format)
            if 0 < self._writes == len(self._recent):
                self._rewrite(sorted(set(self._recent), key=list(self._recent).index))

    def _rewrite(self, rows: list[int]) -> None:
        """Move the first few rows, stored before there was much to go on, into the format chosen since."""
        for row in rows:
            items = self.read(row * self.envs + np.arange(self.envs), 0, self.columns)
            written = self._index[row].any(axis=0)
            for column, staged in enumerate(self._write(items)):
                self._index[row, :, column] = staged.references * written[column]
        self._sweep()

    def _sweep(self) -> None:
        self._next_sweep = self._writes + max(self.rows // SEGMENTS_PER_STREAM, 4)
        if self._formats:
            self._streams.drop_unused(self._index, max(format.layout.stack for format in self._formats.values()))
        if len(self._formats) > 1:
            used = self._streams.formats()
            self._formats = {n: format for n, format in self._formats.items() if n in used or format is self._format}

    def _set_index(self, index: np.ndarray) -> None:
        self._index, self._references = index, index.reshape(-1, self.columns)

    # Reading

    def read(self, slots: np.ndarray, column: int = 0, columns: int = 1, reuse: bool = False) -> list[np.ndarray]:
        """Decode int64 ``slots`` (row × envs + env, in range) for some columns, each as (n, *item_shape).

        :param reuse: take the output from the pool, as batches should.
        """
        count = len(slots)
        stride = -(-count * self.item_bytes // _pool.ALIGNMENT) * _pool.ALIGNMENT
        with self._lock:
            out = self.pool.take(columns * stride) if reuse else _pool.allocate(columns * stride)
            shape = (count, *self.item_shape)
            arrays = [np.ndarray(shape, self.dtype, out, part * stride) for part in range(columns)]
            if self._formats and count:
                _reader.read(self._references, self._streams, self._formats, slots, column, out, stride, arrays)
            else:
                out[:] = 0
        return arrays

    # State

    def state(self) -> dict[str, Any]:
        with self._lock:
            return {
                "index": self._index.copy(),
                "item_shape": list(self.item_shape),
                "dtype": self.dtype.name,
                "codec": self.codec.get_config(),
                "narrow": self._narrow,
                "formats": [{"number": number, **format.state()} for number, format in self._formats.items()],
                **self._streams.state(),
            }

    @classmethod
    def from_state(cls, state: dict[str, Any], budget: Budget) -> "Store":
        wide = state["index"].dtype == np.uint64
        index = stored_array(state["index"], np.uint64 if wide else np.uint32, (None, None, None), "index")
        if not 1 <= index.shape[2] <= 2:
            raise FormatError(f"an index has one or two columns, not {index.shape[2]}")
        dtype = stored_dtype(state["dtype"])
        shape = stored_shape(state["item_shape"], dtype)
        store = cls(index.shape, shape, dtype, codecs.get(state["codec"]), bool(state["narrow"]), budget)
        store._set_index(index)
        store._formats = {int(format["number"]): Format.from_state(format, shape, dtype) for format in state["formats"]}
        store._streams.restore(state, set(store._formats))
        if (index.max(axis=(0, 2)) > store._streams.heads).any():
            raise FormatError("a slot refers to a frame beyond the last one stored")
        store._format = next(reversed(store._formats.values()), None)
        # Count the rows that are there as written, so that sweeps start when the ring wraps.
        store._writes = store._next_chore = int(index[..., -1].any(axis=1).sum())
        store._reviews.format_changed(store._writes, store._tally())
        store._reviews.next = store._writes + (_HISTORY_STEPS if store._format else 0)
        return store
