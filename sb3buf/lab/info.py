"""``sb3buf info``: describing a file, and decoding all that it holds, a piece at a time."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import sb3buf
from sb3buf.lab._opening import by_label, contents_of, file_kind, filled_rows
from sb3buf.lab._readers import (
    decode,
    list_arrays,
    list_files,
    members_of,
    names_of,
    read_through,
    verify,
    verify_archive,
)
from sb3buf.lab._table import Table, format_ratio, printable
from sb3buf.storage import CompressedArray, FormatError
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.inputs import piece_length

_PLAN_BYTES = 1024  # what a read takes for each item, however small the item is

_bar = partial(tqdm, desc="Decoding", leave=False, disable=None)


def load_if_ours(file: str | os.PathLike[str]) -> Any:
    """What a file from ``sb3buf.save`` holds, mapped; or None for another kind of file."""
    path = Path(file).expanduser()
    return sb3buf.load(path, mmap=True) if file_kind(path) == "sb3buf" else None


def describe(file: str | os.PathLike[str], loaded: Any = None, verified: bool = True) -> str:
    """``loaded`` saves reading the file again. With ``verified``, the first damaged image or array raises."""
    path = Path(file).expanduser()
    kind, files = file_kind(path), list(path.iterdir()) if path.is_dir() else [path]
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


class Findings(NamedTuple):
    faults: list[str]  # printable lines that name what cannot be read
    verdict: str


def check(file: str | os.PathLike[str], loaded: Any) -> Findings:
    """``loaded`` is what ``load_if_ours`` gave."""
    if loaded is not None:
        return _check_steps(loaded)
    path = Path(file).expanduser()
    if file_kind(path) == "frames":
        return _check_each([partial(decode, *it) for it in list_files(path)[0].items()], "file")
    members = [None] if "" in list_arrays(path) else members_of(path)
    return _check_each([partial(read_through, path, it) for it in members], "array")


def _check_each(readers: Sequence[Callable[[], None]], unit: str) -> Findings:
    faults = []
    for read in _bar(readers, unit=unit):
        try:
            read()
        except ValueError as error:
            faults.append(printable(str(error)))
    return Findings(faults, _verdict(len(faults), len(readers), unit))


def _check_steps(loaded: Any) -> Findings:
    if isinstance(loaded, CompressedArray):
        nest, held = {"array": loaded}, np.full(loaded._store.envs, loaded._store.rows)
    elif isinstance(loaded, sb3buf.TrajectoryBuffer):
        nest, held = loaded.fields, contents_of(loaded).held
    else:
        nest = {"observations": loaded.observations, "next_observations": loaded.next_observations}
        held = np.full(loaded.rewards.shape[1], filled_rows(loaded))
    # Plain arrays have nothing to decode, and their checksums have matched.
    arrays = {name: it for name, it in by_label(nest).items() if isinstance(it, CompressedArray)}
    filled = np.arange(held.max())[:, None] < held
    lost, faults = np.zeros_like(filled), []
    with _bar(total=len(arrays) * filled.size, unit="item", unit_scale=True) as bar:
        for name, array in arrays.items():
            unreadable, causes = _unreadable(array, filled, bar)
            lost |= unreadable
            faults += [printable(f"{name}: {line}") for line in _lines(unreadable, causes)]
    return Findings(faults, _verdict(int(lost.sum()), int(filled.sum()), "step"))


def _unreadable(array: CompressedArray, filled: np.ndarray, bar: tqdm) -> tuple[np.ndarray, dict[int, str]]:
    """Flags for the (rows, envs) that are filled and cannot be read, and the first error of each env."""
    store, unreadable = array._store, np.zeros_like(filled)
    causes: dict[int, str] = {}
    length = piece_length(math.prod(store.item_shape) * store.dtype.itemsize + _PLAN_BYTES)
    for first in range(0, filled.size, length):
        piece = filled.ravel()[first : first + length]
        waiting = [first + np.flatnonzero(piece)]
        while waiting:  # a read fails as a whole, so halve it until each fault stands alone
            slots = waiting.pop()
            try:
                store.read(slots, column=array._column)
            except FormatError as error:
                if len(slots) > 1:
                    waiting += slots[len(slots) // 2 :], slots[: len(slots) // 2]
                else:
                    unreadable.flat[slots] = True
                    causes.setdefault(slots.item() % store.envs, str(error))
        bar.update(len(piece))
    return unreadable, causes


def _lines(unreadable: np.ndarray, causes: dict[int, str]) -> list[str]:
    """Envs that have lost the same steps share a line."""
    alike = defaultdict(list)
    for env, cause in sorted(causes.items()):
        alike[_ranges("step", np.flatnonzero(unreadable[:, env])), cause].append(env)
    return [f"{steps} of {_ranges('env', np.array(envs))}: {cause}" for (steps, cause), envs in alike.items()]


def _ranges(unit: str, numbers: np.ndarray) -> str:
    """Such as ``steps 3-5, 9``."""
    jumps = np.diff(numbers) > 1
    runs = zip(numbers[np.r_[True, jumps]].tolist(), numbers[np.r_[jumps, True]].tolist(), strict=True)
    return f"{unit}{'s' * (len(numbers) > 1)} " + ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in runs)


def _verdict(bad: int, count: int, unit: str) -> str:
    if bad:
        return f"{bad:,} of {count:,} {unit}{'s' * (count > 1)} cannot be read"
    return f"Every {unit} can be read ({count:,} in all)."
