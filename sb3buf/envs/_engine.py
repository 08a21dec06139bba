"""The ViZDoom engine process, kept out of the working folder, deaf to interrupts, and stopped with its owner."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

# Waits for our end of its input to close, which happens however this process dies.
# The engine is known by its instance id as well as its pid, since pids are reused.
_JANITOR = """
read _
grep -qs "$2" "/proc/$1/cmdline" && kill -KILL "$1"
rm -rf "$3" /dev/shm/ViZDoom*"$2"
"""
# For each of these sections that its settings lack, the engine makes ./_vizdoom/ to look for scripts in.
_SCRIPT_SECTIONS = ("Doom.AutoExec", "Heretic.AutoExec", "Hexen.AutoExec", "Strife.AutoExec", "Chex.AutoExec")


class Engine:
    """Starts a configured ``DoomGame``. It stops on ``close()``, on collection, or when Python exits."""

    def __init__(self, game: Any) -> None:
        folder = tempfile.mkdtemp(prefix="sb3buf-doom-")
        janitors: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), game, folder, janitors)
        try:
            _keep_files_in(folder, game)
            with _interrupts_blocked():
                game.init()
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


def _keep_files_in(folder: str, game: Any) -> None:
    """Give the engine a copy of its settings, which it rewrites as it exits, and a place for its saved games."""
    settings = b""
    scenario_settings = Path(game.get_doom_config_path())
    if scenario_settings.is_file():
        settings = scenario_settings.read_bytes()
    for section in _SCRIPT_SECTIONS:
        settings += f"\n[{section}]\n".encode()
    settings += os.fsencode(f"\n[GlobalSettings]\nsave_dir={folder}\n")
    path = Path(folder, "engine.ini")
    path.write_bytes(settings)
    game.set_doom_config_path(str(path))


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
