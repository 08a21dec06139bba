"""Finding the frames in an array, a buffer, a file or a folder."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sb3buf.files import load
from sb3buf.io.container import is_ours
from sb3buf.io.snapshots import is_snapshot
from sb3buf.lab._contents import Contents, contents_of, contents_of_nest, is_buffer
from sb3buf.lab._frames import Frames, from_array
from sb3buf.lab._readers import from_files, list_arrays, read_array
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.keys import Shape


def open_frames(
    source: object,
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
    options = {"key": key, "axes": axes, "size": size, "match": match}
    source = resolve_path(source)
    if isinstance(source, Path):
        if file_kind(source) == "frames":
            _allow(options, "images and folders", "size", "match")
            return from_files(source, size, match)
        shapes = {name: shape for name, (shape, _) in list_arrays(source).items()}
        if "" in shapes:
            _allow(options, "a .npy file", "axes")
        _allow(options, "a .npz file", "key", "axes")
        return from_array(read_array(source, _choose(shapes, key)), axes)
    if isinstance(source, Frames):
        _allow(options, "frames that are open already")
        if not len(source):
            raise ValueError("this slice holds no frames")
        return source
    if isinstance(source, CompressedArray):
        _allow(options, "a CompressedArray")
        return _from_compressed(source)
    if is_buffer(source):
        _allow(options, "a buffer", "key")
        return _from_contents(contents_of(source), key)
    if isinstance(source, Mapping):
        _allow(options, "a dict", "key")
        return _from_contents(contents_of_nest(source), key)
    _allow(options, "an array", "axes")
    return from_array(source, axes)


def _allow(options: Mapping[str, object], kind: str, *names: str) -> None:
    """Refuse any option but those that apply to this kind of source."""
    for name, value in options.items():
        if value is not None and name not in names:
            raise ValueError(f"--{name} ({name}= in Python) does not apply to {kind}")


def resolve_path(source: object) -> object:
    """Map a file from ``sb3buf.save``, and turn any other path into a Path. What is no path is returned as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    if file_kind(path) == "sb3buf":
        return load(path, mmap=True)
    return path


def file_kind(path: Path) -> str:
    """``"frames"`` for an image or a folder of them, ``"numpy"`` or ``"sb3buf"``, by content and not by name."""
    if path.is_dir():
        return "sb3buf" if is_snapshot(path) else "frames"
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


def _from_compressed(array: CompressedArray) -> Frames:
    if len(array.arrangement.lead) == 1 or array.arrangement.by_env:  # there is no axis of envs
        return Frames(lambda steps: array[steps][:, None], len(array), 1, array.shape[1:], array.dtype)
    return Frames(array.__getitem__, len(array), array.shape[1], array.shape[2:], array.dtype)


def _from_contents(contents: Contents, key: str | None) -> Frames:
    if key is not None:
        shapes = {name: array.shape for name, array in contents.arrays.items()}
        return contents.frames(_choose(shapes, key))
    name, *others = contents.pictures()
    frames = contents.frames(name)
    if not others:
        return frames
    choices = " or ".join(repr(other) for other in others)
    return replace(frames, note=f"{name!r} alone; --key, or key= in Python, chooses {choices}")


def _choose(shapes: dict[str, Shape], key: str | None) -> str:
    """The name of the array that was asked for, or else of the only one that can be meant."""
    listed = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
    if key is not None:
        if key not in shapes:
            raise ValueError(f"there is no array {key!r}, only {listed}")
        return key
    images = [name for name, shape in shapes.items() if len(shape) >= 3]
    for candidates in (list(shapes), images):
        if len(candidates) == 1:
            return candidates[0]
    if "observation" in shapes:
        return "observation"
    raise ValueError(f"several arrays could be the frames: {listed}; choose one with --key (key= in Python)")
