"""Reversible steps before a codec: tables that make one byte of a wide value or a colour, and interleaving."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sb3buf._kernels.calls import Stage
from sb3buf._kernels.jit import Address, Bytes, helper, kernel
from sb3buf._kernels.words import (
    MOST_SHUFFLED,
    SHUFFLE,
    kilobyte_on_stack,
    load32,
    look_up_in_one,
    look_up_in_several,
    look_up_planes,
    separate_channels,
    view,
)
from sb3buf.codecs.contract import FormatError, FrameType, kernel_bytes
from sb3buf.codecs.pixels import as_pixels, channels_first, interleaving, separating

BYTE = np.dtype(np.uint8)
_MOST_ENTRIES = 256
_HASH_BITS = 13
_HASH_SHIFT = np.uint64(64 - _HASH_BITS)
_LOOK_UP = 32  # pixels in one call of look_up_planes

_SAMPLED_PIXELS = 1 << 21
_DISTANCE_BITS = np.rint(64 * np.log2(np.arange(2, 258))).astype(np.int64)  # integers sum alike on any processor


class TableFull(Exception):
    """The data has more distinct values than one byte can number. The argument is the table."""


class Transform(ABC):
    """Turns frames of the type ``source`` into others, and zeros into zeros.

    :param entries: what it has learned, if it was stored.
    """

    name: ClassVar[str]  # in words
    field: ClassVar[str]  # in a stored pipeline
    undoing_time: ClassVar[float]  # nanoseconds for each byte of the source
    entries = np.zeros(0, BYTE)  # what it has learned, from which the constructor rebuilds it
    nbytes = 0

    def __init__(self, source: FrameType, entries: np.ndarray | None = None) -> None:
        self.source = source

    @staticmethod
    @abstractmethod
    def result(source: FrameType) -> FrameType | None:
        """What the transform makes of such frames, or None if it cannot take them."""

    @abstractmethod
    def apply(self, frames: np.ndarray) -> np.ndarray:
        """Transform any number of frames."""

    @abstractmethod
    def undoing(self) -> Stage:
        """The stage that turns results back into their sources. It serves for as long as this transform lives."""


class ValueTable(Transform):
    """Numbers the bit patterns that it meets. Numbers never change, and 0 stands for zero, so blank stays blank.

    A pattern finds its number through a hash without collisions, so that a look-up needs no branch.
    """

    name = "value table"
    field = "values"
    undoing_time = 0.06

    def __init__(self, source: FrameType, entries: np.ndarray | None = None) -> None:
        super().__init__(source)
        entry_bytes = source.dtype.itemsize if source.dtype.itemsize > 1 else 4  # a colour takes four
        self._table = np.zeros(256, f"u{entry_bytes}")  # the pattern of each number
        self._slots = np.zeros(1 << _HASH_BITS, BYTE)  # the number of each hash
        self._multiplier = np.uint64(1)
        self.entries = self._table[:1]
        self.nbytes = self._table.nbytes + self._slots.nbytes
        if entries is not None:
            fits = entries.dtype == self._table.dtype and entries.ndim == 1 and 0 < len(entries) <= 256
            if not fits or entries[0] or len(np.unique(entries)) < len(entries):
                raise FormatError("damaged value table: it must be up to 256 distinct patterns, of which 0 is first")
            self._extend(entries[1:])
        self._first_count = len(self.entries)

    @staticmethod
    def result(source: FrameType) -> FrameType | None:
        if source.dtype.itemsize in (2, 4, 8):
            return FrameType(source.shape, BYTE)
        return None

    def apply(self, frames: np.ndarray) -> np.ndarray:
        """Number each element, in an array of any shape. Channels that lie last in memory stay so."""
        pixels = as_pixels(frames)
        if pixels is None:
            return self._number(frames)
        return channels_first(self._number(pixels))

    def undoing(self) -> Stage:
        itemsize = self._table.itemsize
        return Stage(_widen, (self._table.ctypes.data, itemsize, 0), itemsize)

    def _number(self, values: np.ndarray) -> np.ndarray:
        patterns = kernel_bytes(values).view(self._table.dtype)
        numbers = np.empty(len(patterns), BYTE)
        while not _narrow(patterns, self._table, self._slots, self._multiplier, numbers):
            unknown = patterns[self._table[numbers] != patterns]
            sample = unknown[:: len(unknown) // 1024 + 1]  # enough to show noise for what it is
            self._extend(np.unique(sample))
        return numbers.reshape(values.shape)

    def _extend(self, patterns: np.ndarray) -> None:
        """Give numbers to new patterns, or raise TableFull and stay as before."""
        count = len(self.entries) + len(patterns)
        if count > _MOST_ENTRIES:
            raise TableFull(self)
        entries = np.append(self.entries, patterns)
        numbers = np.arange(count)
        used = self._table[:count]

        # With 256 entries, one multiplier in 55 gives no collision.
        random = np.random.default_rng(0)
        multiplier = self._multiplier
        while True:
            slots = entries.astype(np.uint64) * multiplier >> _HASH_SHIFT
            if len(np.unique(slots)) == count:
                break
            multiplier = random.integers(1 << 64, dtype=np.uint64) | np.uint64(1)
        # In one statement without a call, which Ctrl-C cannot divide.
        self._table[:count], self._slots[slots], self._multiplier, self.entries = entries, numbers, multiplier, used


class ColourTable(ValueTable):
    """A table of pixels, for frames of two to four planes of bytes."""

    name = "colour table"
    field = "colours"

    @property
    def growth(self) -> float:
        """How many times as many entries the table has as at first. The later ones are not sorted."""
        return len(self.entries) / self._first_count

    def sorted_by_adjacency(self, numbers: np.ndarray) -> "ColourTable":
        """The same colours, with near numbers for those that often touch in some (n, height, width) frames of ours.

        A codec that predicts a pixel from the one above then has small errors. The order grows from the colour with
        the most neighbours: whichever touches it most joins the end that is nearer to its own neighbours.
        """
        count = len(self.entries)
        sample = numbers[:: math.ceil(numbers.size / _SAMPLED_PIXELS)]
        pairs = sample[:, 1:].astype(np.uint16) * count + sample[:, :-1]
        contacts = np.bincount(pairs.ravel(), minlength=count * count).reshape(count, count)
        contacts += np.eye(count, k=1, dtype=np.int64)  # so that a colour which these frames lack keeps its place
        contacts = contacts + contacts.T
        np.fill_diagonal(contacts, 0)

        order = [int(contacts.sum(axis=1).argmax())]
        with_order = np.zeros(count, np.int64)
        newest = order[0]
        while len(order) < count:
            with_order += contacts[newest]
            with_order[order] = -1
            newest = int(with_order.argmax())
            neighbours = contacts[newest, order]
            bits = _DISTANCE_BITS[: len(order)]
            if neighbours @ bits < neighbours[::-1] @ bits:
                order.insert(0, newest)
            else:
                order.append(newest)
        # Black must be 0. Errors wrap round, so turning the order loses little.
        return ColourTable(self.source, self.entries[np.roll(order, -order.index(0))])

    @staticmethod
    def result(source: FrameType) -> FrameType | None:
        if source.dtype.itemsize == 1 and 2 <= source.planes <= 4:
            return FrameType(source.shape[-2:], BYTE)
        return None

    def apply(self, frames: np.ndarray) -> np.ndarray:
        planes = frames.view(BYTE).reshape(-1, self.source.planes, self.source.area)
        pixels = np.empty((len(planes), self.source.area), np.uint32)
        _pack(planes, pixels)
        return self._number(pixels)

    def undoing(self) -> Stage:
        planes = self.source.planes
        return Stage(_look_up_colours, (self._table.ctypes.data, planes, self.source.area), planes)


class Interleave(Transform):
    """Puts the channels of each pixel side by side, where a general-purpose codec finds longer matches."""

    name = "interleaved"
    field = "interleaved"
    undoing_time = 0.03

    @staticmethod
    def result(source: FrameType) -> FrameType | None:
        if source.dtype == BYTE and 2 <= source.planes <= 4:
            return FrameType((*source.shape[-2:], source.planes), BYTE)
        return None

    def apply(self, frames: np.ndarray) -> np.ndarray:
        pixels = np.empty(frames.size, BYTE)
        [stage] = interleaving(self.source.planes, self.source.area)
        stage.kernel(frames.ravel(), pixels, *stage.settings)
        return pixels

    def undoing(self) -> Stage:
        return separating(self.source.planes, self.source.area)


TRANSFORMS: list[type[Transform]] = [ValueTable, ColourTable, Interleave]  # in the order in which they apply


@kernel
def _narrow(patterns: np.ndarray, table: np.ndarray, slots: Bytes, multiplier: np.uint64, numbers: Bytes) -> bool:
    """Look up the number of each pattern, and say whether the table had them all."""
    wrong_bits = np.uint64(0)
    for i in range(len(patterns)):
        pattern = np.uint64(patterns[i])
        number = slots[pattern * multiplier >> _HASH_SHIFT]
        wrong_bits |= table[number] ^ pattern
        numbers[i] = number
    return not wrong_bits


@kernel
def _widen(numbers: Bytes, out: Bytes, table: Address, itemsize: int, _: int) -> None:
    patterns = view(table, 256 * itemsize)
    if itemsize == 2:
        _look_up(numbers, patterns.view(np.uint16), out.view(np.uint16))
    elif itemsize == 4:
        _look_up(numbers, patterns.view(np.uint32), out.view(np.uint32))
    else:
        _look_up(numbers, patterns.view(np.uint64), out.view(np.uint64))


@helper
def _look_up(numbers: Bytes, patterns: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(numbers)):
        values[i] = patterns[numbers[i]]


@kernel
def _pack(planes: np.ndarray, pixels: np.ndarray) -> None:
    """Turn (frames, planes, area) bytes into (frames, area) pixels of 32 bits."""
    for frame in range(len(planes)):
        for i in range(planes.shape[2]):
            pixels[frame, i] = planes[frame, 0, i]
        for plane in range(1, planes.shape[1]):
            for i in range(planes.shape[2]):
                pixels[frame, i] |= np.uint32(planes[frame, plane, i] << 8 * plane)


@kernel
def _look_up_colours(numbers: Bytes, out: Bytes, table: Address, planes: int, area: int) -> None:
    """Turn frames of numbers into planes of colour, in the way that is fastest for the table's size."""
    colours = view(table, 4 * 256)
    channels = view(kilobyte_on_stack(), 4 * 256)  # a table of bytes for each plane
    separate_channels(channels, 0, 256, colours, 0, 4, 256)
    # Beyond its entries a table is zeros, which tells how many it has.
    fits_one_shuffle = load32(colours, 4 * SHUFFLE) == 0
    is_large = MOST_SHUFFLED < 256 and load32(colours, 4 * MOST_SHUFFLED) != 0
    for start in range(0, len(numbers), area):
        frame = numbers[start : start + area]
        picture = out[start * planes :]
        if is_large and area >= _LOOK_UP:
            for i in range(0, area, _LOOK_UP):
                at = min(i, area - _LOOK_UP)  # the last vector overlaps the one before
                look_up_planes(frame, colours, picture, planes, at)
        else:
            for plane in range(planes):
                _look_up_bytes(frame, channels[256 * plane :], picture[plane * area :], fits_one_shuffle)


@helper
def _look_up_bytes(numbers: Bytes, table: Bytes, values: Bytes, fits_one_shuffle: bool) -> None:
    """Do what :func:`_look_up` does, a vector at a time."""
    if len(numbers) < SHUFFLE:
        _look_up(numbers, table, values)
        return
    for i in range(0, len(numbers), SHUFFLE):
        at = min(i, len(numbers) - SHUFFLE)
        if fits_one_shuffle:
            look_up_in_one(numbers, table, values, at)
        else:
            look_up_in_several(numbers, table, values, at)
