"""Compiling and launching kernels, on a device or in numba's simulator.

A kernel's arguments are all integers, and it reaches torch's memory by address. So a launch converts no arrays.
"""

from ctypes import c_int64
from functools import cache
from inspect import signature
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th

from sb3buf._kernels.jit import Function
from sb3buf.extras import needs_extra
from sb3buf.gpu.support import SIMULATED, KernelError

with needs_extra("cuda"):
    import numba_cuda  # noqa: F401  # without it, numba would fall back on its own, older CUDA target

import numba.cuda

Stream = th.cuda.Stream | None  # the simulator has no streams

cuda: Any = numba.cuda  # the simulator finds it by this name, in each module that has kernels
device_function: Function = cuda.jit(device=True)
wide: Function = np.int64  # for whatever a kernel loads: NumPy and numba disagree on arithmetic in narrower types

THREADS = 3 if SIMULATED else 128  # in a block. The simulator runs a Python thread for each
MOST_BLOCKS = 2 if SIMULATED else 2048  # about as many as a large card runs at once. Each takes jobs in turn


def host_array(address: int, count: int, dtype: type) -> np.ndarray:
    """The array at an address in the host's memory."""
    if not count:
        return np.zeros(0, dtype)
    interface = {"data": (int(address), False), "shape": (int(count),), "typestr": np.dtype(dtype).str}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _type_view(typing_context: object, address: object, count: object, dtype: Any) -> tuple[object, Function]:
    """Tell numba the signature of ``view`` on a device, and how to generate its code."""
    int64 = cuda.types.int64
    array_type = cuda.types.Array(dtype.instance_type, 1, "C")

    def generate(context: Any, builder: Any, signature: object, arguments: list[object]) -> object:
        element = context.get_data_type(array_type.dtype)
        in_global_memory = builder.inttoptr(arguments[0], element.as_pointer(1))
        data = builder.addrspacecast(in_global_memory, element.as_pointer())
        size = context.get_constant(int64, context.get_abi_sizeof(element))
        array = context.make_array(array_type)(context, builder)
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()  # noqa: SLF001

    return array_type(int64, int64, dtype), generate


# ``view(address, count, dtype)`` gives a kernel the array of ``count`` elements at an address.
if SIMULATED:

    def view(address: int, count: int, dtype: type) -> np.ndarray:
        return host_array(address, count, dtype)  # looked up at each call, so that tests can guard every access

else:
    from cuda.bindings import driver
    from numba.cuda.extending import intrinsic

    # Not a function that numba inlines: it would then take the array for a local one, and drop the stores to it.
    view = intrinsic(_type_view)  # type: ignore[assignment]


def argument_types(kernel: Function) -> tuple[object, ...]:
    return (cuda.types.int64,) * len(signature(kernel).parameters)


def launch(kernel: Function, stream: Stream, blocks: int, *arguments: int) -> None:
    """Queue a kernel on a stream of the current device, without waiting."""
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
def _function(kernel: Function, device_index: int) -> object:
    """The driver's handle of a kernel."""
    (compiled,) = _compiled(kernel, device_index).overloads.values()
    return driver.CUfunction(int(compiled.library.get_cufunc().handle))


@cache
def _compiled(kernel: Function, device_index: int) -> Any:
    """Compile a kernel once for each device, since two may differ in compute capability."""
    try:
        if SIMULATED:
            return cuda.jit(kernel)
        return cuda.jit(argument_types(kernel))(kernel)
    except Exception as error:  # numba, NVVM, the linker and the driver each have their own
        raise KernelError(f"a kernel did not compile ({type(error).__name__}: {error})") from error
