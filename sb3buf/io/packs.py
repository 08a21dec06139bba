"""A *pack* is a file of byte arrays, one after another. Those never change, so several folders can share it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import numpy as np

from sb3buf.io.mapping import MappedFile
from sb3buf.io.paths import write_at
from sb3buf.io.scratch import Scratch, scratch_in

# A pack goes only with the last of its arrays, so each holds a small share of the whole.
_SHARES = 32
_SMALLEST_PACK = 1 << 18
_LARGEST_PACK = 1 << 28

Written = tuple[int, int]  # a pack's size and its checksum


def new_name() -> str:
    return f"{secrets.token_hex(12)}.pack"


def pack_size(whole: int) -> int:
    """How large to make packs that hold this many bytes in all."""
    return min(max(whole // _SHARES, _SMALLEST_PACK), _LARGEST_PACK)


class Pack(MappedFile):
    """A pack that is mapped.

    :param name: what snapshots call it.
    :param scratch: the folder that it lies in, if that is ours to clean up.
    """

    def __init__(self, file: BinaryIO, length: int, name: str, scratch: Scratch | None, written: Written) -> None:
        super().__init__(file, length, temporary=scratch is not None)
        self.name = name
        self.scratch = scratch
        self.checksums[0] = written
        self.open_to: int | None = None  # the process that may append to it; after a fork, that is still the parent

    @property
    def written(self) -> Written:
        """The size and the checksum so far, which another thread must see together."""
        return self.checksums[0]


class PackWriter:
    """Moves arrays from memory to packs in a directory."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.pack: Pack | None = None  # the one that is being filled
        self.has_new_pack = False  # since the caller last cleared this
        self._scratch: Scratch | None = None  # held, so that the folder is not removed before the first pack

    def open(self) -> None:
        """Raise OSError now if the directory cannot be used, rather than once there is something to move."""
        with self._naming_the_directory():
            self._scratch = scratch_in(self.directory)

    def keep(self, data: np.ndarray, whole: int) -> np.ndarray:
        """The same bytes in a file, or OSError.

        :param whole: how many bytes the caller has on disk.
        """
        with self._naming_the_directory():
            pack = self._pack_with_room(data.size, whole)
            size, checksum = pack.written
            write_at(pack.path, size, data.data)  # through the mapping, a full disk would be a signal and not an error
        pack.checksums[0] = size + data.size, crc32(data.data, checksum)
        return pack.view(size, data.size)

    def _pack_with_room(self, size: int, whole: int) -> Pack:
        pack = self.pack
        if pack and pack.open_to == os.getpid() and pack.written[0] + size <= pack.length and pack.path.exists():
            return pack
        scratch = scratch_in(self.directory)
        name = new_name()
        with open(scratch.folder / name, "x+b") as file:
            pack = Pack(file, max(pack_size(whole), size), name, scratch, written=(0, 0))
        pack.open_to = os.getpid()
        self.has_new_pack = True
        self.pack = pack
        return pack

    @contextmanager
    def _naming_the_directory(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.pack = None
            cause = error.strerror or error
            raise OSError(error.errno, f"cannot keep frames in the directory {self.directory!r}: {cause}") from error


def link(source: Path, target: Path) -> bool:
    """Give a pack a second name, and say whether that was possible."""
    try:
        os.link(source, target)
    except OSError:  # it has been deleted, lies on another disk, or the file system has no links
        return False
    return True
