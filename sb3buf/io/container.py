"""The file: an uncompressed ZIP archive with a JSON manifest and one member for each array of a state."""

import json
import os
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO
from zlib import crc32

import numpy as np

from sb3buf.codecs.contract import FormatError
from sb3buf.io import checksums
from sb3buf.io.arrays import blank, description, filled_bytes, layout_of, progress, replaced, stored_bytes
from sb3buf.io.mapping import MappedFile, PrivateCopy
from sb3buf.io.packs import PackWriter
from sb3buf.io.places import Place, is_path, reading, writing
from sb3buf.io.upgrade import check_version

MANIFEST = "sb3buf.json"
_MARKER = "sb3buf"
_ARRAY = "$array"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_HEAD_BYTES = _LOCAL_HEADER.size + len(_MARKER)
_ALIGNED_FROM, _ALIGNMENT, _ALIGNMENT_FIELD = 1 << 16, 64, 0xD935
_FEWEST_ZEROS, _LARGEST_TRIMMED = 1 << 12, 1 << 28  # an array that is trimmed cannot be mapped
_SMALLEST_MAPPED = 1 << 22  # of the arrays that may be written to


def write(state: dict[str, Any], place: Place) -> None:
    arrays: list[np.ndarray] = []

    def describe(value: Any) -> dict[str, Any]:
        described, data = description(value), stored_bytes(value)
        zeros = 0 if described["frozen"] else _final_zeros(data)
        arrays.append(data[: data.size - zeros])
        return {_ARRAY: len(arrays) - 1, **described, **({"zeros": zeros} if zeros else {})}

    # Loading walks the state in the same way, so one that is too deep for that is refused here.
    manifest = json.dumps(replaced(state, describe), default=description, separators=(",", ":")).encode()
    checksums.verify(arrays)
    with writing(place) as file:
        archive = zipfile.ZipFile(file, "w")
        try:
            # The marker comes first, so that a truncated file can still be told from a foreign one.
            archive.writestr(zipfile.ZipInfo(_MARKER), b"")
            archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
            for number, array in enumerate(arrays):
                info, large = zipfile.ZipInfo(str(number)), array.nbytes > 1 << 30
                if array.flags.writeable and array.nbytes >= _ALIGNED_FROM:
                    gap = -(file.tell() + _LOCAL_HEADER.size + len(info.filename) + 6 + 20 * large) % _ALIGNMENT
                    info.extra = struct.pack("<HHH", _ALIGNMENT_FIELD, 2 + gap, _ALIGNMENT) + bytes(gap)
                with archive.open(info, "w", force_zip64=large) as member:
                    member.write(array.data)
            archive.close()
        finally:
            archive.fp = None  # closing it half way could raise a ValueError in place of a handler's SystemExit


def _final_zeros(data: np.ndarray) -> int:
    """How many bytes at an array's end are worth leaving out."""
    stop = filled_bytes(data)
    return data.size - stop if data.size - stop >= _FEWEST_ZEROS and stop <= _LARGEST_TRIMMED else 0


def is_ours(path: str | os.PathLike[str]) -> bool:
    with reading(path) as file:
        return _is_marked(file.read(_HEAD_BYTES))


def _is_marked(head: bytes) -> bool:
    return head[:4] == b"PK\3\4" and head[_LOCAL_HEADER.size :] == _MARKER.encode()


def read(place: Place, mapped: bool = False, directory: str | None = None, verify: bool = True) -> dict[str, Any]:
    """The state in a file. Its frozen arrays go to memory, stay in the file, or are copied to a directory."""
    if mapped and not is_path(place):
        raise ValueError("mmap=True needs a path, not a file object")
    with reading(place) as file:
        start = file.tell()
        if not _is_marked(head := file.read(_HEAD_BYTES)):
            raise FormatError(f"it is not an sb3buf file{_what_else(head, file)}" if head else "it is empty")
        members = _members(file)
        # A ZIP archive is found from its end, so this would otherwise give the last of several.
        if min((info.header_offset for info in members.values()), default=start) != start:
            raise FormatError("its directory is damaged, or several files were written one after another")
        try:
            with progress(file.seek(0, os.SEEK_END) - start) as advance:
                reader = _Reader(file, members, mapped, directory, verify, advance)
                manifest = json.loads(reader.load(MANIFEST, None).tobytes())
                check_version(manifest)
                state: dict[str, Any] = replaced(manifest, reader.array, _ARRAY)
        except FormatError:
            raise
        except (ValueError, RecursionError) as error:
            raise FormatError(f"its manifest is damaged ({error})") from error
    return state


