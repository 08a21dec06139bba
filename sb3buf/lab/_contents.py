"""What a buffer of any kind holds: its arrays by name, and the rows of each env's steps."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.names import ROLES
from sb3buf.buffers.nests import Nest, flatten
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.lab._frames import Frames
from sb3buf.storage.field import Array
from sb3buf.storage.keys import labels

# A TrajectoryBuffer, or a rollout or replay buffer, ours or stock. SB3's classes are not named, since that loads torch.
Buffer = Any

_NEXT_OBSERVATIONS = *ROLES["next_observation"], *ROLES["terminal_observation"], "next", "obs_next"


class Contents(NamedTuple):
    """A buffer's arrays, each of (rows, envs, ...), and where its steps lie in them."""

    arrays: dict[str, Array]  # a recording's fields, or an SB3 buffer's observations
    beside: dict[str, Array]  # an SB3 buffer's actions and rewards
    rows: list[np.ndarray]  # for each env, the row of each step, the oldest first
    ends: list[np.ndarray]  # for each env, whether each step is the last of an episode
    space: spaces.Space  # that of ``arrays``

    def fields(self) -> dict[str, Array]:
        """All the arrays, by the names that they would have in a recording."""
        if not self.beside:
            return self.arrays
        named = {f"observation/{name}".removesuffix("/observation"): array for name, array in self.arrays.items()}
        return named | self.beside

    def frames(self, name: str, only_env: int | None = None) -> Frames:
        """The frames of one array: those of one env, or else as many steps as every env has."""
        if not all(map(len, self.rows)):
            raise ValueError("the buffer is empty, or one of its envs is")
        array = self.arrays[name]
        envs = np.arange(len(self.rows))
        if only_env is not None:
            envs = envs[[only_env]]
        steps = min(len(self.rows[env]) for env in envs)
        rows = np.column_stack([self.rows[env][:steps] for env in envs])

        def fetch(chosen: np.ndarray, some: slice) -> np.ndarray:
            return array[rows[chosen, some], envs[some]]

        class_names = getattr(by_label(self.space).get(name), "class_names", ())
        return Frames(fetch, steps, len(envs), array.shape[2:], array.dtype, class_names=tuple(class_names))


def likeliest_frames(arrays: Mapping[str, Array], lead_axes: int) -> list[str]:
    """The names of the arrays that could be the frames, the likeliest first."""
    names = [name for name in arrays if top_name(name) not in _NEXT_OBSERVATIONS]
    images = [name for name in names if len(arrays[name].shape) >= lead_axes + 2]
    observations = [name for name in names if top_name(name) in ROLES["observation"]]

    def likelihood(name: str) -> tuple[bool, int]:
        return name in observations, math.prod(arrays[name].shape)

    return sorted(images or observations or names or arrays, key=likelihood, reverse=True)


def is_buffer(source: object) -> bool:
    return isinstance(source, TrajectoryBuffer) or (hasattr(source, "observations") and hasattr(source, "pos"))


def contents_of(buffer: Buffer) -> Contents:
    if isinstance(buffer, TrajectoryBuffer):
        ring = buffer.ring
        slots = ring.slots_by_step()
        by_env = [slots[:held, env] for env, held in enumerate(ring.held)]
        rows = [slots // ring.envs for slots in by_env]
        ends = [ring.ends.take(slots) for slots in by_env]
        return Contents(by_label(buffer.fields), {}, rows, ends, buffer.space)

    arrays = by_label(buffer.observations)
    actions = buffer.actions
    filled = np.arange(filled_rows(buffer))
    if hasattr(buffer, "episode_starts"):
        starts = buffer.episode_starts
        if buffer.generator_ready:
            arrays = {name: _unflattened(array, buffer) for name, array in arrays.items()}
            actions = _unflattened(actions, buffer)
            if starts.shape != buffer.rewards.shape:  # only some rollout buffers flatten these
                starts = _unflattened(starts.ravel(), buffer)
        dones = np.zeros((len(filled), buffer.n_envs))
        dones[:-1] = starts[filled[1:]]
    else:
        if buffer.full:
            filled = np.roll(filled, -buffer.pos)
            if buffer.optimize_memory_usage:  # the newest next_obs lies over the oldest obs
                filled = filled[1:]
        dones = buffer.dones[filled]
    beside = {"action": actions, "reward": buffer.rewards}
    return Contents(arrays, beside, [filled] * buffer.n_envs, list(dones.T != 0), buffer.observation_space)


def filled_rows(buffer: Buffer) -> int:
    """How many rows of a rollout or replay buffer hold a step."""
    return min(buffer.size(), len(buffer.rewards))  # someone may have raised buffer_size


def by_label(nest: Nest) -> dict[str, Any]:
    """The leaves of a nest, by the names that ``memory_report`` gives them."""
    leaves = flatten(nest)
    return {name: leaves[key] for key, name in labels(leaves).items()}


def top_name(label: str) -> str:
    """``observation`` for ``observation/mask``."""
    return label.split("/")[0]


def _unflattened(array: Array, buffer: Buffer) -> Array:
    """Undo what a rollout buffer's ``get`` did, which puts the envs one after another."""
    return array.reshape(buffer.n_envs, buffer.buffer_size, *array.shape[1:]).swapaxes(0, 1)
