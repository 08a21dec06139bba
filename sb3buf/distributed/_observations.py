"""One env's observation as named arrays, and many of them as a VecEnv's batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.spaces import LEAF_SPACES

Parts = dict[Any, np.ndarray]  # the only key is None where the space is neither a Dict nor a Tuple


def subspaces(space: spaces.Space) -> dict[Any, spaces.Space]:
    parts = flatten(space)
    for key, part in parts.items():
        if isinstance(key, tuple) or not isinstance(part, LEAF_SPACES):
            raise ValueError(f"a VecEnv's observations are arrays, or one Dict or Tuple of arrays, not {space}")
    return parts


def batch(space: spaces.Space, observations: Sequence[Parts]) -> Any:
    return unflatten({key: np.stack([parts[key] for parts in observations]) for key in observations[0]}, space)


def interrupted(space: spaces.Space, last: Parts, reason: str) -> dict[str, Any]:
    """The info that ends an episode whose env is gone. As a truncation, its value is still bootstrapped."""
    return {"TimeLimit.truncated": True, "terminal_observation": unflatten(last, space), "interrupted": reason}
