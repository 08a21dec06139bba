"""Code that stays apart from ours: the peers and the games, each in a virtual environment, and other revisions."""

import subprocess
import sys
from pathlib import Path

from benchmarks.workloads import CACHE, ROOT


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


def unpack(revision: str) -> Path:
    """A folder with the package as it was at a git revision."""
    command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"]
    if not (commit := subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()):
        raise ValueError(f"git knows no revision {revision!r} here")
    if not (folder := CACHE / f"sb3buf-{commit}").exists():
        archive = subprocess.run(["git", "archive", commit, "sb3buf"], cwd=ROOT, stdout=subprocess.PIPE).stdout
        if not archive:
            raise ValueError(f"there is no sb3buf package at {revision}")
        (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=partial, check=True)
        partial.rename(folder)
    return folder
