"""Files whose bytes are read as arrays, and fetched by the system when they are touched."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_size_t, c_ssize_t, c_uint32, c_void_p
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

if sys.platform == "win32":
    import msvcrt

    _READ = 1 << 31
    _SHARE_READ_WRITE_DELETE = 7
    _reopen = ctypes.WinDLL("kernel32", use_last_error=True).ReOpenFile
    _reopen.argtypes = c_void_p, c_uint32, c_uint32, c_uint32
    _reopen.restype = c_ssize_t
else:  # Python's mmap keeps a descriptor open for each mapping, and a process may get as few as 256 of those
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t
    _libc.mmap.restype = c_ssize_t
    _libc.munmap.argtypes = c_void_p, c_size_t
    _libc.madvise.argtypes = c_void_p, c_size_t, c_int

Checksums = dict[int, tuple[int, int]]  # by the start of each stretch of a file, its size and its CRC-32


class MappedFile:
    """The first ``length`` bytes of a file, read-only. They stay mapped while any array of them is in use.

    :param temporary: delete the file after that, unless this is a process that was forked meanwhile.
    """

    def __init__(self, file: BinaryIO, length: int, temporary: bool = False) -> None:
        self.path = Path(os.fsdecode(file.name)).absolute()
        self.length = length
        self.identity = os.fstat(file.fileno())  # the path may later lead to another file
        self.checksums: Checksums = {}
        self.address, unmap = _map(file, length)
        release = weakref.finalize(self, _release, unmap, self.path if temporary else None, os.getpid())
        release.atexit = False  # a thread may read until the very end
        self.__array_interface__ = {"version": 3, "shape": (length,), "typestr": "|u1", "data": (self.address, True)}

    def view(self, start: int, size: int) -> np.ndarray:
        return np.asarray(self)[start : start + size]

    def offset_of(self, array: np.ndarray) -> int:
        """Where in the file a view of it begins."""
        return array.ctypes.data - self.address


class PrivateCopy(np.memmap):
    """A mapped array whose changes stay in memory. Its other pages still come from the file."""

    original: np.ndarray  # the same bytes in a MappedFile


def owner_of(array: np.ndarray) -> object:
    """The :class:`MappedFile`, the :class:`PrivateCopy` or the other buffer that an array is a view of, if any."""
    owner: object = array
    while isinstance(owner, np.ndarray) and not isinstance(owner, PrivateCopy):
        owner = owner.base
    return owner


def file_behind(array: np.ndarray) -> MappedFile | None:
    owner = owner_of(array)
    return owner if isinstance(owner, MappedFile) else None


def announce(starts: np.ndarray, stops: np.ndarray) -> None:
    """Have the system fetch the pages between these addresses, all at once, and without waiting for them."""
    if sys.platform == "win32" or not len(starts):
        return
    order = np.argsort(starts)
    starts = starts[order] & -mmap.PAGESIZE
    stops = np.maximum.accumulate(stops[order])
    # Ranges that touch are asked for as one.
    is_gap = starts[1:] > stops[:-1]
    starts = starts[np.append(True, is_gap)]
    stops = stops[np.append(is_gap, True)]
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        _libc.madvise(start, stop - start, mmap.MADV_WILLNEED)


def _map(file: BinaryIO, length: int) -> tuple[int, Callable[[], object]]:
    """The address of a new mapping, and the call that ends it. It may reach beyond a file that is still growing."""
    if sys.platform == "win32":
        if os.fstat(file.fileno()).st_size < length:
            file.truncate(length)
        # While a file is open as Python opens it, none of its names can be deleted, and so no snapshot that links it.
        handle = _reopen(msvcrt.get_osfhandle(file.fileno()), _READ, _SHARE_READ_WRITE_DELETE, 0)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        with open(msvcrt.open_osfhandle(handle, os.O_RDONLY), "rb") as deletable:
            mapping = mmap.mmap(deletable.fileno(), length, access=mmap.ACCESS_READ)
        return np.frombuffer(mapping, np.uint8).ctypes.data, mapping.close
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map the file: {os.strerror(code)}", file.name)
    return address, partial(_libc.munmap, address, length)


def _release(unmap: Callable[[], object], temporary: Path | None, process: int) -> None:
    unmap()  # first, for Windows deletes no file that is mapped
    if temporary and process == os.getpid():
        with suppress(OSError):
            temporary.unlink()
