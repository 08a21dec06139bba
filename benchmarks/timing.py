"""Clocks and the resident-memory gauge."""

import ctypes
import gc
from collections.abc import Callable
from time import perf_counter
from typing import Any

import psutil
import torch

_FEWEST_ROUNDS, _FEWEST_CALLS = 3, 2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_ROUND_SECONDS, TOTAL_SECONDS = 0.02, 0.4


def seconds_per_call(
    call: Callable[[], Any], seconds: float = TOTAL_SECONDS, before: Callable[[], Any] | None = None
) -> float:
    """A call's mean time in its fastest round, after one of warm-up. A shared machine only ever adds time.

    :param before: precedes each call, and is not timed.
    """
    rounds: list[float] = []
    deadline = perf_counter() + seconds
    while len(rounds) <= _FEWEST_ROUNDS or perf_counter() < deadline:
        calls, start, untimed = 0, perf_counter(), 0.0
        while calls < _FEWEST_CALLS or perf_counter() < start + _ROUND_SECONDS:
            if before:
                untimed -= perf_counter()
                _other = before()
                untimed += perf_counter()
            _batch = call()  # the previous batch is alive while this one is drawn, as in training
            calls += 1
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        rounds.append((perf_counter() - start - untimed) / calls)
    return min(rounds[1:])


def steady_allocator() -> None:
    """Have glibc keep what is freed. Otherwise it may hand each batch back to the system, by chance, which is slow."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def ballast() -> list[bytes]:
    """Fills the heap's free gaps while it is held. They are resident already, so what lands in one looks free."""
    large = [bytes(size) for size in (2000, 500) for _ in range((8 << 20) // size)]
    return large + [bytes(size) for size in range(2, 480, 16) for _ in range(4000)]


def resident_bytes() -> int:
    """Resident memory without mapped files such as code, once everything freed has gone back to the system."""
    gc.collect()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
