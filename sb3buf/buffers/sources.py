"""Arrays of steps that a user has already. They are read a piece at a time, and so are never held whole."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.names import role_of
from sb3buf.buffers.nests import Nest, children, flatten, unflatten
from sb3buf.buffers.ring import Flags
from sb3buf.storage.inputs import as_numbers, as_sliceable
from sb3buf.storage.keys import Key, Row, Shape, subscripts

Sliceable: TypeAlias = Any  # anything with NumPy's shape, dtype and slicing, such as a dataset of h5py


class Source:
    """A nest of arrays of (steps, envs, ...), or of (steps, ...) for a lone env.

    :ivar example: a nest like one step of one env.
    """

    def __init__(self, nest: Nest, env_axis: bool) -> None:
        self._arrays = _sliceable_leaves(nest, "arrays", env_axis)
        axes = 2 if env_axis else 1
        leads = {tuple(array.shape[:axes]) for array in self._arrays.values()}
        self._lead: Shape = min(leads, default=())
        if len(leads) != 1 or len(self._lead) < axes or 0 in self._lead:
            found = [f"arrays{subscripts(key)} has shape {array.shape}" for key, array in self._arrays.items()]
            raise ValueError(
                f"the arrays must all begin with the same steps, at least 1, but {', '.join(found) or 'there are none'}"
                ". An axis of envs must come next, unless env_axis=False. For an episode with one more observation "
                "than actions, use from_episodes"
            )
        self.steps = self._lead[0]
        self.envs = math.prod(self._lead[1:])
        self._examples = {key: np.zeros(array.shape[axes:], array.dtype) for key, array in self._arrays.items()}
        self.example = unflatten(self._examples, nest)

    def read(self, steps: slice) -> Row:
        """Some steps, as (steps × envs, *item) by key."""
        count = (steps.stop - steps.start) * self.envs
        items = {}
        for key, array in self._arrays.items():
            items[key] = np.asarray(array[steps]).reshape(count, *self._examples[key].shape)
        return items

    def stated_ends(self, done: ArrayLike | None, first: ArrayLike | None) -> Flags:
        """The (steps, envs) flags of the steps that end an episode by these arguments of ``from_arrays``."""
        ends = np.zeros((self.steps, self.envs), np.bool_)
        if done is not None:
            ends |= self._for_each_step(done, "done") != 0
        if first is not None:
            starts = self._for_each_step(first, "first")
            if not np.isin(starts, (0, 1)).all():
                raise ValueError(
                    "first must be flags; from episodes' numbers, np.diff(numbers, axis=0, prepend=-1) != 0"
                )
            ends[:-1] |= starts[1:] != 0
            ends[-1] = True
        return ends

    def _for_each_step(self, given: ArrayLike, name: str) -> np.ndarray:
        numbers = as_numbers(given, name)
        if numbers.shape not in (self._lead, (*self._lead, 1)):
            raise ValueError(f"{name} has shape {numbers.shape}, but {self._lead} is expected")
        return numbers.reshape(self.steps, self.envs)


def _sliceable_leaves(nest: Nest, name: str, env_axis: bool) -> dict[Key, Sliceable]:
    """The arrays of a nest by key, unread where they can be read in pieces."""
    arrays = {}
    for key, leaf in flatten(nest).items():
        if hasattr(leaf, "to_numpy"):  # a table's column
            leaf = np.asarray(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:  # it may hold an array for each step
            leaf = leaf.tolist()
        try:
            arrays[key] = as_sliceable(leaf, name + subscripts(key), env_axis)
        except ValueError as error:
            raise ValueError(
                f"{error}. To leave a field out, pick the others, as in {{name: arrays[name] for name in names}}"
            ) from None
    return arrays


def episode_source(episode: Nest) -> Source:
    """One episode, with a row for each step in every field. See ``TrajectoryBuffer.from_episodes``."""
    branches = children(episode)
    if branches is None or type(episode) is tuple:
        raise TypeError(f"an episode must be a dict, a group or a dataclass of arrays, not a {type(episode).__name__}")
    parts = {}
    shapes = []
    for name, branch in branches.items():
        if branch is not None and flatten(branch):
            parts[name] = _sliceable_leaves(branch, subscripts(name), env_axis=False)
            shapes += [(name, array.shape) for array in parts[name].values() if array.shape]
    steps = min((shape[0] for _, shape in shapes), default=0)
    _check_extra_rows(shapes, steps)

    nest = {}
    for name, arrays in parts.items():
        nest[name] = unflatten({key: _fitted(array, steps) for key, array in arrays.items()}, branches[name])
        are_longer = [array.shape[:1] == (steps + 1,) for array in arrays.values()]
        if not any(are_longer):
            continue
        if not all(are_longer):
            raise ValueError(f"{name!r} has {steps + 1} rows for {steps} steps, but not in all of its arrays")
        if f"next_{name}" in parts:
            raise ValueError(f"{name!r} has {steps + 1} rows for {steps} steps, but 'next_{name}' is there already")
        nest[f"next_{name}"] = unflatten({key: _Rows(array, 1) for key, array in arrays.items()}, branches[name])
    return Source(nest, env_axis=False)


def _fitted(array: Sliceable, steps: int) -> Sliceable:
    """An array of an episode, with a row for each step."""
    if not array.shape:
        # A flag says how the episode ended. A number, such as an id, holds for all of it.
        values = np.full(steps, array[()])
        if values.dtype == np.bool_:
            values[:-1] = False
        return values
    if array.shape[0] == steps + 1:
        return _Rows(array, 0)
    return array


class _Rows:
    """All rows of an array but one, from row 0 or from row 1. The array stays unread until they are sliced."""

    def __init__(self, array: Sliceable, start: int) -> None:
        self._array = array
        self._start = start
        self.shape = (array.shape[0] - 1, *array.shape[1:])
        self.dtype = array.dtype

    def __getitem__(self, steps: slice) -> Sliceable:
        return self._array[self._start + steps.start : self._start + steps.stop]


def _check_extra_rows(shapes: list[tuple[str, Shape]], steps: int) -> None:
    """A field may be longer because it ends with the final observation, but also because a video has lost a frame."""
    longer = {name: role_of(str(name)) for name, shape in shapes if shape[0] == steps + 1}
    shorter = {name: role_of(str(name)) for name, shape in shapes if shape[0] == steps}
    may_be_observations = {"observation", None}
    # Something must show that the shorter fields count the steps: a role, or one number for each step.
    is_explained = (
        "observation" in longer.values()
        or not may_be_observations.issuperset(shorter.values())
        or any(shape == (steps,) for _, shape in shapes)
    )
    if longer and not (is_explained and may_be_observations.issuperset(longer.values())):
        raise ValueError(
            f"{list(longer)} have {steps + 1} rows, but {list(shorter)} have {steps}. Only an observation may have one "
            "row more than the actions. Trim the others, or give an observation x as the two fields x and next_x"
        )
