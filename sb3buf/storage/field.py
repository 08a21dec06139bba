"""A *field* holds the arrays of one key, plain or compressed.

A field has one array of (rows, envs, *item) for each *column*. A replay buffer has two columns, ``obs`` and
``next_obs``, and other buffers have one. A step is written in three calls:

1. ``conform`` checks one column's values, and gives them the shape and dtype in which they are stored.
2. ``prepare`` stores the frames of all columns. It may raise, and changes nothing that can be seen.
3. ``commit`` puts the step at its position. It needs no memory, and may be repeated.
"""

import copy
import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3buf._kernels.tables import BLOCK, COUNT, USED
from sb3buf.codecs.casting import cast, cast_exactly
from sb3buf.codecs.contract import Codec, FormatError, as_bytes
from sb3buf.io.arrays import copy_filled, filled_bytes
from sb3buf.io.states import State, stored_array
from sb3buf.storage.array import CompressedArray, store_behind
from sb3buf.storage.budget import Budget
from sb3buf.storage.groups import GroupingStore
from sb3buf.storage.inputs import as_numbers, fit_batch, fit_dtype, piece_length
from sb3buf.storage.keys import Key, Shape, label, subscripts
from sb3buf.storage.report import MemoryReport
from sb3buf.storage.store import Store

Array = np.ndarray | CompressedArray
Dims = tuple[int, int, int]  # the numbers of rows, envs and columns
Ready = Any  # what ``prepare`` gives for one column: the values for a plain array, or ``Prepared`` frames
FieldState = State | list[np.ndarray]

# Records of this share of their items' size save no more than writing them out of order wastes.
_UNSHRUNK_SHARE = 0.8
_FEWEST_ITEMS_TO_JUDGE = 64


class Spec(NamedTuple):
    """What a key's items are, and how a buffer is asked to store them."""

    key: Key
    shape: Shape
    dtype: np.dtype
    elem_type: np.dtype | None  # to store elements in, if that is not ``dtype``
    codec: Codec | None  # None for plain arrays

    @property
    def stored_dtype(self) -> np.dtype:
        return self.dtype if self.elem_type is None else self.elem_type


