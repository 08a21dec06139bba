"""Lossless narrowing: a table of up to 256 bit patterns, so that a wide value or a colour takes one byte."""

import numpy as np

from sb3buf.codecs._base import FormatError
from sb3buf.codecs._jit import kernel
from sb3buf.codecs._words import look_up_bytes, look_up_planes

_HASH_BITS = 13
_BLOCK = 32  # pixels in one look-up; a frame's last block overlaps the one before
_FEW_COLOURS = 96


class PaletteFull(Exception):
    """The data has more distinct values than one byte can number. The argument is the palette."""


class Palette:
    """Numbers the patterns it meets. Numbers never change, and 0 stands for zero, so blank stays blank."""

    def __init__(self, itemsize: int, entries: np.ndarray | None = None) -> None:
        self._table = np.zeros(256, f"u{itemsize}")
        self._slots = np.zeros(1 << _HASH_BITS, np.uint8)
        self._multiplier, self._count = np.uint64(1), 1
        if entries is not None:
            if entries.dtype != self._table.dtype or entries.ndim != 1 or not 0 < len(entries) <= 256:
                raise FormatError(f"damaged value table: {entries.shape} entries of {entries.dtype}")
            if entries[0] or len(np.unique(entries)) < len(entries):
                raise FormatError("damaged value table: it must start with zero and repeat nothing")
            self._extend(entries[1:])

    @property
    def entries(self) -> np.ndarray:
        return self._table[: self._count]

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self._slots.nbytes

    def narrow(self, values: np.ndarray) -> np.ndarray:
        """The numbers of a contiguous array's patterns, in its shape."""
        patterns = values.reshape(-1).view(self._table.dtype)
        numbers = np.empty(len(patterns), np.uint8)
        while not _narrow(patterns, self._table, self._slots, self._multiplier, numbers):
            unknown = patterns[self._table[numbers] != patterns]
            self._extend(np.unique(unknown[:: len(unknown) // 1024 + 1]))  # a sample shows noise for what it is
        return numbers.reshape(values.shape)

    def widen(self, numbers: np.ndarray, out: np.ndarray) -> None:
        _widen(numbers.reshape(-1), self._table, out.reshape(-1).view(self._table.dtype))

    def _extend(self, patterns: np.ndarray) -> None:
        count = self._count + len(patterns)
        if count > 256:
            raise PaletteFull(self)
        self._table[self._count : count], self._count = patterns, count
        # Without collisions a look-up needs no branch. With 256 entries, one multiplier in 55 has none.
        keys, random = self.entries.astype(np.uint64), np.random.default_rng(0)
        while len(np.unique(slots := keys * self._multiplier >> np.uint64(64 - _HASH_BITS))) < count:
            self._multiplier = random.integers(1 << 64, dtype=np.uint64) | np.uint64(1)
        self._slots[slots] = np.arange(count)


class ColourTable(Palette):
    """A palette of pixels, for frames of two to four planes of bytes."""

    def __init__(self, entries: np.ndarray | None = None) -> None:
        super().__init__(4, entries)

    def narrow(self, values: np.ndarray) -> np.ndarray:
        """(frames, planes, pixels) to (frames, pixels)."""
        pixels = np.empty((len(values), values.shape[2]), np.uint32)
        _pack(values, pixels)
        return super().narrow(pixels)

    def widen(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """(frames, pixels) into (frames, planes, pixels)."""
        _, planes, area = out.shape
        pixels = self._table.view(np.uint8)
        if area < _BLOCK:
            out[...] = pixels.reshape(256, 4)[numbers, :planes].swapaxes(1, 2)
        elif self._count <= _FEW_COLOURS:
            _widen_few(
                numbers.reshape(-1), pixels.reshape(256, 4).T.ravel(), self._count, planes, area, out.reshape(-1)
            )
        else:
            _widen_many(numbers.reshape(-1), pixels, planes, area, out.reshape(-1))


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
    """A pass for every 32 colours, each with its part of a plane's table in one register."""
    for start in range(0, len(numbers), area):
        for plane in range(planes):
            to = start * planes + plane * area
            for first in range(256 * plane, 256 * plane + count, _BLOCK):
                for i in range(0, area, _BLOCK):
                    at = min(i, area - _BLOCK)
                    look_up_bytes(out, to + at, tables, first, numbers, start + at)
