"""Recording play: the layout of a recording, and the recorder for Gymnasium's vector envs."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.spaces import items_of, space_from_example
from sb3buf.buffers.trajectory import TrajectoryBuffer


class VectorRecorder(VectorWrapper):
    """Records a Gymnasium vector env in ``self.buffer``, and changes nothing that passes through.

    The steps are those of :class:`VecRecorder`, whatever the env's autoreset mode. A step in which an env only
    resets is left out of that env's recording.

    :param buffer: how many steps to keep for each env, or an earlier recording to go on with.
    :param options: arguments for a new :class:`TrajectoryBuffer`.
    """

    def __init__(self, env: VectorEnv, buffer: int | TrajectoryBuffer, **options: Any) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"VectorRecorder takes a Gymnasium vector env, not a {type(env).__name__}. Put a lone env in a "
                "SyncVectorEnv; for SB3's VecEnv, use VecRecorder"
            )
        super().__init__(env)
        self.buffer = recording_for(
            env.single_observation_space, env.single_action_space, env.num_envs, buffer, options
        )
        self._observation: Any = None
        self._playing = np.ones(env.num_envs, np.bool_)  # the others have ended, and have yet to be reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, np.bool_))  # the env takes it out
        observation, infos = self.env.reset(seed=seed, options=options)
        self.buffer.end_episodes(mask)
        self._observation, self._playing = copy.deepcopy(observation), self._playing | mask
        return observation, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._observation is None:
            raise RuntimeError("call reset() on the VectorRecorder before step()")
        step = {"observation": self._observation, "action": copy.deepcopy(actions)}
        observation, rewards, terminated, truncated, infos = self.env.step(actions)
        step |= {"reward": rewards, "terminated": terminated, "truncated": truncated}
        ended, played = np.logical_or(terminated, truncated), self._playing
        self._observation = copy.deepcopy(observation)  # with copy=False, an env reuses its array
        self._playing = ~ended | (autoreset_mode(self.env) == "SameStep")
        try:
            finals = final_observations(self.env, observation, ended, infos)
            step["terminal_observation"] = terminal_batch(self.single_observation_space, self.num_envs, finals)
            self.buffer.add_batch(step, mask=played)
        except BaseException:
            self.buffer.end_episodes()  # no window may bridge the missing step
            raise
        return observation, rewards, terminated, truncated, infos


def recording_for(
    observation_space: spaces.Space, action_space: spaces.Space, envs: int, buffer: int | TrajectoryBuffer,
    options: dict[str, Any],
) -> TrajectoryBuffer:  # fmt: skip
    """A new recording of ``buffer`` steps for each env; or ``buffer`` itself, if it is one that suits."""
    space = space_from_example(
        {
            "observation": observation_space,
            "action": action_space,
            "reward": np.float64(0),  # most vector envs give float64
            "terminated": False,
            "truncated": False,
            "terminal_observation": observation_space,
        }
    )
    if not isinstance(buffer, TrajectoryBuffer):
        return TrajectoryBuffer(space, envs, buffer, **options)
    if options or buffer.batch_size != envs or items_of(buffer.space) != items_of(space):
        raise ValueError(f"to go on with a buffer, give no options, {buffer.batch_size} envs and its own spaces")
    return buffer


def terminal_batch(space: spaces.Space, envs: int, finals: Mapping[int, Any]) -> Any:
    """A batch that has the final observations of some envs, and zeros for the others."""
    arrays = {key: np.zeros((envs, *shape), dtype) for key, (shape, dtype) in items_of(space).items()}
    for env, final in finals.items():
        for key, value in flatten(final, space).items():
            arrays[key][env] = value
    return unflatten(arrays, space)


def autoreset_mode(env: VectorEnv) -> str:
    """``"NextStep"``, ``"SameStep"`` or ``"Disabled"``. Gymnasium 1.0 names none, and resets on the next step."""
    # The metadata belongs to the class of the envs inside, so making another vector env of them overwrites it.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
    return getattr(mode, "value", mode)


def final_observations(env: VectorEnv, observation: Any, ended: np.ndarray, infos: Any) -> dict[int, Any]:
    """For each env whose episode a step has ended, the observation on which it ended."""
    space, envs = env.single_observation_space, np.flatnonzero(ended).tolist()
    if autoreset_mode(env) != "SameStep":
        leaves = flatten(observation, space)
        return {at: unflatten({key: it[at] for key, it in leaves.items()}, space) for at in envs}
    try:
        return {at: infos[at]["final_obs"] if isinstance(infos, list) else infos["final_obs"][at] for at in envs}
    except KeyError:
        raise ValueError("the env resets in the step that ends an episode, but its info has no 'final_obs'") from None
