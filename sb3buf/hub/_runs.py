"""The saved runs: where their files lie, and the scores and learning curves that they add up to.

A run's *summary* is the JSON file ``runs/<agent>/<task>/seed<n>.json``. If the agent saw more or other than the mask,
it lies one folder further down, such as ``rgb+mask``. Every name that reaches a path is checked.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3buf.envs import SCENARIOS
from sb3buf.envs.views import Views, view_names
from sb3buf.storage.inputs import check_count

#: The agents that ``train`` takes.
AGENTS: tuple[str, ...] = ("ppo", "dqn", "random")
#: The scenarios for which runs are shipped.
TASKS: tuple[str, ...] = ("basic", "defend_the_center", "health_gathering")
FORMAT = 1

Folder = str | os.PathLike[str] | None
Summary = dict[str, Any]


class Curve(NamedTuple):
    """Mean episode returns in the course of training."""

    steps: np.ndarray  #: The env steps at each point.
    returns: np.ndarray  #: An array of (runs, points), in the order of the seeds.


def agent_name(agent: str) -> str:
    name = str(agent).lower()
    if name not in AGENTS:
        raise ValueError(f"unknown agent {agent!r}; choose from {', '.join(AGENTS)}")
    return name


def task_name(env_id: str) -> str:
    """The scenario that ``"basic"`` or ``"sb3buf/basic-v0"`` names."""
    name = str(env_id).removeprefix("sb3buf/").removesuffix("-v0")
    if name not in SCENARIOS:
        raise ValueError(f"unknown env_id {env_id!r}; choose from {', '.join(SCENARIOS)}")
    return name


def data_folder(folder: Folder = None) -> Path:
    """The folder of the shipped data, inside an installed wheel or in a checkout; or else ``folder``, as a path."""
    if folder is None:
        here = Path(__file__).resolve().parent
        folder = here / "_data"
        if not folder.is_dir():
            folder = here.parents[1] / "data"
    path = folder_path(folder)
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {path}")
    return path


def folder_path(folder: str | os.PathLike[str]) -> Path:
    if folder == "":  # as from an unset shell variable
        raise ValueError("folder must be the path of a folder, and is empty; '.' is the current one")
    return Path(folder).expanduser()


def summary_path(root: Path, agent: str, env_id: str, seed: int, observation: Views) -> Path:
    """Where a run's summary lies. Its weights have the same path, with the suffix ``.safetensors``."""
    check_count(seed, "seed", least=0)
    return Path(root, "runs", agent_name(agent), task_name(env_id), _subfolder(observation), f"seed{seed:d}.json")


def _subfolder(observation: Views) -> str:
    name = "+".join(view_names(observation))
    return "" if name == "mask" else name


def read_summary(path: Path) -> Summary:
    try:
        summary = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(summary, dict) or "format" not in summary:
        raise ValueError(f"{path} is not the record of an sb3buf run")
    if summary["format"] != FORMAT:
        raise ValueError(f"{path} has format {summary['format']!r}, and this sb3buf reads format {FORMAT}")
    return summary


def load_scores(
    folder: Folder = None, tasks: Sequence[str] | None = None, observation: Views = "mask"
) -> dict[str, np.ndarray]:
    """For each agent, its final scores as an array (runs, tasks), which is what rliable takes.

    The columns follow ``tasks``: by default, all the folder's tasks in alphabetical order.
    """
    runs = _read_runs(folder, observation)
    held = sorted(set().union(*runs.values()))
    if tasks is None:
        tasks = held
    if isinstance(tasks, str) or not tasks:
        raise ValueError(f"tasks must be a list of at least one task, not {tasks!r}")
    tasks = [task_name(task) for task in tasks]
    for task in tasks:
        if task not in held:
            raise ValueError(f"there are no runs on {task}, only on {', '.join(held)}")

    scores = {}
    for agent, runs_by_task in runs.items():
        columns = []
        for task in tasks:
            columns.append([np.mean(run["returns"]) for run in runs_by_task.get(task, [])])
        counts = [len(column) for column in columns]
        if len(set(counts)) > 1:
            raise ValueError(
                f"{agent} needs as many runs on each task to make an array, and has {counts} on {tasks}; "
                "train the others, or choose with tasks=[...]"
            )
        if any(counts):
            scores[agent] = np.transpose(columns)
    return scores


def load_curves(folder: Folder = None, observation: Views = "mask") -> dict[str, dict[str, dict[str, Curve]]]:
    """``curves[agent]["train" | "eval"][task]``, for the agents that learn from this ``observation``."""
    curves = {}
    for agent, runs_by_task in _read_runs(folder, observation).items():
        if agent != "random":
            curves[agent] = {kind: _stack_curves(runs_by_task, kind) for kind in ("train", "eval")}
    return curves


def _stack_curves(runs_by_task: dict[str, list[Summary]], kind: str) -> dict[str, Curve]:
    """For each task, a curve with a row for each of its runs."""
    stacked = {}
    for task, runs in runs_by_task.items():
        curves = [run["curves"][kind] for run in runs]
        steps = curves[0]["steps"]
        if any(curve["steps"] != steps for curve in curves):
            lengths = {run["seed"]: run["steps"] for run in runs}
            raise ValueError(f"the curves of {runs[0]['agent']} on {task} do not line up; steps by seed: {lengths}")
        returns = np.array([curve["returns"] for curve in curves], float)
        stacked[task] = Curve(np.array(steps), returns)
    return stacked


def _read_runs(folder: Folder, observation: Views) -> dict[str, dict[str, list[Summary]]]:
    """``runs[agent][task]``, with the tasks in alphabetical order and each task's runs in the order of their seeds."""
    root = data_folder(folder)
    runs: dict[str, dict[str, list[Summary]]] = {}
    for agent in AGENTS:
        for task in sorted(root.glob(f"runs/{agent}/*")):
            paths = (task / _subfolder(observation)).glob("*.json")
            summaries = [read_summary(path) for path in paths if re.fullmatch(r"seed\d+", path.stem)]
            if summaries:
                runs.setdefault(agent, {})[task.name] = sorted(summaries, key=lambda run: run["seed"])
    if not runs:
        raise FileNotFoundError(
            f"{root} holds no runs that observe {observation!r}; train(..., folder=...) saves them there"
        )
    return runs
