"""How kernels are compiled."""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

if sys.byteorder != "little":
    raise ImportError("sb3buf's kernels and file format need a little-endian machine")

# Kernels allocate nothing, so reference counting (_nrt) would only cost time.
_njit: Any = numba.njit  # its annotations leave out some of these options
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_NEWEST_TESTED = (0, 68)  # _load_quickly reaches into numba, so later versions load in their own way
_SHARED_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def _load_quickly(cache: Any, signature: Any, target_context: Any) -> Any:
    """Load a cached kernel without first starting the compiler, which takes most of a second and imports SciPy.

    Kernels call nothing that the compiler's start provides, and a compilation starts it anyway.
    """
    with cache._guard_against_spurious_io_errors():
        return cache._load_overload(signature, target_context)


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
    # numba watches only a kernel's own file, and names its cache after the function.
    function.__qualname__ += f"_{_SHARED_SOURCES:08x}"
    dispatcher = _njit(**_OPTIONS)(function)
    if not getattr(numba.config, "BOUNDSCHECK", False):  # numba's cache does not tell checked code from unchecked
        with suppress(RuntimeError):  # no cache folder is writable
            dispatcher.enable_caching()
            if numba.version_info.short <= _NEWEST_TESTED:
                dispatcher._cache.load_overload = partial(_load_quickly, dispatcher._cache)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, into its callers. njit would compile it anew for each constant."""
    return register_jitable(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def macro(function: Callable[..., Any]) -> Any:
    """The same for one that returns a view, which numba allows only where it pastes the source in."""
    return _njit(inline="always", **_OPTIONS)(function)
