"""Frames in a row, a frame's tiles, and the errors of a prediction."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.lab._colours import BLUE, GREY, ORANGE, Painter, as_planes, palette_of, to_rgb
from sb3buf.lab._drawings import _TILE, _image, _plane, show
from sb3buf.lab._style import Chart, styled

_MOST_COLUMNS = 8
_LEGEND_COLUMN, _LEGEND_LINE = 0.7, 0.2  # inches
_MOST_TILES = 400
_ERROR_RANGE = 32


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
