"""Recording the play of SB3's VecEnv."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3buf.buffers.recording import recording_for, terminal_batch
from sb3buf.buffers.trajectory import TrajectoryBuffer


class VecRecorder(VecEnvWrapper):
    """Records every step in ``self.buffer``, and changes nothing that passes through.

    A step has ``observation``, the ``action`` taken on it, and the ``reward``, ``terminated`` and
    ``truncated`` that followed. ``terminal_observation`` is zeros except where an episode ends.

    :param buffer: how many steps to keep for each env, or an earlier recording to go on with.
    :param options: arguments for a new :class:`TrajectoryBuffer`.
    """

    def __init__(self, venv: VecEnv, buffer: int | TrajectoryBuffer, **options: Any) -> None:
        if isinstance(venv, VectorEnv):
            raise TypeError("VecRecorder takes SB3's VecEnv; for a Gymnasium vector env, use VectorRecorder")
        super().__init__(venv)
        self.buffer = recording_for(venv.observation_space, venv.action_space, venv.num_envs, buffer, options)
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
            finals = {env: infos[env].get("terminal_observation") for env in np.flatnonzero(dones).tolist()}
            finals = {env: final for env, final in finals.items() if final is not None}
            step["terminal_observation"] = terminal_batch(self.observation_space, self.num_envs, finals)
            self.buffer.add_batch(step)
        except BaseException:
            self.buffer.end_episodes()  # no window may bridge the missing step
            raise
        return observation, rewards, dones, infos
