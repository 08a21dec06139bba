"""Recording the play of SB3's VecEnv."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3buf.buffers.recording import Recorder, item_of, recording_for, terminal_batch
from sb3buf.buffers.trajectory import TrajectoryBuffer


class VecRecorder(Recorder, VecEnvWrapper):
    """Records every step in ``self.buffer``, and changes nothing that passes through.

    A step has ``observation``, the ``action`` taken on it, and the ``reward``, ``terminated`` and
    ``truncated`` that followed. ``terminal_observation`` is zeros except where an episode ends.

    If a call raises, as under Ctrl-C, its step and the next may be left out. No episode runs on across such a gap.

    :param buffer: how many steps to keep for each env, or an earlier recording to go on with.
    :param options: arguments for a new :class:`TrajectoryBuffer`.
    """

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
        self.buffer = recording_for(venv.observation_space, venv.action_space, venv.num_envs, buffer, options)
        self._piped = isinstance(venv.unwrapped, SubprocVecEnv)
        self._begun: tuple[np.ndarray, np.ndarray] | None = None  # of the step under way: its actions, and who plays

    def reset(self) -> VecEnvObs:
        self._begun = None
        self._leave()
        observation = self._ask(self.venv.reset)
        self._unanswered = False
        self.buffer.end_episodes(cut=True)
        self._arrive(observation, np.ones(self.num_envs, np.bool_))
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        if self._observation is None:
            raise RuntimeError("call reset() on the VecRecorder before step()")
        self._begun = None
        begun = np.array(actions), self._leave()
        self._ask(self.venv.step_async, actions)
        self._begun = begun

    def step_wait(self) -> VecEnvStepReturn:
        begun, self._begun, self._playing = self._begun, None, None
        observation, rewards, dones, infos = self._ask(self.venv.step_wait)
        self._unanswered = False
        if begun is None:  # called again after it raised, when some envs may have moved already
            return observation, rewards, dones, infos
        actions, played = begun
        truncated = dones & np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        step = {"observation": self._observation, "action": actions, "reward": rewards}
        step |= {"terminated": dones & ~truncated, "truncated": truncated}
        finals = {env: infos[env].get("terminal_observation") for env in np.flatnonzero(dones).tolist()}
        for env in [env for env, final in finals.items() if final is None]:  # as Procgen's; fill_replay notices
            finals[env] = item_of(observation, self.observation_space, env)
        step["terminal_observation"] = terminal_batch(self.observation_space, self.num_envs, finals)
        self._record(step, np.asarray(dones, np.bool_), played)
        self._arrive(observation, np.ones(self.num_envs, np.bool_))
        return observation, rewards, dones, infos
