"""How well a policy plays."""

from typing import Any

import numpy as np
from tqdm.auto import tqdm

from sb3buf.envs import DoomEnv
from sb3buf.hub._names import task_name, whole_number
from sb3buf.hub._threads import one_thread


def evaluate(policy: Any, env_id: str, episodes: int = 10, seed: int = 0, progress: bool = False) -> np.ndarray:
    """The return of each of ``episodes`` episodes, in the game's own units.

    ``policy`` is an SB3 model or policy, which plays its best action, or None for uniformly random play.
    No global generator is drawn from, so a training run that evaluates is the same as one that does not.
    """
    returns = np.zeros(whole_number("episodes", episodes, 1))
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    starts = rng.integers(2**31, size=episodes)
    with one_thread(), DoomEnv(task_name(env_id)) as env:
        env.action_space.seed(seed)
        for episode, start in enumerate(tqdm(starts, "Playing", unit="episode", disable=not progress)):
            obs, _ = env.reset(seed=int(start))
            done = False
            while not done:
                if policy is None:
                    action = env.action_space.sample()
                else:
                    action, _ = policy.predict(obs, deterministic=True)
                obs, reward, terminated, truncated, _ = env.step(action)
                returns[episode] += float(reward)
                done = terminated or truncated
    return returns
