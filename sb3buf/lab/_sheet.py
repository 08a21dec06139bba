"""Captioned frames side by side. They are drawn with Pillow, which is quick enough to follow a slider."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sb3buf.lab._colours import INK, Picture
from sb3buf.lab._style import findfont
from sb3buf.lab.text import shortened

# In pixels: the room for a frame, the step from one cell to the next, and a line of text.
_WIDTH = 512
_HEIGHT = 320
_PITCH = 528
_LINE = 32

_FONT = ImageFont.truetype(findfont("DejaVu Sans"), 20)


def draw_sheet(pictures: Sequence[Picture], columns: int, room: int = 0) -> Image.Image:
    """Pictures in a grid, each above its scale and its legend.

    :param room: how many entries a legend may have; by default, as many as the longest has. A fixed number keeps the
        page still under a slider.
    """
    room = room or max(len(picture.legend) for picture in pictures)
    aspect = pictures[0].pixels.shape[1] / len(pictures[0].pixels)
    width = int(np.clip(_HEIGHT * aspect, _LINE, _WIDTH))
    height = int(np.clip(_WIDTH / aspect, _LINE, _HEIGHT))
    legend_top = _LINE + height + 8
    row_height = legend_top + math.ceil(room / 2 + 1) * _LINE  # the scale takes a line
    sheet = Image.new("RGB", (columns * _PITCH, math.ceil(len(pictures) / columns) * row_height), "white")
    pen = ImageDraw.Draw(sheet)
    for number, picture in enumerate(pictures):
        left = number % columns * _PITCH
        top = number // columns * row_height
        pen.text((left, top), picture.title, INK, _FONT)
        enlarged = Image.fromarray(picture.pixels).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(enlarged, (left, top + _LINE))
        top += legend_top
        if picture.scale:
            low, high = picture.scale
            start = left + int(_FONT.getlength(low)) + 8
            pen.text((left, top), low, INK, _FONT)
            greys = np.linspace([picture.darkest] * 20, 255, 256, dtype=np.uint8, axis=1)
            sheet.paste(Image.fromarray(greys), (start, top + 2))
            pen.text((start + 264, top), high, INK, _FONT)
            top += _LINE
        for entry, (name, colour) in enumerate(_fitted(picture, room)):
            x = left + entry % 2 * _PITCH // 2
            y = top + entry // 2 * _LINE
            pen.rectangle((x, y + 2, x + 20, y + 22), colour)
            pen.text((x + 28, y), shortened(name), INK, _FONT)
    return sheet


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=4)
    return file.getvalue()


def _fitted(picture: Picture, room: int) -> list[tuple]:
    """At most ``room`` entries. Of a longer legend, those whose colours cover most of the picture, largest first."""
    entries = list(picture.legend.items())
    if len(entries) > room:
        entries.sort(key=lambda entry: -(picture.pixels == entry[1]).all(axis=-1).sum())
        entries[room - 1 :] = [(f"and {len(entries) - room + 1} more", (255, 255, 255))]
    return entries
