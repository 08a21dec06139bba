"""How an item divides into frames, and how that is found from the data."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sb3buf._kernels.calls import Stage
from sb3buf._kernels.jit import Bytes
from sb3buf.codecs.contract import Config, FormatError, kernel_bytes
from sb3buf.codecs.pixels import as_pixels, channels_first, interleaving, separate

Shape = tuple[int, ...]

_DEEPEST_STACK = 64
_DEEPEST_INNER_STACK = 16


@dataclass(frozen=True)
class Layout:
    """Rearranges items into *planar* order: ``stack`` contiguous frames, each one colour plane after another.

    An item is its frames, joined along its ``axis``. Their ``order`` is ``"first"`` when each is planar already,
    ``"last"`` when its last axis is channels, and ``"wide"`` when they stand side by side on the last axis, as
    VecFrameStack puts non-images. Rearranging leaves the frames in the item's sequence, even if that is newest first.
    """

    shape: Shape
    order: str
    stack: int = 1
    axis: int = 0
    newest_first: bool = False

    @classmethod
    def of_stack(cls, shape: Shape, stack: int = 1, axis: int = 0, newest_first: bool = False) -> "Layout":
        """The layout of such a stack, by default of one frame. A frame's short last axis is taken for channels."""
        if len(shape) >= 3:
            layout = cls(shape, "last", stack, axis, newest_first)
            channels, height, width = layout.frame_shape[-3:]
            if channels == 1 or channels < min(height, width):
                return layout
        is_wide = 0 < axis == len(shape) - 1 and stack < shape[axis]
        return cls(shape, "wide" if is_wide else "first", stack, axis, newest_first)

    def state(self) -> dict[str, object]:
        return {"order": self.order, "stack": self.stack, "axis": self.axis, "newest_first": self.newest_first}

    @classmethod
    def from_state(cls, state: Config, shape: Shape) -> "Layout":
        """Rebuild a stored layout, or refuse one that does not divide the shape."""
        order = state["order"]
        stack = state["stack"]
        # Up to format version 3, the order told the axis.
        is_on_last_axis = stack != 1 and (order == "wide" or (order == "last" and len(shape) == 3))
        axis = state.get("axis", len(shape) - 1 if is_on_last_axis else 0)
        fewest_axes = {"first": 0, "wide": 1, "last": 3}[order]
        is_possible = type(stack) is type(axis) is int and stack > 0 and axis >= 0 and len(shape) >= fewest_axes
        if not is_possible or (shape or (1,))[axis] % stack:
            raise FormatError(f"items of shape {shape} are no stack of {stack} on axis {axis}, in order {order!r}")
        return cls(shape, order, stack, axis, bool(state.get("newest_first")))

    @cached_property
    def frame_shape(self) -> Shape:
        return self.frames(np.empty((0, *self.shape), np.uint8)).shape[2:]

    @cached_property
    def is_planar(self) -> bool:
        """Whether an item's bytes are in planar order as they are."""
        if self.order == "last":
            return self._channels == 1
        return math.prod(self.shape[: self.axis]) == 1

    @cached_property
    def _channels(self) -> int:
        """How many values each pixel has, if only that keeps items from being planar. Otherwise 0."""
        if self.order != "last":
            return 0
        channels, height, width = self.frame_shape[-3:]
        repeats = math.prod(self.shape[: self.axis])  # how often the frames take turns in an item's bytes
        if repeats == 1:
            return channels
        if repeats == height * width and math.prod(self.frame_shape[:-3]) == 1 and self.axis >= 2:
            return self.stack * channels
        return 0

    def frames(self, items: np.ndarray) -> np.ndarray:
        """A view of (n, *shape) as (n, stack, *frame_shape)."""
        shape = self.shape or (1,)
        before = shape[: self.axis]
        after = shape[self.axis + 1 :]
        length = shape[self.axis] // self.stack
        frames = np.moveaxis(items.reshape(len(items), *before, self.stack, length, *after), 1 + self.axis, 1)
        if self.order == "wide":
            return frames[:, :, None]
        # An axis that only counts frames goes to the front, where codecs ignore it. Pixels need three others.
        if length == 1 and (self.order == "first" or len(shape) > 3):
            frames = np.moveaxis(frames, 2 + self.axis, 2)
        return channels_first(frames) if self.order == "last" else frames

    def newest_frames(self, items: np.ndarray) -> np.ndarray:
        """A view of (n, *shape) as (n, *frame_shape)."""
        return self.frames(items)[:, 0 if self.newest_first else -1]

    def newest_planes(self, items: np.ndarray) -> np.ndarray:
        """The newest frames of (n, *shape), as (n, channels, height, width)."""
        return self.newest_frames(items).reshape(len(items), -1, *(1, *self.frame_shape)[-2:])

    def to_planar(self, items: np.ndarray) -> Bytes:
        """(n, *shape) as flat bytes in planar order."""
        if self._channels:
            items = channels_first(items.reshape(-1, *self.frame_shape[-2:], self._channels))
        elif not self.is_planar:
            items = self.frames(items)
        pixels = as_pixels(items)
        if pixels is None or items.itemsize > 1:
            return kernel_bytes(items)
        planes = np.empty(items.size, np.uint8)
        height, width, channels = pixels.shape[-3:]
        separate(kernel_bytes(pixels), planes, channels, height * width)
        return planes

    def undoing(self, itemsize: int) -> list[Stage]:
        """The stages that put items back from planar order into their own, if an element has so many bytes."""
        if self.is_planar:
            return []
        area = math.prod(self.frame_shape[-2:])
        if self._channels:
            return interleaving(self._channels, area, itemsize)
        stages = []
        if self.order == "last" and self.frame_shape[-3] > 1:
            stages = interleaving(self.frame_shape[-3], area, itemsize)
        # The frames take turns in an item's bytes, as channels do.
        turns = math.prod(self.shape[: self.axis])
        turn_bytes = math.prod(self.frame_shape) * itemsize // turns
        return stages + interleaving(self.stack, turns, turn_bytes)


