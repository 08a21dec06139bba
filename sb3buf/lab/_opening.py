"""Opening data of any kind, as the frames of one array or as a whole recording.

``_readers.py`` finds the arrays, ``_layouts.py`` parts them into episodes, and ``_axes.py`` finds their steps and envs.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3buf.buffers.episodes import is_mark
from sb3buf.buffers.names import role_of
from sb3buf.buffers.nests import children
from sb3buf.buffers.sources import Sliceable
from sb3buf.files import load
from sb3buf.io.container import is_ours
from sb3buf.io.snapshots import is_snapshot
from sb3buf.lab._axes import only_reading, stated_letters
from sb3buf.lab._contents import by_label, contents_of, is_buffer, likeliest_frames, top_name
from sb3buf.lab._frames import Frames, concatenate, from_array, stack
from sb3buf.lab._layouts import Parts, field_of, find_parts
from sb3buf.lab._names import names_of
from sb3buf.lab._readers import Arrays, Reader, is_text
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.inputs import as_sliceable, on_host


class Opened(NamedTuple):
    """A source whose episodes and axes are known, and which has not been read."""

    parts: Parts
    names: list[str]  # of the fields that could be the frames, the likeliest first
    letters: str  # for the axes of that one
    outside: Arrays  # the arrays that belong to no episode
    left_out: list[Path]


def open_frames(
    source: object,
    *,
    key: str | None = None,
    axes: str | None = None,
    fields: Sequence[str] | None = None,
    size: tuple[int, int] | None = None,
    match: str | None = None,
) -> Frames:
    """Frames that every function of the lab takes. Files are read as they are needed, where their format allows.

    A video or an animation is decoded forwards, and again from its start when you go back, so read those in order.
    Episodes whose dtypes differ get one that holds them all. Files of unknown kinds are skipped, and the ``repr`` of
    the result names them.

    :param source: an array, a dict or a group of arrays, a CompressedArray or any buffer; or the path of a picture,
        a video, a file of NumPy, HDF5 or sb3buf, or a folder. See docs/data.md.
    :param key: which array, such as ``"observation/mask"``. The largest image is the default.
    :param axes: a letter for each axis: T time, E envs or episodes, S stack, C channels, H height, W width.
    :param fields: look only at the arrays or groups of these names.
    :param size: keep only the pictures of this (width, height).
    :param match: keep only the files whose names match this pattern, such as ``"mask_*"``.
    :return: a sequence of frames, env after env. It has ``steps``, ``envs``, and a frame's ``shape``, ``dtype`` and
        ``frame_bytes``. ``first(count)`` gives its beginning, and ``read(steps)`` gives some steps of every env.
        It can be sliced, and ``CompressedArray.from_array`` and ``TrajectoryBuffer.from_arrays`` take it.
    """
    source = resolve_path(source)
    opened = open_source(source, key, fields, axes, size, match)
    name, *others = opened.names
    if others and isinstance(source, Path) and role_of(top_name(name)) != "observation":
        first, *_ = opened.parts.values()
        raise ValueError(f"several arrays could be the frames; choose with --key (key= in Python): {_listed(first)}")
    return frames_in(opened)


def frames_in(opened: Opened) -> Frames:
    """The frames of the likeliest array, one episode after another."""
    name, *others = opened.names
    episodes = [frames_of(array, opened.letters) for array in field_of(opened.parts, name)]
    frames = episodes[0] if len(episodes) == 1 else concatenate(episodes)
    notes = [frames.note]
    if others:
        notes.append(f"{name!r} alone; --key, or key= in Python, chooses among {others[:8]}")
    if opened.left_out:
        notes.append(f"left out: {names_of(opened.left_out)}")
    return replace(frames, note="; ".join(filter(None, notes)))


def open_source(
    source: object,
    key: str | None = None,
    fields: Sequence[str] | None = None,
    axes: str | None = None,
    size: tuple[int, int] | None = None,
    match: str | None = None,
) -> Opened:
    """Find the arrays, episodes and axes of a resolved source, or raise an error that names what settles them."""
    reader = Reader(size, match)
    if isinstance(source, Path):
        arrays = arrays_in(source, reader)
    elif size or match:
        raise ValueError("--size and --match (size= and match= in Python) apply only to files and folders")
    else:
        arrays = _arrays_of(source, axes)

    # A first letter that no array has an axis for says what the parts are: episodes, or steps.
    letters = (axes or "").upper()
    spare = letters[:1] if len(letters) > max(len(array.shape) for array in arrays.values()) else ""
    is_one_run = is_buffer(source) or any(isinstance(array, CompressedArray) for array in arrays.values())
    are_named = key in arrays or (fields and set(fields) <= set(arrays))
    if is_one_run or (are_named and not spare):
        parts = {"": {name or "observation": array for name, array in arrays.items()}}
        outside: Arrays = {}
    else:
        parts, outside = find_parts(arrays, are_parted=bool(spare))
    if fields is not None:
        lead_axes = 2 if not spare and {"T", "E"} <= set(letters) else 1
        parts = {name: _selected(part, fields, lead_axes) for name, part in parts.items()}
        outside = {}
    first, *_ = parts.values()
    if spare == "T" and "" not in parts:
        first = {name: stack(field_of(parts, name)) for name, array in first.items() if not is_text(array)}
        parts = {"": first}
    elif spare == "E" and "" not in parts:
        letters = letters[1:]

    pictures = {name: array for name, array in first.items() if not _counts_steps(name)}
    names = likeliest_frames(pictures or first, 2 if is_buffer(source) else 1) if key is None else [key]
    array = _checked_frames(first, names[0])
    if not letters:
        beside = [other.shape for name, other in first.items() if name != names[0] and _counts_steps(name)]
        letters = _known_axes(array) or only_reading(array.shape, beside, is_part="" not in parts)
    return Opened(parts, names, stated_letters(letters, array.shape), outside, reader.left_out)


def _checked_frames(arrays: Arrays, name: str) -> Sliceable:
    if name not in arrays:
        raise ValueError(f"there is no array {name!r}, only {_listed(arrays)}")
    array = arrays[name]
    check_numbers(name, array)
    if not array.shape or 0 in array.shape:
        raise ValueError(f"{name!r} of shape {array.shape} holds no frames")
    return array


def _listed(arrays: Arrays) -> str:
    return ", ".join(f"{name!r} {array.shape}" for name, array in arrays.items())[:1000]


def frames_of(array: Sliceable, letters: str) -> Frames:
    """The frames of an array, with what its origin knows of them."""
    origin = getattr(array, "origin", None)
    if not isinstance(origin, Frames):
        return from_array(array, letters)
    if letters.rstrip(".") == _known_axes(array):
        return origin
    frames = from_array(array, letters)
    return replace(frames, note=origin.note, palette=origin.palette, class_names=origin.class_names)


def resolve_path(source: object) -> object:
    """Map a file from ``sb3buf.save``, and turn any other path into a Path. What is no path is returned as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    if path.is_dir():
        is_saved = is_snapshot(path)
    elif path.is_file():
        is_saved = is_ours(path)
    else:
        raise FileNotFoundError(f"there is no file or folder {path}")
    return load(path, mmap=True) if is_saved else path


