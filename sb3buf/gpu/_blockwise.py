"""Device functions that all kernels use, and the ways in which the threads of a block share work."""

import numpy as np

from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide


@device_function
def read(data: np.ndarray, at: int) -> int:
    """An element, or 0 beyond the array's end."""
    if at < len(data):
        return wide(data[at])
    return wide(0)


@device_function
def divide(number: int, by: int) -> tuple[int, int]:
    """``divmod`` of numbers below 2³², which a device does many times faster than of wider ones."""
    quotient = wide(np.uint32(number) // np.uint32(by))
    return quotient, number - quotient * by


@device_function
def own_turns(count: int) -> range:
    """This thread's part of ``range(count)``, where neighbouring threads take neighbouring numbers."""
    return range(cuda.threadIdx.x, count, THREADS)


@device_function
def own_stretch(count: int) -> tuple[int, int]:
    """The start and the end of this thread's part of ``range(count)``, where each takes consecutive numbers."""
    length = (count + THREADS - 1) // THREADS
    start = cuda.threadIdx.x * length
    return min(start, count), min(start + length, count)


@device_function
def any_thread(condition: bool) -> int:
    """Wait for all threads of the block, and say whether the condition holds for any."""
    return cuda.syncthreads_or(np.int32(condition))


@device_function
def copy_elements(source: np.ndarray, target: np.ndarray) -> int:
    """Copy an array to the start of another, and return its length."""
    for i in own_turns(len(source)):
        target[i] = source[i]
    return len(source)


@device_function
def copy(source: int, target: int, size: int) -> None:
    """Copy between two addresses, in the widest words that both allow."""
    done = 0
    if not (source | target) & 7:
        done = 8 * copy_elements(view(source, size >> 3, np.int64), view(target, size >> 3, np.int64))
    elif not (source | target) & 3:
        done = 4 * copy_elements(view(source, size >> 2, np.uint32), view(target, size >> 2, np.uint32))
    copy_elements(view(source + done, size - done, np.uint8), view(target + done, size - done, np.uint8))
