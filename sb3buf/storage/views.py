"""What indexing gives where NumPy would give a view: decoded values, which pass a write on to where they came from."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import numpy as np

from sb3buf.storage.atomic import Journal
from sb3buf.storage.indexing import gives_view
from sb3buf.storage.inputs import as_numbers, fit_dtype
from sb3buf.storage.protocols import WRITING_METHODS, Decodable, apply


class Source:
    """Where some decoded values came from. This base stands for nowhere, as for a copy that NumPy has made.

    :param refusal: the message with which every write is refused, if any.
    """

    has_gaps = False  # whether NumPy's view would be strided, unlike the values
    lock: AbstractContextManager[object] = nullcontext()

    def __init__(self, values: np.ndarray, refusal: str = "") -> None:
        self.values = values
        self._refusal = refusal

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


def _plain_if_copied(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if isinstance(result, DecodedView) and result.source is _NOWHERE:
            return result.view(np.ndarray)
        return result

    return call


def _through_apply(name: str) -> Any:
    method = getattr(np.ndarray, name)

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return apply(method, args, kwargs, writes_first=name in WRITING_METHODS)

    return call


def _reshaping(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if result.source.has_gaps:
            result.source = Source(result.source.values, _VIEW_OR_COPY)
        return result

    return call


class DecodedView(Decodable, np.ndarray):
    """A NumPy array whose writes, and those of its own views, reach its source."""

    __module__ = "numpy"  # by which a DataLoader without batches knows what to turn into a tensor
    source = _NOWHERE

    fill = _through_apply("fill")
    partition = _through_apply("partition")
    put = _through_apply("put")
    sort = _through_apply("sort")

    # These could write unseen, so they get a read-only array, or have no setter.
    byteswap = _through_apply("byteswap")
    setfield = _through_apply("setfield")
    flat = property(lambda self: apply(getattr, (self, "flat"), {}))
    real = property(np.ndarray.real.__get__)
    imag = property(np.ndarray.imag.__get__)

    ravel = _reshaping(np.ndarray.ravel)
    reshape = _reshaping(np.ndarray.reshape)
    astype = _plain_if_copied(np.ndarray.astype)
    copy = _plain_if_copied(np.ndarray.copy)
    __array_function__ = _plain_if_copied(Decodable.__array_function__)

    @classmethod
    def of(cls, source: Source) -> "DecodedView":
        view = source.values.view(cls)
        view.source = source
        return view

    def drop_source(self) -> None:
        """Pass no more writes on."""
        self.source = _NOWHERE

    def __array_finalize__(self, parent: object) -> None:
        if isinstance(parent, DecodedView) and np.may_share_memory(self.view(np.ndarray), parent.source.values):
            self.source = parent.source

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.source is _NOWHERE:
            self.view(np.ndarray)[key] = value
            return
        value = fit_dtype(as_numbers(value, "value"), self.dtype, "value")
        target: np.ndarray = self
        if gives_view(key):  # then only what that view covers is stored again
            parts = key if isinstance(key, tuple) else (key,)
            target = self[parts if any(part is Ellipsis for part in parts) else (*parts, ...)]
            key = ...
        apply(operator.setitem, (target, key, value), {}, writes_first=True)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.view(np.ndarray).__reduce_ex__(protocol)

    def _decode(self) -> np.ndarray:
        return self.view(np.ndarray)

    def _decode_to_write(self) -> np.ndarray:
        self.source.check(self)
        return self._decode()

    def _as_view(self) -> np.ndarray:
        return self

    def _update(self, values: np.ndarray, journal: Journal) -> None:
        self.source.store(values, journal)

    def _locked(self) -> AbstractContextManager[object]:
        return self.source.lock


def unwritable(values: np.ndarray, message: str) -> np.ndarray:
    """A view to which a write raises ``ValueError``. It is not marked read-only, for torch would warn of that."""
    return DecodedView.of(Source(values, message))
