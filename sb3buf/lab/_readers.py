"""Reading PNG, JPEG, .npy and .npz files, alone or as a folder of frames, and never through pickle."""

import fnmatch
import math
import re
import tokenize
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from sb3buf.lab._frames import MOST_CHANNELS, Frames
from sb3buf.storage.keys import Item

_SUFFIXES = ".png", ".jpg", ".jpeg", ".npy"
_FORMATS = "PNG", "JPEG", "NumPy"  # a folder's frames have the first of these that it holds
# What Pillow, NumPy and zipfile raise for a damaged file.
_DAMAGED = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    Image.DecompressionBombError,
)


class FileHeader(NamedTuple):
    """What a file of frames says of itself, before it is decoded."""

    format: str
    size: str  # WIDTHxHEIGHT, or an array's shape
    mode: str  # Pillow's, or an array's dtype
    frames: int = 1
    palette: bytes = b""
    transparent: bool = False


Headers = dict[Path, FileHeader]


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Turn whatever a damaged file raises into a ValueError that names it."""
    try:
        yield
    except _DAMAGED as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


@contextmanager
def open_image(file: Path) -> Iterator[Image.Image]:
    with reading(file), Image.open(file, formats=["PNG", "JPEG"]) as image:
        yield image


def list_files(path: Path, match: str | None = None) -> tuple[Headers, list[Path]]:
    """The files that may hold frames, with their headers, and the others that are not hidden, in natural order."""
    entries = path.glob("[!.]*") if path.is_dir() else [path]
    headers = {}
    others = []
    for entry in sorted(entries, key=_natural_order):
        if match and not fnmatch.fnmatchcase(entry.name, match):
            continue
        if entry.is_file() and (entry == path or entry.suffix.lower() in _SUFFIXES):
            headers[entry] = _file_header(entry)
        else:
            others.append(entry)
    if not headers:
        message = f"{path} holds no PNG files, JPEG files or .npy files"
        if match:
            message += f" that match {match!r}"
        if others:
            message += f", only {names_of(others)}"
        raise ValueError(message)
    return headers, others


def _of_size(headers: Headers, size: tuple[int, int], path: Path) -> Headers:
    chosen = {file: header for file, header in headers.items() if header.size == "{}x{}".format(*size)}
    if not chosen:
        raise ValueError(f"no image in {path} has the size asked for; there are {_census(headers, 'size')}")
    return chosen


def from_files(path: Path, size: tuple[int, int] | None, match: str | None) -> Frames:
    """The frames of an image, or of the files in a folder."""
    found, left_out = list_files(path, match)
    if size is not None:
        found = _of_size(found, size, path)

    # Files of the other formats join only if they are like those of the leading one.
    leading = min((header.format for header in found.values()), key=_FORMATS.index)
    kinds = {(header.size, header.mode) for header in found.values() if header.format == leading}
    headers = {}
    frame_files = []  # for each frame, its file and its number there
    for file, header in found.items():
        if (header.size, header.mode) in kinds:
            headers[file] = header
            frame_files += [(file, number) for number in range(header.frames)]
        else:
            left_out.append(file)
    _check_alike(headers, leading)
    notes = []
    if left_out:
        notes.append(f"left out: {names_of(left_out)}")

    # Where palettes differ, an id means another colour in each file. Some writers only cut a palette short.
    palettes = [header.palette for header in headers.values()]
    palette = max(palettes, key=len)
    mode = None
    if not all(palette.startswith(other) for other in palettes):
        is_transparent = any(header.transparent for header in headers.values())
        mode = "RGBA" if is_transparent else "RGB"
        palette = b""
        notes.append("read as colours, since the files' palettes differ")

    @lru_cache(1)  # an animation can be decoded only from its start
    def decoded(file: Path) -> list[np.ndarray]:
        if leading == "NumPy":
            return [_array_frame(file)]
        return list(decode_image(file, headers[file].frames, mode))

    def read(steps: np.ndarray) -> np.ndarray:
        frames = []
        for step in steps:
            file, number = frame_files[step]
            frames.append(decoded(file)[number])
        return np.stack(frames)[:, None]

    first = read(np.array([0]))
    return Frames(read, len(frame_files), 1, first.shape[2:], first.dtype, "; ".join(notes), palette=palette)


def decode_image(file: Path, count: int, mode: str | None = None) -> Iterator[np.ndarray]:
    """An image's first frames. Without a ``mode`` to convert to, a palette image gives its ids, not their colours."""
    with open_image(file) as image:
        for number in range(count):
            image.seek(number)
            picture = image.convert(mode) if mode else image
            frame = np.asarray(picture)
            if frame.dtype == bool:  # Pillow's true is the byte 255
                frame = frame.view(np.uint8) != 0
            yield frame