def detect(history: np.ndarray, current: Layout) -> Layout:
    """The layout under which most items in (streams, steps, *shape) continue the one before."""
    if history.itemsize <= 8:
        history = history.view(f"u{history.itemsize}")  # so that a NaN equals itself
    pairs = []
    for items in history:
        pairs += [items[step : step + 2] for step in range(len(items) - 1)]
    # About seven pairs are enough. One in which nothing moves says nothing.
    stride = max(len(pairs) // 7, 1)
    pairs = [pair for pair in pairs[::-stride] if not np.array_equal(*pair)]

    counts = Counter({current: 0})  # which so wins a tie
    for pair in pairs:
        for layout in _likely_stacks(current, *pair):
            if _continues(layout, pair):
                counts[layout] += 1
                break
    [(best, count)] = counts.most_common(1)
    if count and 3 * count >= len(pairs):
        return best
    if not count and len(pairs) >= 7:
        return Layout.of_stack(current.shape)
    return current


def _likely_stacks(current: Layout, before: np.ndarray, after: np.ndarray) -> Iterator[Layout]:
    """The stack in use, and then those that two items could be, by the lines through one element that has changed."""
    if current.stack > 1:
        yield current
    changed = np.unravel_index(np.argmax(before != after), before.shape)
    for axis, length in enumerate(before.shape):
        line: tuple = (*changed[:axis], slice(None), *changed[axis + 1 :])
        old = before[line].tobytes()
        new = after[line].tobytes()
        # On an inner axis, a deep stack of single rows would be a picture that scrolls, which codecs handle better.
        deepest = _DEEPEST_STACK if axis in (0, before.ndim - 1) else _DEEPEST_INNER_STACK
        for stack in range(min(length, deepest), 1, -1):
            if length % stack:
                continue
            shift = len(old) // stack
            if old[shift:] == new[:-shift]:
                yield Layout.of_stack(before.shape, stack, axis)
            if old[:-shift] == new[shift:]:
                yield Layout.of_stack(before.shape, stack, axis, newest_first=True)


def _continues(layout: Layout, pair: np.ndarray) -> bool:
    """Whether the second of two items has the frames of the first, moved on by one."""
    frames = layout.frames(pair)
    before, after = frames[:, ::-1] if layout.newest_first else frames
    newest = before[-1]
    if 0 < layout.axis < len(layout.shape) - 1 and sum(map(np.array_equal, before, after)) == layout.stack - 1:
        return False  # only one part has changed, as at the foot of a picture of upright walls
    # A flat frame would match under any layout.
    return np.array_equal(before[1:], after[:-1]) and bool((newest != newest.flat[0]).any())
