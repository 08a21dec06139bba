"""Doom masks, Atari and the measured workloads. Importing this registers ``sb3buf/<scenario>-v0``."""

from typing import TYPE_CHECKING, Any

import gymnasium

from sb3buf.envs._atari import make_atari
from sb3buf.envs._classes import CLASS_NAMES
from sb3buf.envs._doom import DoomEnv, DoomView
from sb3buf.envs._scenarios import SCENARIOS
from sb3buf.envs._workloads import ATARI_GAMES, Workload, workload
from sb3buf.envs.play import Transition

if TYPE_CHECKING:
    from sb3buf.envs._network import MaskCNN

__all__ = [
    "ATARI_GAMES",
    "CLASS_NAMES",
    "SCENARIOS",
    "DoomEnv",
    "DoomView",
    "MaskCNN",
    "Transition",
    "Workload",
    "make_atari",
    "workload",
]

for _scenario in SCENARIOS:
    gymnasium.register(f"sb3buf/{_scenario}-v0", "sb3buf.envs:DoomEnv", kwargs={"scenario": _scenario})


def __getattr__(name: str) -> Any:
    if name == "MaskCNN":  # loads torch, which a process that only plays does not need
        from sb3buf.envs._network import MaskCNN

        return MaskCNN
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
