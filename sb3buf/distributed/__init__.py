"""Envs on a Ray cluster, games that run elsewhere, and RLlib's replay. See docs/distributed.md.

Each name is imported when first used, so that a ``PolicyClient`` loads neither torch, SB3 nor Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sb3buf.extras import require as _require

if TYPE_CHECKING:
    from sb3buf.distributed._local_ray import local_ray
    from sb3buf.distributed.client import PolicyClient
    from sb3buf.distributed.dqn import DQNWithReplay
    from sb3buf.distributed.episodes import CompressedEpisodeReplayBuffer, CompressedPrioritizedEpisodeReplayBuffer
    from sb3buf.distributed.ray_env import RayVecEnv
    from sb3buf.distributed.server import PolicyServer

# Name: its module, what that imports, and the extra that provides it.
_MODULES = {
    "CompressedEpisodeReplayBuffer": ("episodes", "ray.rllib", "ray"),
    "CompressedPrioritizedEpisodeReplayBuffer": ("episodes", "ray.rllib", "ray"),
    "DQNWithReplay": ("dqn", "ray.rllib", "ray"),
    "PolicyClient": ("client", "websockets", "remote"),
    "PolicyServer": ("server", "websockets", "remote"),
    "RayVecEnv": ("ray_env", "ray", "ray"),
    "local_ray": ("_local_ray", "ray", "ray"),
}

__all__ = [
    "CompressedEpisodeReplayBuffer",
    "CompressedPrioritizedEpisodeReplayBuffer",
    "DQNWithReplay",
    "PolicyClient",
    "PolicyServer",
    "RayVecEnv",
    "local_ray",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, dependency, extra = _MODULES[name]
    _require(dependency, extra)
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
