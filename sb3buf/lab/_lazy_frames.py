"""Frames of any origin, seen as (steps, envs, *frame) and read as they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.storage.inputs import check_count

MOST_CHANNELS = 4


class Indexed(np.ndarray):
    """The ids of a palette image, with the colours to draw them in. What is computed from them is a plain array."""

    palette: bytes = b""  # red, green and blue for each id

    def __array_finalize__(self, source: Any) -> None:
        self.palette = getattr(source, "palette", b"") if self.dtype == np.uint8 else b""

    def __array_wrap__(self, array: Any, *_: Any, **__: Any) -> Any:
        return np.asarray(array)[()]


@dataclass(frozen=True)
class Frames:
    """``read(steps)`` gives (len(steps), envs, *shape).

    It is also a sequence of frames, env after env. A slice of it is read only as it is needed, and has one env.
    """

    read: Callable[[np.ndarray], np.ndarray]
    steps: int
    envs: int
    shape: tuple[int, ...]
    dtype: np.dtype
    note: str = ""  # what the source holds besides these frames
    class_names: tuple[str, ...] = ()
    _palette: bytes = b""  # of palette images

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
        frame = self.read(np.array([step]))[0, env]
        if self._palette:
            frame = frame.view(Indexed)
            frame.palette = self._palette
        return frame

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("frames cannot become a NumPy array without being read into a copy")
        return np.asarray(self._gather(np.arange(len(self))), dtype)

    def __repr__(self) -> str:
        envs = f"{self.envs} envs × " if self.envs > 1 else ""
        note = f" ({self.note})" if self.note else ""
        return f"{envs}{self.steps:,} frame{'s' * (self.steps != 1)} of {self.shape} {self.dtype}{note}"

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def first(self, count: int) -> "Frames":
        """The first steps, as many as hold ``count`` frames."""
        check_positive(max_frames=count)
        return replace(self, steps=min(self.steps, max(count // self.envs, 1)))

    def _gather(self, indices: np.ndarray) -> np.ndarray:
        """One at a time, since a read brings the frames of every env."""
        gathered = np.empty((len(indices), *self.shape), self.dtype)
        for place, index in enumerate(indices):
            gathered[place] = self[index]
        return gathered

    def _as_sliceable(self, env_axis: bool) -> "_Steps":
        """What ``from_array`` and ``from_arrays`` read, since ``shape`` is that of one frame here."""
        return _Steps(self if env_axis else self[:], env_axis)


class _Steps:
    """Frames with the shape and the slices of an array of (steps, envs, *frame), or of (steps, *frame)."""

    def __init__(self, frames: Frames, env_axis: bool) -> None:
        self._frames, self.dtype = frames, frames.dtype
        self.shape = (frames.steps, *[frames.envs] * env_axis, *frames.shape)

    def __getitem__(self, steps: slice) -> np.ndarray:
        return self._frames.read(np.arange(*steps.indices(self.shape[0]))).reshape(-1, *self.shape[1:])


def check_positive(**counts: object) -> None:
    for name, count in counts.items():
        check_count(count, name)


def from_array(array: np.ndarray, axes: str | None) -> Frames:
    if array.dtype.kind not in "biufc":
        raise ValueError(f"frames must be numbers, not {array.dtype}")
    if not array.size:
        raise ValueError(f"an array of shape {array.shape} holds no frames")
    letters = _guess_axes(array.shape) if axes is None else axes.upper()
    if len(letters) != array.ndim or len(set(letters)) < len(letters) or not set(letters) <= set("TECHW"):
        raise ValueError(
            f"axes {axes!r} do not fit shape {array.shape}: give {array.ndim} different letters of "
            "T (time), E (envs), C (channels), H (height) and W (width)"
        )
    if not set(letters) - set("TE"):
        raise ValueError(f"axes {axes!r} leave no axis for the frame itself")
    for letter in "ET":
        if letter not in letters:
            array, letters = array[None], letter + letters
    view = np.moveaxis(array, [letters.index("T"), letters.index("E")], [0, 1])
    dtype = array.dtype.newbyteorder("=")
    steps, envs, *shape = view.shape
    return Frames(lambda rows: np.ascontiguousarray(view[rows], dtype), steps, envs, tuple(shape), dtype)


def _guess_axes(shape: tuple[int, ...]) -> str:
    if not 2 <= len(shape) <= 5:
        raise ValueError(f"frames have 2 to 5 axes, such as (time, height, width), not shape {shape}")
    channels_last = shape[-1] <= MOST_CHANNELS
    frame = "HWC" if channels_last else "CHW"
    if len(shape) == 2:
        readings = {"HW": "one image", "TW": f"{shape[0]} vectors"}
    elif len(shape) == 3:
        if not channels_last:
            return "THW"
        readings = {"HWC": f"one image of {shape[-1]} channels", "THW": f"{shape[0]} narrow frames"}
    elif len(shape) == 4:
        if channels_last or shape[1] == 1:
            return "T" + frame
        readings = {"TCHW": f"frames of {shape[1]} channels", "TEHW": f"{shape[1]} envs"}
        if shape[1] > shape[0]:
            readings["ETHW"] = f"{shape[0]} envs or episodes"
    elif shape[0] >= shape[1]:
        return "TE" + frame
    else:
        readings = {"TE" + frame: f"{shape[1]} envs", "ET" + frame: f"{shape[0]} envs or episodes"}
    choices = ", or ".join(f"{letters} for {meaning}" for letters, meaning in readings.items())
    raise ValueError(f"the axes of shape {shape} are ambiguous; say which with --axes (axes= in Python): {choices}")
