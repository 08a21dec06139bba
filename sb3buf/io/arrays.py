"""What files and snapshots share: how the arrays of a state are described, and read back."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil

from sb3buf.codecs.contract import FormatError
from sb3buf.io.states import stored_dtype, stored_shape

CHUNK = 1 << 22  # the bytes that are read at a time
_LONG_READ = 1 << 28


def replaced(tree: Any, replace: Callable[[Any], Any], tag: str | None = None) -> Any:
    """A state with something else in place of each array; or, given a tag, of each dict that has it."""
    if isinstance(tree, np.ndarray) if tag is None else isinstance(tree, dict) and tag in tree:
        return replace(tree)
    if isinstance(tree, dict):
        return {key: replaced(it, replace, tag) for key, it in tree.items()}
    return [replaced(it, replace, tag) for it in tree] if isinstance(tree, list | tuple) else tree


def description(array: Any) -> dict[str, Any]:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise TypeError(f"a file holds numbers, text and arrays, not {array!r:.80}")
    return {"dtype": array.dtype.name, "shape": array.shape, "frozen": not array.flags.writeable}


def layout_of(described: dict[str, Any]) -> tuple[np.dtype, tuple[int, ...], int]:
    """The dtype, the shape and the bytes."""
    dtype = stored_dtype(described.get("dtype"))
    shape = stored_shape(described.get("shape"), dtype, 1 << 60)
    return dtype, shape, math.prod(shape) * dtype.itemsize


class Blank:
    """Zeros for the arrays of one state. They take no memory until they are written, but no file vouches for them."""

    def __init__(self) -> None:
        self._room = psutil.virtual_memory().total

    def take(self, size: int) -> np.ndarray:
        self._room -= size
        if self._room < 0:
            raise FormatError("it is larger than this machine's memory; directory= or mmap=True leaves frames on disk")
        return np.zeros(size, np.uint8)


@contextmanager
def progress(total: int) -> Iterator[Callable[[int], Any]]:
    """Gives the call that counts bytes. A bar appears where reading them takes seconds."""
    if total < _LONG_READ:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False) as bar:
        yield bar.update
