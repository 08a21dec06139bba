"""The arrays of a state: how files and snapshots describe them, and how their unfilled rows are kept out of memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sb3buf.codecs.contract import FormatError, as_bytes
from sb3buf.io.checksums import Advance, verify
from sb3buf.io.mapping import PrivateCopy, owner_of
from sb3buf.io.states import State, stored_dtype, stored_shape

Tree = Any  # a state, or any part of one

_LONG_READ = 1 << 28  # from this many bytes on, loading shows its progress
_SCAN = 1 << 18  # the bytes that are searched for zeros at a time


def describe(array: object) -> State:
    """What a manifest says of an array. One that is *frozen* is never written to."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise TypeError(f"a file holds numbers, text and arrays, not {array!r:.80}")
    return {"dtype": array.dtype.name, "shape": array.shape, "frozen": not array.flags.writeable}


def describe_arrays(state: State, set_aside: Callable[[np.ndarray], State]) -> State:
    """A state with a description in place of each array.

    :param set_aside: takes an array's bytes, and gives the part of its description that says where those lie.
    """

    def replace(array: np.ndarray) -> State:
        native = array.dtype.newbyteorder("=")  # a description names no byte order
        return describe(array) | set_aside(as_bytes(array.astype(native, copy=False)))

    return _replace(state, replace)


def restore_arrays(tree: Tree, tag: str, read: Callable[[State, int], np.ndarray]) -> State:
    """A state with an array in place of each description, which is known by the key ``tag``.

    :param read: takes a description and the size of its array, and gives the bytes.
    """

    def replace(description: State) -> np.ndarray:
        dtype = stored_dtype(description["dtype"])
        shape = stored_shape(description["shape"], dtype, 1 << 60)
        return read(description, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    return _replace(tree, replace, tag)


def _replace(tree: Tree, replace: Callable, tag: str | None = None) -> Tree:
    """Saving and loading both walk a state with this, so one that is too deep to be loaded is refused on saving."""
    if isinstance(tree, np.ndarray):
        return replace(tree)
    if isinstance(tree, dict):
        # A user's key may be spelt as the tag is, but it leads to a codec.
        if tag and isinstance(tree.get(tag), int | list):
            return replace(tree)
        return {key: _replace(branch, replace, tag) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        return [_replace(branch, replace, tag) for branch in tree]
    return tree


def blank(size: int) -> np.ndarray:
    """Zeros for an array that a file holds only a part of. They take no memory until they are written."""
    try:
        return np.zeros(size, np.uint8)
    except MemoryError:
        raise FormatError(f"it describes an array of {size:,} bytes, which this machine cannot hold") from None


def filled_bytes(data: np.ndarray) -> int:
    """How many bytes come before the zeros at an array's end, such as those of rows that were never filled."""
    for stop in range(data.size, 0, -_SCAN):
        chunk = data[max(stop - _SCAN, 0) : stop]
        if chunk.max():
            return stop - int((chunk[::-1] != 0).argmax())
    return 0


def copy_filled(array: np.ndarray) -> np.ndarray:
    """A copy in which the zeros at the end take no memory, as they take none in the original."""
    owner = owner_of(array)
    if isinstance(owner, PrivateCopy):
        verify([owner.original])
    if not array.flags.c_contiguous or array.nbytes < _SCAN:
        return np.array(array)
    data = as_bytes(array)
    stop = filled_bytes(data)
    copy = np.zeros(array.shape, array.dtype)
    as_bytes(copy)[:stop] = data[:stop]
    return copy


@contextmanager
def progress(total: int) -> Iterator[Advance]:
    """Give the call that counts bytes as they are read. A bar appears where that takes seconds."""
    if total < _LONG_READ:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False) as bar:
        yield bar.update
