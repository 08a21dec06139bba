"""The messages that PolicyClient sends to PolicyServer, and the checks on them. docs/distributed.md specifies them."""

import json
import math
import re
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3buf import codecs
from sb3buf.distributed._observations import Parts, part_name, subspaces
from sb3buf.storage import FormatError
from sb3buf.storage.keys import Key

PATH = "/sb3buf/v1"  # carries the protocol's version

Json = dict[str, Any]

_LENGTH_BYTES = 4  # a message begins with the length of its header
_LARGEST_HEADER = 64 << 10
_CODEC = codecs.get("auto")
_CODEC_OVERHEAD = 4 << 10  # a value table, at most
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_RESERVED_KEYS = ("terminal_observation", "TimeLimit.truncated", "episode", "interrupted")


class Message(NamedTuple):
    """A client's observation, and what it earned since its last one."""

    type: str  # start, step or end
    observation: Parts
    reward: float
    truncated: bool
    info: Json


def authorization(token: str) -> str:
    """The value of the ``Authorization`` header that presents a token."""
    if not isinstance(token, str) or not re.fullmatch("[!-~]+", token):
        raise ValueError("a token is a string of printable ASCII without spaces, such as secrets.token_urlsafe()")
    return f"Bearer {token}"


def describe(key: Key, array_or_space: Any) -> Json:
    """An entry of the server's ``welcome``, which a client's header repeats."""
    return {"key": key, "shape": [int(size) for size in array_or_space.shape], "dtype": array_or_space.dtype.name}


def largest_message(space: spaces.Space) -> int:
    size = _LENGTH_BYTES + _LARGEST_HEADER
    for part in subspaces(space).values():
        size += math.prod(part.shape) * part.dtype.itemsize + _CODEC_OVERHEAD
    return size


def check_returns(reward: object, info: object) -> None:
    """Refuse a reward or an info that would break training later, far from its cause."""
    if not isinstance(reward, int | float) or not abs(reward) <= _LARGEST_REWARD:
        raise FormatError(f"a reward must be a finite number that fits float32, not {reward!r:.80}")
    if not isinstance(info, dict):
        raise FormatError(f"info must be a dict, not {info!r:.80}")
    for key, value in info.items():
        if not isinstance(key, str) or key in _RESERVED_KEYS:
            raise FormatError(f"info's keys are strings other than {', '.join(_RESERVED_KEYS)}; got {key!r:.80}")
        if not isinstance(value, int | float | str | None):
            raise FormatError(f"info[{key!r:.80}] must be a number, a string, a bool or None, not {value!r:.80}")
    if info.get("is_success") not in (None, False, True):  # SB3 averages it
        raise FormatError(f"info['is_success'] must be a bool, not {info['is_success']!r:.80}")


def pack(kind: str, observation: Parts, **returns: object) -> bytes:
    """A message of this type. ``returns`` are the header's ``reward``, ``truncated`` and ``info``."""
    frames = []
    body = b""
    for key, array in observation.items():
        record = _CODEC.encode(array)
        frames.append({**describe(key, array), "size": len(record)})
        body += record
    header = {name: value for name, value in returns.items() if value}  # a missing one means 0, false or empty
    header.update(type=kind, frames=frames)
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) > _LARGEST_HEADER:
        raise FormatError(f"info is too large: the header takes {len(text):,} bytes, over {_LARGEST_HEADER:,}")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text + body


def unpack(data: bytes | str, space: spaces.Space, types: tuple[str, ...]) -> Message:
    """Check and decode a message of one of these types. Only the server's space decides how much memory that takes."""
    if not isinstance(data, bytes):
        raise FormatError("malformed message: it is text, not binary")
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    header_end = _LENGTH_BYTES + length
    if length > _LARGEST_HEADER or header_end > len(data):
        raise FormatError(f"malformed message: it has {len(data):,} bytes, and claims a header of {length:,}")
    try:
        header = json.loads(data[_LENGTH_BYTES:header_end])
    except (ValueError, RecursionError) as error:
        raise FormatError(f"malformed message: its header is not JSON: {error}") from None
    if not isinstance(header, dict) or header.get("type") not in types:
        raise FormatError(f"malformed message: its type must be {' or '.join(types)} now; the header is {header!r:.80}")

    reward = header.get("reward", 0)
    truncated = header.get("truncated", False)
    info = header.get("info", {})
    check_returns(reward, info)
    if not isinstance(truncated, bool):
        raise FormatError(f"malformed message: truncated must be true or false, not {truncated!r:.80}")
    observation = _unpack_observation(header.get("frames"), data[header_end:], space)
    return Message(header["type"], observation, float(reward), truncated, info)


def _unpack_observation(frames: object, body: bytes, space: spaces.Space) -> Parts:
    """Decode the bytes after a header, which that header's ``frames`` describe."""
    parts = subspaces(space)
    if not isinstance(frames, list) or len(frames) != len(parts) or not all(type(frame) is dict for frame in frames):
        raise FormatError(f"malformed message: frames must describe {len(parts)} arrays, but is {frames!r:.80}")
    observation = {}
    for (key, part), frame in zip(parts.items(), frames, strict=True):
        name = part_name(key)
        for field, wanted in describe(key, part).items():
            if frame.get(field) != wanted:
                raise FormatError(f"{name} has {field} {frame.get(field)!r:.80}, but the server's space has {wanted!r}")
        size = frame.get("size")
        if type(size) is not int or not 0 < size <= len(body):
            raise FormatError(f"malformed message: {name} claims {size!r:.80} bytes, and {len(body)} are left")

        array = _CODEC.decode(body[:size], np.empty(part.shape, part.dtype))
        body = body[size:]
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise FormatError(f"{name} holds NaN or infinity")
        if not isinstance(part, spaces.Box) and array not in part:
            raise FormatError(f"{name} is {array!s:.80}, which is not in {part}")
        observation[key] = array
    if body:
        raise FormatError(f"malformed message: {len(body)} bytes follow its last frame")
    return observation
