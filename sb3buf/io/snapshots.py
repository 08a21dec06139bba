"""A *snapshot* is a folder that holds a state: a manifest, and packs that it shares with others by hard links."""

import hashlib
import os
import re
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from sb3buf.codecs.contract import FormatError, as_bytes
from sb3buf.io import container
from sb3buf.io.arrays import CHUNK, blank, description, layout_of, progress, replaced
from sb3buf.io.mapping import file_behind
from sb3buf.io.packs import Pack, link, new_name, pack_size
from sb3buf.io.places import NotReplaced, locked, name_of, partial_beside, sync, when_free, write_at
from sb3buf.io.scratch import scratch_in
from sb3buf.io.states import stamp, stored_array

MANIFEST, _LOCK, KIND, _EXTENTS = "manifest.sb3buf", ".lock", "Snapshot", "$extents"
_PACK_NAME = re.compile(r"[0-9a-f]{24}\.pack")
_PLAIN_CHUNK = 1 << 16  # an array that may change is written in pieces of this size, each only if it is new
_LEAST_USE = 1 / 4  # a pack that is less used than this is left behind, and what is needed of it is written again


class _Extent(NamedTuple):
    pack: str
    start: int
    size: int


class History:
    """What a buffer's latest snapshot holds, so that the next need not write it again."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.packs: dict[str, tuple[int, int]] = {}  # the size and the checksum of each
        self.extents: dict[Any, _Extent] = {}  # by the _key of their bytes


class _Frozen:
    """The key of an array that is never written to. Hashing all of those at each save would take too long."""

    def __init__(self, array: np.ndarray) -> None:
        owner = array.base if isinstance(array.base, np.ndarray) else array
        self._owner, self._place = weakref.ref(owner), (array.ctypes.data, array.nbytes)

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: Any) -> bool:
        """Another array may have come to lie where a freed one was."""
        return type(other) is _Frozen and self._place == other._place and self._owner() is other._owner() is not None


def _key(data: np.ndarray, frozen: bool) -> Any:
    return _Frozen(data) if frozen else hashlib.sha256(data.data).digest()


def is_snapshot(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


def is_only_snapshot(folder: Path) -> bool:
    """Whether it is one, with no files of anyone else's in it."""
    return is_snapshot(folder) and all(name == MANIFEST or _is_ours(name) for name in os.listdir(folder))


