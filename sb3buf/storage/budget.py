"""Limits on what a buffer holds: the user's, and the machine's."""

import os
import sys
import warnings
import weakref
from _thread import RLock as Lock  # noqa: F401
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol

import psutil

from sb3buf.io.places import is_path
from sb3buf.io.scratch import free_space, is_in_memory
from sb3buf.io.snapshots import History
from sb3buf.storage._threads import new_lock

Directory = str | os.PathLike[str] | None

_CGROUP_FILES = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


class MemoryLimitError(MemoryError):
    """Storing more would cross ``max_bytes``. The buffer is whole, and can be sampled and saved."""


def checked_directory(directory: Directory) -> str | None:
    """It is made only when it is first needed, so that a saved model opens anywhere."""
    if directory is None:
        return None
    if not is_path(directory) or not os.fspath(directory):
        raise ValueError(f"directory must be the path of a folder, or None, not {directory!r:.80}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(directory)))


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1000:
            return f"{size:.3g} {unit}" if abs(size) < 999.5 else f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:,.2f} TiB"


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take: the least that the machine, its cgroups and ulimit allow."""
    room = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for controller, *files in _CGROUP_FILES:
                if controller in controllers.split(","):
                    for level in (Path(group), *Path(group).parents):  # a parent's limit binds too
                        with suppress(OSError, ValueError):  # absent, or "max"
                            folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                            room.append(_cgroup_room(folder, *files))
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
            room.append(limit - process.memory_info().vms)
    return max(min(room), 0)


def _cgroup_room(folder: Path, limit: str, usage: str, reclaimable: str) -> int:
    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
    with suppress(OSError):
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        room += int(stats.get(reclaimable, 0))
    return room


class Holder(Protocol):
    """What a budget needs to know of a store."""

    lock: Any

    @property
    def nbytes(self) -> int: ...

    @property
    def disk_bytes(self) -> int: ...

    @property
    def written(self) -> int: ...

    def pinned_bytes(self) -> int: ...

    def use_directory(self, directory: str | None) -> None: ...

    def spill_tails(self) -> None: ...

    def verify_frames(self) -> None: ...


class Budget:
    """What the stores and plain arrays of one buffer hold together, and the lock under which that changes."""

    def __init__(self, max_bytes: int | None = None, lock: Any = None) -> None:
        self.max_bytes = max_bytes
        self.directory: str | None = None  # for sealed frames
        self.histories: dict[str, History] = {}  # of the latest snapshots: the buffer's, and that of one of its arrays
        self.plain_bytes = 0
        self.lock = lock or new_lock()
        self._stores: list[weakref.ref[Holder]] = []  # weak, so that a deleted buffer is freed at once
        self._checkpoint: tuple[int, int] | None = None
        self._warned = False

    @property
    def max_bytes(self) -> int | None:
        return self._max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int | None) -> None:
        whole = isinstance(limit, Integral) or (isinstance(limit, float) and limit.is_integer())
        if limit is not None and (isinstance(limit, bool) or not whole or limit <= 0):
            raise ValueError(f"max_bytes must be a positive whole number of bytes or None, not {limit!r}")
        self._max_bytes = None if limit is None else int(limit)

    @property
    def stores(self) -> list[Holder]:
        return [store for reference in self._stores if (store := reference())]

    @property
    def held(self) -> int:
        """The bytes in memory."""
        return self.plain_bytes + sum(store.nbytes - store.disk_bytes for store in self.stores)

    def use_directory(self, directory: Directory) -> None:
        """Move the sealed frames that are in memory there, and later ones too. Those in other files stay."""
        with self.lock:
            self.directory = checked_directory(directory)
            for store in self.stores:
                store.use_directory(self.directory)

    def spill_tails(self, held_lock: object) -> None:
        """Make room, where there is a directory, in each store that this lock guards."""
        for store in self.stores:
            if store.lock is held_lock:
                store.spill_tails()

    def verify_frames(self) -> None:
        """Raise FormatError if frames on disk have been damaged. Call it before they are encoded again."""
        with self.lock:
            for store in self.stores:
                store.verify_frames()

    def enrol(self, store: Holder) -> None:
        if store not in self.stores:
            self._stores.append(weakref.ref(store))

    def release(self, store: Holder) -> None:
        self._stores = [reference for reference in self._stores if reference() is not store]

    def has_room(self, size: int) -> bool:
        return self._max_bytes is None or self.held + size <= self._max_bytes

    def claim(self, size: int) -> None:
        """Call this before holding ``size`` more bytes. The items that a running write has replaced do not count."""
        if not self.has_room(size) and not self.has_room(size - sum(store.pinned_bytes() for store in self.stores)):
            raise MemoryLimitError(
                f"holding {format_bytes(size)} more than the present {format_bytes(self.held)} would cross "
                f"max_bytes={self._max_bytes:,}. Nothing was added; the buffer can still be sampled and saved"
            )

    def watch(self, store: Holder, written_rows: int, rows: int) -> None:
        """Warn, once, if the growth since the last call would outrun memory or the disk before the buffer is full."""
        if self._warned or [store] != self.stores[:1]:
            return
        before, self._checkpoint = self._checkpoint, (written_rows, sum(each.written for each in self.stores))
        if before is None or not before[0] < written_rows < rows:
            return
        to_come = (self._checkpoint[1] - before[1]) / (written_rows - before[0]) * (rows - written_rows)
        if self.directory is None:
            advice = "Pass directory= to keep frames on disk, set max_bytes"
        elif is_in_memory(self.directory):
            advice = f"{self.directory!r} is in memory too, so pass a directory on a disk, set max_bytes"
        else:
            advice = "Set max_bytes"
            self._warn(to_come, partial(free_space, self.directory), f"in {self.directory!r}", "Choose another disk")
            to_come = 0
        to_come += self.plain_bytes * (1 - written_rows / rows)  # reserved, but not resident until written
        if self._max_bytes is not None:
            to_come = min(to_come, self._max_bytes - self.held + self.plain_bytes)
        self.expect(to_come, advice)

    def expect(self, to_come: float, advice: str = "Set max_bytes") -> None:
        self._warn(to_come, available_memory, "of memory", f"{advice} to stop in time")

    def _warn(self, to_come: float, room: Callable[[], int], where: str, advice: str) -> None:
        if to_come > 1 << 24 and to_come > (available := room()):
            self._warned = True
            warnings.warn(
                f"By the time it is full, this buffer needs {format_bytes(to_come)} more, and "
                f"{format_bytes(available)} {where} is available. {advice}, or make the buffer smaller.",
                RuntimeWarning,
                stacklevel=3,
            )
