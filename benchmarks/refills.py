"""What adding costs once a buffer has been full."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from time import perf_counter

import numpy as np

from benchmarks.adapters import build
from benchmarks.contenders import Contender
from benchmarks.markdown import Row
from benchmarks.measure import draw, warm_up
from benchmarks.turns import take_turns
from benchmarks.workloads import Workload


def laps(entrants: Sequence[tuple[Contender, Workload]], steps: int) -> list[list[float]]:
    """Each entrant's seconds a step, with its share of ``reset``, in each lap of a rollout of ``steps`` steps."""
    return take_turns(_laps, entrants, "cpu", steps)


def _laps(contender: Contender, workload: Workload, device: str, steps: int) -> Iterator[float]:
    adapter = build(contender, workload.first(steps), device)
    adapter.workload = workload
    calls = adapter.calls()
    while lap := list(islice(calls, steps)):
        start = perf_counter()
        adapter.buffer.reset()
        for args in lap:
            adapter.add(*args)
        seconds = (perf_counter() - start) / steps
        draw(adapter, 256)
        yield seconds


def stall(contender: Contender, workload: Workload, slots: int) -> Row:
    """Single adds as the looped workload overwrites the first quarter of a full replay buffer."""
    warm_up(contender, workload, "cpu")
    adapter = build(replace(contender, options=contender.options | {"slots": slots}), workload, "cpu")
    calls, steps = cycle(list(adapter.calls())), slots // workload.n_envs
    seconds = np.empty(steps + steps // 4)
    for step in range(len(seconds)):
        args, start = next(calls), perf_counter()
        adapter.add(*args)
        seconds[step] = perf_counter() - start
    median, longest = float(np.median(seconds[steps:])), float(seconds[steps:].max())
    return {"Contender": contender.label, "Slots": slots, "Median add, µs": median, "Longest add, µs": longest}
