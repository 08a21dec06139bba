"""CompressedArray: a store that indexes like a NumPy array."""

import itertools
import math
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sb3buf.codecs.casting import cast, cast_exactly, numeric_dtype
from sb3buf.codecs.contract import FormatError, as_bytes
from sb3buf.codecs.options import Dtypes, Method, resolve
from sb3buf.io.states import MOST_AXES, Stateful, stored_dtype, stored_shape
from sb3buf.storage.atomic import Journal, between_calls, wholly
from sb3buf.storage.budget import Budget, Directory, format_bytes
from sb3buf.storage.indexing import MaskSelection, Selection, Shape, as_slice, gives_view, in_bounds, selection_of
from sb3buf.storage.inputs import as_numbers, as_sliceable, fit_batch, fit_dtype, piece_length, without_repeats
from sb3buf.storage.protocols import ActsAsArray, apply
from sb3buf.storage.store import Prepared, Store
from sb3buf.storage.views import DecodedView, Source


class CompressedArray(ActsAsArray, Stateful):
    """An array of ``(rows, envs, *item_shape)`` that holds each frame once, compressed. It starts as zeros.

    Indexing follows NumPy's rules, so ``array[3][0] = 5`` changes the array. Writing is cheapest a whole row at a
    time, in order, since each env's item is compared with the one written before it. NumPy's methods, operators and
    functions work too, on a decoded copy of the whole array (see docs/arrays.md).

    :param shape: ``(rows, envs, *item_shape)``, or ``(rows, *item_shape)`` with ``env_axis=False``.
    :param dtype: the type of the elements, which is any of NumPy's numeric types or bool.
    :param env_axis: whether the second axis is for envs that play side by side.
    :param compression_method: a name such as ``"zstd3"``, a codec's config, or a codec.
    :param compression_kwargs: arguments for the codec.
    :param dtypes: ``elem_type`` to store values in, and ``len_type`` and ``pos_type`` for ``rle``.
    :param auto_slice: for ``rle``, cut frames so that lengths and positions fit uint8.
    :param max_bytes: raise :class:`MemoryLimitError` rather than take more memory than this.
    :param directory: keep the frames in files there, instead of in memory (see docs/disk.md).
    """

    _kind = "CompressedArray"
    _own_attributes = "_store", "_dtype", "_column", "_flat", "_axes", "_swapped"
    _store: Store
    _dtype: np.dtype
    _column: int
    _flat: bool  # the items go env after env, by default on one leading axis
    _axes: tuple[Shape, Shape] | None = None  # the leading axes and an item's, if they have been reshaped
    _swapped = False  # NumPy would hold this with its first two axes swapped, and would copy to merge them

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
        directory: Directory = None,
    ) -> None:
        sizes = tuple(map(operator.index, shape))
        if not 1 + env_axis <= len(sizes) <= MOST_AXES or min(sizes) < 1:
            raise ValueError(f"shape must be (rows, {'envs, ' * env_axis}*item_shape), all positive, not {sizes}")
        codec, elem_type = resolve(compression_method, compression_kwargs, dtypes, auto_slice)
        own = numeric_dtype(dtype, "dtype")
        slots = sizes[0], sizes[1] if env_axis else 1, 1
        store = Store(slots, sizes[1 + env_axis :], elem_type or own, codec, elem_type is None, Budget(max_bytes))
        self._store, self._dtype, self._column, self._flat = store, own, 0, not env_axis
        store.views[id(self)] = self
        store.budget.use_directory(directory)

    @classmethod
    def from_array(cls, array: ArrayLike, **options: Any) -> "CompressedArray":
        """Compress an array, a few rows at a time if it is a memmap, an h5py dataset or the like.

        ``options`` are the constructor's; pass ``env_axis=False`` for (frames, ...).
        """
        source = as_sliceable(array, "array", options.get("env_axis", True))
        compressed = cls(source.shape, source.dtype.newbyteorder("="), **options)
        step = compressed._piece_rows
        for start in range(0, len(compressed), step):
            rows = slice(start, min(start + step, len(compressed)))
            compressed[rows] = source[rows]
        return compressed

    @classmethod
    def _over(cls, store: Store, dtype: np.dtype, column: int = 0, flat: bool = False) -> "CompressedArray":
        array = cls.__new__(cls)
        array._store, array._dtype, array._column, array._flat = store, dtype, column, flat
        store.views[id(array)] = array
        return array

    @property
    def store(self) -> Store:
        return self._store

    @property
    def column(self) -> int:
        return self._column

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._lead + self._item

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements that reading gives."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Everything held: records, indexes, dictionaries, open tails and slack.

        A replay buffer's ``observations`` and ``next_observations`` share theirs, and each reports half.
        """
        with self._store.lock:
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

    def reshape(self, *shape: Any, order: Any = "C", **options: Any) -> Any:
        """As NumPy's. The result stays compressed if it keeps the items apart, as ``(-1, *item_shape)`` does."""
        store, sizes = self._store, self._stand_in().reshape(*shape).shape
        products = list(itertools.accumulate(sizes, operator.mul))
        if order != "C" or options or store.rows * store.envs not in products or len(sizes) > MOST_AXES:
            return apply(np.ndarray.reshape, (self, sizes), {"order": order, **options})
        count = products.index(store.rows * store.envs) + 1
        count = len(self._lead) if sizes[: len(self._lead)] == self._lead else count
        swapped = self._swapped
        if swapped and (store.envs if self._flat else store.rows) not in products:  # NumPy's result is no view
            store, swapped = Store.from_state(store.state(), Budget()), False
            store.budget.use_directory(self._store.directory)
        return self._view(store, self._flat, (sizes[:count], sizes[count:]), swapped)

    def squeeze(self, axis: Any = None) -> Any:
        """As NumPy's. The result stays compressed."""
        return self.reshape(self._stand_in().squeeze(axis).shape)

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        """As NumPy's. The result stays compressed if the axes are the rows and the envs."""
        self._stand_in().swapaxes(axis1, axis2)  # NumPy checks the axes
        if {axis1 % self.ndim, axis2 % self.ndim} != {0, 1} or not self._has_both_axes:
            return apply(np.ndarray.swapaxes, (self, axis1, axis2), {})
        swapped = not self._swapped and 1 not in self._lead
        return self._view(self._store, not self._flat, (self._lead[::-1], self._item), swapped)

    def fill(self, value: Any) -> None:
        """Set every element, as ``array[...] = value`` does."""
        if np.ndim(value):
            raise ValueError(f"fill takes one number, not an array of shape {np.shape(value)}")
        self[...] = value

    def __getitem__(self, key: Any) -> Any:
        lead, item = self._lead, self._item
        if len(lead) == 1 and type(key) is np.ndarray and key.ndim and key.dtype.kind == "i":  # a rollout's batch
            return self._read(in_bounds(key, lead[0], 0), reuse=True).reshape(key.shape + item)
        selection = selection_of(key, lead, item)
        first = key[0] if isinstance(key, tuple) and key else key
        result = self._select(selection, reuse=isinstance(first, np.ndarray))
        if selection.scalar:
            return result[()]
        if isinstance(selection, Selection) and result.size and gives_view(key):
            return DecodedView.of(_Region(result, self, selection.ranges()))
        return result

    def _select(self, selection: Selection | MaskSelection, reuse: bool = False) -> np.ndarray:
        if isinstance(selection, Selection) and selection.whole and 0 not in selection.shape:
            return self._read(selection.positions, reuse).reshape(selection.shape)
        result = np.empty(selection.shape, self._dtype)
        arranged = selection.arrange(result)
        with self._store.lock:
            for positions, within, where in selection.pieces(self._piece_items):
                arranged[where] = self._read(positions)[within]
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        store = self._store
        if type(value) is Prepared:
            store.commit(key, self._column, value)
            return
        if type(value) is np.ndarray and value.dtype.kind == "O" and not value.ndim and type(value[()]) is Prepared:
            store.commit(key, self._column, value[()])
            return
        # `array[key] += 1` ends by assigning what it has stored already, and that must not fail in its turn.
        if isinstance(value, DecodedView) and value.source.lock is store.lock and _is_same(self[key], value):
            return
        self._assign(key, value)

    def _assign(self, key: Any, value: Any, journal: Journal | None = None) -> None:
        """:param journal: that of a larger write, which this one is a part of."""
        store, selection = self._store, selection_of(key, self._lead, self._item)
        values = self._fit(value, selection.shape, selection.whole)
        if not values.size:
            return
        with store.lock:
            few = 1 if self._flat else store.envs
            if isinstance(selection, Selection) and selection.whole and selection.positions.size <= few:
                slots = self._slots(selection.positions)
                store.put(slots, values.reshape(-1, *store.item_shape), self._column, journal)
            elif journal:
                self._put_pieces(selection, values, journal)
            else:
                wholly(partial(self._put_pieces, selection, values))

    @between_calls
    def _state(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"dtype": self._dtype.name, "column": self._column, "flat": self._flat}
        if self._axes:
            fields |= {"lead_shape": list(self._lead), "item_shape": list(self._item)}
        return {**fields, "max_bytes": self._store.budget.max_bytes, "store": self._store.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self._store = Store.from_state(state["store"], Budget())
        self._store.budget.max_bytes = state["max_bytes"]
        self._dtype, self._flat = stored_dtype(state["dtype"]), bool(state["flat"])
        self._column = operator.index(state["column"])
        if not 0 <= self._column < self._store.columns:
            raise FormatError(f"the index has no column {self._column}")
        if "lead_shape" in state:
            store = self._store
            lead = stored_shape(state["lead_shape"], np.dtype(np.uint8), store.rows * store.envs)
            item = stored_shape(state["item_shape"], store.dtype)
            if not lead or (math.prod(lead), math.prod(item)) != (store.rows * store.envs, math.prod(store.item_shape)):
                raise FormatError(f"the stored items cannot be shown as {lead} items of shape {item}")
            self._axes = lead, item
        self._store.views[id(self)] = self

    @property
    def store_budget(self) -> Budget:
        return self._store.budget

    @property
    def _lead(self) -> Shape:
        store = self._store
        return self._axes[0] if self._axes else (store.rows * store.envs,) if self._flat else (store.rows, store.envs)

    @property
    def _item(self) -> Shape:
        return self._axes[1] if self._axes else self._store.item_shape

    @property
    def _has_both_axes(self) -> bool:
        """Whether the leading axes are the store's rows and envs, in either order."""
        return self._lead == (self._store.rows, self._store.envs)[:: -1 if self._flat else 1]

    @property
    def _piece_items(self) -> int:
        """How many items to read at a time."""
        return piece_length(math.prod(self._item) * self._dtype.itemsize)

    @property
    def _piece_rows(self) -> int:
        """How many rows to write at a time; whole rows are the cheapest."""
        return max(self._piece_items // self._store.envs, 1)

    def _view(self, store: Store, flat: bool, axes: tuple[Shape, Shape], swapped: bool) -> "CompressedArray":
        if 1 in (store.rows, store.envs):  # both orders are the same, so take the one that suits the axes
            flat = axes[0] != (store.rows, store.envs)
        view = CompressedArray._over(store, self._dtype, self._column, flat)
        view._axes, view._swapped = None if axes == (view._lead, view._item) else axes, swapped
        return view

    def _slots(self, positions: np.ndarray) -> np.ndarray:
        store, positions = self._store, positions.reshape(-1)
        if self._flat:
            return positions % store.rows * store.envs + positions // store.rows
        return np.require(positions, np.int64, ["C", "W"])

    def _read(self, positions: np.ndarray, reuse: bool = False) -> np.ndarray:
        """The items at some positions, as (n, *item)."""
        items = self._store.read(self._slots(positions), column=self._column, reuse=reuse)[0]
        items = items if items.dtype == self._dtype else cast(items, self._dtype)
        return items.reshape(-1, *self._item) if self._axes else items

    def _fit(self, value: Any, shape: Shape, whole: bool) -> np.ndarray:
        """``value`` in the store's dtype and broadcast to ``shape``. Every check comes before the first write."""
        given = as_numbers(value, "value")
        values = cast_exactly(fit_dtype(without_repeats(given), self._dtype, "value"), self._store.dtype)
        values = values if values.shape == given.shape else np.broadcast_to(values, given.shape)
        if values.shape == shape:
            return values
        spare = max(values.ndim - len(shape), 0)
        try:
            return np.broadcast_to(values.reshape(values.shape[spare:]), shape)
        except ValueError:
            if not whole or math.prod(shape) != self._store.envs * math.prod(self._item):
                raise ValueError(f"value has shape {values.shape}, but {shape} is expected") from None
        return fit_batch(values, self._store.envs, self._item, "value").reshape(shape)

    def _put_pieces(self, selection: Any, values: np.ndarray, journal: Journal) -> None:
        store = self._store
        if isinstance(selection, Selection) and selection.whole:
            self._put_whole(self._slots(selection.positions), values, journal)
            return
        arranged = selection.arrange(values)
        for positions, within, where in selection.pieces(self._piece_rows * store.envs):
            slots = self._slots(positions)
            items = store.read(slots, column=self._column)[0].reshape(-1, *self._item)
            items[within] = arranged[where]
            self._put_whole(slots, items, journal)

    def _put_whole(self, slots: np.ndarray, values: np.ndarray, journal: Journal) -> None:
        """Write an item to each slot. ``values`` may be broadcast, so only a piece of it is laid out at a time."""
        store = self._store
        order = np.argsort(slots, kind="stable") if self._flat and store.envs > 1 else np.arange(len(slots))
        outer = (1, *values.shape[: values.ndim - len(self._item)])
        for start in range(0, len(slots), step := self._piece_rows * store.envs):
            piece = order[start : start + step]
            items = values[None][np.unravel_index(piece, outer)]
            store.put(slots[piece], items.reshape(-1, *store.item_shape), self._column, journal)

    def _decode(self) -> np.ndarray:
        # Laid out as NumPy's would be, since that decides the order in which floats are summed.
        if self._swapped and self._has_both_axes:
            return self.swapaxes(0, 1)._decode().swapaxes(0, 1)
        return self._select(selection_of(..., self._lead, self._item))

    def _as_view(self) -> np.ndarray:
        if self._swapped and self._has_both_axes:
            return self.swapaxes(0, 1)[:].swapaxes(0, 1)
        return self[:]

    def _update(self, values: np.ndarray, journal: Journal) -> None:
        self._assign(..., values, journal)

    def _locked(self) -> AbstractContextManager[Any]:
        return self._store.lock


class _Region(Source):
    """Values that were read from a range of each of an array's axes. They do not keep its frames alive."""

    def __init__(self, values: np.ndarray, array: CompressedArray, ranges: list[range]) -> None:
        super().__init__(values)
        self.lock = array._store.lock
        self._ranges = ranges
        self._store = weakref.ref(array._store)
        self._clearings = array._store.clearings
        self._settings = array._dtype, array._column, array._flat
        self._axes = array._lead, array._item
        self._swapped = array._swapped

    @property
    def has_gaps(self) -> bool:  # type: ignore[override]
        lengths = tuple(map(len, self._ranges))
        inner = slice(np.argmax(np.array(lengths) > 1) + 1, None)
        is_in_order = all(len(taken) == 1 or taken.step == 1 for taken in self._ranges)
        return self._swapped or not is_in_order or lengths[inner] != sum(self._axes, ())[inner]

    def check(self, part: np.ndarray) -> None:
        array = self._array()
        key, values = self._around(part)
        if array is not None and not _is_same(array[key], values):
            raise ValueError(
                "these values or their compressed array have changed since it was indexed, so this write could undo "
                "that change. To change the array, index it again; to change a copy, call .copy() first"
            )

    def store(self, part: np.ndarray, journal: Journal) -> None:
        array = self._array()
        if array is not None:
            array._assign(*self._around(part), journal)

    def _array(self) -> CompressedArray | None:
        """None once it is gone, or its store holds the next rollout."""
        store = self._store()
        if store is None or store.clearings != self._clearings:
            return None
        array = CompressedArray._over(store, *self._settings)
        array._axes = self._axes
        return array

    def _around(self, part: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
        """A key of the array, and its values, that cover a view. So a loop over a long slice stores each row once."""
        ranges = list(self._ranges)
        values = self.values.reshape([len(taken) for taken in ranges])
        axis = int(np.argmax(np.array(values.shape) > 1))
        offset = part.ctypes.data - values.ctypes.data
        reaches = (np.array(part.shape, np.int64) - 1) * part.strides
        first = (offset + int(reaches[reaches < 0].sum())) // values.strides[axis]
        last = (offset + int(reaches[reaches > 0].sum()) + part.itemsize - 1) // values.strides[axis]
        ranges[axis] = ranges[axis][first : last + 1]
        return tuple(map(as_slice, ranges)), values[(slice(None),) * axis + (slice(first, last + 1),)]


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays have the same bytes in the same layout, so that NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return np.array_equal(as_bytes(first), as_bytes(second))


def env_after_env(array: CompressedArray) -> CompressedArray:
    """A view whose one leading axis goes through each env's rows in turn."""
    return CompressedArray._over(array._store, array.dtype, array._column, flat=True)


def is_env_after_env(array: Any, store: Store) -> bool:
    """Whether :func:`env_after_env` made this of a store."""
    return isinstance(array, CompressedArray) and array._store is store and array._flat and not array._axes


def rows_and_envs(array: CompressedArray) -> CompressedArray:
    """What :func:`env_after_env` was given. Any other array is returned as it is."""
    return CompressedArray._over(array._store, array.dtype, array._column) if array._flat and not array._axes else array


def store_behind(array: CompressedArray) -> tuple[Store, int] | None:
    """The store and the column of an array that shows them just as they are, as (rows, envs, *item_shape)."""
    return None if array._flat or array._axes else (array._store, array._column)


array_over = CompressedArray._over
