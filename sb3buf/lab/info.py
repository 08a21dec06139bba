"""``sb3buf info``: describing a file, and decoding all that it holds, a piece at a time."""

import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.codecs.contract import FormatError
from sb3buf.lab._contents import Buffer, by_label, contents_of, filled_rows
from sb3buf.lab._opening import file_kind, resolve_path
from sb3buf.lab._readers import decode_image, list_arrays, list_files, names_of, open_image, reading
from sb3buf.lab._table import Table
from sb3buf.lab.text import counted, format_ratio, printable
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.field import Array
from sb3buf.storage.inputs import piece_length

_PLAN_BYTES = 1024  # what a read takes for each item, however small the item is


class Findings(NamedTuple):
    """What :func:`check` found."""

    faults: list[str]  # printable lines that name what cannot be read
    verdict: str


def load_if_ours(file: str) -> Buffer:
    """What a file from ``sb3buf.save`` holds, mapped; or None for another kind of file."""
    loaded = resolve_path(file)
    if isinstance(loaded, Path):
        return None
    return loaded


def describe(file: str, loaded: Buffer, verified: bool) -> str:
    """A line that says what a file is, and a table of what it holds.

    :param loaded: what :func:`load_if_ours` gave.
    :param verified: raise for the first image or array that does not match its checksum.
    """
    path = Path(file).expanduser()
    files = list(path.iterdir()) if path.is_dir() else [path]
    if loaded is not None:
        summary, table = _describe_ours(loaded)
    elif file_kind(path) == "numpy":
        summary = "NumPy file"
        rows = [(name or "–", *header) for name, header in list_arrays(path).items()]
        table = Table(["Array", "Shape", "Dtype"], rows)
        if verified:
            for member in _members(path):
                _read_through(member)
    else:
        headers, others = list_files(path)
        files = list(headers)
        summary = f"{counted(len(files), 'file')}, from {files[0].name} to {files[-1].name}"
        counts: Counter[tuple] = Counter()
        for image, header in headers.items():
            counts[header.size, header.mode, header.format] += header.frames
            if verified and header.format != "NumPy":
                _verify(image)
        note = f"Left out: {names_of(others)}" if others else ""
        table = Table(["Size", "Mode", "Format", "Frames"], [(*kind, n) for kind, n in counts.most_common()], note)
    on_disk = sum(file.stat().st_size for file in files)
    return printable(f"{path}: {summary}; {format_bytes(on_disk)} on disk") + f"\n\n{table}"


def _describe_ours(loaded: Buffer) -> tuple[str, Table]:
    def row(name: str, array: Array, stored: int, plain: int, codec: str) -> tuple:
        ratio = format_ratio(plain / stored)
        return name, array.shape, array.dtype, format_bytes(stored), format_bytes(plain), ratio, codec

    summary = type(loaded).__name__
    if isinstance(loaded, CompressedArray):
        rows = [row("–", loaded, loaded.nbytes, loaded.size * loaded.dtype.itemsize, loaded.codec)]
    else:
        contents = contents_of(loaded)
        rows = []
        for name, part in loaded.memory_report().keys.items():
            array = contents.arrays[name]
            rows.append(row(name, array, part.stored, part.uncompressed, part.codec))
        steps = max(len(held) for held in contents.rows)
        summary += f" with {steps:,} of {len(array):,} steps of {counted(len(contents.rows), 'env')}"
    header = ["Array", "Shape", "Dtype", "Stored", "Uncompressed", "Ratio", "Codec"]
    return summary, Table(header, rows, "Every checksum matches.")


def check(file: str, loaded: Buffer) -> Findings:
    """Decode all that a file holds. ``loaded`` is what :func:`load_if_ours` gave."""
    if loaded is not None:
        return _check_steps(loaded)
    path = Path(file).expanduser()
    if file_kind(path) == "numpy":
        return _check_each(_members(path) or [path], _read_through, "array")
    headers, _ = list_files(path)

    def decode(file: Path) -> None:
        if headers[file].format == "NumPy":
            _read_through(file)
        else:
            _verify(file)
            for _ in decode_image(file, headers[file].frames):
                pass

    return _check_each(headers, decode, "file")


