"""All of a batch but its observations: the slots of ``next_obs``, actions, dones, rewards and perhaps discounts."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3buf.storage.atomic import finish
from sb3buf.storage.fields import take_slots


def one_step(buffer: ReplayBuffer, slots: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, ...]:
    column = slots[:, None]
    rewards = buffer._normalize_reward(buffer.rewards.take(column), env)  # first, for it also checks the slots
    dones = buffer.dones.take(column) * (1 - buffer.timeouts.take(column))
    return slots, take_slots(buffer.actions, slots), dones, rewards


def n_step(buffer: Any, slots: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, ...]:
    """SB3's own code, run on a stand-in. That has one env, so nothing is drawn, and rows for observations."""
    width = buffer.rewards.shape[1]
    rows, envs = np.divmod(slots, width)
    arrays = {name: _ChosenEnvs(getattr(buffer, name), envs) for name in ("actions", "rewards", "dones", "timeouts")}
    stand_in: Any = SimpleNamespace(
        **arrays, n_envs=1, pos=buffer.pos, buffer_size=buffer.buffer_size, n_steps=buffer.n_steps, gamma=buffer.gamma,
        observations=_Rows(), next_observations=_Rows(), to_torch=np.asarray,
        _normalize_obs=lambda rows, _: rows, _normalize_reward=buffer._normalize_reward,
    )  # fmt: skip

    def bookmark() -> Callable[[], None]:
        """SB3 marks the newest step as cut, while it works."""
        newest = buffer.timeouts[buffer.pos - 1]
        return partial(np.copyto, newest, newest.copy())

    sample = partial(NStepReplayBuffer._get_samples, stand_in, rows, env)
    batch: Any = finish(sample, mend=bookmark(), bookmark=bookmark)
    return batch.next_observations * width + envs, batch.actions, *batch[3:]


class _Rows:
    def __getitem__(self, index: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return index[0]


class _ChosenEnvs:
    """An array of (rows, envs) in which a batch's envs take the place of whichever are asked for."""

    def __init__(self, array: np.ndarray, envs: np.ndarray) -> None:
        self._array, self._envs = array, envs

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._array[(index[0], self._envs.reshape(index[1].shape)) if isinstance(index, tuple) else index]

    def __setitem__(self, row: int, values: np.ndarray) -> None:
        self._array[row] = values
