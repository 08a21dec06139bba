"""Captioned frames side by side. Drawn with Pillow, which is quick enough to follow a slider."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sb3buf.lab._colours import INK
from sb3buf.lab._style import matplotlib

_WIDTH, _HEIGHT, _GAP, _LINE = 512, 320, 16, 32


class Cell(NamedTuple):
    caption: str
    pixels: np.ndarray  # (height, width, 3) uint8
    legend: Mapping[str, np.ndarray] = {}  # colours by name


def draw_cells(cells: Sequence[Cell], legend_lines: int = 0, legend_cells: int = 1) -> Image.Image:
    """A picture whose size does not depend on the legends, so that the page stays still under a slider.

    :param legend_cells: how many cells wide a legend is.
    """
    rows, columns = cells[0].pixels.shape[:2]
    height = int(np.clip(_WIDTH * rows / columns, _LINE, _HEIGHT))
    width = int(np.clip(_HEIGHT * columns / rows, _LINE, _WIDTH))
    bottom, across = _LINE + height + 8, 2 * legend_cells
    image = Image.new("RGB", (len(cells) * (_WIDTH + _GAP) - _GAP, bottom + legend_lines * _LINE), "white")
    pen = ImageDraw.Draw(image)
    for number, (caption, pixels, legend) in enumerate(cells):
        left = number * (_WIDTH + _GAP)
        pen.text((left, 0), _shortened(caption, _WIDTH, 22), INK, _font(22))
        image.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (left, _LINE))
        for place, (name, colour) in enumerate(_fitted(legend, pixels, across * legend_lines)):
            x, y = left + place % across * (_WIDTH + _GAP) // 2, bottom + place // across * _LINE
            pen.rectangle((x, y + 2, x + 20, y + 22), tuple(colour.tolist()))
            pen.text((x + 28, y), _shortened(name, _WIDTH // 2 - 32, 20), INK, _font(20))
    return image


def _fitted(legend: Mapping[str, np.ndarray], pixels: np.ndarray, room: int) -> list[tuple[str, np.ndarray]]:
    """At most ``room`` entries. Of a longer legend, those whose colours cover most of the picture, largest first."""
    entries = list(legend.items())
    if len(entries) > room > 0:
        packing = np.array([1 << 16, 1 << 8, 1])  # a colour as one number, which is quicker to count
        areas = dict(zip(*np.unique(pixels @ packing, return_counts=True), strict=True))
        entries.sort(key=lambda entry: -areas.get(entry[1] @ packing, 0))
        entries[room - 1 :] = [(f"and {len(entries) - room + 1} more", np.full(3, 255))]
    return entries[:room]


def lines_for(entries: int, legend_cells: int = 1) -> int:
    return math.ceil(entries / (2 * legend_cells))


def _shortened(text: str, width: int, size: int) -> str:
    text = text[:width]
    while _font(size).getlength(text) > width:
        text = text[:-2] + "…"
    return text


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
