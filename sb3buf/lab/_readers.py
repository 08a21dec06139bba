"""The named arrays in a file or a folder. None is read before it is indexed, and no pickle is ever loaded."""

import fnmatch
import math
import zipfile
from collections import defaultdict
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from sb3buf.buffers.episodes import is_mark
from sb3buf.buffers.sources import Sliceable
from sb3buf.lab._axes import MOST_CHANNELS
from sb3buf.lab._contents import by_label
from sb3buf.lab._frames import LazyArray, from_array, stack
from sb3buf.lab._names import EPISODE_NAME, are_views, in_natural_order, is_frame_name, series_of
from sb3buf.lab._pictures import FORMATS, Header, Player, header_of, reading
from sb3buf.storage.keys import Item

Arrays = dict[str, Sliceable]  # by names such as "demo_3/obs/rgb". A lone array has the name ""

_PICTURES = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif"
_VIDEOS = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ogv"
_DATA = *_PICTURES, *_VIDEOS, ".npy", ".npz", ".h5", ".hdf5"
_DEEPEST_FOLDER = 3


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
            return {"": self._pictures([path])}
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
        names = []
        for entry in folder.glob("[!.]*"):
            if entry.is_dir() or fnmatch.fnmatchcase(entry.name, self._match or "*"):
                names.append(entry.name)
        return [folder / name for name in in_natural_order(names)]

    def _pictures(self, files: list[Path]) -> LazyArray:
        """The frames of those pictures that have the size asked for, and the leading format."""
        headers = {file: header_of(file) for file in files}
        if self._size:
            sizes = {header.size for header in headers.values()}
            headers = {file: header for file, header in headers.items() if header.size == "{}x{}".format(*self._size)}
            if not headers:
                raise ValueError(f"no picture has the size asked for; there are {sorted(sizes)[:8]}")

        leading = min((header.format for header in headers.values()), key=FORMATS.index)
        kinds = {(header.size, header.mode) for header in headers.values() if header.format == leading}
        kept: dict[Path, Header] = {}
        for file, header in headers.items():
            if header.format == leading or (header.format == "JPEG" and (header.size, header.mode) in kinds):
                kept[file] = header
            else:
                self.left_out.append(file)
        return self._player.pictures(kept)

    def _folder(self, folder: Path, depth: int) -> Arrays:
        """A folder has a file for each frame, and perhaps further .npy files. Or else each entry has its arrays."""
        entries = self.entries(folder)
        data = [entry for entry in entries if is_data(entry) and (entry.is_file() or depth < _DEEPEST_FOLDER)]
        numpy_files = [entry for entry in data if entry.suffix == ".npy"]
        frame_files = [entry for entry in data if is_picture(entry)]
        frames: LazyArray | None
        if frame_files and not _are_clips(frame_files):
            if are_views(frame_files) and not self._match:
                raise ValueError(f"{folder} has several series of pictures; choose with --match (match= in Python)")
            frames = self._pictures(frame_files)
        else:
            frame_files = [file for file in numpy_files if is_frame_name(file.stem)]
            frames = _stacked(frame_files)

        arrays: Arrays = {}
        if frames:
            data = [file for file in numpy_files if not is_frame_name(file.stem)]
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


def _are_clips(pictures: list[Path]) -> bool:
    """Whether these are GIFs or stacks of TIFF pages, which may each be an episode."""
    first = header_of(pictures[0])
    return first.frames > 1 and all(file.suffix.lower() in (".gif", ".tif", ".tiff") for file in pictures)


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
    if not files or are_views(files):
        return None
    arrays = [_npy_array(file) for file in files]
    examples = {(array.shape, array.dtype.name): file.name for file, array in zip(files, arrays, strict=True)}
    if len({(shape[1:], dtype) for shape, dtype in examples}) > 1 and len(series_of(files)) == 1:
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
