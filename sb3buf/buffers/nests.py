"""Nests of dicts and tuples, or of their Gymnasium spaces, as flat dicts.

A leaf's key is None where there is no nest, its name one level down, and a tuple of names further down.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3buf.storage.keys import Key, path, subscripts

Nest: TypeAlias = Any  # a leaf, such as an array or a Box, or anything that names or numbers further nests
Branches = Mapping[Any, Nest]  # by name or number

# The spaces whose values are arrays of one shape, and so can be stored.
LEAF_SPACES: tuple = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def children(nest: Nest) -> Branches | None:
    """The branches of a nest, or None for a leaf. Whatever names its parts serves as a dict."""
    # The usual nest and the usual leaves come first, since a check against an abstract class is slow.
    if type(nest) is dict:
        return nest
    if isinstance(nest, LEAF_SPACES) or (type(nest) is np.ndarray and not nest.dtype.names):
        return None
    if isinstance(nest, spaces.Dict):
        return nest.spaces
    if is_sequence(nest):
        return dict(enumerate(nest))
    if hasattr(nest, "_asdict"):
        return nest._asdict()
    names = _item_names(nest)
    if names is not None:
        return {name: nest[name] for name in names}
    if dataclasses.is_dataclass(nest) and not hasattr(nest, "dtype"):  # zarr's arrays are dataclasses too
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def _item_names(nest: Nest) -> Iterable | None:
    """The names that something takes in square brackets, if it is a mapping, a table or a structured array."""
    # A zarr group or Tianshou's Batch is no Mapping, and a TensorDict iterates over its rows. All have keys().
    # So has a column of pandas, but unlike those of a table or of a row, they are numbers.
    is_array = hasattr(type(nest), "__array__")
    if hasattr(nest, "keys") and (not is_array or all(isinstance(name, str) for name in nest.keys())):  # noqa: SIM118
        return nest.keys()
    if hasattr(nest, "column_names"):  # a table of Hugging Face or Arrow
        return nest.column_names
    dtype = getattr(nest, "dtype", None)
    return getattr(dtype, "names", None)


def is_sequence(nest: Nest) -> bool:
    """Whether the branches of a nest have numbers, and no names."""
    return isinstance(nest, tuple | spaces.Tuple) and not hasattr(nest, "_fields")


def descend(key: Key, name: str | int) -> Key:
    """The key of a branch of the nest that has ``key``."""
    return name if key is None else (*path(key), name)


def flatten(nest: Nest, like: Nest = None, field: str = "step", key: Key = None) -> dict[Key, Nest]:
    """The leaves of a nest, by key.

    :param like: a nest or a space that branches exactly as ``nest`` must.
    :param field: what an error calls the nest.
    :param key: where the nest lies within a larger one.
    """
    if like is None:
        like = nest
    branches = children(like)
    if branches is None:
        return {key: nest}
    if nest is like:
        nest = branches
    elif type(nest) is not dict or nest.keys() != branches.keys():
        if isinstance(nest, tuple | list) and is_sequence(like):
            nest = dict(enumerate(nest))
        elif children(nest):
            nest = children(nest)
        check_names(nest, branches, field + subscripts(key))
    leaves: dict[Key, Nest] = {}
    for name, branch in branches.items():
        leaves |= flatten(nest[name], branch, field, descend(key, name))
    return leaves


def unflatten(leaves: Mapping[Key, Nest], like: Nest, key: Key = None) -> Nest:
    """Leaves by key, as dicts and tuples that branch as ``like`` does."""
    branches = children(like)
    if branches is None:
        return leaves[key]
    nest = {name: unflatten(leaves, branch, descend(key, name)) for name, branch in branches.items()}
    return tuple(nest.values()) if is_sequence(like) else nest


def check_names(given: Nest, wanted: Branches, field: str) -> None:
    """Refuse anything but a dict that has just the wanted names."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{field} must have the keys {list(wanted)}, but is a {type(given).__name__}")
    missing = [name for name in wanted if name not in given]
    if missing:
        raise ValueError(f"{field} lacks {missing}")
    if len(given) > len(wanted):
        raise ValueError(f"{field} has {[name for name in given if name not in wanted]}, which its space has not")
