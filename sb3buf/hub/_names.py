"""The agents and tasks that the hub knows. Every name that reaches a path is checked here."""

import numpy as np

from sb3buf.envs import SCENARIOS

#: The agents that ``train`` takes.
AGENTS: tuple[str, ...] = ("ppo", "dqn", "random")
#: The scenarios for which runs are shipped.
TASKS: tuple[str, ...] = ("basic", "defend_the_center", "health_gathering")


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
