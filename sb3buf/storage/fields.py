"""Named arrays that are written a step at a time, all or nothing. Every buffer keeps its frames in these."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from sb3buf.codecs.casting import cast, cast_exactly
from sb3buf.codecs.contract import Codec, FormatError
from sb3buf.codecs.options import Options, key_name, resolve_keys
from sb3buf.io.arrays import copy_filled
from sb3buf.io.states import LARGEST_ITEM, Stateful, restore, state_of, stored_array, stored_dtype
from sb3buf.storage.array import CompressedArray, store_behind
from sb3buf.storage.atomic import Journal, finish, wholly
from sb3buf.storage.budget import Budget
from sb3buf.storage.inputs import as_numbers, fit_batch, fit_dtype
from sb3buf.storage.pool import is_decoded
from sb3buf.storage.report import MemoryReport
from sb3buf.storage.store import Prepared, Store
from sb3buf.storage.views import DecodedView

Item = tuple[tuple[int, ...], np.dtype]  # the shape and dtype of what one env gives in one step
Row = dict[Any, Any]  # by key, the items of every env

_SUMMED = "stored", "uncompressed", "batch_bytes", "device_bytes", "disk_bytes"
_SHORT_BYTES = 512  # items this short stay plain: an index and a codec would gain little
_SHORT_GRID_BYTES = 128  # the same for flags and grids of integers, which unlike vectors nearly always shrink
_SCALAR_BYTES = 8  # the same, where a codec was asked for and there is nothing else that it could be meant for


class Fields:
    """For each key, ``columns`` arrays of (rows, envs, *item): compressed together, plain, or whatever is adopted.

    A key is None for a lone array, a name, or a tuple of names that leads into a deeper nest.

    :param leaders: where there is one column, for some keys the key whose frames they should share.
    :param lock: that of the fields whose place these take.
    """

    device_codecs: Collection[type[Codec]] | None = None  # see :meth:`suit_device`
    arrays: list[Row]  # for each column
    _places: list[dict[Any, Any]]  # for each column, the store and its column behind each compressed array
    _members: dict[Store, list[tuple[int, Any]]]  # the columns and keys that each store holds

    def __init__(
        self, items: Mapping[Any, Item], slots: tuple[int, int, int], options: Options, max_bytes: int | None,
        stored: list[Any] | None = None, leaders: Mapping[Any, Any] | None = None, lock: Any = None,
    ) -> None:  # fmt: skip
        self.items, self.options, (self.rows, self.envs, self.columns) = dict(items), options, slots
        self.budget = Budget(max_bytes if stored is None else None, lock)
        self.lock = self.budget.lock
        self.item_bytes = sum(map(_nbytes, items.values()))
        if self.item_bytes > LARGEST_ITEM:
            raise ValueError(f"one step of one env takes {self.item_bytes:,} bytes; the limit is {LARGEST_ITEM:,}")
        if unknown := options.keys.keys() - set(map(label, items)):
            raise ValueError(f"compression_method names {sorted(unknown)}, but the keys are {list(map(label, items))}")
        if stored is None:
            self._leaders = {key: it for key, it in (leaders or {}).items() if self._can_share(key, it)}
            self._hold({key: self._create(key, self.budget) for key in items if key not in self._leaders})
            self.budget.expect(self.budget.plain_bytes)
        else:
            states = dict(zip(items, stored, strict=True))
            self._leaders = self._stored_leaders(states)
            self._hold({key: self._restore(key, state) for key, state in states.items() if key not in self._leaders})
            if (self.rows, self.envs, self.columns) != slots:
                raise FormatError("the stored arrays do not fit the buffer's size")
        self.budget.max_bytes = max_bytes

    @property
    def nbytes(self) -> int:
        with self.lock:
            return self.budget.plain_bytes + sum(store.nbytes for store in self._members)

    def adopt(self, columns: Sequence[Row]) -> None:
        """Use these arrays, just as they are, in place of the present ones; or raise and change nothing."""
        for key, array in (pair for column in columns for pair in column.items()):
            numbers = isinstance(array, np.ndarray) and array.dtype.kind in "biufc" and array.ndim > 1
            if not (numbers or (isinstance(array, CompressedArray) and store_behind(array))):
                raise TypeError(
                    f"the array of {label(key)} must be a NumPy array or a CompressedArray of (rows, envs, ...) "
                    f"numbers, not {array!r:.80}"
                )
        if len(sizes := {array.shape[:2] for column in columns for array in column.values()}) > 1:
            raise ValueError(f"the arrays of a buffer must all have the same (rows, envs), not {sorted(sizes)}")
        for array in (array for column in columns for array in column.values()):
            # What was read from a compressed array takes its place, so writes belong there from now on.
            if isinstance(array, DecodedView):
                array.drop_source()
            elif isinstance(array, np.ndarray) and is_decoded(array):
                array.flags.writeable = True
        with self.lock:
            finish(self._adopt, columns, sizes.pop() if sizes else (self.rows, self.envs))

    def _adopt(self, columns: Sequence[Row], size: tuple[int, ...]) -> None:
        arrays = [{key: column[key] for key in self.items} for column in columns]
        places: list[dict[Any, Any]] = [
            {key: store_behind(it) for key, it in column.items() if isinstance(it, CompressedArray)}
            for column in arrays
        ]
        members: dict[Store, list[tuple[int, Any]]] = {}
        for column, in_column in enumerate(places):
            for key, (store, _) in sorted(in_column.items(), key=lambda it: it[0] in self._leaders):
                members.setdefault(store, []).append((column, key))
        # In one call, since a save that interrupts a rollout's reset adopts other arrays.
        vars(self).update(rows=size[0], envs=size[1], arrays=arrays, _places=places, _members=members)
        self.stores = {key: store for key in self.items if (store := self._whole_store(key))}
        self._lone = self.stores.get(None) if len(self.items) == 1 else None
        self.other_locks: list[Any] = [store.lock for store in self._members if store.lock is not self.lock]
        self._account()

    def unheld_lock(self) -> Any:
        """That of an adopted array, if any. Its user's write could free prepared frames, so an add holds it."""
        return next((lock for lock in self.other_locks if not lock._is_owned()), None)

    def suit_device(self, codecs: Collection[type[Codec]] | None) -> None:
        """Store frames for a device that decodes these codecs, or with None for the host."""
        with self.lock:
            self.device_codecs = codecs
            for store in self._members:
                store.suit_device(codecs)

    def conform(self, row: Mapping[Any, Any], field: str, column: int = 0) -> Row:
        """Each value as (envs, *item) in the dtype it is stored in, or an error that says why not."""
        if self._is_read_only:
            raise ValueError(
                "nothing can be added, since an array that was put in the buffer is read-only. np.array(array) gives a "
                "copy that can be written to, and np.asarray(array) may not"
            )
        conformed = {}
        for key, (shape, dtype, narrow) in self._wanted[column].items():
            values = row[key]
            if type(values) is not np.ndarray or values.dtype != dtype or values.shape != shape:
                name = field + subscripts(key)
                values = fit_batch(as_numbers(values, name), self.envs, shape[1:], name)
                values = fit_dtype(values, dtype, name)
            conformed[key] = values if narrow is None else self._narrowed(values, narrow, field, column, key)
        return conformed

    def conform_items(self, items: Mapping[Any, Any], lead: tuple[int, ...], field: str) -> Row:
        """Values of (*lead, *item) for some keys, as (n, *item) for :meth:`put`; or an error that says why not."""
        conformed, wanted = {}, self._wanted[0]
        for key, values in items.items():
            if key not in wanted:
                raise ValueError(f"{field}{subscripts(key)} is none of the fields {list(map(label, wanted))}")
            shape, dtype, narrow = wanted[key]
            if type(values) is not np.ndarray or values.dtype != dtype:
                name = field + subscripts(key)
                values = fit_dtype(as_numbers(values, name), dtype, name)
            if values.shape != lead + shape[1:]:
                raise ValueError(
                    f"{field}{subscripts(key)} has shape {values.shape}, but {lead + shape[1:]} is expected"
                )
            values = values.reshape(math.prod(lead), *shape[1:])
            conformed[key] = values if narrow is None else self._narrowed(values, narrow, field, 0, key)
        return conformed

    def prepare(self, *rows: Row) -> tuple[Row, ...]:
        """Store the frames of conformed rows, one for each column, and put ``Prepared`` in their place. Hold the lock.

        This is all that may fail in a write, and no slot changes until :meth:`commit`.
        """
        for store, members in self._members.items():
            prepared = store.prepare(*[rows[column][key] for column, key in members])
            for (column, key), frames in zip(members, prepared, strict=True):
                rows[column][key] = frames
        return rows

    def commit(self, position: int, rows: Sequence[Row]) -> None:
        """Put prepared rows at a position. It may be repeated. Hold the lock."""
        if position >= self.rows:
            raise IndexError(
                f"position {position} is out of bounds for arrays of {self.rows} rows. Assigning to buffer_size does "
                "not make them grow; compress(buffer, buffer_size=...) does"
            )
        if self._lone and position >= 0:  # one compiled call serves every column
            self._lone.commit_row(position, rows[0][None], rows[-1][None])
            return
        for column, row in enumerate(rows):
            for key, value in row.items():
                if type(value) is Prepared:
                    store, part = self._places[column][key]
                    store.commit(position, part, value)
                else:
                    self.arrays[column][key][position] = value

    def put(self, slots: np.ndarray, items: Row, then: Callable[[], None] = lambda: None, undo: bool = True) -> None:
        """Write conformed (n, *item) of some keys at any flat slots of the first column. Hold the lock.

        :param then: the rest of the change, which may be repeated. Either all of it happens, or none.
        :param undo: False saves the room for the earlier items, where an error means that the fields are given up.
        """
        if len(slots) and not self._places[0].keys().isdisjoint(items):
            self._put_frames(slots, items, partial(self._put_plain, slots, items, then), undo)
        else:
            finish(self._put_plain, slots, items, then)

    def gather(self, *slots: np.ndarray, keys: Collection[Any] | None = None) -> list[Row]:
        """Each column at its own flat slots, for all keys or for some. Shared frames are decoded once."""
        rows: list[Row] = [{}] if len(slots) == 1 else [{}, {}]
        with self.lock:
            for key in self.items if keys is None else keys:
                if store := self.stores.get(key):
                    dtype = self.items[key][1]
                    for column, items in enumerate(store.read(*slots, reuse=True)):
                        rows[column][key] = items if store.dtype == dtype else cast(items, dtype)
                else:
                    for column, wanted in enumerate(slots):
                        rows[column][key] = take_slots(self.arrays[column][key], wanted)
        return rows

    def source(self, key: Any) -> tuple[Store, int] | None:
        """The store that has all of a key's columns, and which of its columns is the first."""
        return self._places[0][key] if key in self.stores or self._shares(key) else None

    def clear(self) -> None:
        """Start again from zeros, to be filled once. Arrays that someone has kept stay as they were.

        It may be repeated. Hold the lock.
        """
        self.arrays = []
        # A store that is used again need not learn its pipeline again.
        kept = {key: store for key, store in self.stores.items() if not store.views}
        unlimited = Budget(lock=self.lock)  # empty arrays must not be refused because full ones are about to go
        self._hold({it: self._views(it, kept[it]) if it in kept else self._create(it, unlimited) for it in self.items})
        for store in self._members:
            store.clear()

    def report(self, filled: Callable[[Any], int]) -> MemoryReport:
        """:param filled: how many slots of a key hold data. Hold the lock."""
        keys = {}
        for key, name in labels(self.items).items():
            arrays = [column[key] for column in self.arrays]
            stores = list(dict.fromkeys(places[key][0] for places in self._places if key in places))
            dense = sum(array.size * array.dtype.itemsize for array in arrays)
            holders = [*stores, *(it for it in arrays if not isinstance(it, CompressedArray))]
            stored = sum(it.nbytes for it in (arrays if self._shares(key) else holders))
            codec = ", ".join(dict.fromkeys(getattr(array, "codec", "plain") for array in arrays))
            held = dense // (self.rows * self.envs) * filled(key) if stores else dense
            own = [] if key in self._leaders else stores
            batches = sum(it.decoder.nbytes for it in own)
            device = sum(it.device_decoder.nbytes for it in own if it.device_decoder)
            disk = sum(it.disk_bytes for it in stores) // (2 if self._shares(key) else 1)
            keys[name] = MemoryReport(stored, held, codec, batches, {}, device, disk)
        stored, plain, batches, device, disk = (sum(getattr(it, name) for it in keys.values()) for name in _SUMMED)
        codecs = ", ".join(dict.fromkeys(it.codec for it in keys.values()))
        return MemoryReport(stored, plain, codecs, batches, keys, device, disk)

    def state(self) -> dict[str, Any]:
        """A copy. Sealed segments never change, so those alone are not copied."""
        with self.lock:
            arrays = list(map(self._state, self.items))
        return {**self.options.arguments(), "max_bytes": self.budget.max_bytes, "arrays": arrays}

    @classmethod
    def from_state(cls, state: dict[str, Any], items: Mapping[Any, Item], slots: tuple[int, int, int]) -> "Fields":
        if (elem_type := state["dtypes"]["elem_type"]) is not None:
            elem_type = stored_dtype(elem_type)
        options = resolve_keys(state["compression_method"], None, {"elem_type": elem_type})
        return cls(items, slots, options, state["max_bytes"], list(state["arrays"]))

    def _options(self, key: Any) -> Options:
        return self.options.keys.get(label(key), self.options)

    def _narrowed(self, values: np.ndarray, narrow: np.dtype, field: str, column: int, key: Any) -> np.ndarray:
        try:
            narrowed = cast_exactly(values, narrow)
        except ValueError as error:
            raise ValueError(f"{field}{subscripts(key)}: {error}") from None
        return narrowed if key in self._places[column] else values

    def _put_plain(self, slots: np.ndarray, items: Row, then: Callable[[], None]) -> None:
        for key, values in items.items():
            if key not in self._places[0]:
                self.arrays[0][key].reshape(self.rows * self.envs, *values.shape[1:])[slots] = values
        then()

    def _put_frames(self, slots: np.ndarray, items: Row, then: Callable[[], None], undo: bool) -> None:
        """Write in runs that have each env at most once. The last run is committed with the rest of the change."""
        places, (rows, envs) = self._places[0], np.divmod(slots, self.envs)
        frames = {key: it for key, it in items.items() if key in places}
        starts = (np.flatnonzero(envs[1:] <= envs[:-1]) + 1).tolist()
        commits: list[Callable[[], None]] = []

        def write_runs(journal: Journal) -> None:
            for key in frames if starts and undo else ():
                journal.keep(places[key][0], slots[: starts[-1]], places[key][1])
            for first, end in pairwise([0, *starts, len(slots)]):
                for commit in commits:  # of the run before
                    commit()
                run = {key: it[first:end] for key, it in frames.items()}
                commits[:] = self._prepare_run(rows[first:end], envs[first:end], run)

        def conclude() -> None:
            for commit in commits:
                commit()
            then()

        wholly(write_runs, conclude)

    def _prepare_run(self, rows: np.ndarray, envs: np.ndarray, items: Row) -> list[Callable[[], None]]:
        """Prepare one item for each of some envs. Returns the calls that commit each at its own row."""
        prepared: dict[Any, Prepared] = {}
        for store, members in self._members.items():
            if keys := [key for _, key in members if key in items]:
                prepared.update(zip(keys, store.prepare(*map(items.__getitem__, keys), envs=envs), strict=True))
        commits: list[Callable[[], None]] = []
        for order, row in enumerate(distinct := sorted(set(rows.tolist()))):
            present = envs if len(distinct) == 1 else envs[rows == row]
            for key, frames in prepared.items():
                store, part = self._places[0][key]
                # A store learns from its newest rows, and only the lowest has been reached by every env.
                in_row = Prepared(present, frames.ends, frames.newest and not order)
                commits.append(partial(store.commit, row, part, in_row))
        return commits

    def _can_share(self, key: Any, leader: Any) -> bool:
        same_options = label(key) not in self.options.keys or self._options(key) == self._options(leader)
        return same_options and self.items[key] == self.items[leader] and self._compresses(leader)

    def _shares(self, key: Any) -> bool:
        return key in self._leaders or key in self._leaders.values()

    def _store_columns(self, key: Any) -> int:
        return 2 if self._shares(key) else self.columns

    def _stored_leaders(self, states: Mapping[Any, Any]) -> dict[Any, Any]:
        keys = dict(enumerate(states))
        leaders = {key: keys[it["follows"]] for key, it in states.items() if isinstance(it, dict) and "follows" in it}
        for key, leader in leaders.items():
            alone = self.columns == 1 and list(leaders.values()).count(leader) == 1
            is_store = isinstance(states[leader], dict) and not states[leader].keys() & {"follows", "replaced"}
            if not (alone and is_store and self.items[key] == self.items[leader]):
                raise FormatError(f"{key!r} cannot share the frames of {leader!r}")
        return leaders

    def _compresses(self, key: Any) -> bool:
        (shape, dtype), options = self.items[key], self._options(key)
        named = not options.automatic and (len(self.items) == 1 or options is not self.options)
        grid = dtype.kind == "b" or (dtype.kind in "iu" and len(shape) > 1)
        longest_plain = _SCALAR_BYTES if named else _SHORT_GRID_BYTES if grid else _SHORT_BYTES
        return options.codec is not None and _nbytes(self.items[key]) > longest_plain

    def _create(self, key: Any, budget: Budget) -> list[Any]:
        (shape, dtype), options = self.items[key], self._options(key)
        if options.codec and self._compresses(key):
            slots, narrow = (self.rows, self.envs, self._store_columns(key)), options.elem_type is None
            return self._views(key, Store(slots, shape, options.elem_type or dtype, options.codec, narrow, budget))
        budget.claim(size := self.rows * self.envs * self.columns * _nbytes(self.items[key]))
        budget.plain_bytes += size
        return [np.zeros((self.rows, self.envs, *shape), dtype) for _ in range(self.columns)]

    def _views(self, key: Any, store: Store) -> list[Any]:
        return [CompressedArray._over(store, self.items[key][1], column) for column in range(store.columns)]

    def _hold(self, arrays: dict[Any, list[Any]]) -> None:
        arrays |= {key: arrays[leader][1:] for key, leader in self._leaders.items()}
        self.adopt([{key: it[column] for key, it in arrays.items()} for column in range(self.columns)])

    def _fits(self, key: Any) -> bool:
        return all((it[key].shape[2:], it[key].dtype) == self.items[key] for it in self.arrays)

    def _whole_store(self, key: Any) -> Store | None:
        """The store whose columns are the key's, if it is one that :meth:`_create` could have made."""
        store, _ = self._places[0].get(key, (None, 0))
        if not store or [it.get(key) for it in self._places] != [(store, n) for n in range(store.columns)]:
            return None
        return (
            store if self._fits(key) and store.dtype == (self._options(key).elem_type or self.items[key][1]) else None
        )

    def _account(self) -> None:
        enrolled: set[Any] = set(self.budget.stores)
        for store in self._members.keys() ^ enrolled:
            store.join(self.budget if store in self._members else Budget())
            store.suit_device(None)
        if self.device_codecs is not None:
            self.suit_device(self.device_codecs)
        plain = [it for column in self.arrays for it in column.values() if isinstance(it, np.ndarray)]
        self.budget.plain_bytes = sum(array.nbytes for array in plain)
        self._is_read_only = not all(array.flags.writeable for array in plain)
        wanted: list[dict[Any, tuple[tuple[int, ...], np.dtype, np.dtype | None]]] = []
        for arrays, places in zip(self.arrays, self._places, strict=True):
            narrow = {key: store.dtype for key, (store, _) in places.items() if store.dtype != arrays[key].dtype}
            if None not in places:  # a lone array is held to its elem_type even where it stays plain
                narrow[None] = self.options.elem_type
            wanted.append({key: (it.shape[1:], it.dtype, narrow.get(key)) for key, it in arrays.items()})
        self._wanted = wanted
        self.all_plain = not self._members
        self.narrows = any(narrow is not None for column in wanted for _, _, narrow in column.values())

    def _state(self, key: Any) -> Any:
        if key in self._leaders:
            return {"follows": list(self.items).index(self._leaders[key])}
        if key in self.stores or self._shares(key):
            return self._places[0][key][0].state()
        held = list({id(column[key]): column[key] for column in self.arrays}.values())  # one may be in both columns
        arrays = [state_of(it) if isinstance(it, CompressedArray) else copy_filled(it) for it in held]
        plain = len(held) == self.columns and self._fits(key) and not any(key in it for it in self._places)
        return arrays if plain else {"replaced": arrays}

    def _restore(self, key: Any, state: Any) -> list[Any]:
        (shape, dtype), what = self.items[key], f"array of {key!r}"
        if isinstance(state, list):
            return [stored_array(array, dtype, (self.rows, self.envs, *shape), what) for array in state]
        if "replaced" in state:
            arrays = [
                restore(CompressedArray.__new__(CompressedArray), it)
                if isinstance(it, dict)
                else stored_array(it, it.dtype, it.shape, what)
                for it in state["replaced"]
            ]
            return arrays * self.columns if len(arrays) == 1 else arrays
        store = Store.from_state(state, self.budget)
        found = store.rows, store.envs, store.columns, store.item_shape, store.dtype
        if found != (self.rows, self.envs, self._store_columns(key), shape, self._options(key).elem_type or dtype):
            raise FormatError(f"the frames stored for {key!r} do not fit the buffer's size and space")
        return self._views(key, store)


