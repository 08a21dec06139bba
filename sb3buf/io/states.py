"""Versioned states: what files and pickles hold, in place of private attributes.

A state is a tree of dicts, lists, JSON scalars and NumPy arrays. docs/format.md describes each kind.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.codecs.contract import FormatError
from sb3buf.io import checksums, sharing, upgrade
from sb3buf.io.mapping import file_behind

LARGEST_ITEM = 256 << 20
MOST_ENVS = 1 << 16
MOST_AXES = 16  # of a compressed array
_MOST_STORED_AXES = 64  # as many as NumPy allows

_USERS_PARTS = "attributes", "infos"  # these may hold cycles, and hold no frames
_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefdgFDG"}


class Stateful(ABC):
    """Something whose files and pickles hold its state."""

    _kind: ClassVar[str]
    _own_attributes: Collection[str]

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """The state, less its version and its kind."""

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Become what an upgraded state describes, on an object that ``__init__`` has not touched."""

    @property
    @abstractmethod
    def _store_budget(self) -> Any:
        """What its stores hold together, and where."""

    def _added_attributes(self) -> dict[str, Any]:
        """Those of a user's subclass, which a pickle keeps and a file does not."""
        attributes = vars(self).copy()  # another thread's call may add one of ours
        return {name: value for name, value in attributes.items() if name not in self._own_attributes}

    def __getstate__(self) -> dict[str, Any]:
        return for_pickle({**state_of(self), "attributes": self._added_attributes()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(restore(self, state)).update(state.get("attributes", {}))

    def __copy__(self) -> Any:
        return copy.deepcopy(self)  # two stores must never write to one index

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Frames on disk never change, and might not fit in memory, so the copy reads the same files."""
        reduced: Any = self.__reduce_ex__(4)
        memo.update((id(array), array) for array in _on_disk(list(reduced)))
        twin = copy._reconstruct(self, memo, *reduced)  # type: ignore[attr-defined]  # as deepcopy itself would go on
        if self._store_budget.directory:
            twin._store_budget.use_directory(self._store_budget.directory)
        return twin


def _on_disk(tree: Any) -> Iterator[np.ndarray]:
    if isinstance(tree, np.ndarray) and file_behind(tree):
        yield tree
    elif isinstance(tree, dict):
        for key, branch in tree.items():
            yield from () if key in _USERS_PARTS else _on_disk(branch)
    elif isinstance(tree, list):
        for branch in tree:
            yield from _on_disk(branch)


def for_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """A state whose frames on disk are known to be undamaged; or for a new process, one that refers to their files."""
    arrays = list(_on_disk(state))
    references = sharing.references(arrays) if sharing.is_spawning() else {}
    checksums.verify(array for array in arrays if id(array) not in references)
    if not references:
        return state
    unchanged = {id(state[key]): state[key] for key in _USERS_PARTS if key in state}
    return copy.deepcopy(state, references | unchanged)  # which puts each reference in its array's place


Restored = TypeVar("Restored", bound=Stateful)


def stamp(kind: str, **fields: Any) -> dict[str, Any]:
    return {"version": upgrade.VERSION, "kind": kind, **fields}


def state_of(stateful: Stateful) -> dict[str, Any]:
    return stamp(stateful._kind, **stateful._state())


def restore(blank: Restored, state: Any) -> Restored:
    with restoring(state, blank._kind) as upgraded:
        blank._restore(upgraded)
    return blank


@contextmanager
def restoring(state: Any, kind: str) -> Iterator[dict[str, Any]]:
    """Give the state, upgraded, and report whatever is wrong with it as damage."""
    upgrade.check_version(state)
    if state.get("kind") != kind:
        raise FormatError(f"this holds a {state.get('kind')!r}, not a {kind}")
    try:
        yield upgrade.upgrade(state)
    except FormatError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"cannot restore this {kind}: {type(error).__name__}: {error}") from error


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
    if not isinstance(shape, list) or len(shape) > _MOST_STORED_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise FormatError(f"{shape!r:.100} is not a shape of up to {_MOST_STORED_AXES} axes")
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
