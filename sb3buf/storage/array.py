"""CompressedArray: a store that indexes like a NumPy array."""

import itertools
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sb3buf.codecs.casting import cast, cast_exactly, numeric_dtype
from sb3buf.codecs.contract import FormatError, as_bytes
from sb3buf.codecs.options import ARRAY_OPTIONS, Options
from sb3buf.io.states import MOST_AXES, State, Stateful, stored_dtype, stored_int, stored_shape
from sb3buf.storage.atomic import between_calls
from sb3buf.storage.budget import Budget, format_bytes
from sb3buf.storage.groups import GroupingStore
from sb3buf.storage.indexing import (
    Index,
    Selection,
    Taken,
    as_slice,
    gives_view,
    in_bounds,
    selection_of,
)
from sb3buf.storage.inputs import as_numbers, as_sliceable, fit_batch, fit_dtype, piece_length
from sb3buf.storage.journal import Journal, put_items, write_or_undo
from sb3buf.storage.keys import Shape
from sb3buf.storage.protocols import ActsAsArray, Guard, Value, apply, stand_in
from sb3buf.storage.store import Prepared, Store
from sb3buf.storage.views import DecodedView, Source, view_of

try:
    from numpy.lib.array_utils import byte_bounds
except ImportError:  # NumPy 1
    from numpy import byte_bounds  # type: ignore[attr-defined, no-redef]


class Arrangement(NamedTuple):
    """How an array shows the items of a store."""

    lead: Shape  # the axes along which the items lie
    item: Shape
    by_env: bool  # the items go env after env, and not row after row
    is_swapped: bool = False  # NumPy would hold this with its first two axes swapped, and would copy to merge them


def _usual_arrangement(store: Store, by_env: bool) -> Arrangement:
    """The items along (rows, envs), or env after env along one axis."""
    lead = (store.rows * store.envs,) if by_env else (store.rows, store.envs)
    return Arrangement(lead, store.item_shape, by_env)


def _is_usual(array: "CompressedArray", by_env: bool) -> bool:
    """Whether an array has the usual arrangement, however NumPy would hold it."""
    return array.arrangement[:3] == _usual_arrangement(array.store, by_env)[:3]


