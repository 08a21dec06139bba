"""Frames as RGB pixels. The commonest classes get colours that colour-blind readers can tell apart."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL.ImageColor import getrgb

from sb3buf.codecs.groups import channels_in_words, likely_bounds
from sb3buf.codecs.layout import Layout, detect
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._frames import Frames

Legend = dict[str, np.ndarray]  # RGB colours by what they stand for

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
_OBJECTS = {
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
_GAP = 4  # pixels
_MOST_IDS = 32  # an image with more of its palette's colours is a picture, which needs no legend
_GREY_PALETTE = np.arange(256, dtype=np.uint8).repeat(3).tobytes()


def _label_colours() -> np.ndarray:
    """256 colours. After the chosen ones, each is as far as it can be from all before it, and from white and ink."""
    colours = [getrgb(colour) for colour in ("white", INK, "#E4E4E4", "#A8A8A8", *_OBJECTS.values())]
    grid = np.array(list(itertools.product(range(30, 256, 25), repeat=3)))
    distances = np.full(len(grid), np.inf)  # from each point of the grid to the nearest colour so far
    for number in range(257):
        if number == len(colours):
            colours.append(grid[distances.argmax()])
        # The eye is keenest on green.
        distances = np.minimum(distances, (grid - colours[number]) ** 2 @ [3, 4, 2])
    return np.array([*colours[2:], getrgb("#505050")], np.uint8)


def _class_colours() -> np.ndarray:
    """The colours of the labels, reordered so that each of Doom's common objects has its own."""
    colours = list(LABEL_COLOURS)
    del colours[2 : 2 + len(_OBJECTS)]
    for value, name in enumerate(CLASS_NAMES):
        if name in _OBJECTS:
            colours.insert(value, getrgb(_OBJECTS[name]))
    return np.array(colours, np.uint8)


LABEL_COLOURS = _label_colours()
CLASS_COLOURS = _class_colours()


