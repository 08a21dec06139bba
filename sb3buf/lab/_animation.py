"""Play that moves on the page without a kernel."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from sb3buf.envs import DoomView
from sb3buf.extras import require
from sb3buf.lab._colours import CLASS_COLOURS

_FRAME_MILLISECONDS = 150
_GAP = 8
_SHOWN_WIDTH = 780


def animate(views: Sequence[DoomView]) -> Any:
    """The screen and the class mask of what :func:`capture` gave, as an IPython image. ``data`` is the file.

    It is an animated PNG, because some notebook viewers show no GIF.
    """
    if not len(views) or not all(isinstance(view, DoomView) for view in views):
        raise ValueError("views must be a list of at least one DoomView, such as capture() gives")
    gap = np.full((len(views[0].mask), _GAP, 3), 255, np.uint8)
    pictures = [np.hstack([view.screen, gap, CLASS_COLOURS[view.mask]]) for view in views]
    strip = Image.fromarray(np.vstack(pictures)).quantize(method=Image.Quantize.MAXCOVERAGE)  # one palette for all
    height = strip.height // len(views)
    first, *others = (strip.crop((0, top, strip.width, top + height)) for top in range(0, strip.height, height))
    file = io.BytesIO()
    first.save(file, "PNG", save_all=True, append_images=others, duration=_FRAME_MILLISECONDS)
    alt = "The game's screen, and the class mask that the agent sees"
    return require("IPython.display", "notebooks").Image(file.getvalue(), width=_SHOWN_WIDTH, alt=alt)
