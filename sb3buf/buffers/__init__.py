"""Buffers for SB3 and for your own loops. Each is imported when first named, as most of them load torch."""

import importlib
from typing import TYPE_CHECKING, Any

from sb3buf.storage.report import MemoryReport

if TYPE_CHECKING:
    from sb3buf.buffers.recording import VectorRecorder
    from sb3buf.buffers.sb3.algorithms import compressed
    from sb3buf.buffers.sb3.callback import MemoryCallback
    from sb3buf.buffers.sb3.compress import compress
    from sb3buf.buffers.sb3.dqn import PrioritizedDQN
    from sb3buf.buffers.sb3.filling import fill_replay
    from sb3buf.buffers.sb3.her import CompressedHerReplayBuffer
    from sb3buf.buffers.sb3.prioritized import CompressedPrioritizedDictReplayBuffer, CompressedPrioritizedReplayBuffer
    from sb3buf.buffers.sb3.recorder import VecRecorder
    from sb3buf.buffers.sb3.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
    from sb3buf.buffers.sb3.rollout import CompressedDictRolloutBuffer, CompressedRolloutBuffer
    from sb3buf.buffers.spaces import space_from_example
    from sb3buf.buffers.trajectory import TrajectoryBuffer

_NAMES = {
    "recording": ["VectorRecorder"],
    "sb3.algorithms": ["compressed"],
    "sb3.callback": ["MemoryCallback"],
    "sb3.compress": ["compress"],
    "sb3.contrib": [f"Compressed{a}{b}RolloutBuffer" for a in ("Maskable", "Recurrent") for b in ("", "Dict")],
    "sb3.dqn": ["PrioritizedDQN"],
    "sb3.filling": ["fill_replay"],
    "sb3.her": ["CompressedHerReplayBuffer"],
    "sb3.prioritized": ["CompressedPrioritizedReplayBuffer", "CompressedPrioritizedDictReplayBuffer"],
    "sb3.recorder": ["VecRecorder"],
    "sb3.replay": ["CompressedReplayBuffer", "CompressedDictReplayBuffer"],
    "sb3.rollout": ["CompressedRolloutBuffer", "CompressedDictRolloutBuffer"],
    "spaces": ["space_from_example"],
    "trajectory": ["TrajectoryBuffer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

# Without the sb3-contrib buffers, so that `import *` works where that package is missing.
__all__ = [
    "CompressedDictReplayBuffer",
    "CompressedDictRolloutBuffer",
    "CompressedHerReplayBuffer",
    "CompressedPrioritizedDictReplayBuffer",
    "CompressedPrioritizedReplayBuffer",
    "CompressedReplayBuffer",
    "CompressedRolloutBuffer",
    "MemoryCallback",
    "MemoryReport",
    "PrioritizedDQN",
    "TrajectoryBuffer",
    "VecRecorder",
    "VectorRecorder",
    "compress",
    "compressed",
    "fill_replay",
    "space_from_example",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
