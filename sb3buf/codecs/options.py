"""The compression arguments of docs/arguments.md, and the spellings of sb3-extra-buffers.

A constructor takes them as ``**options`` and makes :class:`Options` of them. If it takes only some, it does so through
:meth:`Options.parse`.
"""

import inspect
import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.codecs.auto import Auto
from sb3buf.codecs.casting import numeric_dtype
from sb3buf.codecs.contract import Codec, Config
from sb3buf.codecs.libraries import Lz4Block, Lz4Frame, Zstd
from sb3buf.codecs.registry import built_in_class, get, names
from sb3buf.codecs.rle import Rle

Method = str | Config | Codec | None
Dtypes = Mapping[str, DTypeLike | None] | DTypeLike | None
DecodeOn = Literal["cpu", "gpu"]
Arguments = dict[str, Any]  # keyword arguments, by name

PLAIN = "plain"
_TYPE_NAMES = ("elem_type", "len_type", "runs_type", "pos_type")


@dataclass(frozen=True)
class Compression:
    """How values are stored: those of the keys in ``keys`` as it says, and all others with this codec and type."""

    codec: Codec | None  # None for a NumPy array
    elem_type: np.dtype | None = None  # None for the values' own type
    keys: Mapping[str, "Compression"] = field(default_factory=dict)

    @property
    def automatic(self) -> bool:
        return isinstance(self.codec, Auto)

    def arguments(self) -> Arguments:
        """JSON from which ``Options(**arguments).compression`` is this again."""
        elem_type = None if self.elem_type is None else self.elem_type.name
        return {"compression_method": self.method(), "dtypes": {"elem_type": elem_type}}

    def method(self) -> Method:
        if self.keys:
            return {key: own.method() for key, own in self.keys.items()}
        return self.codec.get_config() if self.codec else PLAIN


@dataclass(frozen=True, kw_only=True)
class Options:
    """The compression arguments as they were given, and the ``compression`` that the first five add up to.

    The other five can be changed on a live buffer, so whatever takes them there checks them.
    """

    compression_method: Method = "auto"
    compression_kwargs: Config | None = None
    decompression_kwargs: Config | None = None
    dtypes: Dtypes = None
    auto_slice: bool = False
    normalize_images: bool = False
    output_dtype: Literal["raw", "float"] = "raw"
    max_bytes: int | None = None
    decode_on: DecodeOn = "cpu"
    directory: str | os.PathLike[str] | None = None
    compression: Compression = field(init=False)

    @classmethod
    def parse(cls, taker: str, arguments: Arguments, accepted: Collection[str]) -> "Options":
        """The options in a call's ``**arguments``.

        :param taker: the name of the class or function that was called, for the error.
        :param accepted: the arguments that it takes, which is one of the tables below.
        """
        for name in arguments:
            if name not in accepted:
                raise TypeError(f"{taker} takes no {name}. Its compression arguments are {', '.join(sorted(accepted))}")
        return cls(**arguments)

    def __post_init__(self) -> None:
        check_decode_on(self.decode_on)
        if _is_by_key(self.compression_method):
            compression = self._resolve_keys(self.compression_method)
        else:
            compression = self._resolve(self.compression_method)
        object.__setattr__(self, "compression", compression)  # as the class is frozen

    def only_codec(self) -> Codec:
        """The codec, for a holder that has neither keys nor plain arrays."""
        if self.compression.codec is None or self.compression.keys:
            raise ValueError(f"compression_method must be one codec here, not {self.compression_method!r}")
        return self.compression.codec

    def _resolve_keys(self, methods: Config) -> Compression:
        if self.compression_kwargs:
            raise ValueError("with a method for each key, give each its arguments as a config, not compression_kwargs")
        keys = {}
        for key, method in methods.items():
            if _is_by_key(method):
                raise ValueError(f"the method for {key!r} has no 'id'; name a key of a deeper nest as 'outer/inner'")
            keys[key_name(key)] = self._resolve(method)
        return Compression(Auto(), self._resolve("auto").elem_type, keys)

    def _resolve(self, method: Method) -> Compression:
        arguments = dict(self.compression_kwargs or {})
        if method == PLAIN and PLAIN not in names():
            if arguments:
                raise ValueError(f"'plain' is a NumPy array, and takes no compression_kwargs such as {arguments}")
            return Compression(None)
        if method is None:
            method = "none"

        built_in = built_in_class(method)
        if self.decompression_kwargs and not built_in:
            raise ValueError(
                "a codec takes all its arguments when it is built; move decompression_kwargs into its config"
            )
        types = _take_types(self.dtypes, arguments, built_in)
        rle = Rle(**types)  # which checks the types, whatever the codec
        codec = get(method, **arguments)
        if isinstance(codec, Rle):
            codec = get(codec.get_config(), **types, auto_slice=self.auto_slice or codec.auto_slice)
        elif self.auto_slice and not built_in:
            raise ValueError(f"auto_slice is for rle; give the arguments of {codec.name!r} in its config")
        _check_keeps_arguments(codec, method, arguments)
        _check_rebuilds(codec)

        elem_type = codec.elem_type if isinstance(codec, Rle) else rle.elem_type
        return Compression(codec, None if elem_type is None else np.dtype(elem_type))


