"""Handing frames on disk to a process that is being spawned, such as a DataLoader's worker, without copying them."""

import os
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path

import numpy as np

from sb3buf.codecs.contract import FormatError
from sb3buf.io.mapping import Checksums, MappedFile, file_behind


class CallOnLoad:
    """An object that is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def references(arrays: list[np.ndarray]) -> dict[int, CallOnLoad]:
    """By the id of each array in a mapped file, what a new process unpickles as a view of that same file.

    There are none unless a process is being spawned, since any other pickle must stand alone.
    """
    process = get_spawning_popen()
    if process is None:
        return {}
    files: dict[MappedFile, CallOnLoad | None] = {}
    found = {}
    for array in arrays:
        file = file_behind(array)
        assert file
        if file not in files:
            files[file] = _reference_to(file)
        if files[file] and array.flags.c_contiguous:
            found[id(array)] = CallOnLoad(np.ndarray, array.shape, array.dtype, files[file], file.offset_of(array))
    # A directory's file goes with its last array here, which further adds could bring about before it is opened there.
    weakref.finalize(process, files.clear)
    return found


def _reference_to(file: MappedFile) -> CallOnLoad | None:
    """None if the file's path leads elsewhere by now, as after a save over it. Its arrays are then copied."""
    try:
        status = os.stat(file.path)
    except OSError:
        return None
    if not os.path.samestat(status, file.identity):
        return None
    return CallOnLoad(_map_again, file.path, file.length, file.checksums, status)


def _map_again(path: Path, length: int, checksums: Checksums, expected: os.stat_result) -> np.ndarray:
    """All bytes of a file that the parent process has mapped."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if not os.path.samestat(status, expected) or status.st_size < expected.st_size:
            raise FormatError(f"{path} was replaced or truncated while this process was being started to read it")
        mapped = MappedFile(file, length)
    mapped.checksums = checksums
    return np.asarray(mapped)
