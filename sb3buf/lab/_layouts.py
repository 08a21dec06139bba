"""Finding the episodes among named arrays, where each episode has an array, a group or a file of its own."""

import math
import re
from collections import defaultdict

import numpy as np

from sb3buf.buffers.episodes import describes_step
from sb3buf.buffers.sources import Sliceable
from sb3buf.lab._contents import top_name
from sb3buf.lab._frames import LazyArray
from sb3buf.lab._names import EPISODE_NAME, in_natural_order
from sb3buf.lab._readers import Arrays, is_text

Parts = dict[str, Arrays]  # by the name of each episode, its arrays by the names of their fields

_EPISODE_GROUP = re.compile(rf"^.*{EPISODE_NAME.pattern}[^/]*(?=/)", re.IGNORECASE)  # with the groups around it
_NUMBER = re.compile(r"\d+")
_TOP_NAME = re.compile(r"^[^/]+")


def find_parts(arrays: Arrays, are_parted: bool) -> tuple[Parts, Arrays]:
    """The episodes, and the arrays that lie outside them. Flat arrays are one part, whose name is empty.

    :param are_parted: the caller says that there are parts, so their names need not show it.
    """
    inside = {name: array for name, array in arrays.items() if EPISODE_NAME.search(name)}
    outside = {name: array for name, array in arrays.items() if name not in inside}
    if _size(inside) > _size(outside):
        return _parted(inside, _EPISODE_GROUP) or _parted(inside, EPISODE_NAME), outside

    arrays = _unwrapped(arrays)
    for pattern in (_NUMBER, _TOP_NAME):
        parts = _parted(arrays, pattern)
        if len(parts) < 2 or any(map(describes_step, parts)):
            continue
        first, *others = map(_item_shapes, parts.values())
        are_alike = all(other == first for other in others)
        if all(re.match(r"\d+/", name) for name in arrays) or (are_alike and are_parted):
            return parts, {}
        if not are_alike:
            continue

        # Two cameras have no actions of their own, and two robot arms have as many steps as each other.
        lengths = {array.shape[:1] for name, array in arrays.items() if "action" in name}
        are_counted = all(re.match(r"(arr_)?\d", name) for name in arrays)
        if len(lengths) > 1 or are_counted or any(re.fullmatch(r"actions?[_/]?\d+", name) for name in arrays):
            return parts, {}
        if lengths or all(map(_NUMBER.search, parts)):
            raise ValueError(
                f"{list(arrays)[:4]} may be episodes, or views of the same steps. For episodes, give --axes (axes= in "
                "Python) an E before the letters of one array, as in ETHWC. For views, name one as --key, or all as "
                "fields=[...]"
            )
    return {"": arrays}, {}


def field_of(parts: Parts, field: str) -> list[Sliceable]:
    """A field's array in each part. Where their dtypes differ, all are read as one that holds them."""
    arrays: list[Sliceable] = [part.get(field) for part in parts.values()]
    for name, array in zip(parts, arrays, strict=True):
        if array is None or arrays[0] is None or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"{name!r} and {next(iter(parts))!r} do not both have {field!r}, with one shape for a step. To leave "
                "it out, name the others as fields=[...]"
            )
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return arrays
    return [LazyArray(array.shape, np.result_type(*dtypes), array.__getitem__) for array in arrays]


def _parted(arrays: Arrays, pattern: re.Pattern) -> Parts:
    """The arrays by the piece of their name that matches, in order; or nothing, unless every name has one."""
    parts: Parts = defaultdict(dict)
    for name, array in arrays.items():
        match = pattern.search(name)
        if not match:
            return {}
        # What remains of the name is that of a field.
        before = name[: match.start()].rstrip("_-. ")
        after = name[match.end() :].lstrip("_-. ")
        field = "/".join(filter(None, f"{before}/{after}".split("/")))
        parts[match[0]][field] = array
    return {name: _unwrapped(parts[name]) for name in in_natural_order(parts)}


def _unwrapped(arrays: Arrays) -> Arrays:
    """The arrays without a group such as ``data`` around them all. One without a name is the observation."""
    tops = {top_name(name) for name in arrays}
    if len(tops) == 1 and all("/" in name for name in arrays) and not describes_step(min(tops)):
        return _unwrapped({name.split("/", 1)[1]: array for name, array in arrays.items()})
    return {"observation" if name in ("", "arr") else name: array for name, array in arrays.items()}


def _item_shapes(part: Arrays) -> dict:
    return {field: array.shape[1:] for field, array in part.items() if not is_text(array)}


def _size(arrays: Arrays) -> int:
    return sum(math.prod(array.shape) for array in arrays.values())
