"""The decorators that compile kernels, and the types of what kernels take."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from sb3buf._kernels.cache import KernelCache

if sys.byteorder != "little":
    raise ImportError("sb3buf's kernels and file format need a little-endian machine")

Bytes: TypeAlias = NDArray[np.uint8]  # flat and contiguous, unless a docstring says otherwise
Table: TypeAlias = NDArray[np.int64]  # its columns have names, as in tables.py
Address: TypeAlias = int  # of a byte in this process's memory
Function: TypeAlias = Callable[..., Any]

# numba's annotations leave out some of these options. Kernels allocate nothing, so counting references (_nrt) would
# only cost time.
_njit: Function = numba.njit
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk where that is possible."""
    dispatcher = _njit(function, **_OPTIONS)
    if dispatcher is function:
        return _refuse_to_run
    with suppress(OSError, TypeError):  # without its source, nothing tells whether cached code is current
        dispatcher._cache = KernelCache(function)  # noqa: SLF001
    return dispatcher


def compiled_address(function: Any, types: tuple) -> Address:
    """Where another kernel can call a kernel with arguments of these types."""
    if function is _refuse_to_run:
        function()
    function.compile(types)
    compiled = function.overloads[types]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def _refuse_to_run(*arguments: object) -> NoReturn:
    raise RuntimeError(
        "sb3buf cannot run its kernels while NUMBA_DISABLE_JIT is set: they use machine operations that exist only "
        "when compiled. Unset that variable"
    )


# A helper is a function that only kernels call. It is compiled once, and becomes part of each caller. njit would
# compile it anew for each constant that it is given.
helper: Function = register_jitable(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)

# A macro is a helper that returns a view of an array, which numba allows only where it pastes the source in.
macro: Function = _njit(inline="always", **_OPTIONS)
