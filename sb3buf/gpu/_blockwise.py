"""What the threads of a block do together."""

import numpy as np

from sb3buf.gpu._runtime import THREADS, cuda, device_function, view, wide
from sb3buf.gpu.support import SIMULATED

SOURCE, DESTINATION, LENGTH, COPY_COLUMNS = range(4)
COPY_SHARES = 2 if SIMULATED else 16  # the blocks that share one copy


@device_function
def read(data: np.ndarray, at: int) -> int:
    """An element, or 0 beyond the array's end."""
    return wide(data[at]) if at < len(data) else wide(0)


@device_function
def divide(number: int, by: int) -> tuple[int, int]:
    """``divmod`` of numbers below 2³², which a device does many times faster than of wider ones."""
    quotient = wide(np.uint32(number) // np.uint32(by))
    return quotient, number - quotient * by


@device_function
def own_share(count: int) -> tuple[int, int]:
    """This thread's stretch of ``range(count)``."""
    share = (count + THREADS - 1) // THREADS
    return min(cuda.threadIdx.x * share, count), min((cuda.threadIdx.x + 1) * share, count)


@device_function
def _copy_elements(source: np.ndarray, target: np.ndarray) -> int:
    for i in range(cuda.threadIdx.x, len(source), THREADS):
        target[i] = source[i]
    return len(source)


@device_function
def copy(source: int, target: int, size: int) -> None:
    """Copy between two addresses, in the widest words that both allow."""
    done = 0
    if not (source | target) & 7:
        done = 8 * _copy_elements(view(source, size >> 3, np.int64), view(target, size >> 3, np.int64))
    elif not (source | target) & 3:
        done = 4 * _copy_elements(view(source, size >> 2, np.uint32), view(target, size >> 2, np.uint32))
    _copy_elements(view(source + done, size - done, np.uint8), view(target + done, size - done, np.uint8))


def copy_rows(address: int, count: int) -> None:
    """The kernel that carries out a table of copies."""
    for number in range(cuda.blockIdx.x, count * COPY_SHARES, cuda.gridDim.x):
        row_number, share = divide(number, COPY_SHARES)
        row = view(address + 8 * COPY_COLUMNS * row_number, COPY_COLUMNS, np.int64)
        share_bytes = (row[LENGTH] // COPY_SHARES + 8) & -8  # rounded up to whole words
        start = min(share * share_bytes, row[LENGTH])
        copy(row[SOURCE] + start, row[DESTINATION] + start, min(share_bytes, row[LENGTH] - start))
