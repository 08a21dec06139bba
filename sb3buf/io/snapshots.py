"""A *snapshot* is a folder that holds a state: a manifest, and packs that it shares with others by hard links.

Each array of the state is cut into *pieces*, and an *extent* says where in which pack a piece lies. The manifest is an
ordinary file (see ``container.py``) with the state's descriptions, the list of packs and the table of extents. It is
written last, so the folder always holds a whole snapshot.
"""

import hashlib
import os
import re
import shutil
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np

from sb3buf.codecs.contract import FormatError
from sb3buf.io import checksums, container
from sb3buf.io.arrays import blank, describe_arrays, progress, restore_arrays
from sb3buf.io.locks import locked
from sb3buf.io.mapping import file_behind
from sb3buf.io.packs import Pack, Written, link, new_name, pack_size
from sb3buf.io.paths import (
    AnyPath,
    NotReplaced,
    full_path,
    name_of,
    open_to_write,
    partial_beside,
    sync,
    when_free,
    write_new,
)
from sb3buf.io.scratch import scratch_in
from sb3buf.io.states import State, as_damage, stamp, stored_array

MANIFEST = "manifest.sb3buf"
KIND = "Snapshot"
_LOCK = ".lock"
_EXTENTS = "$extents"  # the key under which a description gives its array's rows in the table
_PACK_NAME = re.compile(r"[0-9a-f]{24}\.pack")
_PLAIN_CHUNK = 1 << 16  # an array that may change is cut into pieces of this size, each written only if it is new
_LEAST_USE = 1 / 4  # a pack that is less used than this is left behind, and what is needed of it is written again
_RECHECKED = 1 << 30  # about how many bytes a save reads again of those that it takes over


class _Piece(NamedTuple):
    offset: int  # in its array
    data: np.ndarray
    identity: Hashable  # the Pack that holds it, or else what _identity gives


class _Extent(NamedTuple):
    pack: str
    start: int
    size: int


class History:
    """What a buffer's latest snapshot holds, so that the next need not write it again."""

    def __init__(self, folder: Path | None = None, saves: int = 0) -> None:
        self.folder = folder
        self.saves = saves
        self.packs: dict[str, Written] = {}
        self.extents: dict[Hashable, _Extent] = {}  # by the identity of their pieces

    def trusted(self) -> set[str]:
        """The packs that the next save takes over unread. They keep their checksums, and each has its turn."""
        turns = sum(size for size, _ in self.packs.values()) // _RECHECKED + 1
        return {name for name, (_, checksum) in self.packs.items() if (checksum + self.saves) % turns}


class _Frozen:
    """The identity of an array that is never written to. Hashing all of those at each save would take too long."""

    def __init__(self, array: np.ndarray) -> None:
        self.owner = weakref.ref(array.base if isinstance(array.base, np.ndarray) else array)
        self.span = array.ctypes.data, array.nbytes

    def __hash__(self) -> int:
        return hash(self.span)

    def __eq__(self, other: object) -> bool:
        """Another array may have come to lie where a freed one was."""
        return type(other) is _Frozen and self.span == other.span and self.owner() is other.owner() is not None


def _identity(data: np.ndarray, is_frozen: bool) -> Hashable:
    """What a later save knows a piece by."""
    return _Frozen(data) if is_frozen else hashlib.sha256(data.data).digest()


def is_snapshot(path: AnyPath) -> bool:
    return (full_path(path) / MANIFEST).is_file()


def is_only_snapshot(folder: Path) -> bool:
    """Whether a folder is a snapshot, with no files of anyone else's in it."""
    return is_snapshot(folder) and all(name == MANIFEST or _is_ours(name) for name in os.listdir(folder))


def _is_ours(name: str) -> bool:
    """Whether a save leaves files of this name beside a manifest."""
    return bool(_PACK_NAME.fullmatch(name)) or name == _LOCK or (name.startswith(".") and name.endswith(".partial"))


# Saving


