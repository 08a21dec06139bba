"""What the buffer browser shows of a source: frames, numbers, episodes and bytes, by step and env."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sb3buf.buffers.names import ROLES
from sb3buf.lab._colours import painter_of
from sb3buf.lab._opening import contents_of, is_buffer, open_frames
from sb3buf.storage import CompressedArray
from sb3buf.storage.usage import context_bytes, row_bytes

_SERIES = {"action": (*ROLES["action"], "act"), "reward": (*ROLES["reward"], "rew")}


class StepBytes(NamedTuple):
    total: np.ndarray  # for each step, what it is the first to need
    dictionaries: np.ndarray  # the part of that which lies in dictionaries


class Tracks:
    """Step 0 is the oldest that is held. ``ends`` has flags for each env, and ``sizes`` the bytes of each key."""

    def __init__(self, source: Any) -> None:
        self.kind = type(source).__name__ if is_buffer(source) or isinstance(source, CompressedArray) else "Frames"
        self._source = source
        if is_buffer(source):
            contents = contents_of(source)
            self.frames = {name: contents.frames(name) for name in contents.pictures()}
            self._arrays, self._rows = (
                contents.arrays,
                [it[:held] for it, held in zip(contents.rows.T, contents.held, strict=True)],
            )
            self.ends = [it[:held] for it, held in zip(contents.ends.T, contents.held, strict=True)]
            prefixes = dict.fromkeys(contents.beside, "observation/")  # an observation may have a key "reward" too
            self._numbers = {prefixes.get(name, "") + name: it for name, it in contents.arrays.items()}
            self._numbers |= contents.beside
            self._copies = 1 + (getattr(source, "next_observations", None) is not None)
            self.sizes = _sizes(source, contents.arrays, self._copies)
        else:
            frames = open_frames(source)
            self.frames, self._arrays, self._numbers, self._copies = {"frames": frames}, {"frames": source}, {}, 1
            self._rows, self.ends = (
                [np.arange(frames.steps)] * frames.envs,
                [np.zeros(frames.steps, bool)] * frames.envs,
            )
            compressed = isinstance(source, CompressedArray)
            self.sizes = {"frames": source._store.nbytes if compressed else len(frames) * frames.frame_bytes}
        self.envs = len(self.ends)
        self.cuts, self.step_bytes = cache(self._cuts), cache(self._step_bytes)
        self._dictionary_bytes = cache(self._charge_dictionaries)
        self.painter = cache(lambda key: painter_of(self.frames[key]))

    def span(self, env: int, episode: int) -> range:
        """The steps of an episode, as far as they are held."""
        self._check_current()
        if not 0 <= env < self.envs:
            raise ValueError(f"env must be from 0 to {self.envs - 1}, not {env}")
        if not 0 <= episode < len(cuts := self.cuts(env)) - 1:
            raise ValueError(f"episode must be from 0 to {len(cuts) - 2} in env {env}, not {episode}")
        return range(cuts[episode], cuts[episode + 1])

    def _check_current(self) -> None:
        """Refuse to show a buffer whose steps have been overwritten, since its episodes would lie elsewhere."""
        if not is_buffer(self._source):
            return
        contents = contents_of(self._source)
        for env, rows in enumerate(self._rows):
            same_rows = np.array_equal(contents.rows[: len(rows), env], rows)
            earlier_ends = self.ends[env][:-1]  # a rollout learns of an end only with the next step
            if not same_rows or not np.array_equal(contents.ends[: len(earlier_ends), env], earlier_ends):
                raise RuntimeError("the buffer has overwritten steps since browse was called; call it again")

    def item(self, key: str, step: int, env: int) -> np.ndarray:
        if key in self._numbers:  # without decoding the other envs
            return np.asarray(self._arrays[key][self._rows[env][step], env])
        return self.frames[key][env * self.frames[key].steps + step]

    def numbers(self, step: int, env: int, longest: int) -> dict[str, np.ndarray]:
        """The values of a step that are few enough to list."""
        short = {name: it for name, it in self._numbers.items() if math.prod(it.shape[2:]) <= longest}
        return {name: np.asarray(array[self._rows[env][step], env]) for name, array in short.items()}

    def series(self, span: range, env: int) -> dict[str, np.ndarray]:
        """The actions and the rewards, where the source has them, as (steps, numbers)."""
        rows, found = self._rows[env][span.start : span.stop], {}
        for title, spellings in _SERIES.items():
            parts = [array for name, array in self._numbers.items() if name.split("/")[0] in spellings]
            if parts:
                found[title] = np.hstack([np.reshape(array[rows, env], (len(rows), -1)) for array in parts])
        return found

    def _cuts(self, env: int) -> list[int]:
        return [0, *(np.flatnonzero(self.ends[env][:-1]) + 1).tolist(), len(self.ends[env])]

    def _step_bytes(self, key: str, env: int) -> StepBytes:
        array, rows = self._arrays[key], self._rows[env]
        if not isinstance(array, CompressedArray):
            return StepBytes(np.full(len(rows), self._copies * self.frames[key].frame_bytes), np.zeros(len(rows), int))
        store, places = array._store, self._places(array, env)
        records = np.concatenate([row_bytes(store, it) for it in np.unique(places[1])])[rows]
        dictionaries = self._dictionary_bytes(key)[places]
        return StepBytes(records + dictionaries, dictionaries)

    def _charge_dictionaries(self, key: str) -> np.ndarray:
        """Envs share their dictionaries, so it takes the steps of all to tell which came first."""
        array = self._arrays[key]
        times = np.full((array._store.rows, array._store.envs), np.inf)
        for env, rows in enumerate(self._rows):
            times[self._places(array, env)] = np.arange(len(rows))
        return context_bytes(array._store, times.argsort(None, "stable").argsort().reshape(times.shape))

    def _places(self, array: CompressedArray, env: int) -> tuple[np.ndarray, np.ndarray]:
        """The store's row and env for each step of an env that is shown."""
        store, rows = array._store, self._rows[env]
        if array._flat or array.shape[:2] != (store.rows, store.envs):  # a view that goes env after env
            return rows % store.rows, rows // store.rows
        return rows, np.full(len(rows), env)


def _sizes(buffer: Any, arrays: dict[str, Any], copies: int) -> dict[str, int]:
    if hasattr(buffer, "memory_report"):
        sizes = {name: part.stored for name, part in buffer.memory_report().keys.items()}
    else:
        sizes = {name: copies * array.nbytes for name, array in arrays.items()}
    others = {name: it for name, it in vars(buffer).items() if not name.endswith("observations")}
    return {name: it.nbytes for name, it in others.items() if isinstance(it, np.ndarray) and name[0] != "_"} | sizes
