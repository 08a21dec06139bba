"""The file: an uncompressed ZIP archive with a JSON manifest and one member for each array of a state.

The manifest is the state, with a description in place of each array. docs/format.md specifies both.
"""

import json
import os
import struct
import zipfile
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from sb3buf.codecs.contract import FormatError
from sb3buf.io import checksums
from sb3buf.io.arrays import blank, describe, describe_arrays, filled_bytes, progress, restore_arrays
from sb3buf.io.mapping import MappedFile, PrivateCopy
from sb3buf.io.packs import PackWriter
from sb3buf.io.paths import AnyPath, PathOrFile, is_path, open_to_read, open_to_write
from sb3buf.io.states import State, as_damage, stored_int
from sb3buf.io.upgrade import check_version

MANIFEST = "sb3buf.json"
_MARKER = "sb3buf"  # the name of an empty first member, by which even a truncated file is told from a foreign one
_ARRAY = "$array"  # the key under which a description gives its array's member

_ZIP_MAGIC = b"PK\3\4"
_HEADER_BYTES = 30  # of a member, before its name
_HEAD_BYTES = _HEADER_BYTES + len(_MARKER)

# A large array that may be written to is aligned, so that it can be used where it is mapped.
_ALIGNED_FROM = 1 << 16
_ALIGNMENT = 64
_ALIGNMENT_FIELD = 0xD935

# Zeros at an array's end are left out if there are enough, unless the array is large, for it could then not be mapped.
_FEWEST_ZEROS = 1 << 12
_LARGEST_TRIMMED = 1 << 28

_SMALLEST_MAPPED = 1 << 22  # of the arrays that may be written to


def write(state: State, target: PathOrFile) -> None:
    """Write a state as a file. Whatever would refuse it does so before the first byte."""
    members: list[np.ndarray] = []

    def set_aside(data: np.ndarray) -> State:
        place = {_ARRAY: len(members)}
        filled = filled_bytes(data) if data.flags.writeable else data.size
        if data.size - filled >= _FEWEST_ZEROS and filled <= _LARGEST_TRIMMED:
            place["zeros"] = data.size - filled
            data = data[:filled]
        members.append(data)
        return place

    descriptions = describe_arrays(state, set_aside)
    # For a value that JSON cannot hold, ``describe`` raises the error that names it.
    manifest = json.dumps(descriptions, default=describe, separators=(",", ":"))
    checksums.verify(members)  # those that are mapped from an earlier file
    with open_to_write(target) as file:
        archive = zipfile.ZipFile(file, "w")
        try:
            archive.writestr(zipfile.ZipInfo(_MARKER), b"")
            archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
            for number, data in enumerate(members):
                _write_member(archive, str(number), data, file.tell())
            archive.close()
        finally:
            # So a half-written archive is never closed, not even by its __del__. That could raise a ValueError in place
            # of a handler's SystemExit.
            archive.fp = None


def _write_member(archive: zipfile.ZipFile, name: str, data: np.ndarray, position: int) -> None:
    info = zipfile.ZipInfo(name)
    is_zip64 = data.size > 1 << 30
    if data.flags.writeable and data.size >= _ALIGNED_FROM:
        # The header's extra fields are ours, of 6 bytes and the padding, and perhaps ZIP64's, of 20.
        extra_bytes = 26 if is_zip64 else 6
        padding = -(position + _HEADER_BYTES + len(name) + extra_bytes) % _ALIGNMENT
        info.extra = struct.pack("<HHH", _ALIGNMENT_FIELD, 2 + padding, _ALIGNMENT) + bytes(padding)
    with archive.open(info, "w", force_zip64=is_zip64) as member:
        member.write(data.data)


def is_ours(path: AnyPath) -> bool:
    with open_to_read(path) as file:
        return _is_marked(file.read(_HEAD_BYTES))


def _is_marked(head: bytes) -> bool:
    return head.startswith(_ZIP_MAGIC) and head[_HEADER_BYTES:] == _MARKER.encode()


def read(source: PathOrFile, mapped: bool = False, directory: str | None = None, verify: bool = True) -> State:
    """The state in a file. Its frozen arrays go to memory, stay in the file, or are copied to a directory."""
    if mapped and not is_path(source):
        raise ValueError("mmap=True needs a path, not a file object")
    with open_to_read(source) as file:
        start = file.tell()
        head = file.read(_HEAD_BYTES)
        if not head:
            raise FormatError("it is empty")
        if not _is_marked(head):
            raise FormatError(f"it is not an sb3buf file{_what_else(head, file)}")
        with progress(file.seek(0, os.SEEK_END) - start) as advance, as_damage("its manifest is damaged"):
            reader = _Reader(file, start, mapped, directory, verify, advance)
            manifest = json.loads(reader.member(MANIFEST).tobytes())
            check_version(manifest)
            return restore_arrays(manifest, _ARRAY, reader.array_bytes)


