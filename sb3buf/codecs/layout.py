"""How an observation divides into frames, found from the data."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.words import interleave3, interleave4, load8, separate3, separate4, store8
from sb3buf.codecs.contract import FormatError, as_bytes

_DEEPEST_STACK = 64
_GROUPS = {9: 3, 12: 3, 16: 4}  # vectors move three or four channels, so stacks of colour frames take two passes


@dataclass(frozen=True)
class Layout:
    """Rearranges items into *planar* order: ``stack`` contiguous frames, each one colour plane after another.

    ``order`` is ``"first"`` when items are planar already, ``"last"`` when their last axis is channels,
    and ``"wide"`` when frames stand side by side on the last axis, as VecFrameStack puts non-images.
    """

    shape: tuple[int, ...]
    order: str
    stack: int

    @classmethod
    def unstacked(cls, shape: tuple[int, ...]) -> "Layout":
        channels_last = len(shape) >= 3 and 1 < shape[-1] < min(shape[-3:-1])
        return cls(shape, "last" if channels_last or (len(shape) >= 3 and shape[-1] == 1) else "first", 1)

    @classmethod
    def candidates(cls, shape: tuple[int, ...]) -> list["Layout"]:
        """Every way in which ``shape`` could be a stack, the deepest first."""
        plain = cls.unstacked(shape)
        axes = {plain.order: plain.planar_shape[0]}
        if plain.order == "first" and len(shape) > 1:
            axes["wide"] = shape[-1]
        elif len(shape) == 3:  # a stack of tables whose last axis only looks like channels
            axes["first"] = shape[0]
        depths = range(_DEEPEST_STACK, 1, -1)
        return [cls(shape, order, depth) for order, size in axes.items() for depth in depths if size % depth == 0]

    @cached_property
    def planar_shape(self) -> tuple[int, ...]:
        shape = self.shape
        if self.order == "last":
            return (*shape[:-3], shape[-1], *shape[-3:-1])
        return (self.stack, *shape[:-1], shape[-1] // self.stack) if self.order == "wide" else shape or (1,)

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        return (self.planar_shape[0] // self.stack, *self.planar_shape[1:])

    @cached_property
    def is_planar(self) -> bool:
        return self.order == "first" or (self.order == "last" and self.shape[-1] == 1)

    @property
    def planes(self) -> int:
        return math.prod(self.frame_shape[:-2])

    def frames(self, items: np.ndarray) -> np.ndarray:
        """(n, *shape) as (n, stack, *frame_shape), a view where possible."""
        return self._planar_view(items).reshape(len(items), self.stack, *self.frame_shape)

    def check(self) -> None:
        """Refuse a stored layout that does not divide its shape."""
        axis = {"first": self.planar_shape[0], "last": self.planar_shape[0], "wide": (1, *self.shape)[-1]}[self.order]
        whole = type(self.stack) is int and self.stack > 0 and not axis % self.stack
        if (
            not whole
            or (self.order == "last" and len(self.shape) < 3)
            or math.prod(self.planar_shape) != math.prod(self.shape)
        ):
            raise FormatError(f"items of shape {self.shape} are no stack of {self.stack} in order {self.order!r}")

    def to_planar(self, items: np.ndarray) -> np.ndarray:
        """(n, *shape) as flat bytes in planar order."""
        if self.order != "first":
            items = self._planar_view(items)
        if items.itemsize > 1 or items.flags.c_contiguous or (pixels := as_pixels(items)) is None:
            return as_bytes(items)
        planes = np.empty(items.size, np.uint8)
        height, width, channels = pixels.shape[-3:]
        separate(as_bytes(pixels), planes, channels, height * width)
        return planes

    def from_planar(self, planes: np.ndarray, out: np.ndarray) -> None:
        if self.order == "last" and out.itemsize == 1:
            *_, height, width, channels = self.shape
            interleave(planes.reshape(-1).view(np.uint8), out.reshape(-1).view(np.uint8), channels, height * width)
        else:
            self._planar_view(out)[...] = planes.reshape(len(out), *self.planar_shape)

    def _planar_view(self, items: np.ndarray) -> np.ndarray:
        if self.order == "last":
            return items.swapaxes(-2, -1).swapaxes(-3, -2)
        if self.order == "wide":
            return np.moveaxis(items.reshape(*items.shape[:-1], self.stack, -1), -2, 1)
        return items


def as_pixels(items: np.ndarray) -> np.ndarray | None:
    """The contiguous channels-last array of which ``items`` is a channels-first view, as VecTransposeImage gives."""
    if items.ndim < 4:
        return None
    pixels = items.transpose(0, 2, 3, 1) if items.ndim == 4 else np.moveaxis(items, -3, -1)
    return pixels if pixels.flags.c_contiguous else None


def detect(history: np.ndarray, current: Layout) -> Layout:
    """The layout under which most items in (streams, steps, *shape) continue the one before."""
    patterns = history.view(f"u{history.itemsize}") if history.itemsize <= 8 else history
    pairs = [steps[t : t + 2] for steps in patterns for t in range(len(steps) - 1)]
    candidates = Layout.candidates(current.shape)
    if not candidates:
        return current
    moving = [pair for pair in pairs[:: -max(len(pairs) // 7, 1)] if not np.array_equal(*pair)]

    def continuing(layout: Layout) -> int:
        count = 0
        for tried, pair in enumerate(moving):
            if tried == 3 and not count and layout != current:
                break
            before, after = layout.frames(pair)
            # A flat region would match under any layout.
            if np.array_equal(before[-1], after[-2]) and np.array_equal(before[1:], after[:-1]):
                count += bool((before[-1] != before[-1].flat[0]).any())
        return count

    if current.stack > 1 and 2 * continuing(current) > len(moving) and current == candidates[0]:
        return current
    scores = {layout: continuing(layout) for layout in candidates}
    best = max(scores, key=lambda layout: scores[layout])
    if 3 * scores[best] >= len(moving) and scores[best]:
        return best
    return Layout.unstacked(current.shape) if len(moving) >= 7 and not scores[best] else current


def separate(pixels: np.ndarray, planes: np.ndarray, channels: int, area: int) -> None:
    """From flat bytes of (n, area, channels) to those of (n, channels, area)."""
    groups = _GROUPS.get(channels, 1)
    if groups > 1:
        source, pixels = pixels, np.empty_like(planes)
        _separate(source, pixels, groups, area * channels // groups, 1)
    _separate(pixels, planes, channels // groups, area, groups)


def interleave(planes: np.ndarray, pixels: np.ndarray, channels: int, area: int) -> None:
    groups = _GROUPS.get(channels, 1)
    halfway = np.empty_like(pixels) if groups > 1 else pixels
    _interleave(planes, halfway, channels // groups, area, groups)
    if groups > 1:
        _interleave(halfway, pixels, groups, area * channels // groups, 1)


@kernel
def _separate(pixels: np.ndarray, planes: np.ndarray, channels: int, area: int, groups: int) -> None:
    """The planes of ``groups`` images in a row alternate in the result."""
    whole, apart = area // 32 * 32 if channels in (3, 4) else 0, groups * area
    for image in range(len(pixels) // (channels * area)):
        start, to = image * channels * area, image // groups * channels * apart + image % groups * area
        for i in range(0, whole, 32):
            if channels == 3:
                separate3(planes, to + i, apart, pixels, start + 3 * i)
            else:
                separate4(planes, to + i, apart, pixels, start + 4 * i)
        for channel in range(channels):
            for i in range(whole, area):
                store8(planes, to + channel * apart + i, load8(pixels, start + i * channels + channel))


@kernel
def _interleave(planes: np.ndarray, pixels: np.ndarray, channels: int, area: int, groups: int) -> None:
    whole, apart = area // 32 * 32 if channels in (3, 4) else 0, groups * area
    for image in range(len(pixels) // (channels * area)):
        to, start = image * channels * area, image // groups * channels * apart + image % groups * area
        for i in range(0, whole, 32):
            if channels == 3:
                interleave3(pixels, to + 3 * i, planes, start + i, apart)
            else:
                interleave4(pixels, to + 4 * i, planes, start + i, apart)
        for channel in range(channels):
            for i in range(whole, area):
                store8(pixels, to + i * channels + channel, load8(planes, start + channel * apart + i))
