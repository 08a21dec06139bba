"""The size and speed of one way of storing frames."""

import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sb3buf.lab._frames import Frames
from sb3buf.storage import CompressedArray
from sb3buf.storage.usage import payload_bytes

BATCH = 256
_CHUNK_BYTES = 8 << 20
_BATCH_BYTES = 64 << 20
_PLAIN_BYTES = 256 << 20  # enough to leave the caches; a whole plain array may not fit in memory
_WARM_UP_STEPS = 12  # by then, `auto` has tried each kernel
_BATCHES = 5


class Measurement(NamedTuple):
    nbytes: int
    encode_seconds: float  # for one frame
    decode_seconds: float
    codec: str
    payload: int  # the part of nbytes that grows with the frames


def measure(frames: Frames, **options: Any) -> Measurement:
    """Store every frame in a CompressedArray with these options, then read random batches back."""
    _fill(frames.first(_WARM_UP_STEPS * frames.envs), options)
    array, seconds = _fill(frames, options)
    nbytes = array.nbytes
    for step in np.unique(np.linspace(0, frames.steps - 1, 16, dtype=int)):
        if array[step].tobytes() != frames.read(np.array([step])).tobytes():
            raise RuntimeError(f"{array.codec} did not give back the bytes of step {step}")
    decoding = _time_batches(array, frames.frame_bytes)
    return Measurement(nbytes, seconds / len(frames), decoding, array.codec, payload_bytes(array._store))


def measure_plain(frames: Frames, dtype: DTypeLike) -> Measurement:
    """The same for a NumPy array, which is what SB3 keeps."""
    frame_bytes = frames.frame_bytes // frames.dtype.itemsize * np.dtype(dtype).itemsize
    part = frames.first(max(_PLAIN_BYTES // frame_bytes, 1))
    array = np.empty((part.steps, part.envs, *part.shape), dtype)
    seconds = _copy(part, array)
    nbytes = len(frames) * frame_bytes
    return Measurement(nbytes, seconds / len(part), _time_batches(array, frame_bytes), "plain", nbytes)


def _fill(frames: Frames, options: dict[str, Any]) -> tuple[CompressedArray, float]:
    array = CompressedArray((frames.steps, frames.envs, *frames.shape), frames.dtype, **options)
    return array, _copy(frames, array)


def _copy(frames: Frames, array: Any) -> float:
    """A step at a time, as a buffer is filled. Returns the seconds spent in writing."""
    chunk, seconds = max(_CHUNK_BYTES // (frames.envs * frames.frame_bytes), 1), 0.0
    for first in range(0, frames.steps, chunk):
        rows = frames.read(np.arange(first, min(first + chunk, frames.steps)))
        start = time.perf_counter()
        for step, row in enumerate(rows, first):
            array[step] = row
        seconds += time.perf_counter() - start
    return seconds


def batch_size(frame_bytes: int) -> int:
    return min(BATCH, max(_BATCH_BYTES // frame_bytes, 1))


def _time_batches(array: Any, frame_bytes: int) -> float:
    """Seconds for one frame, in the fastest of a few batches: other processes can only add time."""
    random, count, times = np.random.default_rng(0), batch_size(frame_bytes), []
    for _ in range(_BATCHES + 1):
        steps, envs = (random.integers(length, size=count) for length in array.shape[:2])
        start = time.perf_counter()
        array[steps, envs]
        times.append(time.perf_counter() - start)
    return min(times) / count
