"""Reading each field at its own offsets from a step, such as two images before it and sixteen actions from it on."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.nests import children, descend, flatten, unflatten
from sb3buf.buffers.samplers import Ring
from sb3buf.storage.fields import Row, label

Gather = Callable[[np.ndarray, Collection[Any]], Row]  # the items of some keys at some slots, as (*slots.shape, ...)


class Offsets:
    """A checked request: for each name, the field or the nest of fields that it stands for, and its offsets."""

    def __init__(self, space: spaces.Space, offsets: Mapping[str, Any]) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise ValueError(f"offsets must be a dict such as {{'action': range(16)}}, not {offsets!r:.80}")
        nodes = list(_nodes(space)) or [(None, space)]
        self._parts: dict[str, tuple[Any, Any, np.ndarray]] = {}
        for name, steps in offsets.items():
            found = [(key, node) for key, node in nodes if label(key) == name]
            if len(found) != 1:
                count = "more than one" if found else "none"
                raise ValueError(f"offsets names {name!r}, which is {count} of {[label(key) for key, _ in nodes]}")
            if f"{name}_is_pad" in offsets:
                raise ValueError(f"the field '{name}_is_pad' has the name of the mask of {name!r}, so ask for only one")
            self._parts[name] = (*found[0], _checked(steps, name))
        self._reach = max(int(np.abs(steps).max()) for *_, steps in self._parts.values())

    def read(
        self, ring: Ring, places: np.ndarray, gather: Gather, as_mask: Callable[[np.ndarray], Any]
    ) -> dict[str, Any]:
        """Each name as (*places.shape, offsets, ...), and its mask. Hold the lock."""
        indices = ring.indices(places)
        before, after = (it[..., None] for it in ring.room(indices, self._reach))
        batch = {}
        for name, (key, node, steps) in self._parts.items():
            within = np.minimum(np.maximum(steps, -before), after)
            slots = ring.slots(indices[..., None] + within * ring.envs)
            batch[name] = unflatten(gather(slots, flatten(node, key=key)), node, key)
            batch[f"{name}_is_pad"] = as_mask(within != steps)
        return batch


def _nodes(nest: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    """Every branch and leaf below the root, with its key."""
    for name, child in (children(nest) or {}).items():
        yield descend(key, name), child
        yield from _nodes(child, descend(key, name))


def _checked(steps: Any, name: str) -> np.ndarray:
    array = np.asarray(steps)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(f"the offsets of {name!r} must be one or more whole steps, as in [-1, 0], not {steps!r:.80}")
    return np.clip(array.astype(float), -(2**53), 2**53).astype(
        np.int64
    )  # no episode is as long, and nothing overflows
