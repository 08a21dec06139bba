"""Checking bytes in files against the CRC-32 that they had when they were written.

Whatever copies bytes out of a mapped file checks them first. Otherwise damage would go on under a fresh checksum.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import numpy as np

from sb3buf.codecs.contract import FormatError
from sb3buf.io.mapping import MappedFile, file_behind

CHUNK = 1 << 20  # the bytes that are read at a time
Advance = Callable[[int], object]  # is told of the bytes that have been read


def verify(arrays: Iterable[np.ndarray]) -> None:
    """Raise FormatError if any of these arrays lies in a file that has been damaged."""
    stretches: dict[tuple[MappedFile, int], None] = {}  # a set that keeps its order
    for array in arrays:
        file = file_behind(array)
        if file:
            start = file.offset_of(array)
            # A container has a checksum for each array, and a pack has one for all.
            stretches[file, start if start in file.checksums else 0] = None
    for file, start in stretches:
        verify_stretch(file, start)


def verify_stretch(mapped: MappedFile, start: int = 0, advance: Advance | None = None) -> None:
    """Raise FormatError unless the stretch of a file that begins at ``start`` has its checksum."""
    size, expected = mapped.checksums[start]
    found = None
    # Through the mapping, a truncated file or a failing disk would be a signal and not an error.
    with suppress(FileNotFoundError, PermissionError), open(mapped.path, "rb") as file:
        if os.path.samestat(os.fstat(file.fileno()), mapped.identity):
            found = _checksum(file, start, size, advance)
    if found is None:  # the file has been deleted or saved over, and only the mapping still has it
        found = crc32(mapped.view(start, size).data)
    if found != expected:
        raise FormatError(f"the file {mapped.path} is damaged: it does not match its checksum")


def is_whole(path: Path, size: int, checksum: int, is_trusted: bool) -> bool:
    """Whether a file is there, and its first ``size`` bytes have this checksum. A trusted one is not read."""
    with suppress(OSError), open(path, "rb") as file:
        if is_trusted:
            return file.seek(0, os.SEEK_END) >= size
        return _checksum(file, 0, size) == checksum
    return False


def _checksum(file: BinaryIO, start: int, size: int, advance: Advance | None = None) -> int:
    file.seek(start)
    checksum = 0
    for done in range(0, size, CHUNK):
        chunk = file.read(min(CHUNK, size - done))
        checksum = crc32(chunk, checksum)
        if advance:
            advance(len(chunk))
    return checksum
