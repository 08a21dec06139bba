"""Frames of any origin, seen as (steps, envs, *shape) and read as they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.lab.text import counted
from sb3buf.storage.inputs import as_numbers, check_count
from sb3buf.storage.keys import Shape

MOST_CHANNELS = 4  # a longer last axis is taken for the width


class PaletteImage(np.ndarray):
    """The ids of a palette image, with the colours to draw them in. What is computed from them is a plain array."""

    palette = b""  # red, green and blue for each id

    def __array_finalize__(self, source: object) -> None:
        if self.dtype == np.uint8:
            self.palette = getattr(source, "palette", b"")

    def __array_wrap__(self, array: Any, *context: Any, **options: Any) -> Any:
        return np.asarray(array)[()]


@dataclass(frozen=True)
class Frames:
    """The frames that :func:`open_frames` gives. ``read(steps)`` gives an array of (len(steps), envs, *shape).

    They are also a sequence of single frames, env after env. A slice of that has one env, and is not read yet.
    """

    read: Callable[[np.ndarray], np.ndarray]
    steps: int
    envs: int
    shape: Shape
    dtype: np.dtype
    note: str = ""  # what the source holds besides these frames
    class_names: tuple[str, ...] = ()
    palette: bytes = b""  # of palette images

    def __len__(self) -> int:
        return self.steps * self.envs

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or (isinstance(index, list | np.ndarray) and np.ndim(index) == 1):
            chosen = np.arange(len(self))[index]
            return replace(self, read=lambda steps: self._gather(chosen[steps])[:, None], steps=len(chosen), envs=1)
        if not hasattr(index, "__index__") or np.ndim(index):
            raise TypeError(
                f"frames take a number, a slice or a list of numbers, not {index!r:.60}; "
                "np.asarray(frames) reads them into an array, which takes any index"
            )
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no frame {index} among {len(self):,}")
        env, step = divmod(int(index) % len(self), self.steps)
        frame = self.read_step(step)[env]
        if not self.palette:
            return frame
        image = frame.view(PaletteImage)
        image.palette = self.palette
        return image

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("frames cannot become a NumPy array without being read into a copy")
        return np.asarray(self._gather(np.arange(len(self))), dtype)

    def __repr__(self) -> str:
        text = f"{counted(self.steps, 'frame')} of {self.shape} {self.dtype}"
        if self.envs > 1:
            text = f"{self.envs} envs × {text}"
        if self.note:
            text += f" ({self.note})"
        return text

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_step(self, step: int) -> np.ndarray:
        """The frame of each env at one step."""
        return self.read(np.array([step]))[0]

    def first(self, count: int) -> "Frames":
        """The first steps, as many as hold ``count`` frames."""
        check_count(count, "max_frames")
        steps = max(count // self.envs, 1)
        return replace(self, steps=min(steps, self.steps))

    def as_sliceable(self, env_axis: bool) -> "_Steps":
        """What ``from_array`` and ``from_arrays`` read. They need a whole array's shape, and ours is a frame's."""
        if env_axis:
            return _Steps(self, (self.steps, self.envs, *self.shape), self.dtype)
        return _Steps(self[:], (len(self), *self.shape), self.dtype)

    def _gather(self, indices: np.ndarray) -> np.ndarray:
        """Read some frames one at a time, since a read brings those of every env."""
        gathered = np.empty((len(indices), *self.shape), self.dtype)
        for row, index in enumerate(indices):
            gathered[row] = self[index]
        return gathered


@dataclass
class _Steps:
    """Frames with the shape and the slices of an array of (steps, envs, *frame), or of (steps, *frame)."""

    frames: Frames
    shape: Shape
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        steps = np.arange(*rows.indices(self.frames.steps))
        return self.frames.read(steps).reshape(-1, *self.shape[1:])


def from_array(source: object, axes: str | None) -> Frames:
    """The frames of a NumPy array. ``axes`` has a letter for each axis, and is guessed if it is None."""
    array = as_numbers(source, "frames")
    if not array.size:
        raise ValueError(f"an array of shape {array.shape} holds no frames")
    if axes is None:
        axes = _guess_axes(array.shape)
    letters = axes.upper()
    known = set(letters) & set("TECHW")
    if not len(known) == len(letters) == array.ndim:
        raise ValueError(
            f"axes {axes!r} do not fit shape {array.shape}: give {array.ndim} different letters of "
            "T (time), E (envs), C (channels), H (height) and W (width)"
        )
    if known <= set("TE"):
        raise ValueError(f"axes {axes!r} leave no axis for the frame itself")
    for letter in set("TE") - known:
        array = array[None]
        letters = letter + letters
    array = np.moveaxis(array, [letters.index("T"), letters.index("E")], [0, 1])
    dtype = array.dtype.newbyteorder("=")
    steps, envs = array.shape[:2]
    return Frames(lambda rows: np.ascontiguousarray(array[rows], dtype), steps, envs, array.shape[2:], dtype)


def _guess_axes(shape: Shape) -> str:
    """The letters for a shape that has one likely reading. For any other, an error lists the readings."""
    if not 2 <= len(shape) <= 5:
        raise ValueError(f"frames have 2 to 5 axes, such as (time, height, width), not shape {shape}")
    channels_last = shape[-1] <= MOST_CHANNELS
    frame = "HWC" if channels_last else "CHW"
    first, second = shape[:2]
    if len(shape) == 2:
        readings = f"HW for one image, or TW for {first} vectors"
    elif len(shape) == 3:
        if not channels_last:
            return "THW"
        readings = f"HWC for one image of {shape[-1]} channels, or THW for {first} narrow frames"
    elif len(shape) == 4:
        if channels_last or second == 1:
            return f"T{frame}"
        readings = f"TCHW for frames of {second} channels, or TEHW for {second} envs"
        if second > first:
            readings += f", or ETHW for {first} envs or episodes"
    else:
        if first >= second:
            return f"TE{frame}"
        readings = f"TE{frame} for {second} envs, or ET{frame} for {first} envs or episodes"
    raise ValueError(f"the axes of shape {shape} are ambiguous; say which with --axes (axes= in Python): {readings}")
