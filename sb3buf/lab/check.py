"""``sb3buf info --check``: decoding all that a file holds, a piece at a time."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import sb3buf
from sb3buf.lab._buffers import by_label, contents_of, filled_rows
from sb3buf.lab._folders import decode, list_files
from sb3buf.lab._numpy_files import list_arrays, members_of, read_through
from sb3buf.lab._sources import file_kind
from sb3buf.lab._table import printable
from sb3buf.storage import CompressedArray, FormatError
from sb3buf.storage.inputs import piece_length

_PLAN_BYTES = 1024  # what a read takes for each item, however small the item is

_bar = partial(tqdm, desc="Decoding", leave=False, disable=None)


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
