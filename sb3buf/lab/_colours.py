"""Frames as RGB pixels. The commonest classes get colours that colour-blind readers can tell apart."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL.ImageColor import getrgb

from sb3buf.codecs.groups import channels_in_words, likely_bounds
from sb3buf.codecs.layout import Layout, detect
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._frames import Frames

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

_CLASS_VALUES = [*range(64), 255, 65535, -1]  # the last three are how data sets mark unlabelled pixels
# What a mask's values are multiplied by to give its classes, the likeliest first. One of floats often ends at 1.
_MASK_SCALES = [1, 255, *range(2, 64), *(1 / np.arange(127, 1, -1))]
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
    darkest: int = 0

    def marked(self, title: str, *marks: tuple[np.ndarray, str]) -> "Picture":
        """A pale copy with marks on it. Each mark is (height, width) flags and a colour."""
        pale = 255 - (255 - self.pixels) // 3
        for flags, colour in marks:
            pale[flags] = getrgb(colour)
        return Picture(title, pale, scale=self.scale, darkest=170)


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
        self._groups = [_Group(planes, slice(*ends)) for ends in itertools.pairwise(_picture_bounds(planes))]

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
        self._opaque = 0  # the largest alpha, if there is such a plane
        if _has_alpha(planes):
            self._shown = slice(3)
            self._opaque = planes[3].max()
        elif len(planes) % 3 == 0:
            self._shown = slice(-3, None)
        else:
            self._shown = slice(-1, None)
        values = planes[self._shown]
        self._extremes = _extremes(values)
        self._is_ordinary = values.dtype == np.uint8  # its bytes are its shades
        self._mask_scale = 0.0
        if len(values) == 1:
            self._mask_scale = _mask_scale(values)
            if _is_ramp(values, self._mask_scale or 1):
                self._mask_scale = 0
                self._is_ordinary = False
            if self._is_one_of_several:  # a grey picture beside others is most likely depth
                self._is_ordinary = False

    def paint(self, title: str, planes: np.ndarray, names: Mapping[int, str]) -> Picture:
        if self._is_one_of_several:
            title += f", {channels_in_words(self._channels.start, self._channels.stop)}"
        planes = planes[self._channels]
        values = planes[self._shown]
        if self._mask_scale and _are_classes(values, self._mask_scale):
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
        if self._opaque:  # lay it over grey, on which both black and white show
            alpha = np.nan_to_num(planes[3] / self._opaque).clip(0, 1)
            shades = np.rint(alpha * shades + (1 - alpha) * 140)
        pixels = np.empty((*values.shape[1:], 3), np.uint8)
        pixels[...] = np.moveaxis(shades, 0, -1)
        legend = {}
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


def _picture_bounds(planes: np.ndarray) -> list[int]:
    """Where each picture's channels start, and the last ones stop, in (planes, samples, height, width)."""
    count, samples = planes.shape[:2]
    edges = np.count_nonzero(planes[..., 1:] != planes[..., :-1], axis=(1, 2, 3))
    are_alike = edges.max() < 3 * edges.min()
    likely = likely_bounds(planes.swapaxes(0, 1))
    # In a frame or two, a colour may be all but missing.
    if count % 3 == 0 and (are_alike or (count == 3 and samples < 3)):
        return [*range(0, count + 1, 3)]
    if (count == 4 and are_alike) or _has_alpha(planes) or (len(likely) == 2 and count != 2):
        return [0, count]
    bounds = [0]
    for start, stop in itertools.pairwise(likely):
        if stop - start == 3:
            bounds.append(stop)
        else:
            bounds += range(start + 1, stop + 1)
    return bounds


def _mask_scale(values: np.ndarray) -> float:
    """What turns the values into classes, or 0 if they are no mask."""
    levels = np.unique(values)
    if len(levels) <= len(_CLASS_VALUES):
        for scale in _MASK_SCALES:
            # Any two shades are multiples of something, so they are not scaled down.
            if (scale >= 1 or len(levels) > 2) and _are_classes(levels, scale):
                return scale
    return 0


@np.errstate(all="ignore")
def _are_classes(values: np.ndarray, scale: float) -> bool:
    scaled = values.astype(float) * scale
    classes = np.rint(scaled)
    return np.allclose(scaled, classes, rtol=5e-4) and bool(np.isin(classes, _CLASS_VALUES).all())  # as for float16


@np.errstate(all="ignore")
def _is_ramp(values: np.ndarray, scale: float) -> bool:
    """Whether the scaled values rise as depth does: in flat steps of one, at many levels."""
    levels = np.rint(values.astype(float) * scale)
    left = levels[..., :-1]
    right = levels[..., 1:]
    _, steps = np.unique(np.minimum(left, right)[abs(left - right) == 1], return_counts=True)  # by level
    edges = np.count_nonzero(left != right)
    return edges < left.size / 2 and steps.sum() > edges / 2 and steps.max() < steps.sum() / 2


def planes_of(frame: np.ndarray, layout: Layout | None = None) -> np.ndarray:
    """Any frame as (planes, height, width). If the layout is that of a stack, only the newest is taken."""
    layout = layout or Layout.of_stack(frame.shape)
    return layout.newest_planes(frame[None])[0]


def _extremes(values: np.ndarray) -> list[float]:
    """The least and the greatest finite value, if there is any."""
    finite = values[np.isfinite(values)].astype(float)
    return [finite.min(), finite.max()] if finite.size else []


def _has_alpha(planes: np.ndarray) -> bool:
    """Alpha is mostly opaque or clear, and the colours are less so. The planes of a stack are all alike."""
    if len(planes) != 4:
        return False
    opaque = planes[3].max()
    if (planes[3] == opaque).all():
        return opaque > 0
    full_scales = [255, 65535]
    if planes.dtype.kind == "f":
        full_scales.append(1)
    if opaque not in full_scales or opaque < planes.max():
        return False
    *colours, alpha = np.isin(planes, [0, opaque]).mean(axis=(1, 2, 3))
    return alpha > max(np.mean(colours) + 0.02, 0.5)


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