OPTIONS = frozenset(option.name for option in fields(Options) if option.init)
ATTRIBUTE_OPTIONS = ("normalize_images", "output_dtype", "max_bytes", "decode_on")  # those that can be assigned
CODEC_OPTIONS = OPTIONS - {*ATTRIBUTE_OPTIONS, "directory"}  # those that choose a codec

# What each kind of holder takes. A replay buffer takes all.
ROLLOUT_OPTIONS = OPTIONS - {"output_dtype"}
TRAJECTORY_OPTIONS = ROLLOUT_OPTIONS - {"normalize_images"}
ARRAY_OPTIONS = TRAJECTORY_OPTIONS - {"decode_on", "decompression_kwargs"}


def split_options(arguments: Arguments) -> tuple[Arguments, Arguments]:
    """The compression arguments among a call's, and the others."""
    options = {name: value for name, value in arguments.items() if name in OPTIONS}
    others = {name: value for name, value in arguments.items() if name not in OPTIONS}
    return options, others


def check_decode_on(decode_on: object) -> None:
    if decode_on not in ("cpu", "gpu"):
        raise ValueError(f"decode_on must be 'cpu' or 'gpu', not {decode_on!r}")


def key_name(key: object) -> str:
    """A key as a saved state spells it: a bool as its number, and a member of an enum as its value."""
    if isinstance(key, str):
        return str.__str__(key)
    return str(int(key) if isinstance(key, int) else key)


def _is_by_key(method: Method) -> TypeGuard[Config]:
    """Whether this is a method for each key. A mapping with an ``id`` is one codec's config."""
    return isinstance(method, Mapping) and len(method) > 0 and "id" not in method


def _take_types(dtypes: Dtypes, arguments: Arguments, built_in: type[Codec] | None) -> Arguments:
    """The types that were given, as ``rle`` names them. This is where the spellings of sb3-extra-buffers are read.

    That library gives every codec the same arguments. Those that ours leave unused change no batch, so they are taken
    out of a built-in codec's ``arguments``.
    """
    if dtypes is None or isinstance(dtypes, Mapping):
        types = dict(dtypes or {})
    elif numeric_dtype(dtypes, "dtypes").kind in "iu":
        types = {"elem_type": dtypes, "len_type": dtypes}
    else:
        types = {"elem_type": dtypes}
    for name in types:
        if name not in _TYPE_NAMES:
            raise ValueError(f"dtypes takes {', '.join(_TYPE_NAMES)}, not {name!r}")

    for name in _TYPE_NAMES:
        if built_in and name in arguments:
            types[name] = arguments.pop(name)
    if built_in in (Zstd, Lz4Frame, Lz4Block):
        arguments.pop("threads", None)
        arguments.pop("block_size", None)

    given = {name: dtype for name, dtype in types.items() if dtype is not None}
    if "runs_type" in given:
        given.setdefault("len_type", given.pop("runs_type"))
    return given


def _check_keeps_arguments(codec: Codec, method: Method, arguments: Arguments) -> None:
    """Refuse a codec whose config lacks an argument. After loading, that would have its default, and decode wrongly."""
    if type(codec).get_config is not Codec.get_config:
        return
    given = set(arguments)
    if isinstance(method, Mapping):
        given.update(method)
    if isinstance(method, str) and method.strip().lower() != codec.name:  # as in "mine3"
        given.add("level")
    config = codec.get_config()
    parameters = inspect.getfullargspec(type(codec).__init__)
    for name in parameters.args[1:] + parameters.kwonlyargs:
        may_be_given = name in given or isinstance(method, Codec)
        if may_be_given and name not in config:
            raise ValueError(
                f"{type(codec).__name__} would lose its argument {name!r} when it is saved. "
                f"Keep it as self.{name}, or override get_config"
            )


def _check_rebuilds(codec: Codec) -> None:
    """Find out now, and not when a run is saved, whether the codec can be stored by its config."""
    class_name = type(codec).__name__
    try:
        config = json.dumps(codec.get_config())
        rebuilt = get(json.loads(config))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{class_name} cannot be rebuilt from its config, as loading needs: {error}") from None
    if type(rebuilt) is not type(codec):
        raise ValueError(f"{codec.name!r} is registered for another class than {class_name}")
    if json.dumps(rebuilt.get_config()) != config:
        raise ValueError(
            f"loading would turn {config} into {rebuilt.get_config()}; keep each argument of the codec as it was given"
        )


def find_buffer_dtypes(
    obs_shape: int | tuple[int, ...], elem_dtype: DTypeLike = np.uint8, compression_method: Method = "rle"
) -> dict[str, type]:
    """A ``dtypes`` argument whose run lengths can span a whole observation. No buffer needs one."""
    Options(compression_method=compression_method)
    size = math.prod(np.atleast_1d(obs_shape).tolist())
    return {"elem_type": numeric_dtype(elem_dtype, "elem_dtype").type, "runs_type": np.min_scalar_type(size).type}
