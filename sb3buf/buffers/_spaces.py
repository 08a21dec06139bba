"""Gymnasium spaces: as named arrays, from an example, and as states."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.storage import FormatError
from sb3buf.storage._inputs import as_numbers
from sb3buf.storage._state import LARGEST_ITEM, stored_array, stored_dtype, stored_shape

Item = tuple[tuple[int, ...], np.dtype]  # the shape and dtype of what one env gives in one step
Path = tuple[Any, ...]

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def space_from_example(example: Any) -> spaces.Space:
    """The space of steps like this one, which has no batch axis.

    Dicts and tuples nest. Anything else becomes a Box of its own shape and dtype, with no bounds.
    """
    return _space_of(example, ())


def _space_of(example: Any, path: Path) -> spaces.Space:
    if isinstance(example, spaces.Space):
        return example
    if isinstance(example, Mapping):
        return spaces.Dict([(key, _space_of(value, (*path, key))) for key, value in example.items()])
    if isinstance(example, tuple):
        return spaces.Tuple(_space_of(value, (*path, at)) for at, value in enumerate(example))
    array = as_numbers(example, "example" + subscripts(path))
    dtype: Any = array.dtype.newbyteorder("=")
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape, dtype)
    return (
        spaces.Box(0, 1, array.shape, dtype) if dtype.kind == "b" else spaces.Box(-np.inf, np.inf, array.shape, dtype)
    )


def subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _children(space: spaces.Space) -> Mapping[Any, spaces.Space] | None:
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Item]]:
    if (children := _children(space)) is not None:
        for key, child in children.items():
            yield from leaves(child, (*path, key))
    elif isinstance(space, _LEAVES):
        yield path, (tuple(map(int, space.shape or ())), np.dtype(space.dtype))
    else:
        raise ValueError(f"step{subscripts(path)} is {space}; only arrays of a fixed shape can be stored")


def flatten(space: spaces.Space, step: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The values at the leaves of ``step``, which must nest as the space does."""
    children = _children(space)
    if children is None:
        yield path, step
        return
    if isinstance(space, spaces.Tuple) and isinstance(step, tuple | list):
        step = dict(enumerate(step))
    check_keys(step, children, "step" + subscripts(path))
    for key, child in children.items():
        yield from flatten(child, step[key], (*path, key))


def check_keys(given: Any, wanted: Mapping[Any, Any], field: str) -> None:
    if not isinstance(given, Mapping):
        raise ValueError(f"{field} must have the keys {list(wanted)}, but is a {type(given).__name__}")
    if given.keys() != wanted.keys():
        missing, extra = [key for key in wanted if key not in given], [key for key in given if key not in wanted]
        faults = [f"lacks {missing}"] * bool(missing) + [f"has {extra}, which its space has not"] * bool(extra)
        raise ValueError(f"{field} {' and '.join(faults)}")


def nest(space: spaces.Space, values: Mapping[Path, Any], path: Path = ()) -> Any:
    children = _children(space)
    if children is None:
        return values[path]
    nested = {key: nest(child, values, (*path, key)) for key, child in children.items()}
    return tuple(nested.values()) if isinstance(space, spaces.Tuple) else nested


def observation_items(space: spaces.Space) -> dict[Any, Item]:
    """What SB3 stores for an observation space, by key. The key is None where the space is no Dict."""
    parts: Mapping[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    for part in parts.values():
        if not isinstance(part, _LEAVES):
            raise ValueError(f"SB3's buffers take a Box, a discrete space or one Dict of those, not {part}")
    return {
        key: ((1,) if isinstance(part, spaces.Discrete) else tuple(map(int, part.shape or ())), np.dtype(part.dtype))
        for key, part in parts.items()
    }


def space_state(space: spaces.Space) -> dict[str, Any]:
    if (children := _children(space)) is not None:
        pairs = [[_plain_key(key), space_state(child)] for key, child in children.items()]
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
    return str(key) if isinstance(key, str) else int(key)


def _bound(bound: np.ndarray) -> np.ndarray:
    flat = bound.reshape(-1)
    return (flat[:1] if (flat == flat[:1]).all() else flat).copy()


def space_from_state(state: dict[str, Any]) -> spaces.Space:
    # A Box holds its bounds in full, so a small file could otherwise ask for any amount of memory.
    if _step_bytes(state) > LARGEST_ITEM:
        raise FormatError(f"one step of its space exceeds the limit of {LARGEST_ITEM:,} bytes")
    return _build(state)


def _step_bytes(state: dict[str, Any]) -> int:
    if "spaces" in state:
        return sum(_step_bytes(child) for _, child in state["spaces"])
    dtype = stored_dtype(state["dtype"])
    return math.prod(stored_shape(state["shape"], dtype)) * dtype.itemsize


def _build(state: dict[str, Any]) -> spaces.Space:
    kind = state["type"]
    if "spaces" in state:
        pairs: list[Any] = [(_plain_key(key), _build(child)) for key, child in state["spaces"]]
        return spaces.Dict(pairs) if kind == "Dict" else spaces.Tuple(child for _, child in pairs)
    dtype: Any = stored_dtype(state["dtype"])
    shape = tuple(state["shape"])
    if kind == "Box":
        low, high = (stored_array(state[name], dtype, (None,), f"{name} bound") for name in ("low", "high"))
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
