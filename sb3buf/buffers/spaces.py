"""Gymnasium spaces: as named arrays, from an example, and as states."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.nests import children, descend, flatten, is_sequence
from sb3buf.codecs.options import key_name
from sb3buf.io.states import LARGEST_ITEM, stored_array, stored_dtype, stored_shape
from sb3buf.storage import FormatError
from sb3buf.storage.fields import Item, path, subscripts
from sb3buf.storage.inputs import as_numbers

LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LARGEST_FILLED_STEP = 8 << 20
_DEEPEST_NEST = 64


def space_from_example(example: Any) -> spaces.Space:
    """The space of steps like this one, which has no batch axis.

    Dicts and tuples nest. Anything else becomes a Box of its own shape and dtype, with no bounds.
    """
    return _space_of(example, None)


def _space_of(example: Any, key: Any) -> spaces.Space:
    if isinstance(example, spaces.Space):
        return example
    if (branches := children(example)) is not None:
        parts = [(name, _space_of(value, descend(key, name))) for name, value in branches.items()]
        return spaces.Tuple(part for _, part in parts) if is_sequence(example) else spaces.Dict(parts)
    array = as_numbers(example, "example" + subscripts(key))
    dtype: Any = array.dtype.newbyteorder("=")
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape, dtype)
    return (
        spaces.Box(0, 1, array.shape, dtype) if dtype.kind == "b" else spaces.Box(-np.inf, np.inf, array.shape, dtype)
    )


def items_of(space: spaces.Space) -> dict[Any, Item]:
    """The shape and dtype of each leaf, by key."""
    leaves = flatten(space)
    for key, leaf in leaves.items():
        if not isinstance(leaf, LEAF_SPACES):
            raise ValueError(
                f"step{subscripts(key)} is {leaf}; only arrays of a fixed shape can be stored. To leave a key out of "
                "an env's observations, wrap the env in gymnasium.wrappers.FilterObservation"
            )
    # A state names a dtype without its byte order.
    return {key: (tuple(map(int, leaf.shape)), np.dtype(leaf.dtype).newbyteorder("=")) for key, leaf in leaves.items()}


def observation_items(space: spaces.Space) -> dict[Any, Item]:
    """What SB3 stores for an observation space, by key. The key is None where the space is no Dict."""
    parts: Mapping[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    if odd := [part for part in parts.values() if not isinstance(part, LEAF_SPACES)]:
        raise ValueError(f"SB3's buffers take a Box, a discrete space or one Dict of those, not {odd[0]}")
    items = items_of(space)
    return items | {key: ((1,), items[key][1]) for key, part in parts.items() if isinstance(part, spaces.Discrete)}


def check_storable(space: spaces.Space) -> None:
    """Refuse a space whose steps could not be saved and loaded again."""
    for key, (shape, dtype) in items_of(space).items():
        name = "step" + subscripts(key)
        if len(path(key)) > _DEEPEST_NEST:
            raise ValueError(f"{name} lies more than {_DEEPEST_NEST} levels deep")
        if math.prod(max(length, 1) for length in shape) * dtype.itemsize > LARGEST_ITEM:
            raise ValueError(f"{name} of shape {shape} is too large; the limit is {LARGEST_ITEM:,} bytes")
        np.empty((0, 0, *shape))  # NumPy has a limit on axes, and the steps and the envs take two
    space_state(space)


def space_state(space: spaces.Space) -> dict[str, Any]:
    if (branches := children(space)) is not None:
        pairs = [[_plain_key(key), space_state(child)] for key, child in branches.items()]
        return {"type": "Dict" if isinstance(space, spaces.Dict) else "Tuple", "spaces": pairs}
    state: dict[str, Any] = {"dtype": np.dtype(space.dtype).name, "shape": list(map(int, space.shape or ()))}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **state, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **state, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **state, "n": space.nvec.copy(), "start": space.start.copy()}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **state, "flat": isinstance(space.n, int)}
    raise TypeError(f"cannot store the space {space}")


def _plain_key(key: Any) -> str | int:
    if not isinstance(key, str | int | np.integer):
        raise ValueError(f"a key must be a string or an integer, not {key!r}")
    return key_name(key) if isinstance(key, str) else int(key)


def _bound(bound: np.ndarray) -> np.ndarray:
    flat = bound.reshape(-1)
    return (flat[:1] if not any(flat.strides) or (flat == flat[:1]).all() else flat).copy()


def space_from_state(state: dict[str, Any]) -> spaces.Space:
    if (size := _step_bytes(state)) > LARGEST_ITEM:
        raise FormatError(f"one step of its space exceeds the limit of {LARGEST_ITEM:,} bytes")
    # A Box holds four arrays of its shape, and nothing in a small file vouches for that shape yet.
    return _build(state, fill=size <= _LARGEST_FILLED_STEP)


def _step_bytes(state: dict[str, Any]) -> int:
    if "spaces" in state:
        return sum(_step_bytes(child) for _, child in state["spaces"])
    dtype = stored_dtype(state["dtype"])
    return math.prod(stored_shape(state["shape"], dtype)) * dtype.itemsize


def _build(state: dict[str, Any], fill: bool) -> spaces.Space:
    kind = state["type"]
    if "spaces" in state:
        pairs: list[Any] = [(_plain_key(key), _build(child, fill)) for key, child in state["spaces"]]
        return spaces.Dict(pairs) if kind == "Dict" else spaces.Tuple(child for _, child in pairs)
    dtype: Any = stored_dtype(state["dtype"])
    shape = tuple(state["shape"])
    if kind == "Box":
        low, high = (stored_array(state[name], dtype, (None,), f"{name} bound") for name in ("low", "high"))
        if not fill and low.size == high.size == 1:
            return _uniform_box(low, high, shape)
        if {low.size, high.size} - {1, math.prod(shape)}:
            raise FormatError(f"bounds of {low.size} and {high.size} elements do not fit a Box of shape {shape}")
        low, high = (np.full(shape, bound[0]) if bound.size == 1 else bound.reshape(shape) for bound in (low, high))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        typed: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}  # older Gymnasium takes none
        return spaces.Discrete(state["n"], start=state["start"], **typed)
    if kind == "MultiDiscrete":
        counts, starts = (stored_array(state[name], dtype, shape, f"space's {name}") for name in ("n", "start"))
        return spaces.MultiDiscrete(counts, dtype, start=starts)
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if state["flat"] else shape)
    raise FormatError(f"{kind!r:.40} is not a kind of space that sb3buf stores")


def _uniform_box(low: np.ndarray, high: np.ndarray, shape: tuple[int, ...]) -> spaces.Box:
    """A Box whose bounds are read-only views of one element each, and so take no memory."""
    dtype: Any = low.dtype
    box = spaces.Box(low, high, dtype=dtype)
    spaces.Space.__init__(box, shape, dtype)
    for name in ("low", "high", "bounded_below", "bounded_above"):
        setattr(box, name, np.broadcast_to(getattr(box, name)[0], shape))
    return box
