"""The peers' own virtual environment, so that their dependencies stay out of ours."""

import subprocess
import sys
from pathlib import Path

from benchmarks.workloads import ROOT

_PINS = Path(__file__).with_name("peers.txt")
_VENV = ROOT / ".venv-peers"


def peers_python() -> Path:
    """The venv's interpreter, after installing peers.txt if that is new or has changed."""
    python, installed = _VENV / "bin" / "python", _VENV / "peers.txt"
    if not installed.exists() or installed.read_text() != _PINS.read_text():
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", _VENV], check=True)
        subprocess.run([python, "-m", "pip", "install", "--no-compile", "-r", _PINS], check=True)
        installed.write_text(_PINS.read_text())
    return python
