"""Compiling the kernels ahead of their first use, by using each on a few frames."""

import pickle

import numpy as np

from sb3buf.buffers.priorities import SumTree
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.array import CompressedArray, env_after_env
from sb3buf.storage.usage import context_bytes

_STEPS, _ENVS = 6, 2


def compile_all() -> None:
    """Every kernel for the CPU, for the kinds of array that buffers give it."""
    for method in ("none", "rle", "edges", "tiles", "matches", "planes", "zstd"):
        for shape in ((32, 32), (128, 128), (32, 32, 3)):
            _use(_frames(shape, values=8), method)
    for dtype in (np.uint16, np.uint32, np.uint64):
        _use(_frames((32, 32), values=8).astype(dtype), "edges")
    for colours in (8, 250):
        _use(_frames((32, 32, 1), colours).repeat(3, axis=-1), "auto")

    recording = TrajectoryBuffer.from_arrays({"action": np.zeros((_STEPS, _ENVS))})
    recording.sample(1, offsets={"action": [0, 1]})
    tree = SumTree(1, alpha=1)
    tree.hold(1)
    tree.draw(np.zeros(1))


def compile_for_masks() -> None:
    _use(_frames((144, 256), values=8), "auto")


def _frames(shape: tuple[int, ...], values: int) -> np.ndarray:
    """Flat bands, which every codec can shrink."""
    size = _STEPS * _ENVS * int(np.prod(shape))
    return (np.arange(size) // 48 % values).astype(np.uint8).reshape(_STEPS, _ENVS, *shape)


def _use(frames: np.ndarray, method: str) -> None:
    array = CompressedArray.from_array(frames, compression_method=method)
    array = pickle.loads(pickle.dumps(array))
    env_after_env(array)[np.arange(_STEPS)]
    context_bytes(array._store, np.arange(_STEPS * _ENVS).reshape(_STEPS, _ENVS))
