"""Frames of any origin, seen as (steps, envs, *shape) and read as they are needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sb3buf.buffers.sources import Sliceable
from sb3buf.lab.text import counted
from sb3buf.storage.inputs import check_count
from sb3buf.storage.keys import Shape


@dataclass(frozen=True)
class LazyArray:
    """An array that is read only when it is indexed."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[Any], np.ndarray]
    origin: "Frames | None" = None  # what it was made from, if its axes are known

    def __getitem__(self, index: object) -> np.ndarray:
        return self.read(index)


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
    """The frames that :func:`open_frames` gives.

    They are also a sequence of single frames, env after env. A slice of that has one env, and is not read yet.
    """

    fetch: Callable[[np.ndarray, slice], np.ndarray]  # what ``read`` gives, for a slice of the envs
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
            return replace(self, fetch=lambda steps, _: self._gather(chosen[steps])[:, None], steps=len(chosen), envs=1)
        if not hasattr(index, "__index__") or np.ndim(index):
            raise TypeError(
                f"frames take a number, a slice or a list of numbers, not {index!r:.60}; "
                "np.asarray(frames) reads them into an array, which takes any index"
            )
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no frame {index} among {len(self):,}")
        [frame] = self._gather(np.array([int(index) % len(self)]))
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

    def read(self, steps: ArrayLike) -> np.ndarray:
        """Some steps, as (len(steps), envs, *shape)."""
        return self.fetch(np.asarray(steps, np.int64), slice(None))

    def read_step(self, step: int) -> np.ndarray:
        """The frame of each env at one step."""
        return self.read([step])[0]

    def first(self, count: int) -> "Frames":
        """The first steps, as many as hold ``count`` frames."""
        check_count(count, "max_frames")
        steps = max(count // self.envs, 1)
        return replace(self, steps=min(steps, self.steps))

    def of_env(self, env: int) -> "Frames":
        """The frames of one env."""
        return replace(self, fetch=lambda steps, _: self.fetch(steps, slice(env, env + 1)), envs=1)

    def as_sliceable(self, env_axis: bool) -> LazyArray:
        """What ``from_array`` and ``from_arrays`` read. They need a whole array's shape, and ours is a frame's."""
        frames = self
        lead: Shape = (self.steps, self.envs)
        if not env_axis:
            frames = self if self.envs == 1 else self[:]
            lead = (len(self),)

        def read(index: Any) -> np.ndarray:
            rows, *within_row = index if isinstance(index, tuple) else [index]
            steps = np.arange(*rows.indices(frames.steps))
            return frames.read(steps).reshape(-1, *lead[1:], *self.shape)[(slice(None), *within_row)]

        return LazyArray(lead + self.shape, self.dtype, read, frames)

    def _gather(self, indices: np.ndarray) -> np.ndarray:
        """The frames at some places in the sequence."""
        gathered = np.empty((len(indices), *self.shape), self.dtype)
        envs, steps = np.divmod(indices, self.steps)
        for run in _runs(envs):
            gathered[run] = self.of_env(envs[run.start]).read(steps[run])[:, 0]
        return gathered


def concatenate(parts: Sequence[Frames]) -> Frames:
    """The frames of each part in turn, as those of one env."""
    first = parts[0]
    starts = np.cumsum([0, *map(len, parts)])

    def fetch(steps: np.ndarray, _: slice) -> np.ndarray:
        frames = np.empty((len(steps), 1, *first.shape), first.dtype)
        owners = np.searchsorted(starts, steps, "right") - 1
        for run in _runs(owners):
            owner = owners[run.start]
            frames[run, 0] = parts[owner]._gather(steps[run] - starts[owner])  # noqa: SLF001
        return frames

    return replace(first, fetch=fetch, steps=int(starts[-1]), envs=1)


def stack(arrays: Sequence[Sliceable]) -> LazyArray:
    """Arrays of one shape and dtype as one, with a new first axis."""

    def read(index: tuple[slice, ...]) -> np.ndarray:
        return np.stack([array[index[1:]] for array in arrays[index[0]]])

    return LazyArray((len(arrays), *arrays[0].shape), arrays[0].dtype, read)


def from_array(array: Sliceable, letters: str) -> Frames:
    """The frames of an array that has a letter for each axis. ``T`` marks its steps and ``E`` its envs, if any."""
    lengths = dict(zip(letters, array.shape, strict=True))
    total_steps = lengths.get("T", 1)
    total_envs = lengths.get("E", 1)
    shape = tuple(length for letter, length in zip(letters, array.shape, strict=True) if letter not in "TE")
    dtype = array.dtype.newbyteorder("=")
    present = [letters.index(letter) for letter in "TE" if letter in letters]

    def fetch(steps: np.ndarray, envs: slice) -> np.ndarray:
        frames = np.empty((len(steps), len(range(total_envs)[envs]), *shape), dtype)
        # A file is read by slices, so each run of consecutive steps is one read.
        for run in _runs(steps - np.arange(len(steps))):
            start = range(total_steps)[steps[run.start]]
            chosen = {"T": slice(start, start + run.stop - run.start), "E": envs}
            piece = array[tuple(chosen.get(letter, slice(None)) for letter in letters)]
            frames[run] = np.moveaxis(piece, present, range(len(present))).reshape(frames[run].shape)
        return frames

    return Frames(fetch, total_steps, total_envs, shape, dtype)


def _runs(values: np.ndarray) -> list[slice]:
    """The stretches in which a value stays the same."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    bounds = [0, *changes.tolist(), len(values)]
    return [slice(start, stop) for start, stop in pairwise(bounds) if start < stop]
