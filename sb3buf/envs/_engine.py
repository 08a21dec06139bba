"""The ViZDoom engine process, kept out of the working folder, deaf to interrupts, and stopped with its owner."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

# Waits for our end of its input to close, which happens however this process dies.
# The engine is known by its instance id as well as its pid, since pids are reused.
_JANITOR = """
read _
grep -qs "$2" "/proc/$1/cmdline" && kill -KILL "$1"
rm -rf "$3" /dev/shm/ViZDoom*"$2"
"""
_CHDIR = threading.Lock()


class Engine:
    """Starts a configured ``DoomGame``. It stops on ``close()``, on collection, or when Python exits."""

    def __init__(self, game: Any) -> None:
        folder = tempfile.mkdtemp(prefix="sb3buf-doom-")
        janitors: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), game, folder, janitors)
        try:
            with _interrupts_blocked():
                _start_in(folder, game)
            if sys.platform == "linux":
                janitors += _start_janitors(game.get_instance_id(), folder)
        except BaseException:
            self.close()
            raise


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Ctrl-C and Jupyter's stop button signal the whole process group. A new engine inherits the block."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_in(folder: str, game: Any) -> None:
    """The engine makes ./_vizdoom/ wherever it starts, and has no setting for that."""
    with _CHDIR:
        here = os.getcwd()
        os.chdir(folder)
        try:
            game.init()
        finally:
            os.chdir(here)


def _start_janitors(instance: str, folder: str) -> list[subprocess.Popen[bytes]]:
    """No finalizer runs in a killed kernel or SubprocVecEnv worker, and its engine would wait for ever."""
    return [
        subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "sb3buf-janitor", str(child.pid), instance, folder],
            stdin=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        for child in psutil.Process().children()
        if _is_engine(child, instance)
    ]


def _is_engine(process: psutil.Process, instance: str) -> bool:
    try:
        return instance in process.cmdline()
    except psutil.Error:  # some other child, which has just ended
        return False


def _stop(owner: int, game: Any, folder: str, janitors: list[subprocess.Popen[bytes]]) -> None:
    if os.getpid() != owner:  # a forked child must not stop its parent's game
        return
    game.close()
    shutil.rmtree(folder, ignore_errors=True)
    for janitor in janitors:
        janitor.kill()
        janitor.communicate()
