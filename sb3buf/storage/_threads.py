"""Locks, and a few threads for heavy batches, that outlast a fork. numba's own pool of threads does not."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

Piece = TypeVar("Piece")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _count_threads() -> int:
    setting = os.environ.get("SB3BUF_THREADS")
    if setting is None:
        return min(4, CORES)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"SB3BUF_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


THREADS = _count_threads()


class _Offer:
    """Work for a helper, unless it is withdrawn first. Lighter than an executor's future."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._busy = threading.Lock()
        self.error: Exception | None = None

    def take(self) -> None:
        with self._busy:
            try:
                if self._work:
                    self._work()
            except Exception as error:
                self.error = error

    def withdraw(self) -> None:
        """Wait for a helper that has begun. An offer may stay queued, and must not keep the batch alive."""
        with self._busy:
            self._work = None


class _Helpers:
    def __init__(self) -> None:
        self.offers: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._running = 0

    def start(self, wanted: int) -> int:
        """How many of them there are to use."""
        if sys.is_finalizing():  # no thread runs any more, and starting one may hang
            return 0
        with suppress(RuntimeError):  # no thread can be started
            while self._running < wanted:
                threading.Thread(target=self._serve, name="sb3buf", daemon=True).start()
                self._running += 1
        return min(self._running, wanted)

    def offer(self, tasks: list[Callable[[], None]]) -> None:
        for task in tasks:
            self.offers.put(task)

    def end(self) -> None:
        """Called once no task runs any more, perhaps twice."""

    def _serve(self) -> None:
        while True:
            self.offers.get()()


_helpers = _Helpers()
_locks: set[weakref.ref[threading.RLock]] = set()


class _HeldForFork(threading.local):
    def __init__(self) -> None:
        self.locks: set[threading.RLock] = set()


_held_for_fork = _HeldForFork()


def new_lock() -> threading.RLock:
    """A lock that no other thread holds while the process forks, so the child finds whole what it guards."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _take_every_lock() -> None:
    held = _held_for_fork.locks
    while busy := [lock for it in _locks.copy() if (lock := it()) and lock not in held and not _take(lock, held)]:
        _release_every_lock()  # a thread with one lock may be waiting for another
        _take(busy[0], held, wait=True)


def _take(lock: threading.RLock, held: set[threading.RLock], wait: bool = False) -> bool:
    if taken := lock.acquire(wait):
        held.add(lock)
    return taken


def _release_every_lock() -> None:
    while _held_for_fork.locks:
        _held_for_fork.locks.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_every_lock, after_in_parent=_release_every_lock, after_in_child=_release_every_lock
    )
    os.register_at_fork(after_in_child=lambda: _Helpers.__init__(_helpers))


def share(work: Callable[[Piece], None], pieces: Iterable[Piece], threaded: bool, helpers: Any = None) -> None:
    """Call ``work`` on every piece. The caller works too, so helpers that get no core hold nothing up.

    :param helpers: other threads to use, with the methods of our own.
    """
    queue, helpers = list(pieces), helpers or _helpers
    remaining = iter(queue)

    def drain() -> None:
        for piece in remaining:
            work(piece)

    offers = [_Offer(drain) for _ in range(helpers.start(THREADS - 1) if threaded else 0)]
    try:
        helpers.offer([offer.take for offer in offers])
        drain()
        for offer in offers:
            offer.withdraw()
        helpers.end()
    except BaseException:  # even after Ctrl-C, no helper may go on reading memory that the caller can free
        queue.clear()
        for offer in offers:
            offer.withdraw()
        helpers.end()
        raise
    for offer in offers:
        if offer.error:
            raise offer.error


def in_background(work: Callable[[], None]) -> None:
    """Have a helper do some work, if there can be one. It takes the caller's place, so it may share that work."""
    if _helpers.start(THREADS):
        _helpers.offer([_Offer(work).take])


@lru_cache(maxsize=64)
def tapering(count: int, threads: int) -> np.ndarray:
    """The starts of ever shorter pieces of ``range(count)``: few calls, and threads that finish together."""
    starts = [0]
    while (start := starts[-1] + max(2 * (count - starts[-1]) // (3 * threads), count // 64, 1)) < count:
        starts.append(start)
    return np.array(starts)
