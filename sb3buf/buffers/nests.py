"""Nests of dicts and tuples, or of their Gymnasium spaces, as flat dicts.

A leaf's key is None where there is no nest, its name one level down, and a tuple of names further down.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.storage.fields import path, subscripts


def children(node: Any) -> Mapping[Any, Any] | None:
    if type(node) is dict or type(node) is np.ndarray:  # the usual ones, without the slow checks against ABCs
        return node if type(node) is dict else None
    if isinstance(node, tuple | spaces.Tuple):
        return dict(enumerate(node))
    if isinstance(node, spaces.Dict):
        return node.spaces
    # A zarr group or Tianshou's Batch is no Mapping, and a TensorDict iterates over its rows. All have keys().
    if isinstance(node, Mapping) or (hasattr(node, "keys") and not hasattr(type(node), "__array__")):
        return {name: node[name] for name in node.keys()}  # noqa: SIM118
    return None


def descend(key: Any, name: Any) -> Any:
    return name if key is None else (*path(key), name)


def flatten(nest: Any, like: Any = None, field: str = "step", key: Any = None) -> dict[Any, Any]:
    """The leaves by key. With ``like``, ``nest`` must branch exactly as that does."""
    branches = children(nest if like is None else like)
    if branches is None:
        return {key: nest}
    if like is not None:
        if not isinstance(nest, tuple | list | spaces.Tuple):
            nest = children(nest) or nest
        elif not isinstance(like, Mapping):
            nest = dict(enumerate(nest))
        check_names(nest, branches, field + subscripts(key))
    leaves: dict[Any, Any] = {}
    for name, branch in branches.items():
        value, model = (branch, None) if like is None else (nest[name], branch)
        leaves |= flatten(value, model, field, descend(key, name))
    return leaves


def unflatten(leaves: Mapping[Any, Any], like: Any, key: Any = None) -> Any:
    if (branches := children(like)) is None:
        return leaves[key]
    nest = {name: unflatten(leaves, branch, descend(key, name)) for name, branch in branches.items()}
    return tuple(nest.values()) if isinstance(like, tuple | spaces.Tuple) else nest


def check_names(given: Any, wanted: Mapping[Any, Any], field: str) -> None:
    if not isinstance(given, Mapping):
        raise ValueError(f"{field} must have the keys {list(wanted)}, but is a {type(given).__name__}")
    if set(given) != set(wanted):
        missing, extra = sorted(set(wanted) - set(given), key=str), sorted(set(given) - set(wanted), key=str)
        faults = [f"lacks {missing}"] * bool(missing) + [f"has {extra}, which its space has not"] * bool(extra)
        raise ValueError(f"{field} {' and '.join(faults)}")
