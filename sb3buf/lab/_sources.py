"""Finding the frames in an array, a buffer, a file or a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sb3buf
from sb3buf.io.container import is_ours
from sb3buf.lab._buffers import Contents, contents_of, contents_of_nest, is_buffer
from sb3buf.lab._folders import from_files
from sb3buf.lab._frames import Frames, from_array
from sb3buf.lab._numpy_files import list_arrays, read_array
from sb3buf.storage import CompressedArray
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

    :param source: an array, a CompressedArray, any buffer, or a dict of a buffer's arrays; or the path of a file
        from ``sb3buf.save``, of a .npy or .npz file, of a PNG or JPEG file, or of a folder with a file for each frame.
    :param key: which array of a .npz file, or which field of a buffer, such as ``"observation/mask"``.
        A buffer's largest image is the default.
    :param axes: a letter for each axis of a NumPy array: T time, E envs, C channels, H height, W width.
    :param size: keep only the images of this (width, height).
    :param match: keep only the files whose names match this pattern, such as ``"mask_*"``.
    :return: a sequence of frames, env after env. It has ``steps``, ``envs``, and a frame's ``shape``, ``dtype`` and
        ``frame_bytes``. ``first(count)`` gives its beginning, and ``read(steps)`` gives some steps of every env.
        It can be sliced, and ``CompressedArray.from_array`` and ``TrajectoryBuffer.from_arrays`` take it.
    """
    if isinstance(source, Frames):
        _refuse("frames that are open already", key=key, axes=axes, size=size, match=match)
        if not len(source):
            raise ValueError("this slice holds no frames")
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        kind = file_kind(path)
        if kind == "frames":
            _refuse("images and folders", key=key, axes=axes)
            return from_files(path, size, match)
        if kind == "numpy":
            _refuse("a NumPy file", size=size, match=match)
            headers = list_arrays(path)
            name = _choose({name: shape for name, (shape, _) in headers.items()}, key)
            return from_array(read_array(path, name, headers[name]), axes)
        source = sb3buf.load(path, mmap=True)
    if isinstance(source, CompressedArray):
        _refuse("a CompressedArray", key=key, axes=axes, size=size, match=match)
        return _from_ours(source)
    if is_buffer(source) or isinstance(source, Mapping):
        _refuse("a buffer", axes=axes, size=size, match=match)
        return _from_contents(contents_of(source) if is_buffer(source) else contents_of_nest(source), key)
    _refuse("an array", key=key, size=size, match=match)
    return from_array(as_numbers(source, "frames"), axes)


def file_kind(path: Path) -> str:
    """``"frames"`` for an image or a folder, ``"numpy"`` or ``"sb3buf"``, by content and not by name."""
    if path.is_dir():
        return "frames"
    if not path.is_file():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if is_ours(path):
        return "sb3buf"
    with open(path, "rb") as file:
        head = file.read(6)
    if head.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return "frames"
    if head.startswith((b"\x93NUMPY", b"PK")):
        return "numpy"
    if not head:
        raise ValueError(f"{path} is empty")
    raise ValueError(
        f"{path} is not a .npy, .npz, PNG, JPEG or sb3buf file. "
        "If it is a pickled buffer that you trust, load it in Python and pass the buffer"
    )


def _from_ours(ours: CompressedArray) -> Frames:
    if ours._flat:
        return Frames(lambda steps: ours[steps][:, None], len(ours), 1, ours.shape[1:], ours.dtype)
    return Frames(ours.__getitem__, len(ours), ours.shape[1], ours.shape[2:], ours.dtype)


def _from_contents(contents: Contents, key: str | None) -> Frames:
    if key is not None:
        return contents.frames(_choose({name: array.shape for name, array in contents.arrays.items()}, key))
    name, *others = contents.pictures()
    if not others:
        return contents.frames(name)
    return contents.frames(name, f"{name!r} alone; --key, or key= in Python, chooses {' or '.join(map(repr, others))}")


def _choose(shapes: dict[str, tuple[int, ...]], key: str | None) -> str:
    """The array asked for, or else the only one that can be meant."""
    listed = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
    if key is not None:
        if list(shapes) == [""]:
            _refuse("a .npy file", key=key)
        if key not in shapes:
            raise ValueError(f"there is no array {key!r}, only {listed}")
        return key
    images = [name for name, shape in shapes.items() if len(shape) >= 3]
    for candidates in (list(shapes), images, [name for name in shapes if name == "observation"]):
        if len(candidates) == 1:
            return candidates[0]
    raise ValueError(f"several arrays could be the frames: {listed}; choose one with --key (key= in Python)")


def _refuse(what: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"--{name} ({name}= in Python) does not apply to {what}")