def _members(file: BinaryIO) -> dict[str, zipfile.ZipInfo]:
    try:
        return {info.filename: info for info in zipfile.ZipFile(file).infolist()}
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error) as error:
        raise FormatError(f"it is truncated, or its directory is damaged ({error})") from error


def _what_else(head: bytes, file: BinaryIO) -> str:
    """What a foreign file is and what opens it, for those that lie beside ours in a run's folder."""
    if head.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        return " but a pickle: if you trust it, open it with model.load_replay_buffer or pickle.load"
    if head.startswith(b"\x93NUMPY"):
        return " but a NumPy .npy file: open it with numpy.load"
    with suppress(FormatError):
        names = _members(file) if head.startswith(b"PK\3\4") else {}
        if "_stable_baselines3_version" in names:
            return " but a Stable-Baselines3 model: open it with its algorithm's load, such as DQN.load"
        if names and all(name.endswith(".npy") for name in names):
            return " but a NumPy .npz file: open it with numpy.load"
    return ""


class _Reader:
    def __init__(
        self, file: BinaryIO, members: dict[str, zipfile.ZipInfo], mapped: bool, directory: str | None, verify: bool,
        advance: Callable[[int], Any],
    ) -> None:  # fmt: skip
        self._file, self._members, self._verify, self._advance = file, members, verify, advance
        self._size = self._unclaimed = file.seek(0, os.SEEK_END)
        self._map = MappedFile(file, self._size) if mapped else None
        self._writer = None if mapped or directory is None else PackWriter(directory)

    def array(self, node: dict[str, Any]) -> np.ndarray:
        (dtype, shape, size), zeros, frozen = layout_of(node), node.get("zeros", 0), bool(node.get("frozen"))
        if type(zeros) is not int or not 0 <= zeros <= size:
            raise FormatError(f"it is damaged: an array of {size:,} bytes cannot end in {zeros!r:.40} zeros")
        # Arrays with one number for each step are small, and restoring a buffer may copy them unchecked.
        large = len(shape) > 2 and size >= _SMALLEST_MAPPED
        data = self.load(str(node[_ARRAY]), size - zeros, mappable=(frozen or large) and not zeros)
        if zeros:
            filled, data = data, blank(size)
            data[: filled.size] = filled
        elif frozen and size and self._writer:
            data = self._writer.keep(data, self._size)
        elif not frozen and not data.flags.writeable and self._map:
            copy = PrivateCopy(self._file, np.uint8, "c", data.ctypes.data - self._map.address, size)
            copy.original = data
            data = np.asarray(copy)
        return data.view(dtype).reshape(shape)

    def load(self, name: str, expected_size: int | None, mappable: bool = False) -> np.ndarray:
        info = self._members.pop(name, None)
        if info is None:
            raise FormatError(f"it is damaged: its member {name!r:.40} is missing, or is used twice")
        size = info.file_size
        self._unclaimed -= size  # members that overlap could otherwise ask for more memory than the file's size
        fits = expected_size in (None, size) and self._unclaimed >= 0
        if not fits or not 0 <= info.header_offset <= self._size - _LOCAL_HEADER.size:
            raise FormatError(f"it is damaged: the size of member {name} fits neither the manifest nor the file")
        self._file.seek(info.header_offset)
        signature, name_size, extra_size = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        start = self._file.seek(name_size + extra_size, os.SEEK_CUR)
        if signature != b"PK\3\4" or info.compress_type != zipfile.ZIP_STORED or start + size > self._size:
            raise FormatError(f"it is damaged or repacked: member {name} does not lie uncompressed in the file")

        if self._map and mappable and size:
            self._map.checksums[start] = size, info.CRC
            if self._verify:
                checksums.verify_stretch(self._map, start, self._advance)
            return self._map.view(start, size)
        data = np.empty(size, np.uint8)
        checksum = 0
        for at in range(0, size, checksums.CHUNK):
            chunk = data[at : at + checksums.CHUNK].data
            self._advance(self._file.readinto(chunk))  # type: ignore[attr-defined]
            checksum = crc32(chunk, checksum)
        if size and checksum != info.CRC:
            raise FormatError(f"it is damaged: member {name} does not match its checksum")
        return data
