"""A :class:`Field` for each key, written together: all or nothing. Every buffer keeps its frames in these."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.codecs.contract import Codec, FormatError
from sb3buf.codecs.options import Compression, Options
from sb3buf.io.states import LARGEST_ITEM, State, Stateful, stored_dtype
from sb3buf.storage.atomic import atomically
from sb3buf.storage.budget import Budget, Lock, available_memory
from sb3buf.storage.field import (
    Array,
    CompressedField,
    Dims,
    Field,
    FieldState,
    Ready,
    SharedField,
    Spec,
    beyond_last_row,
    create_field,
    restore_field,
)
from sb3buf.storage.journal import Journal, write_or_undo
from sb3buf.storage.keys import Item, Key, Row, Shape, label, labels, subscripts
from sb3buf.storage.report import MemoryReport
from sb3buf.storage.store import Prepared, Store

# Items of up to this many bytes stay plain, since an index and a codec would gain little.
_SHORT_BYTES = 512
_SHORT_GRID_BYTES = 128  # for flags and grids of integers, which unlike vectors nearly always shrink
_SCALAR_BYTES = 8  # where a codec was asked for, and there is nothing else that it could be meant for


class Fields:
    """The fields of one buffer, under one lock and one budget. They take a step as a dict for each column.

    :param items: the shape and dtype of each key's items.
    :param leaders: where there is one column, for some keys the key whose frames they should share.
    :param lock: that of the fields whose place these take.
    :param states: the state of each key's field, if those are not to start as zeros.
    """

    device_codecs: Collection[type[Codec]] | None = None  # see :meth:`suit_device`
    by_key: dict[Key, Field]

    def __init__(
        self,
        items: Mapping[Key, Item],
        dims: Dims,
        options: Compression,
        max_bytes: int | None,
        leaders: Mapping[Key, Key] = MappingProxyType({}),
        lock: Lock | None = None,
        states: Mapping[Key, FieldState] | None = None,
    ) -> None:
        self.items = dict(items)
        self.rows, self.envs, self.columns = dims
        self.options = options
        self.item_bytes = sum(_nbytes(item) for item in items.values())
        if self.item_bytes > LARGEST_ITEM:
            raise ValueError(f"one step of one env takes {self.item_bytes:,} bytes; the limit is {LARGEST_ITEM:,}")
        names = [label(key) for key in items]
        unknown = options.keys.keys() - names
        if unknown:
            raise ValueError(f"compression_method names {sorted(unknown)}, but the keys are {names}")

        # Whatever was saved must load, so it meets its limit only afterwards.
        self.budget = Budget(None if states else max_bytes, lock)
        self.lock = self.budget.lock
        if states:
            self.replace(self._build(_stored_leaders(states), states))
        else:
            self.replace(self._build(self._possible_leaders(leaders)))
            self.budget.expect(self.budget.plain_bytes)
        self.budget.max_bytes = max_bytes

    @property
    def arrays(self) -> list[dict[Key, Array]]:
        """For each column, the array of each key."""
        columns = []
        for column in range(self.columns):
            columns.append({key: field.arrays[column] for key, field in self.by_key.items()})
        return columns

    @property
    def stores(self) -> dict[Key, Store]:
        """The store of each key that has one to itself."""
        return {key: field.store for key, field in self.by_key.items() if type(field) is CompressedField}

    @property
    def nbytes(self) -> int:
        with self.lock:
            return self.budget.plain_bytes + sum(store.nbytes for store in self._members)

    # Writing a step. The three calls are those of a Field.

    def conform(self, row: Mapping[Key, ArrayLike], name: str, column: int = 0) -> Row:
        """Each key's values as (envs, *item), in the dtype that is stored; or an error that says why not."""
        return {key: field.conform(row[key], name, column) for key, field in self.by_key.items()}

    def prepare(self, *columns: dict[Key, Ready]) -> Sequence[dict[Key, Ready]]:
        """Store the frames of each column's conformed row, and put ``Prepared`` in their place. Hold the lock."""
        # A store takes all of its frames in one call, since a second call could free those of the first.
        for store, members in self._members.items():
            prepared = store.prepare(*[columns[column][key] for key, column in members])
            for (key, column), frames in zip(members, prepared, strict=True):
                columns[column][key] = frames
        return columns

    def commit(self, position: int, columns: Sequence[dict[Key, Ready]]) -> None:
        """Put a prepared step in a row. It may be repeated. Hold the lock."""
        if position >= self.rows:
            raise beyond_last_row(position, self.rows)
        for column, row in enumerate(columns):
            for key, values in row.items():
                self.by_key[key].arrays[column][position] = values

    def unheld_lock(self) -> Lock | None:
        """A lock that a user's own compressed array has brought along, and that this thread does not hold yet.

        A write to that array could free prepared frames. So an ``add`` takes this lock and starts again, until it
        holds them all. Only a ``with`` statement for each lets go of them safely after Ctrl-C.
        """
        for lock in self.other_locks:
            if not lock._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001
                return lock
        return None

    # Writing items at any slots

    def conform_items(self, items: Mapping[Key, ArrayLike], lead: Shape, name: str) -> Row:
        """Values of (*lead, *item) for some keys, as (n, *item) for :meth:`put`; or an error that says why not."""
        conformed = {}
        for key, values in items.items():
            if key not in self.by_key:
                raise ValueError(f"{name}{subscripts(key)} is none of the fields {[label(key) for key in self.by_key]}")
            conformed[key] = self.by_key[key].conform_items(values, lead, name)
        return conformed

    def put(self, slots: np.ndarray, items: Row, then: Callable[[], None] = lambda: None, undo: bool = True) -> None:
        """Write conformed (n, *item) of some keys at any flat slots of the first column. Hold the lock.

        A store takes each env at most once in a call, so frames are written in *runs* of such slots. The plain arrays
        are written last, since no journal can undo that.

        :param then: the rest of the change, which may be repeated. Either all of it happens, or none.
        :param undo: False saves the room for the earlier items, where an error means that the fields are given up.
        """
        fields = [self.by_key[key] for key in items]

        def write_frames(journal: Journal) -> None:
            for field in fields:
                if field.store and undo:
                    journal.keep(field.store, slots, field.column)
            rows, envs = np.divmod(slots, self.envs)
            starts = np.flatnonzero(envs[1:] <= envs[:-1]) + 1
            for start, stop in pairwise([0, *starts, len(slots)]):
                run = {key: values[start:stop] for key, values in items.items()}
                self._put_run(rows[start:stop], envs[start:stop], run)

        def conclude() -> None:
            for field, values in zip(fields, items.values(), strict=True):
                if not field.store:
                    field.arrays[0].reshape(self.rows * self.envs, *values.shape[1:])[slots] = values
            then()

        if len(slots) and any(field.store for field in fields):
            write_or_undo(write_frames, conclude)
        else:
            atomically(conclude)

    def _put_run(self, rows: np.ndarray, envs: np.ndarray, items: Row) -> None:
        """Write one item for each of some envs, each in its own row, to the keys that are compressed."""
        distinct_rows = sorted(set(rows.tolist()))
        for store, members in self._members.items():
            keys = [key for key, _ in members if key in items]
            if not keys:
                continue
            prepared = store.prepare(*[items[key] for key in keys], envs=envs)
            for row in distinct_rows:
                for key, frames in zip(keys, prepared, strict=True):
                    # A store learns from its newest rows, and only the lowest has been reached by every env.
                    is_newest = frames.newest and row == distinct_rows[0]
                    in_row = Prepared(envs[rows == row], frames.ends, is_newest, frames.member_ends)
                    store.commit(row, self.by_key[key].column, in_row)

    # Reading

    def gather(self, *slots: np.ndarray, keys: Collection[Key] | None = None) -> list[Row]:
        """Each column at its own flat slots, for all keys or for some. Shared frames are decoded once."""
        if keys is None:
            keys = self.by_key
        columns: list[Row] = [{} for _ in slots]
        with self.lock:
            for key in keys:
                for column, items in enumerate(self.by_key[key].gather(*slots)):
                    columns[column][key] = items
        return columns

    def report(self, filled: Callable[[Key], int]) -> MemoryReport:
        """What the fields hold, given how many slots of each key have been filled. Hold the lock."""
        keys = {name: self.by_key[key].report(filled(key)) for key, name in labels(self.by_key).items()}
        parts = keys.values()
        return MemoryReport(
            stored=sum(part.stored for part in parts),
            uncompressed=sum(part.uncompressed for part in parts),
            codec=", ".join(dict.fromkeys(part.codec for part in parts)),
            batch_bytes=sum(part.batch_bytes for part in parts),
            keys=keys,
            device_bytes=sum(part.device_bytes for part in parts),
            disk_bytes=sum(part.disk_bytes for part in parts),
        )

    def state(self) -> State:
        """A copy, but for sealed segments, which never change, and contexts, which only grow."""
        with self.lock:
            states = [field.state() for field in self.by_key.values()]
        return {**self.options.arguments(), "max_bytes": self.budget.max_bytes, "arrays": states}

    @classmethod
    def from_state(cls, state: State, items: Mapping[Key, Item], dims: Dims) -> "Fields":
        elem_type = state["dtypes"]["elem_type"]
        if elem_type is not None:
            elem_type = stored_dtype(elem_type)
        options = Options(compression_method=state["compression_method"], dtypes={"elem_type": elem_type})
        states = dict(zip(items, state["arrays"], strict=True))
        return cls(items, dims, options.compression, state["max_bytes"], states=states)

    # Changing the fields themselves

    def suit_device(self, codecs: Collection[type[Codec]] | None) -> None:
        """Store frames for a device that decodes these codecs, or with None for the host."""
        with self.lock:
            self.device_codecs = codecs
            for store in self._members:
                store.suit_device(codecs)

    def make_plain(self, keys: Collection[Key], filled_rows: int) -> None:
        """Put a plain array in place of each of these keys' stores that gains nothing, if possible. Hold the lock."""
        if self.budget.max_bytes is not None:  # later steps may fit only because they shrink
            return
        for key in keys:
            field = self.by_key[key]
            if type(field) is not CompressedField or not field.gains_nothing(filled_rows) or field.is_shown():
                continue
            # Until the switch, both are held. So a failure before it changes nothing.
            if self.rows * self.envs * field.store.item_bytes > available_memory():
                continue
            plain = field.as_plain()
            plain.counted_rows = filled_rows
            self.replace(self.by_key | {key: plain})

    def count_rows(self, filled_rows: int) -> None:
        """Have the arrays of :meth:`make_plain` count for so many rows, as their stores would. Hold the lock."""
        for key in self._made_plain:
            field = self.by_key[key]
            rows = min(filled_rows, self.rows)
            more = (rows - field.counted_rows) * field.arrays[0][0].nbytes
            if more > 0:
                self.budget.claim(more)
            # One statement on purpose, so that Ctrl-C cannot part the two.
            field.counted_rows, self.budget.plain_bytes = rows, self.budget.plain_bytes + more

    def fitted(self, items: Mapping[Key, Item], dims: Dims) -> "Fields":
        """These fields, if they have such items and dims; or else empty ones with the same settings."""
        max_bytes = self.budget.max_bytes
        fits = items == self.items and dims == (self.rows, self.envs, self.columns)
        if fits and max_bytes is None:
            return self
        # This raises if empty arrays do not fit, as they may not where smaller ones have replaced ours.
        empty = Fields(items, dims, self.options, max_bytes, lock=self.lock)
        if fits:
            return self
        empty.budget.use_directory(self.budget.directory)
        empty.suit_device(self.device_codecs)
        return empty

    def clear(self) -> None:
        """Start again from zeros, to be filled once. Arrays that someone has kept stay as they were.

        It may be repeated. Hold the lock.
        """
        self.by_key = {key: field.without_arrays() for key, field in self.by_key.items()}
        unlimited = Budget(lock=self.lock)  # empty arrays must not be refused because full ones are about to go
        by_key: dict[Key, Field] = {}
        for key, field in self.by_key.items():
            # A store that no array shows any more is used again, so that it need not learn its pipeline again.
            if field.store and not field.store.views:
                by_key[key] = CompressedField(field.spec, field.store)
            else:
                by_key[key] = create_field(field.spec, (self.rows, self.envs, self.columns), unlimited)
        self.replace(by_key)
        for store in self._members:
            store.clear()

    def replace(self, by_key: dict[Key, Field]) -> None:
        """Use other fields for the same keys. Their arrays must all have the same rows and envs."""
        size: Shape = self.rows, self.envs
        members: dict[Store, list[tuple[Key, int]]] = {}  # the keys and columns that each store holds
        for field in sorted(by_key.values(), key=lambda field: field.column):
            size = field.arrays[0].shape[:2]
            for store, columns in field.columns_by_store.items():
                members.setdefault(store, []).extend((field.key, column) for column in columns)

        def switch() -> None:
            # One statement on purpose, since a save that interrupts a rollout's reset adopts other arrays.
            (self.rows, self.envs), self.by_key, self._members = size, by_key, members
            self._account()

        with self.lock:
            atomically(switch)

    def _account(self) -> None:
        """Have the budget count the present stores and plain arrays, and no others."""
        enrolled: set[Any] = set(self.budget.stores)
        present = {part for store in self._members for part in store.parts}
        for store in present ^ enrolled:
            store.join(self.budget if store in present else Budget())
            store.suit_device(None)
        if self.device_codecs is not None:
            self.suit_device(self.device_codecs)
        self.budget.plain_bytes = sum(field.plain_bytes for field in self.by_key.values())
        self.other_locks = [store.lock for store in self._members if store.lock is not self.lock]
        self.all_plain = not self._members
        self._made_plain = [
            key for key, field in self.by_key.items() if field.spec.codec and not field.columns_by_store
        ]

    def _build(self, leaders: Mapping[Key, Key], states: Mapping[Key, FieldState] | None = None) -> dict[Key, Field]:
        """A field for each key, of zeros or from its state."""
        built: dict[Key, Field] = {}
        for key in self.items:
            if key in leaders:
                continue
            columns = 2 if key in leaders.values() else self.columns
            dims = self.rows, self.envs, columns
            if states:
                built[key] = restore_field(self._spec(key), dims, self.budget, states[key])
            else:
                built[key] = create_field(self._spec(key), dims, self.budget)
        for key, leader in leaders.items():
            both = built.get(leader)
            if type(both) is not CompressedField or self.columns != 1 or self.items[key] != self.items[leader]:
                raise FormatError(f"{key!r} cannot share the frames of {leader!r}")
            built[leader] = SharedField(both.spec, both.store)
            built[key] = SharedField(self._spec(key), both.store, follows=list(self.items).index(leader))
        return {key: built[key] for key in self.items}

    def _possible_leaders(self, leaders: Mapping[Key, Key]) -> dict[Key, Key]:
        """The leaders that are compressed, and whose followers have the same items and ask for no other codec."""
        possible = {}
        for key, leader in leaders.items():
            has_own_codec = label(key) in self.options.keys and self._options(key) != self._options(leader)
            if self._spec(leader).codec and self.items[key] == self.items[leader] and not has_own_codec:
                possible[key] = leader
        return possible

    def _options(self, key: Key) -> Compression:
        return self.options.keys.get(label(key), self.options)

    def _spec(self, key: Key) -> Spec:
        shape, dtype = self.items[key]
        options = self._options(key)
        if not options.automatic and (len(self.items) == 1 or options is not self.options):
            longest_plain = _SCALAR_BYTES
        elif dtype.kind == "b" or (dtype.kind in "iu" and len(shape) > 1):
            longest_plain = _SHORT_GRID_BYTES
        else:
            longest_plain = _SHORT_BYTES
        codec = options.codec if _nbytes(self.items[key]) > longest_plain else None
        return Spec(key, shape, dtype, options.elem_type, codec)


class HoldsFields(Stateful):
    """A buffer that keeps its frames in fields."""

    _fields: Fields

    @property
    def store_budget(self) -> Budget:
        """:meta private:"""
        return self._fields.budget

    @property
    def max_bytes(self) -> int | None:
        """Adding raises :class:`MemoryLimitError` rather than let the stored arrays take more memory than this."""
        return self._fields.budget.max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int | None) -> None:
        self._fields.budget.max_bytes = limit


def _stored_leaders(states: Mapping[Key, FieldState]) -> dict[Key, Key]:
    """For each key whose state says that it shares another's frames, that other key."""
    keys = dict(enumerate(states))
    return {
        key: keys[state["follows"]] for key, state in states.items() if isinstance(state, dict) and "follows" in state
    }


def _nbytes(item: Item) -> int:
    shape, dtype = item
    return math.prod(shape) * dtype.itemsize
