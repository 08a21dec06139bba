"""A *snapshot* is a folder that holds a state: a manifest, and packs that it shares with others by hard links."""

import hashlib
import os
import re
import shutil
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from sb3buf.codecs.contract import FormatError
from sb3buf.io import checksums, container
from sb3buf.io.arrays import blank, description, layout_of, progress, replaced, stored_bytes
from sb3buf.io.locks import locked
from sb3buf.io.mapping import file_behind
from sb3buf.io.packs import Pack, link, new_name, pack_size
from sb3buf.io.paths import (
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
from sb3buf.io.states import stamp, stored_array

MANIFEST, _LOCK, KIND, _EXTENTS = "manifest.sb3buf", ".lock", "Snapshot", "$extents"
_PACK_NAME = re.compile(r"[0-9a-f]{24}\.pack")
_PLAIN_CHUNK = 1 << 16  # an array that may change is written in pieces of this size, each only if it is new
_LEAST_USE = 1 / 4  # a pack that is less used than this is left behind, and what is needed of it is written again
_RECHECKED = 1 << 30  # about how many bytes a save reads again of those that it takes over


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
        self.saves = 0

    def trusted(self) -> set[str]:
        """The packs that the next save takes over unread. They keep their checksums, and each has its turn."""
        turns = sum(size for size, _ in self.packs.values()) // _RECHECKED + 1
        return {name for name, (_, checksum) in self.packs.items() if (checksum + self.saves) % turns}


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
    return (full_path(path) / MANIFEST).is_file()


def is_only_snapshot(folder: Path) -> bool:
    """Whether it is one, with no files of anyone else's in it."""
    return is_snapshot(folder) and all(name == MANIFEST or _is_ours(name) for name in os.listdir(folder))


def write(state: dict[str, Any], path: str | os.PathLike[str], earlier: History | None) -> History:
    """Make a snapshot, or replace one; a kill leaves the folder as it was before or after."""
    target = full_path(path)
    if target.exists():
        is_unfinished = target.is_dir() and all(map(_is_ours, os.listdir(target)))
        if not (is_unfinished or is_snapshot(target)):  # in this order, since another save may end meanwhile
            raise ValueError(f"cannot save a snapshot as {name_of(path)}: that is a file, or a folder of other files")
        with locked(target / _LOCK) as is_nested:  # another save would take this one's new packs for leftovers
            history = _Writer(target, earlier or History(), is_nested).write(state)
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
    """Writes one state to a folder.

    No lock keeps out a signal's handler, nor another host where locks are local. Such a save may be about to delete
    any file that the manifest does not name, so this one relies on no such file unless it has made it.

    :param is_nested: a handler has interrupted another save to this folder, which may go on afterwards. So this one
        gives its files new names, and deletes nothing.
    """

    def __init__(self, folder: Path, earlier: History, is_nested: bool = False) -> None:
        self._folder, self._earlier, self._history = folder, earlier, History()
        self._history.saves = earlier.saves + 1
        self._trusted = earlier.trusted()
        self._is_nested = is_nested
        self._names: dict[str, str] = {}  # for each pack that was taken over, its name in this folder
        self._open: dict[bool, str] = {}  # the packs being filled: of frozen arrays, and of those that soon change
        self._new: dict[str, list[np.ndarray]] = defaultdict(list)  # what each new pack will hold
        self._named: Collection[str] = ()  # the packs of the snapshot that is being replaced

    def write(self, state: dict[str, Any]) -> History:
        pieces: list[tuple[int, np.ndarray, Any]] = []  # each with its offset in its array, and its key

        def describe(array: np.ndarray) -> dict[str, Any]:
            first = len(pieces)
            pieces.extend(_pieces(array))
            return {_EXTENTS: [first, len(pieces)], **description(array)}

        tree = replaced(state, describe)
        try:
            # The new manifest's file comes first. A save that deletes our packs deletes it too, so it cannot name them.
            with open_to_write(self._folder / MANIFEST) as file:
                with suppress(OSError, FormatError):
                    self._named = _manifest(self._folder)[1]
                extents = self._place([piece[1:] for piece in pieces])
                sync(self._folder)
                numbers = {name: number for number, name in enumerate(self._history.packs)}
                rows = [(numbers[it.pack], *it[1:], piece[0]) for it, piece in zip(extents, pieces, strict=True)]
                packs = [[name, *written] for name, written in self._history.packs.items()]
                table = np.array(rows, np.int64).reshape(-1, 4)
                container.write(stamp(KIND, state=tree, packs=packs, extents=table), file)
        except FileNotFoundError as error:
            self._delete_leftovers()
            raise FileNotFoundError(
                f"cannot save to {self._folder}, for its new files were deleted meanwhile. If another host saves "
                "there too, give each a path of its own"
            ) from error
        except NotReplaced:  # the manifest that was kept needs its packs
            raise
        except BaseException:
            self._delete_leftovers()
            raise
        self._delete_leftovers()
        return self._history

    def _delete_leftovers(self) -> None:
        """The manifest is read again, since it may be the earlier one, this save's or that of a nested save."""
        if self._is_nested:
            return
        with suppress(OSError, FormatError):
            names = set(filter(_is_ours, os.listdir(self._folder))) - {_LOCK}
            packs = set(filter(_PACK_NAME.fullmatch, names))
            self._delete(names - packs)  # after this, no save that has made any of those packs can end
            named = _manifest(self._folder)[1] if is_snapshot(self._folder) else {}
            self._delete(packs - named.keys())

    def _delete(self, names: set[str]) -> None:
        for name in names:
            with suppress(OSError):  # Windows deletes no file that is mapped
                (self._folder / name).unlink()

    def _place(self, pieces: list[tuple[np.ndarray, Any]]) -> list[_Extent]:
        """Get every piece into the folder, and safely onto the disk."""
        earlier, history, use = self._earlier, self._history, Counter[str]()
        known = {key: extent for _, key in pieces if (extent := earlier.extents.get(key))}
        for extent in known.values():
            use[extent.pack] += extent.size
        for name, used in use.items():
            if used >= _LEAST_USE * earlier.packs[name][0]:
                self._inherit(name, earlier.packs[name])
        for key, extent in known.items():
            if extent.pack in self._names:
                history.extents[key] = extent._replace(pack=self._names[extent.pack])
        checksums.verify(data for data, key in pieces if isinstance(key, _Frozen) and key not in history.extents)
        largest, extents = pack_size(sum(data.size for data, _ in pieces)), []
        for data, key in pieces:
            if isinstance(key, Pack):
                extents.append(_Extent(self._share(key), data.ctypes.data - key.address, data.size))
                continue
            if key not in history.extents:
                history.extents[key] = self._append(data, isinstance(key, _Frozen), largest)
            extents.append(history.extents[key])
        for name, arrays in self._new.items():
            write_new(self._folder / name, (array.data for array in arrays))
        return extents

    def _inherit(self, name: str, written: tuple[int, int]) -> bool:
        """Take over a pack that is undamaged, from this folder or from the buffer's latest snapshot."""
        is_trusted = name in self._trusted
        if name in self._named and checksums.is_whole(self._folder / name, *written, is_trusted):
            self._hold(name, name, written)
            return True
        target = self._free_path(name)
        is_linked = self._earlier.folder and link(self._earlier.folder / name, target)
        if is_linked and checksums.is_whole(target, *written, is_trusted):
            self._hold(name, target.name, written)
            return True
        return False

    def _hold(self, name: str, name_here: str, written: tuple[int, int]) -> None:
        if self._earlier.packs.get(name) != written:  # a directory's files need not be on the disk yet
            sync(self._folder / name_here)
        self._names[name] = name_here
        self._history.packs[name_here] = written

    def _free_path(self, name: str) -> Path:
        if self._is_nested or (self._folder / name).exists():
            name = new_name()
        return self._folder / name

    def _share(self, pack: Pack) -> str:
        """Put a pack that the buffer reads from in the folder, and give its name there."""
        if pack.name not in self._names:
            pack.is_open = False  # so that the snapshot's files no longer grow
            written = pack.written
            if not self._inherit(pack.name, written):
                checksums.verify_stretch(pack)
                target = self._free_path(pack.name)
                _link_or_copy(pack, target)
                self._hold(pack.name, target.name, written)
        return self._names[pack.name]

    def _append(self, data: np.ndarray, frozen: bool, largest: int) -> _Extent:
        packs = self._history.packs
        if frozen not in self._open or packs[self._open[frozen]][0] >= largest:
            self._open[frozen] = new_name()
        name = self._open[frozen]
        size, checksum = packs.get(name, (0, 0))
        self._new[name].append(data)
        packs[name] = size + data.size, crc32(data.data, checksum)
        return _Extent(name, size, data.size)


def _pieces(array: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any]]:
    """Those that are not all zeros, each with its offset, and with the pack that holds it or else with its key."""
    data = stored_bytes(array)
    if array.flags.writeable:
        for start in range(0, data.size, _PLAIN_CHUNK):
            if (chunk := data[start : start + _PLAIN_CHUNK]).max():
                yield start, chunk, _key(chunk, frozen=False)
    elif data.size:
        pack = file_behind(data)
        yield 0, data, pack if isinstance(pack, Pack) else _key(data, frozen=True)


