"""Behaviour cloning's samples a second from the cameras workload, in each format."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import formats
from benchmarks.installs import venv_python
from benchmarks.markdown import Row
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


class Result(NamedTuple):
    size: int
    error: float  # the mean one of a colour channel, from 0 to 255
    speed: float  # samples in a second of CPU time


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


def epoch_seconds(dataset: Any, seed: int) -> float:
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, generator=torch.Generator().manual_seed(seed))
    start = process_time()
    for _batch in loader:
        pass
    return process_time() - start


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
    return {name: Result(*facts[name], speed) for name, speed in zip(FORMATS, speeds, strict=True)}


def _install_libraries() -> Path:
    """A folder with zarr and PyAV, which the other sections do without."""
    pins = Path(__file__).with_suffix(".txt")
    libraries = ROOT / ".venv-datasets"
    installed = libraries / pins.name
    if not installed.exists() or installed.read_text() != pins.read_text():
        options = "--no-compile", "--no-deps", "--upgrade", "--target", libraries, "-r", pins
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        installed.write_text(pins.read_text())
    return libraries


def _use_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def print_results(recording: str, count: int) -> None:
    """What the measuring process does, with the first steps of a recording."""
    steps = {path.stem: np.load(path, mmap_mode="r")[:count] for path in sorted(Path(recording).glob("*.npy"))}
    with tempfile.TemporaryDirectory() as root:
        print(json.dumps(measure(steps, Path(root))))


def datasets(shrink: int) -> Iterator[Row]:
    """Measures in a process with one core, as a DataLoader's worker has. That is settled before it imports anything."""
    settings = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(_install_libraries())]),
        "OMP_NUM_THREADS": "1",
        # Otherwise glibc may hand each batch back to the system, depending on what the process did before.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    }
    count = max(STEPS // shrink, BATCH_SIZE)
    code = f"from benchmarks.datasets import print_results; print_results({str(captured())!r}, {count})"
    command = [sys.executable, "-c", code]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | settings, preexec_fn=_use_one_core)
    results = {name: Result(*figures) for name, figures in json.loads(printed.splitlines()[-1]).items()}
    ours = results["sb3buf"]
    if ours.error:
        raise SystemExit("sb3buf gave other colours than were stored.")
    for name, result in results.items():
        yield {
            "Format": name,
            "Size, MB": float(result.size),
            "Samples a second": result.speed,
            "Lossless": "no" if result.error else "yes",
        }
