"""Where a recording's own data says that an episode does not go on, although it was stored as going on.

Each function gives flags of (steps, envs), which are true for the step before such a break. Hold the lock.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sb3buf.buffers.names import LIKELY_ENDS, ROLES, EndFields, last_name, marks_start, next_step_keys
from sb3buf.buffers.samplers import Ring, WindowSampler
from sb3buf.storage.fields import Fields, label, take_slots
from sb3buf.storage.inputs import piece_length


def before_marked_start(fields: Fields, ring: Ring, key: Any) -> np.ndarray:
    flags, array = np.zeros((ring.longest, ring.envs), np.bool_), fields.arrays[0][key]
    for places, slots, following in _pairs(ring, array):
        flags.put(places, marks_start(key, take_slots(array, slots), take_slots(array, following)))
    return flags


def not_followed(ring: Ring, pairs: Iterable[tuple[Any, Any]]) -> np.ndarray:
    """Given arrays like ``obs`` and ``next_obs``, where the second is not the first one of the following step."""
    flags = np.zeros(ring.longest * ring.envs, np.bool_)
    for leader, follower in pairs:
        for places, slots, following in _pairs(ring, leader):
            said, came = take_slots(follower, slots), take_slots(leader, following)
            if said.shape == came.shape:
                differs = said.astype(came.dtype, copy=False) != came
                if came.dtype.kind in "fc":
                    differs &= ~(np.isnan(said) & np.isnan(came))
                flags[places] |= differs.reshape(len(places), -1).any(axis=1)
    return flags.reshape(ring.longest, ring.envs)


def doubts(fields: Fields, ring: Ring, end_fields: EndFields) -> Iterator[str]:
    """What speaks against the episodes of arrays that have just been read."""
    goes_on, arrays = ~ring.in_order(ring.ends), fields.arrays[0]
    for key in end_fields.start_marks:
        if (found := goes_on & before_marked_start(fields, ring, key)).any():
            yield (
                f"{label(key)!r} begins an episode {where(found)}, but none ends there. Pass flags that begin "
                "episodes as first=; for the episodes' numbers, that is np.diff(numbers, axis=0, prepend=-1) != 0"
            )
            return  # which would explain the rest
    for key, leader in next_step_keys(fields.items).items():
        if end_fields.names == [] or last_name(label(leader)) in (*LIKELY_ENDS, *ROLES["reward"]):
            continue
        if (found := goes_on & not_followed(ring, [(arrays[leader], arrays[key])])).any():
            yield (
                f"{label(key)!r} is not the {label(leader)!r} that comes {where(found)}, though the episode goes on. "
                "An episode's end is not marked, the steps are out of order, or the axes are not (steps, envs)"
            )
            return


def where(flags: np.ndarray) -> str:
    (step, env), count = np.argwhere(flags)[0], int(np.count_nonzero(flags))
    return f"after step {step} of env {env}" + f" (and in {count - 1:,} more places)" * (count > 1)


def _pairs(ring: Ring, array: Any) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The steps that another follows, a piece at a time: their places, their slots, and the slots that follow."""
    places = WindowSampler.every(ring, 2, cross_episodes=True)
    length = piece_length(3 * array.size // ring.ends.size * array.dtype.itemsize)
    for start in range(0, len(places), length):
        slots = ring.slots(ring.indices(piece := places[start : start + length], 2))
        yield piece, slots[:, 0].copy(), slots[:, 1].copy()