def _link_or_copy(pack: Pack, target: Path) -> None:
    if not link(pack.path, target):
        write_new(target, [pack.view(0, pack.written[0]).data])


def read(
    path: str | os.PathLike[str], mapped: bool, directory: str | None, verify: bool
) -> tuple[dict[str, Any], History]:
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
    if directory is not None and not mapped:
        packs = [_moved_to(directory, pack) for pack in packs]
    table = stored_array(manifest.get("extents"), np.int64, (None, 4), "table of extents")
    sizes = np.array([pack.length for pack in packs], np.int64)
    if (table < 0).any() or (table[:, 0] >= len(packs)).any() or (table[:, 1] > sizes[table[:, 0]] - table[:, 2]).any():
        raise FormatError("it is damaged: an extent lies outside its pack")
    rows = iter(table.tolist())
    verify_once = cache(checksums.verify_stretch)

    def assemble(node: dict[str, Any]) -> np.ndarray:
        (dtype, shape, size), frozen = layout_of(node), bool(node.get("frozen"))
        extents = [next(rows) for _ in range(*node[_EXTENTS])]
        if frozen and len(extents) == 1 and extents[0][2:] == [size, 0] and (mapped or directory is not None):
            return packs[extents[0][0]].view(*extents[0][1:3]).view(dtype).reshape(shape)
        data = blank(size)
        for number, start, length, offset in extents:
            if not verify:  # a copy could not be checked later
                verify_once(packs[number])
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


def _open_all(folder: Path) -> tuple[dict[str, Any], list[Pack]]:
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


def _open(path: Path, written: tuple[int, int]) -> Pack:
    """Touching a mapping beyond its file's end would kill the process, so the size is always checked."""
    size = written[0]
    with open(path, "rb") as file:
        if (found := os.fstat(file.fileno()).st_size) < size or size < 1:
            raise FormatError(f"its file {path.name} is truncated: it has {found:,} of {size:,} bytes")
        pack = Pack(file, size, path.name, None)
    pack.checksums[0] = written
    return pack


def _moved_to(directory: str, pack: Pack) -> Pack:
    scratch = scratch_in(directory)
    path = scratch.folder / new_name()  # two buffers may load one snapshot
    _link_or_copy(pack, path)
    with open(path, "rb") as file:
        moved = Pack(file, pack.length, pack.name, scratch)
    moved.checksums = pack.checksums
    return moved
