"""Any kind of buffer, seen as named arrays of (rows, envs, ...)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import sb3buf
from sb3buf.buffers.names import ROLES
from sb3buf.buffers.nests import flatten
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._frames import Frames
from sb3buf.storage.fields import labels

_FOLLOWING = *ROLES["next_observation"], *ROLES["terminal_observation"], "next", "obs_next"


class Contents(NamedTuple):
    """``arrays`` are a recording's fields, or an SB3 buffer's observations; ``beside`` is the rest of its step."""

    arrays: dict[str, Any]
    beside: dict[str, Any]
    rows: np.ndarray  # (steps, envs): the row of each step, the oldest first
    held: np.ndarray  # how many of those steps each env has
    ends: np.ndarray  # (steps, envs): the last step of an episode
    masks: set[str]  # the arrays that hold Doom's classes

    def frames(self, name: str, note: str = "") -> Frames:
        """As many steps as every env has."""
        array, envs = self.arrays[name], np.arange(len(self.held))
        if not self.held.all():
            raise ValueError("the buffer is empty" + f" in env {self.held.argmin()}" * bool(self.held.any()))
        size, names = (int(self.held.min()), len(envs)), CLASS_NAMES if name in self.masks else ()
        return Frames(lambda steps: array[self.rows[steps], envs], *size, array.shape[2:], array.dtype, note, names)

    def pictures(self) -> list[str]:
        """The arrays that could be the frames, the likeliest first."""
        sizes = {name: array.size for name, array in self.arrays.items() if name.split("/")[0] not in _FOLLOWING}
        images = [name for name in sizes if self.arrays[name].ndim >= 4]
        observations = [name for name in sizes if name.split("/")[0] in ROLES["observation"]]
        names = [name for name in images if name in observations] or images or observations or sizes or self.arrays
        first = max(names, key=lambda name: self.arrays[name].size)
        return list(dict.fromkeys([first, *(images or names)]))


def is_buffer(source: Any) -> bool:
    return isinstance(source, sb3buf.TrajectoryBuffer) or all(hasattr(source, it) for it in ("observations", "pos"))


def contents_of(buffer: Any) -> Contents:
    """Of a TrajectoryBuffer, or of a rollout or replay buffer, be it ours or stock."""
    if isinstance(buffer, sb3buf.TrajectoryBuffer):
        ring = buffer._ring
        rows = ring.in_order(np.broadcast_to(np.arange(ring.rows)[:, None], ring.ends.shape))
        return Contents(by_label(buffer.fields), {}, rows, ring.held, ring.in_order(ring.ends), _masks(buffer.space))
    arrays, beside = by_label(buffer.observations), {"action": buffer.actions, "reward": buffer.rewards}
    rows = np.arange(filled_rows(buffer))
    if hasattr(buffer, "episode_starts"):
        size = buffer.buffer_size, buffer.n_envs
        beside["starts"] = buffer.episode_starts
        if buffer.generator_ready:  # get() has flattened all but the rewards and, in most buffers, the starts
            arrays = {name: _unflattened(array, *size) for name, array in arrays.items()}
            beside["action"] = _unflattened(buffer.actions, *size)
            beside["starts"] = _unflattened(it, *size) if (it := beside["starts"]).shape != size else it
        ends = np.zeros((len(rows), buffer.n_envs), bool)
        ends[:-1] = beside.pop("starts").reshape(size)[rows[1:]]
    else:
        if buffer.full:  # optimize_memory_usage puts the newest next_obs over the oldest obs
            rows = np.roll(rows, -buffer.pos)[int(buffer.optimize_memory_usage) :]
        ends = buffer.dones[rows] != 0
    return _in_step(arrays, beside, rows, ends, _masks(buffer.observation_space))


def filled_rows(buffer: Any) -> int:
    """Of a rollout or replay buffer."""
    return min(buffer.size(), len(buffer.rewards))  # someone may have raised buffer_size


def contents_of_nest(nest: Mapping[Any, Any]) -> Contents:
    """Of what a buffer's ``observations`` or ``fields`` give for a Dict space."""
    arrays = by_label(nest)
    if len(sizes := {np.shape(array)[:2] for array in arrays.values()}) != 1 or len(size := min(sizes)) < 2:
        raise ValueError("a dict of frames must hold arrays of the same (steps, envs); or else pass one of its arrays")
    return _in_step(arrays, {}, np.arange(size[0]), np.zeros(size, bool), set())


def by_label(nest: Any) -> dict[str, Any]:
    """The leaves, by the names that ``memory_report`` gives them."""
    leaves = flatten(nest)
    return {name: leaves[key] for key, name in labels(leaves).items()}


def _in_step(
    arrays: dict[str, Any], beside: dict[str, Any], rows: np.ndarray, ends: np.ndarray, masks: set[str]
) -> Contents:
    """Where every env has the same rows."""
    return Contents(
        arrays, beside, np.broadcast_to(rows[:, None], ends.shape), np.full(ends.shape[1], len(rows)), ends, masks
    )


def _unflattened(array: Any, rows: int, envs: int) -> Any:
    return array.reshape(envs, rows, *array.shape[1:]).swapaxes(0, 1)


def _masks(space: spaces.Space) -> set[str]:
    boxes = {name: it for name, it in by_label(space).items() if isinstance(it, spaces.Box) and it.dtype == np.uint8}
    return {name for name, box in boxes.items() if len(box.shape) == 3 and box.high.max() == len(CLASS_NAMES) - 1}