def write(state: State, path: AnyPath, earlier: History | None) -> History:
    """Make a snapshot, or replace one; a kill leaves the folder as it was before or after."""
    target = full_path(path)
    if earlier is None:
        earlier = History()
    if target.exists():
        is_unfinished = target.is_dir() and all(_is_ours(name) for name in os.listdir(target))
        if not (is_unfinished or is_snapshot(target)):  # in this order, since another save may end meanwhile
            raise ValueError(f"cannot save a snapshot as {name_of(path)}: that is a file, or a folder of other files")
        with locked(target / _LOCK) as is_nested:  # another save would take this one's new packs for leftovers
            return _Writer(target, earlier, is_nested).write(state)

    # A first snapshot is made under another name.
    partial = partial_beside(target)
    try:
        partial.mkdir(parents=True)
        history = _Writer(partial, earlier).write(state)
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


class _Writer:
    """Writes one state to a folder.

    No lock keeps out a signal's handler, nor another host where locks are local. Such a save may be about to delete
    any file that the manifest does not name, so this one relies on no such file unless it has made it.

    :param is_nested: a handler has interrupted another save to this folder, which may go on afterwards. So this one
        gives its files new names, and deletes nothing.
    """

    def __init__(self, folder: Path, earlier: History, is_nested: bool = False) -> None:
        self._folder = folder
        self._earlier = earlier
        self._is_nested = is_nested
        self._history = History(folder, earlier.saves + 1)
        self._trusted = earlier.trusted()
        self._named: Collection[str] = ()  # the packs of the snapshot that is being replaced
        self._names: dict[str, str] = {}  # for each pack that was taken over, its name in this folder
        self._filling: dict[bool, str] = {}  # the new packs: that for frozen pieces, and that for those that may change
        self._contents: dict[str, list[memoryview]] = defaultdict(list)  # what each new pack will hold

    def write(self, state: State) -> History:
        pieces: list[_Piece] = []

        def set_aside(data: np.ndarray) -> State:
            first = len(pieces)
            pieces.extend(_pieces(data))
            return {_EXTENTS: [first, len(pieces)]}

        descriptions = describe_arrays(state, set_aside)
        try:
            # The new manifest's file comes first. A save that deletes our packs deletes it too, so it cannot name them.
            with open_to_write(self._folder / MANIFEST) as file:
                table = self._write_packs(pieces)
                packs = [[name, *written] for name, written in self._history.packs.items()]
                container.write(stamp(KIND, state=descriptions, packs=packs, extents=table), file)
        except NotReplaced:  # the manifest that was kept needs its packs
            raise
        except BaseException as error:
            self._delete_leftovers()
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(
                    f"cannot save to {self._folder}, for its new files were deleted meanwhile. If another host saves "
                    "there too, give each a path of its own"
                ) from error
            raise
        self._delete_leftovers()
        return self._history

    def _write_packs(self, pieces: list[_Piece]) -> np.ndarray:
        """Get every piece into the folder, and safely onto the disk. The result is the table of extents."""
        with suppress(OSError, FormatError):
            _, self._named = _manifest(self._folder)
        self._inherit_extents(pieces)
        extents = self._history.extents
        checksums.verify(data for _, data, identity in pieces if type(identity) is _Frozen and identity not in extents)

        largest = pack_size(sum(piece.data.size for piece in pieces))
        placed = []
        for offset, data, identity in pieces:
            if isinstance(identity, Pack):
                placed.append((self._link_pack(identity), identity.offset_of(data), data.size, offset))
                continue
            if identity not in extents:
                extents[identity] = self._append(data, type(identity) is _Frozen, largest)
            placed.append((*extents[identity], offset))
        for name, contents in self._contents.items():
            write_new(self._folder / name, contents)
        sync(self._folder)

        numbers = {name: number for number, name in enumerate(self._history.packs)}
        return np.array([(numbers[name], *rest) for name, *rest in placed], np.int64).reshape(-1, 4)

    def _inherit_extents(self, pieces: list[_Piece]) -> None:
        """Take over the pieces that the latest snapshot has, where their packs are still worth keeping."""
        earlier = self._earlier
        known = {identity: earlier.extents[identity] for _, _, identity in pieces if identity in earlier.extents}
        used = Counter[str]()
        for extent in known.values():
            used[extent.pack] += extent.size
        for name, size in used.items():
            if size >= _LEAST_USE * earlier.packs[name][0]:
                self._inherit(name, earlier.packs[name])
        for identity, extent in known.items():
            if extent.pack in self._names:
                self._history.extents[identity] = extent._replace(pack=self._names[extent.pack])

    def _inherit(self, name: str, written: Written) -> bool:
        """Take over a pack that is undamaged, from this folder or from the buffer's latest snapshot."""
        is_trusted = name in self._trusted
        path = self._folder / name
        if name not in self._named or not checksums.is_whole(path, *written, is_trusted):
            path = self._free_path(name)
            is_linked = self._earlier.folder and link(self._earlier.folder / name, path)
            if not is_linked or not checksums.is_whole(path, *written, is_trusted):
                return False
        self._hold(name, path, written)
        return True

    def _link_pack(self, pack: Pack) -> str:
        """Put a pack that the buffer reads from in the folder, and give its name there."""
        if pack.name not in self._names:
            pack.open_to = None  # so that the snapshot's files no longer grow
            written = pack.written
            if not self._inherit(pack.name, written):
                checksums.verify_stretch(pack)
                path = self._free_path(pack.name)
                _link_or_copy(pack, path)
                self._hold(pack.name, path, written)
        return self._names[pack.name]

    def _hold(self, name: str, path: Path, written: Written) -> None:
        """Note that a pack which was taken over lies at this path."""
        if self._earlier.packs.get(name) != written:  # a directory's files need not be on the disk yet
            sync(path)
        self._names[name] = path.name
        self._history.packs[path.name] = written

    def _free_path(self, name: str) -> Path:
        if self._is_nested or (self._folder / name).exists():
            name = new_name()
        return self._folder / name

    def _append(self, data: np.ndarray, is_frozen: bool, largest: int) -> _Extent:
        """Give a piece its place in a new pack."""
        packs = self._history.packs
        name = self._filling.get(is_frozen)
        if name is None or packs[name][0] >= largest:
            name = new_name()
            self._filling[is_frozen] = name
        size, checksum = packs.get(name, (0, 0))
        self._contents[name].append(data.data)
        packs[name] = size + data.size, crc32(data.data, checksum)
        return _Extent(name, size, data.size)

    def _delete_leftovers(self) -> None:
        """Delete what the manifest does not name. That may be the earlier one, this save's or a nested save's."""
        if self._is_nested:
            return
        with suppress(OSError, FormatError):
            names = {name for name in os.listdir(self._folder) if _is_ours(name) and name != _LOCK}
            packs = {name for name in names if _PACK_NAME.fullmatch(name)}
            self._delete(names - packs)  # after this, no save that has made any of those packs can end
            if is_snapshot(self._folder):
                packs.difference_update(_manifest(self._folder)[1])
            self._delete(packs)

    def _delete(self, names: set[str]) -> None:
        for name in names:
            with suppress(OSError):  # Windows deletes no file that is mapped
                (self._folder / name).unlink()


