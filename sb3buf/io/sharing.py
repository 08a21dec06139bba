"""Handing frames on disk to a process that is being spawned, such as a DataLoader's worker, without copying them."""

import os
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from sb3buf.codecs.contract import FormatError
from sb3buf.io.mapping import MappedFile, file_behind


class CallOnLoad:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def is_spawning() -> bool:
    """Whether what is pickled now goes to a new process on this machine. Any other pickle must stand alone."""
    return get_spawning_popen() is not None


def references(arrays: list[np.ndarray]) -> dict[int, Any]:
    """By the id of each array in a mapped file, what the new process unpickles as a view of that same file."""
    files: dict[Any, CallOnLoad | None] = {}
    found = {}
    for array in arrays:
        file: Any = file_behind(array)
        if file not in files:
            stat = _stat(file)
            files[file] = CallOnLoad(_map_again, file.path, file.length, file.checksums, stat) if stat else None
        if files[file] and array.flags.c_contiguous:
            found[id(array)] = CallOnLoad(
                _view, files[file], array.ctypes.data - file.address, array.shape, array.dtype
            )
    # A directory's file goes with its last array here, which further adds could bring about before it is opened there.
    weakref.finalize(get_spawning_popen(), files.clear)
    return found


def _stat(file: MappedFile) -> os.stat_result | None:
    """None if its path leads elsewhere by now, as after a save over it. Its arrays are then copied."""
    try:
        return stat if os.path.samestat(stat := os.stat(file.path), file.identity) else None
    except OSError:
        return None


def _map_again(path: Any, length: int, checksums: dict[int, tuple[int, int]], expected: os.stat_result) -> MappedFile:
    with open(path, "rb") as file:
        if not os.path.samestat(found := os.fstat(file.fileno()), expected) or found.st_size < expected.st_size:
            raise FormatError(f"{path} was replaced or truncated while this process was being started to read it")
        mapped = MappedFile(file, length)
    mapped.checksums = checksums
    return mapped


def _view(file: MappedFile, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return file.view(start, int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
