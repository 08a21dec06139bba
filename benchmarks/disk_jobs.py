"""The measurements of the disk section. Each has a process of its own, and prints its figures as JSON."""

import ctypes
import json
import mmap
import os
import sys
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import psutil
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer

from benchmarks import recording
from benchmarks.timing import resident_bytes

if "torchrl" not in sys.argv:  # that job runs in the peers' venv, where sb3buf is not installed
    import sb3buf

_BATCH, _COLD_BATCHES, _LAPS = 256, 9, 3
_INDEX_BYTES = 8  # for each step of a compressed key: a reference each for obs and next_obs
_SMALL_SHARE, _RAW_SHARE = 1 / 10, 2 / 5  # of the large buffer's bytes: for one in memory, and for uncompressed ones


class Steps:
    """A recording's transitions, again and again, with observations by key."""

    def __init__(self, source: Path) -> None:
        if source.is_dir():
            arrays = {name: np.load(source / f"{name}.npy") for name in ("front", "wrist", "depth", "state")}
            arrays = {name: it.transpose(0, 3, 1, 2).copy() if it.ndim == 4 else it for name, it in arrays.items()}
            rows = [{name: it[at, None] for name, it in arrays.items()} for at in range(len(arrays["state"]))]
            self._pairs = list(zip(rows, rows[1:] + rows[:1], strict=True))
        else:
            self._pairs = [
                ({"pixels": it.obs}, {"pixels": it.next_obs}) for it in recording.replay(source, 2000, False)
            ]
        first = self._pairs[0][0]
        self.space = spaces.Dict({key: spaces.Box(0, 255, it.shape[1:], it.dtype) for key, it in first.items()})
        self.raw_bytes = 2 * sum(it.nbytes for it in first.values())

    def build(self, rows: int, kind: Any = None, **options: Any) -> Any:
        return (kind or sb3buf.CompressedReplayBuffer)(rows, self.space, spaces.Discrete(2), "cpu", **options)

    def feeder(self, buffer: Any) -> Callable[[int], float]:
        """A call that adds some steps, and gives the seconds that they took."""
        pairs, rest = cycle(self._pairs), (np.ones(1, np.int64), np.ones(1, np.float32), np.zeros(1, bool), [{}])

        def feed(count: int) -> float:
            start = perf_counter()
            for pair in islice(pairs, count):
                buffer.add(*pair, *rest)
            return perf_counter() - start

        return feed

    def rows_for(self, size: float, folder: Path) -> int:
        """How many steps take about this many bytes. Every kernel is loaded meanwhile."""
        self.feeder(buffer := self.build(100_000, directory=folder))(2 * len(self._pairs))
        buffer.sample(2)
        return int(size / buffer.memory_report().disk_bytes * 2 * len(self._pairs))


def _seconds(call: Callable[..., Any], *args: Any) -> float:
    start = perf_counter()
    call(*args)
    return perf_counter() - start


def _files(folder: Path) -> dict[int, int]:
    return {it.stat().st_ino: it.stat().st_size for it in folder.rglob("*") if it.is_file()}


