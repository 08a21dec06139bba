"""NumPy's indexing rules, applied to an array that is not in memory.

The array's axes are its *lead*, whose flat *positions* are the items, and then the axes of an item. A selection is
carried out in pieces, so that one pixel of a million items does not take the memory of a million items.

As in NumPy, the integers and arrays of an index are broadcast together, and give the result one *block* of axes. Each
slice gives it one more axis.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sb3buf.storage.inputs import on_host
from sb3buf.storage.keys import Shape

Index = Any  # whatever NumPy takes between brackets, or a part of that
Taken = range | int | np.ndarray  # what an index takes of one axis

_NO_OFFSET = np.zeros(1, np.int64)
_NO_BYTES = np.dtype("V0")  # an array of this dtype takes no memory


class Piece(NamedTuple):
    """``selection.arrange(result)[where]`` is ``items[within]``, given the items at these positions."""

    positions: np.ndarray
    within: Index
    where: Index


class Selection:
    """What any index selects.

    :ivar shape: the shape of the result.
    :ivar taken: what is taken of each of the array's axes.
    :ivar is_whole: whether the result consists of whole items, one after another.
    :ivar is_scalar: whether NumPy gives a scalar rather than an array.
    """

    is_whole = False
    is_scalar = False

    def __init__(self, parts: list[Index], lead: Shape, item: Shape) -> None:
        self._lead = lead
        sizes = lead + item
        parts = _spelled_out(parts, len(sizes))

        # NumPy checks the index and broadcasts the block. To make that quick, each slice takes just one element.
        narrowed = [slice(1) if type(part) is slice else part for part in parts]
        outline = np.empty(sizes, _NO_BYTES)[tuple(narrowed)]
        self.is_scalar = type(outline) is np.void

        self.taken, lengths, self._block_axis = _resolve(parts, sizes)
        block_end = self._block_axis + outline.ndim - len(lengths)
        self._block = outline.shape[self._block_axis : block_end]
        self.shape = (*lengths[: self._block_axis], *self._block, *lengths[self._block_axis :])
        self._of_item = self.taken[len(lead) :]
        self.is_whole = all(
            type(taken) is range and taken == range(size) for taken, size in zip(self._of_item, item, strict=True)
        )

    def positions(self) -> np.ndarray:
        """The items of a selection that is whole and not empty, in the result's order."""
        starts, offsets = self._starts_and_offsets()
        before_block = math.prod(self.shape[: self._block_axis])
        return (starts[:, None] + offsets.reshape(before_block, 1, -1)).ravel()

    def arrange(self, result: np.ndarray) -> np.ndarray:
        """A view with the block's axes and then the slices'. Each has a spare first axis, in case it has none."""
        block_axes = range(self._block_axis, self._block_axis + len(self._block))
        block_first = np.moveaxis(result, block_axes, range(len(block_axes)))
        return block_first.reshape(1, *self._block, 1, *_slice_lengths(self.taken))

    def pieces(self, most: int) -> Iterator[Piece]:
        """Pieces of a selection that is not empty, which each need no more than ``most`` items."""
        starts, offsets = self._starts_and_offsets()
        sliced_lead = 1, *_slice_lengths(self.taken[: len(self._lead)])

        # The block's elements are grouped by their items, so that an item that is named often is decoded once.
        distinct, start_numbers = np.unique(starts, return_inverse=True)
        per_group = max(most // len(offsets), 1)
        groups, number_in_group = np.divmod(start_numbers, per_group)
        in_order = np.argsort(groups, kind="stable")
        ends = np.cumsum(np.bincount(groups))

        for group, elements in enumerate(np.split(in_order, ends[:-1])):
            group_starts = distinct[group * per_group : (group + 1) * per_group]
            in_block = np.unravel_index(elements, (1, *self._block))
            in_items = [self._in_item(taken, in_block) for taken in self._of_item]
            # The slices alone may take too many items for one piece.
            for first in range(0, len(offsets), most):
                some = np.arange(first, min(first + most, len(offsets)))
                yield Piece(
                    positions=group_starts[:, None] + offsets[some],
                    within=(number_in_group[elements], slice(None), *in_items),
                    where=(*(along[:, None] for along in in_block), *np.unravel_index(some, sliced_lead)),
                )

    def _in_item(self, taken: Taken, in_block: tuple[np.ndarray, ...]) -> Index:
        """The index on an axis of the items, for some elements of the block."""
        if isinstance(taken, range):
            return as_slice(taken)
        return np.broadcast_to(taken, (1, *self._block))[in_block]

    def _starts_and_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """A selected item's position is a start, for its element of the block, plus an offset from the slices."""
        starts = np.zeros(self._block, np.int64)
        offsets = _NO_OFFSET
        stride = math.prod(self._lead)
        for taken, size in zip(self.taken, self._lead, strict=False):
            stride //= size
            if isinstance(taken, range):
                along = np.arange(taken.start, taken.stop, taken.step, dtype=np.int64)
                offsets = np.add.outer(offsets, along * stride)
            else:
                starts += taken % size * stride
        return starts.ravel(), offsets.ravel()


class MaskSelection(Selection):
    """What a lone mask selects that reaches into the items. Coordinates would take many times the result's memory."""

    def __init__(self, mask: np.ndarray, lead: Shape, item: Shape) -> None:
        sizes = lead + item
        if mask.shape != sizes[: mask.ndim]:
            raise IndexError(f"a boolean index of shape {mask.shape} does not match the array's shape {sizes}")
        self._mask = mask
        self._lead = lead
        self._counts = mask.sum(axis=tuple(range(len(lead), mask.ndim))).reshape(-1)  # for each item
        self.shape = (int(self._counts.sum()), *sizes[mask.ndim :])

    def arrange(self, result: np.ndarray) -> np.ndarray:
        return result

    def pieces(self, most: int) -> Iterator[Piece]:
        needed = np.flatnonzero(self._counts)
        start = 0
        for first in range(0, len(needed), most):
            positions = needed[first : first + most]
            stop = start + int(self._counts[positions].sum())
            yield Piece(positions, self._mask[np.unravel_index(positions, self._lead)], slice(start, stop))
            start = stop


def selection_of(index: Index, lead: Shape, item: Shape) -> Selection:
    parts = [_normalize(part) for part in parts_of(index)]
    if len(parts) == 1 and _is_mask(parts[0]) and parts[0].ndim > len(lead):
        return MaskSelection(parts[0], lead, item)
    return Selection(parts, lead, item)


def parts_of(index: Index) -> tuple[Index, ...]:
    return index if isinstance(index, tuple) else (index,)


def gives_view(index: Index) -> bool:
    """Whether NumPy answers this index with a view, or with a scalar, rather than with a copy."""
    return not any(isinstance(_normalize(part), np.ndarray) for part in parts_of(index))


def leading_positions(index: Index, lead: Shape) -> np.ndarray | None:
    """The flat positions that ``index`` gives on the ``lead`` axes, or None if it has other axes."""
    parts = [_normalize(on_host(part)) for part in parts_of(index)]
    if any(part is None for part in parts) or _count_axes(parts) > len(lead):
        return None
    selection = Selection(parts, lead, ())
    if 0 in selection.shape:
        return np.zeros(selection.shape, np.int64)
    return selection.positions().reshape(selection.shape)


def in_bounds(indices: np.ndarray, size: int, axis: int) -> np.ndarray:
    """A copy of an integer array, as int64 indices of an axis, counted from its start."""
    indices = indices.astype(np.int64)
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
    return indices % size


def as_slice(taken: range) -> slice:
    stop = taken.stop if taken.stop >= 0 else None
    return slice(taken.start, stop, taken.step)


def _normalize(part: Index) -> Index:
    """One part of an index as None, an ellipsis, a slice, an int or an array."""
    if part is None or part is Ellipsis or type(part) in (int, slice):
        return part
    if not isinstance(part, np.ndarray | bool | np.bool_):
        with suppress(TypeError):
            return operator.index(part)  # so NumPy takes a tensor of one element as an integer too
    array = np.asarray(on_host(part))
    if not array.size and not isinstance(part, np.ndarray):  # an empty list has no dtype of its own
        return array.astype(np.intp)
    return array


def _spelled_out(parts: list[Index], axes: int) -> list[Index]:
    """An index with a slice for each axis that it leaves out. An ellipsis stays, for it may divide the block."""
    slices = [slice(None)] * (axes - _count_axes(parts))
    for number, part in enumerate(parts):
        if part is Ellipsis:
            return parts[:number] + slices + parts[number:]
    return parts + slices


def _resolve(parts: list[Index], sizes: Shape) -> tuple[list[Taken], list[int], int]:
    """What a valid index takes of each axis; the lengths of the result's other axes; and the block's place there."""
    taken: list[Taken] = []
    lengths: list[int] = []
    block_axis = 0
    previous = None  # the number of the latest part that belongs to the block
    for number, part in enumerate(parts):
        if part is None:
            lengths.append(1)
        elif type(part) is slice:
            along = range(sizes[len(taken)])[part]
            taken.append(along)
            lengths.append(len(along))
        elif part is not Ellipsis:
            # The block stands where its parts stood, or comes first if anything separates them.
            if previous is None:
                block_axis = len(lengths)
            elif previous != number - 1:
                block_axis = 0
            previous = number
            if type(part) is int:
                taken.append(part % sizes[len(taken)])
            elif part.dtype != bool:
                taken.append(part.astype(np.int64, copy=False))
            elif part.ndim:
                taken += part.nonzero()
    return taken, lengths, block_axis


def _slice_lengths(axes: list[Taken]) -> list[int]:
    return [len(taken) for taken in axes if isinstance(taken, range)]


def _is_mask(part: Index) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def _count_axes(parts: list[Index]) -> int:
    """How many of the array's axes these parts name."""
    return sum(part.ndim if _is_mask(part) else 1 for part in parts if part is not None and part is not Ellipsis)
