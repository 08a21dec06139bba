"""Behaviour cloning's samples a second from the cameras workload, in each format: python -m benchmarks.datasets"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import formats, markdown
from benchmarks.installs import venv_python
from benchmarks.workloads import RECORDINGS, ROOT

STEPS, BATCH_SIZE, ROUNDS = 1000, 32, 3
FORMATS = {
    "sb3buf": formats.ours,
    "HDF5, gzip": formats.Hdf5,
    "zarr, Blosc lz4": partial(formats.Zarr, codec="lz4"),
    "zarr, Blosc zstd": partial(formats.Zarr, codec="zstd"),
    "Blosc lz4 without zarr": partial(formats.BareBlosc, codec="lz4"),
    "PNG files": formats.Png,
    "H.264, lossy": formats.Video,
}
TARGETS = {"HDF5, gzip": 5, "zarr, Blosc lz4": 3, "zarr, Blosc zstd": 3}  # ours is this much faster, and is smaller


class Result(NamedTuple):
    size: int
    error: float  # the mean one of a colour channel, from 0 to 255
    by_clock: float  # samples a second
    by_cpu: float


def captured() -> Path:
    """The folder of the cameras workload, which is played if it is not in the cache. That takes minutes."""
    if not (folder := RECORDINGS / "cameras").exists():
        (unfinished := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        command = [venv_python("games", "--no-deps"), "-m", "benchmarks.cameras", str(STEPS), unfinished]
        subprocess.run(command, cwd=ROOT, check=True)
        unfinished.rename(folder)
    return folder


def colour_error(dataset: Any, steps: formats.Steps) -> float:
    """Reads every sample, which also warms the page cache. All but colour must be exact."""
    errors, lasts = [], np.flatnonzero(np.append(steps["truncated"][:-1], True))
    for index, sample in enumerate(DataLoader(dataset)):
        rows = np.arange(index, index + formats.CHUNK).clip(max=lasts[lasts >= index][0])
        exact = {"action": steps["action"][rows], "depth": steps["depth"][[index]], "state": steps["state"][[index]]}
        if not all(np.array_equal(sample[name][0], it) for name, it in exact.items()):
            raise SystemExit(f"Sample {index} is wrong.")
        errors += [np.abs(sample[name].numpy() - steps[name][index].astype(int)).mean() for name in formats.COLOUR]
    return float(np.mean(errors))


def epoch_seconds(dataset: Any, seed: int) -> tuple[float, float]:
    """By the clock, and of CPU time."""
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, generator=torch.Generator().manual_seed(seed))
    clock, cpu = perf_counter(), process_time()
    for _batch in loader:
        pass
    return perf_counter() - clock, process_time() - cpu


def measure(steps: formats.Steps, root: Path) -> dict[str, Result]:
    """The formats take turns, and each is given its fastest epoch. A shared machine only ever adds time."""
    datasets, facts = {}, {}
    for number, (name, write) in enumerate(FORMATS.items()):
        (folder := root / str(number)).mkdir()
        datasets[name] = write(steps, folder)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        facts[name] = size, colour_error(datasets[name], steps)
    rounds = [[epoch_seconds(it, seed) for it in datasets.values()] for seed in range(ROUNDS)]
    speeds = len(steps["action"]) / np.min(rounds, axis=0)
    return {name: Result(*facts[name], *speed) for name, speed in zip(FORMATS, speeds, strict=True)}


def report(results: dict[str, Result]) -> list[str]:
    """Print the table, and return the targets that were missed."""
    ours = results["sb3buf"]
    rows = [
        {
            "Format": name,
            "Size, MB": float(it.size),
            "Samples a second": it.by_clock,
            "Samples a CPU second": it.by_cpu,
            "sb3buf ÷ it": ours.by_cpu / it.by_cpu,
            "Mean colour error": it.error or 0,
        }
        for name, it in results.items()
    ]
    print(markdown.table(rows))
    missed = [f"{times}× as fast as {it}" for it, times in TARGETS.items() if ours.by_cpu < times * results[it].by_cpu]
    return (
        missed
        + [f"smaller than {it}" for it in TARGETS if ours.size >= results[it].size]
        + ["exact"] * (ours.error > 0)
    )


def run_on_one_core(recording: Path) -> int:
    """As a DataLoader's worker has, and with zarr and PyAV. Both are settled before anything is imported there."""
    pins, libraries = Path(__file__).with_suffix(".txt"), ROOT / ".venv-datasets"
    if not (installed := libraries / pins.name).exists() or installed.read_text() != pins.read_text():
        options = "--no-compile", "--no-deps", "--upgrade", "--target", libraries, "-r", pins
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        installed.write_text(pins.read_text())
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # Otherwise glibc may hand each batch back to the system, depending on what the process did before.
    steady = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    settings = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, libraries))), "OMP_NUM_THREADS": "1", **steady}
    command = [sys.executable, "-m", "benchmarks.datasets", "--recording", recording, "--here"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | settings).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recording", type=Path, help="a folder that benchmarks.cameras has written")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.here:
        raise SystemExit(run_on_one_core((arguments.recording or captured()).resolve()))
    steps = {path.stem: np.load(path, mmap_mode="r") for path in sorted(arguments.recording.glob("*.npy"))}
    print(f"{len(steps['action']):,} steps take {sum(it.nbytes for it in steps.values()) / 1e6:,.0f} MB raw.\n")
    with tempfile.TemporaryDirectory() as root:
        if missed := report(measure(steps, Path(root))):
            raise SystemExit(f"sb3buf is not {', or '.join(missed)}.")


if __name__ == "__main__":
    main()
