"""The store: slots that refer to shared, encoded frames. It writes items and reads them.

A *slot* is one env in one row, numbered ``row × envs + env``. It holds an item in each of one or two columns, such as
``obs`` and ``next_obs``. A write has two steps, so that a caller with several stores can refuse a row as a whole::

    Store.prepare    -> Writer.write    writer.py      hands each column to its Session
                     -> Session.append                 finds the frames that are new, and has the codec encode them
                     -> Streams.append  streams.py     puts their records at the end of each env's stream
    Store.commit_row -> Index.refer     references.py  has the slots refer to them; Store.commit does one column

A read is one compiled call, which takes a few slots at a time::

    Store.read -> HostDecoder.decode  decoder.py   chooses the threads
               -> find_items          _reading.py  looks up where the items lie
               -> list_steps                       plans a checked step for each frame
               -> the codec's kernel               carries the steps out
               -> join_items                       undoes the transforms, if there are any

That codec is never ``auto`` itself, but the one that ``auto`` has chosen for the *pipeline*. For Atari it is usually
``codecs/tiles``, where a write goes on in ``_TileEncoder.run``, and a read in ``_decode_steps``.

Now and then, ``prepare`` first calls the housekeeper, in housekeeping.py, which chooses the pipeline and frees what no
slot refers to. A save takes :meth:`Store.state`, and :meth:`Store.from_state` leads back.

Buffers and arrays use the subclass in groups.py, which may give each group of an item's channels a store of its own.
"""

import math
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from sb3buf._kernels.jit import Table
from sb3buf.codecs import Codec, get
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.selection import TICK, Selector
from sb3buf.codecs.transforms import Transform
from sb3buf.io.arrays import copy_filled
from sb3buf.io.states import LARGEST_ITEM, MOST_ENVS, State, stored_array, stored_dtype, stored_int, stored_shape
from sb3buf.storage.atomic import atomically
from sb3buf.storage.budget import Budget, MemoryLimitError
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.housekeeping import Housekeeper
from sb3buf.storage.references import Index, Items, Prepared
from sb3buf.storage.stream_states import restore_streams, state_of_streams
from sb3buf.storage.streams import Streams
from sb3buf.storage.writer import DUE_NOW, Writer


