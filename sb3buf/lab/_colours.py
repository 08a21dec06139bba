"""Frames as RGB pixels. The commonest classes get colours that colour-blind readers can tell apart."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL.ImageColor import getrgb

from sb3buf.codecs.groups import channels_in_words
from sb3buf.codecs.layout import Layout, detect
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._frames import Frames
from sb3buf.lab._kinds import are_classes, has_alpha, is_ramp, mask_scale, picture_bounds

Legend = dict[str, tuple[int, ...]]  # RGB colours by what they stand for

# Okabe and Ito's palette, and more from Paul Tol's for the classes.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
SKY = "#56B4E9"
PINK = "#CC79A7"
YELLOW = "#F0E442"
GREY = "#8C8C8C"
INK = "#222222"
_COMMON_CLASSES = {
    "Wall": "#E4E4E4",
    "Floor/ceiling": "#A8A8A8",
    "Monster": RED,
    "Self": BLUE,
    "Health": GREEN,
    "Ammo": YELLOW,
    "Explosive": ORANGE,
    "Weapon": SKY,
    "Armor": PINK,
    "Gibs": "#882255",
    "Player": "#332288",
    "Gore": "#999933",
    "SFX": "#AAFFEE",
}
_NOT_FINITE: list[tuple[str, Callable, str]] = [
    ("infinity", np.isposinf, SKY),
    ("minus infinity", np.isneginf, ORANGE),
    ("NaN", np.isnan, PINK),
]

_MOST_IDS = 32  # an image with more of its palette's colours is a picture, which needs no legend
_GREY_PALETTE = np.arange(256, dtype=np.uint8).repeat(3).tobytes()


def _class_colours() -> np.ndarray:
    """256 colours from a grid. The stride through it keeps those of the first classes far apart."""
    grid = np.array(list(itertools.product(range(15, 256, 39), repeat=3)), np.uint8)
    colours = grid[268 * np.arange(256) % len(grid)]
    for name, colour in _COMMON_CLASSES.items():
        colours[CLASS_NAMES.index(name)] = getrgb(colour)
    return colours


CLASS_COLOURS = _class_colours()


class Picture(NamedTuple):
    """Some channels of a frame as (height, width, 3) uint8 pixels, and what their colours stand for."""

    title: str
    pixels: np.ndarray
    legend: Legend = {}  # noqa: RUF012
    scale: tuple[str, ...] = ()  # the values of the darkest grey and of white, unless it is an ordinary picture
    channels: slice = slice(None)

    def marked(self, title: str, *marks: tuple[np.ndarray, str]) -> "Picture":
        """A pale copy, without a legend, under some marks. Each mark is (height, width) flags and a colour."""
        pale = 255 - (255 - self.pixels) // 3
        for flags, colour in marks:
            pale[flags] = getrgb(colour)
        return Picture(title, pale)


class Painter:
    """Draws frames like ``samples`` all in one way, so that a value keeps its colour from frame to frame.

    Of a stack, it draws the newest frame. Channels that differ in kind, such as a screen and its mask, each get a
    picture. A frame from a palette image has its file's colours.

    :param layout: how the frames are stacked, where that is known.
    :param names: the names of the classes.
    """

    def __init__(self, samples: Sequence[np.ndarray], layout: Layout | None = None, names: Sequence[str] = ()) -> None:
        self.layout = layout or Layout.of_stack(samples[0].shape)
        self._names = dict(enumerate(names))
        planes = np.stack([planes_of(sample, self.layout).real for sample in samples], axis=1)
        self._groups = [_Group(planes, slice(*ends)) for ends in itertools.pairwise(picture_bounds(planes))]

    def __call__(self, frame: np.ndarray, title: str = "") -> list[Picture]:
        """A picture for each group of channels. If there are several, their titles name the channels."""
        planes = planes_of(frame, self.layout).real
        palette = getattr(frame, "palette", b"")[:768]
        if not _GREY_PALETTE.startswith(palette):
            return [_palette_picture(title, planes[-1], palette)]
        return [group.paint(title, planes, self._names) for group in self._groups]


class _Group:
    """How one group of channels is drawn: as a mask, as colours or as greys.

    :param samples: all the channels, as (planes, samples, height, width).
    """

    def __init__(self, samples: np.ndarray, channels: slice) -> None:
        self._channels = channels
        planes = samples[channels]
        self._is_one_of_several = len(planes) < len(samples)
        if has_alpha(planes):
            self._shown = slice(3)
        elif len(planes) % 3 == 0:
            self._shown = slice(-3, None)
        else:
            self._shown = slice(-1, None)
        values = planes[self._shown]
        self._extremes = _extremes(values)
        self._is_ordinary = values.dtype == np.uint8  # its bytes are its shades
        self._mask_scale = 0.0
        if len(values) == 1:
            self._mask_scale = mask_scale(values)
            is_depth = is_ramp(values, self._mask_scale or 1)
            if is_depth:
                self._mask_scale = 0
            if is_depth or self._is_one_of_several:  # a grey picture beside others is most likely depth
                self._is_ordinary = False

    def paint(self, title: str, planes: np.ndarray, names: Mapping[int, str]) -> Picture:
        if self._is_one_of_several:
            title += f", {channels_in_words(self._channels.start, self._channels.stop)}"
        values = planes[self._channels][self._shown]
        if self._mask_scale and are_classes(values, self._mask_scale):
            classes = np.rint(values[0].astype(float) * self._mask_scale).astype(int)
            return mask_picture(title, classes, names)._replace(channels=self._channels)

        shades = values
        scale: tuple[str, ...] = ()
        if not self._is_ordinary:
            extremes = self._extremes + _extremes(values) or [0]
            ends = np.array([min(extremes), max(extremes)])
            if ends[0] == ends[1]:  # so that a blank frame is black
                ends[1] += 1
            # Halve everything, so that the span is finite.
            shades = np.nan_to_num(np.interp(values.astype(float) / 2, ends / 2, (0, 255)))
            if len(values) == 1:
                scale = tuple(f"{end:.5g}" for end in ends)
        pixels = np.empty((*values.shape[1:], 3), np.uint8)
        pixels[...] = np.moveaxis(shades, 0, -1)
        legend: Legend = {}
        for name, test, colour in _NOT_FINITE:
            flags = test(values).any(axis=0)
            if flags.any():
                pixels[flags] = legend[name] = getrgb(colour)
        return Picture(title, pixels, legend, scale, self._channels)


def mask_picture(title: str, mask: np.ndarray, names: Mapping[int, str]) -> Picture:
    """A colour for each value of an integer mask, with a legend."""
    legend = {}
    for value in np.unique(mask).tolist():
        name = f"{value} {names[value]}" if value in names else f"class {value}"
        legend[name] = tuple(CLASS_COLOURS[value % 256])
    return Picture(title, CLASS_COLOURS[mask.astype(np.uint8)], legend)


def _palette_picture(title: str, ids: np.ndarray, palette: bytes) -> Picture:
    colours = np.frombuffer(palette.ljust(768, b"\0"), np.uint8).reshape(256, 3)
    legend = {f"id {value}": tuple(colours[value]) for value in np.unique(ids)}
    if len(legend) > _MOST_IDS:
        legend = {}
    return Picture(title, colours[ids], legend)


def planes_of(frame: np.ndarray, layout: Layout | None = None) -> np.ndarray:
    """Any frame as (planes, height, width). If the layout is that of a stack, only the newest is taken."""
    layout = layout or Layout.of_stack(frame.shape)
    return layout.newest_planes(frame[None])[0]


def _extremes(values: np.ndarray) -> list[float]:
    """The least and the greatest finite value, if there is any."""
    finite = values[np.isfinite(values)].astype(float)
    return [finite.min(), finite.max()] if finite.size else []


def layout_of(frames: Frames) -> Layout:
    """How the frames are stacked, judged from a few steps."""
    return detect(_glimpses(frames), Layout.of_stack(frames.shape))


def painter_of(frames: Frames) -> Painter:
    # Rows that scroll can pass for a stack, and should still be drawn whole.
    layout = None
    if len(frames.shape) > 2:
        layout = layout_of(frames)
    return Painter(list(np.concatenate(_glimpses(frames))), layout, frames.class_names)


def _glimpses(frames: Frames) -> np.ndarray:
    """Four steps in a row, from five points of the first env, as (points, steps, *shape)."""
    steps = min(4, frames.steps)
    starts = np.unique(np.linspace(0, frames.steps - steps, 5, dtype=int))
    return np.stack([frames.of_env(0).read(start + np.arange(steps))[:, 0] for start in starts])
