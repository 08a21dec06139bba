"""The size and speed of ways of storing frames: every codec on any frames, and the README's table of masks."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import getitem, setitem
from timeit import timeit
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from sb3buf import codecs, hub
from sb3buf.codecs.contract import Codec, Config
from sb3buf.lab._frames import Frames, from_array
from sb3buf.lab._opening import open_frames
from sb3buf.lab._table import Table
from sb3buf.lab.text import format_ratio, format_time
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.field import Array

_LEVELS = {"gzip": ["1", "9"], "igzip": ["1"], "zstd": ["-3", "3", "9"], "lz4-block": ["", "/9"]}
_DEFAULT_BYTES = 128 << 20
_REFERENCE_BYTES = 4  # what a step takes even if it repeats the one before

Method = str | Config | Codec

_RLE = {"compression_method": "rle", "dtypes": {"elem_type": "uint8", "len_type": "uint16", "pos_type": "uint16"}}
# Each row's plain dtype or its options, and the size that sb3-extra-buffers 0.1 published for it.
_MASK_ROWS: dict[str, tuple[str | dict, str]] = {
    "float32 (stock SB3)": ("float32", "2.3 GB"),
    "uint8 (stock SB3)": ("uint8", "576 MB"),
    "RLE auto-slice": (_RLE | {"auto_slice": True}, "306 MB"),
    "RLE flatten": (_RLE, "20.4 MB"),
    "gzip-1": ({"compression_method": "gzip1"}, "11.1 MB"),
    "gzip-5": ({"compression_method": "gzip5"}, "7.65 MB"),
    "gzip-9": ({"compression_method": "gzip9"}, "5.17 MB"),
    "lz4": ({"compression_method": "lz4"}, "–"),
    "zstd level 3": ({"compression_method": "zstd3"}, "–"),
    "edges": ({"compression_method": "edges"}, "–"),
    "auto (default)": ({}, "–"),
}
_PUBLISHED_FOR = 4096, 4, 144 * 256  # steps, envs, and the bytes of a mask

_PLAIN_BYTES = 256 << 20  # enough to leave the caches; a whole plain array may not fit in memory
_WARM_UP_STEPS = 12  # by then, `auto` has tried each kernel
STEPS_TO_FIND_STACK = 5  # by then, a store knows how its frames are stacked


class Measurement(NamedTuple):
    """What one way of storing some frames takes. The times are for one frame."""

    nbytes: int
    decode_seconds: float
    encode_seconds: float = 0
    growth: float = 0  # the bytes that a frame of the later half added
    codec: str = "plain"


def compare(
    frames: object, methods: Sequence[Method] | None = None, max_frames: int | None = None, progress: bool = False
) -> Table:
    """Size and speed of each codec, the smallest in a long buffer first. A codec that fails gets a row that says why.

    :param frames: what :func:`open_frames` takes or gives.
    :param methods: names such as ``"zstd3"``, configs or codecs; by default every registered codec.
    :param max_frames: use only this many, env after env; by default as many as fill 128 MiB.
    :param progress: show a bar, if stderr is a terminal.
    """
    by_name = _named_methods(methods)
    whole = open_frames(frames)
    if max_frames is None:
        max_frames = max(_DEFAULT_BYTES // whole.frame_bytes, 1)
    # Each env has fixed costs, and a few steps of many envs would measure only those. So they follow one another.
    part = whole[:].first(max_frames)
    raw = len(part) * part.frame_bytes
    if raw <= _DEFAULT_BYTES:  # so the frames are read only once
        part = from_array(np.asarray(part), "T" + "." * len(part.shape))

    measured = {}
    failures = []
    for name, method in progress_bar(by_name.items(), "Measuring", progress):
        try:
            measured[name] = _measure(part, compression_method=method)
        except Exception as error:  # a user's codec can raise anything
            failures.append([name, "–", "–", "–", "–", "–", f"failed: {type(error).__name__}: {error}"])
    measured = dict(sorted(measured.items(), key=lambda pair: (pair[1].growth, pair[1].nbytes)))
    rows = []
    for name, (nbytes, decoding, encoding, growth, codec) in measured.items():
        sizes = format_bytes(nbytes), format_ratio(raw / nbytes), format_ratio(part.frame_bytes / growth)
        rows.append([name, *sizes, format_time(encoding), format_time(decoding), codec])

    header = ["Codec", "Size", "Ratio", "Long-run ratio", "Encode a frame", "Decode a frame", "Stored as"]
    note = f"{whole}: {format_bytes(raw)} uncompressed"
    if len(part) < len(whole):
        note += f" in the first {len(part):,} of {len(whole):,} frames"
    note += (
        ". Size and Ratio count everything held, with fixed costs such as an uncompressed copy of the newest frame. "
        "The long-run ratio is for what the later half of the frames added, and orders the rows. "
        f"Decoding is timed on random batches of {_batch_size(part.frame_bytes)}."
    )
    return _table(header, rows + failures, note, measured)


def _named_methods(methods: Sequence[Method] | None) -> dict[str, Method]:
    """The methods by the names of their rows."""
    if methods is None:
        return {name + level: name + level for name in codecs.names() for level in _LEVELS.get(name, [""])}
    if not isinstance(methods, Iterable) or isinstance(methods, str | Mapping) or not methods:
        raise ValueError(f"methods must be a list of codec names, configs or codecs, not {methods!r}")
    named = {}
    for method in methods:
        codec = codecs.get(method)  # a misspelt name fails before the wait
        named[method if isinstance(method, str) else repr(codec)] = method
    return named


def masks_table(masks: object = None, progress: bool = False) -> Table:
    """Size, ratio and decoding speed of uint8 masks under each way of storing them.

    :param masks: what :func:`open_frames` takes or gives; by default the shipped masks workload. The figures
        of sb3-extra-buffers are shown beside any 4 envs × 4,096 masks of 256×144.
    :param progress: show a bar, if stderr is a terminal.
    """
    if masks is None:
        masks = hub.load_recording("masks")
    frames = open_frames(masks)
    if frames.dtype != np.uint8:
        raise ValueError(f"masks must be uint8, not {frames.dtype}; compare() takes frames of any dtype")
    raw = len(frames) * frames.frame_bytes
    measured = {}
    rows = []
    for name, (storage, published) in progress_bar(_MASK_ROWS.items(), "Measuring", progress):
        if isinstance(storage, str):
            measured[name] = _measure_plain(frames, storage)
        else:
            measured[name] = _measure(frames, **storage)
        nbytes, decoding, *_ = measured[name]
        rows.append([name, format_bytes(nbytes), format_ratio(raw / nbytes), format_time(decoding), published])

    header = ["Storage", "Size", "Ratio to uint8", "Decode a frame"]
    note = (
        f"{frames}. Sizes are everything held; decoding is timed on random batches of "
        f"{_batch_size(frames.frame_bytes)}. RLE keeps a uint8 value, a length and a position for each run: "
        "uint8 ones with auto-slice, uint16 when flattened."
    )
    if (frames.steps, frames.envs, frames.frame_bytes) == _PUBLISHED_FOR:
        header.append("sb3-extra-buffers 0.1")
        note += (
            " The last column is what sb3-extra-buffers 0.1 published for as many masks of this size, on its own "
            "recording and apparently with Python's object overhead; its MB and GB are MiB and GiB."
        )
    return _table(header, [row[: len(header)] for row in rows], note, measured)


def progress_bar(things: Iterable, title: str, progress: bool) -> tqdm:
    """A bar that shows if it is asked for and stderr is a terminal."""
    return tqdm(things, title, leave=False, disable=None if progress else True)


def _table(header: list[str], rows: list[list[str]], note: str, measured: dict[str, Measurement]) -> Table:
    table = Table(header, rows, note)
    for name, measurement in measured.items():
        table.sizes[name] = measurement.nbytes
        table.decode_seconds[name] = measurement.decode_seconds
    return table


def _measure(frames: Frames, **options: Any) -> Measurement:
    """Store every frame in a CompressedArray with these options, and read random batches back."""
    # The first round loads the kernels, and only the second counts.
    for part in (frames.first(_WARM_UP_STEPS * frames.envs), frames):
        array = CompressedArray((part.steps, part.envs, *part.shape), part.dtype, **options)
        half = part.steps // 2
        seconds = _fill(array, part, range(half))
        at_half = _bytes_added(array)
        seconds += _fill(array, part, range(half, part.steps))
    growth = (_bytes_added(array) - at_half) / (len(frames) - half * frames.envs) + _REFERENCE_BYTES
    nbytes = array.nbytes  # before any batch is read
    decoding = time_batches(array, _batch_size(frames.frame_bytes), 2)
    return Measurement(nbytes, decoding, seconds / len(frames), growth, array.codec)


def _measure_plain(masks: Frames, dtype: str) -> Measurement:
    """Measure a NumPy array, which is what SB3 keeps."""
    frame_bytes = masks.frame_bytes * np.dtype(dtype).itemsize
    part = masks.first(max(_PLAIN_BYTES // frame_bytes, 1))
    array = part.read(range(part.steps)).astype(dtype)
    return Measurement(len(masks) * frame_bytes, time_batches(array, _batch_size(frame_bytes), 2))


def _fill(array: CompressedArray, frames: Frames, steps: range) -> float:
    """Write a step at a time, as a buffer is filled, and return the seconds that the writing took."""
    # timeit holds off the garbage collector, one run of which can take ten times as long as all the writing.
    return sum(timeit(partial(setitem, array, step, frames.read_step(step)), number=1) for step in steps)


def _bytes_added(array: CompressedArray) -> int:
    """A store that finds a better pipeline writes its first frames again, which is no cost of the later ones."""
    return sum(part.housekeeper.first_written for part in array.store.parts)


def _batch_size(frame_bytes: int) -> int:
    """256 frames, or as many as fit into 64 MiB."""
    return np.clip((64 << 20) // frame_bytes, 1, 256)


def time_batches(array: Array, count: int, lead_axes: int = 1) -> float:
    """The seconds to read one frame, in the fastest of a few random batches: other processes can only add time."""
    random = np.random.default_rng(0)
    times = []
    for _ in range(6):
        index = tuple(random.integers(length, size=count) for length in array.shape[:lead_axes])
        times.append(timeit(partial(getitem, array, index), number=1))
    return float(min(times) / count)


def watch_growth(frames: np.ndarray, codec: Codec, elem_type: DTypeLike | None) -> tuple[CompressedArray, np.ndarray]:
    """Write frames to a scratch array one after another, as a buffer would. Return it, and each one's bytes."""
    array = CompressedArray(
        frames.shape, frames.dtype, env_axis=False, compression_method=codec, dtypes={"elem_type": elem_type}
    )
    totals = [0]
    for step, frame in enumerate(frames):
        array[step] = frame
        totals.append(_bytes_added(array))
    return array, np.diff(totals)
