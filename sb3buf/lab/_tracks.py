"""What the buffer browser shows of a source: frames, numbers, episodes and bytes, by step and env."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from sb3buf.buffers.names import ROLES
from sb3buf.lab._contents import Buffer, Contents, contents_of, is_buffer, likeliest_frames, top_name
from sb3buf.lab._frames import Frames
from sb3buf.lab._measuring import STEPS_TO_FIND_STACK, watch_growth
from sb3buf.lab._opening import open_frames
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.field import Array

# The chart of bytes covers a stretch of an env's steps, so that its cost does not grow with the buffer.
_MOST_STRETCH_STEPS = 1000
_MOST_STRETCH_BYTES = 64 << 20
_LONGEST_LISTED = 8  # values of one field


class Tracks:
    """The steps that a source held when this was made. Step 0 is the oldest of its env.

    ``pictures`` has the frames of each key that can be drawn, ``sizes`` the bytes of each key, and ``ends`` flags
    for each env that mark the last step of each episode. Frames that are not in a buffer are one episode.
    """

    def __init__(self, source: Buffer) -> None:
        self._source = source
        self.kind = type(source).__name__
        self.step_bytes = lru_cache(8)(self._step_bytes)
        self._fields: dict[str, Array] = {}
        self._copies = 1  # of each frame, in a plain array
        if getattr(source, "next_observations", None) is not None:
            self._copies = 2
        if is_buffer(source):
            contents = contents_of(source)
            self._arrays, beside, self._rows, self.ends, _ = contents
            self.pictures = {name: contents.frames(name) for name in likeliest_frames(self._arrays, 2)}
            self.frames: Callable[[str, int], Frames] = cache(contents.frames)  # of a key and an env
            self.sizes = _sizes(source, contents, self._copies)
            for name, array in self._arrays.items():
                if name in beside:  # an observation may have a key "reward" too
                    name = f"observation/{name}"
                self._fields[name] = array
            self._fields |= beside
        else:
            frames = open_frames(source)
            self._arrays = {"frames": source}
            self.ends = [np.zeros(frames.steps, bool)] * frames.envs
            self.pictures = {"frames": frames}
            self.frames = lambda key, env: frames.of_env(env)
            self.sizes = {"frames": len(frames) * frames.frame_bytes}
            if isinstance(source, CompressedArray):
                self.sizes = {"frames": source.store.nbytes}

    def bounds(self, env: int) -> list[int]:
        """The first step of each episode, and then the number of steps."""
        ends = self.ends[env]
        return [0, *(np.flatnonzero(ends[:-1]) + 1).tolist(), len(ends)]

    def check_current(self, env: int) -> None:
        """Refuse an env whose steps have been overwritten, since its episodes would lie elsewhere."""
        if not is_buffer(self._source):
            return
        now = contents_of(self._source)
        # A rollout learns of an end only with the next step, so the last flag may have changed.
        for old, new in [(self._rows[env], now.rows[env]), (self.ends[env][:-1], now.ends[env])]:
            if not np.array_equal(old, new[: len(old)]):
                raise RuntimeError("the buffer has overwritten steps since browse was called; call it again")

    def numbers(self, env: int, step: int) -> dict[str, np.ndarray]:
        """The values of a step, for the fields that are short enough to list."""
        numbers = {}
        for name, array in self._fields.items():
            if math.prod(array.shape[2:]) <= _LONGEST_LISTED:
                numbers[name] = np.ravel(array[self._rows[env][step], env])
        return numbers

    def series(self, env: int, steps: range) -> dict[str, np.ndarray]:
        """The actions and the rewards, where the source has them, as (steps, values)."""
        series = {}
        for role in ("action", "reward"):
            arrays = [array for name, array in self._fields.items() if top_name(name) in ROLES[role]]
            if arrays:
                rows = self._rows[env][steps]
                series[role] = np.hstack([np.reshape(array[rows, env], (len(rows), -1)) for array in arrays])
        return series

    def stretch(self, key: str, env: int, step: int) -> range:
        """The steps that share a chart of bytes with this one."""
        length = np.clip(_MOST_STRETCH_BYTES // self.pictures[key].frame_bytes, 16, _MOST_STRETCH_STEPS)
        start = step - step % length
        return range(start, min(start + length, len(self.ends[env])))

    def _step_bytes(self, key: str, env: int, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that each step adds to a scratch store with the source's codec, and their part in a dictionary."""
        frames = self.frames(key, env)
        array = self._arrays[key]
        if not isinstance(array, CompressedArray):
            return np.full(len(steps), self._copies * frames.frame_bytes), np.zeros(len(steps), int)
        # A few earlier steps show the store how the frames are stacked. Before step 0 come the env's last ones.
        lead = min(STEPS_TO_FIND_STACK, len(frames) - 1)
        items = frames.read(np.arange(steps.start - lead, steps.stop) % len(frames))[:, 0]
        elem_type = None
        if array.store.dtype != array.dtype:
            elem_type = array.store.dtype
        _, added, learned = watch_growth(items, array.store.writer.selector.codec, elem_type)
        return added[lead:], learned[lead:]


def _sizes(buffer: Buffer, contents: Contents, copies: int) -> dict[str, int]:
    """The bytes of each key of a buffer, and of each plain array that SB3 keeps beside those."""
    sizes = {}
    for name, array in vars(buffer).items():
        if isinstance(array, np.ndarray) and not name.startswith("_") and not name.endswith("observations"):
            sizes[name] = array.nbytes
    if hasattr(buffer, "memory_report"):
        return sizes | {name: part.stored for name, part in buffer.memory_report().keys.items()}
    return sizes | {name: copies * array.nbytes for name, array in contents.arrays.items()}
