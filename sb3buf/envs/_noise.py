"""The worst case for compression, as an environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_SHAPE = (1, 84, 84)


class NoiseEnv(gym.Env[np.ndarray, int]):
    """One endless episode of independent, uniformly random frames."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, _SHAPE, np.uint8)
        self.action_space = spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self._frame(), 0.0, False, False, {}

    def _frame(self) -> np.ndarray:
        return self.np_random.integers(256, size=_SHAPE, dtype=np.uint8)
