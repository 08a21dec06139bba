"""Nests of dicts and tuples, or of their Gymnasium spaces, as flat dicts.

A leaf's key is None where there is no nest, its name one level down, and a tuple of names further down.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3buf.storage.keys import Key, path, subscripts

Nest: TypeAlias = Any  # a leaf, such as an array or a Box, or anything that names or numbers further nests
Branches = Mapping[Any, Nest]  # by name or number


def children(nest: Nest) -> Branches | None:
    """The branches of a nest, or None for a leaf. Whatever names its parts serves as a dict."""
    # The usual nest and the usual leaves come first, since a check against an abstract class is slow.
    if type(nest) is dict:
        return nest
    if type(nest) is np.ndarray:
        names = nest.dtype.names
    elif isinstance(nest, spaces.Space) and not isinstance(nest, spaces.Tuple):
        return nest.spaces if isinstance(nest, spaces.Dict) else None
    elif is_sequence(nest):
        return dict(enumerate(nest))
    elif hasattr(nest, "_asdict"):
        return nest._asdict()
    elif _has_named_parts(nest):
        names = nest.keys()
    elif dataclasses.is_dataclass(nest) and not hasattr(nest, "dtype"):  # zarr's arrays are dataclasses too
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    elif hasattr(nest, "column_names"):  # a table of Hugging Face or Arrow
        names = nest.column_names
    else:
        dtype = getattr(nest, "dtype", None)
        names = getattr(dtype, "names", None)
    if names is None:
        return None
    return {name: nest[name] for name in names}


def _has_named_parts(nest: Nest) -> bool:
    """A zarr group or Tianshou's Batch is no Mapping, and a TensorDict iterates over its rows. All have ``keys()``."""
    if not hasattr(nest, "keys"):
        return False
    # A column of pandas has keys too, but unlike those of a table or of a row, they are numbers.
    return not hasattr(type(nest), "__array__") or all(isinstance(name, str) for name in nest.keys())  # noqa: SIM118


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
    else:
        if isinstance(nest, tuple | list) and is_sequence(like):
            nest = dict(enumerate(nest))
        elif children(nest):
            nest = children(nest)
        check_names(nest, branches, field + subscripts(key))
    leaves = {}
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
    if set(given) == set(wanted):
        return
    missing = [name for name in wanted if name not in given]
    spare = [name for name in given if name not in wanted]
    faults = []
    if missing:
        faults.append(f"lacks {missing}")
    if spare:
        faults.append(f"has {spare}, which its space has not")
    raise ValueError(f"{field} {' and '.join(faults)}")
