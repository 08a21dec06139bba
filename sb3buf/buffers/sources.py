"""Reading arrays of steps a piece at a time, so that they are never held whole."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.names import ROLES, role_of
from sb3buf.buffers.nests import children, flatten, unflatten
from sb3buf.storage.fields import Row, subscripts
from sb3buf.storage.inputs import as_numbers, as_sliceable


class Arrays:
    """A nest of arrays of (steps, envs, ...), or of (steps, ...) for a lone env."""

    def __init__(self, nest: Any, env_axis: bool) -> None:
        self._leaves = {
            key: _as_array(leaf, "arrays" + subscripts(key), env_axis) for key, leaf in flatten(nest).items()
        }
        axes, wanted = (2, "(steps, envs)") if env_axis else (1, "steps")
        shapes = {"arrays" + subscripts(key): tuple(it.shape) for key, it in self._leaves.items()}
        lead = next(iter(shapes.values()), ())[:axes]
        if len(lead) < axes or 0 in lead or any(shape[:axes] != lead for shape in shapes.values()):
            found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items()) or "there are none"
            hint = "; for arrays without an env axis, pass env_axis=False" * env_axis
            if len(lengths := {it[0] for it in shapes.values() if it}) == 2 and max(lengths) - min(lengths) == 1:
                hint += "; for an episode with one more observation than actions, use from_episodes"
            raise ValueError(f"the arrays must all begin with the same {wanted}, at least 1, but {found}{hint}")
        self._lead = lead
        self.steps = lead[0]
        self.envs = math.prod(lead[1:])
        self.items = {key: (tuple(leaf.shape[axes:]), leaf.dtype) for key, leaf in self._leaves.items()}
        examples = {key: np.zeros(*item) for key, item in self.items.items()}
        self.example = unflatten(examples, nest)
        self.step_bytes = self.envs * sum(example.nbytes for example in examples.values())

    def read(self, start: int, stop: int, keys: Iterable[Any]) -> Row:
        """Some fields of some steps, as (steps × envs, *item)."""
        count = (stop - start) * self.envs
        return {key: np.asarray(self._leaves[key][start:stop]).reshape(count, *self.items[key][0]) for key in keys}

    def numbers(self, given: ArrayLike, name: str) -> np.ndarray:
        """An argument that has a number for each step, as (steps, envs)."""
        numbers = as_numbers(given, name)
        if numbers.shape not in (self._lead, (*self._lead, 1)):
            raise ValueError(f"{name} has shape {numbers.shape}, but {self._lead} is expected")
        return numbers.reshape(self.steps, self.envs)


def _as_array(leaf: Any, name: str, env_axis: bool) -> Any:
    if hasattr(leaf, "to_numpy"):  # a table's column
        leaf = np.asarray(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:  # it may hold an array for each step
        leaf = leaf.tolist()
    try:
        return as_sliceable(leaf, name, env_axis)
    except ValueError as error:
        advice = "To leave a field out, pick the others, as in {name: arrays[name] for name in names}"
        raise ValueError(f"{error}. {advice}") from None


class _Rows:
    """Some rows of an array, which stays unread until they are sliced."""

    def __init__(self, array: Any, start: int, count: int) -> None:
        self._array, self._start, self.shape, self.dtype = array, start, (count, *array.shape[1:]), array.dtype

    def __getitem__(self, steps: slice) -> Any:
        return self._array[self._start + steps.start : self._start + steps.stop]


def episode_arrays(episode: Any) -> Arrays:
    """One episode, with a row for each step in every field. See ``TrajectoryBuffer.from_episodes``."""
    branches = children(episode)
    if branches is None or type(episode) is tuple:
        raise TypeError(f"an episode must be a dict, a group or a dataclass of arrays, not a {type(episode).__name__}")
    parts = {
        name: {key: _as_array(it, subscripts(name) + subscripts(key), False) for key, it in flatten(branch).items()}
        for name, branch in branches.items()
        if branch is not None
    }
    shapes = [(name, tuple(leaf.shape)) for name, leaves in parts.items() for leaf in leaves.values() if leaf.shape]
    steps = min((shape[0] for _, shape in shapes), default=0)
    _check_extra_rows(shapes, steps)

    def fitted(array: Any, start: int) -> Any:
        if not array.shape:  # a flag says how the episode ended; a number, such as an id, holds for all of it
            value = np.asarray(array[()])
            return value & (np.arange(steps) == steps - 1) if value.dtype == np.bool_ else np.full(steps, value)
        return _Rows(array, start, steps) if array.shape[0] == steps + 1 else array

    nest = {}
    for name, leaves in parts.items():
        longer = [tuple(it.shape[:1]) == (steps + 1,) for it in leaves.values()]
        if any(longer) and (not all(longer) or f"next_{name}" in parts):
            fault = f"'next_{name}' is there already" if all(longer) else "not in all of its arrays"
            raise ValueError(f"{name!r} has {steps + 1} rows for {steps} steps, but {fault}")
        for start, new_name in enumerate([name, f"next_{name}"][: bool(leaves) + any(longer)]):
            nest[new_name] = unflatten({key: fitted(it, start) for key, it in leaves.items()}, branches[name])
    return Arrays(nest, env_axis=False)


def _check_extra_rows(shapes: list[tuple[Any, tuple[int, ...]]], steps: int) -> None:
    """A field may be longer because it ends with the final observation, but also because a video has lost a frame."""
    longer = {name: role_of(str(name)) for name, shape in shapes if shape[0] == steps + 1}
    shorter = {name: role_of(str(name)) for name, shape in shapes if shape[0] == steps}
    not_observations = ROLES.keys() - {"observation"}
    counts_steps = not_observations & set(shorter.values()) or any(shape == (steps,) for _, shape in shapes)
    is_explained = counts_steps or "observation" in longer.values()
    if longer and (not_observations & set(longer.values()) or not is_explained):
        raise ValueError(
            f"{list(longer)} have {steps + 1} rows, but {list(shorter)} have {steps}. Only an observation may have one "
            "row more than the actions. Trim the others, or give an observation x as the two fields x and next_x"
        )
