"""Reading steps a piece at a time, from arrays or from a recording, so that neither is ever held whole."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3buf.buffers.nests import children, flatten, unflatten
from sb3buf.buffers.samplers import Ring
from sb3buf.storage.fields import Fields, Row, subscripts, take_slots
from sb3buf.storage.inputs import as_numbers, as_sliceable, piece_length


class Piece(NamedTuple):
    present: np.ndarray  # (steps, envs) flags
    items: Row  # (n, *item), in the order of the flags that are true
    ends: np.ndarray | None  # (n,), or None where the end fields decide
    cuts: np.ndarray | None = None  # (n,) further ends, which lie before the starts that were given


class Arrays:
    """A nest of arrays of (steps, envs, ...), or of (steps, ...) for a lone env."""

    def __init__(self, nest: Any, env_axis: bool, done: Any = None, first: Any = None) -> None:
        self._leaves = {
            key: as_sliceable(it, "arrays" + subscripts(key), env_axis) for key, it in flatten(nest).items()
        }
        self._done = None if done is None else as_sliceable(done, "done")
        self._first = None if first is None else as_numbers(first, "first")
        axes, wanted = (2, "(steps, envs)") if env_axis else (1, "steps")
        shapes = {"arrays" + subscripts(key): tuple(it.shape) for key, it in self._leaves.items()}
        lead = next(iter(shapes.values()), ())[:axes]
        if len(lead) < axes or 0 in lead or any(shape[:axes] != lead for shape in shapes.values()):
            found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items()) or "there are none"
            hint = "; for arrays without an env axis, pass env_axis=False" * env_axis
            if len(lengths := {it[0] for it in shapes.values() if it}) == 2 and max(lengths) - min(lengths) == 1:
                hint += "; for an episode with one more observation than actions, use from_episodes"
            raise ValueError(f"the arrays must all begin with the same {wanted}, at least 1, but {found}{hint}")
        for name, flags in {"done": self._done, "first": self._first}.items():
            if flags is not None and tuple(flags.shape) not in (lead, (*lead, 1)):
                raise ValueError(f"{name} has shape {flags.shape}, but {lead} is expected")
        if self._first is not None and not np.isin(self._first, (0, 1)).all():
            raise ValueError("first must be flags; from episodes' numbers, np.diff(numbers, axis=0, prepend=-1) != 0")
        self.steps, self.envs, self._axes = lead[0], lead[1] if env_axis else 1, axes
        self.example = unflatten({key: np.zeros(it.shape[axes:], it.dtype) for key, it in self._leaves.items()}, nest)

    def pieces(self, into: Fields) -> Iterator[Piece]:
        length = min(piece_length(into.item_bytes * self.envs), into.rows)
        for start in range(0, self.steps, length):
            steps = slice(start, min(start + length, self.steps))
            present = np.ones((steps.stop - start, self.envs), np.bool_)
            items = {
                key: np.asarray(array[steps]).reshape(present.size, *array.shape[self._axes :])
                for key, array in self._leaves.items()
            }
            ends, cuts = None if self._done is None else np.ravel(self._done[steps]) != 0, None
            if self._first is not None:
                following = self._first[start + 1 : steps.stop + 1].ravel() != 0
                cuts = np.pad(following, (0, present.size - len(following)), constant_values=True)
            yield Piece(present, items, ends, cuts)


class _Rows:
    """Some rows of an array, which stays unread until they are sliced."""

    def __init__(self, array: Any, start: int, count: int) -> None:
        self._array, self._start, self.shape, self.dtype = array, start, (count, *array.shape[1:]), array.dtype

    def __getitem__(self, steps: slice) -> Any:
        return self._array[self._start + steps.start : self._start + steps.stop]


def episode_arrays(episode: Any) -> Arrays:
    """One episode, with a row for each step in every field. See ``TrajectoryBuffer.from_episodes``."""
    if dataclasses.is_dataclass(episode):
        episode = {it.name: getattr(episode, it.name) for it in dataclasses.fields(episode)}
    if isinstance(episode, tuple) or (branches := children(episode)) is None:
        raise TypeError(f"an episode must be a dict, a group or a dataclass of arrays, not a {type(episode).__name__}")
    parts = {
        name: {key: as_sliceable(it, subscripts(name) + subscripts(key), False) for key, it in flatten(branch).items()}
        for name, branch in branches.items()
        if branch is not None
    }
    steps = min((it.shape[0] for leaves in parts.values() for it in leaves.values() if it.shape), default=0)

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
    return Arrays(nest, env_axis=False, first=np.arange(steps) == 0)


def recorded_pieces(fields: Fields, ring: Ring, envs: range, into: Fields) -> Iterator[Piece]:
    """The steps that some envs of a recording hold, oldest first. Hold its lock."""
    length = min(piece_length(fields.item_bytes * len(envs)), into.rows)
    for start in range(0, ring.longest, length):
        steps = np.arange(start, min(start + length, ring.longest))[:, None]
        present = steps < ring.held[envs]
        slots = ring.slots(ring.indices((steps * ring.envs + envs)[present]))
        items = {key: take_slots(array, slots) for key, array in fields.arrays[0].items()}
        yield Piece(present, items, ring.ends.take(slots))
