"""Finding out, as a store does, whether the items of a source are stacks of frames."""

import numpy as np

from sb3buf.codecs.layout import Layout, detect
from sb3buf.lab._colours import Painter
from sb3buf.lab._frames import Frames

_PLACES, _STEPS = 5, 4


def layout_of(frames: Frames) -> Layout:
    return detect(_glimpses(frames), Layout.unstacked(frames.shape))


def painter_of(frames: Frames) -> Painter:
    # Rows that scroll can pass for a stack, and should still be drawn whole.
    layout = layout_of(frames) if len(frames.shape) > 2 else Layout.unstacked(frames.shape)
    return Painter([item for place in _glimpses(frames) for item in place], layout, frames.class_names)


def _glimpses(frames: Frames) -> np.ndarray:
    """(places, steps, *shape): a few steps in a row, at places throughout the first env."""
    steps = min(_STEPS, frames.steps)
    starts = np.unique(np.linspace(0, frames.steps - steps, _PLACES, dtype=int))
    return np.stack([frames.read(start + np.arange(steps))[:, 0].copy() for start in starts])
