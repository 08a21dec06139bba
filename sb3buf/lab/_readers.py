"""The named arrays in a file or a folder. None is read before it is indexed, and no pickle is ever loaded."""

import fnmatch
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from sb3buf.buffers.episodes import is_mark
from sb3buf.buffers.sources import Sliceable
from sb3buf.lab._axes import MOST_CHANNELS
from sb3buf.lab._contents import by_label
from sb3buf.lab._frames import LazyArray, from_array, stack
from sb3buf.lab._pictures import FORMATS, Header, Player, census, header_of, reading
from sb3buf.storage.keys import Item

Arrays = dict[str, Sliceable]  # by names such as "demo_3/obs/rgb". A lone array has the name ""

_PICTURES = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif"
_VIDEOS = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ogv"
_DATA = *_PICTURES, *_VIDEOS, ".npy", ".npz", ".h5", ".hdf5"
_DEEPEST_FOLDER = 3

EPISODE_NAME = re.compile(r"(?<![a-z])(ep|episode|demo|traj|trajectory|rollout|run|trial)s?[\W_]?\d+", re.IGNORECASE)


class Reader:
    """Finds the arrays in a path.

    :ivar left_out: the entries of folders that are in no array, although ``size`` and ``match`` allow them.
    """

    def __init__(self, size: tuple[int, int] | None = None, match: str | None = None) -> None:
        self.left_out: list[Path] = []
        self._size = size
        self._match = match
        self._player = Player()
        # A .npz file can only be read an array at a time. A folder may have thousands, so only a few are kept.
        self._archive = lru_cache(4)(lambda file: cache(np.load(file).__getitem__))

    def arrays(self, path: Path, depth: int = 0) -> Arrays:
        kind = file_kind(path)
        if kind == "folder":
            return self._folder(path, depth)
        if kind == "picture":
            return {"": self._player.pictures(self.headers([path]))}
        if kind == "video":
            return {"": self._player.video(path)}
        if kind == ".npy":
            return {"": _npy_array(path)}
        with reading(path):
            if kind == "HDF5":
                with h5py.File(path) as file:
                    return by_label(_hdf5_arrays(file, path, ""))
            return by_label(self._npz_arrays(path))

    def entries(self, folder: Path) -> list[Path]:
        """What a folder holds, in order, apart from what is hidden or does not match."""
        entries = {}
        for entry in folder.glob("[!.]*"):
            if entry.is_dir() or fnmatch.fnmatchcase(entry.name, self._match or "*"):
                entries[entry.name] = entry
        return [entries[name] for name in in_natural_order(entries)]

    def headers(self, pictures: list[Path]) -> dict[Path, Header]:
        """Those of the pictures that have the size asked for, and the leading format."""
        found = {file: header_of(file) for file in pictures}
        wanted = found
        if self._size:
            wanted = {file: header for file, header in found.items() if header.size == "{}x{}".format(*self._size)}
        if not wanted:
            raise ValueError(f"no picture has the size asked for; there are {census(found, 'size')}")

        leading = min((header.format for header in wanted.values()), key=FORMATS.index)
        kinds = {(header.size, header.mode) for header in wanted.values() if header.format == leading}
        headers = {}
        for file, header in wanted.items():
            if header.format == leading or (header.format == "JPEG" and (header.size, header.mode) in kinds):
                headers[file] = header
            else:
                self.left_out.append(file)
        return headers

    def _folder(self, folder: Path, depth: int) -> Arrays:
        """A folder has a file for each frame, and perhaps further .npy files. Or else each entry has its arrays."""
        entries = self.entries(folder)
        data = [entry for entry in entries if is_data(entry) and (entry.is_file() or depth < _DEEPEST_FOLDER)]
        numpy_files = [entry for entry in data if entry.suffix == ".npy"]
        frame_files = [entry for entry in data if is_picture(entry)]
        frames: LazyArray | None
        if frame_files and not _are_clips(frame_files):
            if _are_views(frame_files) and not self._match:
                raise ValueError(f"{folder} has several series of pictures; choose with --match (match= in Python)")
            frames = self._player.pictures(self.headers(frame_files))
        else:
            frame_files = [file for file in numpy_files if _is_frame_name(file.stem)]
            frames = _stacked(frame_files)

        arrays: Arrays = {}
        if frames:
            data = [file for file in numpy_files if not _is_frame_name(file.stem)]
            arrays = _by_episode(frames, frame_files)
            has_marks = any(is_mark(file.stem) for file in data)
            if has_marks or (data and "" in arrays):
                arrays = {"observation": frames}
        for entry in data:
            stem = entry.name if entry.is_dir() else entry.stem
            for inner, array in self.arrays(entry, depth + 1).items():
                name = f"{stem}/{inner}".rstrip("/")
                if name in arrays:
                    raise ValueError(f"two files in {folder} hold {name!r}; choose with --match (match= in Python)")
                arrays[name] = array

        unused = set(entries).difference(data, frame_files)
        self.left_out += [entry for entry in unused if entry.is_file() or not self._match]
        return arrays

    def _npz_arrays(self, path: Path) -> Arrays:
        def read(name: str, index: object) -> np.ndarray:
            with reading(f"{name} in {path}"):
                return self._archive(path)(name)[index]

        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                if member.endswith(".npy"):
                    shape, dtype = _npy_header(archive.open(member), archive.getinfo(member).file_size)
                    arrays[member.removesuffix(".npy")] = LazyArray(shape, dtype, partial(read, member))
        return arrays


