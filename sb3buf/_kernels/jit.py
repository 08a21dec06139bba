"""How kernels are compiled."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import numba
from numba.extending import register_jitable

from sb3buf._kernels.cache import KernelCache

if sys.byteorder != "little":
    raise ImportError("sb3buf's kernels and file format need a little-endian machine")

# Kernels allocate nothing, so reference counting (_nrt) would only cost time.
_njit: Any = numba.njit  # its annotations leave out some of these options
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _unavailable(function: Callable[..., Any]) -> Any:
    @wraps(function)
    def refuse(*arguments: Any) -> None:
        raise RuntimeError(
            f"sb3buf cannot run its kernel {function.__name__} while NUMBA_DISABLE_JIT is set: kernels use machine "
            "operations that exist only when compiled. Unset that variable"
        )

    return refuse


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, on first use, and cache it on disk where that is possible."""
    if getattr(numba.config, "DISABLE_JIT", False):
        return _unavailable(function)
    dispatcher = _njit(**_OPTIONS)(function)
    with suppress(OSError):  # without its source, nothing tells whether cached code is current
        dispatcher._cache = KernelCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, into its callers. njit would compile it anew for each constant."""
    return register_jitable(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def macro(function: Callable[..., Any]) -> Any:
    """The same for one that returns a view, which numba allows only where it pastes the source in."""
    return _njit(inline="always", **_OPTIONS)(function)
