"""Recorded Doom workloads, in sb3buf's own file format."""

from pathlib import Path

import numpy as np
from gymnasium import spaces

import sb3buf
from sb3buf.buffers import TrajectoryBuffer
from sb3buf.envs import Workload, workload
from sb3buf.hub._catalogue import Folder, data_folder, recording_path

#: The shipped recordings, with their steps for each env. None is of Atari, whose frames are not ours to distribute.
RECORDINGS: dict[str, int] = {
    "masks": 4096,
    "basic": 256,
    "deadly_corridor": 256,
    "defend_the_center": 256,
    "health_gathering": 256,
    "my_way_home": 256,
    "rgb": 32,
}


def load_recording(name: str, folder: Folder = None) -> TrajectoryBuffer:
    """A recording: the fields ``observation``, ``action``, ``reward`` and ``done``, each (steps, envs, ...).

    :param name: a key of ``RECORDINGS``, or the name of a file in ``folder/recordings`` without its ``.sb3buf``.
    :return: a :class:`TrajectoryBuffer`.
    """
    path = recording_path(data_folder(folder), name)
    if not path.is_file():
        held = ", ".join(sorted(p.stem for p in path.parent.glob(f"*{path.suffix}"))) or "none"
        raise FileNotFoundError(f"there is no recording {name!r} in {path.parent}; it has {held}")
    recording = sb3buf.load(path)
    if not isinstance(recording, TrajectoryBuffer):
        raise ValueError(f"{path} holds a {type(recording).__name__}, not a TrajectoryBuffer")
    return recording


def record(stream: Workload) -> TrajectoryBuffer:
    """Play a workload, and keep each observation with the action, reward and ``done`` that followed it."""
    actions = stream.action_space
    if isinstance(actions, spaces.MultiDiscrete):  # as int64, the buttons would add a quarter to the file
        actions = spaces.MultiDiscrete(actions.nvec, dtype=np.uint8)
    fields = {
        "observation": stream.observation_space,
        "action": actions,
        "reward": spaces.Box(-np.inf, np.inf, (), np.float32),
        "done": spaces.Box(0, 1, (), np.bool_),  # type: ignore[arg-type]
    }
    recording = TrajectoryBuffer(spaces.Dict(fields), stream.n_envs, len(stream), seed=stream.seed)
    for obs, _, action, reward, done, _ in stream:
        recording.add_batch({"observation": obs, "action": action, "reward": reward, "done": done})
    return recording


def make_recording(name: str, root: Path) -> Path:
    """Make one of the shipped recordings again."""
    path = recording_path(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    sb3buf.save(record(workload(name, RECORDINGS[name])), path)
    return path