def file_kind(path: Path) -> str:
    """A video is known by its suffix, and any other file by its content."""
    if path.is_dir():
        return "folder"
    if path.suffix.lower() in _VIDEOS:
        return "video"
    with open(path, "rb") as file:
        head = file.read(6)
    if head == b"\x93NUMPY":
        return ".npy"
    if head.startswith(b"PK"):
        return ".npz"
    return "HDF5" if h5py.is_hdf5(path) else "picture"


def is_data(entry: Path) -> bool:
    """Whether an entry of a folder may hold steps."""
    return entry.is_dir() or entry.suffix.lower() in _DATA


def is_picture(entry: Path) -> bool:
    return entry.suffix.lower() in _PICTURES and entry.is_file()


def is_text(array: Sliceable) -> bool:
    return array.dtype.kind in "SU" or bool(h5py.check_string_dtype(array.dtype))


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Names as a person would order them: ``frame_2`` before ``frame_10``, and ``t=0.25`` before ``t=0.5``."""
    names = list(names)
    # With a 1.10 and no 1.05, the dots part two counts, so it follows 1.9.
    tails = re.findall(r"\d\.(\d{2,4})(?!\d)", " ".join(names))
    has_counts = any(tail.endswith("0") for tail in tails) and not any(tail.startswith("0") for tail in tails)
    fraction = "" if has_counts else r"(?:\.\d+)?"
    number = re.compile(rf"((?:(?<![^_=])-)?\d+{fraction})")

    def key(name: str) -> tuple[list, str]:
        stem = re.sub(r"\.[a-z]\w*$", "", name.casefold())
        pieces: list[Any] = number.split(stem)
        pieces[1::2] = map(Decimal, pieces[1::2])
        return pieces, name

    return sorted(names, key=key)


def names_of(entries: Iterable[Path]) -> str:
    """The first few names, and how many more there are."""
    names = in_natural_order(entry.name + "/" * entry.is_dir() for entry in entries)
    if len(names) > 5:
        names[4:] = [f"and {len(names) - 4:,} more"]
    return ", ".join(names)


def _are_clips(pictures: list[Path]) -> bool:
    """Whether these are GIFs or stacks of TIFF pages, which may each be an episode."""
    first = header_of(pictures[0])
    return first.frames > 1 and all(file.suffix.lower() in (".gif", ".tif", ".tiff") for file in pictures)


def _series(files: list[Path]) -> Counter:
    """How many files there are of each name, apart from its numbers."""
    return Counter(re.sub(r"\d", "", file.stem) for file in files)


def _are_views(files: list[Path]) -> bool:
    """Whether the files are several series of one length, such as ``rgb_0``, ``rgb_1``, ``seg_0`` and ``seg_1``."""
    series = _series(files)
    return len(series) > 1 and min(series.values()) == max(series.values()) > 1


def _is_frame_name(stem: str) -> bool:
    return bool(re.search(r"\d", EPISODE_NAME.sub("", stem)))


def _by_episode(frames: LazyArray, files: list[Path]) -> Arrays:
    """The frames of each episode, if every frame has a file that names one, as in ``ep2_frame7.png``."""
    matches = [EPISODE_NAME.search(file.stem) for file in files]
    names = [match[0] for match in matches if match]
    if not frames.origin or len(names) != frames.shape[0]:
        return {"": frames}
    rows = defaultdict(list)
    for row, name in enumerate(names):
        rows[name].append(row)
    return {name: frames.origin[chosen].as_sliceable(env_axis=False) for name, chosen in rows.items()}


def _stacked(files: list[Path]) -> LazyArray | None:
    """The arrays of some .npy files as one, unless they differ as episodes or fields do."""
    if not files or _are_views(files):
        return None
    arrays = [_npy_array(file) for file in files]
    examples = {(array.shape, array.dtype.name): file.name for file, array in zip(files, arrays, strict=True)}
    if len({(shape[1:], dtype) for shape, dtype in examples}) > 1 and len(_series(files)) == 1:
        raise ValueError(
            f"the .npy files have mixed sizes or dtypes: {examples!s:.200}; choose with --match (match= in Python)"
        )
    if len(examples) > 1:
        return None
    shape = arrays[0].shape
    if len(shape) > 3 or (len(shape) == 3 and min(shape[0], shape[-1]) > MOST_CHANNELS):
        return stack(arrays)  # each file may have many frames
    return from_array(stack(arrays), "T" + "." * len(shape)).as_sliceable(env_axis=False)


def _npy_array(path: Path) -> LazyArray:
    """The file is mapped anew for each read, since a folder may have more files than a process can keep open."""

    def read(index: object) -> np.ndarray:
        with reading(path):
            return np.load(path, mmap_mode="r")[index]

    with reading(path), open(path, "rb") as file:
        return LazyArray(*_npy_header(file, path.stat().st_size), read)


def _npy_header(file: IO[bytes], file_size: int) -> Item:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if file.tell() + math.prod(shape) * dtype.itemsize > file_size and not dtype.hasobject:
        raise ValueError(f"it is too short for an array of shape {shape} and dtype {dtype}")
    return shape, dtype


def _hdf5_arrays(node: h5py.Group | h5py.Dataset, path: Path, name: str) -> Sliceable:
    """A nest like the node. The file is opened anew for each read, since nobody can write to it while it is open."""
    if isinstance(node, h5py.Group):
        return {child: _hdf5_arrays(node[child], path, f"{name}/{child}") for child in node}

    def read(index: object) -> np.ndarray:
        with reading(f"{name} in {path}"), h5py.File(path) as file:
            return file[name][index]

    return LazyArray(node.shape or (), node.dtype, read)
