"""Locks between processes, which end with their holder."""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# The open file of each lock that is held or waited for, by process, thread and path.
_lock_files: weakref.WeakValueDictionary[tuple[int, int, Path], BinaryIO] = weakref.WeakValueDictionary()


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a lock. A forked child neither ends its parent's, nor keeps it from ending.

    Where the file system has no locks, those who would wait go ahead, and the others get OSError.
    A signal's handler that has interrupted the holder shares its lock, and is told so by True.
    """
    process = os.getpid()
    key = process, threading.get_ident(), path
    interrupted = _lock_files.get(key)
    if wait and interrupted and not interrupted.closed:
        _lock(interrupted, wait)  # the interrupted call may still have been waiting for it
        yield True
        return
    with open(path, "wb") as file:  # mounts of cloud storage refuse to append
        if wait:
            _lock_files[key] = file
        try:
            _lock(file, wait)
            yield False
        finally:
            if sys.platform != "win32" and process == os.getpid():  # closing is not enough while a child has the file
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)


def _lock(file: BinaryIO, wait: bool) -> None:
    try:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        elif wait:
            fcntl.flock(file, fcntl.LOCK_EX)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        if not wait:
            raise
