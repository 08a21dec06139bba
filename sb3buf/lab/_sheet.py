"""The widgets' pictures, side by side. Pillow draws them, since matplotlib is too slow to follow a slider."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sb3buf.lab._colours import INK, Picture
from sb3buf.lab._style import findfont

# In pixels: the room for a frame, the step from one column to the next, and a line of text.
_WIDTH = 352
_HEIGHT = 264
_PITCH = 364
_LINE = 22

_FONT = ImageFont.truetype(findfont("DejaVu Sans"), 13)


def draw_sheet(pictures: Sequence[Picture], columns: int) -> Image.Image:
    """Pictures in a grid, each between its title and its legend."""
    aspect = pictures[0].pixels.shape[1] / len(pictures[0].pixels)
    width = int(np.clip(_HEIGHT * aspect, _LINE, _WIDTH))
    height = int(np.clip(_WIDTH / aspect, _LINE, _HEIGHT))
    legend_lines = max(len(picture.legend) for picture in pictures) // 2 + 2
    row_height = height + (1 + legend_lines) * _LINE
    sheet = Image.new("RGB", (columns * _PITCH, math.ceil(len(pictures) / columns) * row_height), "white")
    pen = ImageDraw.Draw(sheet)
    for number, picture in enumerate(pictures):
        left = number % columns * _PITCH
        top = number // columns * row_height
        pen.text((left, top), picture.title, INK, _FONT)
        enlarged = Image.fromarray(picture.pixels).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(enlarged, (left, top + _LINE))
        ends = zip(picture.scale, [(0, 0, 0), (255, 255, 255)], strict=False)
        for entry, (name, colour) in enumerate([*ends, *picture.legend.items()]):
            x = left + entry % 2 * _PITCH // 2
            y = top + height + (entry // 2 + 1) * _LINE + 6
            pen.rectangle((x, y, x + 14, y + 14), colour, INK)
            pen.text((x + 20, y), name, INK, _FONT)
    return sheet


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
