"""The agents and tasks that the hub knows, and where their files lie. Every name that reaches a path is checked."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sb3buf.envs import SCENARIOS

#: The agents that ``train`` takes.
AGENTS: tuple[str, ...] = ("ppo", "dqn", "random")
#: The scenarios for which runs are shipped.
TASKS: tuple[str, ...] = ("basic", "defend_the_center", "health_gathering")

Folder: TypeAlias = str | os.PathLike[str] | None

FORMAT = 1
_RECORD_KEYS = ("agent", "task", "seed", "steps", "returns", "curves")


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


def whole_number(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def data_folder(folder: Folder = None) -> Path:
    """The folder of the shipped data, inside an installed wheel or in a checkout; or else ``folder``, as a path."""
    if folder is None:
        here = Path(__file__).resolve().parent
        path = here / "_data" if (here / "_data").is_dir() else here.parents[1] / "data"
    else:
        path = Path(folder).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {path}")
    return path


def record_path(root: Path, agent: str, env_id: str, seed: int) -> Path:
    return root / "runs" / agent_name(agent) / task_name(env_id) / f"seed{whole_number('seed', seed, 0)}.json"


def weights_path(record: Path) -> Path:
    return record.with_suffix(".safetensors")


def recording_path(root: Path, name: str) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f"a recording's name holds only letters, digits, '_' and '-', unlike {name!r}")
    return root / "recordings" / f"{name}.sb3buf"


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict) or "format" not in record:
        raise ValueError(f"{path} is not the record of an sb3buf run")
    if record["format"] != FORMAT:
        raise ValueError(f"{path} has format {record['format']!r}, and this sb3buf reads format {FORMAT}")
    if missing := [key for key in _RECORD_KEYS if key not in record]:
        raise ValueError(f"{path} lacks {', '.join(missing)}")
    return record