class Field:
    """The arrays of one key, whatever they are. This class itself serves for those that a user has put in a buffer."""

    store: Store | None = None  # the store that has every column, where the buffer has made one
    column = 0  # the column of that store at which this field's begin

    def __init__(self, spec: Spec, arrays: Sequence[Array]) -> None:
        self.key = spec.key
        self.spec = spec
        self.arrays = list(arrays)
        self.rows = len(arrays[0])
        self.counted_rows = self.rows  # of its plain arrays; see Fields.count_rows
        self.columns_by_store: dict[Store, list[int]] = {}
        for column, array in enumerate(arrays):
            if isinstance(array, CompressedArray):
                self.columns_by_store.setdefault(array.store, []).append(column)
        self._suffix = subscripts(spec.key)
        self._fitting = [self._fitting_form(array) for array in arrays]

    def without_arrays(self) -> "Field":
        """A copy that keeps no array alive. The field itself stays whole, for an interrupted call may be using it."""
        emptied = copy.copy(self)
        emptied.arrays = []
        return emptied

    # Writing

    def conform(self, values: ArrayLike, name: str, column: int = 0) -> np.ndarray:
        """One step's values as (envs, *item), in the dtype that is stored; or an error that says why not.

        :param name: what the caller calls the values, for that error.
        """
        if type(values) is np.ndarray and (values.shape, values.dtype) == self._fitting[column]:
            return values
        name += self._suffix
        numbers = as_numbers(values, name)
        if ((1, *numbers.shape), numbers.dtype) == self._fitting[column]:  # a lone env's item, without a batch axis
            return numbers[None]
        array = self.arrays[column]
        check_writable(array, "an array that was put in the buffer")
        shape = array.shape
        batch = fit_batch(numbers, shape[1], shape[2:], name)
        return self._convert(batch, name, array)

    def conform_items(self, values: ArrayLike, lead: Shape, name: str) -> np.ndarray:
        """Values of (*lead, *item) as (n, *item), in the dtype that is stored; or an error that says why not."""
        name += self._suffix
        items = self._convert(as_numbers(values, name), name, self.arrays[0])
        expected = lead + self.spec.shape
        if items.shape != expected:
            raise ValueError(f"{name} has shape {items.shape}, but {expected} is expected")
        return items.reshape(math.prod(lead), *self.spec.shape)

    def prepare(self, *values: np.ndarray) -> Sequence[Ready]:
        """Store the frames of each column's conformed values, for :meth:`commit`. Hold the lock."""
        prepared: list[Ready] = list(values)
        for store, columns in self.columns_by_store.items():
            frames = store.prepare(*[values[column] for column in columns])
            for column, each in zip(columns, frames, strict=True):
                prepared[column] = each
        return prepared

    def commit(self, position: int, prepared: Sequence[Ready]) -> None:
        """Put a prepared step in a row. Hold the lock."""
        if position >= self.rows:
            raise beyond_last_row(position, self.rows)
        for column, values in enumerate(prepared):
            self.arrays[column][position] = values

    def _fitting_form(self, array: Array) -> tuple[Shape, np.dtype] | None:
        """The shape and dtype of a step that can go into an array just as it is, if any can."""
        if _is_read_only(array) or self._narrow_dtype(array) is not None:
            return None
        return array.shape[1:], array.dtype

    def _narrow_dtype(self, array: Array) -> np.dtype | None:
        """The other dtype that an array's values must fit, if there is one."""
        if isinstance(array, CompressedArray):
            return None if array.store.dtype == array.dtype else array.store.dtype
        # A lone array is held to its elem_type even where it stays plain.
        return self.spec.elem_type if self.key is None else None

    def _convert(self, values: np.ndarray, name: str, array: Array) -> np.ndarray:
        """Values in the dtype in which an array stores them."""
        values = fit_dtype(values, array.dtype, name)
        narrow_dtype = self._narrow_dtype(array)
        if narrow_dtype is None:
            return values
        try:
            narrowed = cast_exactly(values, narrow_dtype)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return narrowed if isinstance(array, CompressedArray) else values

    # Reading

    def gather(self, *slots: np.ndarray) -> list[np.ndarray]:
        """The items of each column at its own flat slots. Hold the lock."""
        return [take_slots(self.arrays[column], wanted) for column, wanted in enumerate(slots)]

    @property
    def plain_bytes(self) -> int:
        return sum(array[: self.counted_rows].nbytes for array in self.arrays if isinstance(array, np.ndarray))

    def report(self, filled: int) -> MemoryReport:
        """What the field holds, given how many of its slots have been filled. Hold the lock."""
        stores = self.columns_by_store
        uncompressed = self.plain_bytes
        if stores:
            uncompressed = filled * sum(math.prod(array.shape[2:]) * array.dtype.itemsize for array in self.arrays)
        return MemoryReport(
            stored=self.plain_bytes + sum(store.nbytes for store in stores),
            uncompressed=uncompressed,
            codec=", ".join(dict.fromkeys(getattr(array, "codec", "plain") for array in self.arrays)),
            batch_bytes=sum(store.decoder.nbytes for store in stores),
            device_bytes=sum(store.device_decoder.nbytes for store in stores if store.device_decoder),
            disk_bytes=sum(store.disk_bytes for store in stores),
        )

    def state(self) -> FieldState:
        """A copy of the field, for :func:`restore_field`. Hold the lock."""
        distinct = {id(array): array for array in self.arrays}  # one array may serve both columns
        states: list[State | np.ndarray] = []
        for array in distinct.values():
            if isinstance(array, CompressedArray):
                states.append(array.to_state())
            else:
                states.append(copy_filled(array))
        return {"replaced": states}


class PlainField(Field):
    """A NumPy array for each column."""

    arrays: list[np.ndarray]  # type: ignore[assignment]

    def prepare(self, *values: np.ndarray) -> Sequence[Ready]:
        return values

    def commit(self, position: int, prepared: Sequence[Ready]) -> None:
        # Only a replay buffer calls this, and a loop over its two columns would show in so quick an add.
        if position >= self.rows:
            raise beyond_last_row(position, self.rows)
        first, second = self.arrays
        first[position] = prepared[0]
        second[position] = prepared[1]

    def state(self) -> FieldState:
        return [copy_filled(array) for array in self.arrays]