class CompressedArray(ActsAsArray, Stateful):
    """An array of ``(rows, envs, *item_shape)`` that holds each frame once, compressed. It starts as zeros.

    Indexing follows NumPy's rules, so ``array[3][0] = 5`` changes the array. Writing is cheapest a whole row at a
    time, in order, since each env's item is compared with the one written before it. NumPy's methods, operators and
    functions work too, on a decoded copy of the whole array (see docs/data.md), and so do ``ndim`` and ``size``.

    :param shape: ``(rows, envs, *item_shape)``, or ``(rows, *item_shape)`` with ``env_axis=False``.
    :param dtype: the type of the elements, which is any of NumPy's numeric types or bool.
    :param env_axis: whether the second axis is for envs that play side by side.
    :param options: the compression arguments ``compression_method``, ``compression_kwargs``, ``dtypes``,
        ``auto_slice``, ``max_bytes`` and ``directory`` (see docs/arguments.md).
    """

    _kind = "CompressedArray"
    _own_attributes = "store", "column", "arrangement", "_dtype"

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike = np.uint8, *, env_axis: bool = True, **options: Any
    ) -> None:
        sizes = tuple(operator.index(size) for size in shape)
        lead_axes = 2 if env_axis else 1
        if not lead_axes <= len(sizes) <= MOST_AXES or min(sizes) < 1:
            lead = "rows, envs" if env_axis else "rows"
            raise ValueError(f"shape must be ({lead}, *item_shape), all positive, not {sizes}")
        parsed = Options.parse("CompressedArray", options, ARRAY_OPTIONS)
        dtype = numeric_dtype(dtype, "dtype")
        elem_type = parsed.compression.elem_type
        store = GroupingStore(
            (sizes[0], sizes[1] if env_axis else 1, 1),
            sizes[lead_axes:],
            dtype if elem_type is None else elem_type,
            parsed.only_codec(),
            elem_type is None,
            Budget(parsed.max_bytes),
        )
        self._show(store, 0, dtype, _usual_arrangement(store, by_env=not env_axis))
        store.budget.use_directory(parsed.directory)

    @classmethod
    def from_array(cls, array: ArrayLike, **options: Any) -> "CompressedArray":
        """Compress an array, a few rows at a time if it is a memmap, an h5py dataset or the like.

        ``options`` are the constructor's; pass ``env_axis=False`` for (frames, ...).
        """
        source = as_sliceable(array, "array", options.get("env_axis", True))
        compressed = cls(source.shape, source.dtype.newbyteorder("="), **options)
        step = cls._items_per_piece(compressed) // compressed.store.envs
        for start in range(0, len(compressed), step):
            rows = slice(start, min(start + step, len(compressed)))
            compressed[rows] = source[rows]
        return compressed

    @classmethod
    def over(
        cls, store: Store, column: int, dtype: np.dtype, arrangement: Arrangement | None = None
    ) -> "CompressedArray":
        """An array that shows a column of an existing store, by default as (rows, envs, *item_shape).

        :meta private:
        """
        if arrangement is None:
            arrangement = _usual_arrangement(store, by_env=False)
        array = cls.__new__(cls)
        cls._show(array, store, column, dtype, arrangement)
        return array

    def _show(self, store: Store, column: int, dtype: np.dtype, arrangement: Arrangement) -> None:
        self.store = store
        self.column = column
        self.arrangement = arrangement
        self._dtype = dtype
        store.views[id(self)] = self

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.arrangement.lead + self.arrangement.item

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements that reading gives."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """Everything held: records, indexes, dictionaries, open tails and slack.

        A replay buffer's ``observations`` and ``next_observations`` share theirs, and each reports half.
        """
        with self.store.lock:
            return (self.store.nbytes + self.column) // self.store.columns

    @property
    def codec(self) -> str:
        """How new frames are being stored, in words."""
        return self.store.describe()

    def __len__(self) -> int:
        return self.arrangement.lead[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<CompressedArray {self.shape} {self.dtype} in {format_bytes(self.nbytes)}: {self.codec}>"

    # Views that stay compressed

    def reshape(self, *shape: Value, order: str = "C", **options: Value) -> Value:
        """As NumPy's. The result stays compressed if it keeps the items apart, as ``(-1, *item_shape)`` does.

        It is a view where NumPy's is. So ``swapaxes(0, 1).reshape(-1, *item_shape)`` gives a copy, unless there is only
        one row or one env. That copy is compressed too, and a write to it does not reach this array.
        """
        store = self.store
        lead, _, by_env, is_swapped = self.arrangement
        sizes = stand_in(self).reshape(*shape).shape
        products = list(itertools.accumulate(sizes, operator.mul))
        keeps_items_apart = math.prod(lead) in products
        if order != "C" or options or not keeps_items_apart or len(sizes) > MOST_AXES:
            return apply(np.ndarray.reshape, (self, sizes), {"order": order, **options})
        if sizes[: len(lead)] != lead:
            lead = sizes[: products.index(math.prod(lead)) + 1]
        outer_length = store.envs if by_env else store.rows
        if is_swapped and outer_length not in products:  # this merges swapped axes, so NumPy's result is a copy
            store = GroupingStore.from_state(store.state(), Budget())
            store.budget.use_directory(self.store.budget.directory)
            is_swapped = False
        return self._view(store, Arrangement(lead, sizes[len(lead) :], by_env, is_swapped))

    def squeeze(self, axis: Value = None) -> Value:
        """As NumPy's. The result stays compressed."""
        return self.reshape(stand_in(self).squeeze(axis).shape)

    def swapaxes(self, axis1: int, axis2: int) -> Value:
        """As NumPy's. The result is a compressed view if the axes are the rows and the envs.

        A :meth:`reshape` that then merges those two gives a copy, as in NumPy.
        """
        stand_in(self).swapaxes(axis1, axis2)  # NumPy checks the axes
        if {axis1 % self.ndim, axis2 % self.ndim} != {0, 1} or not self._has_rows_and_envs():
            return apply(np.ndarray.swapaxes, (self, axis1, axis2), {})
        lead, item, by_env, was_swapped = self.arrangement
        is_swapped = not was_swapped and 1 not in lead
        return self._view(self.store, Arrangement(lead[::-1], item, not by_env, is_swapped))

    def _has_rows_and_envs(self) -> bool:
        """Whether the leading axes are the store's rows and envs, in either order."""
        dims = self.store.rows, self.store.envs
        return self.arrangement.lead == (dims[::-1] if self.arrangement.by_env else dims)

    def _view(self, store: Store, arrangement: Arrangement) -> "CompressedArray":
        if 1 in (store.rows, store.envs):  # both orders are the same, so take the one that suits the axes
            arrangement = arrangement._replace(by_env=arrangement.lead != (store.rows, store.envs))
        return CompressedArray.over(store, self.column, self._dtype, arrangement)

    # Reading

    def __getitem__(self, index: Index) -> Value:
        lead, item, _, _ = self.arrangement
        if len(lead) == 1 and type(index) is np.ndarray and index.ndim and index.dtype.kind == "i":  # a rollout's batch
            return self._read(in_bounds(index, lead[0], 0), reuse=True)
        selection = selection_of(index, lead, item)
        is_view = gives_view(index)
        result = self._select(selection, reuse=not is_view)
        if selection.is_scalar:
            return result[()]
        if is_view and result.size:
            return view_of(_Region(result, self, selection.taken))
        return result

    def _select(self, selection: Selection, reuse: bool = False) -> np.ndarray:
        if 0 in selection.shape:
            return np.empty(selection.shape, self._dtype)
        if selection.is_whole:
            return self._read(selection.positions(), reuse).reshape(selection.shape)
        result = np.empty(selection.shape, self._dtype)
        arranged = selection.arrange(result)
        with self.store.lock:
            for positions, within, where in selection.pieces(self._items_per_piece()):
                arranged[where] = self._read(positions)[within]
        return result

    def _read(self, positions: np.ndarray, reuse: bool = False) -> np.ndarray:
        """The items at some positions, as (*positions.shape, *item_shape)."""
        [items] = self.store.read(self._slots(positions), column=self.column, reuse=reuse)
        if items.dtype != self._dtype:
            items = cast(items, self._dtype)
        return items.reshape(positions.shape + self.arrangement.item)

    def _slots(self, positions: np.ndarray) -> np.ndarray:
        positions = positions.ravel()
        if self.arrangement.by_env:
            envs, rows = np.divmod(positions, self.store.rows)
            return rows * self.store.envs + envs
        return positions

    def _items_per_piece(self) -> int:
        """How many items to read or write at a time. That is a number of whole rows, which are the cheapest."""
        envs = self.store.envs
        return envs * piece_length(envs * math.prod(self.arrangement.item) * self._dtype.itemsize)

    # Writing

    def fill(self, value: Value) -> None:
        """Set every element, as ``array[...] = value`` does."""
        if np.ndim(value):
            raise ValueError(f"fill takes one number, not an array of shape {np.shape(value)}")
        self[...] = value

    def __setitem__(self, index: Index, value: Value) -> None:
        # A buffer's add assigns frames that are stored already. SB3's own add wraps them in an array.
        frames = value[()] if type(value) is np.ndarray and not value.ndim else value
        if type(frames) is Prepared:
            self.store.commit(index, self.column, frames)
            return
        # `array[index] += 1` ends by assigning what it has stored already, and that must not fail in its turn.
        if isinstance(value, DecodedView) and value.source.lock is self.store.lock and _is_same(self[index], value):
            return
        self.write_back(value, None, index)

    def write_back(self, values: Value, journal: Journal | None, index: Index = ...) -> None:
        """Assign values, perhaps as a part of the larger write that has this journal.

        :meta private:
        """
        selection = selection_of(index, self.arrangement.lead, self.arrangement.item)
        values = self._fit(values, selection.shape)
        if not values.size:
            return
        with self.store.lock:
            if selection.is_whole and values.size <= self._items_per_piece() * math.prod(self.arrangement.item):
                self._put(selection.positions(), values, journal)
            elif journal:
                self._write_pieces(selection, values, journal)
            else:
                write_or_undo(partial(self._write_pieces, selection, values))

    def _fit(self, value: Value, shape: Shape) -> np.ndarray:
        """``value`` in the store's dtype and broadcast to ``shape``. Every check comes before the first write."""
        given = as_numbers(value, "value")
        values = given
        if 0 in given.strides:  # what was broadcast is converted only once
            values = given[tuple(slice(None if stride else 1) for stride in given.strides)]
        values = cast_exactly(fit_dtype(values, self._dtype, "value"), self.store.dtype)
        if values.shape == shape == given.shape:
            return values
        values = np.broadcast_to(values, given.shape)
        spare_axes = max(values.ndim - len(shape), 0)
        try:
            return np.broadcast_to(values.reshape(values.shape[spare_axes:]), shape)
        except ValueError:
            if shape != (self.store.envs, *self.store.item_shape):
                raise ValueError(f"value has shape {values.shape}, but {shape} is expected") from None
        return fit_batch(values, shape[0], shape[1:], "value")  # for a row, this can tell more

    def _write_pieces(self, selection: Selection, values: np.ndarray, journal: Journal) -> None:
        """Write a few items at a time, since ``values`` may be broadcast, or cover only a small part of each item."""
        arranged = selection.arrange(values)
        for positions, within, where in selection.pieces(self._items_per_piece()):
            if selection.is_whole:
                items = arranged[where]
                positions = positions[within[0]]  # an item that is named twice is written twice
            else:
                [items] = self.store.read(self._slots(positions), column=self.column)
                items.reshape(positions.shape + self.arrangement.item)[within] = arranged[where]
            self._put(positions, items, journal)

    def _put(self, positions: np.ndarray, values: np.ndarray, journal: Journal | None) -> None:
        """Write an item to each position."""
        slots = self._slots(positions)
        items = values.reshape(-1, *self.store.item_shape)
        if self.arrangement.by_env and self.store.envs > 1:  # row after row is cheaper
            order = np.argsort(slots, kind="stable")
            slots = slots[order]
            items = items[order]
        put_items(self.store, slots, items, self.column, journal)

    # What NumPy's functions need

    def decoded(self) -> np.ndarray:
        """:meta private:"""
        if self._is_held_swapped():
            return self.swapaxes(0, 1).decoded().swapaxes(0, 1)
        return self._select(selection_of(..., self.arrangement.lead, self.arrangement.item))

    def decoded_view(self) -> np.ndarray:
        """:meta private:"""
        if self._is_held_swapped():
            return self.swapaxes(0, 1)[:].swapaxes(0, 1)
        return self[:]

    def _is_held_swapped(self) -> bool:
        """Decoded values are laid out as NumPy's would be, since that decides the order in which floats are summed."""
        return self.arrangement.is_swapped and self._has_rows_and_envs()

    def write_lock(self) -> Guard:
        """:meta private:"""
        return self.store.lock

    # Saving

    @property
    def store_budget(self) -> Budget:
        """:meta private:"""
        return self.store.budget

    @between_calls
    def _state(self) -> State:
        lead, item, by_env, _ = self.arrangement
        state: State = {"dtype": self._dtype.name, "column": self.column, "flat": by_env}
        if not _is_usual(self, by_env):
            state["lead_shape"] = list(lead)
            state["item_shape"] = list(item)
        state["max_bytes"] = self.store.budget.max_bytes
        state["store"] = self.store.state()
        return state

    def _restore(self, state: State) -> None:
        store = GroupingStore.from_state(state["store"], Budget())
        store.budget.max_bytes = state["max_bytes"]
        column = stored_int(state["column"], "column", 0, store.columns - 1)
        arrangement = _usual_arrangement(store, bool(state["flat"]))
        if "lead_shape" in state:
            slots = store.rows * store.envs
            lead = stored_shape(state["lead_shape"], np.dtype(np.uint8), slots)
            item = stored_shape(state["item_shape"], store.dtype)
            if not lead or math.prod(lead) != slots or math.prod(item) != math.prod(store.item_shape):
                raise FormatError(f"the stored items cannot be shown as {lead} items of shape {item}")
            arrangement = Arrangement(lead, item, arrangement.by_env)
        self._show(store, column, stored_dtype(state["dtype"]), arrangement)


