"""Named arrays that are written a step at a time, all or nothing. Every buffer keeps its frames in these."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3buf.codecs import get
from sb3buf.codecs.casting import cast, cast_exactly
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.options import Options
from sb3buf.io.states import LARGEST_ITEM, Stateful, stored_array, stored_dtype
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import Budget
from sb3buf.storage.inputs import as_numbers, fit_batch, fit_dtype
from sb3buf.storage.report import MemoryReport
from sb3buf.storage.store import Store

Item = tuple[tuple[int, ...], np.dtype]  # the shape and dtype of what one env gives in one step
Row = dict[Any, Any]  # by key, the items of every env

_SUMMED = "stored", "uncompressed", "batch_bytes"
_SHORT_BYTES = 512  # items this short stay plain: an index and a codec would gain little
_SCALAR_BYTES = 8  # the same, where a codec was asked for and there is nothing else that it could be meant for


class Fields:
    """For each key, ``columns`` arrays of (rows, envs, *item): compressed together, or plain where short.

    A key is None for a lone array, a name, or a tuple of names that leads into a deeper nest.
    """

    def __init__(
        self, items: Mapping[Any, Item], slots: tuple[int, int, int], options: Options, max_bytes: int | None,
        stored: list[Any] | None = None,
    ) -> None:  # fmt: skip
        self.items, self.options, (self.rows, self.envs, self.columns) = dict(items), options, slots
        self.budget = Budget(max_bytes if stored is None else None)
        self.lock = self.budget.lock
        self.stores: dict[Any, Store] = {}
        self.arrays: list[Row] = [{} for _ in range(self.columns)]
        self.item_bytes = sum(map(_nbytes, items.values()))
        if self.item_bytes > LARGEST_ITEM:
            raise ValueError(f"one step of one env takes {self.item_bytes:,} bytes; the limit is {LARGEST_ITEM:,}")
        for key, state in zip(items, [None] * len(items) if stored is None else stored, strict=True):
            self._set(key, self._create(key) if stored is None else self._restore(key, state))
        self.budget.max_bytes = max_bytes
        if stored is None:
            self.budget.expect(self.budget.plain_bytes)

    def conform(self, row: Mapping[Any, Any], field: str, like_sb3: bool = False) -> Row:
        """Each value as (envs, *item) in the dtype it is stored in, or an error that says why not."""
        conformed, elem_type = {}, self.options.elem_type
        for key, (shape, dtype) in self.items.items():
            values = row[key]
            if type(values) is not np.ndarray or values.dtype != dtype or values.shape != (self.envs, *shape):
                name = field + subscripts(key)
                values = fit_dtype(fit_batch(as_numbers(values, name), self.envs, shape, name), dtype, name, like_sb3)
            if elem_type is not None and (key in self.stores or key is None):
                try:
                    narrowed = cast_exactly(values, elem_type)
                except ValueError as error:
                    raise ValueError(f"{field}{subscripts(key)}: {error}") from None
                values = narrowed if key in self.stores else values
            conformed[key] = values
        return conformed

    def stage(self, *rows: Row) -> tuple[Row, ...]:
        """Store the frames of conformed rows, one for each column, and put ``Staged`` in their place."""
        for key, store in self.stores.items():
            for column, staged in enumerate(store.stage(*[row[key] for row in rows])):
                rows[column][key] = staged
        return rows

    def write(self, position: int, *rows: Row) -> None:
        """Put conformed rows, one for each column, at a position; or raise and change nothing."""
        with self.lock:
            stores = self.stores
            for column, row in enumerate(self.stage(*rows) if stores else rows):
                for key, value in row.items():
                    if key in stores:
                        stores[key].commit(position, column, value)
                    else:
                        self.arrays[column][key][position] = value

    def gather(self, *slots: np.ndarray) -> list[Row]:
        """Each column at its own flat slots, which the caller has checked. Shared frames are decoded once."""
        rows: list[Row] = [{}] if len(slots) == 1 else [{}, {}]
        with self.lock:
            for key, (shape, dtype) in self.items.items():
                if store := self.stores.get(key):
                    for column, items in enumerate(store.read(*slots, reuse=True)):
                        rows[column][key] = items if self.options.elem_type is None else cast(items, dtype)
                else:
                    for column, wanted in enumerate(slots):
                        flat = self.arrays[column][key].reshape(self.rows * self.envs, *shape)
                        rows[column][key] = flat.take(wanted, 0)
        return rows

    def clear(self) -> None:
        """Start again from zeros, in (rows, envs) order. Arrays that someone has kept stay as they were."""
        with self.lock:
            self.arrays, self.budget.plain_bytes = [{} for _ in self.arrays], 0
            for key in self.items:
                store = self.stores.get(key)
                if store and store.views:
                    self.budget.release(store)
                    store.budget = Budget()
                elif store:
                    store.clear()  # rather than a new store, which would have to learn its pipeline again
                self._set(key, store if store and not store.views else self._create(key))

    def report(self, filled_rows: int) -> MemoryReport:
        keys = {}
        for key, item in self.items.items():
            name, row_bytes = label(key), self.envs * self.columns * _nbytes(item)
            if store := self.stores.get(key):
                keys[name] = MemoryReport(store.nbytes, filled_rows * row_bytes, store.describe(), store.decoder.nbytes)
            else:
                keys[name] = MemoryReport(self.rows * row_bytes, self.rows * row_bytes, "plain")
        stored, plain, batches = (sum(getattr(it, name) for it in keys.values()) for name in _SUMMED)
        return MemoryReport(stored, plain, ", ".join(dict.fromkeys(it.codec for it in keys.values())), batches, keys)

    def state(self) -> dict[str, Any]:
        codec, elem_type = self.options
        with self.lock:
            arrays = [
                self.stores[key].state() if key in self.stores else [arrays[key] for arrays in self.arrays]
                for key in self.items
            ]
        name = None if elem_type is None else elem_type.name
        return {"codec": codec.get_config(), "elem_type": name, "max_bytes": self.budget.max_bytes, "arrays": arrays}

    @classmethod
    def from_state(cls, state: dict[str, Any], items: Mapping[Any, Item], slots: tuple[int, int, int]) -> "Fields":
        options = Options(get(state["codec"]), None if state["elem_type"] is None else stored_dtype(state["elem_type"]))
        return cls(items, slots, options, state["max_bytes"], list(state["arrays"]))

    def _create(self, key: Any) -> Store | list[np.ndarray]:
        (shape, dtype), (codec, elem_type) = self.items[key], self.options
        longest_plain = _SHORT_BYTES if self.options.automatic or len(self.items) > 1 else _SCALAR_BYTES
        if _nbytes(self.items[key]) > longest_plain:
            slots = self.rows, self.envs, self.columns
            return Store(slots, shape, elem_type or dtype, codec, elem_type is None, self.budget)
        self.budget.claim(self.rows * self.envs * self.columns * _nbytes(self.items[key]))
        return [np.zeros((self.rows, self.envs, *shape), dtype) for _ in self.arrays]

    def _restore(self, key: Any, state: Any) -> Store | list[np.ndarray]:
        shape, dtype = self.items[key]
        if isinstance(state, list):
            return [stored_array(array, dtype, (self.rows, self.envs, *shape), f"array of {key!r}") for array in state]
        store = Store.from_state(state, self.budget)
        found = store.rows, store.envs, store.columns, store.item_shape, store.dtype
        if found != (self.rows, self.envs, self.columns, shape, self.options.elem_type or dtype):
            raise FormatError(f"the frames stored for {key!r} do not fit the buffer's size and space")
        return store

    def _set(self, key: Any, held: Store | list[Any]) -> None:
        if isinstance(held, Store):
            self.stores[key] = held
            held = [CompressedArray._over(held, self.items[key][1], column) for column in range(self.columns)]
        else:
            self.budget.plain_bytes += sum(array.nbytes for array in held)
        for column, array in zip(self.arrays, held, strict=True):
            column[key] = array


class HoldsFields(Stateful):
    _fields: Fields

    @property
    def max_bytes(self) -> int | None:
        """Adding raises :class:`MemoryLimitError` rather than let the stored arrays hold more than this."""
        return self._fields.budget.max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int | None) -> None:
        self._fields.budget.max_bytes = limit


def path(key: Any) -> tuple[Any, ...]:
    return () if key is None else key if isinstance(key, tuple) else (key,)


def subscripts(key: Any) -> str:
    return "".join(f"[{name!r}]" for name in path(key))


def label(key: Any) -> str:
    return "/".join(map(str, path(key))) or "observation"


def _nbytes(item: Item) -> int:
    return math.prod(item[0]) * item[1].itemsize
