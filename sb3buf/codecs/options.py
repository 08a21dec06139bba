"""The compression arguments that every buffer takes, including the spellings of sb3-extra-buffers."""

import inspect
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
from sb3buf.codecs.libraries import Lz4Block, Lz4Frame, Zstd
from sb3buf.codecs.registry import built_in_class, get, names
from sb3buf.codecs.rle import Rle

Method = str | Mapping[str, Any] | Codec | None
Dtypes = Mapping[str, DTypeLike | None] | DTypeLike | None

PLAIN = "plain"

# The names of the compression arguments: those that choose a codec, those that stay assignable, and all of them.
CODEC_OPTIONS = frozenset(("compression_method", "compression_kwargs", "decompression_kwargs", "dtypes", "auto_slice"))
ATTRIBUTE_OPTIONS = ("normalize_images", "output_dtype", "max_bytes", "decode_on")
OPTIONS = CODEC_OPTIONS.union(ATTRIBUTE_OPTIONS, ["directory"])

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


def key_name(key: object) -> str:
    """A key as a saved state spells it: a bool as its number, and a member of an enum as its value."""
    if isinstance(key, str):
        return str.__str__(key)
    return str(int(key) if isinstance(key, int) else key)


def resolve_keys(
    compression_method: Method = "auto",
    compression_kwargs: Mapping[str, Any] | None = None,
    dtypes: Dtypes = None,
    auto_slice: bool = False,
    decompression_kwargs: Mapping[str, Any] | None = None,
) -> Options:
    """Like :func:`resolve`, where the method may also be ``"plain"``, or a mapping from keys to methods."""
    method = compression_method
    if isinstance(method, Mapping) and method and "id" not in method:
        if compression_kwargs:
            raise ValueError("with a method for each key, give each its arguments as a config, not compression_kwargs")
        keys = {}
        for name, own_method in method.items():
            keys[key_name(name)] = resolve_keys(own_method, None, dtypes, auto_slice, decompression_kwargs)
            if keys[key_name(name)].keys:
                raise ValueError(f"the method for {name!r} has no 'id'; name a key of a deeper nest as 'outer/inner'")
        return Options(Auto(), resolve("auto", None, dtypes).elem_type, keys)
    if isinstance(method, str) and method == PLAIN and PLAIN not in names():
        if compression_kwargs:
            raise ValueError(f"'plain' is a NumPy array, and takes no compression_kwargs such as {compression_kwargs}")
        return Options(None, None)
    return Options(*resolve(method, compression_kwargs, dtypes, auto_slice, decompression_kwargs))


def resolve(
    compression_method: Method = "auto",
    compression_kwargs: Mapping[str, Any] | None = None,
    dtypes: Dtypes = None,
    auto_slice: bool = False,
    decompression_kwargs: Mapping[str, Any] | None = None,
) -> Storage:
    if dtypes is None or isinstance(dtypes, Mapping):
        types = dict(dtypes or {})
    else:
        types = {"elem_type": dtypes}
        if numeric_dtype(dtypes, "dtypes").kind in "iu":
            types["len_type"] = dtypes
    if unknown := set(types) - set(_TYPE_NAMES):
        raise ValueError(f"dtypes takes {', '.join(_TYPE_NAMES)}, not {sorted(unknown, key=str)}")
    method = "none" if compression_method is None else compression_method
    options = dict(compression_kwargs or {})
    built_in = built_in_class(method)
    if built_in:
        # sb3-extra-buffers gives every codec the same arguments. Those that ours leave unused change no batch.
        for name in _TYPE_NAMES:
            if name in options:
                types[name] = options.pop(name)
        if built_in in (Zstd, Lz4Frame, Lz4Block):
            options.pop("threads", None)
            options.pop("block_size", None)
    elif decompression_kwargs:
        raise ValueError("a codec takes all its arguments when it is built; move decompression_kwargs into its config")
    if (runs_type := types.pop("runs_type", None)) is not None and types.get("len_type") is None:
        types["len_type"] = runs_type
    given = {name: dtype for name, dtype in types.items() if dtype is not None}
    run_types = Rle(**given)  # type: ignore[arg-type]  # checks them, whatever the codec

    codec = get(method, **options)
    if isinstance(codec, Rle):
        codec = get({**codec.get_config(), **given, "auto_slice": auto_slice or codec.auto_slice})
    elif auto_slice and not built_in:
        raise ValueError(f"auto_slice is for rle; give the arguments of {codec.name!r} in its config")
    _check_keeps_arguments(codec, method, options)
    _check_rebuilds(codec)
    elem_type = codec.elem_type if isinstance(codec, Rle) else run_types.elem_type
    return Storage(codec, None if elem_type is None else np.dtype(elem_type))


def _check_keeps_arguments(codec: Codec, method: Method, options: Mapping[str, Any]) -> None:
    """An argument that the config lacks would have its default after loading, and frames would decode wrongly."""
    if type(codec).get_config is not Codec.get_config:
        return
    given = set(options)
    if isinstance(method, Mapping):
        given.update(method)
    if isinstance(method, str) and method.strip().lower() != codec.name:  # as in "mine3"
        given.add("level")
    config = codec.get_config()
    for name, parameter in inspect.signature(type(codec).__init__).parameters.items():
        is_named = name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        may_be_given = name in given or isinstance(method, Codec)
        if is_named and may_be_given and name not in config:
            raise ValueError(
                f"{type(codec).__name__} would lose its argument {name!r} when it is saved. "
                f"Keep it as self.{name}, or override get_config"
            )


def _check_rebuilds(codec: Codec) -> None:
    """Find out now, not when a run is saved, whether the codec can be stored by its config."""
    try:
        config = json.dumps(codec.get_config())
        rebuilt = get(json.loads(config))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{type(codec).__name__} cannot be rebuilt from its config, as loading needs: {error}"
        ) from None
    if type(rebuilt) is not type(codec):
        raise ValueError(f"{codec.name!r} is registered for another class than {type(codec).__name__}")
    if json.dumps(rebuilt.get_config()) != config:
        raise ValueError(
            f"loading would turn {config} into {rebuilt.get_config()}; keep each argument of the codec as it was given"
        )


def find_buffer_dtypes(
    obs_shape: int | tuple[int, ...], elem_dtype: DTypeLike = np.uint8, compression_method: Method = "rle"
) -> dict[str, Any]:
    """A ``dtypes`` argument whose run lengths can span a whole observation. No buffer needs one."""
    resolve(compression_method)
    size = math.prod(np.atleast_1d(obs_shape).tolist())
    return {"elem_type": numeric_dtype(elem_dtype, "elem_dtype").type, "runs_type": np.min_scalar_type(size).type}
