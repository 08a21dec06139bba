"""The benchmark's sections. Each yields its results one workload at a time."""

import math
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from statistics import median
from typing import Any

from benchmarks import workloads
from benchmarks.contenders import CONTENDERS, REVISION
from benchmarks.installs import venv_python
from benchmarks.limits import size_limit
from benchmarks.markdown import Row
from benchmarks.tables import Comparison
from benchmarks.worker import JobError, Worker
from benchmarks.workloads import ATARI, CROWD, LONG_GAME, MASKS, RENDERED, RGB, Workload

Results = Iterator[tuple[str, Comparison | list[Row]]]

TRAINING_TURNS = {"ppo-masks": 10, "dqn-atari": 40}
_WARM_STARTS = 3
_NEVER_CUT = {("extra-zstd", RGB.name), *(("cpprb", game) for game in ATARI)}  # our closest rivals there
_TAKE_TURNS = "ours", "ours-1", REVISION, "stock"
_OURS_AND_STOCK = "ours", REVISION, "stock"
_SIZES = "resident", "resident_sampled", "reported"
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

    def chosen(self, *offered: Workload) -> Iterator[Workload]:
        return (self.recorded(workload) for workload in offered if self.wants(workload.name))

    def entrants(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in CONTENDERS and (not self.only or name in self.only)]

    def worker_for(self, name: str) -> Worker:
        return self.peers_worker if CONTENDERS[name].is_peer else self.worker

    def measure(self, name: str, workload: Workload, files: bool = False) -> dict[str, Any]:
        """What ``measure.measure`` gives, with sizes for one transition, and ``cut`` if it held only some of them."""
        contender, patience = CONTENDERS[name], math.inf if (name, workload.name) in _NEVER_CUT else self.patience
        args = contender, workload, self.device, patience, files
        row = self.worker_for(name).run("measure.measure", *args, environment=contender.environment)
        if contender.is_ours and row["exact"] < 1:
            raise RuntimeError(f"{contender.label} returned wrong observations for {workload}")
        sizes = {key: row[key] / row["transitions"] for key in _SIZES if key in row}
        return row | sizes | {"cut": row["transitions"] < workload.transitions}

    def retime(self, *entrants: tuple[str, Workload, dict[str, Any]]) -> None:
        """Give each one's row the times from taking turns."""
        times = self.worker.run("turns.times", [(CONTENDERS[name], it) for name, it, _ in entrants], self.device)
        for (_, _, row), time in zip(entrants, times, strict=True):
            row |= time

    def compare(self, workload: Workload, names: Iterable[str], methods: Iterable[str]) -> Comparison:
        names = [name for name in self.entrants(names) if not (workload.rollout and CONTENDERS[name].replay_only)]
        rows, failures = {}, {}
        for name in names:
            try:
                rows[name] = self.measure(name, workload)
            except JobError as error:
                if not CONTENDERS[name].is_peer:
                    raise
                failures[name] = error.summary
        self.retime(*((name, workload, row) for name, row in rows.items() if name in _TAKE_TURNS))
        return {
            "rows": rows,
            "failures": failures,
            "limits": {method: float(size_limit(workload, method)) for method in methods},
            "plain_fill": self.worker.run("measure.plain_fill", workload),
        }


def peers(run: Run) -> Results:
    """every contender on masks, Atari, floats, Doom's screen, noise and vectors"""
    for workload in run.chosen(*workloads.MAIN):
        yield workload.name, run.compare(workload, CONTENDERS, ["zstd-3", "solid"])


def rendered(run: Run) -> Results:
    """every contender on DeepMind Control, Procgen, Crafter and CarRacing"""
    for workload in run.chosen(*RENDERED):
        yield workload.name, run.compare(workload, CONTENDERS, ["png", "zstd-3"])


def untuned(run: Run) -> Results:
    """rendered games that no codec was tuned on"""
    for workload in run.chosen(*workloads.UNTUNED):
        methods = ["png", "zstd-3"] if workload.header.dtype == "uint8" else ["zstd-3"]
        yield workload.name, run.compare(workload, _OURS_AND_STOCK, methods)


def other(run: Run) -> Results:
    """games, maps and policies outside the workloads"""
    for workload in run.chosen(*workloads.OTHER):
        yield workload.name, run.compare(workload, _OURS_AND_STOCK, ["zstd-3"])


def waiting(run: Run) -> Results:
    """a learner's wait for each minibatch of Doom's screen"""
    for workload in run.chosen(RGB):
        contenders = [CONTENDERS[name] for name in run.entrants(["ours", "ours-1", "stock"])]
        yield workload.name, run.worker.run("waiting.measure", contenders, workload)