class CompressedField(Field):
    """One store for all columns, so that they share their frames."""

    store: Store

    def __init__(self, spec: Spec, store: Store, arrays: Sequence[Array] = ()) -> None:
        if not arrays:
            arrays = [CompressedArray.over(store, column, spec.dtype) for column in range(store.columns)]
        super().__init__(spec, arrays)
        self.store = store

    def prepare(self, *values: np.ndarray) -> Sequence[Ready]:
        return self.store.prepare(*values)

    def commit(self, position: int, prepared: Sequence[Ready]) -> None:
        if 0 <= position < self.rows:
            self.store.commit_row(position, 0, prepared)
        else:
            super().commit(position, prepared)

    def gather(self, *slots: np.ndarray) -> list[np.ndarray]:
        columns = self.store.read(*slots, reuse=True)
        if self.store.dtype == self.spec.dtype:
            return columns
        return [cast(items, self.spec.dtype) for items in columns]

    def state(self) -> FieldState:
        return self.store.state()

    # Giving up the store, where there is one column. Hold the lock.

    def gains_nothing(self, filled_rows: int) -> bool:
        """Whether ``auto`` has failed to shrink the items, and keeps them in memory."""
        store = self.store
        is_our_choice = store.writer.selector.codec.name == "auto" and self.spec.elem_type is None
        if not is_our_choice or store.members or store.budget.directory or store.disk_bytes:
            return False
        # Overwritten items leave records behind for a while, and repeated items have none, so the larger count holds.
        segments = store.streams.segments
        record_bytes = store.streams.blocks.table[segments[..., BLOCK], USED].sum()
        fewest = min(_FEWEST_ITEMS_TO_JUDGE, store.rows * store.envs)
        items = max(segments[..., COUNT].sum(), filled_rows * store.envs, fewest)
        return record_bytes >= _UNSHRUNK_SHARE * items * store.item_bytes

    def is_shown(self) -> bool:
        """Whether a user holds an array, or a decoded view, whose writes go to the store."""
        # With a new array in its place, the one that has been handed out lives on only if someone has kept it.
        self.arrays = [CompressedArray.over(self.store, 0, self.spec.dtype)]
        # Only the budget and decoded views refer to a store weakly.
        return len(self.store.views) > 1 or weakref.getweakrefcount(self.store) > 1

    def as_plain(self) -> PlainField:
        """A copy of the items. Rows that were never written take no memory in it."""
        store = self.store
        array = np.zeros(self.arrays[0].shape, store.dtype)
        by_slot = array.reshape(-1, *store.item_shape)
        written = np.flatnonzero(store.index.by_slot)
        length = piece_length(store.item_bytes)
        for start in range(0, len(written), length):
            slots = written[start : start + length]
            by_slot[slots] = store.read(slots)[0]
        return PlainField(self.spec, [array])


