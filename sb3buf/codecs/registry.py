"""Codecs by name.

A codec is registered under the ``id`` of its config, which is what files hold. No codec can take a built-in one's id.
Most ids are the codec's name. An id with the prefix ``sb3buf:`` leaves the bare name free: as a name, though never as
an id, that means the built-in codec until a user registers it.
"""

import copyreg
import difflib
import inspect
import re
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from typing import NoReturn, TypeVar

from sb3buf.codecs.auto import Auto
from sb3buf.codecs.contract import Codec, Config
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.libraries import Gzip, IGzip, Lz4Block, Lz4Frame, Zstd
from sb3buf.codecs.matches import Matches
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.rle import Rle
from sb3buf.codecs.tiles import Tiles

CodecClass = TypeVar("CodecClass", bound=type[Codec])
Spelling = tuple[type[Codec], int | None]  # the class that a name stands for, and the level that follows the name

_BUILT_IN: list[type[Codec]] = [Auto, Raw, Rle, Edges, Tiles, Matches, Planes, Gzip, IGzip, Zstd, Lz4Frame, Lz4Block]
_CLASSES = {codec_class().get_config()["id"]: codec_class for codec_class in _BUILT_IN}
_ALIASES = {"rle-jit": "rle", "rle-old": "rle", "lz4": "lz4-frame"}
_LEVEL = r"(?:/?(-?\d{1,9}))?"  # as in "zstd3", "zstd-3" and "lz4-frame/1"
_signature = cache(inspect.signature)  # for a class without __init__, each call leaves a copy of sys.modules as garbage


# While this is set, a config whose codec is not registered gets a stand-in, so that its file can be described.
STANDING_IN = ContextVar("standing_in", default=False)


class _Absent(Codec):
    def __init__(self, **arguments: object) -> None:
        self._arguments = arguments
        if "level" in arguments:  # which reports show
            self.level = arguments["level"]

    def get_config(self) -> dict[str, object]:
        return {"id": self.name, **self._arguments}

    def decode(self, *arguments: object, **named: object) -> NoReturn:
        raise LookupError(f"decoding needs the codec {self.name!r}; register it in Python, and load the file there")

    encode = decode


@cache
def _stand_in(name: str) -> type[Codec]:
    return type("Absent", (_Absent,), {"name": name})


def names() -> list[str]:
    """The name of every registered codec."""
    return list(dict.fromkeys(codec_class.name for codec_class in _CLASSES.values()))


def register(codec_class: CodecClass) -> CodecClass:
    """Make a :class:`Codec` subclass available under its ``name``. Works as a decorator."""
    if not (isinstance(codec_class, type) and issubclass(codec_class, Codec)) or inspect.isabstract(codec_class):
        raise TypeError(f"register takes a subclass of Codec with encode and decode, not {codec_class!r}")
    name = getattr(codec_class, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_.-]*", name):
        raise ValueError(f"a codec's name is lower-case letters, digits and '_.-', not {name!r}")
    taken = _look_up(name)
    if taken and taken[0] in _BUILT_IN:
        raise ValueError(f"the name {name!r} belongs to the built-in codec {taken[0].name!r}")
    _CLASSES[name] = codec_class
    return codec_class


def get(codec: str | Config | Codec, **options: object) -> Codec:
    """A codec, from a name such as ``"zstd3"`` or from what ``get_config()`` gave.

    :param options: arguments for the codec. ``compresslevel`` is another spelling of ``level``.
    """
    if isinstance(codec, Codec):
        if options:
            raise ValueError(f"{codec!r} is already built, so it cannot take {sorted(options)}")
        return codec
    codec_class, level_in_name = _find(codec)
    signature = _signature(codec_class)
    if isinstance(codec, Mapping):
        options = {**codec, **options}
        del options["id"]

    levels = [level_in_name, options.get("level")]
    if "compresslevel" not in signature.parameters:
        levels.append(options.pop("compresslevel", None))
    levels = [level for level in levels if level is not None]
    if any(level != levels[0] for level in levels):
        raise ValueError(f"{codec!r} was given more than one level: {levels}")
    if codec_class is Raw:  # sb3-extra-buffers lets "none" have a level, and ignores it
        options.pop("level", None)
    elif levels:
        options["level"] = levels[0]

    try:
        signature.bind(**options)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "no options"
        raise ValueError(f"codec {codec_class.name!r} takes {accepted}: {error}") from None
    return codec_class(**options)


def built_in_class(codec: str | Config | Codec) -> type[Codec] | None:
    """The class of ours that a codec, its name or its config stands for. None for a user's."""
    codec_class = type(codec) if isinstance(codec, Codec) else _find(codec)[0]
    return codec_class if codec_class in _BUILT_IN else None


def _find(codec: str | Config) -> Spelling:
    """Read a name or a config's id, or say why it is unknown."""
    name = codec.get("id") if isinstance(codec, Mapping) else codec
    if not isinstance(name, str):
        raise TypeError(f"a codec is given by its name, its config or itself, not by {name!r}")
    spelling = name.strip().lower()
    found = _look_up(spelling)
    if not found and isinstance(codec, str):
        found = _look_up(f"sb3buf:{spelling}")
    if found:
        return found
    if re.fullmatch(Raw.name + _LEVEL, spelling):
        return Raw, None
    if STANDING_IN.get():
        return _stand_in(name), None

    others = {*names(), *_CLASSES, *_ALIASES} - {spelling}
    (nearest,) = difflib.get_close_matches(spelling.rstrip("/-0123456789"), others, 1, 0)
    raise ValueError(
        f"unknown codec {name!r}; the nearest is {nearest!r}. Choose among {', '.join(_CLASSES)}, "
        "or register your codec with sb3buf.codecs.register"
    )


def _look_up(spelling: str) -> Spelling | None:
    """The longest id or alias that fits comes first. Digits are a level only after a codec that can take one."""
    for name in sorted([*_CLASSES, *_ALIASES], key=len, reverse=True):
        match = re.fullmatch(re.escape(name) + _LEVEL, spelling)
        if not match:
            continue
        codec_class = _CLASSES[_ALIASES.get(name, name)]
        if not match[1]:
            return codec_class, None
        for parameter in _signature(codec_class).parameters.values():
            if parameter.name == "level" or parameter.kind is parameter.VAR_KEYWORD:
                return codec_class, int(match[1])
    return None


# A pickle holds a built-in codec's config, so that its class is free to move.
for _class in _BUILT_IN:
    copyreg.pickle(_class, lambda codec: (get, (codec.get_config(),)))
