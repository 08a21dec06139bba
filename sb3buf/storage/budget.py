"""Memory limits: the user's, and the machine's."""

import sys
import warnings
import weakref
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol

import psutil

from sb3buf.storage._threads import new_lock

_CGROUP_FILES = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


class MemoryLimitError(MemoryError):
    """Storing more would cross ``max_bytes``. The buffer is whole, and can be sampled and saved."""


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

    @property
    def nbytes(self) -> int: ...

    @property
    def written(self) -> int: ...

    def pinned_bytes(self) -> int: ...


class Budget:
    """What the stores and plain arrays of one buffer hold together, and the lock under which that changes."""

    def __init__(self, max_bytes: int | None = None, lock: Any = None) -> None:
        self.max_bytes = max_bytes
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
        return self.plain_bytes + sum(store.nbytes for store in self.stores)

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
        """Warn, once, if the growth since the last call would outrun memory before the buffer is full."""
        if self._warned or [store] != self.stores[:1]:
            return
        before, self._checkpoint = self._checkpoint, (written_rows, sum(each.written for each in self.stores))
        if before is None or not before[0] < written_rows < rows:
            return
        to_come = (self._checkpoint[1] - before[1]) / (written_rows - before[0]) * (rows - written_rows)
        to_come += self.plain_bytes * (1 - written_rows / rows)  # reserved, but not resident until written
        if self._max_bytes is not None:
            to_come = min(to_come, self._max_bytes - self.held + self.plain_bytes)
        self.expect(to_come)

    def expect(self, to_come: float) -> None:
        if to_come > 1 << 24 and to_come > (available := available_memory()):
            self._warned = True
            warnings.warn(
                f"By the time it is full, this buffer needs {format_bytes(to_come)} more, and "
                f"{format_bytes(available)} of memory is available. Make it smaller, or set max_bytes to stop in time.",
                RuntimeWarning,
                stacklevel=2,
            )
