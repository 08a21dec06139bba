"""Versioned states: what files and pickles hold, in place of private attributes.

A state is a tree of dicts, lists, JSON scalars and NumPy arrays. docs/format.md describes each kind. A state may come
from a stranger's file, so its parts are read through the ``stored_`` functions here, which check them.
"""

import copy
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar
from zipfile import BadZipFile

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.codecs.contract import FormatError
from sb3buf.io import checksums, sharing, upgrade
from sb3buf.io.mapping import file_behind
from sb3buf.io.upgrade import State as State

LARGEST_ITEM = 256 << 20
MOST_ENVS = 1 << 16
MOST_AXES = 16  # of a compressed array
_MOST_STORED_AXES = 64  # as many as NumPy allows

_USERS_PARTS = "attributes", "infos"  # these may hold cycles, and hold no frames
_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefdgFDG"}
_NONSENSE_ERRORS: tuple[type[Exception], ...] = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    BadZipFile,
    EOFError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
    struct.error,
)

Self = TypeVar("Self", bound="Stateful")


class Stateful(ABC):
    """An array or a buffer whose files and pickles hold its state."""

    _kind: ClassVar[str]  # the name of the class that a file loads as
    _own_attributes: Collection[str] = ()  # those that the state stands for

    @abstractmethod
    def _state(self) -> State:
        """The state, less its version and its kind."""

    @abstractmethod
    def _restore(self, state: State) -> None:
        """Become what an upgraded state describes, on an object that ``__init__`` has not touched."""

    @property
    @abstractmethod
    def store_budget(self) -> Any:
        """The ``Budget`` that says what the object's stores hold together, and where.

        :meta private:
        """

    def to_state(self) -> State:
        """A copy of all that a file holds.

        :meta private:
        """
        return stamp(self._kind, **self._state())

    @classmethod
    def from_state(cls: type[Self], state: State) -> Self:
        """The object that a state of any version describes.

        :meta private:
        """
        blank = cls.__new__(cls)
        with restoring(state, cls._kind) as upgraded:
            cls._restore(blank, upgraded)
        return blank

    def added_attributes(self) -> dict[str, Any]:
        """The attributes that a user has added, which a pickle keeps and a file does not.

        :meta private:
        """
        attributes = vars(self).copy()  # another thread's call may add one of ours
        return {name: value for name, value in attributes.items() if name not in self._own_attributes}

    def __getstate__(self) -> State:
        return for_pickle({**self.to_state(), "attributes": self.added_attributes()})

    def __setstate__(self, state: State) -> None:
        with restoring(state, self._kind) as upgraded:
            self._restore(upgraded)
        self.__dict__.update(state.get("attributes", {}))

    def __copy__(self: Self) -> Self:
        return copy.deepcopy(self)  # two stores must never write to one index

    def __deepcopy__(self: Self, memo: dict[int, object]) -> Self:
        """Frames on disk never change, and might not fit in memory, so the copy reads the same files."""
        reduced = list(self.__reduce_ex__(4))
        for array in _arrays_on_disk(reduced):
            memo[id(array)] = array
        # This is how deepcopy itself would go on.
        twin: Self = copy._reconstruct(self, memo, *reduced)  # type: ignore[attr-defined]  # noqa: SLF001
        if self.store_budget.directory:
            twin.store_budget.use_directory(self.store_budget.directory)
        return twin


def stamp(kind: str, **parts: object) -> State:
    """A state of the present version."""
    return {"version": upgrade.VERSION, "kind": kind, **parts}


@contextmanager
def restoring(state: State, kind: str) -> Iterator[State]:
    """Give the state, upgraded, and report whatever goes wrong while it is read as damage."""
    upgrade.check_version(state)
    if state.get("kind") != kind:
        raise FormatError(f"this holds a {state.get('kind')!r}, not a {kind}")
    with as_damage(f"cannot restore this {kind}"):
        yield upgrade.upgrade(state)


@contextmanager
def as_damage(message: str, *more_errors: type[Exception]) -> Iterator[None]:
    """Raise FormatError in place of any error that stored nonsense can cause."""
    try:
        yield
    except FormatError:
        raise
    except _NONSENSE_ERRORS + more_errors as error:
        raise FormatError(f"{message}: {type(error).__name__}: {error}") from error


def for_pickle(state: State) -> State:
    """A state whose frames on disk are known to be undamaged; or for a new process, one that refers to their files."""
    arrays = list(_arrays_on_disk(state))
    references = sharing.references(arrays)
    checksums.verify(array for array in arrays if id(array) not in references)
    if not references:
        return state
    unchanged = {id(state[key]): state[key] for key in _USERS_PARTS if key in state}
    return copy.deepcopy(state, references | unchanged)  # which puts each reference in its array's place


def _arrays_on_disk(tree: object) -> Iterator[np.ndarray]:
    if isinstance(tree, np.ndarray) and file_behind(tree):
        yield tree
    elif isinstance(tree, dict):
        for key, branch in tree.items():
            if key not in _USERS_PARTS:
                yield from _arrays_on_disk(branch)
    elif isinstance(tree, list):
        for branch in tree:
            yield from _arrays_on_disk(branch)


def frozen(array: np.ndarray) -> np.ndarray:
    """Mark an array of a state as never written to, so that a file can map it read-only."""
    view = array.view()
    view.flags.writeable = False
    return view


def stored_int(value: object, what: str, low: int = 0, high: int = 2**63 - 1) -> int:
    if type(value) is not int or not low <= value <= high:
        raise FormatError(f"the {what} should be an integer from {low:,} to {high:,}, but is {value!r:.40}")
    return value


def stored_dtype(name: object) -> np.dtype:
    if not isinstance(name, str) or name not in _DTYPES:
        raise FormatError(f"{name!r} is not a dtype that sb3buf stores")
    return np.dtype(name)


def stored_shape(shape: object, dtype: np.dtype, limit: int = LARGEST_ITEM) -> tuple[int, ...]:
    """A list of lengths as a shape, if an array of it takes at most ``limit`` bytes."""
    if not isinstance(shape, list) or len(shape) > _MOST_STORED_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise FormatError(f"{shape!r:.100} is not a shape of up to {_MOST_STORED_AXES} axes")
    if math.prod(max(n, 1) for n in shape) * dtype.itemsize > limit:
        raise FormatError(f"shape {tuple(shape)} of {dtype} exceeds the limit of {limit:,} bytes")
    return tuple(shape)


def stored_array(
    array: object, dtype: DTypeLike, shape: tuple[int | None, ...], what: str, writable: bool = True
) -> np.ndarray:
    """The array, contiguous, if it has this dtype in either byte order, and this shape; None stands for any length."""
    if isinstance(array, np.ndarray):
        has_lengths = all(wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=False))
        if np.can_cast(array.dtype, dtype, "equiv") and array.ndim == len(shape) and has_lengths:
            return np.require(array, dtype, ["C", "A", "W"] if writable else ["C"])
        found = f"{array.dtype} {array.shape}"
    else:
        found = type(array).__name__
    raise FormatError(f"the {what} should be {np.dtype(dtype)} {shape}, but is {found}")
