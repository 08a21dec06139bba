"""Opening data as a whole recording."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3buf.buffers.episodes import describes_step, is_mark, is_start_mark, marks_end
from sb3buf.buffers.nests import Nest
from sb3buf.buffers.sources import Sliceable
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.lab._contents import Buffer, contents_of, is_buffer
from sb3buf.lab._frames import Frames
from sb3buf.lab._layouts import field_of
from sb3buf.lab._names import names_of
from sb3buf.lab._opening import Opened, check_numbers, frames_of, open_source, resolve_path
from sb3buf.lab._readers import Arrays, is_data, is_text


def open_recording(
    source: object,
    *,
    axes: str | None = None,
    fields: Sequence[str] | None = None,
    size: tuple[int, int] | None = None,
    match: str | None = None,
    **options: Any,
) -> TrajectoryBuffer:
    """Compress all the arrays of a source, with their episodes. See docs/data.md.

    The arrays may be flat with flags that end episodes, or have an axis of episodes. Or each episode may have an array,
    a group or a file of its own. The named arguments are those of :func:`open_frames`.

    A field whose dtype differs between episodes gets one that holds them all. Text and lone numbers outside the
    episodes are skipped, and so are files of unknown kinds, unless they are named like a field, as ``rewards.csv``
    is. Text within an episode, or text or a lone number beside flat arrays, is refused, since it may mark the
    episodes; leave it out with ``fields``. A lone number within an episode goes to each of its steps.

    :param options: those of ``TrajectoryBuffer.from_arrays``, such as ``compression_method`` and ``end_fields``.
    """
    source = resolve_path(source)
    if isinstance(source, TrajectoryBuffer) and not (axes or fields or size or match):
        return TrajectoryBuffer.join([source], **options) if options else source
    if is_buffer(source):
        source, done = _arrays_of_buffer(source)
        if done.any() and "end_fields" not in options:
            options = {"done": done} | options
    return recording_of(open_source(source, fields=fields, axes=axes, size=size, match=match), **options)


def recording_of(opened: Opened, **options: Any) -> TrajectoryBuffer:
    """Compress all that was opened."""
    fields_by_part = _fields_by_part(opened)
    first = fields_by_part[0]
    main = first[opened.names[0]]

    has_envs_first = 0 <= opened.letters.find("E") < opened.letters.find("T")
    if "" in opened.parts and not has_envs_first and len({frames.steps for frames in first.values()}) == 1:
        return TrajectoryBuffer.from_arrays(_nested(first), env_axis=main.envs > 1, **options)
    if options.keys() & {"done", "first"}:
        raise ValueError(
            "done= and first= are for flat arrays with a row for each step; name flags as end_fields=[...]"
        )

    runs = []
    for part in fields_by_part:
        for env in range(main.envs):
            runs.append({name: leaf.of_env(env) if isinstance(leaf, Frames) else leaf for name, leaf in part.items()})
    split = "end_fields" not in options and _have_several_episodes(runs)
    return TrajectoryBuffer.from_episodes([_nested(run) for run in runs], split=split, **options)


def _arrays_of_buffer(buffer: Buffer) -> tuple[Arrays, np.ndarray]:
    """A buffer's steps in time order, and the flags that end its episodes."""
    contents = contents_of(buffer)
    if len({len(rows) for rows in contents.rows}) > 1:
        raise ValueError("the envs of this recording hold different numbers of steps, so it can only be opened whole")
    contents = contents._replace(arrays=contents.fields())
    return {name: contents.frames(name) for name in contents.arrays}, np.column_stack(contents.ends)


def _fields_by_part(opened: Opened) -> list[Arrays]:
    """For each part, the frames of its arrays, and any numbers that hold for a whole episode."""
    parts = opened.parts
    arrays = {name: array for part in parts.values() for name, array in part.items()}
    names = [name for name, array in arrays.items() if not is_text(array) and (array.shape or "" not in parts)]
    for name in names:
        check_numbers(name, arrays[name])
    columns = [field_of(parts, name) for name in names]
    fields = [_steps_of(dict(zip(names, row, strict=True)), opened) for row in zip(*columns, strict=True)]

    # Nothing that may speak of the steps is left out unasked. Text or a lone number may be what marks the episodes.
    files = [entry for entry in opened.left_out if is_data(entry) or describes_step(entry.stem)]
    if files:
        raise ValueError(f"{names_of(files)} would be left out; choose the files with match=")
    outside = [name for name, array in opened.outside.items() if array.shape and not is_text(array)]
    if outside:
        raise ValueError(f"{outside[:20]} belong to no episode; to leave them out, pass fields={names}")
    unfit = [name for name in arrays if name not in names]
    if unfit:
        raise ValueError(f"{unfit[:20]} have no numbers for each step; to leave them out, pass fields={names}")
    return fields


def _steps_of(arrays: Arrays, opened: Opened) -> Arrays:
    """The arrays of one part as frames, if they all have its steps."""
    main = arrays[opened.names[0]]
    steps = frames_of(main, opened.letters)
    lead = "".join(letter for letter in opened.letters if letter in "TE")
    fields = {name: array for name, array in arrays.items() if not array.shape}
    for name, array in arrays.items():
        if array.shape and len(array.shape) >= len(lead):
            # Pictures that are laid out alike are read alike. Any other array begins with the steps and the envs.
            letters = lead.ljust(len(array.shape), ".")
            if array.shape == main.shape:
                letters = opened.letters
            frames = frames_of(array, letters)
            if frames.envs == steps.envs and abs(frames.steps - steps.steps) <= 1:
                fields[name] = frames
    misfits = {name: array.shape for name, array in arrays.items() if name not in fields}
    if misfits:
        raise ValueError(
            f"{opened.names[0]!r} has the shape {main.shape}, and these do not have its steps: {misfits!s:.500}. To "
            f"leave them out, pass fields={list(fields)}. If they say where episodes end, also turn them into flags "
            "for first= or done=. If each is an episode, give axes= an E before the letters of one array"
        )
    return fields


def _have_several_episodes(runs: list[Arrays]) -> bool:
    """Whether play goes on after a mark. Some datasets flag all the last steps of an episode, which is no such case."""
    go_on = set()
    repeat = set()
    for run in runs:
        for name, frames in run.items():
            if is_mark(name) and isinstance(frames, Frames):
                values = np.asarray(frames)
                ends = marks_end(name, values[:-1], values[1:])
                ends_again = marks_end(name, values[1:], values[1:]) & (not is_start_mark(name))
                if (ends & ~ends_again).any():
                    go_on.add(name)
                if (ends & ends_again).any():
                    repeat.add(name)
    if go_on and repeat:
        raise ValueError(
            f"{sorted(repeat)} stay true for several steps, and yet play goes on after {sorted(go_on)}. Pass "
            "end_fields=[] if each row or group is one episode, or else name the flags that end episodes"
        )
    return bool(go_on)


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
