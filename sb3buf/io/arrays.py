"""What files and snapshots share: how the arrays of a state are described, and read back."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sb3buf.codecs.contract import FormatError, as_bytes
from sb3buf.io.checksums import verify
from sb3buf.io.mapping import PrivateCopy
from sb3buf.io.states import stored_dtype, stored_shape

_LONG_READ, _SCAN = 1 << 28, 1 << 18


def replaced(tree: Any, replace: Callable[[Any], Any], tag: str | None = None) -> Any:
    """A state with something else in place of each array; or, given a tag, of each dict that has it."""
    if isinstance(tree, np.ndarray) if tag is None else _is_tagged(tree, tag):
        return replace(tree)
    if isinstance(tree, dict):
        return {key: replaced(it, replace, tag) for key, it in tree.items()}
    return [replaced(it, replace, tag) for it in tree] if isinstance(tree, list | tuple) else tree


def _is_tagged(tree: Any, tag: str) -> bool:
    """A user's key may be spelt as the tag is, but it leads to a codec."""
    return isinstance(tree, dict) and isinstance(tree.get(tag), int | list)


def description(array: Any) -> dict[str, Any]:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise TypeError(f"a file holds numbers, text and arrays, not {array!r:.80}")
    return {"dtype": array.dtype.name, "shape": array.shape, "frozen": not array.flags.writeable}


def stored_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of an array in the byte order that its description implies."""
    return as_bytes(array.astype(array.dtype.newbyteorder("="), copy=False))


def layout_of(described: dict[str, Any]) -> tuple[np.dtype, tuple[int, ...], int]:
    """The dtype, the shape and the bytes."""
    dtype = stored_dtype(described.get("dtype"))
    shape = stored_shape(described.get("shape"), dtype, 1 << 60)
    return dtype, shape, math.prod(shape) * dtype.itemsize


def blank(size: int) -> np.ndarray:
    """Zeros for an array that a file holds only a part of. They take no memory until they are written."""
    try:
        return np.zeros(size, np.uint8)
    except MemoryError:
        raise FormatError(f"it describes an array of {size:,} bytes, which this machine cannot hold") from None


def filled_bytes(data: np.ndarray) -> int:
    """How many bytes come before the zeros at an array's end, such as those of rows that were never filled."""
    stop = data.size
    while stop and not data[max(stop - _SCAN, 0) : stop].max():
        stop = max(stop - _SCAN, 0)
    return stop and stop - int((data[max(stop - _SCAN, 0) : stop][::-1] != 0).argmax())


def copy_filled(array: np.ndarray) -> np.ndarray:
    """A copy in which those zeros take no memory, as they take none in the original."""
    owner = array.base
    while type(owner) is np.ndarray:
        owner = owner.base
    if isinstance(owner, PrivateCopy):
        verify([owner.original])
    if not array.flags.c_contiguous or array.nbytes < _SCAN:
        return np.array(array)
    copy, data = np.zeros(array.shape, array.dtype), as_bytes(array)
    stop = filled_bytes(data)
    as_bytes(copy)[:stop] = data[:stop]
    return copy


@contextmanager
def progress(total: int) -> Iterator[Callable[[int], Any]]:
    """Gives the call that counts bytes. A bar appears where reading them takes seconds."""
    if total < _LONG_READ:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False) as bar:
        yield bar.update
