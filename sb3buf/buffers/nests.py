"""Nests of dicts and tuples, or of their Gymnasium spaces, as flat dicts.

A leaf's key is None where there is no nest, its name one level down, and a tuple of names further down.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.storage.fields import path, subscripts


def children(node: Any) -> Mapping[Any, Any] | None:
    """The branches of a nest by name, or None for a leaf. Whatever names its parts serves as a dict."""
    if type(node) is dict:  # the usual nest and the usual leaf, without the slow checks against ABCs
        return node
    if type(node) is np.ndarray:
        names = node.dtype.names
    elif isinstance(node, spaces.Space) and not isinstance(node, spaces.Tuple):
        return node.spaces if isinstance(node, spaces.Dict) else None
    elif is_sequence(node):
        return dict(enumerate(node))
    elif isinstance(node, tuple):
        return node._asdict()  # type: ignore[attr-defined]
    elif isinstance(node, Mapping) or (hasattr(node, "keys") and not hasattr(type(node), "__array__")):
        # A zarr group or Tianshou's Batch is no Mapping, and a TensorDict iterates over its rows. All have keys().
        names = node.keys()
    elif dataclasses.is_dataclass(node) and not hasattr(node, "dtype"):  # zarr's arrays are dataclasses too
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    elif hasattr(node, "column_names"):  # a table of Hugging Face or Arrow
        names = node.column_names
    elif hasattr(node, "keys") and all(isinstance(name, str) for name in node.keys()):  # noqa: SIM118
        names = node.keys()  # a table of pandas, or one of its rows
    else:
        names = getattr(getattr(node, "dtype", None), "names", None)
    return None if names is None else {name: node[name] for name in names}


def is_sequence(nest: Any) -> bool:
    """Whether the branches of a nest have numbers, and no names."""
    return isinstance(nest, tuple | spaces.Tuple) and not hasattr(nest, "_fields")


def descend(key: Any, name: Any) -> Any:
    return name if key is None else (*path(key), name)


def flatten(nest: Any, like: Any = None, field: str = "step", key: Any = None) -> dict[Any, Any]:
    """The leaves by key. With ``like``, ``nest`` must branch exactly as that does."""
    branches = children(nest if like is None else like)
    if branches is None:
        return {key: nest}
    if like is not None:
        if isinstance(nest, tuple | list | spaces.Tuple) and is_sequence(like):
            nest = dict(enumerate(nest))
        else:
            nest = children(nest) or nest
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
    return tuple(nest.values()) if is_sequence(like) else nest


def check_names(given: Any, wanted: Mapping[Any, Any], field: str) -> None:
    if not isinstance(given, Mapping):
        raise ValueError(f"{field} must have the keys {list(wanted)}, but is a {type(given).__name__}")
    if set(given) != set(wanted):
        missing, extra = sorted(set(wanted) - set(given), key=str), sorted(set(given) - set(wanted), key=str)
        faults = [f"lacks {missing}"] * bool(missing) + [f"has {extra}, which its space has not"] * bool(extra)
        raise ValueError(f"{field} {' and '.join(faults)}")
