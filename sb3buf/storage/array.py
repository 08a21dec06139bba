"""CompressedArray: a store that indexes like a NumPy array."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sb3buf.codecs.casting import cast, cast_exactly, numeric_dtype
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.options import Dtypes, Method, resolve
from sb3buf.io.states import MOST_AXES, Stateful, stored_dtype
from sb3buf.storage.budget import Budget, format_bytes
from sb3buf.storage.indexing import select
from sb3buf.storage.inputs import as_numbers, fit_batch, fit_dtype
from sb3buf.storage.store import Staged, Store

_PIECE_BYTES = 64 << 20


class CompressedArray(Stateful):
    """An array of (rows, envs, *item_shape) that holds each frame once, compressed. It starts as zeros.

    Reading follows NumPy's rules and gives a decoded copy. Writing is cheapest a whole row at a time, in
    order, since each env's item is compared with the one written before it.

    :param shape: ``(rows, envs, *item_shape)``, or ``(rows, *item_shape)`` with ``env_axis=False``.
    :param compression_method: a name such as ``"zstd3"``, a codec's config, or a codec.
    :param compression_kwargs: arguments for the codec.
    :param dtypes: ``elem_type`` to store values in, and ``len_type`` and ``pos_type`` for ``rle``.
    :param auto_slice: for ``rle``, cut frames so that lengths and positions fit uint8.
    :param max_bytes: raise :class:`MemoryLimitError` rather than hold more than this.
    """

    _kind = "CompressedArray"
    _store: Store
    _dtype: np.dtype
    _column: int
    _flat: bool  # one leading axis, env after env

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = np.uint8,
        *,
        env_axis: bool = True,
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        sizes = tuple(map(operator.index, shape))
        if not 1 + env_axis <= len(sizes) <= MOST_AXES or min(sizes) < 1:
            raise ValueError(f"shape must be (rows, {'envs, ' * env_axis}*item_shape), all positive, not {sizes}")
        codec, elem_type = resolve(compression_method, compression_kwargs, dtypes, auto_slice)
        own = numeric_dtype(dtype, "dtype")
        slots = sizes[0], sizes[1] if env_axis else 1, 1
        store = Store(slots, sizes[1 + env_axis :], elem_type or own, codec, elem_type is None, Budget(max_bytes))
        self._store, self._dtype, self._column, self._flat = store, own, 0, not env_axis

    @classmethod
    def from_array(cls, array: ArrayLike, **options: Any) -> "CompressedArray":
        """Compress an array. ``options`` are the constructor's; pass ``env_axis=False`` for (frames, ...)."""
        values = as_numbers(array, "array")
        compressed = cls(values.shape, values.dtype.newbyteorder("="), **options)
        for row, items in enumerate(values):
            compressed[row] = items
        return compressed

    @classmethod
    def _over(cls, store: Store, dtype: np.dtype, column: int = 0, flat: bool = False) -> "CompressedArray":
        array = cls.__new__(cls)
        array._store, array._dtype, array._column, array._flat = store, dtype, column, flat
        store.views[id(array)] = array
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._lead, *self._store.item_shape)

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Everything held: records, indexes, dictionaries, open tails and slack.

        A replay buffer's ``observations`` and ``next_observations`` share theirs, and each reports half.
        """
        return (self._store.nbytes + self._column) // self._store.columns

    @property
    def codec(self) -> str:
        """How new frames are being stored, in words."""
        return self._store.describe()

    def __len__(self) -> int:
        return self._lead[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<CompressedArray {self.shape} {self.dtype} in {format_bytes(self.nbytes)}: {self.codec}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a CompressedArray cannot become a NumPy array without decoding into a copy")
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        selection = select(key, self._lead, len(self._store.item_shape))
        if selection is None:
            return self._get_elements(key)
        positions, within = selection
        if within.count(slice(None)) == len(within):
            first = key[0] if isinstance(key, tuple) and key else key
            items = self._read(positions, reuse=isinstance(first, np.ndarray))
            return items if items.ndim else items[()]
        # In pieces, so that one pixel of a million items does not take the memory of a million items.
        pieces = np.array_split(positions.reshape(-1), positions.size * self._store.item_bytes // _PIECE_BYTES + 1)
        parts = np.concatenate([self._read(piece)[(slice(None), *within)].copy() for piece in pieces])
        return parts.reshape(positions.shape + parts.shape[1:])[()]

    def __eq__(self, other: Any) -> Any:
        return self[:] == other

    def __ne__(self, other: Any) -> Any:
        return self[:] != other

    def __setitem__(self, key: Any, value: Any) -> None:
        store = self._store
        if type(value) is np.ndarray and value.dtype.kind == "O" and not value.ndim and type(value[()]) is Staged:
            store.commit(key, self._column, value[()])
            return
        selection = select(key, self._lead, len(store.item_shape))
        if selection is None:
            raise IndexError("to assign, index rows and envs in any way, and each item with slices only")
        positions, within = selection
        values = fit_dtype(as_numbers(value, "value"), self._dtype, "value")
        if values.ndim == 0 or within.count(slice(None)) < len(within):
            items = self._read(positions)
            items[(..., *within)] = values
        elif values.shape != (*positions.shape, *store.item_shape) and positions.size == store.envs:
            items = fit_batch(values, positions.size, store.item_shape, "value")
        elif values.shape != (wanted := (*positions.shape, *store.item_shape)):
            raise ValueError(f"value has shape {values.shape}, but {wanted} is expected")
        else:
            items = values
        store.put(self._slots(positions), cast_exactly(items, store.dtype).reshape(-1, *store.item_shape), self._column)

    def _state(self) -> dict[str, Any]:
        fields = {"dtype": self._dtype.name, "column": self._column, "flat": self._flat}
        return {**fields, "max_bytes": self._store.budget.max_bytes, "store": self._store.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self._store = Store.from_state(state["store"], Budget())
        self._store.budget.max_bytes = state["max_bytes"]
        self._dtype, self._flat = stored_dtype(state["dtype"]), bool(state["flat"])
        self._column = operator.index(state["column"])
        if not 0 <= self._column < self._store.columns:
            raise FormatError(f"the index has no column {self._column}")

    @property
    def _lead(self) -> tuple[int, ...]:
        store = self._store
        return (store.rows * store.envs,) if self._flat else (store.rows, store.envs)

    def _slots(self, positions: np.ndarray) -> np.ndarray:
        store, positions = self._store, positions.reshape(-1)
        if self._flat:
            return positions % store.rows * store.envs + positions // store.rows
        return np.require(positions, np.int64, ["C", "W"])

    def _read(self, positions: np.ndarray, reuse: bool = False) -> np.ndarray:
        items = self._store.read(self._slots(positions), column=self._column, reuse=reuse)[0]
        items = items if items.dtype == self._dtype else cast(items, self._dtype)
        return items.reshape((*positions.shape, *self._store.item_shape))

    def _get_elements(self, index: Any) -> Any:
        """Let NumPy apply ``index`` to each element's position, then fetch those elements."""
        lead, item = self._lead, self._store.item_shape
        positions = np.arange(math.prod(lead)).reshape(*lead, *(1 for _ in item))
        positions = np.broadcast_to(positions, self.shape)[index]
        elements = np.broadcast_to(np.arange(math.prod(item)).reshape(item), self.shape)[index]
        needed, which = np.unique(positions, return_inverse=True)
        return self._read(needed).reshape(len(needed), math.prod(item))[which.reshape(np.shape(elements)), elements]


def env_after_env(array: CompressedArray) -> CompressedArray:
    """A view whose one leading axis goes through each env's rows in turn."""
    return CompressedArray._over(array._store, array.dtype, array._column, flat=True)


def rows_and_envs(array: CompressedArray) -> CompressedArray:
    """What :func:`env_after_env` was given."""
    return CompressedArray._over(array._store, array.dtype, array._column)


def store_behind(array: CompressedArray) -> tuple[Store, int] | None:
    """The store and the column of an array that shows them just as they are, as (rows, envs, *item_shape)."""
    return None if array._flat else (array._store, array._column)
