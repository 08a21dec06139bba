"""The size and speed of ways of storing frames: every codec on any frames, and the README's table of masks."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from sb3buf import codecs
from sb3buf.lab._lazy_frames import Frames
from sb3buf.lab._opening import open_frames
from sb3buf.lab._table import Table, format_ratio, format_time
from sb3buf.storage import CompressedArray
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.usage import payload_bytes

_LEVELS = {"gzip": ["1", "9"], "igzip": ["1"], "zstd": ["-3", "3", "9"], "lz4-block": ["", "/9"]}
_DEFAULT_BYTES = 128 << 20

_RUN_TYPES = {"elem_type": np.uint8, "len_type": np.uint16, "pos_type": np.uint16}
_PUBLISHED_FOR = (4096, 4, 144 * 256)  # steps, envs, bytes of a mask

# Each row's dtype or options, and the size that sb3-extra-buffers 0.1 published for it.
_MASK_ROWS: dict[str, tuple[Any, str]] = {
    "float32 (stock SB3)": (np.float32, "2.3 GB"),
    "uint8 (stock SB3)": (np.uint8, "576 MB"),
    "RLE auto-slice": ({"compression_method": "rle", "dtypes": _RUN_TYPES, "auto_slice": True}, "306 MB"),
    "RLE flatten": ({"compression_method": "rle", "dtypes": _RUN_TYPES}, "20.4 MB"),
    "gzip-1": ({"compression_method": "gzip1"}, "11.1 MB"),
    "gzip-5": ({"compression_method": "gzip5"}, "7.65 MB"),
    "gzip-9": ({"compression_method": "gzip9"}, "5.17 MB"),
    "lz4": ({"compression_method": "lz4"}, "–"),
    "zstd level 3": ({"compression_method": "zstd3"}, "–"),
    "edges": ({"compression_method": "edges"}, "–"),
    "auto (default)": ({}, "–"),
}
_CREDIT = (
    " The last column is what sb3-extra-buffers 0.1 published for as many masks of this size, on its own recording "
    "and apparently with Python's object overhead; its MB and GB are MiB and GiB."
)

_BATCH = 256
_CHUNK_BYTES = 8 << 20
_BATCH_BYTES = 64 << 20
_PLAIN_BYTES = 256 << 20  # enough to leave the caches; a whole plain array may not fit in memory
_WARM_UP_STEPS = 12  # by then, `auto` has tried each kernel
_BATCHES = 5


def compare(
    frames: Any, methods: Sequence[str] | None = None, max_frames: int | None = None, progress: bool = False
) -> Table:
    """Size and speed of each codec, the smallest first. A codec that fails gets a row that says why.

    :param frames: what :func:`open_frames` takes or gives.
    :param methods: names such as ``"zstd3"``; by default every registered codec, some at several levels.
    :param max_frames: use only this many, from the start; by default as many as fill 128 MiB.
    :param progress: show a bar, if stderr is a terminal.
    """
    if methods is None:
        methods = [name + level for name in codecs.names() for level in _LEVELS.get(name, [""])]
    elif isinstance(methods, str) or not methods:
        raise ValueError(f"methods must be a list of codec names, not {methods!r}")
    else:
        for method in methods:
            codecs.get(method)  # a misspelt name fails before the wait
    whole = open_frames(frames)
    part = whole.first(max(_DEFAULT_BYTES // whole.frame_bytes, 1) if max_frames is None else max_frames)
    raw = len(part) * part.frame_bytes
    if raw <= _DEFAULT_BYTES:
        part = replace(part, read=part.read(np.arange(part.steps)).__getitem__)  # decode files once
    else:
        for step in range(part.steps):  # a damaged file is no codec's fault
            part.read(np.array([step]))
    bar = tqdm(methods, "Measuring", unit="codec", leave=False, disable=None if progress else True)
    measured, failed = {}, []
    for method in bar:
        try:
            measured[method] = measure(part, compression_method=method)
        except Exception as error:  # a user's codec can raise anything
            failed.append((method, *"–" * 5, f"failed: {type(error).__name__}: {error}"))
    measured = dict(sorted(measured.items(), key=lambda item: item[1].nbytes))
    rows = [
        (
            method,
            format_bytes(it.nbytes),
            format_ratio(raw / it.nbytes),
            format_ratio(raw / it.payload),
            format_time(it.encode_seconds),
            format_time(it.decode_seconds),
            it.codec,
        )
        for method, it in measured.items()
    ]
    note = f"{part}: {format_bytes(raw)} uncompressed"
    if len(part) < len(whole):
        note += f"; the first {len(part):,} of {len(whole):,} frames"
    return Table(
        ["Codec", "Size", "Ratio", "Payload ratio", "Encode a frame", "Decode a frame", "Stored as"],
        rows + failed,
        f"{note}. Size and Ratio count everything held. The payload is the encoded frames alone, without fixed costs "
        "such as an uncompressed copy of the newest frame, so a long buffer comes close to its ratio. "
        f"Decoding is timed on random batches of {batch_size(part.frame_bytes)}.",
        {method: it.nbytes for method, it in measured.items()},
        {method: it.decode_seconds for method, it in measured.items()},
    )


def masks_table(masks: Any = None, progress: bool = False) -> Table:
    """Size, ratio and decoding speed of uint8 masks under each way of storing them.

    :param masks: what :func:`open_frames` takes or gives; by default the shipped masks workload. The figures
        of sb3-extra-buffers are shown beside any 4 envs × 4,096 masks of 256×144.
    :param progress: show a bar, if stderr is a terminal.
    """
    if masks is None:
        from sb3buf.hub import load_recording

        masks = load_recording("masks")
    frames = open_frames(masks)
    if frames.dtype != np.uint8:
        raise ValueError(f"masks must be uint8, not {frames.dtype}; compare() takes frames of any dtype")
    bar = tqdm(_MASK_ROWS.items(), "Measuring", unit="row", leave=False, disable=None if progress else True)
    measured = {
        name: measure(frames, **how) if isinstance(how, dict) else measure_plain(frames, how) for name, (how, _) in bar
    }
    raw = len(frames) * frames.frame_bytes
    published = (frames.steps, frames.envs, frames.frame_bytes) == _PUBLISHED_FOR
    rows = [
        [name, format_bytes(it.nbytes), format_ratio(raw / it.nbytes), format_time(it.decode_seconds)]
        + [_MASK_ROWS[name][1]] * published
        for name, it in measured.items()
    ]
    return Table(
        ["Storage", "Size", "Ratio to uint8", "Decode a frame"] + ["sb3-extra-buffers 0.1"] * published,
        rows,
        f"{frames}. Sizes are everything held; decoding is timed on random batches of "
        f"{batch_size(frames.frame_bytes)}. RLE keeps a uint8 value, a length and a position for each run: "
        f"uint8 ones with auto-slice, uint16 when flattened.{_CREDIT * published}",
        {name: it.nbytes for name, it in measured.items()},
        {name: it.decode_seconds for name, it in measured.items()},
    )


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
    return min(_BATCH, max(_BATCH_BYTES // frame_bytes, 1))


def _time_batches(array: Any, frame_bytes: int) -> float:
    """Seconds for one frame, in the fastest of a few batches: other processes can only add time."""
    random, count, times = np.random.default_rng(0), batch_size(frame_bytes), []
    for _ in range(_BATCHES + 1):
        steps, envs = (random.integers(length, size=count) for length in array.shape[:2])
        start = time.perf_counter()
        array[steps, envs]
        times.append(time.perf_counter() - start)
    return min(times) / count