def _pieces(data: np.ndarray) -> Iterator[_Piece]:
    """A frozen array's bytes as one piece, or any other's in chunks, less those that are all zeros."""
    if data.flags.writeable:
        for start in range(0, data.size, _PLAIN_CHUNK):
            chunk = data[start : start + _PLAIN_CHUNK]
            if chunk.max():
                yield _Piece(start, chunk, _identity(chunk, is_frozen=False))
    elif data.size:
        file = file_behind(data)
        yield _Piece(0, data, file if isinstance(file, Pack) else _Frozen(data))


def _link_or_copy(pack: Pack, target: Path) -> None:
    if not link(pack.path, target):
        write_new(target, [pack.view(0, pack.written[0]).data])


# Loading


def read(path: AnyPath, mapped: bool, directory: str | None, verify: bool) -> tuple[State, History]:
    """The state in a snapshot. Its frozen arrays go to memory, or stay in packs: its own, or links in a directory."""
    folder = full_path(path)
    if not is_snapshot(folder):
        raise FormatError(f"it is a folder without a {MANIFEST}, and so is no snapshot")
    manifest, packs = _open_all(folder)
    history = History(folder)
    history.packs = {pack.name: pack.written for pack in packs}
    if verify:
        with progress(sum(pack.length for pack in packs)) as advance:
            for pack in packs:
                checksums.verify_stretch(pack, advance=advance)
    if directory and not mapped:
        packs = [_link_into(directory, pack) for pack in packs]
    extents = _stored_extents(manifest, packs)
    verify_once = cache(checksums.verify_stretch)

    def assemble(description: State, total: int) -> np.ndarray:
        is_frozen = description["frozen"]
        own_extents = [next(extents) for _ in range(*description[_EXTENTS])]
        match own_extents:
            case [(pack, start, size, 0)] if size == total and is_frozen and (mapped or directory):
                return pack.view(start, size)
        data = blank(total)
        for pack, start, size, offset in own_extents:
            if not verify:  # a copy could not be checked later
                verify_once(pack)
            piece = data[offset : offset + size].reshape(size)  # which raises beyond the array's end
            piece[:] = pack.view(start, size)
            history.extents[_identity(piece, is_frozen)] = _Extent(pack.name, start, size)
        return data

    with as_damage("its manifest is damaged"):
        return restore_arrays(manifest["state"], _EXTENTS, assemble), history


