"""How an item divides into frames, and how that is found from the data."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3buf._kernels.jit import Bytes, kernel
from sb3buf._kernels.words import interleave_channels, load8, separate_channels, store8
from sb3buf.codecs.contract import FormatError, as_bytes

Shape = tuple[int, ...]

_DEEPEST_STACK = 64
_VECTOR = 32  # pixels that one vector operation moves, if they have at most four channels
_GROUPS = {9: 3, 12: 3, 16: 4}  # so these numbers of channels are moved in two passes, the first in so many groups


@dataclass(frozen=True)
class Layout:
    """Rearranges items into *planar* order: ``stack`` contiguous frames, each one colour plane after another.

    ``order`` is ``"first"`` when items are planar already, ``"last"`` when their last axis is channels,
    and ``"wide"`` when frames stand side by side on the last axis, as VecFrameStack puts non-images.
    """

    shape: Shape
    order: str
    stack: int

    @classmethod
    def unstacked(cls, shape: Shape) -> "Layout":
        """The layout of items that are one frame each. A short last axis is taken for channels."""
        if len(shape) >= 3 and (shape[-1] == 1 or shape[-1] < min(shape[-3:-1])):
            return cls(shape, "last", 1)
        return cls(shape, "first", 1)

    @cached_property
    def planar_shape(self) -> Shape:
        shape = self.shape
        if self.order == "last":
            return *shape[:-3], shape[-1], *shape[-3:-1]
        if self.order == "wide":
            return self.stack, *shape[:-1], shape[-1] // self.stack
        return shape or (1,)

    @cached_property
    def frame_shape(self) -> Shape:
        return self.planar_shape[0] // self.stack, *self.planar_shape[1:]

    @property
    def is_planar(self) -> bool:
        """Whether an item's bytes are in planar order as they are."""
        return self.order == "first" or (self.order == "last" and self.shape[-1] == 1)

    def check(self) -> None:
        """Refuse a stored layout that does not divide its shape."""
        fewest_axes = {"first": 0, "wide": 1, "last": 3}[self.order]
        is_possible = type(self.stack) is int and self.stack > 0 and len(self.shape) >= fewest_axes
        if not is_possible or self.stack * math.prod(self.frame_shape) != math.prod(self.shape):
            raise FormatError(f"items of shape {self.shape} are no stack of {self.stack} in order {self.order!r}")

    def frames(self, items: np.ndarray) -> np.ndarray:
        """(n, *shape) as (n, stack, *frame_shape), which is a view where possible."""
        return self._planar_view(items).reshape(len(items), self.stack, *self.frame_shape)

    def to_planar(self, items: np.ndarray) -> Bytes:
        """(n, *shape) as flat bytes in planar order."""
        if self.order != "first":
            items = self._planar_view(items)
        if items.itemsize > 1 or items.flags.c_contiguous:
            return as_bytes(items)
        pixels = as_pixels(items)
        if pixels is None:
            return as_bytes(items)
        planes = np.empty(items.size, np.uint8)
        height, width, channels = pixels.shape[-3:]
        separate(as_bytes(pixels), planes, channels, height * width)
        return planes

    def from_planar(self, planes: Bytes, out: Bytes, dtype: np.dtype) -> None:
        """Put the flat bytes of some items of this dtype back from planar order into their own."""
        if self.order == "last" and dtype.itemsize == 1:
            height, width, channels = self.shape[-3:]
            interleave(planes, out, channels, height * width)
        else:
            items = out.view(dtype).reshape(-1, *self.shape)
            self._planar_view(items)[...] = planes.view(dtype).reshape(-1, *self.planar_shape)

    def _planar_view(self, items: np.ndarray) -> np.ndarray:
        if self.order == "last":
            return channels_first(items)
        if self.order == "wide":
            side_by_side = items.reshape(*items.shape[:-1], self.stack, -1)
            return np.moveaxis(side_by_side, -2, 1)
        return items


def channels_first(pixels: np.ndarray) -> np.ndarray:
    """A view of (..., height, width, channels) as (..., channels, height, width). ``np.moveaxis`` is slower."""
    return pixels.swapaxes(-2, -1).swapaxes(-3, -2)


def as_pixels(items: np.ndarray) -> np.ndarray | None:
    """The contiguous channels-last array of which ``items`` is a channels-first view, as VecTransposeImage gives."""
    if items.ndim < 4:
        return None
    pixels = items.swapaxes(-3, -2).swapaxes(-2, -1)
    return pixels if pixels.flags.c_contiguous else None


