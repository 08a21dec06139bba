"""The views of a game of Doom, and the space of an observation that has some of them as its channels."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from sb3buf.envs._classes import CLASS_NAMES

Views = str | Sequence[str]  # the name of a view, or the names of several

# For each view, the largest value of each of its channels.
_HIGHEST = {"rgb": [255, 255, 255], "mask": [len(CLASS_NAMES) - 1], "depth": [255]}
VIEWS = tuple(_HIGHEST)


def view_names(views: Views) -> tuple[str, ...]:
    """The names in order, checked."""
    names = tuple(views) if isinstance(views, list | tuple) else (views,)
    if not names or not all(name in VIEWS and names.count(name) == 1 for name in names):
        raise ValueError(f"observation must be one of {VIEWS}, or a tuple of distinct ones, not {views!r}")
    return names


def views_space(views: Views, height: int, width: int) -> spaces.Box:
    """The space of some views, channels first.

    Each channel has its own upper bound. So with a mask among them, SB3 sees no image, and divides nothing by 255.
    """
    names = view_names(views)
    highest = np.concatenate([_HIGHEST[name] for name in names])
    high = np.tile(highest.reshape(-1, 1, 1), (1, height, width))
    space = spaces.Box(0, high, dtype=np.uint8)
    if "mask" in names:
        space.class_names = CLASS_NAMES  # type: ignore[attr-defined]  # for the lab's legends
    return space
