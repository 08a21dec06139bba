"""Reading steps a piece at a time, from arrays or from a recording, so that neither is ever held whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.samplers import Ring
from sb3buf.storage.fields import Fields, Row, subscripts, take_slots
from sb3buf.storage.inputs import as_sliceable, piece_length


class Piece(NamedTuple):
    present: np.ndarray  # (steps, envs) flags
    items: Row  # (n, *item), in the order of the flags that are true
    ends: np.ndarray | None  # (n,), or None where the end fields decide


class Arrays:
    """A nest of arrays of (steps, envs, ...), or of (steps, ...) for a lone env."""

    def __init__(self, nest: Any, env_axis: bool, done: Any) -> None:
        self._leaves = {
            key: as_sliceable(it, "arrays" + subscripts(key), env_axis) for key, it in flatten(nest).items()
        }
        self._done = None if done is None else as_sliceable(done, "done")
        axes, wanted = (2, "(steps, envs)") if env_axis else (1, "steps")
        shapes = {"arrays" + subscripts(key): tuple(it.shape) for key, it in self._leaves.items()}
        lead = next(iter(shapes.values()), ())[:axes]
        if len(lead) < axes or 0 in lead or any(shape[:axes] != lead for shape in shapes.values()):
            found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items()) or "there are none"
            hint = "; for arrays without an env axis, pass env_axis=False" * env_axis
            raise ValueError(f"the arrays must all begin with the same {wanted}, at least 1, but {found}{hint}")
        if self._done is not None and tuple(self._done.shape) not in (lead, (*lead, 1)):
            raise ValueError(f"done has shape {self._done.shape}, but {lead} is expected")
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
            yield Piece(present, items, None if self._done is None else np.ravel(self._done[steps]) != 0)


def recorded_pieces(fields: Fields, ring: Ring, envs: range, into: Fields) -> Iterator[Piece]:
    """The steps that some envs of a recording hold, oldest first. Hold its lock."""
    length = min(piece_length(fields.item_bytes * len(envs)), into.rows)
    for start in range(0, ring.longest, length):
        steps = np.arange(start, min(start + length, ring.longest))[:, None]
        present = steps < ring.held[envs]
        slots = ring.slots(ring.indices((steps * ring.envs + envs)[present]))
        items = {key: take_slots(array, slots) for key, array in fields.arrays[0].items()}
        yield Piece(present, items, ring.ends.take(slots))
