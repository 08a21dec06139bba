"""Bringing a stored state up to the present format version. Every file and every pickle passes through here."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3buf.codecs.contract import FormatError

VERSION = 3


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """In version 1, one codec served every key, a buffer's size was that of its arrays, and envs kept in step."""
    if "fields" not in state:
        return state
    fields = dict(state["fields"])
    fields["compression_method"], fields["dtypes"] = fields.pop("codec"), {"elem_type": fields.pop("elem_type")}
    if "rewards" in state:
        state = {**state, **dict(zip(("buffer_size", "n_envs"), state["rewards"].shape, strict=True))}
    elif state["kind"] == "CompressedRolloutBuffer":
        state = {**state, "shape": [state["attributes"][name] for name in ("buffer_size", "n_envs")]}
    elif state["kind"] == "TrajectoryBuffer":
        added = np.full(state["ends"].shape[1], operator.index(state["added"]), np.int64)
        state = {**state, "added": added, "end_fields": None}
    if "n_sampled_goal" in state:
        state = {**state, "her_ratio": 1 - 1.0 / (state["n_sampled_goal"] + 1)}
    return {**state, "fields": fields}


# For each earlier version, what turns its states into those of the next. A step leaves its argument as it was.
_STEPS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {
    1: _from_version_1,
    2: lambda state: state,  # version 3 changed only how a file holds arrays
}


def check_version(state: Any) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if type(version) is not int or version < 1:
        raise FormatError(f"this is not sb3buf data: its format version is {version!r}")
    if version > VERSION:
        raise FormatError(f"this has format version {version}, and this sb3buf reads up to {VERSION}: upgrade sb3buf")


def upgrade(state: Any) -> dict[str, Any]:
    check_version(state)
    for version in range(state["version"], VERSION):
        state = {**_STEPS[version](state), "version": version + 1}
    if state.get("kind") == "TrajectoryBuffer" and "cuts" not in state:  # up to release 0.3.0, every end was alike
        state = {**state, "cuts": np.zeros(state["ends"].shape, np.bool_)}
    return state