def detect(history: np.ndarray, current: Layout) -> Layout:
    """The layout under which most items in (streams, steps, *shape) continue the one before."""
    candidates = _possible_stacks(current.shape)
    if not candidates:
        return current
    if history.itemsize <= 8:
        history = history.view(f"u{history.itemsize}")  # so that a NaN equals itself
    pairs = []
    for items in history:
        pairs += [items[step : step + 2] for step in range(len(items) - 1)]
    # About seven pairs are enough. One in which nothing moves says nothing.
    stride = max(len(pairs) // 7, 1)
    pairs = [pair for pair in pairs[::-stride] if not np.array_equal(*pair)]

    if current == candidates[0] and 2 * _count_continuing(current, pairs, current) > len(pairs):
        return current
    counts = {layout: _count_continuing(layout, pairs, current) for layout in candidates}
    best = max(counts, key=lambda layout: counts[layout])
    if counts[best] and 3 * counts[best] >= len(pairs):
        return best
    if not counts[best] and len(pairs) >= 7:
        return Layout.unstacked(current.shape)
    return current


def _possible_stacks(shape: Shape) -> list[Layout]:
    """Every way in which items of this shape could be stacks, the deepest first."""
    plain = Layout.unstacked(shape)
    lengths = {plain.order: plain.planar_shape[0]}  # of the axis that each order divides into frames
    if plain.order == "first" and len(shape) > 1:
        lengths["wide"] = shape[-1]
    elif len(shape) == 3:  # a stack of tables, whose last axis only looks like channels
        lengths["first"] = shape[0]
    layouts = []
    for order, length in lengths.items():
        layouts += [Layout(shape, order, depth) for depth in range(_DEEPEST_STACK, 1, -1) if length % depth == 0]
    return layouts


def _count_continuing(layout: Layout, pairs: list[np.ndarray], current: Layout) -> int:
    """In how many pairs of items the second has the frames of the first, moved on by one."""
    count = 0
    for tried, pair in enumerate(pairs):
        if tried == 3 and not count and layout != current:
            break
        before, after = layout.frames(pair)
        newest = before[-1]
        # One frame is compared first, as most layouts fail on that. A flat frame would match under any layout.
        matches = np.array_equal(newest, after[-2]) and np.array_equal(before[1:], after[:-1])
        if matches and (newest != newest.flat[0]).any():
            count += 1
    return count


def separate(pixels: Bytes, planes: Bytes, channels: int, area: int) -> None:
    """Turn the bytes of (n, area, channels) into those of (n, channels, area)."""
    groups = _GROUPS.get(channels, 1)
    if groups > 1:
        halfway = np.empty_like(planes)
        _separate(pixels, halfway, groups, area * channels // groups, 1)
        pixels = halfway
    _separate(pixels, planes, channels // groups, area, groups)


def interleave(planes: Bytes, pixels: Bytes, channels: int, area: int) -> None:
    """Turn the bytes of (n, channels, area) into those of (n, area, channels)."""
    groups = _GROUPS.get(channels, 1)
    if groups > 1:
        halfway = np.empty_like(pixels)
        _interleave(planes, halfway, channels // groups, area, groups)
        _interleave(halfway, pixels, groups, area * channels // groups, 1)
    else:
        _interleave(planes, pixels, channels, area, 1)


@kernel
def _separate(pixels: Bytes, planes: Bytes, channels: int, area: int, groups: int) -> None:
    """One pass of :func:`separate`. The planes of ``groups`` consecutive images alternate in the result."""
    apart = groups * area  # from one plane of an image to its next
    for image in range(len(pixels) // (channels * area)):
        start = image * channels * area
        to = image // groups * channels * apart + image % groups * area
        if channels <= 4 and area >= _VECTOR:
            separate_channels(planes, to, apart, pixels, start, channels, area)
            continue
        for channel in range(channels):
            for i in range(area):
                store8(planes, to + channel * apart + i, load8(pixels, start + i * channels + channel))


@kernel
def _interleave(planes: Bytes, pixels: Bytes, channels: int, area: int, groups: int) -> None:
    """The inverse of :func:`_separate`."""
    apart = groups * area
    for image in range(len(pixels) // (channels * area)):
        start = image // groups * channels * apart + image % groups * area
        to = image * channels * area
        if channels <= 4 and area >= _VECTOR:
            interleave_channels(pixels, to, planes, start, apart, channels, area)
            continue
        for channel in range(channels):
            for i in range(area):
                store8(pixels, to + i * channels + channel, load8(planes, start + channel * apart + i))
