"""``none``, and the codecs that other libraries implement."""

import threading
import zlib
from abc import abstractmethod
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar

import lz4.block
import lz4.frame
import numpy as np
import zstandard
from isal import isal_zlib

from sb3buf.codecs._base import Codec, Encoder, FormatError, FrameType, as_bytes, output_bytes
from sb3buf.codecs._jit import kernel
from sb3buf.codecs._records import JOB_END, JOB_KIND, KEY, RAW

_GZIP_FRAMING = 31
_ERRORS: Any = (zlib.error, isal_zlib.error, zstandard.ZstdError, lz4.block.LZ4BlockError, RuntimeError)


class Raw(Codec, built_in=True):
    """The frame's own bytes."""

    name = "none"

    def encode(self, frame: np.ndarray) -> bytes:
        return as_bytes(frame).tobytes()

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        return _fill(self, out, data)

    def _encoder(self, frame: FrameType, streams: int, claim: Callable[[int], None]) -> Encoder:
        return _RawEncoder(self, frame)


class _RawEncoder(Encoder):
    _no_payload = np.empty(0, np.uint8)

    def encode(self, frames: np.ndarray, jobs: np.ndarray) -> tuple[np.ndarray, int]:
        _leave_raw(jobs)
        return self._no_payload, len(jobs)


@kernel
def _leave_raw(jobs: np.ndarray) -> None:
    for job in range(len(jobs)):
        jobs[job, JOB_END] = 0
        if jobs[job, JOB_KIND] == KEY:
            jobs[job, JOB_KIND] = RAW


def _fill(codec: Codec, out: np.ndarray, data: bytes) -> np.ndarray:
    target = output_bytes(out)
    if len(data) != target.size:
        raise FormatError(f"damaged {codec.name} data: it does not decode to the frame's {target.size} bytes")
    target[:] = np.frombuffer(data, np.uint8)
    return out


class _Library(Codec):
    _levels: ClassVar[range]
    _default_level: ClassVar[int]
    level: int

    def __init__(self, level: int | None = None) -> None:
        level = self._default_level if level is None else level
        if not isinstance(level, Integral) or int(level) not in self._levels:
            raise ValueError(f"{self.name} has levels {self._levels[0]} to {self._levels[-1]}, not {level!r}")
        self.level = int(level)

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        try:
            decoded = self._decompress(data, out.nbytes)
        except _ERRORS as error:
            raise FormatError(f"damaged {self.name} data: {error}") from error
        return _fill(self, out, decoded)

    @abstractmethod
    def _decompress(self, data: bytes, size: int) -> bytes:
        """Never produces much more than ``size`` bytes, whatever the data claims."""


def _drain(stream: Any, data: bytes, size: int) -> bytes:
    decoded: bytes = stream.decompress(data, size + 1)
    if not stream.eof or stream.unused_data:
        raise RuntimeError("the stream does not end with the frame")
    return decoded


class Gzip(_Library, built_in=True):
    name = "gzip"
    _levels, _default_level = range(10), 9
    _zlib: ClassVar[Any] = zlib

    def encode(self, frame: np.ndarray) -> bytes:
        stream = self._zlib.compressobj(self.level, wbits=_GZIP_FRAMING)
        return bytes(stream.compress(as_bytes(frame)) + stream.flush())

    def _decompress(self, data: bytes, size: int) -> bytes:
        return _drain(self._zlib.decompressobj(_GZIP_FRAMING), data, size)


class IGzip(Gzip, built_in=True):
    name = "igzip"
    _levels = range(4)
    _default_level = 1
    _zlib: ClassVar[Any] = isal_zlib


class _ZstdContexts(threading.local):
    """Contexts are slow to make, and must not be shared between threads."""

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()
        self.level, self.compressor = 3, zstandard.ZstdCompressor(3)


class Zstd(_Library, built_in=True):
    name, _levels, _default_level = "zstd", range(-100, 23), 3
    _contexts = _ZstdContexts()

    def encode(self, frame: np.ndarray) -> bytes:
        contexts = self._contexts
        if contexts.level != self.level:
            contexts.level, contexts.compressor = self.level, zstandard.ZstdCompressor(self.level)
        return contexts.compressor.compress(as_bytes(frame).data)

    def _decompress(self, data: bytes, size: int) -> bytes:
        if zstandard.frame_content_size(data) != size:
            raise RuntimeError(f"its header does not give the frame's {size} bytes")
        return self._contexts.decompressor.decompress(data)


class Lz4Frame(_Library, built_in=True):
    name, _levels, _default_level = "lz4-frame", range(-100, 17), 0

    def encode(self, frame: np.ndarray) -> bytes:
        return bytes(lz4.frame.compress(as_bytes(frame), self.level))

    def _decompress(self, data: bytes, size: int) -> bytes:
        return _drain(lz4.frame.LZ4FrameDecompressor(), data, size)


class Lz4Block(_Library, built_in=True):
    """Positive levels compress harder, and negative ones faster."""

    name, _levels, _default_level = "lz4-block", range(-100, 13), 0

    def encode(self, frame: np.ndarray) -> bytes:
        mode = "high_compression" if self.level > 0 else "fast"
        options = {"compression": max(self.level, 0), "acceleration": max(-self.level, 1)}
        return bytes(lz4.block.compress(as_bytes(frame), mode, store_size=False, **options))

    def _decompress(self, data: bytes, size: int) -> bytes:
        return bytes(lz4.block.decompress(data, uncompressed_size=max(size, 1)))
