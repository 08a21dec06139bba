"""Frames as RGB pixels. The commonest classes get colours that colour-blind readers can tell apart."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3buf.codecs.layout import Layout, detect
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._lazy_frames import Frames

# Okabe and Ito's palette, and more from Paul Tol's for the classes.
BLUE, ORANGE, GREEN, RED, SKY, PINK, YELLOW = "#0072B2 #E69F00 #009E73 #D55E00 #56B4E9 #CC79A7 #F0E442".split()  # noqa: SIM905
GREY, INK = "#8C8C8C", "#222222"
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
_MOST_CLASSES = 64
_MOST_IDS = 32  # an image with more of its palette's colours is a picture, which needs no legend
_GREY_RAMP = np.arange(256, dtype=np.uint8).repeat(3).tobytes()
_VOID = 255  # segmentation data sets mark unlabelled pixels so
_SPECIAL: dict[str, tuple[Any, str]] = {
    "infinity": (np.isposinf, SKY),
    "minus infinity": (np.isneginf, ORANGE),
    "NaN": (np.isnan, PINK),
}

Legend = dict[str, np.ndarray]

_PLACES, _STEPS = 5, 4


def rgb(colour: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)


def _label_colours() -> np.ndarray:
    """256 colours. After the chosen ones, each is as far as it can be from all before it."""
    colours = [rgb(it) for it in ("#FFFFFF", INK, "#E4E4E4", "#A8A8A8", *_OBJECTS.values())]
    grid = np.array(list(itertools.product(range(30, 256, 25), repeat=3)))
    weights = np.array([3, 4, 2])  # the eye is keenest on green
    nearest = np.min([(grid - it) ** 2 @ weights for it in colours], axis=0)
    while len(colours) < _VOID + 2:
        colours.append(grid[nearest.argmax()])
        nearest = np.minimum(nearest, (grid - colours[-1]) ** 2 @ weights)
    return np.array([*colours[2:], rgb("#505050")], np.uint8)


def _class_colours() -> np.ndarray:
    """The same colours, with each of Doom's common objects in its own."""
    chosen = {CLASS_NAMES.index(name): place for place, name in enumerate(_OBJECTS, 2)}
    others = (place for place in range(256) if place not in chosen.values())
    return LABEL_COLOURS[[chosen[value] if value in chosen else next(others) for value in range(256)]]


LABEL_COLOURS = _label_colours()


CLASS_COLOURS = _class_colours()


def as_planes(frame: np.ndarray) -> np.ndarray:
    """Any frame as (planes, height, width)."""
    frame = np.atleast_2d(frame)
    if frame.ndim >= 3 and frame.shape[-1] < min(frame.shape[-3:-1]):
        frame = np.moveaxis(frame, -1, -3)
    return frame.reshape(-1, *frame.shape[-2:])


