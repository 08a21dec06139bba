"""The reward that the hub's agents learn from. All that is reported is in the game's own units."""

from typing import Any

import gymnasium as gym

_SCALE = {
    "basic": 0.01,
    "deadly_corridor": 0.01,
    "health_gathering": 0.01,
    "health_gathering_supreme": 0.01,
    "rocket_basic": 0.01,
    "simpler_basic": 0.01,
    "take_cover": 0.01,
}
_MEDIKIT_BONUS = 1.0


class LearnerReward(gym.Wrapper):
    """Scales rewards to about 1, and in health gathering pays for each medikit.

    There the game pays only for survival. A mask does not show health, and without the bonus a short
    PPO run does no better than standing still.
    """

    def __init__(self, env: gym.Env, task: str) -> None:
        super().__init__(env)
        self._scale = _SCALE.get(task, 1.0)
        self._bonus = _MEDIKIT_BONUS if task.startswith("health_gathering") else 0.0
        self._health = 0.0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._health = info.get("HEALTH", 0.0)
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self._health = self._health, info.get("HEALTH", 0.0)
        shaped = float(reward) * self._scale + self._bonus * (self._health > before)
        return obs, shaped, terminated, truncated, info
