"""Playing Doom to look at it."""

import os
from collections.abc import Callable
from typing import Any

from sb3buf.envs import DoomEnv, DoomView
from sb3buf.lab._frames import check_positive


def capture(
    scenario: str | os.PathLike[str], steps: int = 100, policy: Any = None, seed: int = 0, **options: Any
) -> list[DoomView]:
    """The screen, raw labels and class mask before each of ``steps`` steps, over as many episodes as that takes.

    :param policy: an SB3 model or policy, a function from an observation to an action, or None for random play.
    :param options: arguments for :class:`DoomEnv`.
    """
    check_positive(steps=steps)
    views = []
    with DoomEnv(scenario, **options) as env:
        env.action_space.seed(seed)
        act = _actor(policy, env)
        obs, _ = env.reset(seed=seed)
        for _ in range(steps):
            views.append(env.view())
            obs, _, terminated, truncated, _ = env.step(act(obs))
            if terminated or truncated:
                obs, _ = env.reset()
    return views


def _actor(policy: Any, env: DoomEnv) -> Callable[[Any], Any]:
    if policy is None:
        return lambda _: env.action_space.sample()
    if hasattr(policy, "predict"):
        return lambda obs: policy.predict(obs, deterministic=True)[0]
    if not callable(policy):
        raise TypeError(f"policy must be an SB3 model or policy, a function or None, not {policy!r:.80}")
    return policy
