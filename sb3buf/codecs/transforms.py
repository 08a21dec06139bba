"""Reversible steps before a codec: tables that make one byte of a wide value or a colour, and the order of planes."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.words import MOST_SHUFFLED, SHUFFLE, look_up_in_one, look_up_in_several, look_up_planes
from sb3buf.codecs.contract import FormatError, FrameType
from sb3buf.codecs.layout import as_pixels, interleave, separate

BYTE = np.dtype(np.uint8)
_HASH_BITS = 13
_MOST_ENTRIES = 256
_BLOCK = 32  # pixels in one look-up; a frame's last block overlaps the one before


class TableFull(Exception):
    """The data has more distinct values than one byte can number. The argument is the table."""


class Transform(ABC):
    """Turns frames of the type ``source`` into others, and zeros into zeros."""

    name: ClassVar[str]  # in words
    field: ClassVar[str]  # in a stored pipeline
    undoing_time: ClassVar[float] = 0.06  # nanoseconds for each byte of the source

    def __init__(self, source: FrameType, entries: np.ndarray | None = None) -> None:
        self.source = source

    @staticmethod
    @abstractmethod
    def result(source: FrameType) -> FrameType | None:
        """What it makes of such frames, or None if it cannot take them."""

    @abstractmethod
    def apply(self, frames: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def undo(self, data: np.ndarray, out: np.ndarray) -> None:
        """From the flat bytes of any number of results to those of their sources."""

    @property
    @abstractmethod
    def entries(self) -> np.ndarray:
        """What it has learned, from which the constructor rebuilds it."""

    nbytes = 0


class ValueTable(Transform):
    """Numbers the patterns it meets. Numbers never change, and 0 stands for zero, so blank stays blank."""

    name, field = "value table", "values"

    def __init__(self, source: FrameType, entries: np.ndarray | None = None) -> None:
        super().__init__(source)
        self._table = np.zeros(256, f"u{source.dtype.itemsize}" if source.dtype.itemsize > 1 else "u4")
        self._slots = np.zeros(1 << _HASH_BITS, np.uint8)
        self._multiplier, self._count = np.uint64(1), 1
        self.nbytes = self._table.nbytes + self._slots.nbytes
        if entries is not None:
            if entries.dtype != self._table.dtype or entries.ndim != 1 or not 0 < len(entries) <= 256:
                raise FormatError(f"damaged value table: {entries.shape} entries of {entries.dtype}")
            if entries[0] or len(np.unique(entries)) < len(entries):
                raise FormatError("damaged value table: it must start with zero and repeat nothing")
            self._extend(entries[1:])

    @staticmethod
    def result(source: FrameType) -> FrameType | None:
        return FrameType(source.shape, BYTE) if source.dtype.itemsize in (2, 4, 8) else None

    @property
    def entries(self) -> np.ndarray:
        return self._table[: self._count]

    def apply(self, frames: np.ndarray) -> np.ndarray:
        """It works on each element alone, so it takes any shape, and keeps channels-last memory as it is."""
        if not frames.flags.c_contiguous and (pixels := as_pixels(frames)) is not None:
            return self._number(pixels).swapaxes(-2, -1).swapaxes(-3, -2)
        return self._number(frames)

    def undo(self, data: np.ndarray, out: np.ndarray) -> None:
        _widen(data, self._table, out.view(self._table.dtype))

    def _number(self, values: np.ndarray) -> np.ndarray:
        patterns = values.ravel().view(self._table.dtype)
        numbers = np.empty(len(patterns), np.uint8)
        while not _narrow(patterns, self._table, self._slots, self._multiplier, numbers):
            unknown = patterns[self._table[numbers] != patterns]
            self._extend(np.unique(unknown[:: len(unknown) // 1024 + 1]))  # a sample shows noise for what it is
        return numbers.reshape(values.shape)

    def _extend(self, patterns: np.ndarray) -> None:
        count = self._count + len(patterns)
        if count > _MOST_ENTRIES:
            raise TableFull(self)
        # Without collisions a look-up needs no branch. With 256 entries, one multiplier in 55 has none.
        keys, multiplier = np.append(self.entries, patterns).astype(np.uint64), self._multiplier
        numbers, random = np.arange(count), np.random.default_rng(0)
        while len(np.unique(slots := keys * multiplier >> np.uint64(64 - _HASH_BITS))) < count:
            multiplier = random.integers(1 << 64, dtype=np.uint64) | np.uint64(1)
        # In one statement without a call, which Ctrl-C cannot divide.
        self._table[:count], self._slots[slots], self._multiplier, self._count = keys, numbers, multiplier, count


class ColourTable(ValueTable):
    """A table of pixels, for frames of two to four planes of bytes."""

    name, field = "colour table", "colours"

    @staticmethod
    def result(source: FrameType) -> FrameType | None:
        planes = math.prod(source.shape[:-2])
        return FrameType(source.shape[-2:], BYTE) if source.dtype.itemsize == 1 and 2 <= planes <= 4 else None

    def apply(self, frames: np.ndarray) -> np.ndarray:
        area = math.prod(self.source.shape[-2:])
        planes = frames.view(BYTE).reshape(-1, self.source.nbytes // area, area)
        pixels = np.empty((len(planes), area), np.uint32)
        _pack(planes, pixels)
        return self._number(pixels)

    def undo(self, data: np.ndarray, out: np.ndarray) -> None:
        area, pixels = math.prod(self.source.shape[-2:]), self._table.view(np.uint8).reshape(256, 4)
        planes = self.source.nbytes // area
        if area < SHUFFLE:
            out.reshape(-1, planes, area)[...] = pixels[data.reshape(-1, area), :planes].swapaxes(1, 2)
        elif self._count <= MOST_SHUFFLED:
            _widen_few(data, pixels.T.ravel(), self._count, planes, area, out)
        else:
            _widen_many(data, pixels.ravel(), planes, area, out)


class Interleave(Transform):
    """Puts the channels of each pixel side by side, where a general-purpose codec finds longer matches."""

    name, field, undoing_time = "interleaved", "interleaved", 0.03

    @staticmethod
    def result(source: FrameType) -> FrameType | None:
        planes = math.prod(source.shape[:-2])
        return FrameType((*source.shape[-2:], planes), BYTE) if source.dtype == BYTE and 2 <= planes <= 4 else None

    @property
    def entries(self) -> np.ndarray:
        return np.zeros(0, BYTE)

    def apply(self, frames: np.ndarray) -> np.ndarray:
        pixels = np.empty(frames.size, BYTE)
        interleave(frames.ravel(), pixels, math.prod(self.source.shape[:-2]), math.prod(self.source.shape[-2:]))
        return pixels

    def undo(self, data: np.ndarray, out: np.ndarray) -> None:
        separate(data, out, math.prod(self.source.shape[:-2]), math.prod(self.source.shape[-2:]))


TRANSFORMS: tuple[type[Transform], ...] = (ValueTable, ColourTable, Interleave)  # in the order in which they apply


@kernel
def _narrow(
    patterns: np.ndarray, table: np.ndarray, slots: np.ndarray, multiplier: np.uint64, numbers: np.ndarray
) -> bool:
    wrong = np.uint64(0)
    for i in range(len(patterns)):
        pattern = np.uint64(patterns[i])
        number = slots[pattern * multiplier >> np.uint64(64 - _HASH_BITS)]
        wrong |= table[number] ^ pattern
        numbers[i] = number
    return bool(wrong == 0)


@kernel
def _widen(numbers: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(numbers)):
        out[i] = table[numbers[i]]


@kernel
def _pack(planes: np.ndarray, pixels: np.ndarray) -> None:
    for frame in range(len(planes)):
        for i in range(planes.shape[2]):
            pixels[frame, i] = planes[frame, 0, i]
        for plane in range(1, planes.shape[1]):
            for i in range(planes.shape[2]):
                pixels[frame, i] |= np.uint32(planes[frame, plane, i] << 8 * plane)


@kernel
def _widen_many(numbers: np.ndarray, table: np.ndarray, planes: int, area: int, out: np.ndarray) -> None:
    for start in range(0, len(numbers), area):
        for i in range(0, area, _BLOCK):
            at = min(i, area - _BLOCK)
            look_up_planes(out, start * planes + at, area, planes, table, numbers, start + at)


@kernel
def _widen_few(numbers: np.ndarray, tables: np.ndarray, count: int, planes: int, area: int, out: np.ndarray) -> None:
    """With a plane's table in a few registers."""
    for start in range(0, len(numbers), area):
        for plane in range(planes):
            to = start * planes + plane * area
            if count <= SHUFFLE:
                for i in range(0, area, SHUFFLE):
                    at = min(i, area - SHUFFLE)
                    look_up_in_one(out, to + at, tables, 256 * plane, numbers, start + at)
            else:
                for i in range(0, area, SHUFFLE):
                    at = min(i, area - SHUFFLE)
                    look_up_in_several(out, to + at, tables, 256 * plane, numbers, start + at)
