"""The benchmark's sections. Each yields its results one workload at a time."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.limits import size_limit
from benchmarks.venvs import unpack_release, venv_python
from benchmarks.worker import JobError, Worker
from benchmarks.workloads import (
    ATARI,
    CROWD,
    LONG_GAME,
    LOOPED,
    MAIN,
    MASKS,
    MILLION,
    OTHER,
    RENDERED,
    RGB,
    UNTUNED,
    Workload,
)

Results = Iterator[tuple[str, dict[str, Any]]]

TRAINING_TURNS = {"ppo-masks": 10, "dqn-atari": 40}
_WARM_STARTS = 3
_NEVER_CUT = {("extra-zstd", RGB.name), *(("cpprb", game) for game in ATARI)}  # targets are set against these
_TAKE_TURNS = "ours", "ours-1", "release", "stock"
_OURS_AND_STOCK = "ours", "release", "stock"
_LAPS, _STALL_SLOTS = 5, 10_000_000
_PRIORITY_THOUSANDS, _PRIORITY_TURNS = 1000, 3


@dataclass
class Run:
    """What the command line chose, and the processes that serve it."""

    only: list[str] | None
    workloads: list[str] | None
    shrink: int
    device: str
    patience: float
    resources: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def worker(self) -> Worker:
        return self.resources.enter_context(closing(Worker(sys.executable, "stable_baselines3")))

    @cached_property
    def peers_worker(self) -> Worker:
        return self.resources.enter_context(closing(Worker(venv_python("peers"), "benchmarks.peers")))

    def wants(self, name: str) -> bool:
        return not self.workloads or name in self.workloads

    def recorded(self, workload: Workload) -> Workload:
        workload = workload.first(max(workload.steps // self.shrink, workload.fewest_steps))
        if not workload.path.exists():
            self.worker.run("capture.capture", workload)
        return workload

    def chosen(self, workloads: Iterable[Workload]) -> Iterator[Workload]:
        return (self.recorded(workload) for workload in workloads if self.wants(workload.name))

    def entrants(self, names: Iterable[str]) -> list[str]:
        names = [name for name in names if not self.only or name in self.only]
        return [name for name in names if name != "release" or unpack_release()]

    def measure(self, name: str, workload: Workload, files: bool = False) -> dict[str, Any]:
        contender = CONTENDERS[name]
        worker = self.peers_worker if contender.is_peer else self.worker
        patience = math.inf if (name, workload.name) in _NEVER_CUT else self.patience
        args = contender, workload, self.device, patience, files
        row = worker.run("measure.measure", *args, environment=contender.environment)
        if contender.is_ours and row["exact"] < 1:
            raise RuntimeError(f"{contender.label} returned wrong observations for {workload}")
        return row

    def retimed(self, rows: dict[str, Any], entrants: dict[str, tuple[str, Workload]]) -> dict[str, Any]:
        """The rows, with times from taking turns for those that have an entrant."""
        pairs = [(CONTENDERS[name], workload) for name, workload in entrants.values()]
        times = self.worker.run("turns.times", pairs, self.device)
        return rows | {key: rows[key] | time for key, time in zip(entrants, times, strict=True)}

    def compare(self, workload: Workload, names: Iterable[str], methods: Iterable[str]) -> dict[str, Any]:
        names = [name for name in self.entrants(names) if not (workload.rollout and CONTENDERS[name].replay_only)]
        rows, failures = {}, {}
        for name in names:
            try:
                rows[name] = self.measure(name, workload)
            except JobError as error:
                if not CONTENDERS[name].is_peer:
                    raise
                failures[name] = error.summary
        return {
            "transitions": workload.transitions,
            "rows": self.retimed(rows, {name: (name, workload) for name in rows if name in _TAKE_TURNS}),
            "failures": failures,
            "limits": {method: size_limit(workload, method) for method in methods},
            "plain_fill": self.worker.run("measure.plain_fill", workload),
        }


def _growth(run: Run, small: Workload, large: Workload, files: bool = False) -> dict[str, Any]:
    small = run.recorded(small)
    rows = {"small": run.measure("ours", small), "large": run.measure("ours", large, files)}
    return run.retimed(rows, {"small": ("ours", small), "large": ("ours", large)})


def peers(run: Run) -> Results:
    """every contender on masks, Atari, floats, Doom's screen, noise and vectors"""
    for workload in run.chosen(MAIN):
        yield workload.name, run.compare(workload, CONTENDERS, ["distinct", "gzip-9", "zstd-3", "solid"])