class HoldsFields(Stateful):
    _fields: Fields

    @property
    def _store_budget(self) -> Budget:
        return self._fields.budget

    @property
    def max_bytes(self) -> int | None:
        """Adding raises :class:`MemoryLimitError` rather than let the stored arrays take more memory than this."""
        return self._fields.budget.max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int | None) -> None:
        self._fields.budget.max_bytes = limit


def take_slots(array: Any, slots: np.ndarray) -> np.ndarray:
    """The items of a (rows, envs, ...) array at flat slots."""
    if type(array) is np.ndarray and array.flags.c_contiguous:
        shape = array.shape
        return array.reshape(shape[0] * shape[1], *shape[2:]).take(slots, 0)
    return np.asarray(array[np.divmod(slots, array.shape[1])])


def path(key: Any) -> tuple[Any, ...]:
    return () if key is None else key if isinstance(key, tuple) else (key,)


def subscripts(key: Any) -> str:
    return "".join(f"[{name!r}]" for name in path(key))


def label(key: Any) -> str:
    return "/".join(map(key_name, path(key))) or "observation"


def labels(keys: Collection[Any]) -> dict[Any, str]:
    """A different name for each key. ``("a", "b")`` has the same label as ``"a/b"``, so one of them is spelt out."""
    owners = {label(key): key for key in keys}
    return {key: label(key) if owners[label(key)] == key else subscripts(key) for key in keys}


def _nbytes(item: Item) -> int:
    return math.prod(item[0]) * item[1].itemsize
