"""What indexing gives where NumPy would give a view: decoded values, which pass a write on to where they came from.

So ``array[3][0] = 5`` either changes the array or raises. ``array[3]`` is a :class:`DecodedView`, which knows its
:class:`Source`. NumPy hands that source on to every view of it, and each write to one goes through ``apply``:
the source checks that the write is allowed, NumPy makes it, and the source stores the result.
"""

import operator
from contextlib import nullcontext
from functools import wraps
from typing import SupportsIndex

import numpy as np

from sb3buf.storage.indexing import Index, gives_view, parts_of
from sb3buf.storage.inputs import as_numbers, fit_dtype
from sb3buf.storage.journal import Journal
from sb3buf.storage.protocols import Decodable, Function, Guard, Value, applied_attribute, applied_method, apply


class Source:
    """Where some decoded values came from. This base stands for nowhere, as for a copy that NumPy has made.

    :param refusal: the message with which every write is refused, if any.
    """

    lock: Guard = nullcontext()

    def __init__(self, values: np.ndarray, refusal: str = "") -> None:
        self.values = values
        self._refusal = refusal

    def has_gaps(self) -> bool:
        """Whether NumPy's view would be strided, unlike the values."""
        return False

    def check(self, part: np.ndarray) -> None:
        """Raise ValueError unless this view of the values may be written to."""
        if self._refusal:
            raise ValueError(self._refusal)

    def store(self, part: np.ndarray, journal: Journal) -> None:
        """Pass a view of the values on, for it has been written to."""


_NOWHERE = Source(np.empty(0))
_VIEW_OR_COPY = (
    "NumPy may give a view or a copy when it reshapes a strided part of an array, so this write could mean either. "
    "To change the compressed array, write before reshaping; to change a copy, call .copy() first"
)


def _plain_if_copied(method: Function) -> Value:
    """Make a method give an ordinary array, unless its result is a view."""

    @wraps(method)
    def call(*args: Value, **kwargs: Value) -> Value:
        result = method(*args, **kwargs)
        if isinstance(result, DecodedView) and result.source is _NOWHERE:
            return result.view(np.ndarray)
        return result

    return call


def _unwritable_if_strided(method: Function) -> Value:
    """Make the result of a reshaping method refuse writes, where NumPy's own might be a copy."""

    @wraps(method)
    def call(*args: Value, **kwargs: Value) -> Value:
        result = method(*args, **kwargs)
        if result.source.has_gaps():
            result.source = Source(result.source.values, _VIEW_OR_COPY)
        return result

    return call


class DecodedView(Decodable, np.ndarray):
    """A NumPy array whose writes, and those of its own views, reach its source."""

    # torch's default_convert, which serves a DataLoader without batches, makes a tensor only of an array whose class
    # has this module. No pickle names the class, since it pickles as an ordinary array.
    __module__ = "numpy"

    source = _NOWHERE

    fill = applied_method("fill")
    partition = applied_method("partition")
    put = applied_method("put")
    sort = applied_method("sort")

    # These could write unseen, so they get a read-only array, or have no setter.
    byteswap = applied_method("byteswap")
    setfield = applied_method("setfield")
    flat = applied_attribute("flat")
    real = property(np.ndarray.real.__get__)
    imag = property(np.ndarray.imag.__get__)

    ravel = _unwritable_if_strided(np.ndarray.ravel)
    reshape = _unwritable_if_strided(np.ndarray.reshape)
    astype = _plain_if_copied(np.ndarray.astype)
    copy = _plain_if_copied(np.ndarray.copy)
    __array_function__ = _plain_if_copied(Decodable.__array_function__)

    def drop_source(self) -> None:
        """Pass no more writes on."""
        self.source = _NOWHERE

    def __array_finalize__(self, parent: object) -> None:
        if isinstance(parent, DecodedView) and np.may_share_memory(self.decoded(), parent.source.values):
            self.source = parent.source

    def __setitem__(self, index: Index, value: Value) -> None:
        if self.source is _NOWHERE:
            self.decoded()[index] = value
            return
        value = fit_dtype(as_numbers(value, "value"), self.dtype, "value")
        target: np.ndarray = self
        if gives_view(index):  # then only what that view covers is stored again
            parts = parts_of(index)
            if Ellipsis not in parts:  # with one, even a single element is a view
                parts += (Ellipsis,)
            target = self[parts]
            index = Ellipsis
        apply(operator.setitem, (target, index, value), {}, writes_first=True)

    def __repr__(self) -> str:
        return repr(self.decoded())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Value:
        return self.decoded().__reduce_ex__(protocol)

    def decoded(self) -> np.ndarray:
        return self.view(np.ndarray)

    def write_lock(self) -> Guard:
        return self.source.lock

    def decoded_to_write(self) -> np.ndarray:
        self.source.check(self)
        return self.decoded()

    def write_back(self, values: np.ndarray, journal: Journal) -> None:
        self.source.store(values, journal)


def view_of(source: Source) -> DecodedView:
    """All of a source's values, in an array that passes writes on to it."""
    view = source.values.view(DecodedView)
    view.source = source
    return view


def unwritable(values: np.ndarray, message: str) -> np.ndarray:
    """A view to which a write raises ``ValueError``. It is not marked read-only, for torch would warn of that."""
    return view_of(Source(values, message))
