"""Gymnasium spaces: as named arrays, from an example, and as states."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.nests import LEAF_SPACES, Nest, children, flatten, is_sequence
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.options import key_name
from sb3buf.io.states import LARGEST_ITEM, State, stored_array, stored_dtype, stored_shape
from sb3buf.storage.inputs import as_numbers
from sb3buf.storage.keys import Item, Key, Shape, path, subscripts

_LARGEST_FILLED_STEP = 8 << 20  # beyond this, a Box that is made here does not repeat its bounds for every element
_DEEPEST_NEST = 64


def space_from_example(example: Nest) -> spaces.Space:
    """The space of steps like this one, which has no batch axis.

    Dicts and tuples nest. Anything else becomes a Box of its own shape and dtype, with no bounds.
    """
    if isinstance(example, spaces.Space):
        return example
    space = _space_of(example, "example")
    check_storable(space)  # a nest may be too deep to be copied
    return _filled_if_small(space)


def _space_of(example: Nest, name: str) -> spaces.Space:
    if isinstance(example, spaces.Space):
        return example
    branches = children(example)
    if branches is not None:
        parts = {key: _space_of(branch, f"{name}[{key!r}]") for key, branch in branches.items()}
        return _nested_space(parts, is_sequence(example))
    array = as_numbers(example, name)
    dtype: Any = array.dtype.newbyteorder("=")
    if dtype.kind == "b":
        return _uniform_box(0, 1, array.shape, dtype)
    if dtype.kind in "iu":
        return _uniform_box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape, dtype)
    return _uniform_box(-np.inf, np.inf, array.shape, dtype)


def _uniform_box(low: Any, high: Any, shape: Shape, dtype: Any) -> spaces.Box:
    """A Box whose bounds are read-only views of one element each, which take no memory."""
    box = spaces.Box(low, high, (1,), dtype)
    spaces.Space.__init__(box, shape, dtype)
    for name in ("low", "high", "bounded_below", "bounded_above"):
        setattr(box, name, np.broadcast_to(getattr(box, name)[0], shape))
    return box


def _filled_if_small(space: spaces.Space) -> spaces.Space:
    """A Box holds four arrays of its shape. That shape may be past the limit, or a small file's mere claim."""
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in items_of(space).values())
    if size > _LARGEST_FILLED_STEP:
        return space
    return copy.deepcopy(space)  # which gives each element its own bounds, as Gymnasium does


def _nested_space(parts: dict, is_tuple: bool) -> spaces.Space:
    if is_tuple:
        return spaces.Tuple(parts.values())
    return spaces.Dict(list(parts.items()))  # given a dict, it would sort the keys


def items_of(space: spaces.Space) -> dict[Key, Item]:
    """The shape and dtype of each leaf, by key."""
    items = {}
    for key, leaf in flatten(space).items():
        if not isinstance(leaf, LEAF_SPACES):
            raise ValueError(
                f"step{subscripts(key)} is {leaf}; only arrays of a fixed shape can be stored. To leave a key out of "
                "an env's observations, wrap the env in gymnasium.wrappers.FilterObservation"
            )
        # A state names a dtype without its byte order.
        items[key] = tuple(int(length) for length in leaf.shape), np.dtype(leaf.dtype).newbyteorder("=")
    return items


def observation_items(space: spaces.Space) -> dict[Key, Item]:
    """What SB3 stores for an observation space, by key. The key is None where the space is no Dict."""
    parts: dict = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    items = {}
    for key, part in parts.items():
        if not isinstance(part, LEAF_SPACES):
            raise ValueError(f"SB3's buffers take a Box, a discrete space or one Dict of those, not {part}")
        shape, dtype = items_of(part)[None]
        if isinstance(part, spaces.Discrete):
            shape = (1,)
        items[key] = shape, dtype
    return items


