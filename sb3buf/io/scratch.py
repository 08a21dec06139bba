"""A process's own folder within a directory that others may use too."""

import os
import re
import secrets
import shutil
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from sb3buf.io.places import locked

_NAME = re.compile(r"sb3buf-[0-9a-f]{16}")
_in_use: weakref.WeakValueDictionary[tuple[int, str], "Scratch"] = weakref.WeakValueDictionary()


class Scratch:
    """A folder that goes when this does. A lock beside it, which ends with the process, shows that it is in use."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(directory)
        self.folder, lock = directory / f"sb3buf-{secrets.token_hex(8)}", ExitStack()
        weakref.finalize(self, _close, self.folder, lock, os.getpid())
        lock.enter_context(locked(_lock_of(self.folder)))
        self.folder.mkdir(0o700)


def scratch_in(directory: str) -> Scratch:
    """The buffers of one process share theirs, so that it keeps just one file open."""
    scratch = _in_use.get(key := (os.getpid(), directory))
    if scratch is None or not scratch.folder.is_dir():  # someone may have cleaned the directory up
        scratch = _in_use[key] = Scratch(Path(directory))
    return scratch


def free_space(directory: str | os.PathLike[str]) -> int:
    """The bytes that are free on the disk where a directory is, or would be made."""
    path = Path(directory).expanduser().absolute()
    return shutil.disk_usage(next(it for it in (path, *path.parents) if os.path.exists(it))).free


def _lock_of(folder: Path) -> Path:
    return folder.with_suffix(".lock")


def _clear_abandoned(directory: Path) -> None:
    for folder in directory.iterdir():
        if _NAME.fullmatch(folder.name):
            with suppress(OSError):  # it is in use, or is another user's
                with locked(_lock_of(folder), wait=False):
                    shutil.rmtree(folder)
                _lock_of(folder).unlink()


def _close(folder: Path, lock: ExitStack, process: int) -> None:
    lock.close()
    if process == os.getpid():  # a forked child leaves its parent's files alone
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            _lock_of(folder).unlink()
