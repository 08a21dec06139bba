"""The frames of pictures, animations and videos, which imageio decodes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v3 as iio
import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE

from sb3buf.extras import needs_extra
from sb3buf.lab._frames import Frames, LazyArray, concatenate

# A folder's frames have the first of these formats that it holds. Some of Pillow's others would run a program.
FORMATS = "PNG", "JPEG", "TIFF", "BMP", "WEBP", "PPM", "GIF"


class Header(NamedTuple):
    """What a picture's file says of itself, before it is decoded."""

    format: str
    size: str  # WIDTHxHEIGHT
    mode: str  # Pillow's
    frames: int
    palette: bytes
    transparent: bool


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file into a ValueError that names it."""
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(
            f"{name} is not a picture, a video, or a file of NumPy, HDF5 or sb3buf. "
            "If it is a pickled buffer that you trust, load it in Python and pass the buffer"
        ) from None
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


def header_of(file: Path) -> Header:
    # imageio drops the repeated colours of a palette, and does not tell a file's bits. So this asks Pillow itself.
    with reading(file), Image.open(file, formats=FORMATS) as image:
        kind = str(image.format)
        frames = getattr(image, "n_frames", 1)
        if kind == "MPO":  # a JPEG file with previews
            kind = "JPEG"
            frames = 1
        mode = image.mode
        bits = getattr(image, "tag_v2", {}).get(BITSPERSAMPLE, [8])
        if len(image.getbands()) > 1 and (max(bits) > 8 or ";16B" in str(image.tile) or "65535" in str(image.tile)):
            mode += " of 16 bits"
        palette = b""
        if mode == "P" and image.palette:
            palette = bytes(image.palette.palette if kind == "PNG" else image.getpalette() or [])
        return Header(kind, "{}x{}".format(*image.size), mode, frames, palette, "transparency" in image.info)


def picture_frames(headers: Mapping[Path, Header]) -> LazyArray:
    """The frames of some pictures, one file after another. A palette image gives its ids, not their colours."""
    _check_alike(headers)
    first = next(iter(headers.values()))
    mode = "P" if first.mode == "P" else None
    note = ""

    # Where palettes differ, an id means another colour in each file. Some writers only cut a palette short.
    palettes = [header.palette for header in headers.values()]
    palette = max(palettes, key=len)
    palettes_differ = not all(palette.startswith(other) for other in palettes)
    if palettes_differ:
        note = "read as colours, since the files' palettes differ"
    if palettes_differ or first.format == "GIF":  # each frame of a GIF may have its own
        mode = "RGBA" if any(header.transparent for header in headers.values()) else "RGB"
        palette = b""

    counts = {file: header.frames for file, header in headers.items()}
    frames = _Player("pillow", mode=mode).frames(counts)
    return replace(frames, note=note, palette=palette).as_sliceable(env_axis=False)


def video_frames(file: Path) -> LazyArray:
    """The frames of a video: grey or RGB, and in 16 bits if it has more than 8."""
    with needs_extra("video"):
        import av  # noqa: F401

    with reading(file), iio.imopen(file.absolute(), "r", plugin="pyav") as video:
        stored = video.metadata()["video_format"]
        pixels = "rgb48le" if stored.endswith(("le", "be")) else "rgb24"
        if stored.startswith("gray"):
            pixels = stored
        # A video's own count may be missing or wrong, and a frame that is found by its time may be a neighbour.
        count = sum(1 for _ in video.iter(format=pixels))
    frames = _Player("pyav", format=pixels, constant_framerate=False).frames({file: count})
    return frames.as_sliceable(env_axis=False)


class _Player:
    """Decodes forwards, as animations and videos need. To go back, it opens the file again."""

    def __init__(self, plugin: Any, **options: Any) -> None:
        self._open = lru_cache(1)(lambda file: iio.imopen(file, "r", plugin=plugin))
        self._options = options
        self._latest = 0

    def frames(self, counts: Mapping[Path, int]) -> Frames:
        """The frames of some files, given how many each has."""
        decode = lru_cache(4)(self._decode)
        example = decode(next(iter(counts)), 0)

        def fetch(file: Path, steps: np.ndarray, _: slice) -> np.ndarray:
            frames = np.empty((len(steps), 1, *example.shape), example.dtype)
            for row in np.argsort(steps):
                frame = decode(file, int(steps[row]))
                if (frame.shape, frame.dtype) != (example.shape, example.dtype):
                    raise ValueError(f"frame {steps[row]} of {file} differs from the first in its size or its colours")
                frames[row] = frame
            return frames

        dtype = example.dtype.newbyteorder("=")
        parts = [Frames(partial(fetch, file), count, 1, example.shape, dtype) for file, count in counts.items()]
        return concatenate(parts)

    def _decode(self, file: Path, number: int) -> np.ndarray:
        if number <= self._latest:
            self._open.cache_clear()
        self._latest = number
        with reading(file):
            frame = self._open(file.absolute()).read(index=number, **self._options)
        if frame.dtype == bool:  # Pillow's true is the byte 255
            return frame.view(np.uint8) != 0
        return frame


def _check_alike(headers: Mapping[Path, Header]) -> None:
    """Refuse files whose frames could not form one array, or could not be read exactly."""
    first = next(iter(headers.values()))
    for file, header in headers.items():
        if header.size != first.size:
            raise ValueError(
                f"the pictures have mixed sizes: {census(headers, 'size')}; "
                "keep one with --size WIDTHxHEIGHT (size= in Python)"
            )
        if header.mode != first.mode:
            raise ValueError(
                f"the pictures have mixed colour modes: {census(headers, 'mode')}; "
                "choose files by name with --match PATTERN (match= in Python)"
            )
        if header.mode.endswith("16 bits"):
            raise ValueError(
                f"{file} has several channels of 16 bits, and Pillow would drop the low 8 of each. Save the frames as "
                ".npy instead; cv2.imread(file, cv2.IMREAD_UNCHANGED) reads them whole"
            )


def census(headers: Mapping[Path, Header], field: str) -> str:
    """How many files have each of the commonest sizes or modes, with an example of each."""
    values = {file.name: getattr(header, field) for file, header in headers.items()}
    examples = {value: name for name, value in reversed(values.items())}
    commonest = Counter(values.values()).most_common(4)
    return ", ".join(f"{count} of {value} (such as {examples[value]})" for value, count in commonest)