def write(state: dict[str, Any], path: str | os.PathLike[str], earlier: History | None) -> History:
    """Make a snapshot, or replace one; a kill leaves the folder as it was before or after."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.exists():
        if not (is_snapshot(target) or (target.is_dir() and all(map(_is_ours, os.listdir(target))))):
            raise ValueError(f"cannot save a snapshot as {name_of(path)}: that is a file, or a folder of other files")
        with locked(target / _LOCK):  # another save would take this one's new packs for leftovers
            history = _Writer(target, earlier or History()).write(state)
    else:
        partial = partial_beside(target)
        try:
            partial.mkdir(parents=True)
            history = _Writer(partial, earlier or History()).write(state)
            when_free(lambda: os.replace(partial, target), target, partial)
        except BaseException as error:
            if not isinstance(error, NotReplaced) or is_snapshot(target):
                shutil.rmtree(partial, ignore_errors=True)
            if isinstance(error, OSError) and is_snapshot(target):  # another save has made it meanwhile
                return write(state, path, earlier)
            raise
        sync(target.parent)
    history.folder = target
    return history


def _is_ours(name: str) -> bool:
    return bool(_PACK_NAME.fullmatch(name) or name == _LOCK or (name[0] == "." and name.endswith(".partial")))


class _Writer:
    def __init__(self, folder: Path, earlier: History) -> None:
        self._folder, self._earlier, self._history = folder, earlier, History()
        self._own: dict[bool, str] = {}  # the packs being written: of frozen arrays, and of those that soon change

    def write(self, state: dict[str, Any]) -> History:
        pieces: list[tuple[int, np.ndarray, Any]] = []  # each with its offset in its array, and its key

        def describe(array: np.ndarray) -> dict[str, Any]:
            first = len(pieces)
            pieces.extend(_pieces(array))
            return {_EXTENTS: [first, len(pieces)], **description(array)}

        tree = replaced(state, describe)
        try:
            extents = self._place([piece[1:] for piece in pieces])
            sync(self._folder)
            numbers = {name: number for number, name in enumerate(self._history.packs)}
            rows = [(numbers[it.pack], *it[1:], piece[0]) for it, piece in zip(extents, pieces, strict=True)]
            packs = [[name, *written] for name, written in self._history.packs.items()]
            manifest = stamp(KIND, state=tree, packs=packs, extents=np.array(rows, np.int64).reshape(-1, 4))
            container.write(manifest, self._folder / MANIFEST)
        except NotReplaced:  # the manifest that was kept needs its packs
            raise
        except BaseException:
            with suppress(OSError, FormatError):  # Ctrl-C may have come before the manifest was replaced, or after
                self._keep_only(_manifest(self._folder)[1] if is_snapshot(self._folder) else {})
            raise
        self._keep_only(self._history.packs)
        return self._history

    def _keep_only(self, packs: dict[str, Any]) -> None:
        for name in filter(_is_ours, set(os.listdir(self._folder)) - {_LOCK, *packs}):
            with suppress(OSError):  # Windows deletes no file that is mapped
                (self._folder / name).unlink()

    def _place(self, pieces: list[tuple[np.ndarray, Any]]) -> list[_Extent]:
        """Get every piece into the folder, and safely onto the disk."""
        earlier, history, use = self._earlier, self._history, Counter[str]()
        known = {key: extent for _, key in pieces if (extent := earlier.extents.get(key))}
        for extent in known.values():
            use[extent.pack] += extent.size
        for name, used in use.items():
            if used >= _LEAST_USE * (written := earlier.packs[name])[0] and self._inherit(name, written[0]):
                history.packs[name] = written
        history.extents = {key: extent for key, extent in known.items() if extent.pack in history.packs}
        largest, extents = pack_size(sum(data.size for data, _ in pieces)), []
        for data, key in pieces:
            if isinstance(key, Pack):
                self._share(key)
                extents.append(_Extent(key.name, data.ctypes.data - key.address, data.size))
                continue
            if key not in history.extents:
                history.extents[key] = self._append(data, isinstance(key, _Frozen), largest)
            extents.append(history.extents[key])
        for name, _ in history.packs.items() - earlier.packs.items():
            sync(self._folder / name)
        return extents

    def _inherit(self, name: str, size: int) -> bool:
        """Take a pack over from the snapshot that is being replaced, or from the buffer's latest."""
        target = self._folder / name
        if target.exists() and target.stat().st_size >= size:
            return True
        return self._earlier.folder is not None and link(self._earlier.folder / name, target, size)

    def _share(self, pack: Pack) -> None:
        """Put a pack that the buffer reads from in the folder."""
        if pack.name not in self._history.packs:
            pack.is_open = False  # so that the snapshot's files no longer grow
            size, _ = self._history.packs[pack.name] = pack.written
            if not self._inherit(pack.name, size):
                _link_or_copy(pack, size, self._folder / pack.name)

    def _append(self, data: np.ndarray, frozen: bool, largest: int) -> _Extent:
        packs = self._history.packs
        if frozen not in self._own or packs[self._own[frozen]][0] >= largest:
            self._own[frozen] = new_name()
            (self._folder / self._own[frozen]).touch(exist_ok=False)
        size, checksum = packs.get(name := self._own[frozen], (0, 0))
        write_at(self._folder / name, size, data.data)
        packs[name] = size + data.size, crc32(data.data, checksum)
        return _Extent(name, size, data.size)


def _pieces(array: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any]]:
    """Those that are not all zeros, each with its offset, and with the pack that holds it or else with its key."""
    data = as_bytes(array)
    if array.flags.writeable:
        for start in range(0, data.size, _PLAIN_CHUNK):
            if (chunk := data[start : start + _PLAIN_CHUNK]).max():
                yield start, chunk, _key(chunk, frozen=False)
    elif data.size:
        pack = file_behind(data)
        yield 0, data, pack if isinstance(pack, Pack) else _key(data, frozen=True)


def _link_or_copy(pack: Pack, size: int, target: Path) -> None:
    """Under its own name, a pack is always whole."""
    if link(pack.path, target, size):  # Windows may refuse to rename a link to a mapped file
        sync(target)
        return
    partial = partial_beside(target)
    partial.touch(exist_ok=False)
    write_at(partial, 0, pack.view(0, size).data)
    sync(partial)
    os.replace(partial, target)


