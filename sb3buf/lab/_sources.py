"""Finding the frames in an array, a buffer, a file or a folder."""

import os
from pathlib import Path
from typing import Any

import numpy as np

import sb3buf
from sb3buf.buffers.nests import flatten
from sb3buf.io.container import is_ours
from sb3buf.lab._frames import Frames, from_array
from sb3buf.lab._numpy_files import list_arrays, read_array
from sb3buf.lab._pngs import from_pngs
from sb3buf.storage import CompressedArray
from sb3buf.storage.fields import label
from sb3buf.storage.inputs import as_numbers


def open_frames(
    source: Any,
    *,
    key: str | None = None,
    axes: str | None = None,
    size: tuple[int, int] | None = None,
    match: str | None = None,
) -> Frames:
    """Frames that every function of the lab takes. Files are read as they are needed, where their format allows.

    :param source: an array, a CompressedArray, a TrajectoryBuffer or a compressed replay buffer; or the path
        of a file that holds one, of a .npy or .npz file, or of a folder of PNG files.
    :param key: which array of a .npz file, or which field of a buffer, such as ``"observation/mask"``.
    :param axes: a letter for each axis of a NumPy array: T time, E envs, C channels, H height, W width.
    :param size: keep only the PNG files of this (width, height).
    :param match: keep only the PNG files whose names match this pattern, such as ``"mask_*"``.
    """
    if isinstance(source, Frames):
        _refuse("frames that are open already", key=key, axes=axes, size=size, match=match)
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        kind = file_kind(path)
        if kind == "png":
            _refuse("PNG files", key=key, axes=axes)
            return from_pngs(path, size, match)
        if kind == "numpy":
            _refuse("a NumPy file", size=size, match=match)
            headers = list_arrays(path)
            name = _choose({name: shape for name, (shape, _) in headers.items()}, key, 3)
            return from_array(read_array(path, name, headers[name]), axes)
        source = sb3buf.load(path, mmap=True)
    if isinstance(source, CompressedArray) or hasattr(source, "memory_report"):
        _refuse("sb3buf's own data", axes=axes, size=size, match=match)
        return _from_ours(source, key)
    _refuse("an array", key=key, size=size, match=match)
    return from_array(as_numbers(source, "frames"), axes)


def file_kind(path: Path) -> str:
    """``"png"``, ``"numpy"`` or ``"sb3buf"``, by content and not by name."""
    if path.is_dir():
        return "png"
    if not path.is_file():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if is_ours(path):
        return "sb3buf"
    with open(path, "rb") as file:
        head = file.read(6)
    if head.startswith(b"\x89PNG"):
        return "png"
    if head.startswith((b"\x93NUMPY", b"PK")):
        return "numpy"
    raise ValueError(f"{path} is {'not a .npy, .npz, PNG or sb3buf file' if head else 'empty'}")


def named_arrays(ours: Any) -> tuple[dict[str, Any], np.ndarray]:
    """A buffer's (rows, envs, ...) arrays by name, and the rows that are filled, the oldest first."""
    if isinstance(ours, sb3buf.TrajectoryBuffer):
        return _by_label(ours.fields), ours._ring.row(np.arange(len(ours)))
    if not hasattr(ours, "next_observations"):
        raise TypeError(f"a {type(ours).__name__} lasts for one update; pass its .observations instead")
    rows = np.arange(ours.size())
    return _by_label(ours.observations), np.roll(rows, -ours.pos) if ours.full else rows


def _by_label(nest: Any) -> dict[str, Any]:
    return {label(key): array for key, array in flatten(nest).items()}


def _from_ours(ours: Any, key: str | None) -> Frames:
    if isinstance(ours, CompressedArray):
        _refuse("a lone array", key=key)
        if ours._flat:
            return Frames(lambda steps: ours[steps][:, None], len(ours), 1, ours.shape[1:], ours.dtype)
        array, rows = ours, np.arange(len(ours))
    else:
        arrays, rows = named_arrays(ours)
        array = arrays[_choose({name: array.shape for name, array in arrays.items()}, key, 4)]
    if not len(rows):
        raise ValueError("the buffer is empty")
    return Frames(lambda steps: array[rows[steps]], len(rows), array.shape[1], array.shape[2:], array.dtype)


def _choose(shapes: dict[str, tuple[int, ...]], key: str | None, image_axes: int) -> str:
    """The array asked for, or else the only one that can be meant."""
    listed = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
    if key is not None:
        if list(shapes) == [""]:
            _refuse("a .npy file", key=key)
        if key not in shapes:
            raise ValueError(f"there is no array {key!r}, only {listed}")
        return key
    images = [name for name, shape in shapes.items() if len(shape) >= image_axes]
    for candidates in (list(shapes), images, [name for name in shapes if name == "observation"]):
        if len(candidates) == 1:
            return candidates[0]
    raise ValueError(f"several arrays could be the frames: {listed}; choose one with --key (key= in Python)")


def _refuse(what: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"--{name} ({name}= in Python) does not apply to {what}")