class Store:
    """Items in (rows, envs, columns) slots, which start as zeros. An env's columns share their frames.

    :param narrow: whether wide values may go through a table that numbers them.
    """

    # Only a GroupingStore has these; see groups.py.
    members: Sequence["Store"] = ()  # the stores that hold groups of its items' channels
    active: Any = None  # what writes the next items to those

    def __init__(
        self,
        dims: tuple[int, int, int],
        item_shape: tuple[int, ...],
        dtype: np.dtype,
        codec: Codec,
        narrow: bool,
        budget: Budget,
    ) -> None:
        self.rows, self.envs, self.columns = dims
        self.item_shape = item_shape
        self.dtype = dtype
        self.item_bytes = math.prod(item_shape) * dtype.itemsize
        if not 0 < self.item_bytes <= LARGEST_ITEM:
            raise ValueError(f"an item must take 1 to {LARGEST_ITEM:,} bytes; {item_shape} takes {self.item_bytes:,}")
        if self.rows < 1 or not 0 < self.envs <= MOST_ENVS:
            raise ValueError(f"there must be at least 1 row, and 1 to {MOST_ENVS:,} envs; got {dims[:2]}")

        self.budget = budget
        self.lock = budget.lock  # kernels hold addresses that a concurrent write could free
        self.streams = Streams(self.envs, self.rows, budget.claim)
        budget.claim(4 * math.prod(dims) + self.streams.nbytes)
        self.index = Index(self.streams, self.columns)
        self.writer = Writer(self.streams, Selector(codec, narrow, self.rows), self.columns)
        self.decoder = HostDecoder(self.index, self.writer, item_shape, dtype)
        self.housekeeper = Housekeeper(self.index, self.writer, self.decoder)

        self.device_decoder: Any = None  # sb3buf.gpu keeps one here; it has ``nbytes``
        self.views = weakref.WeakValueDictionary[int, object]()  # the arrays that show this store, by their ids
        self.clearings = 0
        self._every_env = np.arange(self.envs)
        budget.enrol(self)

    # Writing

    def prepare(self, *columns: Items, envs: Table | None = None) -> list[Prepared]:
        """Store the frames of each column's (envs, *item_shape) in turn. This may raise, and changes no slot.

        :param envs: those that the columns have, if not all.
        """
        if envs is None:
            envs = self._every_env
        for items in columns:  # kernels take them as bytes
            if items.dtype != self.dtype or items.nbytes != len(envs) * self.item_bytes:
                wanted = (len(envs), *self.item_shape)
                raise ValueError(f"cannot store {items.dtype} {items.shape} where {self.dtype} {wanted} is expected")
        with self.lock:
            try:
                return self._write(columns, envs)
            except MemoryLimitError:  # so make what room there is, and try once more
                for part in self.parts:
                    part.housekeeper.sweep()
                for store in self.budget.stores:
                    if store.lock is self.lock:  # a user's own array may be in use under another
                        store.housekeeper.spill_tails()
            return self._write(columns, envs)

    def _write(self, columns: Sequence[Items], envs: Table) -> list[Prepared]:
        writer = self.writer
        if writer.writes >= writer.next_housekeeping:
            if self.budget.has_turn(self):
                self._keep_house(columns)
            elif not (writer.pipeline or self.active):
                writer.use(writer.selector.untried(self.item_shape, self.dtype))
            elif self.index.replaced >= self.index.sweep_at:  # that is quick, and a memory limit counts on it
                self.housekeeper.sweep()
            if writer.writes >= TICK and writer.writes.bit_count() == 1:  # each time that the writes have doubled
                self.budget.watch(self, writer.writes, self.rows)
        prepared = (self.active or writer).write(columns, envs)
        writer.writes += 1
        if self.streams.rows_left:
            self.streams.rows_left -= 1
        return prepared

    def _keep_house(self, coming: Sequence[Items]) -> None:
        self.budget.effort += self.housekeeper.run(coming)

    def commit(self, row: int, column: int, prepared: Prepared) -> None:
        """Put prepared items in a row, which may count from the end. This needs no memory, and may be repeated."""
        row = range(self.rows)[row]
        with self.lock:
            if self.members:
                atomically(self.commit_row, row, column, (prepared,))
            else:  # then a single compiled call changes the slots
                self.commit_row(row, column, (prepared,))

    def commit_row(self, row: int, column: int, prepared: Sequence[Prepared]) -> None:
        """Commit one or two columns, from ``column`` on. Hold the lock, and repeat the call if it is cut short."""
        index = self.index
        last = prepared[-1]
        last_column = column + len(prepared) - 1
        self.decoder.ahead = None  # it may be out of date
        index.refer(row, column, prepared[0], last_column, last)
        if index.replaced >= index.sweep_at:
            self.writer.next_housekeeping = DUE_NOW
        if last.newest:
            self.housekeeper.recent_rows.append(row)
            self.housekeeper.recent_column = last_column
        for member in self.members:
            member.commit_row(row, column, [whole.part_in(member.index) for whole in prepared])

    def clear(self) -> None:
        """Forget every item, but not what was learned about them. The store will be cleared again before it wraps."""
        with self.lock:
            session = self.writer.session  # read once, for a save in a signal's handler may end it
            if session:
                session.forget()
            self.clearings += 1
            self.index.by_slot[...] = 0
            self.streams.start_lap()
            self.housekeeper.recent_rows.clear()
            self.housekeeper.sweep()
            self.decoder.free_batches()  # none is drawn until the store is full again
            for member in self.members:
                member.clear()

    # Reading

    def read(self, *slots: Table, column: int = 0, reuse: bool = False) -> list[Items]:
        """Decode each array of slots from the next column, as (n, *item_shape).

        :param reuse: take the output from the decoder's pool, as batches should.
        """
        with self.lock:
            ahead = self.decoder.ahead
            if ahead and column == 0 and np.array_equal(slots, [ahead[0]]):
                self.decoder.ahead = None
                return ahead[1]
            if self.members:
                return self._decode_parts(slots, column, reuse)
            return self.decoder.read(slots, column, reuse)

    def read_ahead(self, slots: Table) -> None:
        """Decode the first column now, on any thread, and keep the result for the next such read. Hold the lock."""
        self.decoder.ahead = None
        if all(pipeline.codec.traits.thread_safe for pipeline in self.pipelines.values()):
            self.decoder.ahead = slots, self.read(slots, reuse=True)

    def _decode_parts(self, slots: Sequence[Table], column: int, reuse: bool) -> list[Items]:
        raise NotImplementedError("only a GroupingStore has members")

    # What it holds, and how

    @property
    def parts(self) -> list["Store"]:
        """Every store in which an item may lie."""
        return [self, *self.members]

    @property
    def writing_parts(self) -> list["Store"]:
        """Those that take the next items."""
        return self.active.members if self.active else [self]

    @property
    def own_bytes(self) -> int:
        return self.index.by_slot.nbytes + self._every_env.nbytes + self.streams.nbytes + self.writer.nbytes

    @property
    def nbytes(self) -> int:
        return sum(part.own_bytes for part in self.parts)

    @property
    def disk_bytes(self) -> int:
        """The part of ``nbytes`` that lies in files."""
        return sum(part.streams.blocks.disk_bytes for part in self.parts)

    @property
    def written(self) -> int:
        """The bytes of records, entries and contexts ever written."""
        return sum(part.streams.written for part in self.parts)

    @property
    def payload_bytes(self) -> int:
        """The part of ``nbytes`` that grows with the frames."""
        return sum(part.streams.payload_bytes() for part in self.parts)

    @property
    def pipeline(self) -> Pipeline | None:
        """How the next items will be stored, once that has been chosen."""
        return self.writer.pipeline

    @property
    def pipelines(self) -> Mapping[int, Pipeline]:
        """How the segments are stored, by the numbers that they name."""
        return self.writer.pipelines

    def describe(self) -> str:
        """The grouping or the pipeline in use, in words."""
        return str(self.active or self.pipeline or self.writer.selector.codec.name)

    def suit_device(self, codecs: Collection[type[Codec]] | None) -> None:
        """Have ``auto`` choose among the codecs that a device decodes. None undoes that, and frees the device."""
        if codecs is None:
            self.device_decoder = None
        if self.writer.selector.restrict(codecs, self.pipeline):
            self.writer.next_housekeeping = DUE_NOW

    def join(self, budget: Budget) -> None:
        """Count towards another budget from now on."""
        old = self.budget

        def move() -> None:
            self.writer.stop()  # its encoder claims from the old one
            self.streams.blocks.recount()  # a save that interrupted the line above has sealed blocks too
            old.release(self)
            self.budget = budget
            self.streams.claim = budget.claim
            if budget.directory:
                self.housekeeper.set_directory(budget.directory)
            budget.enrol(self)
            for member in self.members:
                member.join(budget)

        with self.lock:
            atomically(move)

    # Saving

    def state(self) -> State:
        selector = self.writer.selector
        with self.lock:
            return {
                "index": self.index.references.copy(),
                "item_shape": list(self.item_shape),
                "dtype": self.dtype.name,
                "codec": selector.codec.get_config(),
                "narrow": selector.narrow,
                # That is the file format's word for pipelines.
                "formats": [{"number": number, **pipeline.state()} for number, pipeline in self.pipelines.items()],
                **state_of_streams(self.streams),
            }

    @classmethod
    def from_state(cls, state: State, budget: Budget) -> "Store":
        reference_type = np.uint64 if state["index"].dtype == np.uint64 else np.uint32
        references = stored_array(state["index"], reference_type, (None, None, None), "index")
        if references.shape[2] not in (1, 2):
            raise FormatError(f"an index has one or two columns, not {references.shape[2]}")
        dtype = stored_dtype(state["dtype"])
        shape = stored_shape(state["item_shape"], dtype)
        store = cls(references.shape, shape, dtype, get(state["codec"]), bool(state["narrow"]), budget)
        store.restore(state)
        return store

    def restore(self, state: State) -> None:
        """Have an empty store take over the items of a state that has its shapes."""
        pipelines = {}
        shared_tables: dict[object, Transform] = {}
        for stored in state["formats"]:
            number = stored_int(stored["number"], "a pipeline's number", high=1 << 60)
            pipelines[number] = Pipeline.from_state(stored, self.item_shape, self.dtype, shared_tables)
        restore_streams(self.streams, state, pipelines)
        self.index.restore(copy_filled(state["index"]))  # out of a mapped file, whose damage no save would notice
        self.housekeeper.resume(pipelines)