def laps(run: Run) -> Results:
    """refilling a rollout buffer of 4,096 envs"""
    if run.wants(CROWD.name):
        steps = max(CROWD.steps // run.shrink, 1)
        workload = replace(CROWD, steps=_LAPS * steps)
        run.worker.run("capture.capture", workload)
        names = run.entrants(_OURS_AND_STOCK)
        times = run.worker.run("refills.laps", [(CONTENDERS[name], workload) for name in names], steps)
        heads = ["Contender", *(f"Lap {lap + 1}, µs" for lap in range(_LAPS))]
        rows = ([CONTENDERS[name].label, *seconds] for name, seconds in zip(names, times, strict=True))
        yield CROWD.name, [dict(zip(heads, row, strict=True)) for row in rows]


def stall(run: Run) -> Results:
    """the longest add to a full buffer of ten million slots"""
    for workload in run.chosen(workloads.LOOPED):
        args, names = (workload, max(_STALL_SLOTS // run.shrink, 4 * workload.n_envs)), run.entrants(["ours", REVISION])
        yield workload.name, [run.worker.run("refills.stall", CONTENDERS[name], *args) for name in names]


def calls(run: Run) -> Results:
    """n-step batches, windows, one item, fill_replay, update, and the longest add"""
    [crafter] = (game for game in RENDERED if game.name.startswith("crafter"))
    if run.wants(crafter.name):
        args = list(map(run.recorded, ATARI.values())), run.recorded(crafter), run.recorded(MASKS)
        for name in run.entrants(["ours", REVISION]):
            yield name, run.worker.run("calls.measure", CONTENDERS[name], *args)


def million(run: Run) -> Results:
    """ten times the masks, and a million Atari transitions, saved and loaded"""
    for tenfold in run.chosen(replace(MASKS, steps=10 * MASKS.steps)):
        yield tenfold.name, [_growth(run, run.recorded(MASKS), tenfold)]
    for large in run.chosen(workloads.MILLION):
        yield large.name, [_growth(run, run.recorded(LONG_GAME), large)]


def _growth(run: Run, small: Workload, large: Workload) -> Row:
    short = run.measure("ours", small)
    long = run.measure("ours", large, files=not large.rollout)
    run.retime(("ours", small, short), ("ours", large, long))
    files = long.get("files", dict.fromkeys(["Load, s", "Save, s"]))
    return {
        "Data": large.name,
        "Steps": long["transitions"],
        "Frames, MB": long["reported"] * large.transitions,
        "Batches, MB": float(long["batch_bytes"]),
        "Process, MB": long["resident_sampled"] * large.transitions,
        "Size of a step ÷ short": long["reported"] / short["reported"],
        "Speed at 256 ÷ short": short["sample"]["256"] / long["sample"]["256"],
        **files,
    }


def priorities(run: Run) -> Results:
    """drawing and updating 256 priorities in a million, against cpprb"""

    def best(name: str, prioritized: bool) -> dict[str, float]:
        job = "priorities.measure", name, slots, prioritized
        return min((run.worker_for(name).run(*job) for _ in range(_PRIORITY_TURNS)), key=lambda row: row["seconds"])

    def row(name: str) -> Row:
        uniform, prioritized = best(name, False), best(name, True)
        return {
            "Contender": CONTENDERS[name].label,
            "Uniform batch, µs": uniform["seconds"],
            "Prioritized batch and update, µs": prioritized["seconds"],
            "Priorities, B a slot": (prioritized["resident"] - uniform["resident"]) / slots,
        }

    slots = 1000 * max(_PRIORITY_THOUSANDS // run.shrink, 1)
    if run.wants("vectors"):
        yield "vectors", list(map(row, run.entrants(["ours", "cpprb"])))


def training(run: Run) -> Results:
    """whole PPO and DQN runs against stock SB3"""
    for name in filter(run.wants, TRAINING_TURNS):
        yield name, [run.worker.run("training.train", name, max(TRAINING_TURNS[name] // run.shrink, 1))]


def startup(run: Run) -> Results:
    """compile time, and the time to a first batch"""
    for workload in run.chosen(MASKS, ATARI["MsPacman"], RGB, *RENDERED[::3]):
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (
                run.worker.run("measure.first_use", workload.first(2560), environment={"NUMBA_CACHE_DIR": folder})
                for _ in range(1 + _WARM_STARTS)
            )
        row = {
            "Data": workload.name,
            "Compiling, s": cold["whole"] - median(one["whole"] for one in warm),
            "First batch, empty cache, s": cold["first_batch"],
            "First batch, warm cache, s": median(one["first_batch"] for one in warm),
        }
        yield workload.name, [row]


SECTIONS: dict[str, Callable[[Run], Results]] = {
    section.__name__: section
    for section in (
        peers,
        rendered,
        untuned,
        other,
        waiting,
        laps,
        stall,
        calls,
        million,
        priorities,
        training,
        startup,
    )
}

# These sections have no contenders to choose. Each has a module, in which a function of its name gives the rows, and a
# line for the help.
APART = {
    "views": ("views", "Doom's screen, mask and depth in one array, against the keys of a Dict"),
    "windows": ("windows", "drawing windows by priority from a million steps, against drawing them evenly"),
    "cliffwalk": ("cliffwalk", "updates that the Blind Cliffwalk needs, with and without priorities"),
    "disk": ("disk", "buffers in a directory, and snapshots; needs 20 GB free under .bench_cache"),
    "datasets": ("datasets", "behaviour cloning's samples a second, against HDF5, zarr, PNG and video"),
    "actors": ("distributed", "RayVecEnv's traffic and speed"),
    "remote": ("distributed", "PPO on a Doom that plays in another process"),
    "rllib": ("distributed", "the size of RLlib's episode buffer and of ours"),
    "gpu": ("gpu", "batches on a GPU, from stock SB3 and from both decoders"),
}


def run_apart(section: str, shrink: int) -> Results:
    """A process of its own keeps one section's libraries and allocator settings from the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        yield section, process.submit(_rows_of, section, shrink).result()


def _rows_of(section: str, shrink: int) -> list[Row]:
    module, _ = APART[section]
    return list(resolve_name(f"benchmarks.{module}:{section}")(shrink))
