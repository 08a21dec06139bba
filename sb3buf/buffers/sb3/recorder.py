"""Recording the play of SB3's VecEnv."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3buf.buffers.recording import Begun, Recorder, item_of
from sb3buf.buffers.trajectory import TrajectoryBuffer


class VecRecorder(Recorder, VecEnvWrapper):
    """Records every step in ``self.buffer``, and changes nothing that passes through.

    A step has ``observation``, the ``action`` taken on it, and the ``reward``, ``terminated`` and
    ``truncated`` that followed. ``terminal_observation`` is zeros except where an episode ends.

    If a call raises, as under Ctrl-C, its step and the next may be left out. No episode runs on across such a gap.

    :param buffer: how many steps to keep for each env, or an earlier recording to go on with.
    :param options: arguments for a new :class:`TrajectoryBuffer`.
    """

    _begun: Begun | None = None

    def __init__(self, venv: VecEnv, buffer: int | TrajectoryBuffer, **options: Any) -> None:
        if isinstance(venv, VectorEnv):
            raise TypeError("VecRecorder takes SB3's VecEnv; for a Gymnasium vector env, use VectorRecorder")
        normalizer = unwrap_vec_normalize(venv)
        if normalizer is not None and (normalizer.norm_obs or normalizer.norm_reward):
            raise ValueError(
                "VecNormalize's values drift with its statistics, and a replay buffer would normalise them again. "
                "Record inside it, as in VecNormalize(VecRecorder(venv, steps))"
            )
        super().__init__(venv)
        self._set_up(venv.observation_space, venv.action_space, venv.num_envs, buffer, options)
        self._piped = isinstance(venv.unwrapped, SubprocVecEnv)

    def reset(self) -> VecEnvObs:
        self._begun = None
        playing = self._begin_call()
        observation = self._call_envs(self.venv.reset)
        self._finish_reset(observation, playing)
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        self._begun = None
        begun = self._begin_step(actions)
        self._call_envs(self.venv.step_async, actions)
        self._begun = begun

    def step_wait(self) -> VecEnvStepReturn:
        begun = self._begun
        self._begun = self._playing = None
        observation, rewards, dones, infos = self._call_envs(self.venv.step_wait)
        self._unanswered = False
        if begun is None:  # called again after it raised, when some envs may have moved already
            return observation, rewards, dones, infos

        finals = {}
        for env in np.flatnonzero(dones).tolist():
            finals[env] = infos[env].get("terminal_observation")
            if finals[env] is None:  # as with Procgen. If this is the next episode's first, fill_replay notices
                finals[env] = item_of(observation, self.observation_space, env)
        truncated = dones & np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        self._finish_step(begun, observation, (rewards, dones & ~truncated, truncated), finals, is_reset=True)
        return observation, rewards, dones, infos
