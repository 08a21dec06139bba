"""Every codec on the same frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from sb3buf import codecs
from sb3buf.lab._measure import batch_size, measure
from sb3buf.lab._sources import open_frames
from sb3buf.lab._table import Table, format_ratio, format_time
from sb3buf.storage.budget import format_bytes

_LEVELS = {"gzip": ["1", "9"], "igzip": ["1"], "zstd": ["-3", "3", "9"], "lz4-block": ["", "/9"]}
_DEFAULT_BYTES = 128 << 20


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
