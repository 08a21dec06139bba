"""``sb3buf info``: describing a file, and decoding all that it holds, a piece at a time."""

import math
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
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
from sb3buf.lab._readers import Reader, file_kind, is_data, is_picture
from sb3buf.lab._table import Table
from sb3buf.lab.text import counted, format_ratio, printable
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import format_bytes
from sb3buf.storage.inputs import piece_length
from sb3buf.storage.report import MemoryReport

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
        return counted(len(files), "file"), Table(["Array", "Shape", "Dtype"], rows)
    counts: Counter[tuple] = Counter()
    for header in map(header_of, pictures):
        counts[header.size, header.mode, header.format] += header.frames
    table = Table(["Size", "Mode", "Format", "Frames"], [(*kind, count) for kind, count in counts.most_common()])
    return f"{counted(len(files), 'file')}, with pictures from {pictures[0].name} to {pictures[-1].name}", table


def _describe_ours(loaded: Buffer) -> tuple[str, Table]:
    summary = type(loaded).__name__
    if isinstance(loaded, CompressedArray):
        arrays: dict = {"–": loaded}
        reports = {"–": MemoryReport(loaded.nbytes, loaded.size * loaded.dtype.itemsize, loaded.codec)}
    else:
        contents = contents_of(loaded)
        arrays = contents.arrays
        reports = loaded.memory_report().keys
        steps = max(map(len, contents.rows))
        room = len(next(iter(arrays.values())))
        summary += f" with {steps:,} of {room:,} steps of {counted(len(contents.rows), 'env')}"
    rows = []
    for name, report in reports.items():
        sizes = format_bytes(report.stored), format_bytes(report.uncompressed), format_ratio(report.ratio)
        rows.append([name, arrays[name].shape, arrays[name].dtype, *sizes, report.codec])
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
    lost = set()
    lost_rows = defaultdict(list)
    for name, array in by_label(nest).items():
        # A plain array has nothing to decode, and its checksums have matched.
        if isinstance(array, CompressedArray):
            for slot, cause in _unreadable_slots(array, slots):
                lost.add(slot)
                row, env = divmod(slot, len(held))
                lost_rows[name, env, cause].append(row)
    faults = []
    for (name, env, cause), rows in lost_rows.items():
        faults.append(printable(f"{name}: {_ranges(rows)} of env {env}: {cause}"))
    return faults, _verdict(len(lost), len(slots), "step")


def _unreadable_slots(array: CompressedArray, slots: np.ndarray) -> Iterator[tuple[int, str]]:
    """Each slot (row × envs + env) that cannot be read, in order, with its error."""
    length = piece_length(array.store.item_bytes + _PLAN_BYTES)
    with tqdm(desc="Decoding", total=len(slots), unit="item", unit_scale=True, leave=False, disable=None) as bar:
        for first in range(0, len(slots), length):
            piece = slots[first : first + length]
            yield from _search(array, piece)
            bar.update(len(piece))


def _search(array: CompressedArray, slots: np.ndarray) -> Iterator[tuple[int, str]]:
    """A read fails as a whole, so halve it until each fault stands alone."""
    try:
        array.store.read(slots, column=array.column)
        return
    except FormatError as error:
        cause = str(error)  # the error itself would keep its frames in memory
    if len(slots) == 1:
        yield slots.item(), cause
    else:
        for half in np.array_split(slots, 2):
            yield from _search(array, half)


def _ranges(steps: list[int]) -> str:
    """Ascending steps in words, such as ``steps 3-5, 9``."""
    listed = []
    for first, *others in np.split(np.array(steps), np.flatnonzero(np.diff(steps) > 1) + 1):
        listed.append(f"{first}-{others[-1]}" if others else str(first))
    noun = "step" if len(steps) == 1 else "steps"
    return f"{noun} {', '.join(listed)}"


def _verdict(bad: int, count: int, unit: str) -> str:
    if bad:
        return f"{bad:,} of {counted(count, unit)} cannot be read"
    return f"Every {unit} can be read ({count:,} in all)."
