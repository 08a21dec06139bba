"""A process's own folder within a directory that others may use too."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import sys
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from sb3buf.io.locks import locked
from sb3buf.io.mapping import MappedFile
from sb3buf.io.paths import AnyPath, full_path, write_at

_MEMORY_FILE_SYSTEMS = b"tmpfs", b"ramfs"
_in_use: weakref.WeakValueDictionary[tuple[int, str], "Scratch"] = weakref.WeakValueDictionary()


class Scratch:
    """A folder that goes when this does. A lock beside it, which ends with the process, shows that it is in use."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        prefix = f"sb3buf-{_host()}-"
        _clear_abandoned(directory, prefix)
        self.folder = directory / f"{prefix}{secrets.token_hex(8)}"
        lock = ExitStack()
        weakref.finalize(self, _close, self.folder, lock, os.getpid())
        lock.enter_context(locked(_lock_of(self.folder)))
        self.folder.mkdir(0o700)
        try:
            _try_mapping(self.folder)
        except OSError as error:
            advice = "Pass a directory on a local disk, or directory=None"
            raise OSError(error.errno, f"a file cannot be written and mapped ({error.strerror}). {advice}") from error


def scratch_in(directory: str) -> Scratch:
    """This process's folder in a directory. Its buffers share one, so that it keeps just one file open."""
    key = os.getpid(), directory
    scratch = _in_use.get(key)
    if scratch is None or not scratch.folder.is_dir():  # someone may have cleaned the directory up
        scratch = Scratch(Path(directory))
        _in_use[key] = scratch
    return scratch


def is_in_memory(directory: AnyPath) -> bool:
    """Whether the files of a directory would take memory, as on tmpfs."""
    if sys.platform != "linux":
        return False
    with suppress(OSError):  # a sandbox may hide this list
        mounts = Path("/proc/self/mountinfo").read_bytes()
        device = _nearest_folder(directory).stat().st_dev
        for line in mounts.splitlines():
            mount, _, file_system = line.partition(b" - ")
            mounted_device = mount.split()[2].decode()
            if mounted_device == f"{os.major(device)}:{os.minor(device)}":
                return file_system.split()[0] in _MEMORY_FILE_SYSTEMS
    return False


def free_space(directory: AnyPath) -> int:
    """The bytes that are free on the disk where a directory is, or would be made. In memory, there is no disk."""
    if is_in_memory(directory):
        return 0
    return shutil.disk_usage(_nearest_folder(directory)).free


def _nearest_folder(directory: AnyPath) -> Path:
    """The directory, or else the nearest of its parents that exists."""
    path = full_path(directory)
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def _host() -> str:
    """A tag for this host, which outlasts a restart. Hosts may share a name, and clones may share an id."""
    identity = socket.gethostname().encode()
    with suppress(OSError):
        identity += Path("/etc/machine-id").read_bytes()
    return hashlib.sha256(identity).hexdigest()[:12]


def _try_mapping(folder: Path) -> None:
    """Use a file as a pack is used. Some mounts allow each step, and then kill whoever touches the mapping."""
    with open(folder / "trial", "x+b") as file:
        mapped = MappedFile(file, 2, temporary=True)
    for start in range(2):
        write_at(mapped.path, start, memoryview(b"!"))
        # Where the system reads the mapping for us, a bad page is an error and not a signal.
        with open(folder / "copy", "wb", buffering=0) as copy:
            copy.write(mapped.view(start, 1).data)
        if (folder / "copy").read_bytes() != b"!":
            raise OSError(errno.EIO, "the mapping does not show what was written")
    (folder / "copy").unlink()


def _lock_of(folder: Path) -> Path:
    return folder.with_suffix(".lock")


def _clear_abandoned(directory: Path, prefix: str) -> None:
    """Remove the folders of killed processes, but only this host's. On many clusters it sees no other host's locks."""
    for folder in directory.iterdir():
        if re.fullmatch(prefix + "[0-9a-f]{16}", folder.name):
            with suppress(OSError):  # it is in use, or is another user's
                with locked(_lock_of(folder), wait=False):
                    shutil.rmtree(folder)
                _lock_of(folder).unlink()


def _close(folder: Path, lock: ExitStack, process: int) -> None:
    """End the lock, and remove the folder."""
    lock.close()
    if process == os.getpid():  # a forked child leaves its parent's files alone
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            _lock_of(folder).unlink()
