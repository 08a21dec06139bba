"""The messages between PolicyClient and PolicyServer. docs/distributed.md specifies them."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf import codecs
from sb3buf.distributed._observations import Parts, subspaces
from sb3buf.storage import FormatError

PATH = "/sb3buf/v1"  # carries the protocol's version
LARGEST_HEADER = 64 << 10

_CODEC = codecs.get("auto")
_CODEC_OVERHEAD = 4 << 10  # a value table, at most
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_RESERVED = ("terminal_observation", "TimeLimit.truncated", "episode", "interrupted")


@dataclass
class Message:
    """A client's observation, and what it earned since its last one."""

    type: str  # start, step or end
    observation: Parts
    reward: float
    truncated: bool
    info: dict[str, Any]


def authorization(token: str) -> str:
    if not isinstance(token, str) or not token or not all("!" <= character <= "~" for character in token):
        raise ValueError("a token is a string of printable ASCII without spaces, such as secrets.token_urlsafe()")
    return f"Bearer {token}"


def describe(key: str | None, array: Any) -> dict[str, Any]:
    """Takes an array or a space."""
    return {"key": key, "shape": [int(size) for size in array.shape], "dtype": array.dtype.name}


def largest_message(space: spaces.Space) -> int:
    sizes = (math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in subspaces(space).values())
    return 4 + LARGEST_HEADER + sum(size + _CODEC_OVERHEAD for size in sizes)


def check_returns(reward: Any, info: Any) -> None:
    """Refuse what would break training later, far from its cause."""
    if not isinstance(reward, int | float) or not abs(reward) <= _LARGEST_REWARD:
        raise FormatError(f"a reward must be a finite number that fits float32, not {reward!r:.80}")
    if not isinstance(info, dict):
        raise FormatError(f"info must be a dict, not {info!r:.80}")
    for key, value in info.items():
        if not isinstance(key, str) or key in _RESERVED:
            raise FormatError(f"info's keys are strings other than {', '.join(_RESERVED)}; got {key!r:.80}")
        if not (value is None or isinstance(value, int | float | str)):
            raise FormatError(f"info[{key!r:.80}] must be a number, a string, a bool or None, not {value!r:.80}")
    if info.get("is_success") not in (None, False, True):  # SB3 averages it
        raise FormatError(f"info['is_success'] must be a bool, not {info['is_success']!r:.80}")


def pack(message: Message) -> bytes:
    records = [_CODEC.encode(array) for array in message.observation.values()]
    frames = [
        {**describe(key, array), "size": len(record)}
        for (key, array), record in zip(message.observation.items(), records, strict=True)
    ]
    fields = {"reward": message.reward, "truncated": message.truncated, "info": message.info}
    header = {"type": message.type, "frames": frames, **{name: value for name, value in fields.items() if value}}
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) > LARGEST_HEADER:
        raise FormatError(f"info is too large: the header takes {len(text):,} bytes, over {LARGEST_HEADER:,}")
    return b"".join([len(text).to_bytes(4, "little"), text, *records])


def unpack(data: bytes | str, space: spaces.Space, types: tuple[str, ...]) -> Message:
    """Check and decode a message. Only the server's own space decides how much memory that takes."""
    if not isinstance(data, bytes):
        raise FormatError("malformed message: it is text, not binary")
    at = 4 + int.from_bytes(data[:4], "little")
    if at > min(len(data), 4 + LARGEST_HEADER):
        raise FormatError(f"malformed message: it has {len(data):,} bytes, and claims a header of {at - 4:,}")
    try:
        header = json.loads(data[4:at])
    except (ValueError, RecursionError) as error:
        raise FormatError(f"malformed message: its header is not JSON: {error}") from None
    if not isinstance(header, dict) or header.get("type") not in types:
        raise FormatError(f"malformed message: its type must be {' or '.join(types)} now; the header is {header!r:.80}")
    reward, truncated, info = header.get("reward", 0), header.get("truncated", False), header.get("info", {})
    check_returns(reward, info)
    if not isinstance(truncated, bool):
        raise FormatError(f"malformed message: truncated must be true or false, not {truncated!r:.80}")

    parts, frames = subspaces(space), header.get("frames")
    if not isinstance(frames, list) or len(frames) != len(parts) or not all(type(frame) is dict for frame in frames):
        raise FormatError(f"malformed message: frames must describe {len(parts)} arrays, but is {frames!r:.80}")
    observation = {}
    for (key, part), frame in zip(parts.items(), frames, strict=True):
        name, size = "the observation" if key is None else f"observation {key!r}", frame.get("size")
        for field, wanted in describe(key, part).items():
            if frame.get(field) != wanted:
                raise FormatError(f"{name} has {field} {frame.get(field)!r:.80}, but the server's space has {wanted!r}")
        if type(size) is not int or not 0 < size <= len(data) - at:
            raise FormatError(f"malformed message: {name} claims {size!r:.80} bytes, and {len(data) - at} are left")
        array = observation[key] = _CODEC.decode(data[at : at + size], np.empty(part.shape or (), part.dtype))
        at += size
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise FormatError(f"{name} holds NaN or infinity")
        if not isinstance(part, spaces.Box) and not part.contains(array):
            raise FormatError(f"{name} is {array!s:.80}, which is not in {part}")
    if at != len(data):
        raise FormatError(f"malformed message: {len(data) - at} bytes follow its last frame")
    return Message(header["type"], observation, float(reward), truncated, info)