class Painter:
    """Draws frames like ``samples`` all in one way, so that a value keeps its colour from frame to frame.

    Small integers are classes, three planes are colours, and anything else is grey. Of a stack, it draws the newest.
    A frame from a palette image has its file's colours.

    :param layout: how the frames are stacked, where that is known.
    :param names: of the classes.
    """

    def __init__(self, samples: Sequence[np.ndarray], layout: Layout | None = None, names: Sequence[str] = ()) -> None:
        self.layout, self._names = layout or Layout.unstacked(samples[0].shape), names
        planes = np.stack([self._newest(it) for it in samples], axis=1)
        rgba = len(planes) == 4 and _looks_like_alpha(planes)
        self._shown = slice(3) if rgba else slice(-1 if len(planes) % 3 else -3, None)
        self._opaque = float(planes[3].real.max()) if rgba else 0.0
        values = planes[self._shown].real
        self._classes = len(values) == 1 and values.dtype.kind in "biu" and _looks_like_classes(values)
        self._range = _finite_range(values)

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """(height, width, 3) uint8."""
        planes = self._newest(frame).real
        values = planes[self._shown]
        if (palette := palette_of(frame)) is not None:
            return palette[values[0]]
        if self._classes:
            return CLASS_COLOURS[values[0].astype(np.uint8)]
        shades = values
        if values.dtype != np.uint8:  # halved, so that the span is finite
            low, high = _finite_range(np.array([*self._range, *_finite_range(values)]))
            halves = np.clip(np.nan_to_num(values.astype(np.float64)), low, high) / 2
            shades = np.nan_to_num((halves - low / 2) / (high / 2 - low / 2 or 1)) * 255
        if self._opaque > 0:  # over grey, on which both black and white show
            alpha = np.clip(np.nan_to_num(planes[3] / self._opaque), 0, 1)
            shades = np.rint(alpha * shades + (1 - alpha) * rgb(GREY)[0])
        pixels = np.broadcast_to(shades, (3, *shades.shape[1:])).transpose(1, 2, 0).astype(np.uint8, order="C")
        for is_special, colour in _SPECIAL.values() if values.dtype.kind == "f" else ():
            pixels[is_special(values).any(axis=0)] = rgb(colour)
        return pixels

    def legend(self, *frames: np.ndarray) -> Legend:
        """The colours in some frames that stand for something."""
        values = np.stack([self._newest(it)[self._shown].real for it in frames])
        if (palette := palette_of(frames[-1])) is not None:
            ids = np.unique(values).tolist()
            alike = all(np.array_equal(palette_of(it), palette) for it in frames)  # type: ignore[arg-type]
            return {f"id {it}": palette[it] for it in ids} if alike and len(ids) <= _MOST_IDS else {}
        if self._classes:
            return class_legend(values, self._names)
        return {name: rgb(colour) for name, (is_special, colour) in _SPECIAL.items() if is_special(values).any()}

    def _newest(self, frame: np.ndarray) -> np.ndarray:
        newest = np.atleast_2d(self.layout.frames(frame[None])[0, -1])
        return newest.reshape(-1, *newest.shape[-2:])


def to_rgb(frame: np.ndarray) -> np.ndarray:
    """A frame on its own, as :class:`Painter` draws it."""
    return Painter([frame])(frame)


def palette_of(frame: np.ndarray) -> np.ndarray | None:
    """The (256, 3) colours of a palette image. None for other frames, and where each id is its own shade of grey."""
    palette = getattr(frame, "palette", b"")[: len(_GREY_RAMP)]
    if _GREY_RAMP.startswith(palette):
        return None
    return np.frombuffer(palette.ljust(len(_GREY_RAMP), b"\0"), np.uint8).reshape(256, 3)


def class_legend(mask: np.ndarray, names: Sequence[str] = ()) -> Legend:
    def name(value: int) -> str:
        return f"{value} {names[value]}" if 0 <= value < len(names) else f"class {value}"

    return {name(value): CLASS_COLOURS[value % 256] for value in map(int, np.unique(mask))}


def faded(pixels: np.ndarray) -> np.ndarray:
    """A pale copy, to draw on."""
    return 255 - (255 - pixels) // 3


def _finite_range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (np.nan, np.nan)


def _looks_like_classes(values: np.ndarray) -> bool:
    return all(-1 <= it < _MOST_CLASSES or it in (_VOID, 65535) for it in np.unique(values).tolist())


def _looks_like_alpha(planes: np.ndarray) -> bool:
    """Alpha is mostly opaque or clear, and the colours are less so. The planes of a stack are all alike."""
    opaque = planes[3].real.max()
    if not opaque >= planes[:3].real.max() > 0:
        return bool(opaque > 0 and (planes[3] == opaque).all())
    extreme = ((planes == opaque) | (planes == 0)).reshape(4, -1).mean(axis=1)
    full_scale = opaque in (255, 65535) or (planes.dtype.kind == "f" and opaque == 1)
    return bool((planes[3] == opaque).all() or (full_scale and extreme[3] > max(extreme[:3].mean() + 0.02, 0.5)))


def layout_of(frames: Frames) -> Layout:
    return detect(_glimpses(frames), Layout.unstacked(frames.shape))


def painter_of(frames: Frames) -> Painter:
    # Rows that scroll can pass for a stack, and should still be drawn whole.
    layout = layout_of(frames) if len(frames.shape) > 2 else Layout.unstacked(frames.shape)
    return Painter([item for place in _glimpses(frames) for item in place], layout, frames.class_names)


def _glimpses(frames: Frames) -> np.ndarray:
    """(places, steps, *shape): a few steps in a row, at places throughout the first env."""
    steps = min(_STEPS, frames.steps)
    starts = np.unique(np.linspace(0, frames.steps - steps, _PLACES, dtype=int))
    return np.stack([frames.read(start + np.arange(steps))[:, 0].copy() for start in starts])
