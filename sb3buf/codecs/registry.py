"""Codecs by name."""

import copyreg
import difflib
import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from sb3buf.codecs.auto import Auto
from sb3buf.codecs.contract import Codec
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.libraries import Gzip, IGzip, Lz4Block, Lz4Frame, Zstd
from sb3buf.codecs.matches import Matches
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.rle import Rle
from sb3buf.codecs.tiles import Tiles

CodecClass = TypeVar("CodecClass", bound=type[Codec])

_BUILT_IN: list[type[Codec]] = [Auto, Raw, Rle, Edges, Tiles, Matches, Planes, Gzip, IGzip, Zstd, Lz4Frame, Lz4Block]
_CLASSES = {codec.name: codec for codec in _BUILT_IN}
# Users' codecs may have had these names first. So they stay free, and a config names these two by another id.
_LATECOMERS: dict[str, type[Codec]] = {codec().get_config()["id"]: codec for codec in (Matches, Planes)}
_ALIASES = {"rle-jit": "rle", "rle-old": "rle", "lz4": "lz4-frame"}
_signature = cache(inspect.signature)  # for a class without __init__, each call leaves a copy of sys.modules as garbage


def names() -> list[str]:
    """The name of every registered codec."""
    return list(_CLASSES)


def register(codec_class: CodecClass) -> CodecClass:
    """Make a :class:`Codec` subclass available under its ``name``. Works as a decorator."""
    if not (isinstance(codec_class, type) and issubclass(codec_class, Codec)) or inspect.isabstract(codec_class):
        raise TypeError(f"register takes a subclass of Codec with encode and decode, not {codec_class!r}")
    name = getattr(codec_class, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_.-]*", name):
        raise ValueError(f"a codec's name is lower-case letters, digits and '_.-', not {name!r}")
    taken = _lookup(name)
    free = not taken or taken[0] in _LATECOMERS.values() or (taken[0] is Raw and taken[1] is not None)  # as "none1"
    if taken and not free and taken[0] in _BUILT_IN:
        raise ValueError(f"the name {name!r} belongs to the built-in codec {taken[0].name!r}")
    _CLASSES[name] = codec_class
    return codec_class


def get(codec: str | Mapping[str, Any] | Codec, **options: Any) -> Codec:
    """A codec, from a name such as ``"zstd3"`` or from what ``get_config()`` gave.

    :param options: arguments for the codec. ``compresslevel`` is another spelling of ``level``.
    """
    if isinstance(codec, Codec):
        if options:
            raise ValueError(f"{codec!r} is already built, so it cannot take {sorted(options)}")
        return codec
    codec_class, level = _find(codec)
    if isinstance(codec, Mapping):
        options = {**codec, **options}
        del options["id"]
    spelt = [level, options.get("level")]
    if "compresslevel" not in _signature(codec_class).parameters:
        spelt.append(options.pop("compresslevel", None))
    levels = [level for level in spelt if level is not None]
    if any(level != levels[0] for level in levels):
        raise ValueError(f"{codec!r} was given more than one level: {levels}")
    if codec_class is Raw:  # as in "none1", which sb3-extra-buffers allows
        options.pop("level", None)
    elif levels:
        options["level"] = levels[0]
    try:
        _signature(codec_class).bind(**options)
    except TypeError as error:
        accepted = ", ".join(_signature(codec_class).parameters) or "no options"
        raise ValueError(f"codec {codec_class.name!r} takes {accepted}: {error}") from None
    return codec_class(**options)


def built_in_class(codec: str | Mapping[str, Any] | Codec) -> type[Codec] | None:
    """The class of ours that a codec, its name or its config stands for. None for a user's."""
    if isinstance(codec, Codec):
        codec_class = type(codec)
    else:
        codec_class, _ = _find(codec)
    return codec_class if codec_class in _BUILT_IN else None


def _find(codec: str | Mapping[str, Any]) -> tuple[type[Codec], int | None]:
    """The class that a name or a config stands for, and the level that follows the name."""
    name: object = codec
    if isinstance(codec, Mapping):
        name = codec.get("id")
        if _CLASSES.get(str(name)) in _LATECOMERS.values():
            raise ValueError(
                f"unknown codec id {name!r}: register your codec of that name with sb3buf.codecs.register. "
                f"The built-in one has the id 'sb3buf:{name}'"
            )
    if not isinstance(name, str):
        raise TypeError(f"a codec is given by its name, its config or itself, not by {name!r}")
    spelling = name.strip().lower()
    found = _lookup(spelling)
    if found is None:
        nearest = difflib.get_close_matches(spelling.rstrip("/-0123456789"), [*_CLASSES, *_ALIASES], 1, 0)
        raise ValueError(
            f"unknown codec {name!r}; the nearest is {nearest[0]!r}. The registered codecs are "
            f"{', '.join(_CLASSES)}, and sb3buf.codecs.register adds your own"
        )
    return found


for _class in _BUILT_IN:  # a pickle holds the config, so that the class is free to move
    copyreg.pickle(_class, lambda codec: (get, (codec.get_config(),)))


def _lookup(spelling: str) -> tuple[type[Codec], int | None] | None:
    """A whole name comes first. Digits are a level only after the name of a codec that can take one."""
    if spelling in _LATECOMERS:
        return _LATECOMERS[spelling], None
    for name in sorted([*_CLASSES, *_ALIASES], key=len, reverse=True):
        if match := re.fullmatch(rf"{re.escape(name)}(?:/?(-?\d{{1,9}}))?", spelling):
            codec_class = _CLASSES[_ALIASES.get(name, name)]
            parameters = _signature(codec_class).parameters.values()
            takes_level = any(it.name == "level" or it.kind is it.VAR_KEYWORD for it in parameters)
            if not match[1] or takes_level or codec_class is Raw:
                return codec_class, int(match[1]) if match[1] else None
    return None
