"""Playing a VecEnv, and seeing what an off-policy algorithm would hand to its buffer."""

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sb3buf.buffers.nests import flatten

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv


class Transition(NamedTuple):
    """One step of every env, in the order that ``ReplayBuffer.add`` takes."""

    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    infos: list[dict[str, Any]]


def play(env: "VecEnv", steps: int, seed: int, act: Callable[[Any], np.ndarray] | None = None) -> Iterator[Transition]:
    """Reset ``env`` and step it, by default at random. Where an episode ends, ``next_obs`` is its terminal one."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(seed)
    env.seed(seed)
    obs: Any = copy.deepcopy(env.reset())  # some wrappers reuse their array
    for _ in range(steps):
        action = act(obs) if act else np.array([actions.sample() for _ in range(env.num_envs)])
        following, reward, done, infos = env.step(action)
        next_obs: Any = copy.deepcopy(following)
        for at in np.flatnonzero(done):
            if (last := infos[at].get("terminal_observation")) is not None:
                for key, item in flatten(last, env.observation_space).items():
                    flatten(next_obs)[key][at] = item
        earlier, obs = obs, copy.deepcopy(following)
        yield Transition(earlier, next_obs, action, reward, done, infos)
