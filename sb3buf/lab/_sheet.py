"""Captioned frames side by side. Drawn with Pillow, which is quick enough to follow a slider."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sb3buf.lab._colours import INK
from sb3buf.lab._style import matplotlib, png

_WIDTH, _HEIGHT, _GAP, _LINE = 512, 384, 16, 32


class Cell(NamedTuple):
    caption: str
    pixels: np.ndarray  # (height, width, 3) uint8
    legend: Mapping[str, np.ndarray] = {}  # colours by name


def sheet(cells: Sequence[Cell], legend_lines: int = 0) -> bytes:
    """A PNG whose size does not depend on the legends, so that the page stays still under a slider."""
    rows, columns = cells[0].pixels.shape[:2]
    height = int(np.clip(_WIDTH * rows / columns, _LINE, _HEIGHT))
    width = int(np.clip(_HEIGHT * columns / rows, _LINE, _WIDTH))
    bottom = _LINE + height + 8
    image = Image.new("RGB", (len(cells) * (_WIDTH + _GAP) - _GAP, bottom + legend_lines * _LINE), "white")
    pen = ImageDraw.Draw(image)
    for number, (caption, pixels, legend) in enumerate(cells):
        left = number * (_WIDTH + _GAP)
        pen.text((left, 0), caption, INK, _font(22))
        image.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (left, _LINE))
        entries, room = list(legend.items()), 2 * legend_lines
        if len(entries) > room:
            entries[room - 1 :] = [(f"and {len(entries) - room + 1} more", np.full(3, 255))]
        for place, (name, colour) in enumerate(entries):
            x, y = left + place % 2 * _WIDTH // 2, bottom + place // 2 * _LINE
            pen.rectangle((x, y + 2, x + 20, y + 22), tuple(colour.tolist()))
            pen.text((x + 28, y), _shortened(name, _WIDTH // 2 - 32), INK, _font(20))
    return png(image)


def _shortened(text: str, width: int) -> str:
    while _font(20).getlength(text) > width:
        text = text[:-2] + "…"
    return text


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