def check_storable(space: spaces.Space) -> None:
    """Refuse a space whose steps could not be saved and loaded again."""
    for key, (shape, dtype) in items_of(space).items():
        name = "step" + subscripts(key)
        if len(path(key)) > _DEEPEST_NEST:
            raise ValueError(f"{name} lies more than {_DEEPEST_NEST} levels deep")
        if math.prod(max(length, 1) for length in shape) * dtype.itemsize > LARGEST_ITEM:
            raise ValueError(f"{name} of shape {shape} is too large; the limit is {LARGEST_ITEM:,} bytes")
        np.empty((0, 0, *shape))  # NumPy has a limit on axes, and the steps and the envs take two
    space_state(space)  # which checks the keys


def space_state(space: Nest) -> State:
    """A space as docs/format.md describes it."""
    branches = children(space)
    if branches is not None:
        pairs = [[_plain_key(key), space_state(branch)] for key, branch in branches.items()]
        kind = "Tuple" if is_sequence(space) else "Dict"
        return {"type": kind, "spaces": pairs}
    shape, dtype = items_of(space)[None]
    leaf: State = {"dtype": dtype.name, "shape": list(shape)}
    if isinstance(space, spaces.Box):
        if hasattr(space, "class_names"):
            leaf["class_names"] = [str(name) for name in space.class_names]
        return {"type": "Box", **leaf, "low": _bound_state(space.low), "high": _bound_state(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **leaf, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **leaf, "n": space.nvec.copy(), "start": space.start.copy()}
    return {"type": "MultiBinary", **leaf, "flat": isinstance(space.n, int)}


def _plain_key(key: object) -> str | int:
    if isinstance(key, str):
        return key_name(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise ValueError(f"a key must be a string or an integer, not {key!r}")


def _bound_state(bound: np.ndarray) -> np.ndarray:
    """A bound's elements, or only one if they are all the same."""
    flat = bound.reshape(-1)
    if not any(flat.strides) or (flat == flat[:1]).all():
        flat = flat[:1]
    return flat.copy()


def space_from_state(state: State) -> spaces.Space:
    """The space that :func:`space_state` described."""
    return _filled_if_small(_lean_space(state))


def _lean_space(state: State) -> spaces.Space:
    """A space that takes little more memory than its state does."""
    kind = state["type"]
    if "spaces" in state:
        parts = {_plain_key(key): _lean_space(branch) for key, branch in state["spaces"]}
        return _nested_space(parts, kind != "Dict")
    dtype: Any = stored_dtype(state["dtype"])
    shape = stored_shape(state["shape"], dtype)
    if kind == "Box":
        return _lean_box(state, shape, dtype)
    if kind == "Discrete":
        if dtype == np.int64:  # older Gymnasium takes no dtype
            return spaces.Discrete(state["n"], start=state["start"])
        return spaces.Discrete(state["n"], start=state["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        counts = stored_array(state["n"], dtype, shape, "space's n")
        starts = stored_array(state["start"], dtype, shape, "space's start")
        return spaces.MultiDiscrete(counts, dtype, start=starts)
    if kind == "MultiBinary":
        size = shape[0] if state["flat"] else shape
        return spaces.MultiBinary(size)
    raise FormatError(f"{kind!r:.40} is not a kind of space that sb3buf stores")


def _lean_box(state: State, shape: Shape, dtype: Any) -> spaces.Box:
    low = stored_array(state["low"], dtype, (None,), "low bound")
    high = stored_array(state["high"], dtype, (None,), "high bound")
    if {low.size, high.size} - {1, math.prod(shape)}:
        raise FormatError(f"bounds of {low.size} and {high.size} elements do not fit a Box of shape {shape}")
    box: Any
    if low.size == high.size == 1:
        box = _uniform_box(low, high, shape, dtype)
    else:
        box = spaces.Box(np.resize(low, shape), np.resize(high, shape), shape, dtype)
    if "class_names" in state:
        box.class_names = tuple(map(str, state["class_names"]))
    return box
