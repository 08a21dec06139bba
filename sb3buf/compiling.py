"""Compiling the kernels ahead of their first use, by using each on a few frames."""

import pickle

import numpy as np

from sb3buf.buffers.returns import follow_episodes
from sb3buf.buffers.samplers import WindowCounts
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.codecs.rle import Rle
from sb3buf.storage.array import CompressedArray, env_after_env

_STEPS = 6
_ENVS = 2


def compile_all() -> None:
    """Compile every kernel for the CPU, for the kinds of array that buffers give it."""
    # The codecs, with small frames, large ones, and channels.
    for method in ("none", "rle", "edges", "tiles", "matches", "planes", "zstd"):
        for shape in ((32, 32), (128, 128), (32, 32, 3)):
            _store_and_read(_bands(shape), method)

    Rle().encode(_bands((32, 32)))  # a store gives it read-only frames

    # The tables that number wide values and colours.
    for dtype in (np.uint16, np.uint32, np.uint64):
        _store_and_read(_bands((32, 32)).astype(dtype), "edges")
        _store_and_read(_bands((32, 32, 4)).astype(dtype), "none")  # whose wide channels are interleaved
    _store_and_read(_bands((32, 32, 1)).repeat(3, axis=-1), "auto")

    # References take 64 bits once an env has stored four billion frames.
    for method in ("none", "zstd"):
        _store_and_read(_bands((32, 32)), method, references=np.uint64)

    # The samplers.
    recording = TrajectoryBuffer.from_arrays({"action": np.zeros((_STEPS, _ENVS))}, alpha=1)
    recording.sample(1, offsets={"action": [0, 1]})
    windows = WindowCounts(recording.ring, 2)
    windows.total(recording.ring)
    windows.positions(recording.ring, np.arange(1))
    slots = np.zeros((1, 1), np.int64)
    follow_episodes(slots, 0, 1, slots > 0, slots[0], slots)


def compile_for_masks() -> None:
    """Compile the kernels that a buffer of Doom's masks needs."""
    _store_and_read(_bands((144, 256)), "auto")


def _bands(shape: tuple[int, ...]) -> np.ndarray:
    """Frames of flat bands, which every codec can shrink."""
    pixels = np.arange(_STEPS * _ENVS * np.prod(shape)) // 48 % 8
    return pixels.astype(np.uint8).reshape(_STEPS, _ENVS, *shape)


def _store_and_read(frames: np.ndarray, method: str, references: type = np.uint32) -> None:
    """Write frames, restore them from a pickle, and read them as a rollout's minibatch does."""
    array = CompressedArray.from_array(frames, compression_method=method)
    index = array.store.index
    index.by_slot = index.by_slot.astype(references)
    array[:] = frames
    array = pickle.loads(pickle.dumps(array))
    env_after_env(array)[np.arange(_STEPS)]
