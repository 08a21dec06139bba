"""Finding the episodes among named arrays, where each episode has an array, a group or a file of its own."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from sb3buf.buffers.episodes import describes_step
from sb3buf.lab._contents import top_name
from sb3buf.lab._readers import EPISODE_NAME, Arrays, in_natural_order

_EPISODE_GROUP = re.compile(rf"^.*{EPISODE_NAME.pattern}[^/]*(?=/)", re.IGNORECASE)  # with the groups around it
_NUMBER = re.compile(r"\d+")
_TOP_NAME = re.compile(r"^[^/]+")


class Parts(NamedTuple):
    """Arrays by the names of their fields."""

    parts: list[Arrays]  # one for each episode, or else one with every array
    are_episodes: bool
    outside: Arrays  # the arrays that belong to no episode


def find_parts(arrays: Arrays, are_episodes: bool) -> Parts:
    """Part some arrays by a piece of their names, if that gives each part the same fields.

    :param are_episodes: the caller says that such parts are episodes, so neither names nor lengths need show it.
    """
    inside = {name: array for name, array in arrays.items() if EPISODE_NAME.search(name)}
    if inside:
        parts = _alike_parts(inside, _EPISODE_GROUP) or _alike_parts(inside, EPISODE_NAME)
        if not parts:
            raise ValueError(
                "the episodes differ in their arrays, or in the shape or dtype of a step. Name those that all have as "
                "fields=[...], or one array with --key (key= in Python)"
            )
        outside = {name: array for name, array in arrays.items() if name not in inside}
        return Parts(list(parts.values()), True, outside)

    arrays = _unwrapped(arrays)
    for pattern in (_NUMBER, _TOP_NAME):
        parts = _alike_parts(arrays, pattern)
        if len(parts) < 2 or any(describes_step(name) for name in parts):
            continue
        # Two cameras, or two agents, have as many steps as each other, or one more.
        lengths = [max(sum(array.shape[:1]) for array in part.values()) for part in parts.values()]
        differ_in_length = max(lengths) - min(lengths) > 1
        are_named_apart = pattern is _NUMBER or all("/" in name for name in arrays)
        are_numbered = all(re.match(r"(arr_)?\d", name) for name in arrays)
        are_numbered |= any(re.fullmatch(r"act(ion)?s?[_/]?\d+", name) for name in arrays)
        if are_episodes or are_numbered or (differ_in_length and are_named_apart):
            return Parts(list(parts.values()), True, {})
        if pattern is _NUMBER:
            raise ValueError(
                f"{list(arrays)[:4]} may be episodes, or views of the same steps. For episodes, give --axes (axes= in "
                "Python) an E before the letters of one array, as in ETHWC. For views, name one as --key, or all as "
                "fields=[...]"
            )
    return Parts([arrays], False, {})


def _alike_parts(arrays: Arrays, pattern: re.Pattern) -> dict[str, Arrays]:
    """The arrays by the piece of their name that matches, in order; or nothing, unless all parts have the same."""
    parts: dict[str, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        match = pattern.search(name)
        if not match:
            return {}
        # What remains of the name is that of a field.
        before = name[: match.start()].rstrip("_-. ")
        after = name[match.end() :].lstrip("_-. ")
        field = "/".join(filter(None, f"{before}/{after}".split("/")))
        parts[match[0]][field] = array

    def items(part: Arrays) -> Mapping:
        return {field: (array.shape[1:], array.dtype) for field, array in part.items()}

    first, *others = map(items, parts.values())
    if any(other != first for other in others):
        return {}
    return {name: _unwrapped(parts[name]) for name in in_natural_order(parts)}


def _unwrapped(arrays: Arrays) -> Arrays:
    """The arrays without a group such as ``data`` around them all. One without a name is the observation."""
    tops = {top_name(name) for name in arrays}
    if len(tops) == 1 and all("/" in name for name in arrays) and not describes_step(min(tops)):
        return _unwrapped({name.split("/", 1)[1]: array for name, array in arrays.items()})
    return {"observation" if name in ("", "arr") else name: array for name, array in arrays.items()}
