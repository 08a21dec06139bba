"""The frames of pictures, animations and videos, which imageio decodes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v3 as iio
import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from sb3buf.extras import needs_extra
from sb3buf.lab._frames import Frames, LazyArray

# A folder's frames have the first of these formats that it holds. Some of Pillow's others would run a program.
FORMATS = "PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF"
_CHANGED_MODES = "several channels of 16 bits", "uint32 or int8"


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
            f"{name} is not a picture, a video, or a file of NumPy, HDF5 or sb3buf, of a kind that can be read. "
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
        tags = getattr(image, "tag_v2", {})
        bits = max(tags.get(BITSPERSAMPLE, [16 if ";16B" in str(image.tile) else 8]))
        is_signed = 2 in tags.get(SAMPLEFORMAT, [])
        if bits > 8 and len(image.getbands()) > 1:
            mode = "several channels of 16 bits"
        elif (mode, is_signed) in (("I", False), ("L", True)) and kind == "TIFF":
            mode = "uint32 or int8"
        palette = b""
        if mode == "P" and image.palette:
            palette = bytes(image.palette.palette if kind == "PNG" else image.getpalette() or [])
        return Header(kind, "{}x{}".format(*image.size), mode, frames, palette, "transparency" in image.info)


class Player:
    """Decodes forwards, as animations and videos need, and opens a file again to go back. It keeps only a few open."""

    def __init__(self) -> None:
        self._open = lru_cache(8)(lambda file, plugin: iio.imopen(file, "r", plugin=plugin))
        self._decode = lru_cache(8)(self._decode_anew)
        self._latest: dict[Path, int] = {}  # the frame of each file that was decoded last

    def pictures(self, headers: Mapping[Path, Header]) -> LazyArray:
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

        frames = self._frames({file: header.frames for file, header in headers.items()}, plugin="pillow", mode=mode)
        return replace(frames, note=note, palette=palette).as_sliceable(env_axis=False)

    def video(self, file: Path) -> LazyArray:
        """The frames of a video: grey or RGB, and in 16 bits if it has more than 8."""
        with needs_extra("video"):
            import av  # noqa: F401

        with reading(file), iio.imopen(file.absolute(), "r", plugin="pyav") as video:
            pixels = video.metadata()["video_format"]
            if re.match(r"gray(9|1[024])", pixels):
                raise ValueError(f"imageio would change the values of {pixels}; save it with 8 or 16 bits")
            if not pixels.startswith("gray"):
                pixels = "rgb48le" if pixels.endswith(("le", "be")) else "rgb24"
            # A video's own count may be missing or wrong, and a frame that is found by its time may be a neighbour.
            count = sum(1 for _ in video.iter(format=pixels))
        frames = self._frames({file: count}, plugin="pyav", format=pixels, constant_framerate=False)
        return frames.as_sliceable(env_axis=False)

    def _frames(self, counts: Mapping[Path, int], **options: Any) -> Frames:
        """The frames of some files, given how many each has."""
        places = [(file, number, count) for file, count in counts.items() for number in range(count)]
        example = self._decode(*places[0], **options)

        def fetch(steps: np.ndarray, _: slice) -> np.ndarray:
            frames = np.empty((len(steps), 1, *example.shape), example.dtype)
            for row in np.argsort(steps):
                file, number, count = places[steps[row]]
                frame = self._decode(file, number, count, **options)
                if (frame.shape, frame.dtype) != (example.shape, example.dtype):
                    raise ValueError(f"frame {number} of {file} differs from the first in its size or its colours")
                frames[row] = frame
            return frames

        return Frames(fetch, len(places), 1, example.shape, example.dtype)

    def _decode_anew(self, file: Path, number: int, count: int, plugin: str, **options: Any) -> np.ndarray:
        if number <= self._latest.get(file, -1):
            self._open.cache_clear()
        self._latest[file] = number
        with reading(file):
            if count == 1:  # so it need not stay open
                frame = iio.imread(file.absolute(), index=0, plugin=plugin, **options)
            else:
                frame = self._open(file.absolute(), plugin).read(index=number, **options)
        if frame.dtype == bool:  # Pillow's true is the byte 255
            return frame.view(np.uint8) != 0
        return frame.astype(frame.dtype.newbyteorder("="), copy=False)


def _check_alike(headers: Mapping[Path, Header]) -> None:
    """Refuse files whose frames could not form one array, or could not be read exactly."""
    first_file, first = next(iter(headers.items()))
    for file, header in headers.items():
        if header.size != first.size or header.mode != first.mode:
            raise ValueError(
                f"the pictures differ: {first_file.name} is {first.size} {first.mode}, but {file.name} is "
                f"{header.size} {header.mode}. Choose some with --size WIDTHxHEIGHT or --match PATTERN (size= or "
                "match= in Python)"
            )
        if header.mode in _CHANGED_MODES:
            raise ValueError(
                f"{file} has {header.mode}, whose values Pillow would change. Save the frames as .npy instead; "
                "cv2.imread(file, cv2.IMREAD_UNCHANGED) reads them whole"
            )