def rendered(run: Run) -> Results:
    """every contender on DeepMind Control, Procgen, Crafter and CarRacing"""
    for workload in run.chosen(RENDERED):
        yield workload.name, run.compare(workload, CONTENDERS, ["distinct", "png", "webp", "zstd-3"])


def untuned(run: Run) -> Results:
    """rendered games that no codec was tuned on"""
    for workload in run.chosen(UNTUNED):
        methods = ["png", "zstd-3"] if workload.header.dtype == "uint8" else ["zstd-3"]
        yield workload.name, run.compare(workload, _OURS_AND_STOCK, methods)


def other(run: Run) -> Results:
    """games, maps and policies outside the workloads"""
    for workload in run.chosen(OTHER):
        yield workload.name, run.compare(workload, _OURS_AND_STOCK, ["zstd-3"])


def laps(run: Run) -> Results:
    """refilling a rollout buffer of 4,096 envs"""
    if run.wants(CROWD.name):
        steps = max(CROWD.steps // run.shrink, 1)
        workload = replace(CROWD, steps=_LAPS * steps)
        run.worker.run("capture.capture", workload)
        names = run.entrants(_OURS_AND_STOCK)
        times = run.worker.run("refills.laps", [(CONTENDERS[name], workload) for name in names], steps)
        yield CROWD.name, dict(zip(names, times, strict=True))


def stall(run: Run) -> Results:
    """the longest add to a full buffer of ten million slots"""
    for workload in run.chosen([LOOPED]):
        args = workload, max(_STALL_SLOTS // run.shrink, 4 * workload.n_envs)
        names = run.entrants(["ours", "release"])
        yield workload.name, {name: run.worker.run("refills.stall", CONTENDERS[name], *args) for name in names}


def million(run: Run) -> Results:
    """a million Atari transitions, saved and loaded"""
    for large in run.chosen([MILLION]):
        yield large.name, _growth(run, LONG_GAME, large, files=True)


def tenfold(run: Run) -> Results:
    """ten times the masks and one Atari game"""
    for base in (MASKS, LONG_GAME):
        for large in run.chosen([replace(base, steps=10 * base.steps)]):
            yield large.name, _growth(run, base, large)


def priorities(run: Run) -> Results:
    """drawing and updating 256 priorities in a million, against cpprb"""

    def best(name: str, prioritized: bool) -> dict[str, float]:
        worker = run.peers_worker if CONTENDERS[name].is_peer else run.worker
        rows = [worker.run("priorities.measure", name, slots, prioritized) for _ in range(_PRIORITY_TURNS)]
        return min(rows, key=lambda row: row["seconds"])

    slots, entry = 1000 * max(_PRIORITY_THOUSANDS // run.shrink, 1), {}
    for name in run.entrants(["ours", "cpprb"]) if run.wants("vectors") else ():
        uniform, prioritized = best(name, False), best(name, True)
        slot_bytes = (prioritized["resident"] - uniform["resident"]) / slots
        entry[name] = {"uniform": uniform["seconds"], "prioritized": prioritized["seconds"], "slot_bytes": slot_bytes}
    if entry:
        yield "vectors", entry


def training(run: Run) -> Results:
    """whole PPO and DQN runs against stock SB3"""
    for name in filter(run.wants, TRAINING_TURNS):
        yield name, run.worker.run("training.train", name, max(TRAINING_TURNS[name] // run.shrink, 1))


def startup(run: Run) -> Results:
    """compile time, and the time to a first batch"""
    for workload in run.chosen([MASKS, ATARI["MsPacman"], RGB, *RENDERED[::3]]):
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (
                run.worker.run("startup.first_use", workload.first(2560), environment={"NUMBA_CACHE_DIR": folder})
                for _ in range(1 + _WARM_STARTS)
            )
        compiling = cold["whole"] - median(one["whole"] for one in warm)
        first_batch = median(one["first_batch"] for one in warm)
        yield workload.name, {"compile": compiling, "cold": cold["first_batch"], "warm": first_batch}


# The million comes before ten times the workload, which can then use the start of its recording.
SECTIONS: dict[str, Callable[[Run], Results]] = {
    section.__name__: section
    for section in (peers, rendered, untuned, other, laps, stall, million, tenfold, priorities, training, startup)
}
