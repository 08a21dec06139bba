"""Buffers of noise, whose size on disk is known beforehand."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from oracle import ACTIONS, box, noise, transition
from stable_baselines3.common.buffers import ReplayBuffer

import sb3buf

SHAPE, FRAME = (1, 64, 64), 64 * 64


def pair(rows=1000, **options):
    """Ours, and SB3's as its oracle."""
    ours = sb3buf.CompressedReplayBuffer(rows, box(SHAPE), ACTIONS, "cpu", compression_method="none", **options)
    return ours, ReplayBuffer(rows, box(SHAPE), ACTIONS, "cpu")


def frame(time):
    return noise(np.random.default_rng(time), (1, *SHAPE))


def play(buffers, times):
    for time in times:
        step = transition(frame(time), frame(time + 1), 1, reward=time)
        for buffer in buffers:
            buffer.add(*step)
    return buffers


@contextmanager
def quick_folder():
    """For hundreds of saves, which would mostly wait for a disk. It passes for one, even where it is in memory."""
    with (
        patch("os.fsync", lambda _: None),
        patch("sb3buf.storage.housekeeping.is_in_memory", lambda _: False),
        tempfile.TemporaryDirectory(
            dir="/dev/shm" if os.path.ismount("/dev/shm") else None, ignore_cleanup_errors=WINDOWS
        ) as folder,
    ):
        yield Path(folder)


def files_in(folder):
    """The size of each, by inode, so that a file with two names counts once."""
    return {it.stat().st_ino: it.stat().st_size for it in folder.rglob("*") if it.is_file()}


def bytes_in(folder):
    return sum(files_in(folder).values())


# There a pack has its full size from the start, and a deleted file keeps its name for as long as it is mapped.
WINDOWS = sys.platform == "win32"
