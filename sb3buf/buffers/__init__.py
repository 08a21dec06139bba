"""Buffers for SB3 and for your own loops. Each is imported when first named, as most of them load torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3buf.buffers._callback import MemoryCallback
    from sb3buf.buffers._compress import compress
    from sb3buf.buffers._her import CompressedHerReplayBuffer
    from sb3buf.buffers._recorder import VecRecorder
    from sb3buf.buffers._replay import CompressedDictReplayBuffer, CompressedReplayBuffer
    from sb3buf.buffers._report import MemoryReport
    from sb3buf.buffers._rollout import CompressedDictRolloutBuffer, CompressedRolloutBuffer
    from sb3buf.buffers._spaces import space_from_example
    from sb3buf.buffers._trajectory import TrajectoryBuffer

_MODULES = {
    "CompressedDictReplayBuffer": "_replay",
    "CompressedDictRolloutBuffer": "_rollout",
    "CompressedHerReplayBuffer": "_her",
    "CompressedMaskableDictRolloutBuffer": "_contrib",
    "CompressedMaskableRolloutBuffer": "_contrib",
    "CompressedRecurrentDictRolloutBuffer": "_contrib",
    "CompressedRecurrentRolloutBuffer": "_contrib",
    "CompressedReplayBuffer": "_replay",
    "CompressedRolloutBuffer": "_rollout",
    "MemoryCallback": "_callback",
    "MemoryReport": "_report",
    "TrajectoryBuffer": "_trajectory",
    "VecRecorder": "_recorder",
    "compress": "_compress",
    "space_from_example": "_spaces",
}

# Without the sb3-contrib buffers, so that `import *` works where that package is missing.
__all__ = [
    "CompressedDictReplayBuffer",
    "CompressedDictRolloutBuffer",
    "CompressedHerReplayBuffer",
    "CompressedReplayBuffer",
    "CompressedRolloutBuffer",
    "MemoryCallback",
    "MemoryReport",
    "TrajectoryBuffer",
    "VecRecorder",
    "compress",
    "space_from_example",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
