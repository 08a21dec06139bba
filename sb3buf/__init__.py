"""Lossless compressed buffers for Stable-Baselines3.

Importing this loads neither torch nor SB3; naming one of the SB3 buffers does.
"""

from typing import TYPE_CHECKING, Any

from sb3buf import buffers as _buffers
from sb3buf import codecs
from sb3buf.codecs.casting import find_smallest_dtype
from sb3buf.estimates import Estimate, estimate
from sb3buf.files import load, save
from sb3buf.storage import CompressedArray, FormatError, MemoryLimitError, find_buffer_dtypes
from sb3buf.storage.warmup import init_jit

if TYPE_CHECKING:
    from sb3buf.buffers import *  # noqa: F403

__version__ = "0.3.0"
__all__ = [
    "CompressedArray",
    "Estimate",
    "FormatError",
    "MemoryLimitError",
    "codecs",
    "estimate",
    "find_buffer_dtypes",
    "find_smallest_dtype",
    "init_jit",
    "load",
    "save",
]
__all__ += _buffers.__all__  # type: ignore[attr-defined]  # declaring it in the stub would hide the names


def __getattr__(name: str) -> Any:
    if name in __all__ or name in _buffers._LAZY:
        return getattr(_buffers, name)
    raise AttributeError(f"module 'sb3buf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
