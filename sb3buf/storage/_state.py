"""Versioned states: what files and pickles hold, in place of private attributes.

A state is a tree of dicts, lists, JSON scalars and NumPy arrays. docs/format.md describes each kind.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.codecs._base import FormatError

VERSION = 1
LARGEST_ITEM = 256 << 20
MOST_ENVS = 1 << 16
MOST_AXES = 16

_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefdgFDG"}


class Stateful(ABC):
    """Something whose pickles hold its state."""

    @abstractmethod
    def _state(self) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Become what the state describes, on an object that ``__init__`` has not touched."""

    def __getstate__(self) -> dict[str, Any]:
        return self._state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state)

    def __copy__(self) -> Any:
        return copy.deepcopy(self)  # two stores must never write to one index


def stamp(kind: str, **fields: Any) -> dict[str, Any]:
    return {"version": VERSION, "kind": kind, **fields}


def check_version(state: Any) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if type(version) is not int or version < 1:
        raise FormatError(f"this is not sb3buf data: its format version is {version!r}")
    if version > VERSION:
        raise FormatError(f"this has format version {version}, and this sb3buf reads up to {VERSION}: upgrade sb3buf")


@contextmanager
def restoring(state: Any, *kinds: str) -> Iterator[None]:
    """Check a state's version and kind, and report whatever else is wrong with it as damage."""
    check_version(state)
    if state.get("kind") not in kinds:
        raise FormatError(f"this holds a {state.get('kind')!r}, not a {' or '.join(kinds)}")
    try:
        yield
    except FormatError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"cannot restore this {state['kind']}: {type(error).__name__}: {error}") from error


def frozen(array: np.ndarray) -> np.ndarray:
    """Mark an array of a state as never written to, so that a file can map it read-only."""
    view = array.view()
    view.flags.writeable = False
    return view


def stored_dtype(name: Any) -> np.dtype:
    if not isinstance(name, str) or name not in _DTYPES:
        raise FormatError(f"{name!r} is not a dtype that sb3buf stores")
    return np.dtype(name)


def stored_shape(shape: Any, dtype: np.dtype, limit: int = LARGEST_ITEM) -> tuple[int, ...]:
    if not isinstance(shape, list) or len(shape) > MOST_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise FormatError(f"{shape!r:.100} is not a shape of up to {MOST_AXES} axes")
    if math.prod(max(n, 1) for n in shape) * dtype.itemsize > limit:
        raise FormatError(f"shape {tuple(shape)} of {dtype} exceeds the limit of {limit:,} bytes")
    return tuple(shape)


def stored_array(
    array: Any, dtype: DTypeLike, shape: tuple[int | None, ...], what: str, writable: bool = True
) -> np.ndarray:
    """``array``, contiguous, if it has this dtype and shape (None: any length)."""
    if not (
        isinstance(array, np.ndarray)
        and array.dtype == dtype
        and array.ndim == len(shape)
        and all(wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True))
    ):
        found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise FormatError(f"the {what} should be {np.dtype(dtype)} {shape}, but is {found}")
    return np.require(array, dtype, ["C", "A", "W"] if writable else ["C"])
