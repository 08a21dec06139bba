"""The codecs that other libraries implement: gzip, zstd and LZ4."""

import threading
import zlib
from abc import abstractmethod
from functools import lru_cache
from numbers import Integral
from types import ModuleType
from typing import Any, ClassVar

import lz4.block
import lz4.frame
import numpy as np
import zstandard

from sb3buf._kernels.tables import DECODE
from sb3buf.codecs.contract import BYTE_TRAITS, Batch, Codec, FormatError, as_bytes, output_bytes

Record = bytes | memoryview

_TRAITS = BYTE_TRAITS._replace(any_order=True)
_GZIP_FRAMING = 31  # zlib's wbits for gzip's header and checksum
_DAMAGE = (zstandard.ZstdError, lz4.block.LZ4BlockError, RuntimeError, ValueError)


class _Library(Codec):
    """A general-purpose compressor with levels. A subclass gives ``encode`` and ``_decompress``."""

    levels: ClassVar[range]
    _default_level: ClassVar[int]
    _clamps_level = False  # a level above the highest means the highest, as in sb3-extra-buffers

    def __init__(self, level: int | None = None) -> None:
        if level is None:
            level = self._default_level
        if self._clamps_level and isinstance(level, Integral):
            level = min(level, self.levels[-1])
        if not isinstance(level, Integral) or level not in self.levels:
            raise ValueError(f"{self.name} has levels {self.levels[0]} to {self.levels[-1]}, not {level!r}")
        self.level: int = int(level)

    def decode(self, data: bytes, out: np.ndarray) -> np.ndarray:
        target = output_bytes(out)
        try:
            target.data[:] = self._decompress(data, target.size)  # a ValueError for any other size
        except _DAMAGE as error:
            raise FormatError(f"damaged {self.name} data: {error}") from error
        return out

    def decode_batch(self, batch: Batch) -> None:
        if type(self).decode is not _Library.decode:  # a user's subclass has its own, which must be called
            return super().decode_batch(batch)
        records = {}
        for operation, segment, start, stop, _, target in batch.plan.tolist():
            if operation == DECODE:
                records[target] = batch.arrays[segment].data[start:stop]
        try:
            self._fill(records, batch.frame.nbytes, batch.out.data)
        except _DAMAGE as error:
            raise FormatError(f"damaged {self.name} data: {error}") from error

    def _fill(self, records: dict[int, memoryview], size: int, out: memoryview) -> None:
        """Decode each record into ``size`` bytes of ``out``, from the offset that is its key."""
        for target, record in records.items():
            out[target : target + size] = self._decompress(record, size)  # a ValueError for any other size

    @abstractmethod
    def _decompress(self, data: Record, size: int) -> bytes:
        """Decompress a record, but never into much more than ``size`` bytes, whatever it claims."""


def _read_stream(decompressor: Any, data: Record, size: int) -> bytes:
    """Decompress with an object like zlib's ``decompressobj``, which must come to its end within ``size`` bytes."""
    decoded: bytes = decompressor.decompress(data, size + 1)
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError("the stream does not end with the frame")
    return decoded


class Gzip(_Library):
    """gzip, from Python's zlib."""

    name = "gzip"
    traits = _TRAITS
    levels = range(10)
    _default_level = 9

    def _zlib(self) -> ModuleType:
        return zlib

    def encode(self, frame: np.ndarray) -> bytes:
        compressor = self._zlib().compressobj(self.level, wbits=_GZIP_FRAMING)
        return bytes(compressor.compress(as_bytes(frame)) + compressor.flush())

    def _decompress(self, data: Record, size: int) -> bytes:
        library = self._zlib()
        try:
            return _read_stream(library.decompressobj(_GZIP_FRAMING), data, size)
        except library.error as error:
            raise ValueError(error) from error


class IGzip(Gzip):
    """gzip, from Intel's faster library."""

    name = "igzip"
    traits = _TRAITS
    levels = range(4)
    _default_level = 1
    _clamps_level = True

    def _zlib(self) -> ModuleType:
        from isal import isal_zlib  # here, so that the other codecs work without it

        return isal_zlib


class _ZstdContexts(threading.local):
    """zstd's working memory, which is slow to make and must not be shared between threads."""

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()
        self.compressor_for = lru_cache(maxsize=4)(zstandard.ZstdCompressor)  # by level, for a Dict may mix them


class Zstd(_Library):
    """Zstandard."""

    name = "zstd"
    traits = _TRAITS
    levels = range(-100, 23)
    _default_level = 3
    _contexts = _ZstdContexts()

    def encode(self, frame: np.ndarray) -> bytes:
        return self._contexts.compressor_for(self.level).compress(as_bytes(frame).data)

    def _decompress(self, data: Record, size: int) -> bytes:
        _check_zstd_header(data, size)
        return self._contexts.decompressor.decompress(data)

    def _fill(self, records: dict[int, memoryview], size: int, out: memoryview) -> None:
        """Read the records as one stream, so that zstd writes each stretch of adjacent frames in one call."""
        targets = sorted(records)
        for record in records.values():
            _check_zstd_header(record, size)
        joined = b"".join([records[target] for target in targets])
        reader = self._contexts.decompressor.stream_reader(joined, len(joined), read_across_frames=True)
        for target in targets:
            if target - size not in records:
                start = target
            if target + size not in records:
                stretch = out[start : target + size]
                if reader.readinto(stretch) != len(stretch):
                    raise ValueError("a record ends before its frame does")


def _check_zstd_header(record: Record, size: int) -> None:
    if zstandard.frame_content_size(record) != size:
        raise ValueError(f"its header does not give the frame's {size} bytes")


class Lz4Frame(_Library):
    """LZ4's frame format, which has a header."""

    name = "lz4-frame"
    traits = _TRAITS
    levels = range(-100, 17)
    _default_level = 0
    _clamps_level = True

    def encode(self, frame: np.ndarray) -> bytes:
        return bytes(lz4.frame.compress(as_bytes(frame), self.level))

    def _decompress(self, data: Record, size: int) -> bytes:
        return _read_stream(lz4.frame.LZ4FrameDecompressor(), data, size)


class Lz4Block(_Library):
    """LZ4's bare block format. Positive levels compress harder, and negative ones faster."""

    name = "lz4-block"
    traits = _TRAITS
    levels = range(-100, 13)
    _default_level = 0
    _clamps_level = True

    def encode(self, frame: np.ndarray) -> bytes:
        data = as_bytes(frame)
        if self.level > 0:
            return bytes(lz4.block.compress(data, "high_compression", compression=self.level, store_size=False))
        return bytes(lz4.block.compress(data, "fast", acceleration=max(-self.level, 1), store_size=False))

    def _decompress(self, data: Record, size: int) -> bytes:
        return bytes(lz4.block.decompress(data, uncompressed_size=max(size, 1)))