def _stored_extents(manifest: State, packs: list[Pack]) -> Iterator[tuple[Pack, int, int, int]]:
    """Each extent in turn: its pack, its start there, its size, and its offset in its array."""
    table = stored_array(manifest.get("extents"), np.int64, (None, 4), "table of extents")
    for number, start, size, offset in table.tolist():
        if min(number, start, size, offset) < 0 or number >= len(packs) or start + size > packs[number].length:
            raise FormatError("it is damaged: an extent lies outside its pack")
        yield packs[number], start, size, offset


def _manifest(folder: Path) -> tuple[State, dict[str, Written]]:
    """A snapshot's manifest, and the packs that it lists."""
    manifest = container.read(folder / MANIFEST)
    listed = manifest.get("packs")
    if manifest.get("kind") != KIND or not isinstance(listed, list):
        raise FormatError(f"its {MANIFEST} is not that of a snapshot")
    packs = {}
    for pack in listed:
        match pack:
            case [str(name), int(size), int(checksum)] if _PACK_NAME.fullmatch(name):  # none may lead out of the folder
                packs[name] = size, checksum
            case _:
                raise FormatError(f"its manifest is damaged: {pack!r:.80} does not describe a pack")
    return manifest, packs


def _open_all(folder: Path) -> tuple[State, list[Pack]]:
    """The manifest and its packs. Once those are mapped, it does no harm if a save deletes them."""
    manifest, listed = _manifest(folder)
    while True:
        try:
            return manifest, [_open(folder / name, written) for name, written in listed.items()]
        except FileNotFoundError as error:
            tried = listed
            manifest, listed = _manifest(folder)
            if listed == tried:  # otherwise a save has replaced the snapshot meanwhile
                raise FormatError(f"its file {Path(error.filename).name} is missing") from None


def _open(path: Path, written: Written) -> Pack:
    """Map a pack. Touching a mapping beyond its file's end would kill the process, so the size is always checked."""
    size, _ = written
    with open(path, "rb") as file:
        found = os.fstat(file.fileno()).st_size
        if not 0 < size <= found:
            raise FormatError(f"its file {path.name} is truncated: it has {found:,} of {size:,} bytes")
        return Pack(file, size, path.name, None, written)


def _link_into(directory: str, pack: Pack) -> Pack:
    """The same pack, as a file of this process's folder in a directory."""
    scratch = scratch_in(directory)
    path = scratch.folder / new_name()  # two buffers may load one snapshot
    _link_or_copy(pack, path)
    with open(path, "rb") as file:
        return Pack(file, pack.length, pack.name, scratch, pack.written)
