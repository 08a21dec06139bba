"""Compiling and launching kernels, on a device or in numba's simulator.

A kernel's arguments are all integers, and it reaches torch's memory by address. So a launch converts no arrays.
"""

from collections.abc import Callable
from ctypes import c_int64
from functools import cache
from inspect import signature
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th

from sb3buf.extras import require
from sb3buf.gpu.support import SIMULATED, KernelError

require("numba_cuda", "cuda")  # else numba would fall back on its own, older CUDA target

import numba.cuda  # noqa: E402

cuda: Any = numba.cuda  # the simulator finds it by this name, in each module that has kernels

# Kernels widen whatever they load with this: NumPy and numba disagree on arithmetic in narrower types.
wide: Any = np.int64

THREADS = 3 if SIMULATED else 128  # in a block. The simulator runs a Python thread for each
_MOST_BLOCKS = 2 if SIMULATED else 2048  # about as many as a large card runs at once. Each takes jobs in turn

device_function: Callable[[Callable[..., Any]], Any] = cuda.jit(device=True)

if SIMULATED:

    def host_array(address: int, count: int, dtype: Any) -> np.ndarray:
        interface = {"data": (int(address), False), "shape": (int(count),), "typestr": np.dtype(dtype).str}
        return np.asarray(SimpleNamespace(__array_interface__=interface)) if count else np.zeros(0, dtype)

    def view(address: int, count: int, dtype: Any) -> np.ndarray:
        """The array of ``count`` elements at an address."""
        return host_array(address, count, dtype)

else:
    from cuda.bindings import driver
    from numba.cuda.extending import intrinsic

    def _type_view(typing_context: Any, address: Any, count: Any, dtype: Any) -> Any:
        array_type = cuda.types.Array(dtype.instance_type, 1, "C")

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            element = context.get_data_type(array_type.dtype)
            in_global_memory = builder.inttoptr(arguments[0], element.as_pointer(1))
            data = builder.addrspacecast(in_global_memory, element.as_pointer())
            size = context.get_constant(cuda.types.int64, context.get_abi_sizeof(element))
            array = context.make_array(array_type)(context, builder)
            context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
            return array._getvalue()

        return array_type(cuda.types.int64, cuda.types.int64, dtype), generate

    # Not a function that numba inlines: it would then take the array for a local one, and drop the stores to it.
    view = intrinsic(_type_view)  # type: ignore[assignment]


def argument_types(kernel: Callable[..., None]) -> tuple[Any, ...]:
    return (cuda.types.int64,) * len(signature(kernel).parameters)


def grid(jobs: int) -> int:
    """How many blocks to launch."""
    return min(jobs, _MOST_BLOCKS)


def launch(kernel: Callable[..., None], stream: th.cuda.Stream | None, blocks: int, *arguments: int) -> None:
    """Queue a kernel on a stream of the current device, without waiting. The simulator has no streams."""
    if stream is None:
        _compiled(kernel, 0)[blocks, THREADS](*arguments)
        return
    # The driver's own call takes a fraction of the time of numba's.
    function = _function(kernel, stream.device_index)
    parameters = arguments, (c_int64,) * len(arguments)
    (status,) = driver.cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream.cuda_stream, parameters, 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise KernelError(f"a kernel did not start ({status.name})")


@cache
def _function(kernel: Callable[..., None], index: int) -> Any:
    """The driver's handle of a kernel."""
    (compiled,) = _compiled(kernel, index).overloads.values()
    return driver.CUfunction(int(compiled.library.get_cufunc().handle))


@cache
def _compiled(kernel: Callable[..., None], index: int) -> Any:
    """Once for each device, since two may differ in compute capability."""
    try:
        return cuda.jit(kernel) if SIMULATED else cuda.jit(argument_types(kernel))(kernel)
    except Exception as error:  # numba, NVVM, the linker and the driver each have their own
        raise KernelError(f"a kernel did not compile ({type(error).__name__}: {error})") from error
