"""Buffers in a directory, and snapshots: `python -m benchmarks.disk [--gigabytes N] [--folder PATH]`.

It needs Linux, and twice those gigabytes free. Each workload's steps are looped, since rendering is slow.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.capture import capture
from benchmarks.datasets import captured
from benchmarks.installs import venv_python
from benchmarks.markdown import table
from benchmarks.workloads import RECORDINGS, ROOT, Workload

WALKER = Workload("control.walker-walk", 2000, n_envs=1)
_OPEN_FILES = 128
_JOBS = "laps", "large", "numpy", "torchrl"


def _measure(job: str, source: Path, gigabytes: float, parent: Path) -> dict[str, float]:
    """Each job has a process of its own, so that its memory is its own."""
    python = venv_python("peers") if job == "torchrl" else sys.executable
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        output = subprocess.run(
            [python, "-m", "benchmarks.disk_jobs", job, source, str(gigabytes), folder],
            cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES)),
        ).stdout  # fmt: skip
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.disk", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="job", help=f"{', '.join(_JOBS)}; by default, all")
    parser.add_argument("--gigabytes", type=float, default=10, help="the size of the large buffer (default 10)")
    parser.add_argument("--folder", type=Path, default=RECORDINGS.parent, help="on the disk that is to be measured")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(_JOBS):
        parser.error(f"unknown job {unknown.pop()!r}")
    capture(WALKER)
    sources = {"cameras": captured(), "walker": WALKER.path}
    for job in args.jobs or _JOBS:
        results = {name: _measure(job, source, args.gigabytes, args.folder) for name, source in sources.items()}
        rows = ({job: measure, **{name: it[measure] for name, it in results.items()}} for measure in results["walker"])
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