def names_of(files: Iterable[Path]) -> str:
    """A name or two for each suffix, and how many more there are like them."""
    by_kind = defaultdict(list)
    for file in sorted(files, key=_natural_order):
        if file.is_dir():
            by_kind["folders"].append(f"{file.name}/")
        else:
            by_kind[f"{file.suffix.lower()} files".strip()].append(file.name)
    listed = []
    for kind, names in by_kind.items():
        if len(names) > 2:
            names = [f"{names[0]} and {len(names) - 1:,} more {kind}"]
        listed += names
    return ", ".join(listed)


def _natural_order(path: Path) -> tuple[str, str]:
    """A key by which ``frame_2`` sorts before ``frame_10``."""
    padded = re.sub("[0-9]+", lambda digits: digits[0].zfill(32), path.name.lower())
    return padded, path.name


def _file_header(file: Path) -> FileHeader:
    if file.suffix.lower() == ".npy":
        array = list_arrays(file).get("")
        if array:
            shape, dtype = array
            return FileHeader("NumPy", str(shape), dtype.name)
    with open_image(file) as image:
        size = f"{image.width}x{image.height}"
        if not isinstance(image, PngImageFile):  # further pictures in a JPEG file are previews
            return FileHeader("JPEG", size, image.mode)
        mode = image.mode
        if len(image.getbands()) > 1 and ";16" in str(image.tile):  # the mode is that of 8 bits, unlike the data
            mode += " of 16 bits"
        palette = bytes(image.palette.palette) if image.palette else b""
        return FileHeader("PNG", size, mode, image.n_frames, palette, "transparency" in image.info)


def _check_alike(headers: Headers, kind: str) -> None:
    """Refuse files whose frames could not form one array, or could not be read exactly."""
    by_name = "choose files by name with --match PATTERN (match= in Python)"
    by_size = "keep one with --size WIDTHxHEIGHT (size= in Python)"
    first = next(iter(headers.values()))
    for file, header in headers.items():
        if header.size != first.size:
            advice = by_name if kind == "NumPy" else by_size
            raise ValueError(f"the {kind} files have mixed sizes: {_census(headers, 'size')}; {advice}")
        if header.mode != first.mode:
            raise ValueError(
                f"the {kind} files have mixed colour modes or dtypes: {_census(headers, 'mode')}; {by_name}"
            )
        if header.mode.endswith("16 bits"):
            raise ValueError(
                f"{file} has several channels of 16 bits, and Pillow would drop the low 8 of each. Save the frames as "
                ".npy instead; cv2.imread(file, cv2.IMREAD_UNCHANGED) reads them whole"
            )


def _census(headers: Headers, field: str) -> str:
    """How many files have each of the commonest sizes or modes, with an example of each."""
    values = {file.name: getattr(header, field) for file, header in headers.items()}
    examples = {value: name for name, value in reversed(values.items())}
    commonest = Counter(values.values()).most_common(4)
    listed = ", ".join(f"{count} of {value} (such as {examples[value]})" for value, count in commonest)
    if len(examples) > len(commonest):
        listed += " and more kinds"
    return listed


def _array_frame(file: Path) -> np.ndarray:
    """The one frame of a .npy file in a folder."""
    array = read_array(file, "")
    if array.ndim > 3 or (array.ndim == 3 and min(len(array), array.shape[-1]) > MOST_CHANNELS):
        raise ValueError(
            f"{file.parent} holds no PNG files or JPEG files, and {file.name} of shape {array.shape} looks like many "
            "frames, where a folder has a file for each; give that file itself"
        )
    if array.dtype.kind not in "biufc" or not array.size:
        raise ValueError(f"{file} holds no frame, but an array of shape {array.shape} and dtype {array.dtype}")
    return np.array(array, array.dtype.newbyteorder("="), order="C", ndmin=1)


def list_arrays(path: Path) -> dict[str, Item]:
    """The shape and dtype of each array in a NumPy file, without its data. That of a .npy file is named ""."""
    headers = {}
    with reading(path), open(path, "rb") as file:
        if not file.peek().startswith(b"PK"):
            return {"": _array_header(file, path.stat().st_size)}
        archive = zipfile.ZipFile(file)
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                name = member.filename.removesuffix(".npy")
                headers[name] = _array_header(archive.open(member), member.file_size)
    if not headers:
        raise ValueError(f"{path} is a ZIP archive without arrays: neither a .npz file nor one of sb3buf's")
    return headers


def read_array(path: Path, name: str) -> np.ndarray:
    """Map a .npy file, or load one array of a .npz file."""
    _, dtype = list_arrays(path)[name]
    if dtype.hasobject:
        raise ValueError(
            f"{path} holds pickled Python objects, which are never loaded. NumPy saves frames of mixed sizes "
            "that way; save one numeric array for each size instead"
        )
    with reading(path):
        if not name:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with np.load(path, allow_pickle=False) as archive:
            return archive[f"{name}.npy"]


def _array_header(file: IO[bytes], file_size: int) -> Item:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    needed = math.prod(shape) * dtype.itemsize
    if file.tell() + needed > file_size and not dtype.hasobject:
        raise ValueError(f"it is truncated: an array of shape {shape} and dtype {dtype} takes {needed:,} bytes")
    return shape, dtype
