"""How kernels are compiled."""

import sys
from collections.abc import Callable
from typing import Any

import numba

if sys.byteorder != "little":
    raise ImportError("sb3buf's kernels and file format need a little-endian machine")

# Kernels allocate nothing, so reference counting (_nrt) would only cost time.
_njit: Any = numba.njit  # its annotations leave out some of these options
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, on first use, and cache it on disk where that is possible."""
    # numba's cache does not tell checked code from unchecked code.
    cache = not getattr(numba.config, "BOUNDSCHECK", False)
    try:
        return _njit(cache=cache, **_OPTIONS)(function)
    except RuntimeError:  # no cache folder is writable
        return _njit(**_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, into its callers."""
    return _njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
