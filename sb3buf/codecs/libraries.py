"""The codecs that other libraries implement."""

import threading
import zlib
from abc import abstractmethod
from numbers import Integral
from typing import Any, ClassVar

import lz4.block
import lz4.frame
import numpy as np
import zstandard

from sb3buf.codecs.contract import BYTE_TRAITS, Batch, Codec, FormatError, as_bytes
from sb3buf.codecs.raw import fill_frame

_TRAITS = BYTE_TRAITS._replace(any_order=True)
_GZIP_FRAMING = 31
_ERRORS: Any = (zlib.error, zstandard.ZstdError, lz4.block.LZ4BlockError, RuntimeError)


class _Library(Codec):
    _levels: ClassVar[range]
    _default_level: ClassVar[int]
    _clamps: ClassVar[bool] = False  # a level above the highest means the highest, as in sb3-extra-buffers
    level: int

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.decode is not _Library.decode and cls.decode_batch is _Library.decode_batch:
            cls.decode_batch = Codec.decode_batch  # type: ignore[method-assign]  # a user's decode must be called

    def __init__(self, level: int | None = None) -> None:
        level = self._default_level if level is None else level
        if self._clamps and isinstance(level, Integral):
            level = min(int(level), self._levels[-1])
        if not isinstance(level, Integral) or int(level) not in self._levels:
            raise ValueError(f"{self.name} has levels {self._levels[0]} to {self._levels[-1]}, not {level!r}")
        self.level = int(level)

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        try:
            decoded = self._decompress(data, out.nbytes)
        except _ERRORS as error:
            raise FormatError(f"damaged {self.name} data: {error}") from error
        return fill_frame(self, out, decoded)

    def decode_batch(self, batch: Batch) -> None:
        try:
            self._fill(batch.spans(), batch.frame.nbytes, batch.out.data)
        except (*_ERRORS, ValueError) as error:
            raise FormatError(f"damaged {self.name} data: {error}") from error

    def _fill(self, records: list[tuple[int, Any]], size: int, out: memoryview) -> None:
        for target, record in records:
            out[target : target + size] = self._decompress(record, size)  # a ValueError for any other size

    @abstractmethod
    def _decompress(self, data: bytes, size: int) -> bytes:
        """Never produces much more than ``size`` bytes, whatever the data claims."""


def _drain(stream: Any, data: bytes, size: int) -> bytes:
    decoded: bytes = stream.decompress(data, size + 1)
    if not stream.eof or stream.unused_data:
        raise RuntimeError("the stream does not end with the frame")
    return decoded


class Gzip(_Library):
    name, traits, _levels, _default_level = "gzip", _TRAITS, range(10), 9

    @property
    def _zlib(self) -> Any:
        return zlib

    def encode(self, frame: np.ndarray) -> bytes:
        stream = self._zlib.compressobj(self.level, wbits=_GZIP_FRAMING)
        return bytes(stream.compress(as_bytes(frame)) + stream.flush())

    def _decompress(self, data: bytes, size: int) -> bytes:
        return _drain(self._zlib.decompressobj(_GZIP_FRAMING), data, size)


class IGzip(Gzip):
    name, traits, _levels, _default_level = "igzip", _TRAITS, range(4), 1
    _clamps = True

    @property
    def _zlib(self) -> Any:
        from isal import isal_zlib  # here, so that the other codecs work without it

        return isal_zlib

    def _decompress(self, data: bytes, size: int) -> bytes:
        damage = self._zlib.error
        try:
            return super()._decompress(data, size)
        except damage as error:
            raise RuntimeError(error) from error


class _ZstdContexts(threading.local):
    """Contexts are slow to make, and must not be shared between threads."""

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()
        self.level, self.compressor = 3, zstandard.ZstdCompressor(3)


class Zstd(_Library):
    name, traits, _levels, _default_level = "zstd", _TRAITS, range(-100, 23), 3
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

    def _fill(self, records: list[tuple[int, Any]], size: int, out: memoryview) -> None:
        """As one stream, so the library writes each stretch of adjacent frames in place, in one call."""
        if any(zstandard.frame_content_size(record) != size for _, record in records):
            raise RuntimeError(f"a header does not give the frame's {size} bytes")
        joined, targets = b"".join(record for _, record in records), {target for target, _ in records}
        reader = self._contexts.decompressor.stream_reader(joined, len(joined), read_across_frames=True)
        starts, lasts = (sorted(it for it in targets if it + step not in targets) for step in (-size, size))
        for start, last in zip(starts, lasts, strict=True):
            if reader.readinto(out[start : last + size]) != last + size - start:
                raise RuntimeError("a record ends before its frame does")


class Lz4Frame(_Library):
    name, traits, _levels, _default_level = "lz4-frame", _TRAITS, range(-100, 17), 0
    _clamps = True

    def encode(self, frame: np.ndarray) -> bytes:
        return bytes(lz4.frame.compress(as_bytes(frame), self.level))

    def _decompress(self, data: bytes, size: int) -> bytes:
        return _drain(lz4.frame.LZ4FrameDecompressor(), data, size)


class Lz4Block(_Library):
    """Positive levels compress harder, and negative ones faster."""

    name, traits, _levels, _default_level = "lz4-block", _TRAITS, range(-100, 13), 0
    _clamps = True

    def encode(self, frame: np.ndarray) -> bytes:
        mode = "high_compression" if self.level > 0 else "fast"
        options = {"compression": max(self.level, 0), "acceleration": max(-self.level, 1)}
        return bytes(lz4.block.compress(as_bytes(frame), mode, store_size=False, **options))

    def _decompress(self, data: bytes, size: int) -> bytes:
        return bytes(lz4.block.decompress(data, uncompressed_size=max(size, 1)))
