"""Frames, and the ideas behind the codecs drawn on them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.nests import flatten
from sb3buf.lab._colours import BLUE, INK, ORANGE, YELLOW, Painter, Picture, planes_of
from sb3buf.lab._frames import PaletteImage
from sb3buf.lab._style import Axes, Chart, Line2D, styled
from sb3buf.storage.inputs import as_numbers

_NEAR = 2  # pixels
_TILE = 4
_MOST_TILES = 400
_MOST_COLUMNS = 8


@styled
def draw_runs(frame: ArrayLike, row: int | None = None, *, class_names: Sequence[str] = ()) -> Chart:
    """A frame with the start of each run marked, and the values along one row (by default the busiest).

    :param class_names: what each value of a mask stands for, for the legend.
    """
    plane = _plane(frame)
    starts = run_starts(plane)
    if row is None:
        row = int(starts.sum(axis=1).argmax())
    if not 0 <= row < len(plane):
        raise ValueError(f"row must be from 0 to {len(plane) - 1}, not {row}")
    title = f"{starts.sum():,} runs in {plane.size:,} pixels (starts in black)"
    [picture] = Painter([plane], names=class_names)(plane, title)
    if picture.pixels.mean() < 128:  # black marks would not show
        picture = picture.marked(title)
    picture.pixels[starts] = 0
    chart, left, right = _beside(picture)
    left.axhline(row, color=BLUE, linestyle="--", linewidth=1)
    right.plot(plane[row].real, drawstyle="steps-mid")
    right.set(title=f"Row {row} (dashed): {run_starts(plane[row]).sum()} runs", xlabel="x (pixels)", ylabel="Value")
    return chart


def run_starts(frame: np.ndarray) -> np.ndarray:
    """Flags for the values that differ from the one before. A run goes on from the end of one row to the next."""
    values = frame.ravel()
    return np.append(True, values[1:] != values[:-1]).reshape(frame.shape)


@styled
def draw_row_above(frame: ArrayLike) -> Chart:
    """Each boundary between runs, by how far it lies from the end of a run of the same value in the row above."""
    plane = _plane(frame)
    starts = run_starts(plane)
    starts[:, 0] = False
    distance = np.where(starts, np.inf, np.nan)
    for y in range(1, len(plane)):
        above = np.flatnonzero(starts[y - 1])
        for x in np.flatnonzero(starts[y]):
            alike = above[plane[y - 1, above - 1] == plane[y, x - 1]]
            distance[y, x] = min(abs(alike - x), default=np.inf)
    marks = [(distance == 0, BLUE), ((distance > 0) & (distance <= _NEAR), ORANGE), (distance > _NEAR, INK)]
    flags, colours = zip(*marks, strict=True)

    [picture] = Painter([plane])(plane)
    chart, _, right = _beside(picture.marked("Where runs end", *marks))
    names = ["straight below", f"within {_NEAR} pixels", "further, or new"]
    right.bar_label(right.bar(names, np.sum(flags, axis=(1, 2)), color=colours))
    right.set(xlabel="Against the row above", ylabel="Run ends (count)", ymargin=0.12)
    return chart


@styled
def draw_changes(previous: ArrayLike, frame: ArrayLike, *, class_names: Sequence[str] = ()) -> Chart:
    """Two frames, and the 4×4 tiles (yellow) and pixels (black) in which they differ.

    :param class_names: what each value of a mask stands for, for the legend.
    """
    previous = _image(previous)
    frame = _image(frame)
    before = planes_of(previous)
    after = planes_of(frame)
    if before.shape != after.shape:
        raise ValueError(f"the frames must have one shape, not {previous.shape} and {frame.shape}")
    stays_nan = np.isnan(before) & np.isnan(after)
    differs = (before != after) & ~stays_nan

    paint = Painter([previous, frame], names=class_names)
    olds = paint(previous, "The previous frame")
    news = paint(frame, "This frame")
    chart = Chart((10.5, 2.7 * len(news)), layout="compressed")
    for row, old, new in zip(chart.subplots(len(news), 3, squeeze=False), olds, news, strict=True):
        changed = differs[new.channels].any(axis=0)
        tiles = _tiles(changed).max(axis=(2, 3))
        y, x = np.indices(changed.shape) // _TILE
        changes = new.marked(f"{tiles.sum():,} of {tiles.size:,} tiles changed", (tiles[y, x], YELLOW), (changed, INK))
        for axes, picture in zip(row, [old, new, changes], strict=True):
            _show(axes, picture)
    _add_legend(chart, olds + news)
    return chart


@styled
def draw_tiles(frame: ArrayLike) -> Chart:
    """A frame cut into 4×4 tiles, and each distinct tile once, the most common first."""
    plane = _plane(frame)
    tiles = np.concatenate(_tiles(plane))
    [picture] = Painter([plane])(plane, f"{len(tiles):,} tiles of {_TILE}×{_TILE} pixels")
    _, firsts, counts = np.unique(tiles, axis=0, return_index=True, return_counts=True)
    commonest = firsts[np.argsort(-counts, kind="stable")][:_MOST_TILES]

    # Lay those out in a square, with a white line between them.
    side = math.ceil(math.sqrt(len(commonest)))
    sheet = np.full((side, _TILE + 1, side, _TILE + 1, 3), 255, np.uint8)
    for number, tile in enumerate(np.concatenate(_tiles(picture.pixels))[commonest]):
        sheet[number // side, :_TILE, number % side, :_TILE] = tile

    chart, left, right = _beside(picture)
    for draw_line, length in zip([left.axhline, left.axvline], plane.shape, strict=True):
        for edge in range(_TILE, length, _TILE):
            draw_line(edge - 0.5, color=ORANGE, linewidth=0.4)
    right.imshow(sheet.reshape(side * (_TILE + 1), -1, 3))
    label = f"The {len(commonest)} most common, in order"
    right.set(title=f"{len(counts):,} different tiles", xlabel=label, xticks=[], yticks=[], frame_on=False)
    return chart


def _tiles(image: np.ndarray) -> np.ndarray:
    """An image of (height, width, ...) as (rows, columns, 4, 4, ...). Tiles at its edges repeat the last pixels."""
    for axis in (1, 0):
        starts = np.arange(0, image.shape[axis], _TILE)
        image = image.take(starts[:, None] + np.arange(_TILE), axis, mode="clip")
    return image.swapaxes(1, 2)


@styled
def draw_frames(frames: Mapping[str, ArrayLike]) -> Chart:
    """Frames side by side under their names, eight to a row.

    A frame whose channels differ in kind has a picture for each group of them.
    """
    pictures = []
    for name, image in _named(frames, "frames").items():
        pictures += Painter([image])(image, name)
    columns = min(len(pictures), _MOST_COLUMNS)
    rows = math.ceil(len(pictures) / columns)
    # A frame takes this many inches.
    width = min(9 / columns, 3)
    height = min(width * max(len(picture.pixels) / picture.pixels.shape[1] for picture in pictures), 3)
    chart = Chart((columns * width, rows * (height + 0.35)))
    for number, picture in enumerate(pictures, 1):
        _show_framed(chart.add_subplot(rows, columns, number), picture)
    _add_legend(chart, pictures)
    return chart


@styled
def draw_errors(errors: Mapping[str, ArrayLike]) -> Chart:
    """For each named frame of differences between bytes: where they are large, and how many there are of each size.

    A difference is taken modulo 256, so 255 means −1. Of several channels, the picture shows the largest.
    """
    images = _named(errors, "errors")
    chart = Chart((min(3 * len(images) + 1, 9), 4.6))
    pictures, histograms = chart.subplots(2, len(images), squeeze=False, sharey="row", height_ratios=[2, 1])
    for (name, image), above, below in zip(images.items(), pictures, histograms, strict=True):
        if image.dtype.kind not in "iu":
            raise ValueError(f"errors must be differences between bytes, not {image.dtype}")
        signed = planes_of(image).astype(np.int8).astype(int)
        _show_framed(above, Picture(name, abs(signed).max(axis=0)))
        above.images[0].set(cmap="Greys", clim=(0, 32))
        levels, counts = np.unique(signed, return_counts=True)
        below.bar(levels, 100 * counts / signed.size, width=1)
        below.set(xlim=(-16, 16), xlabel="Error (levels)")
    histograms[0].set_ylabel("Share of values (%)")
    chart.colorbar(above.images[0], ax=pictures, label="Size of the error (levels)", extend="max", shrink=0.8)
    return chart


def _beside(picture: Picture) -> tuple[Chart, Axes, Axes]:
    """A chart with a picture at its left, and empty axes at its right."""
    chart = Chart((10, 3.8))
    left, right = chart.subplots(1, 2)
    _show(left, picture)
    _add_legend(chart, [picture])
    return chart, left, right


def _show(axes: Axes, picture: Picture) -> None:
    """Show a picture, with its scale of greys if it has one."""
    axes.imshow(picture.pixels)
    axes.set(title=picture.title, xlabel="x (pixels)", ylabel="y (pixels)")
    if picture.scale:
        bar = axes.inset_axes((1.03, 0, 0.04, 1), xticks=[], yticks=[0, 1], yticklabels=picture.scale)
        bar.imshow(
            np.arange(255, picture.darkest, -1)[:, None], "gray", clim=(0, 255), aspect="auto", extent=(0, 1, 0, 1)
        )
        bar.yaxis.tick_right()


def _show_framed(axes: Axes, picture: Picture) -> None:
    """Show a picture without ticks."""
    _show(axes, picture)
    axes.set_title(picture.title, fontsize=9)
    axes.set(xticks=[], yticks=[], xlabel="", ylabel="")


def _add_legend(chart: Chart, pictures: list[Picture]) -> None:
    """Make a chart taller by the legend of all its pictures."""
    entries = dict.fromkeys(entry for picture in pictures for entry in picture.legend.items())
    if not entries:
        return
    marks = [
        Line2D([], [], color=np.divide(colour, 255), marker="s", linestyle="", label=name) for name, colour in entries
    ]
    # An inch has room for 12 letters, and a mark takes as much as five.
    width, above = chart.get_size_inches()
    columns = max(12 * width // max(len(name) + 5 for name, _ in entries), 1)
    chart.legend(handles=marks, loc="lower left", ncols=int(columns), fontsize=9, handletextpad=0, columnspacing=0.4)
    height = round(above + 0.1 + 0.2 * math.ceil(len(marks) / columns), 1)
    chart.set_figheight(height)
    # With a legend that is "outside", the layout would push the titles of tall frames off the top.
    chart.set_layout_engine("compressed", rect=(0, 1 - above / height, 1, above / height))


def _image(frame: ArrayLike) -> np.ndarray:
    """A frame as an array, checked. Of a Dict observation, the largest array is taken."""
    if isinstance(frame, PaletteImage):
        image: np.ndarray = frame
    elif isinstance(frame, Mapping) and frame:
        image = max((as_numbers(leaf, "frame") for leaf in flatten(frame).values()), key=np.size)
    else:
        image = as_numbers(frame, "frame")
    if not image.size or image.ndim not in (2, 3):
        raise ValueError(f"a frame is (height, width), with or without a channel axis, not shape {image.shape}")
    return image


def _plane(frame: ArrayLike) -> np.ndarray:
    """A frame of one channel, as (height, width)."""
    planes = planes_of(_image(frame))
    if len(planes) > 1:
        raise ValueError(f"this draws one channel, and the frame has {len(planes)}")
    return planes[0]


def _named(frames: Mapping[str, ArrayLike], argument: str) -> dict[str, np.ndarray]:
    if not isinstance(frames, Mapping) or not frames:
        raise ValueError(f"{argument} must be a dict that names at least one frame, not {frames!r:.80}")
    return {str(name): _image(frame) for name, frame in frames.items()}
