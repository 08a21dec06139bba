"""The ideas behind the codecs, drawn on a frame."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.nests import flatten
from sb3buf.lab._colours import BLUE, INK, ORANGE, YELLOW, Legend, Painter, as_planes, faded, rgb, to_rgb
from sb3buf.lab._frames import Indexed
from sb3buf.lab._style import Chart, styled
from sb3buf.storage.inputs import as_numbers

_NEAR = 2
_TILE = 4
_LEGEND_LETTERS = 130  # that fit in a row
_MARK_LETTERS = 5


@styled
def draw_runs(frame: ArrayLike, row: int | None = None, *, class_names: Sequence[str] = ()) -> Chart:
    """A frame with the start of each run marked, and the values along one row (by default the busiest).

    :param class_names: what each value of a mask stands for, for the legend.
    """
    plane = _plane(frame)
    starts = _starts(plane.reshape(1, -1)).reshape(plane.shape)
    starts[0, 0] = True
    row = int(starts.sum(axis=1).argmax()) if row is None else row
    if not 0 <= row < len(plane):
        raise ValueError(f"row must be from 0 to {len(plane) - 1}, not {row}")
    chart = Chart(10, 3.4)
    left, right = chart.subplots(1, 2, width_ratios=[6, 5])
    pixels = to_rgb(plane)
    if pixels.mean() < 128:  # black marks would not show
        pixels = faded(pixels)
    pixels[starts] = rgb(INK)
    show(left, pixels, f"{starts.sum():,} runs in {plane.size:,} pixels (starts in black)")
    left.axhline(row, color=BLUE, linestyle="--", linewidth=1)
    right.stairs(plane[row].real.astype(float), baseline=None, linewidth=1.5)
    right.set(title=f"Row {row} (dashed): {_starts(plane)[row].sum() + 1} runs", xlabel="x (pixels)", ylabel="Value")
    _add_legend(chart, Painter([plane], names=class_names).legend(plane))
    return chart


@styled
def draw_row_above(frame: ArrayLike) -> Chart:
    """Each boundary between runs, by how far it lies from the end of a run of the same value in the row above."""
    plane = _plane(frame)
    starts = _starts(plane)
    distance = np.full(plane.shape, _NEAR + 1)
    for y, x in np.argwhere(starts[1:]) + np.array([1, 0]):
        above = np.flatnonzero(starts[y - 1])
        above = above[plane[y - 1, above - 1] == plane[y, x - 1]]
        distance[y, x] = np.abs(above - x).min(initial=_NEAR + 1)
    kinds = {
        "straight below": (starts & (distance == 0), BLUE),
        f"within {_NEAR} pixels": (starts & (distance > 0) & (distance <= _NEAR), ORANGE),
        "further, or new": (starts & (distance > _NEAR), INK),
    }
    pixels = faded(to_rgb(plane))
    for where, colour in kinds.values():
        pixels[where] = rgb(colour)
    chart = Chart(10, 3.4)
    left, right = chart.subplots(1, 2, width_ratios=[3, 2])
    show(left, pixels, "Where runs end")
    counts = [int(where.sum()) for where, _ in kinds.values()]
    right.bar_label(right.bar(list(kinds), counts, color=[colour for _, colour in kinds.values()]))
    right.set(xlabel="Against the row above", ylabel="Run ends (count)", ylim=(0, 1.12 * max(*counts, 1)))
    right.tick_params(axis="x", labelsize=9)
    return chart


@styled
def draw_changes(previous: ArrayLike, frame: ArrayLike, *, class_names: Sequence[str] = ()) -> Chart:
    """Two frames, and the 4×4 tiles (yellow) and pixels (black) in which they differ.

    :param class_names: what each value of a mask stands for, for the legend.
    """
    before, after = as_planes(previous := _image(previous)), as_planes(frame := _image(frame))
    if before.shape != after.shape:
        raise ValueError(f"the frames must have one shape, not {np.shape(previous)} and {np.shape(frame)}")
    changed = ((before != after) & ((before == before) | (after == after))).any(axis=0)  # NaN stays NaN
    tiles = changed
    for axis, length in enumerate(changed.shape):
        tiles = np.logical_or.reduceat(tiles, np.arange(0, length, _TILE), axis)
    paint = Painter([previous, frame], names=class_names)
    pixels = faded(paint(frame))
    pixels[tiles.repeat(_TILE, 0).repeat(_TILE, 1)[: len(changed), : changed.shape[1]]] = rgb(YELLOW)
    pixels[changed] = rgb(INK)
    chart = Chart(10.5, 2.7, layout="compressed")
    first, second, third = chart.subplots(1, 3, sharey=True)
    show(first, paint(previous), "The previous frame")
    show(second, paint(frame), "This frame")
    show(third, pixels, f"{tiles.sum():,} of {tiles.size:,} tiles changed")
    for axes in (second, third):
        axes.set_ylabel("")
    _add_legend(chart, paint.legend(previous, frame))
    return chart


def show(axes: Any, pixels: np.ndarray, title: str) -> None:
    axes.imshow(pixels)
    axes.set(title=title, xlabel="x (pixels)", ylabel="y (pixels)")


def _add_legend(chart: Chart, legend: Legend) -> None:
    if legend:
        marks = [chart.axes[0].plot([], [], "s", color=colour / 255)[0] for colour in legend.values()]
        columns = max(_LEGEND_LETTERS // (max(map(len, legend)) + _MARK_LETTERS), 1)
        look = {"ncols": columns, "fontsize": 9, "handletextpad": 0, "columnspacing": 0.8}
        above, engine = chart.get_figheight(), cast(Any, chart.get_layout_engine())
        chart.set_figheight(height := round(above + 0.1 + 0.2 * math.ceil(len(legend) / columns), 1))
        engine.set(rect=(0, 1 - above / height, 1, above / height))
        chart.legend(marks, list(legend), loc="lower left", **look)


def _image(frame: ArrayLike) -> np.ndarray:
    """Of a Dict observation, the largest array."""
    arrays = flatten(frame).values() if isinstance(frame, Mapping) and frame else [frame]
    values = max((as_numbers(it, "frame") for it in arrays), key=np.size)
    if not values.size or not 2 <= values.ndim <= 3:
        raise ValueError(f"a frame is (height, width), with or without a channel axis, not shape {values.shape}")
    return frame if isinstance(frame, Indexed) else values


def _plane(frame: ArrayLike) -> np.ndarray:
    planes = as_planes(frame := _image(frame))
    if len(planes) > 1:
        raise ValueError(f"this draws one channel, and a frame of shape {np.shape(frame)} has {len(planes)}")
    return planes[0]


def _starts(rows: np.ndarray) -> np.ndarray:
    """Where a value differs from the one to its left."""
    return np.pad(rows[:, 1:] != rows[:, :-1], [(0, 0), (1, 0)])