def read(
    path: str | os.PathLike[str], mapped: bool, directory: str | None, verify: bool
) -> tuple[dict[str, Any], History]:
    """The state in a snapshot. Its frozen arrays go to memory, or stay in packs: its own, or links in a directory."""
    folder = Path(path).expanduser().absolute()
    if not is_snapshot(folder):
        raise FormatError(f"it is a folder without a {MANIFEST}, and so is no snapshot")
    history = History(folder)
    manifest, history.packs = _manifest(folder)
    with progress(sum(size for size, _ in history.packs.values()) * verify) as advance:
        packs = [_open(folder / name, *written, advance if verify else None) for name, written in history.packs.items()]
    if directory is not None and not mapped:
        packs = [_moved_to(directory, pack) for pack in packs]
    table = stored_array(manifest.get("extents"), np.int64, (None, 4), "table of extents")
    sizes = np.array([pack.length for pack in packs], np.int64)
    if (table < 0).any() or (table[:, 0] >= len(packs)).any() or (table[:, 1] > sizes[table[:, 0]] - table[:, 2]).any():
        raise FormatError("it is damaged: an extent lies outside its pack")
    rows = iter(table.tolist())

    def assemble(node: dict[str, Any]) -> np.ndarray:
        (dtype, shape, size), frozen = layout_of(node), bool(node.get("frozen"))
        extents = [next(rows) for _ in range(*node[_EXTENTS])]
        if frozen and len(extents) == 1 and extents[0][2:] == [size, 0] and (mapped or directory is not None):
            return packs[extents[0][0]].view(*extents[0][1:3]).view(dtype).reshape(shape)
        data = blank(size)
        for number, start, length, offset in extents:
            piece = data[offset : offset + length].reshape(length)  # which raises beyond the array's end
            piece[:] = packs[number].view(start, length)
            history.extents[_key(piece, frozen)] = _Extent(packs[number].name, start, length)
        return data.view(dtype).reshape(shape)

    try:
        return replaced(manifest["state"], assemble, _EXTENTS), history
    except FormatError:
        raise
    except (LookupError, RecursionError, StopIteration, TypeError, ValueError) as error:
        raise FormatError(f"its manifest is damaged ({type(error).__name__}: {error})") from error


def _manifest(folder: Path) -> tuple[dict[str, Any], dict[str, tuple[int, int]]]:
    """It, and the size and the checksum of each pack."""
    manifest = container.read(folder / MANIFEST)
    listed = manifest.get("packs")
    if manifest.get("kind") != KIND or not isinstance(listed, list):
        raise FormatError(f"its {MANIFEST} is not that of a snapshot")
    for pack in listed:  # a name must not lead out of the folder
        if not (type(pack) is list and list(map(type, pack)) == [str, int, int] and _PACK_NAME.fullmatch(pack[0])):
            raise FormatError(f"its manifest is damaged: {pack!r:.80} does not describe a pack")
    return manifest, {name: (size, checksum) for name, size, checksum in listed}


def _open(path: Path, size: int, checksum: int, verified: Callable[[int], Any] | None) -> Pack:
    """Touching a mapping beyond its file's end would kill the process, so the size is always checked."""
    if not path.is_file():
        raise FormatError(f"its file {path.name} is missing")
    with open(path, "rb") as file:
        if (found := os.fstat(file.fileno()).st_size) < size or size < 1:
            raise FormatError(f"its file {path.name} is truncated: it has {found:,} of {size:,} bytes")
        if verified:
            running = 0
            for start in range(0, size, CHUNK):
                running = crc32(chunk := file.read(min(CHUNK, size - start)), running)
                verified(len(chunk))
            if running != checksum:
                raise FormatError(f"it is damaged: its file {path.name} does not match its checksum")
        pack = Pack(file, size, path.name, None)
    pack.written = size, checksum
    return pack


def _moved_to(directory: str, pack: Pack) -> Pack:
    scratch = scratch_in(directory)
    _link_or_copy(pack, pack.length, path := scratch.folder / new_name())  # two buffers may load one snapshot
    with open(path, "rb") as file:
        moved = Pack(file, pack.length, pack.name, scratch)
    moved.written = pack.written
    return moved