class Painter:
    """Draws frames like ``samples`` all in one way, so that a value keeps its colour from frame to frame.

    Of a stack, it draws the newest frame. Channels that differ in kind, such as a screen and its mask, each get a
    picture. A frame from a palette image has its file's colours.

    :param layout: how the frames are stacked, where that is known.
    :param names: the names of the classes.
    """

    def __init__(self, samples: Sequence[np.ndarray], layout: Layout | None = None, names: Sequence[str] = ()) -> None:
        self.layout = layout or Layout.of_stack(samples[0].shape)
        self._names = names
        planes = np.stack([self._planes(sample) for sample in samples], axis=1)
        bounds = _picture_bounds(planes)
        self._pictures = [_Picture(planes, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]
        self.groups = [channels_in_words(*group) for group in itertools.pairwise(bounds)]  # a name for each picture

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """The pictures of a frame in one, as (height, width, 3) uint8."""
        return _in_rows(self.pictures(frame), 255)

    def pictures(self, frame: np.ndarray) -> list[np.ndarray]:
        """The picture of each group of channels."""
        planes = self._planes(frame)
        palette = palette_of(frame)
        if palette is not None:
            return [palette[planes[-1]]]
        return [picture.paint(planes) for picture in self._pictures]

    def spread(self, flags: np.ndarray) -> np.ndarray:
        """Flags for a frame's (planes, height, width), or the same for all planes, laid out as its pictures are."""
        flags = np.broadcast_to(flags, (self._pictures[-1].channels.stop, *flags.shape[-2:]))
        return _in_rows([flags[picture.channels].max(axis=0) for picture in self._pictures], False)

    @property
    def note(self) -> str:
        """Which picture shows what, if there are several."""
        if len(self.groups) == 1:
            return ""
        return f"The pictures show, in reading order: {'; '.join(self.groups)}."

    def legend(self, *frames: np.ndarray) -> Legend:
        """The colours in some frames that stand for something."""
        planes = np.stack([self._planes(frame) for frame in frames], axis=1)
        palette = palette_of(frames[-1])
        if palette is not None:
            values = np.unique(planes)
            is_shared = np.all(palette == palette_of(frames[0]))
            if not is_shared or len(values) > _MOST_IDS:
                return {}
            return {f"id {value}": palette[value] for value in values}
        legend: Legend = {}
        for picture in self._pictures:
            values = planes[picture.channels][picture.shown]
            if picture.is_mask:
                legend |= class_legend(values, self._names)
            legend |= {name: np.array(getrgb(colour)) for name, test, colour in _NOT_FINITE if test(values).any()}
        return legend

    def _planes(self, frame: np.ndarray) -> np.ndarray:
        """The newest frame of a stack, as (planes, height, width) real numbers."""
        return planes_of(frame, self.layout).real


class _Picture:
    """How one group of channels is drawn. Small integers are classes, three planes are colours, and the rest is grey.

    :param samples: all the channels, as (planes, samples, height, width).
    """

    def __init__(self, samples: np.ndarray, channels: slice) -> None:
        self.channels = channels
        planes = samples[channels]
        self._opaque = 0  # the largest alpha, if there is such a plane
        if _has_alpha(planes):
            self.shown = slice(3)
            self._opaque = planes[3].max()
        elif len(planes) % 3 == 0:
            self.shown = slice(-3, None)
        else:
            self.shown = slice(-1, None)
        values = planes[self.shown]
        self.is_mask = len(values) == 1 and _looks_like_classes(values)
        self._extremes = _extremes(values)
        # A grey picture beside others is most likely depth, whose bytes seldom reach white.
        self._is_stretched = values.dtype != np.uint8 or len(planes) == 1 < len(samples)

    def paint(self, planes: np.ndarray) -> np.ndarray:
        planes = planes[self.channels]
        values = planes[self.shown]
        if self.is_mask:
            return CLASS_COLOURS[values[0].astype(np.uint8)]
        shades = values
        if self._is_stretched:
            shades = _stretched(values, self._extremes + _extremes(values))
        if self._opaque:  # lay it over grey, on which both black and white show
            alpha = np.nan_to_num(planes[3] / self._opaque).clip(0, 1)
            shades = np.rint(alpha * shades + (1 - alpha) * 140)
        pixels = np.empty((*values.shape[1:], 3), np.uint8)
        pixels[...] = np.moveaxis(shades, 0, -1)
        for _, test, colour in _NOT_FINITE:
            pixels[test(values).any(axis=0)] = getrgb(colour)
        return pixels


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


def _looks_like_classes(values: np.ndarray) -> bool:
    """Small integers are classes, unless they form a ramp, as depth does: flat steps of one, at many levels."""
    if values.dtype.kind == "f" or not np.isin(values, _CLASS_VALUES).all():
        return False
    left = values[..., :-1].astype(int)
    right = values[..., 1:].astype(int)
    _, steps = np.unique(np.minimum(left, right)[abs(left - right) == 1], return_counts=True)  # by level
    edges = np.count_nonzero(left != right)
    is_ramp = edges < left.size / 2 and steps.sum() > edges / 2 and steps.max() < steps.sum() / 2
    return not is_ramp


def _in_rows(pictures: list[np.ndarray], gap: int) -> np.ndarray:
    """Pictures of one size in a square grid, with a thin gap of this value between them."""
    columns = math.ceil(math.sqrt(len(pictures)))
    height, width, *colours = pictures[0].shape
    shape = (math.ceil(len(pictures) / columns) * (height + _GAP), columns * (width + _GAP), *colours)
    grid = np.full(shape, gap, pictures[0].dtype)
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        grid[row * (height + _GAP) :, column * (width + _GAP) :][:height, :width] = picture
    return grid[:-_GAP, :-_GAP]


def planes_of(frame: np.ndarray, layout: Layout | None = None) -> np.ndarray:
    """Any frame as (planes, height, width). If the layout is that of a stack, only the newest is taken."""
    layout = layout or Layout.of_stack(frame.shape)
    return layout.newest_planes(frame[None])[0]


def to_rgb(frame: np.ndarray) -> np.ndarray:
    """The picture of a frame on its own."""
    return Painter([frame])(frame)


def palette_of(frame: np.ndarray) -> np.ndarray | None:
    """The (256, 3) colours of a palette image. None for other frames, and where each id is its own shade of grey."""
    palette = getattr(frame, "palette", b"")[:768]
    if _GREY_PALETTE.startswith(palette):
        return None
    return np.frombuffer(palette.ljust(768, b"\0"), np.uint8).reshape(256, 3)


def class_legend(mask: np.ndarray, names: Sequence[str]) -> Legend:
    legend = {}
    for value in np.unique(mask.astype(int)):
        name = f"class {value}"
        if 0 <= value < len(names):
            name = f"{value} {names[value]}"
        legend[name] = CLASS_COLOURS[value % 256]
    return legend


def marked(pixels: np.ndarray, *marks: tuple[np.ndarray, str]) -> np.ndarray:
    """A pale copy of a picture, with marks on it. Each mark is (height, width) flags and a colour."""
    pale = 255 - (255 - pixels) // 3
    for flags, colour in marks:
        pale[flags] = getrgb(colour)
    return pale


def _extremes(values: np.ndarray) -> list[float]:
    """The least and the greatest finite value, if there is any."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return []
    return [float(finite.min()), float(finite.max())]


def _stretched(values: np.ndarray, extremes: list[float]) -> np.ndarray:
    """Shades from 0 for the least of the extremes to 255 for the greatest."""
    if len(set(extremes)) < 2:
        return np.zeros(values.shape)
    # Halve everything, so that the span is finite.
    limits = min(extremes) / 2, max(extremes) / 2
    return np.nan_to_num(np.interp(values.astype(float) / 2, limits, (0, 255)))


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
