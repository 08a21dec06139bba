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
from benchmarks.limits import METHODS, size_limit
from benchmarks.peers_venv import peers_python
from benchmarks.worker import JobError, Worker
from benchmarks.workloads import ATARI, FEWEST_STEPS, LONG_GAME, MAIN, MASKS, MILLION, OTHER, RGB, Workload

Results = Iterator[tuple[str, dict[str, Any]]]

TRAINING_STEPS = {"ppo-masks": 2048, "dqn-atari": 2048}
_TRAINING_PAIRS = 3
_WARM_STARTS = 3
_NEVER_CUT = {("extra-zstd", RGB.name), *(("cpprb", game) for game in ATARI)}  # targets are set against these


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
        return self.resources.enter_context(closing(Worker(peers_python(), "benchmarks.peers")))

    def wants(self, name: str) -> bool:
        return not self.workloads or name in self.workloads

    def recorded(self, workload: Workload) -> Workload:
        workload = workload.first(max(workload.steps // self.shrink, FEWEST_STEPS))
        if not workload.path.exists():
            self.worker.run("capture.capture", workload)
        return workload

    def chosen(self, workloads: Iterable[Workload]) -> Iterator[Workload]:
        return (self.recorded(workload) for workload in workloads if self.wants(workload.name))

    def measure(self, name: str, workload: Workload, files: bool = False) -> dict[str, Any]:
        contender = CONTENDERS[name]
        worker = self.peers_worker if contender.is_peer else self.worker
        patience = math.inf if (name, workload.name) in _NEVER_CUT else self.patience
        args = contender, workload, self.device, patience, files
        row = worker.run("measure.measure", *args, environment=contender.environment)
        if contender.adapter == "adapters.Ours" and row["exact"] < 1:
            raise RuntimeError(f"{contender.label} returned wrong observations for {workload}")
        return row

    def compare(self, workload: Workload, names: Iterable[str], methods: Iterable[str]) -> dict[str, Any]:
        names = [name for name in names if not self.only or name in self.only]
        names = [name for name in names if not (workload.rollout and CONTENDERS[name].replay_only)]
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
            "rows": rows,
            "failures": failures,
            "limits": {method: size_limit(workload, method) for method in methods},
            "plain_fill": self.worker.run("measure.plain_fill", workload),
        }


def peers(run: Run) -> Results:
    """every contender on every workload"""
    for workload in run.chosen(MAIN):
        yield workload.name, run.compare(workload, CONTENDERS, METHODS)


def other(run: Run) -> Results:
    """games, maps and policies outside the workloads"""
    for workload in run.chosen(OTHER):
        yield workload.name, run.compare(workload, ["ours", "stock"], ["zstd-3"])


def million(run: Run) -> Results:
    """a million Atari transitions, saved and loaded"""
    for large in run.chosen([MILLION]):
        small = run.measure("ours", run.recorded(LONG_GAME))
        yield large.name, {"small": small, "large": run.measure("ours", large, files=True)}


def tenfold(run: Run) -> Results:
    """ten times the masks and one Atari game"""
    for base in (MASKS, LONG_GAME):
        for large in run.chosen([replace(base, steps=10 * base.steps)]):
            yield large.name, {"small": run.measure("ours", run.recorded(base)), "large": run.measure("ours", large)}


def training(run: Run) -> Results:
    """whole PPO and DQN runs against stock SB3"""
    for name in filter(run.wants, TRAINING_STEPS):
        runs: dict[str, list[Any]] = {"stock": [], "ours": []}
        steps = max(TRAINING_STEPS[name] // run.shrink, 1)
        for pair in range(_TRAINING_PAIRS):
            for side in sorted(runs, reverse=bool(pair % 2)):  # so that a drift in speed favours neither
                runs[side].append(run.worker.run("training.train", name, side == "ours", steps))
        speeds = {side: [one["steps_per_second"] for one in runs[side]] for side in runs}
        yield name, {**speeds, "same_weights": len({one["weights"] for side in runs for one in runs[side]}) == 1}


def startup(run: Run) -> Results:
    """compile time, and the time to a first batch"""
    for workload in run.chosen([MASKS, ATARI["MsPacman"], RGB]):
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
    section.__name__: section for section in (peers, other, million, tenfold, training, startup)
}
