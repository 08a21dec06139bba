"""Frames of any origin, seen as (steps, envs, *frame)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

MOST_CHANNELS = 4


@dataclass(frozen=True)
class Frames:
    """``read(steps)`` gives (len(steps), envs, *shape). Indexing gives one frame, env after env."""

    read: Callable[[np.ndarray], np.ndarray]
    steps: int
    envs: int
    shape: tuple[int, ...]
    dtype: np.dtype
    note: str = ""  # what the source holds besides these frames
    class_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.steps * self.envs

    def __getitem__(self, index: int) -> np.ndarray:
        env, step = divmod(range(len(self))[index], self.steps)
        return self.read(np.array([step]))[0, env]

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


def check_positive(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")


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
