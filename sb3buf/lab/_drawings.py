"""Frames, and the ideas behind the codecs drawn on them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.nests import flatten
from sb3buf.lab._colours import BLUE, INK, ORANGE, YELLOW, Painter, Picture, planes_of
from sb3buf.lab._frames import PaletteImage
from sb3buf.lab._style import Axes, Chart, Patch, ScalarMappable, styled
from sb3buf.lab.text import check_index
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
    check_index("row", row, len(plane))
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
    pictures = []
    for old, new in zip(paint(previous, "The previous frame"), paint(frame, "This frame"), strict=True):
        changed = differs[new.channels].any(axis=0)
        tiles = _tiles(changed).max(axis=(2, 3))
        y, x = np.indices(changed.shape) // _TILE
        title = f"{tiles.sum():,} of {tiles.size:,} tiles changed"
        pictures += [old, new, new.marked(title, (tiles[y, x], YELLOW), (changed, INK))]
    return _grid(pictures, 3)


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
    _show(right, Picture(f"{len(counts):,} different tiles", sheet.reshape(side * (_TILE + 1), -1, 3)))
    right.set_xlabel(f"The {len(commonest)} most common, in order")
    return chart


def _tiles(image: np.ndarray) -> np.ndarray:
    """An image of (height, width, ...) as (rows, columns, 4, 4, ...). Tiles at its edges repeat the last pixels."""
    for axis in (1, 0):
        starts = np.arange(0, image.shape[axis], _TILE)
        image = image.take(starts[:, None] + np.arange(_TILE), axis, mode="clip")
    return image.swapaxes(1, 2)


def draw_frames(frames: Mapping[str, ArrayLike]) -> Chart:
    """Frames side by side under their names, eight to a row.

    A frame whose channels differ in kind has a picture for each group of them.
    """
    pictures = []
    for name, image in _named(frames, "frames").items():
        pictures += Painter([image])(image, name)
    return _grid(pictures, min(len(pictures), _MOST_COLUMNS))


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
        sizes = above.imshow(abs(signed).max(axis=0), "Greys", clim=(0, 32))
        above.set(title=name, xticks=[], yticks=[])
        levels, counts = np.unique(signed, return_counts=True)
        below.bar(levels, 100 * counts / signed.size, width=1)
        below.set(xlim=(-16, 16), xlabel="Error (levels)")
    histograms[0].set_ylabel("Share of values (%)")
    chart.colorbar(sizes, ax=pictures, label="Size of the error (levels)", extend="max", shrink=0.8)
    return chart


def _beside(picture: Picture) -> tuple[Chart, Axes, Axes]:
    """A chart with a picture at its left, and empty axes at its right."""
    chart = Chart((10, 3.8))
    left, right = chart.subplots(1, 2)
    _show(left, picture)
    _add_legend(chart, [picture])
    return chart, left, right


@styled
def _grid(pictures: list[Picture], columns: int) -> Chart:
    """Pictures in rows, above the legend of them all."""
    rows = math.ceil(len(pictures) / columns)
    tallest = max(len(picture.pixels) / picture.pixels.shape[1] for picture in pictures)
    # A picture takes this many inches.
    width = min(10 / columns, 3.3)
    height = min(width * tallest, 3)
    chart = Chart((columns * width, round(rows * (height + 0.4), 1)))
    for number, picture in enumerate(pictures, 1):
        _show(chart.add_subplot(rows, columns, number), picture)
    _add_legend(chart, pictures)
    return chart


def _show(axes: Axes, picture: Picture) -> None:
    """Show a picture under its title, with a colour bar if it has a scale."""
    axes.imshow(picture.pixels)
    # At the top of its room, the picture has its title where the layout expects it.
    axes.set(title=picture.title, xticks=[], yticks=[], anchor="N")
    if picture.scale:
        bar = axes.figure.colorbar(ScalarMappable(cmap="gray"), axes.inset_axes((1.03, 0, 0.04, 1)))
        bar.set_ticks([0, 1], labels=picture.scale)


def _add_legend(chart: Chart, pictures: list[Picture]) -> None:
    """Make a chart taller by the legend of its pictures."""
    entries = dict.fromkeys(entry for picture in pictures for entry in picture.legend.items())
    if entries:
        swatches = [Patch(color=f"#{bytes(colour).hex()}", label=name) for name, colour in entries]
        width, height = chart.get_size_inches()
        columns = int(width / 1.6)
        chart.set_figheight(height + 0.2 * math.ceil(len(entries) / columns))
        chart.legend(handles=swatches, loc="outside lower center", ncols=columns)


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
