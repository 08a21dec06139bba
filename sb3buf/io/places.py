"""Where a file goes to or comes from: a path, which is replaced whole or not at all, or a file object."""

import errno
import functools
import io
import os
import pickle
import secrets
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

Place: TypeAlias = str | os.PathLike[str] | BinaryIO

_ACL = "system.posix_acl_access"
_PAUSES = 0.01, 0.05, 0.2, 0.5, 1, 2, 0  # in seconds, after each try to replace a file
_lock_files: weakref.WeakValueDictionary[tuple[int, int, Path], BinaryIO] = weakref.WeakValueDictionary()


class NotReplaced(PermissionError):
    """The new data is whole, and has been kept under another name."""


def is_path(place: Any) -> bool:
    return isinstance(place, str | bytes | os.PathLike)


def full_path(path: str | os.PathLike[str]) -> Path:
    """Where a path leads, whatever ``~``, links and the working folder mean later."""
    return Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))


def name_of(place: Any) -> str:
    name = place if is_path(place) else getattr(place, "name", None)
    return repr(os.fspath(name)) if name and is_path(name) else f"this {type(place).__name__}"


@contextmanager
def reading(place: Any) -> Iterator[BinaryIO]:
    """A file that can seek. One that the caller opened stays open."""
    if is_path(place):
        with open(os.path.expanduser(place), "rb") as file:
            yield file
    else:
        _check_binary(place, "read")
        yield place if hasattr(place, "readinto") and place.seekable() else io.BytesIO(place.read())


@contextmanager
def writing(place: Any) -> Iterator[Any]:
    if is_path(place):
        with _replacing(place) as file:
            vars(file)["seek"] = _refuse_to_seek  # zipfile would go back, which mounts of cloud storage do not allow
            yield file
    else:
        _check_binary(place, "write")
        yield _Forwards(place)


def _refuse_to_seek(*position: int) -> int:
    raise io.UnsupportedOperation("this file is written from start to end")


def _check_binary(place: Any, method: str) -> None:
    if isinstance(place, io.TextIOBase) or not hasattr(place, method):
        raise TypeError(f"expected a path, or a file object opened with '{method[0]}b', not a {type(place).__name__}")


class _Forwards:
    """A file object without ``seek``. Some, such as gzip's and those opened to append, only seem to have one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._written = file, 0

    def write(self, data: Any) -> int:
        rest = whole = pickle.PickleBuffer(data).raw()  # flat bytes, for pickle hands over arrays as they are
        while rest:
            count = self._file.write(rest)  # an unbuffered file may take only a part
            if count is None and isinstance(self._file, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, "cannot save to a file that does not block")
            rest = rest[len(rest) if count is None else count :]
        self._written += len(whole)
        return len(whole)

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write beside ``path`` and rename, so that the earlier file stays whole until the new one is."""
    target = full_path(path)
    earlier = target.stat() if target.exists() else None
    if earlier and not stat.S_ISREG(earlier.st_mode):
        raise ValueError(f"cannot save to {name_of(path)}: it is a folder, a pipe or a device")
    # Renaming asks only for the folder's permission.
    if earlier and not os.access(target, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise PermissionError(errno.EACCES, "cannot save over a file that you may not write to", os.fspath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(target)
    mode = earlier.st_mode & 0o600 if earlier else 0o666
    try:
        # In an opener written in Python, Ctrl-C could leave the file open, which Windows would then not delete.
        with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            if earlier and os.name == "posix":
                _copy_access(target, earlier, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        when_free(lambda: os.replace(partial, target), target, partial)
    except NotReplaced:
        raise
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    sync(target.parent)


def when_free(rename: Callable[[], None], target: Path, new: Path) -> None:
    """Rename, so that ``new`` can become ``target``. Windows refuses that while anyone has the target open."""
    for pause in _PAUSES:
        try:
            return rename()
        except PermissionError as error:
            if error.errno != errno.EACCES:  # as in a sticky folder, where waiting does not help
                raise
        time.sleep(pause)
    raise NotReplaced(
        errno.EACCES,
        f"the new data is in {name_of(new)}. Move it by hand, in place of this, which another program may have open",
        os.fspath(target),
    )


def partial_beside(target: Path) -> Path:
    """A hidden name for what will be renamed to ``target`` once it is whole."""
    return target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")


def sync(path: Path) -> None:
    """Wait until a file, or the list of a folder's files, is on the disk."""
    with suppress(OSError) if path.is_dir() else nullcontext():  # not every system can sync a folder
        if sys.platform == "win32":  # opened as text, a file would lose a last byte of 0x1A
            descriptor = os.open(path, os.O_RDWR | os.O_BINARY)
        else:
            descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_at(path: Path, start: int, data: memoryview) -> None:
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)


def write_new(path: Path, pieces: Iterable[memoryview]) -> None:
    """Write a file from start to end, which is all that some mounts allow, and wait until it is on the disk."""
    try:
        with open(path, "xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = os.fspath(path)  # a failed write does not say which disk is full
        raise


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a lock between processes. A forked child neither ends its parent's, nor keeps it from ending.

    Where the file system has no locks, those who would wait go ahead, and the others get OSError.
    Gives True to a signal's handler that has interrupted the holder, and so shares its lock.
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
    with suppress(OSError) if wait else nullcontext():
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _copy_access(target: Path, earlier: os.stat_result, file: int) -> None:
    """Give a new file the target's group, owner and permissions, as far as this user may, and never wider ones."""
    for owners in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
        with suppress(OSError):
            os.fchown(file, *owners)
    mode, same_group = stat.S_IMODE(earlier.st_mode), os.fstat(file).st_gid == earlier.st_gid
    if hasattr(os, "setxattr"):  # an access list, which the folder may have handed down, overrides the mode
        with suppress(OSError):
            os.removexattr(file, _ACL)
        with suppress(OSError):
            if same_group:
                os.setxattr(file, _ACL, os.getxattr(target, _ACL))
    if not same_group:
        mode &= ~0o070 | mode << 3  # another group gets no more than everyone had
    with suppress(OSError):  # as on FAT and many network drives; the file was created for its owner alone
        os.fchmod(file, mode)
