"""Code that stays apart from ours: the peers and the games, each in a virtual environment, and the last release."""

import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks.workloads import CACHE, ROOT

_COMMIT = "d58da1c"
RELEASE = CACHE / f"sb3buf-{_COMMIT}"


def venv_python(name: str, *pip_options: str) -> Path:
    """The interpreter of .venv-``name``, after installing ``name``.txt if that is new or has changed."""
    pins, venv = Path(__file__).with_name(f"{name}.txt"), ROOT / f".venv-{name}"
    python, installed = venv / "bin" / "python", venv / pins.name
    if not installed.exists() or installed.read_text() != pins.read_text():
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "--no-compile", *pip_options, "-r", pins], check=True)
        installed.write_text(pins.read_text())
    return python


@cache
def unpack_release() -> bool:
    """Whether sb3buf 0.1 lies in ``RELEASE``, after taking it from git's history if need be."""
    if not RELEASE.exists():
        partial = RELEASE.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        try:
            archive = subprocess.check_output(["git", "archive", _COMMIT, "sb3buf"], cwd=ROOT)
        except (FileNotFoundError, subprocess.CalledProcessError):
            print(f"Skipping sb3buf 0.1 and the targets set against it: they need git and the commit {_COMMIT}.")
            return False
        subprocess.run(["tar", "-x"], input=archive, cwd=partial, check=True)
        partial.rename(RELEASE)
    return True
