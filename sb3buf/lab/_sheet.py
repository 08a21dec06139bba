"""Captioned frames side by side. They are drawn with Pillow, which is quick enough to follow a slider."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sb3buf.lab._colours import INK, Legend
from sb3buf.lab._style import findfont
from sb3buf.lab.text import shortened

# In pixels: the room for a frame, the step from one cell to the next, and a line of text.
_WIDTH = 512
_HEIGHT = 320
_PITCH = 528
_LINE = 32

_FONT = ImageFont.truetype(findfont("DejaVu Sans"), 20)


class Cell(NamedTuple):
    caption: str
    pixels: np.ndarray  # (height, width, 3) uint8
    legend: Legend | None = None


def draw_cells(cells: Sequence[Cell], room: int, columns: int = 2) -> Image.Image:
    """A picture whose size does not depend on the legends, so that the page stays still under a slider.

    :param room: how many entries a legend may have.
    :param columns: how many columns a legend has. Two are as wide as a cell.
    """
    aspect = cells[0].pixels.shape[1] / len(cells[0].pixels)
    width = int(np.clip(_HEIGHT * aspect, _LINE, _WIDTH))
    height = int(np.clip(_WIDTH / aspect, _LINE, _HEIGHT))
    legend_top = _LINE + height + 8
    sheet = Image.new("RGB", (len(cells) * _PITCH, legend_top + math.ceil(room / columns) * _LINE), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (caption, pixels, legend) in enumerate(cells):
        left = number * _PITCH
        pen.text((left, 0), caption, INK, _FONT)
        sheet.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (left, _LINE))
        for entry, (name, colour) in enumerate(_fitted(legend or {}, pixels, room)):
            x = left + entry % columns * _PITCH // 2
            y = legend_top + entry // columns * _LINE
            pen.rectangle((x, y + 2, x + 20, y + 22), tuple(colour))
            pen.text((x + 28, y), shortened(name), INK, _FONT)
    return sheet


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=4)
    return file.getvalue()


def _fitted(legend: Legend, pixels: np.ndarray, room: int) -> list[tuple[str, np.ndarray]]:
    """At most ``room`` entries. Of a longer legend, those whose colours cover most of the picture, largest first."""
    entries = list(legend.items())
    if len(entries) > room:
        entries.sort(key=lambda entry: -(pixels == entry[1]).all(axis=-1).sum())
        entries[room - 1 :] = [(f"and {len(entries) - room + 1} more", np.full(3, 255))]
    return entries
