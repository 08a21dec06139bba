"""Frames, and the ideas behind the codecs drawn on them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.nests import flatten
from sb3buf.lab._colours import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    YELLOW,
    Legend,
    Painter,
    as_planes,
    faded,
    palette_of,
    rgb,
    to_rgb,
)
from sb3buf.lab._lazy_frames import Indexed
from sb3buf.lab._style import Chart, styled
from sb3buf.storage.inputs import as_numbers

_NEAR = 2
_TILE = 4
_LEGEND_LETTERS = 130  # that fit in a row
_MARK_LETTERS = 5

_MOST_COLUMNS = 8
_LEGEND_COLUMN, _LEGEND_LINE = 0.7, 0.2  # inches
_MOST_TILES = 400
_ERROR_RANGE = 32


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


@styled
def draw_frames(frames: Mapping[str, ArrayLike]) -> Chart:
    """Frames side by side under their names, eight to a row. A palette image has a legend of its ids."""
    named = _named(frames, "frames")
    pictures = {name: to_rgb(frame) for name, frame in named.items()}
    legends = {name: Painter([it]).legend(it) for name, it in named.items() if palette_of(it) is not None}
    columns, rows = min(len(pictures), _MOST_COLUMNS), math.ceil(len(pictures) / _MOST_COLUMNS)
    width = min(9 / columns, 3)
    height = min(max(width * len(it) / it.shape[1] for it in pictures.values()), 3)
    across = max(int(width / _LEGEND_COLUMN), 1)
    below = _LEGEND_LINE * math.ceil(max(map(len, legends.values()), default=0) / across)
    chart = Chart(columns * width, rows * (height + 0.35 + below))
    for place, (name, pixels) in enumerate(pictures.items(), 1):
        axes = chart.add_subplot(rows, columns, place)
        axes.imshow(pixels)
        axes.set_title(name, fontsize=9)
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
        if legend := legends.get(name):
            marks = [axes.plot([], [], "s", color=colour / 255, mec=GREY, mew=0.5)[0] for colour in legend.values()]
            look = {"ncols": across, "fontsize": 8, "handletextpad": 0, "columnspacing": 0.2, "borderpad": 0}
            axes.legend(marks, list(legend), loc="upper center", bbox_to_anchor=(0.5, 0), **look)
    return chart


@styled
def draw_tiles(frame: ArrayLike) -> Chart:
    """A frame cut into 4×4 tiles, and each distinct tile once, the most common first."""
    plane = _plane(frame)
    padding = [(0, -length % _TILE) for length in plane.shape]
    plane, pixels = np.pad(plane, padding, "edge"), np.pad(to_rgb(plane), [*padding, (0, 0)], "edge")
    rows, columns = (length // _TILE for length in plane.shape)

    def cut(image: np.ndarray) -> np.ndarray:
        return image.reshape(rows, _TILE, columns, _TILE, -1).swapaxes(1, 2).reshape(rows * columns, _TILE, _TILE, -1)

    _, first, counts = np.unique(cut(plane), axis=0, return_index=True, return_counts=True)
    common = cut(pixels)[first[np.argsort(-counts, kind="stable")[:_MOST_TILES]]]
    side = math.ceil(math.sqrt(len(common)))
    spaced = np.pad(common, [(0, side**2 - len(common)), (0, 1), (0, 1), (0, 0)], constant_values=255)

    chart = Chart(9, 4.5)
    left, right = chart.subplots(1, 2)
    show(left, pixels, f"{rows * columns:,} tiles of {_TILE}×{_TILE} pixels")
    lines = {"color": ORANGE, "linewidth": 0.4}
    left.hlines(np.arange(1, rows) * _TILE - 0.5, -0.5, columns * _TILE - 0.5, **lines)
    left.vlines(np.arange(1, columns) * _TILE - 0.5, -0.5, rows * _TILE - 0.5, **lines)
    right.imshow(np.hstack(np.hstack(spaced.reshape(side, side, *spaced.shape[1:]))))  # type: ignore[call-overload]
    shown = "The most common first" if len(common) == len(counts) else f"The {len(common)} most common"
    right.set(title=f"{len(counts):,} different tiles", xlabel=shown, xticks=[], yticks=[])
    right.spines[:].set_visible(False)
    return chart


@styled
def draw_errors(errors: Mapping[str, ArrayLike]) -> Chart:
    """For each named frame of differences between bytes: where they are large, and how many there are of each size.

    A difference is taken modulo 256, so 255 means −1. Of several channels, the picture shows the largest.
    """
    named = _named(errors, "errors")
    if wrong := [it.dtype for it in named.values() if it.dtype.kind not in "iu"]:
        raise ValueError(f"errors must be differences between bytes, not {wrong[0]}")
    chart = Chart(min(3 * len(named) + 1, 9), 4.6)
    pictures, histograms = chart.subplots(2, len(named), squeeze=False, sharey="row", height_ratios=[2, 1])
    for (name, values), above, below in zip(named.items(), pictures, histograms, strict=True):
        signed = as_planes(values).astype(np.int8).astype(int)
        image = above.imshow(np.abs(signed).max(axis=0), cmap="Greys", vmin=0, vmax=_ERROR_RANGE)
        above.set(title=name, xticks=[], yticks=[])
        above.spines[:].set_visible(True)
        shares = 100 * np.bincount(signed.ravel() + 128, minlength=256) / signed.size
        below.bar(np.arange(-128, 128), shares, width=1, color=BLUE)
        below.set(xlim=(-_ERROR_RANGE / 2, _ERROR_RANGE / 2), xlabel="Error (levels)")
    histograms[0].set_ylabel("Share of values (%)")
    chart.colorbar(image, ax=list(pictures), label="Size of the error (levels)", extend="max", shrink=0.8)
    return chart


def _named(frames: Mapping[str, ArrayLike], argument: str) -> dict[str, np.ndarray]:
    if not isinstance(frames, Mapping) or not frames:
        raise ValueError(f"{argument} must be a dict that names at least one frame, not {frames!r:.80}")
    return {str(name): _image(frame) for name, frame in frames.items()}
