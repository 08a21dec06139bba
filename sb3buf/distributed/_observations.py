"""Observations as they travel from a remote env to the learner, whether from a Ray actor or from a client.

An observation travels as its *parts*: one array for each key of a Dict space, or each number of a Tuple space. For any
other space, the only key is None.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.nests import LEAF_SPACES, Nest, flatten, unflatten
from sb3buf.storage.inputs import as_numbers, fit_dtype
from sb3buf.storage.keys import Key

Parts = dict[Key, np.ndarray]


def subspaces(space: spaces.Space) -> dict[Key, Any]:
    """The space of each part. A space that a VecEnv cannot hold is refused."""
    parts = flatten(space)
    for key, part in parts.items():
        if isinstance(key, tuple) or not isinstance(part, LEAF_SPACES):
            raise ValueError(f"a VecEnv's observations are arrays, or one Dict or Tuple of arrays, not {space}")
    return parts


def part_name(key: Key) -> str:
    """What an error calls a part."""
    return "the observation" if key is None else f"observation {key!r}"


def to_parts(observation: Nest, wanted: Mapping[Key, Any]) -> Parts:
    """A copy of an observation's parts. One that its wanted shape or dtype would change is refused.

    :param wanted: for each part, its space, or anything else that has its ``shape`` and ``dtype``.
    """
    parts = {}
    for key, like in wanted.items():
        name = part_name(key)
        value = observation if key is None else observation[key]
        array = as_numbers(value, name)
        is_lone_number = array.size == 1 and like.shape in ((), (1,))
        if array.shape != like.shape and not is_lone_number:
            raise ValueError(f"{name} has shape {array.shape}, but its space has {like.shape}")
        parts[key] = fit_dtype(array.reshape(like.shape), like.dtype, name).copy()
    return parts


def stack(space: spaces.Space, observations: Sequence[Parts]) -> Nest:
    """The observations of all envs, as a VecEnv gives them."""
    stacked = {}
    for key in observations[0]:
        stacked[key] = np.stack([parts[key] for parts in observations])
    return unflatten(stacked, space)


def interrupted_info(space: spaces.Space, last: Parts, reason: str) -> dict:
    """The info that ends an episode whose env is gone. As a truncation, its value is still bootstrapped."""
    return {"TimeLimit.truncated": True, "terminal_observation": unflatten(last, space), "interrupted": reason}
