"""NumPy's indexing rules, applied to an array that is not in memory.

The array's axes are its *lead*, whose flat *positions* are the items, and then the axes of an item. A selection is
carried out in pieces, so that one pixel of a million items does not take the memory of a million items.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Piece(NamedTuple):
    """``selection.arrange(result)[where]`` is ``items[within]``, given the (n, *item) at these positions."""

    positions: np.ndarray
    within: Any
    where: Any


class Selection:
    """What any index selects.

    :ivar shape: the shape of the result.
    :ivar positions: the item that each element of the result is in; it broadcasts to ``shape``.
    :ivar whole: whether the result is just the items at ``positions``, one after another.
    :ivar scalar: whether NumPy gives a scalar rather than an array.
    """

    def __init__(self, parts: list[Any], lead: Shape, item: Shape) -> None:
        self._lead, self._item = lead, item
        self.shape, self._block, self._axes = _lay_out(parts, lead + item)
        self.scalar = not self.shape and all(part is not Ellipsis for part in parts)
        self.positions = self._offsets(self._axes[: len(lead)], lead)
        first = len(self.shape) - len(item)
        self.whole = all(
            type(taken) is range and taken == range(size) and axis == first + number
            for number, ((taken, axis), size) in enumerate(zip(self._axes[len(lead) :], item, strict=True))
        )

    def ranges(self) -> list[range]:
        """What an index without arrays takes of each of the array's axes."""
        return [taken if type(taken) is range else range(taken, taken + 1) for taken, _ in self._axes]

    def arrange(self, result: np.ndarray) -> np.ndarray:
        """A view with the axes that go from item to item first, after a spare one in case there are none."""
        across = self._across()
        return result.transpose(*across, *(axis for axis in range(result.ndim) if axis not in across))[None]

    def pieces(self, most: int) -> Iterator[Piece]:
        """Pieces that each need, and each give, no more than ``most`` items' worth of elements."""
        if not math.prod(self.shape):
            return
        across, inner = self._across(), self._axes[len(self._lead) :]
        outer = (1, *(self.shape[axis] for axis in across))
        rest = tuple(size for axis, size in enumerate(self.shape) if axis not in across)
        positions = np.broadcast_to(self.arrange(self.positions), outer + (1,) * len(rest)).reshape(-1)
        order = np.argsort(positions, kind="stable")  # an item that is named often is decoded once
        positions = positions[order]
        elements = most * math.prod(self._item)
        if any(isinstance(taken, np.ndarray) for taken, _ in inner):
            elements //= 8  # NumPy works with an offset for each
        cuts = np.union1d(
            np.flatnonzero(np.diff(positions, prepend=-1))[::most],
            np.arange(0, len(order), max(min(elements // math.prod(rest), 1 << 16), 1)),
        )
        for start, stop in zip(cuts, [*cuts[1:], len(order)], strict=True):
            needed, which = np.unique(positions[start:stop], return_inverse=True)
            where = np.unravel_index(order[start:stop], outer)
            yield Piece(needed, self._within(which, where, outer, rest), where)

    def _within(self, which: np.ndarray, where: tuple[np.ndarray, ...], outer: Shape, rest: Shape) -> tuple[Any, ...]:
        inner, across = self._axes[len(self._lead) :], self._across()
        if not any(isinstance(taken, np.ndarray) for taken, _ in inner):  # slices are much quicker than coordinates
            spare = [axis for axis in range(len(self.shape)) if axis not in across]
            basic: list[Any] = [which]
            for taken, axis in inner:
                while type(taken) is range and spare.pop(0) != axis:
                    basic.append(None)
                basic.append(as_slice(taken) if type(taken) is range else taken)
            return *basic, *(None for _ in spare)
        within = [which.reshape(-1, *(1 for _ in rest))]
        for taken in inner:
            along = self.arrange(self._offsets([taken], (1,)))
            if math.prod(along.shape[: len(outer)]) == 1:
                within.append(along.reshape(along.shape[len(outer) :]))
            else:
                within.append(np.broadcast_to(along, outer + along.shape[len(outer) :])[where])
        return tuple(within)

    def _across(self) -> list[int]:
        axes = {axis for axis, size in enumerate(self.positions.shape) if size != 1}
        for taken, _ in self._axes[len(self._lead) :]:
            if isinstance(taken, np.ndarray) and any(taken.shape[axis] != 1 for axis in axes):
                axes.update(self._block)  # whole, so that the last of several writes to one element remains
        return sorted(axes)

    def _offsets(self, axes: list[tuple[Any, int]], sizes: Shape) -> np.ndarray:
        """The flat offsets that some of the array's axes give, with the axes of the result."""
        offsets: Any = None
        ndim = len(self.shape)
        for (taken, axis), size in zip(axes, sizes, strict=True):
            if type(taken) is range:
                taken = np.arange(taken.start, taken.stop, taken.step, dtype=np.int64)
                taken = taken.reshape((1,) * axis + (len(taken),) + (1,) * (ndim - axis - 1))
            offsets = taken if offsets is None else offsets * size + taken
        return offsets if isinstance(offsets, np.ndarray) else np.array(offsets, np.int64, ndmin=ndim)


class MaskSelection:
    """What a lone mask selects that reaches into the items. Coordinates would take many times the result's memory."""

    whole = scalar = False

    def __init__(self, mask: np.ndarray, lead: Shape, item: Shape) -> None:
        _check_mask(mask, lead + item, 0)
        self._mask, self._lead = mask, lead
        self._counts = mask.sum(axis=tuple(range(len(lead), mask.ndim))).reshape(-1)
        self.shape = (int(self._counts.sum()), *(lead + item)[mask.ndim :])

    def arrange(self, result: np.ndarray) -> np.ndarray:
        return result

    def pieces(self, most: int) -> Iterator[Piece]:
        needed, start = np.flatnonzero(self._counts), 0
        for first in range(0, len(needed), most):
            positions = needed[first : first + most]
            stop = start + int(self._counts[positions].sum())
            yield Piece(positions, self._mask[np.unravel_index(positions, self._lead)], slice(start, stop))
            start = stop


def selection_of(index: Any, lead: Shape, item: Shape) -> Selection | MaskSelection:
    parts = [_part(part) for part in (index if isinstance(index, tuple) else (index,))]
    if len(parts) == 1 and _is_mask(parts[0]) and len(lead) < parts[0].ndim <= len(lead + item):
        return MaskSelection(parts[0], lead, item)
    return Selection(parts, lead, item)


def gives_view(index: Any) -> bool:
    """Whether NumPy answers this index with a view, or with a scalar, rather than with a copy."""
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(part, np.ndarray) or isinstance(_part(part), np.ndarray) for part in parts)


def leading_positions(index: Any, lead: Shape) -> np.ndarray | None:
    """The flat positions that ``index`` gives on the ``lead`` axes, or None if it has other axes."""
    given = index if isinstance(index, tuple) else (index,)
    parts = [_part(part.cpu().numpy() if hasattr(part, "detach") else part) for part in given]
    if any(part is None for part in parts) or sum(map(_axes_taken, parts)) > len(lead):
        return None
    selection = Selection(parts, lead, ())
    return np.array(np.broadcast_to(selection.positions, selection.shape))


def in_bounds(part: np.ndarray, size: int, axis: int) -> np.ndarray:
    """An integer array as int64 places on an axis, counted from its start."""
    if part.size:
        low, high = int(part.min()), int(part.max())
        if low < -size or high >= size:
            raise _out_of_bounds(low if low < -size else high, size, axis)
        if low < 0:
            return part.astype(np.int64) % size
    return part.astype(np.int64, copy=False)


def _part(part: Any) -> Any:
    """One part of an index as None, an ellipsis, a slice, an int, a mask, or an integer array with axes."""
    if part is None or part is Ellipsis or type(part) in (int, slice):
        return part
    if not isinstance(part, np.ndarray):
        if not isinstance(part, bool | np.bool_):
            try:
                return operator.index(part)  # so NumPy takes a tensor of one element as an integer too
            except TypeError:
                pass
        part = np.asarray(part.detach().cpu() if hasattr(part, "detach") else part)
        part = part if part.size else part.astype(np.intp)
    if part.dtype.kind not in "biu":
        raise IndexError(f"only integers, slices and integer or boolean arrays are indices, not {part.dtype}")
    return np.asarray(part) if part.ndim or part.dtype == bool else int(part)


def _lay_out(parts: list[Any], sizes: Shape) -> tuple[Shape, range, list[tuple[Any, int]]]:
    """The result's shape; the block of its axes that index arrays make; and what is taken of each of the array's.

    That is an int, an array with the result's axes, or a range. A range comes with its axis in the result.
    """
    spare = len(sizes) - sum(map(_axes_taken, parts))
    ellipses = sum(part is Ellipsis for part in parts)
    if spare < 0:
        raise IndexError(f"too many indices: the array has {len(sizes)} axes, but {len(sizes) - spare} were indexed")
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    shape: list[int] = []
    axes: list[tuple[Any, int]] = []
    blocks: list[Shape] = []
    advanced: list[int] = []  # which parts are ints and arrays
    start = 0
    for number, part in enumerate(parts if ellipses else [*parts, Ellipsis]):
        if part is None:
            shape.append(1)
        elif part is Ellipsis or type(part) is slice:
            for size in sizes[len(axes) : len(axes) + (spare if part is Ellipsis else 1)]:
                taken = range(size) if part is Ellipsis else range(size)[part]
                axes.append((taken, len(shape)))
                shape.append(len(taken))
        else:
            # The block stands where the arrays stood, or comes first if anything separates them.
            start = len(shape) if not advanced else start if advanced[-1] == number - 1 else 0
            advanced.append(number)
            if type(part) is int:
                if not -(size := sizes[len(axes)]) <= part < size:
                    raise _out_of_bounds(part, size, len(axes))
                axes.append((part % size, 0))
            elif part.dtype == bool:
                _check_mask(part, sizes, len(axes))
                blocks.append((int(np.count_nonzero(part)),))
                axes += [(along, 0) for along in (part.nonzero() if part.ndim else ())]
            else:
                blocks.append(part.shape)
                axes.append((part, 0))
    if not blocks:
        return tuple(shape), range(0), axes
    try:
        block = blocks[0] if len(set(blocks)) == 1 else np.broadcast_shapes(*blocks)
    except ValueError:
        raise IndexError(f"index arrays of shapes {' and '.join(map(str, blocks))} do not broadcast") from None
    after = (1,) * (len(shape) - start)
    for number, (along, axis) in enumerate(axes):
        if isinstance(along, np.ndarray):
            along = in_bounds(np.broadcast_to(along, block) if 0 in block else along, sizes[number], number)
            axes[number] = along.reshape((1,) * (start + len(block) - along.ndim) + along.shape + after), 0
        elif axis >= start:
            axes[number] = along, axis + len(block)
    return (*shape[:start], *block, *shape[start:]), range(start, start + len(block)), axes


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def _axes_taken(part: Any) -> int:
    return 0 if part is None or part is Ellipsis else part.ndim if _is_mask(part) else 1


def _check_mask(mask: np.ndarray, sizes: Shape, axis: int) -> None:
    if mask.shape != (wanted := sizes[axis : axis + mask.ndim]):
        raise IndexError(f"a boolean index of shape {mask.shape} does not match the axes {wanted} from axis {axis}")


def as_slice(taken: range) -> slice:
    return slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)


def _out_of_bounds(index: int, size: int, axis: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
