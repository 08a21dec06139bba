"""The codec interface."""

import ctypes
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sb3buf.codecs._records import (
    JOB_COLUMNS,
    JOB_END,
    JOB_KIND,
    KEY,
    PADDING,
    RAW,
)


class FormatError(ValueError):
    """Encoded data, a file or a pickled state is damaged, foreign, or from a newer sb3buf."""

    __module__ = "sb3buf"


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The array's bytes in C order, flat; a view where the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def output_bytes(out: np.ndarray) -> np.ndarray:
    if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("out must be a writable, C-contiguous NumPy array of the frame's shape and dtype")
    return as_bytes(out)


def address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


@dataclass(frozen=True)
class FrameType:
    """What every frame of a batch is. The image codecs see it as ``height`` rows of ``width`` bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __post_init__(self) -> None:
        width = (self.shape[-1] if self.shape else 1) * self.dtype.itemsize
        height = math.prod(self.shape[:-1])
        self.__dict__.update(width=width, height=height, nbytes=width * height)

    width: ClassVar[int]
    height: ClassVar[int]
    nbytes: ClassVar[int]


class Codec(ABC):
    """Turns one frame into bytes and back, losing nothing.

    A subclass sets ``name``, implements :meth:`encode` and :meth:`decode`, and keeps each argument of
    its constructor in a public attribute of the same name. Pass it to :func:`register`.
    """

    __module__ = "sb3buf.codecs"

    name: ClassVar[str]

    # Ours are lossless, thread-safe and blind to what values mean. A user's codec is checked on every
    # frame, runs on the caller's thread, and sees the original values rather than table indices.
    _built_in: ClassVar[bool] = False

    @abstractmethod
    def encode(self, frame: np.ndarray) -> bytes:
        """Encode an array of any shape."""

    @abstractmethod
    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        """Fill and return ``out``, a C-contiguous array with the encoded frame's shape and dtype."""

    def get_config(self) -> dict[str, Any]:
        """JSON from which :func:`get` rebuilds this codec. Its ``id`` promises a format."""
        return {"id": self.name, **{key: value for key, value in vars(self).items() if key[0] != "_"}}

    def __init_subclass__(cls, built_in: bool = False) -> None:
        cls._built_in = built_in

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and self.get_config() == other.get_config()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        options = (f"{key}={value!r}" for key, value in self.get_config().items() if key != "id")
        return f"{self.name}({', '.join(options)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._built_in:
            return super().__reduce_ex__(protocol)
        from sb3buf.codecs._registry import get

        return get, (self.get_config(),)

    def _encoder(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> "Encoder":
        """Start encoding ``streams`` sequences of frames. ``claim(n)`` comes before holding n more bytes."""
        return Encoder(self, frame)

    def _decode_spans(self, spans: np.ndarray, frame: FrameType, out: np.ndarray) -> None:
        for source, size, target, _, _ in spans.tolist():
            if size < 0:
                out[target : target - size] = out[source : source - size]
            else:
                into = np.ndarray(frame.shape, frame.dtype, out, target)
                decoded = self.decode(ctypes.string_at(source, size), into)
                if decoded is not into and decoded is not None:
                    into[...] = decoded


@dataclass(eq=False)
class Context:
    """Bytes that many records refer to, such as a dictionary. They are only ever appended to."""

    data: np.ndarray
    used: int


class Encoder:
    """Encodes batches of frames for a store; this one through ``Codec.encode``, a frame at a time."""

    context: Context | None = None

    def __init__(self, codec: Codec, frame: FrameType) -> None:
        self.codec, self.frame = codec, frame

    @property
    def nbytes(self) -> int:
        """What is held between calls, apart from the context."""
        return 0

    def forget(self) -> None:
        """Make the next record of every stream a key."""

    def encode(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        """Encode the first jobs, all against ``self.context``. Returns their payload and their number."""
        payload = bytearray()
        for job, (_, number, kind, _) in zip(jobs, jobs.tolist(), strict=True):
            if kind == KEY:
                frame = np.ndarray(self.frame.shape, self.frame.dtype, frames, number * self.frame.nbytes)
                frame.flags.writeable = False
                record = self.codec.encode(frame)
                if not self.codec._built_in:
                    self._verify(record, frame)
                if len(record) < self.frame.nbytes:
                    payload += record
                else:
                    job[JOB_KIND] = RAW
            job[JOB_END] = len(payload)
        return np.frombuffer(payload, np.uint8), len(jobs)

    def _verify(self, record: bytes, frame: np.ndarray) -> None:
        if not isinstance(record, bytes | bytearray):
            raise TypeError(f"{self.codec.name}.encode must return bytes, not {type(record).__name__}")
        out = (~as_bytes(frame)).view(frame.dtype).reshape(frame.shape)
        decoded = self.codec.decode(bytes(record), out)
        if decoded is not None:
            out[...] = decoded
        if out.tobytes() != frame.tobytes():
            raise ValueError(f"codec {self.codec.name!r} is not lossless: a frame did not decode to its own bytes")


class BatchCodec(Codec):
    """A codec whose kernels work on batches. A frame alone is a batch of one: kind, context, record."""

    def encode(self, frame: np.ndarray) -> bytes:
        frame = np.asarray(frame)
        data, jobs = as_bytes(frame), np.zeros((1, JOB_COLUMNS), np.int64)
        if data.size:
            encoder = self._encoder(FrameType(frame.shape, frame.dtype), 1, lambda _: None)
            payload, _ = encoder.encode(data, jobs)
            context = encoder.context.data[: encoder.context.used].tobytes() if encoder.context else b""
            record = payload[: jobs[0, JOB_END]].tobytes()
            if jobs[0, JOB_KIND] == KEY and len(context) + len(record) + 4 < data.size:
                return struct.pack("<BI", KEY, len(context)) + context + record
        return bytes([RAW]) + data.tobytes()

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        target = output_bytes(out)
        if len(data) == 1 + target.size and data[0] == RAW:
            target[:] = np.frombuffer(data, np.uint8)[1:]
            return out
        context_size = int.from_bytes(data[1:5], "little")
        if len(data) <= 5 + context_size or data[0] != KEY or not target.size:
            raise FormatError(f"damaged {self.name} data: its header does not fit a frame of {target.size} bytes")
        padded = np.frombuffer(bytes(data) + bytes(PADDING), np.uint8)
        context = address(padded) + 5
        span = [context + context_size, len(data) - 5 - context_size, 0, context, context_size]
        self._decode_spans(np.array([span], np.int64), FrameType(out.shape, out.dtype), target)
        return out
