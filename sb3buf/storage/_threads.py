"""A few helper threads for heavy batches, and locks, that outlast a fork.

numba's own pool of threads does not outlast one. ``ThreadPoolExecutor`` does not suit either: if Ctrl-C strikes inside
its ``submit``, the caller cannot withdraw the work, and a helper could go on reading memory that has been freed.
"""

import os
import sys
import threading
import weakref
from _thread import RLock as Lock
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Protocol, TypeVar

Piece = TypeVar("Piece")
Task = Callable[[], None]

CORES = os.cpu_count() or 1
if hasattr(os, "sched_getaffinity"):
    CORES = len(os.sched_getaffinity(0))


def _count_threads() -> int:
    setting = os.environ.get("SB3BUF_THREADS", str(min(4, CORES)))
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"SB3BUF_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


THREADS = _count_threads()  # that may work on one batch, the caller's among them


class Helpers(Protocol):
    """Threads that take tasks: our own, or torch's."""

    def offer(self, tasks: list[Task]) -> None:
        """Have each task run soon, or never."""

    def end(self) -> None:
        """Hear that no task runs any more, perhaps twice."""


class _OwnHelpers:
    """Daemon threads, which start when they are first needed."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._running = 0

    def start(self, wanted: int) -> int:
        """Start up to this many, and say how many there are."""
        if sys.is_finalizing():  # no thread runs any more, and starting one may hang
            return 0
        with suppress(RuntimeError):  # no thread can be started
            while self._running < wanted:
                threading.Thread(target=self._serve, name="sb3buf", daemon=True).start()
                self._running += 1
        return self._running

    def offer(self, tasks: list[Task]) -> None:
        for task in tasks[: self.start(len(tasks))]:
            self._tasks.put(task)

    def end(self) -> None:
        """They stay for the next batch."""

    def _serve(self) -> None:
        while True:
            self._tasks.get()()


_helpers = _OwnHelpers()


def run_pieces(
    work: Callable[[Piece], None], pieces: Iterable[Piece], threaded: bool, helpers: Helpers | None = None
) -> None:
    """Call ``work`` on every piece. The caller works too, so helpers that get no core hold nothing up.

    :param helpers: threads to use in place of our own.
    """
    if threaded:
        _run_together([partial(work, piece) for piece in pieces], helpers or _helpers)
    else:
        for piece in pieces:
            work(piece)


def _run_together(tasks: list[Task], helpers: Helpers) -> None:
    remaining = iter(tasks)
    errors: list[Exception] = []
    busy_locks = [threading.Lock() for _ in range(THREADS - 1)]  # a helper holds one while it works

    def take_tasks() -> None:
        for task in remaining:
            task()

    def help_out(busy: threading.Lock) -> None:
        with busy:
            try:
                take_tasks()
            except Exception as error:
                errors.append(error)

    def wait_for_helpers() -> None:
        tasks.clear()  # a helper that comes late finds nothing to do, and does not keep the batch alive
        for busy in busy_locks:
            with busy:
                pass
        helpers.end()

    try:
        helpers.offer([partial(help_out, busy) for busy in busy_locks])
        take_tasks()
        wait_for_helpers()
    except BaseException:  # even after Ctrl-C, no helper may go on reading memory that the caller can free
        wait_for_helpers()
        raise
    if errors:
        raise errors[0]


def in_background(work: Task) -> None:
    """Have a helper do work that raises nothing. That one takes the caller's place, so it may have helpers too."""
    _helpers.start(THREADS)
    _helpers.offer([work])


# Locks

_locks: set[weakref.ref[Lock]] = set()
_held_for_fork: defaultdict[int, list[Lock]] = defaultdict(list)  # by thread, since two may fork at once


def new_lock() -> Lock:
    """A lock that no other thread holds while the process forks, so the child finds whole what it guards."""
    lock = Lock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _take_every_lock() -> None:
    waiting = list(_locks)
    while waiting:
        lock = waiting.pop()()
        if lock is None:
            continue
        if not lock.acquire(blocking=False):
            # The thread that has it may be waiting for one of ours. So wait with empty hands, and then start again.
            _release_every_lock()
            lock.acquire()
            waiting = list(_locks)
        _held_for_fork[threading.get_ident()].append(lock)


def _release_every_lock() -> None:
    for lock in _held_for_fork.pop(threading.get_ident(), []):
        lock.release()


def _start_child() -> None:
    """A forked child has none of its parent's helpers."""
    global _helpers
    _helpers = _OwnHelpers()
    _release_every_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_every_lock, after_in_parent=_release_every_lock, after_in_child=_start_child)
