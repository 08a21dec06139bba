"""Named arrays that are written a step at a time, all or nothing. Every buffer keeps its frames in these."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3buf import codecs
from sb3buf.buffers._report import MemoryReport
from sb3buf.buffers._spaces import Item, subscripts
from sb3buf.codecs._casting import cast, cast_exactly
from sb3buf.storage import CompressedArray, FormatError
from sb3buf.storage._budget import Budget
from sb3buf.storage._inputs import as_numbers, fit_batch, fit_dtype
from sb3buf.storage._options import Dtypes, Method, resolve
from sb3buf.storage._state import LARGEST_ITEM, Stateful, stored_array, stored_dtype
from sb3buf.storage._store import Store

_SHORT_BYTES = 512  # items this short stay plain: an index and a codec would gain little
_SCALAR_BYTES = 8  # the same, where a codec was asked for and there is nothing else that it could be meant for


@dataclass(frozen=True)
class Options:
    codec: codecs.Codec
    elem_type: np.dtype | None
    max_bytes: int | None

    @classmethod
    def parse(
        cls,
        *,
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,  # accepted and unused: decoders need none
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
        **unknown: Any,
    ) -> "Options":
        if unknown:
            raise TypeError(f"unknown buffer argument {min(unknown)!r}")
        return cls(*resolve(compression_method, compression_kwargs, dtypes, auto_slice), Budget(max_bytes).max_bytes)


class Fields:
    """For each key, ``columns`` arrays of (rows, envs, *item): compressed together, or plain where short.

    A key is None for a lone observation, a Dict space's key, or a tuple that leads into a nest.
    """

    def __init__(
        self,
        items: Mapping[Any, Item],
        rows: int,
        envs: int,
        columns: int,
        options: Options,
        stored: list[Any] | None = None,
    ) -> None:
        self.items, self.rows, self.envs, self.columns = dict(items), rows, envs, columns
        self.codec, self.elem_type = options.codec, options.elem_type
        self.budget = Budget(options.max_bytes if stored is None else None)
        self.stores: dict[Any, Store] = {}
        self.arrays: list[dict[Any, Any]] = [{} for _ in range(columns)]
        self.item_bytes = sum(map(_nbytes, items.values()))
        if self.item_bytes > LARGEST_ITEM:
            raise ValueError(f"one step of one env takes {self.item_bytes:,} bytes; the limit is {LARGEST_ITEM:,}")
        for key, state in zip(items, [None] * len(items) if stored is None else stored, strict=True):
            arrays = self._create(key) if stored is None else self._restore(key, state)
            for column, array in zip(self.arrays, arrays, strict=True):
                column[key] = array
        self.budget.max_bytes = options.max_bytes
        if stored is None:
            self.budget.expect(self.budget.plain_bytes)

    def conform(self, row: Mapping[Any, Any], field: str, like_sb3: bool = False) -> dict[Any, np.ndarray]:
        """Each value as (envs, *item) in the dtype it is stored in, or an error that says why not."""
        conformed = {}
        for key, (shape, dtype) in self.items.items():
            values = row[key]
            if type(values) is not np.ndarray or values.dtype != dtype or values.shape != (self.envs, *shape):
                name = field + subscripts(_path(key))
                values = fit_dtype(fit_batch(as_numbers(values, name), self.envs, shape, name), dtype, name, like_sb3)
            if self.elem_type is not None and (key in self.stores or key is None):
                try:
                    narrowed = cast_exactly(values, self.elem_type)
                except ValueError as error:
                    raise ValueError(f"{field}{subscripts(_path(key))}: {error}") from None
                values = narrowed if key in self.stores else values
            conformed[key] = values
        return conformed

    def stage(self, *rows: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        """Store the frames of conformed rows, one for each column, and put ``Staged`` in their place."""
        for key, store in self.stores.items():
            for row, staged in zip(rows, store.stage(*[row[key] for row in rows]), strict=True):
                row[key] = staged
        return rows

    def commit(self, position: int, column: int, row: dict[Any, Any]) -> None:
        for key, value in row.items():
            if key in self.stores:
                self.stores[key].commit(position, column, value)
            else:
                self.arrays[column][key][position] = value

    def read(self, slots: np.ndarray) -> list[dict[Any, np.ndarray]]:
        """Every column at flat ``slots``, which the caller has checked. Shared frames are decoded once."""
        columns: list[dict[Any, np.ndarray]] = [{}] if self.columns == 1 else [{}, {}]
        for key, (shape, dtype) in self.items.items():
            if store := self.stores.get(key):
                for column, items in enumerate(store.read(slots, 0, self.columns, True)):
                    columns[column][key] = items if self.elem_type is None else cast(items, dtype)
            else:
                for column, arrays in enumerate(self.arrays):
                    columns[column][key] = arrays[key].reshape(self.rows * self.envs, *shape).take(slots, 0)
        return columns

    def clear(self) -> None:
        """Start again from zeros, in (rows, envs) order. Arrays that someone has kept stay as they were."""
        self.arrays, self.budget.plain_bytes = [{} for _ in self.arrays], 0
        for key in self.items:
            store = self.stores.get(key)
            if store and store.views:
                self.budget.release(store)
            elif store:
                store.clear()  # rather than a new store, which would have to learn its format again
            arrays = self._adopt(key, store) if store and not store.views else self._create(key)
            for column, array in zip(self.arrays, arrays, strict=True):
                column[key] = array

    def report(self, filled_rows: int) -> MemoryReport:
        keys = {}
        for key, item in self.items.items():
            name = "/".join(map(str, _path(key))) or "observation"
            row_bytes = self.envs * self.columns * _nbytes(item)
            if store := self.stores.get(key):
                keys[name] = MemoryReport(store.nbytes, filled_rows * row_bytes, store.describe(), store.pool.nbytes)
            else:
                keys[name] = MemoryReport(self.rows * row_bytes, self.rows * row_bytes, "plain")
        parts = keys.values()
        return MemoryReport(
            sum(part.stored for part in parts),
            sum(part.uncompressed for part in parts),
            ", ".join(dict.fromkeys(part.codec for part in parts)),
            sum(part.batch_bytes for part in parts),
            keys,
        )

    def state(self) -> dict[str, Any]:
        return {
            "codec": self.codec.get_config(),
            "elem_type": None if self.elem_type is None else self.elem_type.name,
            "max_bytes": self.budget.max_bytes,
            "arrays": [
                self.stores[key].state() if key in self.stores else [arrays[key] for arrays in self.arrays]
                for key in self.items
            ],
        }

    @classmethod
    def from_state(
        cls, state: dict[str, Any], items: Mapping[Any, Item], rows: int, envs: int, columns: int
    ) -> "Fields":
        elem_type = None if state["elem_type"] is None else stored_dtype(state["elem_type"])
        options = Options(codecs.get(state["codec"]), elem_type, state["max_bytes"])
        return cls(items, rows, envs, columns, options, list(state["arrays"]))

    def _create(self, key: Any) -> list[Any]:
        shape, dtype = item = self.items[key]
        short = _SHORT_BYTES if self.codec.name == "auto" or len(self.items) > 1 else _SCALAR_BYTES
        if _nbytes(item) <= short:
            self._count_plain(item)
            return [np.zeros((self.rows, self.envs, *shape), dtype) for _ in self.arrays]
        slots, stored = (self.rows, self.envs, self.columns), self.elem_type or dtype
        return self._adopt(key, Store(slots, shape, stored, self.codec, self.elem_type is None, self.budget))

    def _restore(self, key: Any, state: Any) -> list[Any]:
        shape, dtype = item = self.items[key]
        if isinstance(state, list):
            self._count_plain(item)
            return [stored_array(array, dtype, (self.rows, self.envs, *shape), f"array of {key!r}") for array in state]
        store = Store.from_state(state, self.budget)
        found = store.rows, store.envs, store.columns, store.item_shape, store.dtype
        if found != (self.rows, self.envs, self.columns, shape, self.elem_type or dtype):
            raise FormatError(f"the frames stored for {key!r} do not fit the buffer's size and space")
        return self._adopt(key, store)

    def _adopt(self, key: Any, store: Store) -> list[Any]:
        self.stores[key] = store
        return [CompressedArray._over(store, self.items[key][1], column) for column in range(self.columns)]

    def _count_plain(self, item: Item) -> None:
        size = self.rows * self.envs * self.columns * _nbytes(item)
        self.budget.claim(size)
        self.budget.plain_bytes += size


class HoldsFields(Stateful):
    _fields: Fields

    @property
    def max_bytes(self) -> int | None:
        """Adding raises :class:`MemoryLimitError` rather than let the stored arrays hold more than this."""
        return self._fields.budget.max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int | None) -> None:
        self._fields.budget.max_bytes = limit


def _nbytes(item: Item) -> int:
    return math.prod(item[0]) * item[1].itemsize


def _path(key: Any) -> tuple[Any, ...]:
    return () if key is None else key if isinstance(key, tuple) else (key,)
