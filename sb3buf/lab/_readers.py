"""Reading PNG, JPEG, .npy and .npz files, alone or as a folder of frames, and never through pickle."""

import fnmatch
import math
import re
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from sb3buf.lab._lazy_frames import MOST_CHANNELS, Frames

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".npy": "NumPy"}  # a folder's frames are the first found
_UNREADABLE = (OSError, SyntaxError, EOFError, ValueError, Image.DecompressionBombError)
_PNG_DEPTH = 24  # the byte of a PNG file that holds the bits of a channel

ArrayHeader = tuple[tuple[int, ...], np.dtype]

_PIECE_BYTES = 1 << 20
_DAMAGED = (ValueError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class FileHeader(NamedTuple):
    format: str
    size: str  # WIDTHxHEIGHT, or an array's shape
    mode: str  # Pillow's, or an array's dtype
    frames: int = 1
    cut: bool = False  # Pillow would keep only the high byte of each value
    palette: bytes = b""
    transparent: bool = False


def natural_order(path: Path) -> tuple[list[Any], str]:
    """``frame_2`` comes before ``frame_10``."""
    parts = re.split(r"([0-9]+)", path.name.lower())
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], path.name


def list_files(path: Path, match: str | None = None) -> tuple[dict[Path, FileHeader], list[Path]]:
    """In natural order: the files that may hold frames with their headers, and the others that are not hidden."""
    entries = [it for it in path.iterdir() if it.name[0] != "."] if path.is_dir() else [path]
    entries = sorted((it for it in entries if fnmatch.fnmatchcase(it.name, match or "*")), key=natural_order)
    headers = {it: _file_header(it) for it in entries if it.is_file() and (it == path or it.suffix.lower() in _FORMATS)}
    others = [it for it in entries if it not in headers]
    if not headers:
        found = f", only {names_of(others)}" if others else ""
        raise ValueError(
            f"{path} holds no PNG files, JPEG files or .npy files{f' that match {match!r}' * bool(match)}{found}"
        )
    return headers, others


def from_files(path: Path, size: tuple[int, int] | None, match: str | None) -> Frames:
    found, others = list_files(path, match)
    if size is not None:
        every, found = found, {file: it for file, it in found.items() if it.size == "{}x{}".format(*size)}
        if not found:
            raise ValueError(f"no image in {path} has the size asked for; there are {_census(every, 'size')}")
    leading = next(name for name in _FORMATS.values() if any(it.format == name for it in found.values()))
    kinds = {(it.size, it.mode) for it in found.values() if it.format == leading}
    headers = {file: it for file, it in found.items() if (it.size, it.mode) in kinds}
    _check_alike(headers, leading)
    if leading == "NumPy" and _is_many(shape := list_arrays(file := next(iter(headers)))[""][0]):
        raise ValueError(
            f"{path} holds no PNG files or JPEG files, and {file.name} of shape {shape} looks like many frames, where "
            "a folder has a file for each; give that file itself"
        )

    places = [(file, number) for file, header in headers.items() for number in range(header.frames)]
    palette = max((header.palette for header in headers.values()), key=len)
    mode = None
    # Where palettes differ, an id means another colour in each file. Some writers only cut a palette short.
    if not all(palette.startswith(header.palette) for header in headers.values()):
        mode = "RGBA" if any(header.transparent for header in headers.values()) else "RGB"
        palette = b""
    decoded = lru_cache(1)(lambda file: _pixels(file, headers[file], mode))  # an animation decodes from its start
    left_out = sorted([*others, *(found.keys() - headers.keys())], key=natural_order)
    notes = [f"left out: {names_of(left_out)}"] if left_out else []
    if mode:
        notes.append("read as colours, since the files' palettes differ")

    def read(steps: np.ndarray) -> np.ndarray:
        return np.stack([decoded(file)[number] for file, number in (places[step] for step in steps)])[:, None]

    first = read(np.array([0]))
    return Frames(read, len(places), 1, first.shape[2:], first.dtype, "; ".join(notes), (), palette)


def verify(file: Path) -> None:
    """Check an image to its end."""
    with _opened(file) as image:
        image.verify() if image.format == "PNG" else image.load()


def decode(file: Path, header: FileHeader) -> None:
    """Decode every frame, and keep none."""
    if header.format == "NumPy":
        read_through(file)
        return
    verify(file)
    with _opened(file) as image:
        for number in range(header.frames):
            image.seek(number)
            image.load()


def names_of(files: list[Path]) -> str:
    """A name for each suffix, and how many more there are like it."""
    groups: dict[str, list[str]] = {}
    for file in files:
        suffix = "folders" if file.is_dir() else f"{file.suffix.lower()} files".strip()
        groups.setdefault(suffix, []).append(file.name + "/" * file.is_dir())
    return ", ".join(
        ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1:,} more {suffix}"
        for suffix, names in groups.items()
    )


def _is_many(shape: tuple[int, ...]) -> bool:
    return len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[-1]) > MOST_CHANNELS)


