"""Playing Doom to look at it."""

import os
from collections.abc import Callable
from numbers import Integral
from typing import Any

from sb3buf.envs import DoomEnv, DoomView
from sb3buf.lab._frames import check_positive


def capture(
    scenario: str | os.PathLike[str],
    steps: int = 100,
    policy: Any = None,
    seed: int = 0,
    *,
    pause: int = 0,
    **options: Any,
) -> list[DoomView]:
    """The screen, raw labels and class mask before each of ``steps`` steps, over as many episodes as that takes.

    :param policy: an SB3 model or policy, a function from an observation to an action, or None for random play.
    :param pause: after each episode, add its last moment this many times. A shot that ends an episode lands within
        a step, so an animation shows it only with a pause.
    :param options: arguments for :class:`DoomEnv`.
    """
    check_positive(steps=steps)
    if not isinstance(pause, Integral) or pause < 0:
        raise ValueError(f"pause must be a whole number, 0 or more, not {pause!r}")
    views = []
    with DoomEnv(scenario, **options) as env:
        repeats = 1
        if pause:  # a finished game has no picture, so we must look at each tic before it
            repeats, env.frame_skip = env.frame_skip, 1
        env.action_space.seed(seed)
        act = _actor(policy, env)
        obs, _ = env.reset(seed=seed)
        for _ in range(steps):
            views.append(env.view())
            action = act(obs)
            for _ in range(repeats):
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    views += [env.view()] * pause
                    obs, _ = env.reset()
                    break
    return views


def _actor(policy: Any, env: DoomEnv) -> Callable[[Any], Any]:
    if policy is None:
        return lambda _: env.action_space.sample()
    if hasattr(policy, "predict"):
        return lambda obs: policy.predict(obs, deterministic=True)[0]
    if not callable(policy):
        raise TypeError(f"policy must be an SB3 model or policy, a function or None, not {policy!r:.80}")
    return policy
