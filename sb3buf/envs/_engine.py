"""The ViZDoom engine's process, kept out of the working folder, deaf to interrupts, and stopped with its owner."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from vizdoom import DoomGame

# No finalizer runs in a killed kernel or SubprocVecEnv worker, and its engine would wait for ever. So a shell, the
# janitor, waits for our end of its input to close, which happens however this process dies. Its arguments are the
# engine's pid, instance id and folder. It knows the engine by the instance id too, since pids are reused.
_JANITOR = """
read _
grep -qs "$2" "/proc/$1/cmdline" && kill -KILL "$1"
rm -rf "$3" /dev/shm/ViZDoom*"$2"
"""
# For each of these games that its settings have no section for, the engine makes ./_vizdoom/ to look for scripts in.
_GAMES = ("Doom", "Heretic", "Hexen", "Strife", "Chex")


def start_engine(game: DoomGame, owner: object) -> weakref.finalize:
    """Start a configured game, and return the call that stops it.

    That call is also made when ``owner`` is collected, or when Python exits.
    """
    folder = tempfile.mkdtemp(prefix="sb3buf-doom-")
    janitors: list[Popen] = []
    stop = weakref.finalize(owner, _stop, os.getpid(), game, folder, janitors)
    try:
        _keep_files_in(folder, game)
        with _interrupts_blocked():
            game.init()
        if sys.platform == "linux":
            janitors += _start_janitors(game.get_instance_id(), folder)
    except BaseException:
        stop()
        raise
    return stop


def _keep_files_in(folder: str, game: DoomGame) -> None:
    """Give the engine a copy of its settings, which it rewrites as it exits, and a place for its saved games."""
    original = Path(game.get_doom_config_path())
    settings = original.read_bytes() if original.is_file() else b""
    for name in _GAMES:
        settings += f"\n[{name}.AutoExec]\n".encode()
    settings += os.fsencode(f"\n[GlobalSettings]\nsave_dir={folder}\n")
    path = Path(folder, "engine.ini")
    path.write_bytes(settings)
    game.set_doom_config_path(str(path))


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Ctrl-C and Jupyter's stop button signal the whole process group. An engine that starts here never gets them."""
    if sys.platform == "win32":
        yield
        return
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


def _start_janitors(instance: str, folder: str) -> Iterator[Popen]:
    """Start a janitor for the engine, which is the child of this process that has the game's instance id."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):  # some other child, which has just ended
            if instance in child.cmdline():
                command = ["/bin/sh", "-c", _JANITOR, "sb3buf-janitor", str(child.pid), instance, folder]
                yield Popen(command, stdin=PIPE, cwd="/", start_new_session=True)


def _stop(pid: int, game: DoomGame, folder: str, janitors: list[Popen]) -> None:
    if os.getpid() != pid:  # a forked child must not stop its parent's game
        return
    game.close()
    shutil.rmtree(folder, ignore_errors=True)
    for janitor in janitors:
        janitor.kill()
        janitor.communicate()
