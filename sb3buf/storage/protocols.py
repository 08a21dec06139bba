"""NumPy's methods, operators and functions for an array that has to be decoded: NumPy runs them on a decoded copy.

A copy that is meant to be written to is stored again. Any other is read-only, so that no write is lost silently.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from sb3buf.storage.atomic import Journal, wholly

WRITING_METHODS = {"fill", "partition", "put", "sort"}
_WRITING_FUNCTIONS = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_NEED_NO_VALUES = {np.can_cast, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape, np.size}
_ABOUT_MEMORY = {"base", "ctypes", "data", "flags", "resize", "setflags", "strides"}
_DLPACK_CPU = 1, 0


def _decoded_attribute(name: str) -> Any:
    return property(lambda self: apply(getattr, (self, name), {}), doc=f"NumPy's ``{name}`` of a read-only copy.")


class Decodable:
    """An array that NumPy's functions take by way of :func:`apply`."""

    shape: Any
    dtype: Any

    def _decode(self) -> np.ndarray:
        """All values, in an array that passes no write on."""
        raise NotImplementedError

    def _decode_to_write(self) -> np.ndarray:
        """All values, which must be those that are stored at this moment. Hold the lock."""
        return self._decode()

    def _as_view(self) -> np.ndarray:
        """All values, in an array that passes writes on."""
        raise NotImplementedError

    def _update(self, values: np.ndarray, journal: Journal) -> None:
        """Store what :meth:`_decode_to_write` gave, after a change."""
        raise NotImplementedError

    def _locked(self) -> AbstractContextManager[Any]:
        """Keeps other threads out between the two."""
        raise NotImplementedError

    def _stand_in(self) -> np.ndarray:
        """An array of this shape and dtype that takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return apply(getattr(ufunc, method), inputs, kwargs, writes_first=method == "at")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def undispatched(*args: Any, **kwargs: Any) -> Any:
            return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

        if function in _NEED_NO_VALUES:
            return undispatched(*(it._stand_in() if isinstance(it, Decodable) else it for it in args), **kwargs)
        writes = function in _WRITING_FUNCTIONS
        if function is np.nan_to_num:
            writes = not (args[1] if len(args) > 1 else kwargs.get("copy", True))
        if not writes and args and isinstance(args[0], Decodable):  # np.moveaxis and its like give a view of it
            return apply(functools.partial(undispatched, args[0]._as_view()), args[1:], kwargs)
        return apply(undispatched, args, kwargs, writes)


class ActsAsArray(Decodable, NDArrayOperatorsMixin):
    """Gives the rest of an ndarray's behaviour to a class that can decode itself and store the result again."""

    T, mT, real, imag, flat = map(_decoded_attribute, ("T", "mT", "real", "imag", "flat"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name) or hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in _ABOUT_MEMORY:
            raise AttributeError(f"a {type(self).__name__} is not in plain memory, so it has no {name!r}")
        if not callable(method := getattr(np.ndarray, name)):
            return getattr(self._stand_in(), name)
        return functools.wraps(method)(lambda *args, **kw: apply(method, (self, *args), kw, name in WRITING_METHODS))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"a {type(self).__name__} cannot become a NumPy array without decoding into a copy")
        values = self._decode()
        values.flags.writeable = bool(copy)  # np.asarray gives the array itself in NumPy, so a write must not be lost
        return np.asarray(values, dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """How torch takes all values at once; it would otherwise go through them one by one."""
        if copy is False:
            raise BufferError(f"a {type(self).__name__} cannot be shared without decoding into a copy")
        return self._decode().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    # For these, an ndarray does more than call the ufunc.

    def __eq__(self, other: Any) -> Any:
        return self._decode() == other

    def __ne__(self, other: Any) -> Any:
        return self._decode() != other

    def __pow__(self, other: Any) -> Any:
        return self._decode() ** other

    def __bool__(self) -> bool:
        return bool(self._decode() if self._stand_in().size == 1 else self._stand_in())  # NumPy refuses the latter

    def __contains__(self, value: Any) -> bool:
        return value in self._decode()


def apply(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], writes_first: bool = False
) -> Any:
    """Call ``function`` on decoded copies, and store ``out`` again, as well as the first argument if it is written."""
    out = kwargs.get("out")
    written = [*(out if isinstance(out, tuple) else [out]), *(args[:1] if writes_first else ())]
    targets = {id(it): it for it in written if isinstance(it, Decodable)}
    copies: dict[int, np.ndarray] = {}

    def call() -> Any:
        for key, target in targets.items():
            copies[key] = target._decode_to_write()
        result = function(*_decoded(args, copies), **{name: _decoded(value, copies) for name, value in kwargs.items()})
        if targets:
            wholly(store_targets)
        return result

    def store_targets(journal: Journal) -> None:
        for key, target in targets.items():
            target._update(copies[key], journal)

    def original(value: Any) -> Any:
        return next((target for key, target in targets.items() if value is copies[key]), value)

    # The inputs are decoded before any lock is taken, so that `a += b` and `b += a` cannot wait for each other.
    for value in (*args, *kwargs.values()):
        if id(value) not in targets and value is not out:
            _decoded(value, copies)
    result = _call_under(sorted((target._locked() for target in targets.values()), key=id), call)
    return tuple(map(original, result)) if targets and type(result) is tuple else original(result)


def _decoded(value: Any, copies: dict[int, np.ndarray]) -> Any:
    """An argument with a copy in place of each decodable array. One that is not among the copies yet is read-only."""
    if type(value) in (list, tuple):
        return type(value)(_decoded(element, copies) for element in value)
    if not isinstance(value, Decodable):
        return value
    if id(value) not in copies:
        copies[id(value)] = value._decode()
        copies[id(value)].flags.writeable = False
    return copies[id(value)]


def _call_under(locks: list[AbstractContextManager[Any]], call: Callable[[], Any]) -> Any:
    if not locks:
        return call()
    with locks[0]:  # Ctrl-C could leave an ExitStack holding one
        return _call_under(locks[1:], call)
