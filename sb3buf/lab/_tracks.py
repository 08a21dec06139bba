"""What the buffer browser shows of a source: frames, numbers, episodes and bytes, by step and env."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from sb3buf.buffers.names import ROLES
from sb3buf.lab._contents import Buffer, contents_of, is_buffer, likeliest_frames, top_name
from sb3buf.lab._frames import Frames
from sb3buf.lab._measuring import STEPS_TO_FIND_STACK, watch_growth
from sb3buf.lab._opening import open_frames
from sb3buf.lab.text import check_index
from sb3buf.storage.array import CompressedArray

# Bytes are measured for a stretch of an env's steps, so that the cost does not grow with the buffer.
_MOST_STRETCH_STEPS = 1000
_MOST_STRETCH_BYTES = 64 << 20
_LONGEST_LISTED = 8  # values of one field


class Tracks:
    """The steps that a source held when this was made. Step 0 is the oldest of its env.

    ``keys`` names the arrays that can be drawn, and ``frames(key, env)`` gives one. ``ends`` has flags for each env
    that mark the last step of each episode. Frames that are not in a buffer are one episode.
    """

    def __init__(self, source: Buffer) -> None:
        self._source = source
        self.step_bytes = lru_cache(8)(self._step_bytes)
        if is_buffer(source):
            contents = contents_of(source)
            self._arrays = contents.arrays
            self._fields = contents.fields()
            self._rows = contents.rows
            self.ends = contents.ends
            self.frames: Callable[[str, int], Frames] = cache(contents.frames)
        else:
            frames = open_frames(source)
            self._arrays = {"frames": source}
            self._fields = {}
            self.ends = [np.zeros(frames.steps, bool)] * frames.envs
            self.frames = lambda key, env: frames.of_env(env)
        self.keys = likeliest_frames(self._arrays, 2)
        self.frames(self.keys[0], 0)  # which refuses an empty buffer
        self.sizes = {}  # the bytes of each key, if the buffer is ours
        if hasattr(source, "memory_report"):
            self.sizes = {name: part.stored for name, part in source.memory_report().keys.items()}

    def bounds(self, env: int) -> list[int]:
        """The first step of each episode, and then the number of steps."""
        ends = self.ends[env]
        return [0, *np.flatnonzero(ends[:-1]) + 1, len(ends)]

    def episode(self, env: int, number: int) -> range:
        """The steps of an episode. An env whose steps have been overwritten is refused."""
        check_index("env", env, len(self.ends))
        if is_buffer(self._source):
            now = contents_of(self._source)
            # A rollout learns of an end only with the next step, so the last flag may have changed.
            for old, new in [(self._rows[env], now.rows[env]), (self.ends[env][:-1], now.ends[env])]:
                if not np.array_equal(old, new[: len(old)]):
                    raise RuntimeError("the buffer has overwritten steps since browse was called; call it again")
        bounds = self.bounds(env)
        check_index("episode", number, len(bounds) - 1)
        return range(bounds[number], bounds[number + 1])

    def numbers(self, env: int, step: int) -> dict[str, str]:
        """The values of a step as text, for the fields that are short enough to list."""
        numbers = {}
        for name, array in self._fields.items():
            if math.prod(array.shape[2:]) <= _LONGEST_LISTED:
                values = np.ravel(array[self._rows[env][step], env])
                spec = ".4g" if values.dtype.kind == "f" else ""
                numbers[name] = " ".join(format(value, spec) for value in values)
        return numbers

    def series(self, env: int, steps: np.ndarray) -> dict[str, np.ndarray]:
        """The actions and the rewards, where the source has them, as (steps, values)."""
        series = {}
        for role in ("action", "reward"):
            arrays = [array for name, array in self._fields.items() if top_name(name) in ROLES[role]]
            columns = [np.reshape(array[self._rows[env][steps], env], (len(steps), -1)) for array in arrays]
            if columns:
                series[role] = np.hstack(columns)
        return series

    def stretch(self, key: str, env: int, step: int) -> range:
        """The steps whose bytes are measured together with this one's."""
        frames = self.frames(key, env)
        length = np.clip(_MOST_STRETCH_BYTES // frames.frame_bytes, 16, _MOST_STRETCH_STEPS)
        start = step - step % length
        return range(start, min(start + length, len(frames)))

    def _step_bytes(self, key: str, env: int, steps: range) -> np.ndarray:
        """The bytes that each step adds to a scratch store with the source's codec."""
        frames = self.frames(key, env)
        array = self._arrays[key]
        if not isinstance(array, CompressedArray):
            copies = 1 if getattr(self._source, "next_observations", None) is None else 2
            return np.full(len(steps), copies * frames.frame_bytes)
        # A few earlier steps show the store how the frames are stacked. Before step 0 come the env's last ones.
        lead = min(STEPS_TO_FIND_STACK, len(frames) - 1)
        items = np.asarray(frames[np.arange(steps.start - lead, steps.stop)])
        elem_type = None if array.store.dtype == array.dtype else array.store.dtype
        _, added = watch_growth(items, array.store.writer.selector.codec, elem_type)
        return added[lead:]
