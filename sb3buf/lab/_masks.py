"""The README's table of the masks workload."""

from typing import Any

import numpy as np
from tqdm import tqdm

from sb3buf.lab._measure import batch_size, measure, measure_plain
from sb3buf.lab._sources import open_frames
from sb3buf.lab._table import Table, format_ratio, format_time
from sb3buf.storage.budget import format_bytes

_RUN_TYPES = {"elem_type": np.uint8, "len_type": np.uint16, "pos_type": np.uint16}
_PUBLISHED_FOR = (4096, 4, 144 * 256)  # steps, envs, bytes of a mask

# Each row's dtype or options, and the size that sb3-extra-buffers 0.1 published for it.
_ROWS: dict[str, tuple[Any, str]] = {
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
    bar = tqdm(_ROWS.items(), "Measuring", unit="row", leave=False, disable=None if progress else True)
    measured = {
        name: measure(frames, **how) if isinstance(how, dict) else measure_plain(frames, how) for name, (how, _) in bar
    }
    raw = len(frames) * frames.frame_bytes
    published = (frames.steps, frames.envs, frames.frame_bytes) == _PUBLISHED_FOR
    rows = [
        [name, format_bytes(it.nbytes), format_ratio(raw / it.nbytes), format_time(it.decode_seconds)]
        + [_ROWS[name][1]] * published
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