def _open_archive(file: BinaryIO) -> zipfile.ZipFile:
    with as_damage("it is truncated, or its directory is damaged", OSError):  # which comes of a seek before the start
        return zipfile.ZipFile(file)


def _what_else(head: bytes, file: BinaryIO) -> str:
    """What a foreign file is and what opens it, for those that lie beside ours in a run's folder."""
    if head.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        return " but a pickle: if you trust it, open it with model.load_replay_buffer or pickle.load"
    if head.startswith(b"\x93NUMPY"):
        return " but a NumPy .npy file: open it with numpy.load"
    with suppress(FormatError):
        names = _open_archive(file).namelist()
        if "_stable_baselines3_version" in names:
            return " but a Stable-Baselines3 model: open it with its algorithm's load, such as DQN.load"
        if names and all(name.endswith(".npy") for name in names):
            return " but a NumPy .npz file: open it with numpy.load"
    return ""


class _Reader:
    """Reads each member of a file at most once, and believes no size that the file cannot hold."""

    def __init__(
        self, file: BinaryIO, start: int, mapped: bool, directory: str | None, verify: bool, advance: checksums.Advance
    ) -> None:
        self._file = file
        self._verify = verify
        self._advance = advance
        self._size = file.seek(0, os.SEEK_END)
        self._unclaimed = self._size  # members that overlap could otherwise ask for more memory than this
        self._archive = _open_archive(file)
        self._unread = {info.filename: info for info in self._archive.infolist()}
        # A ZIP archive is found from its end, so this would otherwise give the last of several.
        if min((info.header_offset for info in self._unread.values()), default=start) != start:
            raise FormatError("its directory is damaged, or several files were written one after another")
        self._mapping = MappedFile(file, self._size) if mapped else None
        self._packs = PackWriter(directory) if directory and not mapped else None

    def array_bytes(self, description: State, size: int) -> np.ndarray:
        """The bytes of an array that the manifest describes."""
        name = str(description[_ARRAY])
        zeros = stored_int(description.get("zeros", 0), "number of zeros at an array's end", 0, size)
        if zeros:
            filled = self.member(name, size - zeros)
            data = blank(size)
            data[: filled.size] = filled
            return data
        if description["frozen"]:
            data = self.member(name, size, self._mapping)
            if self._packs and size:
                return self._packs.keep(data, self._size)
            return data
        # Arrays with one number for each step are not mapped, for restoring a buffer may copy them unchecked.
        if self._mapping and len(description["shape"]) > 2 and size >= _SMALLEST_MAPPED:
            original = self.member(name, size, self._mapping)
            copy = PrivateCopy(self._file, np.uint8, "c", self._mapping.offset_of(original), size)
            copy.original = original
            return np.asarray(copy)
        return self.member(name, size)

    def member(self, name: str, expected_size: int | None = None, mapping: MappedFile | None = None) -> np.ndarray:
        """A member's bytes: in memory, or as a view of the mapping."""
        info = self._unread.pop(name, None)
        if info is None:
            raise FormatError(f"it is damaged: its member {name!r:.40} is missing, or is used twice")
        size = info.file_size
        self._unclaimed -= size
        if expected_size not in (None, size) or self._unclaimed < 0 or info.header_offset > self._size:
            raise FormatError(f"it is damaged: the size of member {name} fits neither the manifest nor the file")
        misplaced = f"it is damaged or repacked: member {name} does not lie uncompressed in the file"
        with as_damage(misplaced):
            member = self._archive.open(info)
        start = self._file.tell()  # opening a member reads its header, and no more
        if info.compress_type != zipfile.ZIP_STORED or info.compress_size != size or start + size > self._size:
            raise FormatError(misplaced)

        if mapping and size:
            mapping.checksums[start] = size, info.CRC
            if self._verify:
                checksums.verify_stretch(mapping, start, self._advance)
            return mapping.view(start, size)
        data = np.empty(size, np.uint8)
        with as_damage(f"it is damaged: member {name} does not match its checksum"):
            for done in range(0, size, checksums.CHUNK):
                self._advance(member.readinto(data[done : done + checksums.CHUNK].data))  # type: ignore[attr-defined]
        return data
