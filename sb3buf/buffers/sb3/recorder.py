"""Recording play."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.spaces import items_of, space_from_example
from sb3buf.buffers.trajectory import TrajectoryBuffer


class VecRecorder(VecEnvWrapper):
    """Records every step in ``self.buffer``, and changes nothing that passes through.

    A step has ``observation``, the ``action`` taken on it, and the ``reward``, ``terminated`` and
    ``truncated`` that followed. ``terminal_observation`` is zeros except where an episode ends.

    :param buffer: how many steps to keep for each env, or an earlier recording to go on with.
    :param options: arguments for a new :class:`TrajectoryBuffer`.
    """

    def __init__(self, venv: VecEnv, buffer: int | TrajectoryBuffer, **options: Any) -> None:
        super().__init__(venv)
        space = space_from_example(
            {
                "observation": venv.observation_space,
                "action": venv.action_space,
                "reward": np.float64(0),  # SubprocVecEnv gives float64
                "terminated": False,
                "truncated": False,
                "terminal_observation": venv.observation_space,
            }
        )
        if not isinstance(buffer, TrajectoryBuffer):
            buffer = TrajectoryBuffer(space, venv.num_envs, buffer, **options)
        elif options or buffer.batch_size != venv.num_envs or items_of(buffer.space) != items_of(space):
            raise ValueError(f"to go on with a buffer, give no options, {buffer.batch_size} envs and its own spaces")
        self.buffer = buffer
        self._observation: Any = None
        self._actions: Any = None

    def reset(self) -> VecEnvObs:
        observation = self.venv.reset()
        self.buffer.end_episodes()
        self._observation = copy.deepcopy(observation)  # some wrappers reuse their array
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        if self._observation is None:
            raise RuntimeError("call reset() on the VecRecorder before step()")
        self._actions = np.array(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        truncated = dones & np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        before, self._observation = self._observation, copy.deepcopy(observation)
        step = {"observation": before, "action": self._actions, "reward": rewards}
        step |= {"terminated": dones & ~truncated, "truncated": truncated}
        try:
            self.buffer.add_batch(
                {**step, "terminal_observation": self._terminal(self.observation_space, dones, infos)}
            )
        except BaseException:
            self.buffer.end_episodes()  # no window may bridge the missing step
            raise
        return observation, rewards, dones, infos

    def _terminal(self, space: spaces.Space, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        arrays = {key: np.zeros((self.num_envs, *shape), dtype) for key, (shape, dtype) in items_of(space).items()}
        for env in np.flatnonzero(dones):
            if (last := infos[env].get("terminal_observation")) is not None:
                for key, value in flatten(last, space).items():
                    arrays[key][env] = value
        return unflatten(arrays, space)
