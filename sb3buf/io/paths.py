"""Opening a path or a file object. A file at a path is replaced whole or not at all, even if the process is killed."""

import errno
import functools
import io
import os
import pickle
import secrets
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeGuard

AnyPath: TypeAlias = str | os.PathLike[str]
PathOrFile: TypeAlias = AnyPath | BinaryIO

_ACL = "system.posix_acl_access"
_PAUSES = 0.01, 0.05, 0.2, 0.5, 1, 2, 0  # in seconds, after each try to replace a file


class NotReplaced(PermissionError):
    """The new data is whole, and has been kept under another name."""


def is_path(value: object) -> TypeGuard[AnyPath]:
    return isinstance(value, str | bytes | os.PathLike)


def full_path(path: AnyPath) -> Path:
    """Where a path leads, whatever ``~``, links and the working folder mean later."""
    return Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))


def name_of(path_or_file: PathOrFile) -> str:
    """What an error's message calls a path or a file object."""
    name = path_or_file if is_path(path_or_file) else getattr(path_or_file, "name", None)
    if name and is_path(name):
        return repr(os.fspath(name))
    return f"this {type(path_or_file).__name__}"


@contextmanager
def open_to_read(source: Any) -> Iterator[BinaryIO]:
    """A path or a file object, as a file that can seek. One that the caller opened stays open."""
    if is_path(source):
        with open(os.path.expanduser(source), "rb") as file:
            yield file
        return
    _check_binary(source, "read")
    if hasattr(source, "readinto") and source.seekable():
        yield source
    else:
        yield io.BytesIO(source.read())


@contextmanager
def open_to_write(target: Any) -> Iterator[Any]:
    """A path or a file object, as a file that is written from start to end. One that the caller opened stays open."""
    if is_path(target):
        with _replace_atomically(target) as file:
            yield _Sequential(file)
    else:
        _check_binary(target, "write")
        yield _Sequential(target)


def _check_binary(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"expected a path, or a file object opened with '{method[0]}b', not a {type(file).__name__}")


class _Sequential:
    """A file without ``seek``, so that zipfile never goes back to fill a header in.

    Mounts of cloud storage do not allow that, and gzip's files and those opened to append only seem to.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written = 0

    def write(self, data: bytes) -> int:
        whole = pickle.PickleBuffer(data).raw()  # flat bytes, for pickle hands over arrays as they are
        rest = whole
        while rest:
            count = self._file.write(rest)  # an unbuffered file may take only a part
            if count is None:
                if isinstance(self._file, io.RawIOBase):
                    raise BlockingIOError(errno.EAGAIN, "cannot save to a file that does not block")
                break
            rest = rest[count:]
        self._written += len(whole)
        return len(whole)

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


@contextmanager
def _replace_atomically(path: AnyPath) -> Iterator[BinaryIO]:
    """Write beside ``path`` and rename, so that the earlier file stays whole until the new one is."""
    target = full_path(path)
    earlier = target.stat() if target.exists() else None
    mode = 0o666
    if earlier:
        if not target.is_file():
            raise ValueError(f"cannot save to {name_of(path)}: it is a folder, a pipe or a device")
        # Renaming asks only for the folder's permission.
        if not os.access(target, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            raise PermissionError(errno.EACCES, "cannot save over a file that you may not write to", os.fspath(path))
        mode = earlier.st_mode & 0o600
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(target)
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


def _copy_access(target: Path, earlier: os.stat_result, descriptor: int) -> None:
    """Give a new file the target's group, owner and permissions, as far as this user may, and never wider ones."""
    with suppress(OSError):
        os.fchown(descriptor, -1, earlier.st_gid)
    with suppress(OSError):
        os.fchown(descriptor, earlier.st_uid, -1)
    has_same_group = os.fstat(descriptor).st_gid == earlier.st_gid
    if hasattr(os, "setxattr"):  # an access list, which the folder may have handed down, overrides the mode
        with suppress(OSError):
            os.removexattr(descriptor, _ACL)
        if has_same_group:
            with suppress(OSError):
                os.setxattr(descriptor, _ACL, os.getxattr(target, _ACL))
    mode = stat.S_IMODE(earlier.st_mode)
    if not has_same_group:
        mode &= ~0o070 | mode << 3  # another group gets no more than everyone had
    with suppress(OSError):  # as on FAT and many network drives; the file was created for its owner alone
        os.fchmod(descriptor, mode)


def partial_beside(target: Path) -> Path:
    """A hidden name for what will be renamed to ``target`` once it is whole."""
    return target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.partial")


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


def sync(path: Path) -> None:
    """Wait until a file, or the list of a folder's files, is on the disk."""
    flags = os.O_RDONLY
    if sys.platform == "win32":  # opened as text, a file would lose a last byte of 0x1A
        flags = os.O_RDWR | os.O_BINARY
    try:
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # not every system can sync a folder
            raise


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