class SharedField(Field):
    """One of two keys, such as a recording's ``obs`` and ``next_obs``, that each have a column of the same store.

    :param follows: for the second key, the number of the first among the buffer's keys.
    """

    store: Store

    def __init__(self, spec: Spec, store: Store, follows: int | None = None) -> None:
        self.store = store
        self.column = 0 if follows is None else 1
        self._follows = follows
        super().__init__(spec, [CompressedArray.over(store, self.column, spec.dtype)])

    def report(self, filled: int) -> MemoryReport:
        """Each of the two keys reports half of the frames, and the first reports the batches."""
        whole = super().report(filled)
        half = dataclasses.replace(whole, stored=self.arrays[0].nbytes, disk_bytes=whole.disk_bytes // 2)
        if self._follows is None:
            return half
        return dataclasses.replace(half, batch_bytes=0, device_bytes=0)

    def state(self) -> FieldState:
        if self._follows is None:
            return self.store.state()
        return {"follows": self._follows}


class PickledRows(NamedTuple):
    """Pickles, and is deep-copied, as a NumPy array in which only the first rows take memory."""

    array: np.ndarray

    def __reduce_ex__(self, protocol: object) -> tuple:
        array = self.array
        rows = slice(math.ceil(filled_bytes(as_bytes(array)) / array[0].nbytes))
        # Pickle assigns each pair of the last part, so this loads as `zeros(shape, dtype)[rows] = array[rows]`.
        return np.zeros, (array.shape, array.dtype), None, None, iter([(rows, array[rows])])


def create_field(spec: Spec, dims: Dims, budget: Budget) -> Field:
    """A field of zeros."""
    if spec.codec:
        store = GroupingStore(dims, spec.shape, spec.stored_dtype, spec.codec, spec.elem_type is None, budget)
        return CompressedField(spec, store)
    size = math.prod(dims + spec.shape) * spec.dtype.itemsize
    budget.claim(size)
    budget.plain_bytes += size
    rows, envs, columns = dims
    return PlainField(spec, [np.zeros((rows, envs, *spec.shape), spec.dtype) for _ in range(columns)])


def checked_array(key: Key, array: Array) -> Array:
    """The array, if a field can hold it."""
    is_plain = isinstance(array, np.ndarray) and array.dtype.kind in "biufc" and array.ndim > 1
    if is_plain or (isinstance(array, CompressedArray) and store_behind(array)):
        return array
    raise TypeError(
        f"the array of {label(key)} must be a NumPy array or a CompressedArray of (rows, envs, ...) numbers, "
        f"not {array!r:.80}"
    )


def field_over(spec: Spec, arrays: Sequence[Array]) -> Field:
    """A field of existing, checked arrays. It has the quickest class that suits them."""
    field = Field(spec, arrays)
    if any((array.shape[2:], array.dtype) != (spec.shape, spec.dtype) for array in arrays):
        return field
    if not field.columns_by_store and len({id(array) for array in arrays}) == len(arrays):
        return PlainField(spec, arrays)
    behind = [store_behind(array) for array in arrays if isinstance(array, CompressedArray)]
    for store in field.columns_by_store:
        is_whole = store.columns == len(arrays) and behind == [(store, column) for column in range(store.columns)]
        if is_whole and store.dtype == spec.stored_dtype:
            return CompressedField(spec, store, arrays)
    return field


def restore_field(spec: Spec, dims: Dims, budget: Budget, state: FieldState) -> Field:
    """The field whose state this is; or FormatError, if that does not fit the spec and the dims."""
    rows, envs, columns = dims
    what = f"array of {spec.key!r}"
    field: Field
    if isinstance(state, list):
        field = PlainField(spec, [stored_array(array, spec.dtype, (rows, envs, *spec.shape), what) for array in state])
    elif "replaced" in state:
        arrays = [checked_array(spec.key, _restore_array(stored, what)) for stored in state["replaced"]]
        field = field_over(spec, arrays * columns if len(arrays) == 1 else arrays)
    else:
        store = GroupingStore.from_state(state, budget)
        if store.item_shape != spec.shape or store.dtype != spec.stored_dtype:
            raise FormatError(f"the frames stored for {spec.key!r} do not fit the buffer's size and space")
        field = CompressedField(spec, store)
    if [array.shape[:2] for array in field.arrays] != [(rows, envs)] * columns:
        raise FormatError(f"the arrays stored for {spec.key!r} do not fit the buffer's size")
    return field


def _restore_array(stored: State | np.ndarray, what: str) -> Array:
    if isinstance(stored, dict):
        return CompressedArray.from_state(stored)
    return stored_array(stored, stored.dtype, stored.shape, what)


def _is_read_only(array: Array) -> bool:
    return isinstance(array, np.ndarray) and not array.flags.writeable


def check_writable(array: Array, name: str) -> None:
    if _is_read_only(array):
        raise ValueError(
            f"nothing can be added, since {name} is read-only. np.array(array) gives a copy that can be written to, "
            "and np.asarray(array) may not"
        )


def beyond_last_row(position: int, rows: int) -> IndexError:
    return IndexError(
        f"position {position} is out of bounds for arrays of {rows} rows. Assigning to buffer_size does not make them "
        "grow; compress(buffer, buffer_size=...) does"
    )


def take_slots(array: Array, slots: np.ndarray) -> np.ndarray:
    """The items of a (rows, envs, ...) array at flat slots, which are numbered ``row * envs + env``."""
    shape = array.shape
    if type(array) is np.ndarray and array.flags.c_contiguous:
        return array.reshape(shape[0] * shape[1], *shape[2:]).take(slots, 0)
    return np.asarray(array[np.divmod(slots, shape[1])])
