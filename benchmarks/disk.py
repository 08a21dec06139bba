"""Buffers in a directory, and snapshots. Each workload's steps are looped, since rendering is slow."""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.capture import capture
from benchmarks.datasets import captured
from benchmarks.installs import venv_python
from benchmarks.markdown import Row
from benchmarks.workloads import CACHE, ROOT, Workload

WALKER = Workload("control.walker-walk", 2000, n_envs=1)
_GIGABYTES = 10  # the size of the large buffer
_OPEN_FILES = 128
_JOBS = "laps", "large", "numpy", "torchrl"


def _limit_open_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))


def _measure(job: str, source: Path, gigabytes: float) -> dict[str, float]:
    """Each job has a process of its own, so that its memory is its own."""
    python = venv_python("peers") if job == "torchrl" else sys.executable
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        command = [python, "-m", "benchmarks.disk_jobs", job, source, str(gigabytes), folder]
        output = subprocess.check_output(command, cwd=ROOT, text=True, preexec_fn=_limit_open_files)
    return json.loads(output.splitlines()[-1])


def disk(shrink: int) -> Iterator[Row]:
    capture(WALKER)
    cameras_folder = captured()
    for job in _JOBS:
        cameras = _measure(job, cameras_folder, _GIGABYTES / shrink)
        walker = _measure(job, WALKER.path, _GIGABYTES / shrink)
        for measure in walker:
            yield {"Measure": measure, "Cameras": cameras[measure], "Walker": walker[measure]}
