"""Doom's screen, raw labels and class mask, through time."""

from collections.abc import Sequence

import numpy as np

from sb3buf.envs import CLASS_NAMES, DoomView
from sb3buf.lab._capture import check_views
from sb3buf.lab._colours import CLASS_COLOURS, LABEL_COLOURS, class_legend
from sb3buf.lab._panel import Panel, View, number, player
from sb3buf.lab._sheet import Cell, draw_cells, lines_for
from sb3buf.lab._style import png

_FEWEST_LINES = 4


def scrubber(views: Sequence[DoomView]) -> Panel:
    """A time slider and a play button over what :func:`capture` or ``DoomEnv.view`` gave."""
    check_views(views)
    lines = max(_FEWEST_LINES, *(lines_for(len(np.unique(it.mask))) for it in views))

    def view(step: int) -> View:
        if not 0 <= step < len(views):
            raise ValueError(f"step must be from 0 to {len(views) - 1}, not {step}")
        screen, labels, mask, objects = views[step]
        names = dict(enumerate(CLASS_NAMES[:2])) | objects
        raw = {f"{value} {names.get(value, '?')}": LABEL_COLOURS[value] for value in np.unique(labels).tolist()}
        cells = [
            Cell(f"Screen at step {step}", screen),
            Cell("Raw labels", LABEL_COLOURS[labels], raw),
            Cell("Class mask", CLASS_COLOURS[mask], class_legend(mask, CLASS_NAMES)),
        ]
        return View(png(draw_cells(cells, lines)))

    step = number("step", len(views) - 1)
    return Panel(view, {"step": step}, [player(step)])
