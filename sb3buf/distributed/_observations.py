"""Observations as they travel from a remote env to the learner, whether from a Ray actor or from a client.

An observation travels as its *parts*: one array for each key of a Dict space, or each number of a Tuple space. For any
other space, the only key is None.
"""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.nests import Nest, flatten, unflatten
from sb3buf.buffers.spaces import LEAF_SPACES
from sb3buf.storage.keys import Key

Parts = dict[Key, np.ndarray]


def subspaces(space: spaces.Space) -> dict[Key, spaces.Space]:
    """The space of each part. A space that a VecEnv cannot hold is refused."""
    parts = flatten(space)
    for key, part in parts.items():
        if isinstance(key, tuple) or not isinstance(part, LEAF_SPACES):
            raise ValueError(f"a VecEnv's observations are arrays, or one Dict or Tuple of arrays, not {space}")
    return parts


def part_name(key: Key) -> str:
    """What an error calls a part."""
    return "the observation" if key is None else f"observation {key!r}"


def stack(space: spaces.Space, observations: Sequence[Parts]) -> Nest:
    """The observations of all envs, as a VecEnv gives them."""
    stacked = {}
    for key in observations[0]:
        stacked[key] = np.stack([parts[key] for parts in observations])
    return unflatten(stacked, space)


def interrupted_info(space: spaces.Space, last: Parts, reason: str) -> dict:
    """The info that ends an episode whose env is gone. As a truncation, its value is still bootstrapped."""
    return {"TimeLimit.truncated": True, "terminal_observation": unflatten(last, space), "interrupted": reason}
