"""Opening data as a whole recording."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from sb3buf.buffers.episodes import is_mark, marks_end
from sb3buf.buffers.nests import Nest
from sb3buf.buffers.sources import Sliceable
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.lab._contents import Buffer, contents_of, is_buffer
from sb3buf.lab._frames import Frames
from sb3buf.lab._opening import Opened, check_numbers, frames_of, open_source, resolve_path
from sb3buf.lab._readers import Arrays, is_data, names_of


def open_recording(
    source: object,
    *,
    axes: str | None = None,
    fields: Sequence[str] | None = None,
    size: tuple[int, int] | None = None,
    match: str | None = None,
    **options: Any,
) -> TrajectoryBuffer:
    """Compress all the arrays of a source, with their episodes. See docs/opening.md.

    The arrays may be flat with flags that end episodes, or have an axis of episodes. Or each episode may have an array,
    a group or a file of its own. The named arguments are those of :func:`open_frames`.

    :param options: those of :meth:`TrajectoryBuffer.from_arrays`, such as ``compression_method`` and ``end_fields``.
    """
    source = resolve_path(source)
    if isinstance(source, TrajectoryBuffer) and not (axes or fields or size or match):
        return TrajectoryBuffer.join([source], **options) if options else source
    if is_buffer(source):
        source, done = _arrays_of_buffer(source)
        if not axes and "end_fields" not in options:
            options = {"done": done} | options
    opened = open_source(source, fields=fields, axes=axes, size=size, match=match)
    parts = [_steps_of(part, opened) for part in opened.parts.parts]
    _report_unused(opened, parts[0])

    lead = [letter for letter in opened.letters if letter in "TE"]
    lengths = {frames.steps for frames in parts[0].values() if isinstance(frames, Frames)}
    if not opened.parts.are_episodes and lead != ["E", "T"] and len(lengths) == 1:
        env_axis = parts[0][opened.names[0]].envs > 1
        return TrajectoryBuffer.from_arrays(_nested(parts[0]), env_axis=env_axis, **options)

    runs = []
    for part in parts:
        for env in range(part[opened.names[0]].envs):
            runs.append({name: leaf.of_env(env) if isinstance(leaf, Frames) else leaf for name, leaf in part.items()})
    split = "end_fields" not in options and any(map(_has_several_episodes, runs))
    return TrajectoryBuffer.from_episodes([_nested(run) for run in runs], split=split, **options)


def _arrays_of_buffer(buffer: Buffer) -> tuple[Arrays, np.ndarray]:
    """A buffer's steps in time order, and the flags that end its episodes."""
    contents = contents_of(buffer)
    if len({len(rows) for rows in contents.rows}) > 1:
        raise ValueError("the envs of this recording hold different numbers of steps, so it can only be opened whole")
    arrays = contents.arrays
    if contents.beside:
        arrays = {f"observation/{name}".removesuffix("/observation"): array for name, array in arrays.items()}
    contents = contents._replace(arrays=arrays | contents.beside)
    return {name: contents.frames(name) for name in contents.arrays}, np.column_stack(contents.ends)


def _steps_of(arrays: Arrays, opened: Opened) -> Arrays:
    """The frames of each array that has the steps, and any numbers that hold for a whole episode."""
    main = opened.names[0]
    steps = frames_of(arrays[main], opened.letters)
    lead = "".join(letter for letter in opened.letters if letter in "TE")
    fields: Arrays = {}
    misfits = {}
    for name, array in arrays.items():
        if _is_text(array) or not (array.shape or opened.parts.are_episodes):
            continue
        check_numbers(name, array)
        if not array.shape:
            fields[name] = array
            continue
        # Pictures that are laid out alike are read alike. Any other array begins with the steps and the envs.
        letters = opened.letters if array.shape == arrays[main].shape else lead.ljust(len(array.shape), ".")
        frames = frames_of(array, letters) if len(letters) == len(array.shape) else None
        if frames is not None and frames.envs == steps.envs and abs(frames.steps - steps.steps) <= 1:
            fields[name] = frames
        else:
            misfits[name] = array.shape
    if misfits:
        raise ValueError(
            f"{main!r} has the shape {arrays[main].shape}, and these do not have its steps: {misfits!s:.500}. To leave "
            f"them out, pass fields={list(fields)}. If they say where episodes end, also pass first= or done=. If each "
            "is an episode, give axes= an E before the letters of one array"
        )
    return fields


def _report_unused(opened: Opened, fields: Arrays) -> None:
    """Refuse to leave out what may hold steps, and warn of the rest."""
    files = [entry for entry in opened.left_out if is_data(entry)]
    if files:
        raise ValueError(f"{names_of(files)} would be left out; choose the files with match=")
    unused = opened.parts.outside | {name: array for name, array in opened.parts.parts[0].items() if name not in fields}
    arrays = [name for name, array in unused.items() if array.shape and not _is_text(array)]
    if arrays:
        raise ValueError(f"{arrays[:20]} belong to no episode; to leave them out, pass fields={list(fields)}")
    if unused or opened.left_out:
        names = ", ".join(filter(None, [*list(unused)[:20], names_of(opened.left_out)]))
        warnings.warn(f"a recording holds only numbers for each step, so these are left out: {names}", stacklevel=3)


def _is_text(array: Sliceable) -> bool:
    return array.dtype.kind in "SU" or bool(h5py.check_string_dtype(array.dtype))


def _has_several_episodes(run: Arrays) -> bool:
    """Whether play goes on after a mark. Some datasets flag all the last steps of an episode, which is no such case."""
    for name, frames in run.items():
        if is_mark(name) and isinstance(frames, Frames):
            values = np.asarray(frames)
            ends = marks_end(name, values[:-1], values[1:])
            if (ends[:-1] & ~ends[1:]).any():
                return True
    return False


def _nested(fields: Mapping[str, Sliceable]) -> Nest:
    """Dicts within dicts, from names such as ``obs/rgb``."""
    nest: dict = {}
    for name, array in fields.items():
        *groups, last = name.split("/")
        if any(name.startswith(f"{other}/") for other in fields):
            raise ValueError(f"{name!r} lies in a group that has the name of an array; choose with fields=")
        branch = nest
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[last] = array
    return nest
