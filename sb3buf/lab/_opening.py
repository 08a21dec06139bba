"""Finding the frames in an array, a buffer, a file or a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import sb3buf
from sb3buf.buffers.names import ROLES
from sb3buf.buffers.nests import flatten
from sb3buf.envs import CLASS_NAMES
from sb3buf.io.container import is_ours
from sb3buf.io.snapshots import is_snapshot
from sb3buf.lab._lazy_frames import Frames, from_array
from sb3buf.lab._readers import from_files, list_arrays, read_array
from sb3buf.storage import CompressedArray
from sb3buf.storage.fields import labels
from sb3buf.storage.inputs import as_numbers

_FOLLOWING = *ROLES["next_observation"], *ROLES["terminal_observation"], "next", "obs_next"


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


def _from_ours(ours: CompressedArray) -> Frames:
    if ours._flat:
        return Frames(lambda steps: ours[steps][:, None], len(ours), 1, ours.shape[1:], ours.dtype)
    return Frames(ours.__getitem__, len(ours), ours.shape[1], ours.shape[2:], ours.dtype)


def _from_contents(contents: "Contents", key: str | None) -> Frames:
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


class Contents(NamedTuple):
    """``arrays`` are a recording's fields, or an SB3 buffer's observations; ``beside`` is the rest of its step."""

    arrays: dict[str, Any]
    beside: dict[str, Any]
    rows: np.ndarray  # (steps, envs): the row of each step, the oldest first
    held: np.ndarray  # how many of those steps each env has
    ends: np.ndarray  # (steps, envs): the last step of an episode
    masks: set[str]  # the arrays that hold Doom's classes

    def frames(self, name: str, note: str = "") -> Frames:
        """As many steps as every env has."""
        array, envs = self.arrays[name], np.arange(len(self.held))
        if not self.held.all():
            raise ValueError("the buffer is empty" + f" in env {self.held.argmin()}" * bool(self.held.any()))
        size, names = (int(self.held.min()), len(envs)), CLASS_NAMES if name in self.masks else ()
        return Frames(lambda steps: array[self.rows[steps], envs], *size, array.shape[2:], array.dtype, note, names)

    def pictures(self) -> list[str]:
        """The arrays that could be the frames, the likeliest first."""
        sizes = {name: array.size for name, array in self.arrays.items() if name.split("/")[0] not in _FOLLOWING}
        images = [name for name in sizes if self.arrays[name].ndim >= 4]
        observations = [name for name in sizes if name.split("/")[0] in ROLES["observation"]]
        names = [name for name in images if name in observations] or images or observations or sizes or self.arrays
        first = max(names, key=lambda name: self.arrays[name].size)
        return list(dict.fromkeys([first, *(images or names)]))


def is_buffer(source: Any) -> bool:
    return isinstance(source, sb3buf.TrajectoryBuffer) or all(hasattr(source, it) for it in ("observations", "pos"))


def contents_of(buffer: Any) -> Contents:
    """Of a TrajectoryBuffer, or of a rollout or replay buffer, be it ours or stock."""
    if isinstance(buffer, sb3buf.TrajectoryBuffer):
        ring = buffer._ring
        rows = ring.in_order(np.broadcast_to(np.arange(ring.rows)[:, None], ring.ends.shape))
        return Contents(by_label(buffer.fields), {}, rows, ring.held, ring.in_order(ring.ends), _masks(buffer.space))
    arrays, beside = by_label(buffer.observations), {"action": buffer.actions, "reward": buffer.rewards}
    rows = np.arange(filled_rows(buffer))
    if hasattr(buffer, "episode_starts"):
        size = buffer.buffer_size, buffer.n_envs
        beside["starts"] = buffer.episode_starts
        if buffer.generator_ready:  # get() has flattened all but the rewards and, in most buffers, the starts
            arrays = {name: _unflattened(array, *size) for name, array in arrays.items()}
            beside["action"] = _unflattened(buffer.actions, *size)
            beside["starts"] = _unflattened(it, *size) if (it := beside["starts"]).shape != size else it
        ends = np.zeros((len(rows), buffer.n_envs), bool)
        ends[:-1] = beside.pop("starts").reshape(size)[rows[1:]]
    else:
        if buffer.full:  # optimize_memory_usage puts the newest next_obs over the oldest obs
            rows = np.roll(rows, -buffer.pos)[int(buffer.optimize_memory_usage) :]
        ends = buffer.dones[rows] != 0
    return _in_step(arrays, beside, rows, ends, _masks(buffer.observation_space))


def filled_rows(buffer: Any) -> int:
    """Of a rollout or replay buffer."""
    return min(buffer.size(), len(buffer.rewards))  # someone may have raised buffer_size


def contents_of_nest(nest: Mapping[Any, Any]) -> Contents:
    """Of what a buffer's ``observations`` or ``fields`` give for a Dict space."""
    arrays = by_label(nest)
    if len(sizes := {np.shape(array)[:2] for array in arrays.values()}) != 1 or len(size := min(sizes)) < 2:
        raise ValueError("a dict of frames must hold arrays of the same (steps, envs); or else pass one of its arrays")
    return _in_step(arrays, {}, np.arange(size[0]), np.zeros(size, bool), set())


def by_label(nest: Any) -> dict[str, Any]:
    """The leaves, by the names that ``memory_report`` gives them."""
    leaves = flatten(nest)
    return {name: leaves[key] for key, name in labels(leaves).items()}


def _in_step(
    arrays: dict[str, Any], beside: dict[str, Any], rows: np.ndarray, ends: np.ndarray, masks: set[str]
) -> Contents:
    """Where every env has the same rows."""
    return Contents(
        arrays, beside, np.broadcast_to(rows[:, None], ends.shape), np.full(ends.shape[1], len(rows)), ends, masks
    )


def _unflattened(array: Any, rows: int, envs: int) -> Any:
    return array.reshape(envs, rows, *array.shape[1:]).swapaxes(0, 1)


def _masks(space: spaces.Space) -> set[str]:
    boxes = {name: it for name, it in by_label(space).items() if isinstance(it, spaces.Box) and it.dtype == np.uint8}
    return {name for name, box in boxes.items() if len(box.shape) == 3 and box.high.max() == len(CLASS_NAMES) - 1}
