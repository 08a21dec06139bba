"""Limits on what a buffer holds: the user's ``max_bytes``, and the memory and disk of the machine."""

import os
import sys
import warnings
import weakref
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Protocol

import psutil

from sb3buf.io.paths import is_path
from sb3buf.io.scratch import free_space, is_in_memory
from sb3buf.io.snapshots import History
from sb3buf.storage._threads import Lock, new_lock
from sb3buf.storage.housekeeping import MOST_EFFORT, Housekeeper
from sb3buf.storage.references import Index
from sb3buf.storage.streams import Streams

Directory = str | os.PathLike[str] | None

_FEWEST_BYTES_TO_WARN = 1 << 24

# By controller, for cgroups v2 and v1: the file of the limit, that of the usage, and the statistic of the usage that
# the system can reclaim.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class MemoryLimitError(MemoryError):
    """Storing more would cross ``max_bytes``. The buffer is whole, and can be sampled and saved."""


class Enrolled(Protocol):
    """What a budget knows of a store."""

    lock: Lock
    streams: Streams
    index: Index
    housekeeper: Housekeeper

    @property
    def own_bytes(self) -> int: ...


class Budget:
    """What the stores and plain arrays of one buffer hold together, and the lock under which that changes."""

    def __init__(self, max_bytes: int | None = None, lock: Lock | None = None) -> None:
        self.max_bytes = max_bytes
        self.lock = lock or new_lock()
        self.directory: str | None = None  # for sealed frames
        self.histories: dict[str, History] = {}  # of the latest snapshots: the buffer's, and that of one of its arrays
        self.plain_bytes = 0
        self.effort = 0  # of the housekeeping in this step
        self._asked: set[int] = set()  # the ids of the stores that have asked for a turn in it
        self._stores = weakref.WeakValueDictionary[int, Enrolled]()  # weak, so that a deleted buffer is freed at once
        self._watched = (0, 0)  # the rows and bytes that had been written at the last watch
        self._has_warned = False

    @property
    def max_bytes(self) -> int | None:
        return self._max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int | None) -> None:
        if limit is not None:
            is_number = isinstance(limit, Integral | float) and not isinstance(limit, bool)
            if not (is_number and limit > 0 and limit % 1 == 0):
                raise ValueError(f"max_bytes must be a positive whole number of bytes or None, not {limit!r}")
            limit = int(limit)
        self._max_bytes = limit

    @property
    def stores(self) -> list[Enrolled]:
        # values() would fail if a save in a signal's handler enrolled a store meanwhile.
        stores = [reference() for reference in self._stores.valuerefs()]
        return [store for store in stores if store]

    @property
    def held(self) -> int:
        """The bytes in memory."""
        return self.plain_bytes + sum(store.own_bytes - store.streams.blocks.disk_bytes for store in self.stores)

    def enrol(self, store: Enrolled) -> None:
        self._stores[id(store)] = store

    def release(self, store: Enrolled) -> None:
        self._stores.pop(id(store), None)

    def has_turn(self, store: Enrolled) -> bool:
        """Whether a store may keep house now, or else should ask again in the next step."""
        if id(store) in self._asked:  # so this is a later step
            self._asked = set()
            self.effort = 0
        self._asked.add(id(store))
        return self.effort < MOST_EFFORT

    def has_room(self, size: int) -> bool:
        return self._max_bytes is None or self.held + size <= self._max_bytes

    def claim(self, size: int) -> None:
        """Call this before holding ``size`` more bytes. The items that a running write has replaced do not count."""
        if self.has_room(size):
            return
        replaced = sum(store.streams.unused_bytes() for store in self.stores if store.index.has_journal)
        if not self.has_room(size - replaced):
            raise MemoryLimitError(
                f"holding {format_bytes(size)} more than the present {format_bytes(self.held)} would cross "
                f"max_bytes={self._max_bytes:,}. Nothing was added; the buffer can still be sampled and saved"
            )

    def use_directory(self, directory: Directory) -> None:
        """Move the sealed frames that are in memory there, and later ones too. Those in other files stay."""
        with self.lock:
            self.directory = checked_directory(directory)
            for store in self.stores:
                store.housekeeper.set_directory(self.directory)
                store.streams.blocks.spill_sealed()

    def verify_frames(self) -> None:
        """Raise FormatError if frames on disk have been damaged. Call it before they are encoded again."""
        with self.lock:
            for store in self.stores:
                store.streams.blocks.verify()

    def watch(self, store: Enrolled, written_rows: int, rows: int) -> None:
        """Warn, once, if the growth since the last call would outrun memory or the disk before the buffer is full.

        Every store calls this, and the first speaks for them all.
        """
        if self._has_warned or [store] != self.stores[:1]:
            return
        written = sum(other.housekeeper.first_written for other in self.stores)
        earlier_rows, earlier_written = self._watched
        self._watched = (written_rows, written)
        if not 0 < earlier_rows < written_rows < rows:
            return
        row_bytes = (written - earlier_written) / (written_rows - earlier_rows)
        to_come = row_bytes * (rows - written_rows)

        if self.directory is None:
            advice = "Pass directory= to keep frames on disk, set max_bytes"
        elif is_in_memory(self.directory):
            advice = f"{self.directory!r} is in memory too, so pass a directory on a disk, set max_bytes"
        else:
            self._warn(to_come, free_space(self.directory), f"in {self.directory!r}", "Choose another disk")
            advice = "Set max_bytes"
            to_come = 0
        to_come += self.plain_bytes * (1 - written_rows / rows)  # reserved, but not resident until written
        if self._max_bytes is not None:
            to_come = min(to_come, self._max_bytes - self.held + self.plain_bytes)
        self.expect(to_come, advice)

    def expect(self, to_come: float, advice: str = "Set max_bytes") -> None:
        """Warn if the machine has less memory than this."""
        if to_come > _FEWEST_BYTES_TO_WARN:  # asking the machine takes time
            self._warn(to_come, available_memory(), "of memory", f"{advice} to stop in time")

    def _warn(self, to_come: float, available: int, where: str, advice: str) -> None:
        if to_come > max(available, _FEWEST_BYTES_TO_WARN):
            self._has_warned = True
            warnings.warn(
                f"By the time it is full, this buffer needs {format_bytes(to_come)} more, and "
                f"{format_bytes(available)} {where} is available. {advice}, or make the buffer smaller.",
                RuntimeWarning,
                stacklevel=3,
            )


def checked_directory(directory: Directory) -> str | None:
    """The full path of a directory. That is made only when it is first needed, so a saved model opens anywhere."""
    if directory is None:
        return None
    if not is_path(directory) or not os.fspath(directory):
        raise ValueError(f"directory must be the path of a folder, or None, not {directory!r:.80}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(directory)))


def format_bytes(size: float) -> str:
    """A size in words, with about three digits."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        if abs(size) < 1000:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:,.2f} TiB"


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take: the least that the machine, its cgroups and ulimit allow."""
    room = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for controller in _CGROUP_NAMES.keys() & controllers.split(","):
                for level in (Path(group), *Path(group).parents):  # a parent's limit binds too
                    with suppress(OSError, ValueError):  # the limit is absent, or "max"
                        folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                        room.append(_cgroup_room(folder, *_CGROUP_NAMES[controller]))
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit >= 0:
            room.append(limit - process.memory_info().vms)
    return max(min(room), 0)


def _cgroup_room(folder: Path, limit: str, usage: str, reclaimable: str) -> int:
    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
    with suppress(OSError):
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        room += int(statistics.get(reclaimable, 0))
    return room
