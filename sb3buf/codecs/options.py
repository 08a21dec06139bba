"""The compression arguments that every buffer takes, including the spellings of sb3-extra-buffers."""

import json
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.codecs.auto import Auto
from sb3buf.codecs.casting import numeric_dtype
from sb3buf.codecs.contract import Codec
from sb3buf.codecs.registry import get, names
from sb3buf.codecs.rle import Rle

Method = str | Mapping[str, Any] | Codec | None
Dtypes = Mapping[str, DTypeLike | None] | DTypeLike | None

PLAIN = "plain"
_TYPE_NAMES = ("elem_type", "len_type", "runs_type", "pos_type")


class Storage(NamedTuple):
    codec: Codec
    elem_type: np.dtype | None  # to store elements in; None for their own


class Options(NamedTuple):
    """How to store a buffer's keys: those in ``keys`` as they say, and the others like this."""

    codec: Codec | None  # None for a NumPy array
    elem_type: np.dtype | None
    keys: Mapping[str, "Options"] = MappingProxyType({})

    @property
    def automatic(self) -> bool:
        return isinstance(self.codec, Auto)

    def arguments(self) -> dict[str, Any]:
        """JSON for which :func:`resolve_keys` gives these options again."""
        methods = {key: it.arguments()["compression_method"] for key, it in self.keys.items()}
        name = None if self.elem_type is None else self.elem_type.name
        method = methods or (self.codec.get_config() if self.codec else PLAIN)
        return {"compression_method": method, "dtypes": {"elem_type": name}}


def resolve_keys(
    compression_method: Method = "auto", compression_kwargs: Mapping[str, Any] | None = None, dtypes: Dtypes = None,
    auto_slice: bool = False,
) -> Options:  # fmt: skip
    """Like :func:`resolve`, where the method may also be ``"plain"``, or a mapping from keys to methods."""
    method = compression_method
    if isinstance(method, Mapping) and method and "id" not in method:
        if compression_kwargs:
            raise ValueError("with a method for each key, give each its arguments as a config, not compression_kwargs")
        keys = {str(name): resolve_keys(it, None, dtypes, auto_slice) for name, it in method.items()}
        if nested := [name for name, it in keys.items() if it.keys]:
            raise ValueError(f"the method for {nested[0]!r} has no 'id'; name a key of a deeper nest as 'outer/inner'")
        return Options(Auto(), resolve("auto", None, dtypes).elem_type, keys)
    if isinstance(method, str) and method == PLAIN and PLAIN not in names():
        return Options(None, None)
    return Options(*resolve(method, compression_kwargs, dtypes, auto_slice))


def resolve(
    compression_method: Method = "auto", compression_kwargs: Mapping[str, Any] | None = None, dtypes: Dtypes = None,
    auto_slice: bool = False,
) -> Storage:  # fmt: skip
    if dtypes is None or isinstance(dtypes, Mapping):
        types = dict(dtypes or {})
    else:
        types = {"elem_type": dtypes}
        if numeric_dtype(dtypes, "dtypes").kind in "iu":
            types["len_type"] = dtypes
    if unknown := set(types) - set(_TYPE_NAMES):
        raise ValueError(f"dtypes takes {', '.join(_TYPE_NAMES)}, not {sorted(unknown, key=str)}")
    method, options = compression_method, dict(compression_kwargs or {})
    if isinstance(method, str) and method.lower().startswith(("zstd", "lz4")):
        options = {name: it for name, it in options.items() if name not in ("threads", "block_size")}  # speed hints
    types |= {name: options.pop(name) for name in _TYPE_NAMES if name in options}
    if (runs_type := types.pop("runs_type", None)) is not None and types.get("len_type") is None:
        types["len_type"] = runs_type
    given = {name: dtype for name, dtype in types.items() if dtype is not None}
    run_types = Rle(**given)  # type: ignore[arg-type]  # checks them, whatever the codec

    codec = get("none" if method is None else method, **options)
    if isinstance(codec, Rle):
        codec = get({**codec.get_config(), **given, "auto_slice": auto_slice or codec.auto_slice})
    _check_rebuilds(codec)
    elem_type = codec.elem_type if isinstance(codec, Rle) else run_types.elem_type
    return Storage(codec, None if elem_type is None else np.dtype(elem_type))


def _check_rebuilds(codec: Codec) -> None:
    """Find out now, not when a run is saved, whether the codec can be stored by its config."""
    try:
        rebuilt = get(json.loads(json.dumps(codec.get_config())))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{type(codec).__name__} cannot be rebuilt from its config, as loading needs: {error}"
        ) from None
    if type(rebuilt) is not type(codec):
        raise ValueError(f"{codec.name!r} is registered for another class than {type(codec).__name__}")


def find_buffer_dtypes(
    obs_shape: int | tuple[int, ...], elem_dtype: DTypeLike = np.uint8, compression_method: Method = "rle"
) -> dict[str, Any]:
    """A ``dtypes`` argument whose run lengths can span a whole observation. No buffer needs one."""
    resolve(compression_method)
    size = math.prod(np.atleast_1d(obs_shape).tolist())
    return {"elem_type": numeric_dtype(elem_dtype, "elem_dtype").type, "runs_type": np.min_scalar_type(size).type}
