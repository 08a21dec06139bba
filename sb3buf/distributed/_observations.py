"""One env's observation as named arrays, and many of them as a VecEnv's batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

Parts = dict[Any, np.ndarray]  # the only key is None where the space is neither a Dict nor a Tuple


def subspaces(space: spaces.Space) -> dict[Any, spaces.Space]:
    parts: dict[Any, spaces.Space] = {None: space}
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = dict(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))
    for part in parts.values():
        if not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"a VecEnv's observations are arrays, or one Dict or Tuple of arrays, not {space}")
    return parts


def join(space: spaces.Space, parts: Parts) -> Any:
    if isinstance(space, spaces.Tuple):
        return tuple(parts.values())
    return parts if isinstance(space, spaces.Dict) else parts[None]


def batch(space: spaces.Space, observations: Sequence[Parts]) -> Any:
    return join(space, {key: np.stack([parts[key] for parts in observations]) for key in observations[0]})


def interrupted(space: spaces.Space, last: Parts, reason: str) -> dict[str, Any]:
    """The info that ends an episode whose env is gone. As a truncation, its value is still bootstrapped."""
    return {"TimeLimit.truncated": True, "terminal_observation": join(space, last), "interrupted": reason}
