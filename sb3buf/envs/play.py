"""Playing a VecEnv or a Gymnasium vector env, and seeing what an off-policy algorithm would hand to its buffer."""

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.recording import autoreset_mode, final_observations

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv


class Transition(NamedTuple):
    """One step of every env, in the order that ``ReplayBuffer.add`` takes."""

    obs: np.ndarray  #: What each env showed.
    next_obs: np.ndarray  #: What it showed next, which is the terminal frame where an episode ended.
    action: np.ndarray  #: What was done in between.
    reward: np.ndarray  #: What that earned.
    done: np.ndarray  #: Whether that ended the episode.
    infos: list[dict[str, Any]]  #: The info of each env.


def play(env: "VecEnv", steps: int, seed: int, act: Callable[[Any], np.ndarray] | None = None) -> Iterator[Transition]:
    """Reset ``env`` and step it, by default at random. Where an episode ends, ``next_obs`` is its terminal one."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(seed)
    env.seed(seed)
    obs: Any = copy.deepcopy(env.reset())  # some wrappers reuse their array
    for _ in range(steps):
        action = act(obs) if act else np.array([actions.sample() for _ in range(env.num_envs)])
        following, reward, done, infos = env.step(action)
        finals = {at: infos[at].get("terminal_observation") for at in np.flatnonzero(done).tolist()}
        next_obs = _with_finals(following, finals, env.observation_space)
        earlier, obs = obs, copy.deepcopy(following)
        yield Transition(earlier, next_obs, action, reward, done, infos)


def play_vector(env: VectorEnv, steps: int, seed: int) -> Iterator[tuple[Any, Any]]:
    """Reset ``env`` and step it at random, for each ``obs`` and ``next_obs``. A step may be only an env's reset."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(seed)
    obs = copy.deepcopy(env.reset(seed=seed)[0])
    for _ in range(steps):
        following: Any
        following, _, terminated, truncated, infos = env.step(actions.sample())
        ended = np.logical_or(terminated, truncated)
        finals = final_observations(env, following, ended, infos)
        yield obs, _with_finals(following, finals, env.single_observation_space)
        if autoreset_mode(env) == "Disabled" and ended.any():
            following = env.reset(options={"reset_mask": ended})[0]
        obs = copy.deepcopy(following)


def _with_finals(batch: Any, finals: dict[int, Any], space: Any) -> Any:
    batch = copy.deepcopy(batch)
    for env, final in finals.items():
        for key, item in flatten(final, space).items() if final is not None else ():
            flatten(batch)[key][env] = item
    return batch
