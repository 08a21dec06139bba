"""Timing contenders in turns, so that a machine whose speed drifts is equally fast for each of them."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.adapters import build
from benchmarks.contenders import Contender
from benchmarks.measure import add_seconds, sample_seconds, warm_up
from benchmarks.timing import resident_bytes
from benchmarks.workloads import Workload

_ADD_TURNS, _SAMPLE_TURNS, _TURN_SECONDS = 16, 8, 0.08


def times(entrants: Sequence[tuple[Contender, Workload]], device: str) -> list[dict[str, Any]]:
    """For each entrant, ``add`` and ``sample`` as ``measure`` gives them."""
    rows = []
    for (_, workload), turns in zip(entrants, take_turns(_fill_and_sample, entrants, device), strict=True):
        best = np.reshape(turns[_ADD_TURNS:], (-1, _SAMPLE_TURNS)).min(axis=1).tolist()
        sample = dict(zip(map(str, workload.batch_sizes), best, strict=True))
        rows.append({"add": sum(turns[:_ADD_TURNS]) / workload.steps, "sample": sample})
    return rows


def take_turns(
    job: Callable[..., Iterator[float]], entrants: Sequence[tuple[Contender, Workload]], device: str, *args: Any
) -> list[list[float]]:
    """What ``job`` yields for each entrant. Each has a warmed-up process, which runs alone up to its next yield."""
    context, lines = multiprocessing.get_context("fork"), []
    with ExitStack() as stack:
        for entrant in entrants:
            line, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_follow, args=(theirs, job, *entrant, device, *args))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            line.recv()
            lines.append(line)
        turns = list(iter(lambda: [_turn(line) for line in lines], [None] * len(lines)))
    return [list(each) for each in zip(*turns, strict=True)]


def _turn(line: Connection) -> float | None:
    line.send(None)
    return line.recv()


def _follow(
    line: Connection,
    job: Callable[..., Iterator[float]],
    contender: Contender,
    workload: Workload,
    device: str,
    *args: Any,
) -> None:
    os.environ.update(contender.environment)
    np.random.seed(0)
    warm_up(contender, workload, device)
    resident_bytes()  # or the buffer would find some of its memory already paged in
    turns = job(contender, workload, device, *args)
    line.send(None)
    while True:
        line.recv()
        line.send(next(turns, None))


def _fill_and_sample(contender: Contender, workload: Workload, device: str) -> Iterator[float]:
    adapter = build(contender, workload, device)
    calls = adapter.calls()
    for _ in range(_ADD_TURNS):
        yield add_seconds(adapter, islice(calls, -(-workload.steps // _ADD_TURNS)))
    for size in workload.batch_sizes:
        for _ in range(_SAMPLE_TURNS):
            yield sample_seconds(adapter, size, _TURN_SECONDS)