class _Region(Source):
    """Values that were read from a range of each of an array's axes. They do not keep its frames alive."""

    def __init__(self, values: np.ndarray, array: CompressedArray, taken: list[Taken]) -> None:
        super().__init__(values)
        self.lock = array.store.lock
        self._taken = taken
        self._store = weakref.ref(array.store)
        self._clearings = array.store.clearings
        self._column = array.column
        self._arrangement = array.arrangement

    def has_gaps(self) -> bool:
        lead, item, _, is_swapped = self._arrangement
        ranges, outer = self._ranges()
        is_in_order = all(len(along) == 1 or along.step == 1 for along in ranges)
        inner_lengths = tuple(len(along) for along in ranges[outer + 1 :])
        return is_swapped or not is_in_order or inner_lengths != (lead + item)[outer + 1 :]

    def check(self, part: np.ndarray) -> None:
        array = self._array()
        index, values = self._around(part)
        if array is not None and not _is_same(array[index], values):
            raise ValueError(
                "these values or their compressed array have changed since it was indexed, so this write could undo "
                "that change. To change the array, index it again; to change a copy, call .copy() first"
            )

    def store(self, part: np.ndarray, journal: Journal) -> None:
        array = self._array()
        index, values = self._around(part)
        if array is not None:
            array.write_back(values, journal, index)

    def _array(self) -> CompressedArray | None:
        """The array, or None once it is gone or its store holds the next rollout."""
        store = self._store()
        if store is None or store.clearings != self._clearings:
            return None
        return CompressedArray.over(store, self._column, self.values.dtype, self._arrangement)

    def _ranges(self) -> tuple[list[range], int]:
        """The range on each of the array's axes, and the outermost axis whose range is longer than one, or else 0."""
        ranges = [taken if isinstance(taken, range) else range(taken, taken + 1) for taken in self._taken]
        return ranges, int(np.argmax([len(along) > 1 for along in ranges]))

    def _around(self, part: np.ndarray) -> tuple[Index, np.ndarray]:
        """An index of the array, and its values, that cover a view. So a loop over a slice stores each row once."""
        ranges, outer = self._ranges()
        values = self.values.reshape([len(along) for along in ranges])
        # The view's lowest and highest byte tell which part of the outermost axis it lies in.
        start, stop = np.subtract(byte_bounds(part), values.ctypes.data, dtype=np.int64)
        covered = slice(start // values.strides[outer], (stop - 1) // values.strides[outer] + 1)
        ranges[outer] = ranges[outer][covered]
        before_outer = (slice(None),) * outer
        return tuple(map(as_slice, ranges)), values[(*before_outer, covered)]


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays have the same bytes in the same layout, so that NaN equals itself."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return np.array_equal(as_bytes(first), as_bytes(second))


def env_after_env(array: CompressedArray) -> CompressedArray:
    """A view whose one leading axis goes through each env's rows in turn."""
    return CompressedArray.over(array.store, array.column, array.dtype, _usual_arrangement(array.store, by_env=True))


def is_env_after_env(array: object, store: Store) -> bool:
    """Whether :func:`env_after_env` made this of a store."""
    return isinstance(array, CompressedArray) and array.store is store and _is_usual(array, by_env=True)


def rows_and_envs(array: CompressedArray) -> CompressedArray:
    """What :func:`env_after_env` was given. Any other array is returned as it is."""
    if _is_usual(array, by_env=True):
        return CompressedArray.over(array.store, array.column, array.dtype)
    return array


def store_behind(array: CompressedArray) -> tuple[Store, int] | None:
    """The store and the column of an array that shows them just as they are, as (rows, envs, *item_shape)."""
    if _is_usual(array, by_env=False):
        return array.store, array.column
    return None
