"""How long a process that has just imported SB3 waits for sb3buf."""

import sys
from time import perf_counter

from benchmarks.adapters import Ours
from benchmarks.measure import draw, fill
from benchmarks.workloads import Workload


def first_use(workload: Workload) -> dict[str, float]:
    """Seconds to the first batch, and with the whole workload after it, in case some kernel is only needed later."""
    if "numba" in sys.modules:
        raise RuntimeError("numba is already imported, so its import would not be timed")
    first = _use(workload.first(workload.fewest_steps))
    return {"first_batch": first, "whole": first + _use(workload)}


def _use(workload: Workload) -> float:
    start = perf_counter()
    adapter = Ours(workload, "cpu")
    seconds = perf_counter() - start + fill(adapter)
    start = perf_counter()
    for size in workload.batch_sizes:
        draw(adapter, size)
    return seconds + perf_counter() - start