def arrays_in(path: Path, reader: Reader) -> Arrays:
    arrays = reader.arrays(path)
    if not arrays:
        others = f", only {names_of(reader.left_out)}" if reader.left_out else ""
        raise ValueError(f"{path} holds no arrays, pictures or videos that can be used{others}")
    return arrays


def check_numbers(name: str, array: Sliceable) -> None:
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"{name!r} holds no numbers, but the dtype {array.dtype}. Nothing pickled is loaded, nor rows of mixed "
            "sizes, such as Minari's JPEG images. To leave it out, name the others as fields=[...]"
        )


def _arrays_of(source: object, axes: str | None) -> Arrays:
    """The arrays of what is no path."""
    if is_buffer(source):
        contents = contents_of(source)
        source = {name: contents.frames(name) for name in contents.arrays}
    elif isinstance(source, list) and source and children(source[0]):
        source = {f"episode_{number}": episode for number, episode in enumerate(source)}
    elif children(source) is None or isinstance(source, tuple):
        source = {"observation": source if isinstance(source, Frames) else as_sliceable(source, "frames")}
    arrays = by_label(source)
    for name, leaf in arrays.items():
        if isinstance(leaf, Frames):
            # These are (steps, envs, ...), and also a sequence of frames. The letters say which is meant.
            is_sequence = axes is not None and (axes.upper() == "T" or len(axes) == len(leaf.shape) + 1 > 2)
            arrays[name] = leaf.as_sliceable(env_axis=not is_sequence)
        elif not isinstance(getattr(leaf, "dtype", None), np.dtype):
            arrays[name] = np.asarray(on_host(leaf))
    if not arrays:
        raise ValueError("the source holds no arrays")
    return arrays


def _selected(arrays: Arrays, fields: Sequence[str], lead_axes: int) -> Arrays:
    """The arrays that have one of some names, or lie in a group of that name; and the marks of their episodes."""
    if isinstance(fields, str) or not fields:
        raise ValueError(f"fields must be a list of names, not {fields!r}")
    prefixes = tuple(f"{field}/" for field in fields)
    for prefix in prefixes:
        if not any(f"{name}/".startswith(prefix) for name in arrays):
            raise ValueError(f"there is no field {prefix[:-1]!r} among {list(arrays)[:20]}")
    chosen = {name: array for name, array in arrays.items() if f"{name}/".startswith(prefixes)}
    leads = {array.shape[:lead_axes] for array in chosen.values()}
    marks = {name: array for name, array in arrays.items() if is_mark(name) and not is_text(array)}
    return chosen | {name: array for name, array in marks.items() if array.shape[:lead_axes] in leads}


def _known_axes(array: Sliceable) -> str:
    """The leading axes of an array that knows them, and otherwise nothing."""
    if isinstance(array, CompressedArray):
        return "T" if len(array.arrangement.lead) == 1 or array.arrangement.by_env else "TE"
    origin = getattr(array, "origin", None)
    if isinstance(origin, Frames):
        return "TE"[: len(array.shape) - len(origin.shape)]
    return ""


def _counts_steps(name: str) -> bool:
    """Whether an array has a few numbers for each step, so that its shape shows the leading axes."""
    return role_of(top_name(name)) in ("action", "reward") or is_mark(name)
