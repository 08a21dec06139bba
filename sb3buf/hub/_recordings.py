"""Recorded Doom workloads, in sb3buf's own file format."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.files import load
from sb3buf.hub._runs import Folder, data_folder

if TYPE_CHECKING:
    from sb3buf.envs import Workload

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
    recordings = data_folder(folder) / "recordings"
    held = sorted(path.stem for path in recordings.glob("*.sb3buf"))
    if name not in held:
        raise FileNotFoundError(f"there is no recording {name!r} in {recordings}; it has {', '.join(held) or 'none'}")
    path = recordings / f"{name}.sb3buf"
    recording = load(path)
    if not isinstance(recording, TrajectoryBuffer):
        raise ValueError(f"{path} holds a {type(recording).__name__}, not a TrajectoryBuffer")
    return recording


def record(stream: Workload) -> TrajectoryBuffer:
    """Play a workload, and keep each observation with the action, reward and ``done`` that followed it."""
    actions = stream.action_space
    if isinstance(actions, spaces.MultiDiscrete):  # as int64, the buttons would add a quarter to the file
        actions = spaces.MultiDiscrete(actions.nvec, np.uint8)
    example = {"action": actions, "done": False, "observation": stream.observation_space, "reward": np.float32(0)}
    recording = TrajectoryBuffer(example, stream.n_envs, len(stream), seed=stream.seed)
    for obs, _, action, reward, done, _ in stream:
        recording.add_batch({"observation": obs, "action": action, "reward": reward, "done": done})
    return recording
