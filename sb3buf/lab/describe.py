"""``sb3buf info``."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import sb3buf
from sb3buf.lab._buffers import contents_of
from sb3buf.lab._folders import list_files, names_of, verify
from sb3buf.lab._numpy_files import list_arrays, verify_archive
from sb3buf.lab._sources import file_kind
from sb3buf.lab._table import Table, format_ratio, printable
from sb3buf.storage.budget import format_bytes


def load_if_ours(file: str | os.PathLike[str]) -> Any:
    """What a file from ``sb3buf.save`` holds, mapped; or None for another kind of file."""
    path = Path(file).expanduser()
    return sb3buf.load(path, mmap=True) if file_kind(path) == "sb3buf" else None


def describe(file: str | os.PathLike[str], loaded: Any = None, verified: bool = True) -> str:
    """``loaded`` saves reading the file again. With ``verified``, the first damaged image or array raises."""
    path = Path(file).expanduser()
    kind, files = file_kind(path), [path]
    if kind == "frames":
        headers, others = list_files(path)
        files, counts = list(headers), Counter[tuple[str, ...]]()
        for each, header in headers.items():
            counts[header.size, header.mode, header.format] += header.frames
            if verified and header.format != "NumPy":
                verify(each)
        what = f"{len(files):,} file{'s' * (len(files) > 1)}, from {files[0].name} to {files[-1].name}"
        note = f"Left out: {names_of(others)}" if others else ""
        table = Table(["Size", "Mode", "Format", "Frames"], [(*it, count) for it, count in counts.most_common()], note)
    elif kind == "numpy":
        what, arrays = "NumPy file", list_arrays(path)
        if verified and "" not in arrays:
            verify_archive(path)
        table = Table(["Array", "Shape", "Dtype"], [(name or "–", *it) for name, it in arrays.items()])
    else:
        what, table = _ours(load_if_ours(path) if loaded is None else loaded)
    on_disk = format_bytes(sum(each.stat().st_size for each in files))
    return printable(f"{path}: {what}; {on_disk} on disk") + f"\n\n{table}"


def _ours(loaded: Any) -> tuple[str, Table]:
    what = type(loaded).__name__
    if isinstance(loaded, sb3buf.CompressedArray):
        fields = [("–", loaded, loaded.nbytes, loaded.size * loaded.dtype.itemsize, loaded.codec)]
    else:
        arrays, _, filled, *_ = contents_of(loaded)
        rows, envs = next(iter(arrays.values())).shape[:2]
        what += f" with {len(filled):,} of {rows:,} steps of {envs} env{'s' * (envs > 1)}"
        parts = loaded.memory_report().keys.items()
        fields = [(name, arrays[name], part.stored, part.uncompressed, part.codec) for name, part in parts]
    lines = [
        (name, array.shape, array.dtype, format_bytes(held), format_bytes(raw), format_ratio(raw / held), codec)
        for name, array, held, raw, codec in fields
    ]
    header = ["Array", "Shape", "Dtype", "Stored", "Uncompressed", "Ratio", "Codec"]
    return what, Table(header, lines, "Every checksum matches.")
