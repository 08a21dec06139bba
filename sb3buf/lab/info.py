"""``sb3buf info``: describing a file, and decoding all that it holds, a piece at a time."""

import math
import zipfile
from collections import Counter, defaultdict
from contextvars import copy_context
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.registry import STANDING_IN
from sb3buf.lab._contents import Buffer, by_label, contents_of, filled_rows
from sb3buf.lab._opening import arrays_in, resolve_path
from sb3buf.lab._pictures import FORMATS, header_of, reading
from sb3buf.lab._readers import Reader, file_kind, is_data, is_picture, names_of
from sb3buf.lab._table import Table
from sb3buf.lab.text import counted, format_ratio, printable
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.field import Array
from sb3buf.storage.inputs import piece_length

_MOST_ROWS = 60
_PLAN_BYTES = 1024  # what a read takes for each item, however small the item is

Findings = tuple[list[str], str]  # printable lines that name what cannot be read, and a verdict


def load_if_ours(file: str) -> Buffer:
    """What a file from ``sb3buf.save`` holds, mapped; or None for another kind of file."""
    context = copy_context()
    context.run(STANDING_IN.set, True)
    loaded = context.run(resolve_path, file)
    if isinstance(loaded, Path):
        return None
    return loaded


def describe(file: str, loaded: Buffer, verified: bool) -> str:
    """A line that says what a file is, and a table of what it holds.

    :param loaded: what :func:`load_if_ours` gave.
    :param verified: raise for the first image or array that does not match its checksum.
    """
    path = Path(file).expanduser()
    if loaded is not None:
        summary, table = _describe_ours(loaded)
        files = list(path.iterdir()) if path.is_dir() else [path]
    else:
        files = _data_files(path)
        summary, table = _describe_files(path, files)
        if verified:
            for piece in _members(path) or files:
                _verify(piece)
    on_disk = sum(file.stat().st_size for file in files)
    return printable(f"{path}: {summary}; {format_bytes(on_disk)} on disk") + f"\n\n{table}"


def _data_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = []
    for entry in filter(is_data, Reader().entries(path)):
        files += _data_files(entry)
    return files


def _describe_files(path: Path, files: list[Path]) -> tuple[str, Table]:
    """Pictures are counted by their kind, since those of a folder may differ. Anything else is listed by its arrays."""
    pictures = [file for file in files if path in (file, file.parent) and is_picture(file)]
    if not pictures:
        rows = [(name or "–", array.shape, array.dtype) for name, array in arrays_in(path, Reader()).items()]
        note = f"These are the first {_MOST_ROWS} of {len(rows):,}." if len(rows) > _MOST_ROWS else ""
        return counted(len(files), "file"), Table(["Array", "Shape", "Dtype"], rows[:_MOST_ROWS], note)
    counts: Counter[tuple] = Counter()
    for header in map(header_of, pictures):
        counts[header.size, header.mode, header.format] += header.frames
    others = set(files) - set(pictures)
    note = f"Besides: {names_of(others)}" if others else ""
    table = Table(["Size", "Mode", "Format", "Frames"], [(*kind, n) for kind, n in counts.most_common()], note)
    return f"{counted(len(pictures), 'picture')}, from {pictures[0].name} to {pictures[-1].name}", table


def _describe_ours(loaded: Buffer) -> tuple[str, Table]:
    def row(name: str, array: Array, stored: int, plain: int, codec: str) -> tuple:
        ratio = format_ratio(plain / stored if stored else 1)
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
    unit = "array" if file_kind(path) in (".npy", ".npz") else "file"
    faults = []
    bar = tqdm(_members(path) or _data_files(path), "Decoding", unit=unit, leave=False, disable=None)
    for piece in bar:
        try:
            _verify(piece)
            if isinstance(piece, Path):
                _read_through(piece)
        except ValueError as error:
            faults.append(printable(str(error)))
    return faults, _verdict(len(faults), len(bar), unit)


def _members(path: Path) -> list[zipfile.Path]:
    """The files within a .npz file. Any other has none."""
    if file_kind(path) != ".npz":
        return []
    archive = zipfile.ZipFile(path)
    return [zipfile.Path(archive, name) for name in archive.namelist()]


def _verify(file: Path | zipfile.Path) -> None:
    """Compare the checksums of a PNG file, or of a member of a .npz file, which zipfile does at its end."""
    if isinstance(file, zipfile.Path):
        with reading(f"{file.name} in {file.parent}"), file.open("rb") as stream:
            while stream.read(1 << 20):
                pass
    elif is_picture(file):
        with reading(file), Image.open(file, formats=FORMATS) as image:
            if image.format == "PNG":
                image.verify()
            else:
                image.load()


def _read_through(file: Path) -> None:
    for array in Reader().arrays(file).values():
        if array.shape and not array.dtype.hasobject:
            length = piece_length(math.prod(array.shape[1:]) * array.dtype.itemsize)
            for start in range(0, array.shape[0], length):
                np.array(array[start : start + length])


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
    slots = np.flatnonzero(np.arange(max(held))[:, None] < held)
    lost: set[int] = set()
    faults = []
    for name, array in by_label(nest).items():
        # A plain array has nothing to decode, and its checksums have matched.
        if isinstance(array, CompressedArray):
            causes = _unreadable_slots(array, slots)
            lost.update(causes)
            faults += [printable(f"{name}: {line}") for line in _fault_lines(causes, len(held))]
    return faults, _verdict(len(lost), len(slots), "step")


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