def _check_alike(headers: dict[Path, FileHeader], kind: str) -> None:
    by_name = "choose files by name with --match PATTERN (match= in Python)"
    if len({it.size for it in headers.values()}) > 1:
        cure = by_name if kind == "NumPy" else "keep one with --size WIDTHxHEIGHT (size= in Python)"
        raise ValueError(f"the {kind} files have mixed sizes: {_census(headers, 'size')}; {cure}")
    if len({it.mode for it in headers.values()}) > 1:
        what = "dtypes" if kind == "NumPy" else "colour modes"
        raise ValueError(f"the {kind} files have mixed {what}: {_census(headers, 'mode')}; {by_name}")
    if cut := [file for file, it in headers.items() if it.cut]:
        raise ValueError(
            f"{cut[0]} has several channels of 16 bits, and Pillow would drop the low 8 of each. Save the frames as "
            ".npy instead; cv2.imread(file, cv2.IMREAD_UNCHANGED) reads them whole"
        )


def _file_header(file: Path) -> FileHeader:
    if file.suffix.lower() == ".npy" and (array := list_arrays(file).get("")):
        return FileHeader("NumPy", str(array[0]), array[1].name)
    with _opened(file) as image:
        size = "{}x{}".format(*image.size)
        if image.format != "PNG":  # further pictures in a JPEG file are previews
            return FileHeader("JPEG", size, image.mode)
        with open(file, "rb") as raw:
            cut = raw.read(_PNG_DEPTH + 1)[-1] == 16 and len(image.getbands()) > 1
        mode = f"{image.mode};16" if cut else image.mode
        palette = bytes(image.palette.palette) if image.mode == "P" and image.palette else b""
        return FileHeader("PNG", size, mode, getattr(image, "n_frames", 1), cut, palette, "transparency" in image.info)


def _pixels(file: Path, header: FileHeader, mode: str | None) -> list[np.ndarray]:
    """A file's frames. Without a ``mode`` to convert to, a palette image gives its ids and not their colours."""
    if header.format == "NumPy":
        array = read_array(file, "", list_arrays(file)[""])
        if array.dtype.kind not in "biufc" or not array.size:
            raise ValueError(f"{file} holds no frame, but an array of shape {array.shape} and dtype {array.dtype}")
        return [np.array(array, array.dtype.newbyteorder("="), order="C", ndmin=1)]
    with _opened(file) as image:
        pictures = ImageSequence.Iterator(image) if header.frames > 1 else [image]
        frames = [np.asarray(picture.convert(mode) if mode else picture) for picture in pictures]
        if len(frames) < header.frames:
            raise EOFError(f"it has {len(frames)} of its {header.frames} frames")
    return [it.view(np.uint8) != 0 if it.dtype == bool else it for it in frames]  # Pillow's true is the byte 255


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=["PNG", "JPEG"]) as image:
            yield image
    except _UNREADABLE as error:
        raise ValueError(f"{file} is not a readable PNG or JPEG file: {error}") from None


def _census(headers: dict[Path, FileHeader], field: str) -> str:
    kinds = {file: getattr(header, field) for file, header in headers.items()}
    examples = {kind: file.name for file, kind in reversed(kinds.items())}
    counts = Counter(kinds.values())
    listed = ", ".join(f"{count} of {kind} (such as {examples[kind]})" for kind, count in counts.most_common(4))
    return listed + (f" and {len(counts) - 4} more kinds" if len(counts) > 4 else "")


def list_arrays(path: Path) -> dict[str, ArrayHeader]:
    """The shape and dtype of each array, without reading its data. That of a .npy file is named ""."""
    with _reading(path), open(path, "rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            return {"": _array_header(file, path.stat().st_size)}
        with zipfile.ZipFile(file) as archive:
            members = [it for it in archive.infolist() if it.filename.endswith(".npy")]
            headers = {
                it.filename.removesuffix(".npy"): _array_header(archive.open(it), it.file_size) for it in members
            }
    if not headers:
        raise ValueError(f"{path} is a ZIP archive without arrays: neither a .npz file nor one of sb3buf's")
    return headers


def read_array(path: Path, name: str, header: ArrayHeader) -> np.ndarray:
    if header[1].hasobject:
        raise ValueError(
            f"{path} holds pickled Python objects, which are never loaded. NumPy saves frames of mixed sizes "
            "that way; save one numeric array for each size instead"
        )
    with _reading(path):
        if not name:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with zipfile.ZipFile(path) as archive:
            return np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False)


def verify_archive(path: Path) -> None:
    """Check the checksums of a .npz file. A .npy file has none."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        if name := archive.testzip():
            raise ValueError(f"{name} does not match its checksum")


def members_of(path: Path) -> list[str]:
    """The files within a .npz file."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        return archive.namelist()


def read_through(path: Path, member: str | None = None) -> None:
    """Read a file, or a member of it, to its end, where a member's checksum is compared. Nothing is kept."""
    with _reading(path if member is None else f"{member} in {path}"), ExitStack() as stack:
        source = path if member is None else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)), member)
        with source.open("rb") as file:
            while file.read(_PIECE_BYTES):
                pass


def _array_header(file: IO[bytes], size: int) -> ArrayHeader:
    oldest = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if oldest else np.lib.format.read_array_header_2_0)(file)
    needed, found = math.prod(shape) * dtype.itemsize, size - file.tell()
    if found < needed and not dtype.hasobject:
        raise ValueError(f"an array of shape {shape} and dtype {dtype} takes {needed:,} bytes, and {found:,} are there")
    return shape, dtype


@contextmanager
def _reading(what: Path | str) -> Iterator[None]:
    try:
        yield
    except _DAMAGED as error:
        raise ValueError(f"{what} is damaged or truncated: {error}") from None
