"""Reading each field at its own offsets from a step, such as two images before it and sixteen actions from it on."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.nests import Nest, children, descend
from sb3buf.buffers.ring import Indices, Ring
from sb3buf.storage.keys import Key, label

OffsetsByName = Mapping[str, Sequence[int]]

_FARTHEST = 2**53  # no episode is as long, and nothing overflows


class Offsets:
    """A checked request: for each name, the field or the nest of fields that it stands for, and its offsets.

    A dataset's pickle holds this object's attributes.
    """

    def __init__(self, space: spaces.Space, offsets: OffsetsByName) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise ValueError(f"offsets must be a dict such as {{'action': range(16)}}, not {offsets!r:.80}")
        parts = dict(_parts_below(space))
        if not parts:  # the step is a lone array
            parts[None] = space
        self._parts = {}
        self._reach = 0
        for name, given in offsets.items():
            keys = [key for key in parts if label(key) == name]
            if len(keys) != 1:
                count = "more than one" if keys else "none"
                raise ValueError(f"offsets names {name!r}, which is {count} of {[label(key) for key in parts]}")
            if f"{name}_is_pad" in offsets:
                raise ValueError(f"the field '{name}_is_pad' has the name of the mask of {name!r}, so ask for only one")
            steps = np.asarray(given)
            if steps.ndim != 1 or not steps.size or steps.dtype.kind not in "iu":
                raise ValueError(
                    f"the offsets of {name!r} must be one or more whole steps, as in [-1, 0], not {given!r:.80}"
                )
            steps = steps.astype(float).clip(-_FARTHEST, _FARTHEST).astype(np.int64)
            self._parts[name] = keys[0], parts[keys[0]], steps
            self._reach = max(self._reach, int(np.abs(steps).max()))

    def read(self, ring: Ring, indices: Indices, gather: Callable, as_mask: Callable) -> dict[str, Nest]:
        """Each name as (*indices.shape, offsets, ...), and its mask. Hold the lock.

        :param gather: takes indices, a part of the space and its key, and gives that part of those steps.
        :param as_mask: turns a mask into the kind of array that ``gather`` gives.
        """
        indices = indices[..., None]
        before, after = ring.room(indices, self._reach)
        batch = {}
        for name, (key, space, steps) in self._parts.items():
            within_episode = np.minimum(np.maximum(steps, -before), after)
            batch[name] = gather(indices + within_episode * ring.envs, space, key)
            batch[f"{name}_is_pad"] = as_mask(within_episode != steps)
        return batch


def _parts_below(space: Nest, key: Key = None) -> Iterator[tuple[Key, Nest]]:
    """Every branch and leaf of a space, with its key."""
    branches = children(space)
    if branches is not None:
        for name, branch in branches.items():
            yield descend(key, name), branch
            yield from _parts_below(branch, descend(key, name))
