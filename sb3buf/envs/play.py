"""Playing a VecEnv or a Gymnasium vector env, and seeing what an off-policy algorithm would hand to its buffer.

Observations are copied, because some envs and wrappers draw the next one into the same array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from sb3buf.buffers.nests import Nest, flatten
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
    infos: list[dict]  #: The info of each env.


def play(env: VecEnv, steps: int, seed: int, act: Callable[[Nest], np.ndarray] | None = None) -> Iterator[Transition]:
    """Reset ``env`` and step it, at random unless ``act`` is given."""
    actions = deepcopy(env.action_space)
    actions.seed(seed)
    env.seed(seed)
    shown: Nest = deepcopy(env.reset())
    for _ in range(steps):
        obs = shown
        action = act(obs) if act else np.array([actions.sample() for _ in range(env.num_envs)])
        shown, reward, done, infos = env.step(action)
        shown = deepcopy(shown)
        finals = {index: infos[index].get("terminal_observation") for index in np.flatnonzero(done).tolist()}
        next_obs = _with_finals(shown, finals, env.observation_space)
        yield Transition(obs, next_obs, action, reward, done, infos)


def play_vector(env: VectorEnv, steps: int, seed: int) -> Iterator[tuple[Nest, Nest]]:
    """Reset ``env`` and step it at random, for each ``obs`` and ``next_obs``. A step may be only an env's reset."""
    actions = deepcopy(env.action_space)
    actions.seed(seed)
    shown: Nest = env.reset(seed=seed)[0]
    for _ in range(steps):
        obs = deepcopy(shown)
        shown, _, terminated, truncated, infos = env.step(actions.sample())
        ended = np.logical_or(terminated, truncated)
        finals = final_observations(env, shown, ended, infos)
        yield obs, _with_finals(shown, finals, env.single_observation_space)
        if autoreset_mode(env) == "Disabled" and ended.any():
            shown, _ = env.reset(options={"reset_mask": ended})


def _with_finals(batch: Nest, finals: dict[int, Nest], space: Space) -> Nest:
    """A copy of a batch, in which the envs whose episodes ended show their final observations."""
    batch = deepcopy(batch)
    leaves = flatten(batch)
    for index, final in finals.items():
        if final is not None:
            for key, item in flatten(final, space).items():
                leaves[key][index] = item
    return batch
