"""Frames as RGB pixels, in colours that colour-blind readers can tell apart."""

import numpy as np

from sb3buf.envs import CLASS_NAMES

# Okabe and Ito's palette, and four more from Paul Tol's for the classes.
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


def rgb(colour: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)


_CYCLE = list(_OBJECTS.values())
LABEL_COLOURS = np.array([rgb(it) for it in ["#E4E4E4", "#A8A8A8", *(_CYCLE * 24)[:254]]])
CLASS_COLOURS = LABEL_COLOURS.copy()
for _name, _colour in _OBJECTS.items():
    CLASS_COLOURS[CLASS_NAMES.index(_name)] = rgb(_colour)


def as_planes(frame: np.ndarray) -> np.ndarray:
    """Any frame as (planes, height, width)."""
    frame = np.atleast_2d(frame)
    if frame.ndim >= 3 and frame.shape[-1] < min(frame.shape[-3:-1]):
        frame = np.moveaxis(frame, -1, -3)
    return frame.reshape(-1, *frame.shape[-2:])


def to_rgb(frame: np.ndarray) -> np.ndarray:
    """(height, width, 3) uint8. Three planes are colours, and of a stack the newest is shown.

    Small integers are taken for classes, and anything else for shades of grey.
    """
    planes = as_planes(frame)
    planes = planes if len(planes) == 3 else planes[-1:]
    if len(planes) == 1 and planes.dtype.kind in "biu" and planes.min() >= 0 and planes.max() < _MOST_CLASSES:
        return CLASS_COLOURS[planes[0].astype(np.uint8)]
    if planes.dtype != np.uint8:
        values = np.nan_to_num(planes.real.astype(np.float64), posinf=0, neginf=0) / 2  # so that the span is finite
        planes = ((values - values.min()) / (np.ptp(values) or 1) * 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(planes, (3, *planes.shape[1:])).transpose(1, 2, 0))


def faded(pixels: np.ndarray) -> np.ndarray:
    """A pale copy, to draw on."""
    return 255 - (255 - pixels) // 3
