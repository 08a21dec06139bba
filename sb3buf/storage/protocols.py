"""NumPy's methods, operators and functions for an array that has to be decoded: NumPy runs them on a decoded copy.

A copy that is meant to be written to is stored again. Any other is read-only, so that no write is lost silently.
All of that happens in :func:`apply`, and the classes here only lead each of NumPy's protocols to it.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from sb3buf.storage.journal import Journal, write_or_undo

Value = Any  # an argument or a result of one of NumPy's functions
Function = Callable[..., Value]
Guard = AbstractContextManager[object]  # a lock, or what stands in for one

_WRITING_METHODS = {"fill", "partition", "put", "sort"}
_WRITING_FUNCTIONS = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_NEED_NO_VALUES = {np.can_cast, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape, np.size}
_ABOUT_MEMORY = {"base", "ctypes", "data", "flags", "resize", "setflags", "strides"}
_DLPACK_CPU = 1, 0


class Decodable:
    """An array that NumPy's functions take by way of :func:`apply`, which calls the methods below."""

    shape: Value
    dtype: Value

    def decoded(self) -> np.ndarray:
        """All values, in an array that passes no write on."""
        raise NotImplementedError

    def decoded_view(self) -> Value:
        """All values, in an array that passes writes on."""
        return self

    def write_lock(self) -> Guard:
        """The lock that keeps other threads out while the values are decoded, changed and stored again."""
        raise NotImplementedError

    def decoded_to_write(self) -> np.ndarray:
        """All values, which must be those that are stored at this moment. Hold the lock."""
        return self.decoded()

    def write_back(self, values: np.ndarray, journal: Journal) -> None:
        """Store what :meth:`decoded_to_write` gave, after a change."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **kwargs: Value) -> Value:
        return apply(getattr(ufunc, method), inputs, kwargs, writes_first=method == "at")

    def __array_function__(self, function: Function, types: object, args: Value, kwargs: Value) -> Value:
        def undispatched(*args: Value, **kwargs: Value) -> Value:
            return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

        if function in _NEED_NO_VALUES:
            stand_ins = [stand_in(value) if isinstance(value, Decodable) else value for value in args]
            return undispatched(*stand_ins, **kwargs)
        writes = function in _WRITING_FUNCTIONS
        if function is np.nan_to_num:
            copies = args[1] if len(args) > 1 else kwargs.get("copy", True)
            writes = not copies
        if writes or not args or not isinstance(args[0], Decodable):
            return apply(undispatched, args, kwargs, writes)
        # np.moveaxis and its like give a view of their first argument, so that must be one that passes writes on.
        return apply(functools.partial(undispatched, args[0].decoded_view()), args[1:], kwargs)


def applied_method(name: str) -> Value:
    """An ndarray's method of this name, for a :class:`Decodable`."""
    method = getattr(np.ndarray, name)

    @functools.wraps(method)
    def call(*args: Value, **kwargs: Value) -> Value:
        return apply(method, args, kwargs, writes_first=name in _WRITING_METHODS)

    return call


def applied_attribute(name: str) -> Value:
    """An ndarray's attribute of this name, for a :class:`Decodable`. It cannot be assigned to."""
    return property(lambda self: apply(getattr, (self, name), {}), doc=f"NumPy's ``{name}`` of a read-only copy.")


class ActsAsArray(Decodable, NDArrayOperatorsMixin):
    """Gives the rest of an ndarray's behaviour to a class that can decode itself and store the result again."""

    T = applied_attribute("T")
    mT = applied_attribute("mT")
    real = applied_attribute("real")
    imag = applied_attribute("imag")
    flat = applied_attribute("flat")

    def __getattr__(self, name: str) -> Value:
        cls = type(self)
        if name.startswith("_") or not hasattr(np.ndarray, name) or hasattr(cls, name):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        if name in _ABOUT_MEMORY:
            raise AttributeError(f"a {cls.__name__} is not in plain memory, so it has no {name!r}")
        if callable(getattr(np.ndarray, name)):
            return applied_method(name).__get__(self)
        return getattr(stand_in(self), name)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"a {type(self).__name__} cannot become a NumPy array without decoding into a copy")
        values = self.decoded()
        values.flags.writeable = bool(copy)  # np.asarray gives the array itself in NumPy, so a write must not be lost
        return np.asarray(values, dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Value) -> object:
        """How torch takes all values at once; it would otherwise go through them one by one."""
        if copy is False:
            raise BufferError(f"a {type(self).__name__} cannot be shared without decoding into a copy")
        return self.decoded().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    # For these, an ndarray does more than call the ufunc.

    def __eq__(self, other: Value) -> Value:
        return self.decoded() == other

    def __ne__(self, other: Value) -> Value:
        return self.decoded() != other

    def __pow__(self, other: Value) -> Value:
        return self.decoded() ** other

    def __bool__(self) -> bool:
        bool(stand_in(self))  # NumPy refuses more than one element, and nothing need be decoded for that
        return bool(self.decoded())

    def __contains__(self, value: Value) -> bool:
        return value in self.decoded()


def stand_in(array: Decodable) -> np.ndarray:
    """An array of the same shape and dtype that takes no memory, for NumPy to check arguments against."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def apply(function: Function, args: tuple[Value, ...], kwargs: dict[str, Value], writes_first: bool = False) -> Value:
    """Call ``function`` on decoded copies, and store ``out`` again, as well as the first argument if it is written."""
    out = kwargs.get("out")
    written = list(out) if isinstance(out, tuple) else [out]
    if writes_first:
        written += args[:1]
    targets = {id(value): value for value in written if isinstance(value, Decodable)}
    copies: dict[int, np.ndarray] = {}  # by the id of each decodable argument

    def call() -> Value:
        for key, target in targets.items():
            copies[key] = target.decoded_to_write()
        options = {name: _decoded(value, copies) for name, value in kwargs.items()}
        result = function(*_decoded(args, copies), **options)
        if not targets:
            return result
        write_or_undo(write_back)
        return _with_targets(result, {id(copies[key]): target for key, target in targets.items()})

    def write_back(journal: Journal) -> None:
        for key, target in targets.items():
            target.write_back(copies[key], journal)

    # The inputs are decoded before any lock is taken, so that `a += b` and `b += a` cannot wait for each other.
    for value in (*args, *kwargs.values()):
        if id(value) not in targets and value is not out:
            _decoded(value, copies)
    locks = [target.write_lock() for target in targets.values()]
    return _call_under(sorted(locks, key=id), call)


def _decoded(value: Value, copies: dict[int, np.ndarray]) -> Value:
    """An argument with a copy in place of each decodable array. One that is not among the copies yet is read-only."""
    if type(value) in (list, tuple):
        return type(value)(_decoded(element, copies) for element in value)
    if not isinstance(value, Decodable):
        return value
    if id(value) not in copies:
        copies[id(value)] = value.decoded()
        copies[id(value)].flags.writeable = False
    return copies[id(value)]


def _with_targets(result: Value, targets: dict[int, Decodable]) -> Value:
    """A result with each target in place of its copy, as ``a += 1`` needs. The targets are by their copies' ids."""
    if type(result) is tuple:
        return tuple(_with_targets(part, targets) for part in result)
    return targets.get(id(result), result)


def _call_under(locks: list[Guard], call: Callable[[], Value]) -> Value:
    if not locks:
        return call()
    with locks[0]:  # Ctrl-C could leave an ExitStack holding one
        return _call_under(locks[1:], call)