def laps(steps: Steps, size: float, folder: Path) -> dict[str, float]:
    """A buffer in memory and one in a directory take turns."""
    rows = steps.rows_for(size * _SMALL_SHARE, folder)
    buffers = steps.build(rows), steps.build(rows, directory=folder / "frames")
    feeders, adding, disk = list(map(steps.feeder, buffers)), np.zeros(2), []
    for turn in range(100 * _LAPS):
        adding += [feed(rows // 100 + 1) for feed in feeders]
        if turn >= 100:
            disk.append(sum(_files(folder / "frames").values()) / buffers[1].observation_nbytes)
    _fill_cache(folder)
    sampling = [[_seconds(it.sample, _BATCH) for it in buffers] for _ in range(100)]

    shares = []
    sb3buf.save(buffers[1], folder / "snapshot-0", incremental=True)
    for number in range(1, 11):
        before = _files(folder)
        feeders[1](rows // 100)
        snapshot = folder / f"snapshot-{number}"
        sb3buf.save(buffers[1], snapshot, incremental=True)
        shares.append(sum(size for inode, size in _files(snapshot).items() if inode not in before))
    return {
        "time of `add` ÷ in memory": adding[1] / adding[0],
        "time of a cached batch ÷ in memory": median(on_disk / in_memory for in_memory, on_disk in sampling),
        "most on disk ÷ stored": max(disk),
        "a snapshot after 1% new steps, % of stored": 100 * max(shares) / buffers[1].observation_nbytes,
    }


def large(steps: Steps, size: float, folder: Path) -> dict[str, float]:
    rows = steps.rows_for(1.05 * size, folder)
    before, process, peak = resident_bytes(), psutil.Process(), 0
    feed = steps.feeder(buffer := steps.build(rows, directory=folder))
    for turn in range(1100):  # a little more than a lap
        feed(rows // 1000)
        if turn % 100 == 99:
            buffer.sample(_BATCH)
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared - buffer.memory_report().batch_bytes)
    plain = sum(array.nbytes for array in (buffer.actions, buffer.rewards, buffer.dones, buffer.timeouts))
    for report in buffer.memory_report().keys.values():
        plain += report.stored if report.codec == "plain" else _INDEX_BYTES * rows
    return {
        "large: on disk, GB": buffer.memory_report().disk_bytes / 1e9,
        "large: extra memory, MB": (peak - before - plain) / 1e6,
        "large: a cold batch, ms": _cold(lambda: buffer.sample(_BATCH), folder),
    }


def numpy(steps: Steps, size: float, folder: Path) -> dict[str, float]:
    """Stock SB3, with memmaps for its observations."""
    rows = int(size * _RAW_SHARE / steps.raw_bytes)
    buffer = steps.build(rows, DictReplayBuffer)
    for name in ("observations", "next_observations"):
        for key, array in getattr(buffer, name).items():
            getattr(buffer, name)[key] = np.memmap(folder / f"{name}-{key}", array.dtype, "w+", shape=array.shape)
    steps.feeder(buffer)(rows)
    return {"SB3 on memmaps: a cold batch, ms": _cold(lambda: buffer.sample(_BATCH), folder)}


def torchrl(steps: Steps, size: float, folder: Path) -> dict[str, float]:
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer

    class Adding(ReplayBuffer):
        def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, _: Any) -> None:
            self.extend(TensorDict({"obs": obs, "next": next_obs, "act": action, "rew": reward, "done": done}, [1]))

    rows = int(size * _RAW_SHARE / steps.raw_bytes)
    buffer = Adding(storage=LazyMemmapStorage(rows, scratch_dir=folder))
    steps.feeder(buffer)(rows)
    return {"TorchRL: a cold batch, ms": _cold(lambda: buffer.sample(_BATCH), folder)}


def _cold(sample: Callable[[], Any], folder: Path) -> float:
    """The median milliseconds of a batch from the disk. The first, which finds the cache empty, is left out."""
    times = []
    for _ in range(1 + _COLD_BATCHES):
        _evict(folder)
        times.append(_seconds(sample))
    return 1e3 * median(times[1:])


def _fill_cache(folder: Path) -> None:
    """Read a folder's files, since some systems drop idle pages from the page cache even when memory is free."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            while file.read(1 << 20):
                pass


def _evict(folder: Path) -> None:
    """Take a folder's files out of the page cache, which keeps whatever is mapped."""
    os.sync()
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder.resolve()) in line:
            start, stop = (int(it, 16) for it in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    job, source, gigabytes, folder = sys.argv[1:]
    torch.set_num_threads(1)
    np.random.seed(0)
    measure = {it.__name__: it for it in (laps, large, numpy, torchrl)}[job]
    figures = measure(Steps(Path(source)), 1e9 * float(gigabytes), Path(folder))
    print(json.dumps({name: float(it) for name, it in figures.items()}))