def _check_each(files: Iterable, read: Callable, unit: str) -> Findings:
    faults = []
    bar = tqdm(files, "Decoding", unit=unit, leave=False, disable=None)
    for file in bar:
        try:
            read(file)
        except ValueError as error:
            faults.append(printable(str(error)))
    return Findings(faults, _verdict(len(faults), len(bar), unit))


def _members(path: Path) -> list[zipfile.Path]:
    """The files within a .npz file. A .npy file has none."""
    if "" in list_arrays(path):
        return []
    archive = zipfile.ZipFile(path)
    return [zipfile.Path(archive, name) for name in archive.namelist()]


def _read_through(file: Path | zipfile.Path) -> None:
    """Read a file to its end, which is where zipfile compares a member's checksum."""
    with reading(f"{file.name} in {file.parent}"), file.open("rb") as stream:
        while stream.read(1 << 20):
            pass


def _verify(file: Path) -> None:
    """Compare a PNG file's checksums. A JPEG file has none, so it is decoded."""
    with open_image(file) as image:
        if image.format == "PNG":
            image.verify()
        else:
            image.load()


def _check_steps(loaded: Buffer) -> Findings:
    if isinstance(loaded, CompressedArray):
        nest = {"array": loaded}
        held = [loaded.store.rows] * loaded.store.envs
    elif isinstance(loaded, TrajectoryBuffer):
        nest = loaded.fields
        held = loaded.ring.held.tolist()
    else:
        nest = {"observations": loaded.observations, "next_observations": loaded.next_observations}
        held = [filled_rows(loaded)] * loaded.n_envs
    is_filled = np.arange(max(held))[:, None] < held
    slots = np.flatnonzero(is_filled)
    is_lost = np.zeros_like(is_filled)
    faults = []
    for name, array in by_label(nest).items():
        # A plain array has nothing to decode, and its checksums have matched.
        if isinstance(array, CompressedArray):
            causes = _unreadable_slots(array, slots)
            is_lost.flat[list(causes)] = True
            faults += [printable(f"{name}: {line}") for line in _fault_lines(causes, len(held))]
    return Findings(faults, _verdict(is_lost.sum(), len(slots), "step"))


def _unreadable_slots(array: CompressedArray, slots: np.ndarray) -> dict[int, str]:
    """The error for each slot (row × envs + env) that cannot be read, in the order of the slots."""
    causes = {}

    def read(piece: np.ndarray) -> None:
        try:
            array.store.read(piece, column=array.column)
        except FormatError as error:
            if len(piece) == 1:
                causes[piece.item()] = str(error)
        else:
            return
        # A read fails as a whole, so halve it until each fault stands alone. By now the error has freed its frames.
        if len(piece) > 1:
            for half in np.array_split(piece, 2):
                read(half)

    length = piece_length(array.store.item_bytes + _PLAN_BYTES)
    with tqdm(desc="Decoding", total=len(slots), unit="item", unit_scale=True, leave=False, disable=None) as bar:
        for first in range(0, len(slots), length):
            piece = slots[first : first + length]
            read(piece)
            bar.update(len(piece))
    return causes


def _fault_lines(causes: dict[int, str], envs: int) -> list[str]:
    """A line for each env and cause. Envs that have lost the same steps share a line."""
    lost_rows = defaultdict(list)
    for slot, cause in causes.items():
        row, env = divmod(slot, envs)
        lost_rows[env, cause].append(row)
    alike = defaultdict(list)
    for (env, cause), rows in sorted(lost_rows.items()):
        alike[_ranges("step", rows), cause].append(env)
    return [f"{steps} of {_ranges('env', numbers)}: {cause}" for (steps, cause), numbers in alike.items()]


def _ranges(unit: str, numbers: list[int]) -> str:
    """Ascending numbers in words, such as ``steps 3-5, 9``."""
    if len(numbers) == 1:
        return f"{unit} {numbers[0]}"
    listed = []
    for first, *others in np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1):
        if others:
            listed.append(f"{first}-{others[-1]}")
        else:
            listed.append(str(first))
    return f"{unit}s {', '.join(listed)}"


def _verdict(bad: int, count: int, unit: str) -> str:
    if bad:
        return f"{bad:,} of {counted(count, unit)} cannot be read"
    return f"Every {unit} can be read ({count:,} in all)."
