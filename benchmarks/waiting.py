"""How long a learner waits for each minibatch of a rollout, when it has work of its own between them."""

from collections.abc import Iterator
from time import perf_counter, sleep

import numpy as np
import torch

from benchmarks import turns
from benchmarks.adapters import build
from benchmarks.contenders import Contender
from benchmarks.markdown import Row
from benchmarks.measure import fill
from benchmarks.timing import steady_allocator
from benchmarks.workloads import Workload

_BATCH, _PASSES, _SLEEP, _MATRIX = 256, 7, 0.01, 1024


def measure(contenders: list[Contender], workload: Workload) -> list[Row]:
    """The contenders take turns at whole passes. Each figure is a mean over the batches of the median pass."""
    entrants = [(it, workload) for it in contenders]
    asleep, busy = (np.median(turns.take_turns(_passes, entrants, "cpu", it), axis=1) for it in (False, True))
    return [
        {"Contender": it.label, "Wait of a learner that sleeps, µs": wait, "Batch and step of a busy one, µs": whole}
        for it, wait, whole in zip(contenders, asleep.tolist(), busy.tolist(), strict=True)
    ]


def _passes(contender: Contender, workload: Workload, device: str, busy: bool) -> Iterator[float]:
    steady_allocator()
    fill(adapter := build(contender, workload, device))
    matrix = torch.ones(_MATRIX, _MATRIX)
    for _ in range(_PASSES):
        start, asleep = perf_counter(), 0.0
        for _batch in adapter.epoch(_BATCH):
            if busy:
                matrix @ matrix  # on every core
            else:
                before = perf_counter()
                sleep(_SLEEP)
                asleep += perf_counter() - before
        yield (perf_counter() - start - asleep) * _BATCH / workload.transitions
