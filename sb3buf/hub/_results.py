"""Scores and learning curves, gathered from the runs in a folder."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3buf.hub._catalogue import AGENTS, Folder, data_folder, read_record, task_name


class Curve(NamedTuple):
    """Mean episode returns in the course of training."""

    steps: np.ndarray  #: The env steps at each point.
    returns: np.ndarray  #: An array of (runs, points), in the order of the seeds.


def load_scores(folder: Folder = None, tasks: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """For each agent, its final scores as an array (runs, tasks), which is what rliable takes.

    The columns follow ``tasks``: by default, all the folder's tasks in alphabetical order.
    """
    records = _records(folder)
    if isinstance(tasks, str) or (tasks is not None and not tasks):
        raise ValueError(f"tasks must be a list of at least one task, not {tasks!r}")
    held = sorted({task for by_task in records.values() for task in by_task})
    columns = [task_name(task) for task in tasks or held]
    if missing := [task for task in columns if task not in held]:
        raise ValueError(f"there are no runs on {', '.join(missing)}, only on {', '.join(held)}")
    scores = {}
    for agent, by_task in records.items():
        counts = {task: len(by_task.get(task, ())) for task in columns}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"{agent} needs as many runs on each task to make an array, and has {counts}; "
                "train the others, or choose with tasks=[...]"
            )
        if any(counts.values()):
            scores[agent] = np.array([[np.mean(r["returns"]) for r in by_task[task]] for task in columns]).T
    return scores


def load_curves(folder: Folder = None) -> dict[str, dict[str, dict[str, Curve]]]:
    """``curves[agent]["train" | "eval"][task]``, for the agents that learn."""
    return {
        agent: {kind: {task: _stack(runs, kind) for task, runs in by_task.items()} for kind in ("train", "eval")}
        for agent, by_task in _records(folder).items()
        if agent != "random"
    }


def _stack(runs: list[dict[str, Any]], kind: str) -> Curve:
    curves = [run["curves"][kind] for run in runs]
    if any(curve["steps"] != curves[0]["steps"] for curve in curves):
        lengths = {run["seed"]: run["steps"] for run in runs}
        raise ValueError(
            f"the curves of {runs[0]['agent']} on {runs[0]['task']} do not line up; steps by seed: {lengths}"
        )
    return Curve(np.array(curves[0]["steps"]), np.array([curve["returns"] for curve in curves], float))


def _records(folder: Folder) -> dict[str, dict[str, list[dict[str, Any]]]]:
    """``records[agent][task]``, in the order of the seeds."""
    root = data_folder(folder)
    records: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for agent in AGENTS:
        paths = [p for p in root.glob(f"runs/{agent}/*/*.json") if re.fullmatch(r"seed\d+", p.stem)]
        for path in sorted(paths, key=lambda p: (p.parent.name, int(p.stem.removeprefix("seed")))):
            records.setdefault(agent, {}).setdefault(path.parent.name, []).append(read_record(path))
    if not records:
        raise FileNotFoundError(f"{root} holds no runs; train(..., folder=...) saves them there")
    return records
