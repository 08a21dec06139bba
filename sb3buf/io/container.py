"""The file: an uncompressed ZIP archive with a JSON manifest and one member for each array of a state."""

import json
import math
import mmap
import os
import struct
import zipfile
import zlib
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from sb3buf.codecs.contract import FormatError, as_bytes
from sb3buf.io.places import Place, is_path, reading, writing
from sb3buf.io.states import stored_dtype, stored_shape
from sb3buf.io.upgrade import check_version

MANIFEST = "sb3buf.json"
_MARKER = "sb3buf"
_ARRAY = "$array"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_HEAD_BYTES = _LOCAL_HEADER.size + len(_MARKER)
_ALIGNED_FROM, _ALIGNMENT, _ALIGNMENT_FIELD = 1 << 16, 64, 0xD935
_CHUNK = 1 << 22
_LARGEST_MANIFEST = 1 << 30


def write(state: dict[str, Any], place: Place) -> None:
    arrays: list[np.ndarray] = []

    def describe(value: Any) -> dict[str, Any]:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
            raise TypeError(f"a file holds numbers, text and arrays, not {value!r:.80}")
        arrays.append(value)
        fields = {"dtype": value.dtype.name, "shape": value.shape, "frozen": not value.flags.writeable}
        return {_ARRAY: len(arrays) - 1, **fields}

    manifest = json.dumps(state, default=describe, separators=(",", ":")).encode()
    with writing(place) as file, zipfile.ZipFile(file, "w") as archive:
        # The marker comes first, so that a truncated file can still be told from a foreign one.
        archive.writestr(zipfile.ZipInfo(_MARKER), b"")
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
        for number, array in enumerate(arrays):
            info, large = zipfile.ZipInfo(str(number)), array.nbytes > 1 << 30
            if array.flags.writeable and array.nbytes >= _ALIGNED_FROM:
                gap = -(file.tell() + _LOCAL_HEADER.size + len(info.filename) + 6 + 20 * large) % _ALIGNMENT
                info.extra = struct.pack("<HHH", _ALIGNMENT_FIELD, 2 + gap, _ALIGNMENT) + bytes(gap)
            with archive.open(info, "w", force_zip64=large) as member:
                member.write(as_bytes(array).data)


def is_ours(path: str | os.PathLike[str]) -> bool:
    with reading(path) as file:
        return _is_marked(file.read(_HEAD_BYTES))


def _is_marked(head: bytes) -> bool:
    return head[:4] == b"PK\3\4" and head[_LOCAL_HEADER.size :] == _MARKER.encode()


def read(place: Place, mapped: bool = False) -> dict[str, Any]:
    """The state in a file, every checksum verified."""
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
        reader = _Reader(file, members, mapped)
        try:
            manifest = json.loads(reader.load(MANIFEST, range(_LARGEST_MANIFEST)).tobytes())
            check_version(manifest)
            state: dict[str, Any] = reader.resolve(manifest)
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
    def __init__(self, file: BinaryIO, members: dict[str, zipfile.ZipInfo], mapped: bool) -> None:
        self._file, self._members = file, members
        self._size = self._unclaimed = file.seek(0, os.SEEK_END)
        self._map = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8) if mapped else None

    def resolve(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.resolve(item) for item in node]
        if not isinstance(node, dict):
            return node
        if _ARRAY not in node:
            return {key: self.resolve(value) for key, value in node.items()}
        dtype = stored_dtype(node.get("dtype"))
        shape = stored_shape(node.get("shape"), dtype, 1 << 60)
        size = math.prod(shape) * dtype.itemsize
        return self.load(str(node[_ARRAY]), range(size, size + 1), bool(node.get("frozen"))).view(dtype).reshape(shape)

    def load(self, name: str, sizes: range, frozen: bool = False) -> np.ndarray:
        info = self._members.pop(name, None)
        if info is None:
            raise FormatError(f"it is damaged: its member {name!r:.40} is missing, or is used twice")
        size = info.file_size
        self._unclaimed -= size  # members that overlap could otherwise ask for more memory than the file's size
        if size not in sizes or self._unclaimed < 0 or not 0 <= info.header_offset <= self._size - _LOCAL_HEADER.size:
            raise FormatError(f"it is damaged: the size of member {name} fits neither the manifest nor the file")
        self._file.seek(info.header_offset)
        signature, name_size, extra_size = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        start = self._file.seek(name_size + extra_size, os.SEEK_CUR)
        if signature != b"PK\3\4" or info.compress_type != zipfile.ZIP_STORED or start + size > self._size:
            raise FormatError(f"it is damaged or repacked: member {name} does not lie uncompressed in the file")

        in_memory = self._map is None or not (frozen or size >= _CHUNK)
        data = np.empty(size if in_memory else min(size, _CHUNK), np.uint8)
        checksum = 0
        for at in range(0, size, _CHUNK):
            chunk = data[at : at + _CHUNK] if in_memory else data[: size - at]
            self._file.readinto(chunk.data)  # type: ignore[attr-defined]
            checksum = zlib.crc32(chunk.data, checksum)
        if checksum != info.CRC:
            raise FormatError(f"it is damaged: member {name} does not match its checksum")
        if in_memory:
            return data
        if frozen and self._map is not None:
            return self._map[start : start + size]
        return np.asarray(np.memmap(self._file, np.uint8, "c", start, size))  # writes stay in memory
