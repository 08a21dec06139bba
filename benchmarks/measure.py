"""One contender on one workload: fill it, weigh it, sample from it, and check what it returns."""

import math
import sys
import tempfile
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.adapters import Adapter, Ours, Stock, build
from benchmarks.contenders import Contender
from benchmarks.timing import TOTAL_SECONDS, ballast, resident_bytes, seconds_per_call, steady_allocator
from benchmarks.workloads import CACHE, Workload

_FILLS, _REFILL_SECONDS = 2, 0.5
_CHECKED_BATCHES = 8
_WARM_TRANSITIONS = 3000
_STOCK_BYTES = 128 << 20  # in the buffer that cools the caches


def measure(contender: Contender, workload: Workload, device: str, patience: float, files: bool) -> dict[str, Any]:
    """Sizes in bytes, ``add`` in seconds for one step of all envs, and ``sample`` in seconds a batch.

    :param patience: a peer gets as much of the workload, halving it, as it can add in this many seconds.
    :param files: also save and load the buffer.
    """
    np.random.seed(0)
    if contender.is_peer:
        # Held, or sb3-extra-buffers' cache would let go of it while we sample, and so hide as much growth.
        _warm = warm_up(contender, workload, device)
        fewest = workload.fewest_steps
        step_seconds = fill(build(contender, workload.first(fewest), device)) / fewest
        while workload.steps * step_seconds > patience and workload.steps >= 2 * fewest:
            workload = workload.first(workload.steps // 2)
    else:
        warm_up(contender, workload, device)

    resident_bytes()  # collects the warm-up's garbage
    _ballast, before = ballast(), resident_bytes()
    adapter = build(contender, workload, device)
    fills = [fill(adapter)]
    row: dict[str, Any] = {"transitions": workload.transitions, "resident": resident_bytes() - before}
    for size in workload.batch_sizes:
        deque(islice(_batches(adapter, size), _CHECKED_BATCHES), maxlen=1)
    row["resident_sampled"] = resident_bytes() - before
    row |= adapter.sizes()
    row["sample"] = {str(size): sample_seconds(adapter, size) for size in workload.batch_sizes}
    if files:
        row["files"] = _save_and_load(adapter)
    row["exact"] = _share_exact(adapter)
    del adapter

    # Whole fills, since the best of single calls would hide work that is done once in many steps.
    while len(fills) < _FILLS and fills[0] < _REFILL_SECONDS:
        resident_bytes()  # or a refill would find its memory already paged in
        fills.append(fill(build(contender, workload, device)))
    return row | {"add": min(fills) / workload.steps}


def plain_fill(workload: Workload) -> dict[str, float]:
    """Seconds for one thread to write a batch's observations, as constant bytes, into memory that it reuses."""
    seconds = {}
    for size in workload.batch_sizes:
        outputs = cycle(np.ones((2, size * _transition_bytes(workload)), np.uint8))
        seconds[str(size)] = _steady_seconds(lambda outputs=outputs: next(outputs).fill(7), workload, size)
    return seconds


def first_use(workload: Workload) -> dict[str, float]:
    """Seconds from SB3's import to the first batch; and with the whole workload, in case a kernel is needed later."""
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


def fill(adapter: Adapter) -> float:
    """Add the whole workload, and return the seconds spent in the buffer's own calls."""
    return add_seconds(adapter, adapter.calls())


def add_seconds(adapter: Adapter, calls: Iterable[tuple[Any, ...]]) -> float:
    seconds = 0.0
    for args in calls:
        start = perf_counter()
        adapter.add(*args)
        seconds += perf_counter() - start
    return seconds


def draw(adapter: Adapter, size: int) -> Any:
    return next(adapter.epoch(size)) if adapter.workload.rollout else adapter.sample(size)


def warm_up(contender: Contender, workload: Workload, device: str) -> Adapter:
    """Load libraries and compile kernels, which neither the clock nor the memory gauge should see."""
    steps = workload.fewest_steps
    if contender.is_ours:  # some kernels are first needed when a segment is full
        steps = max(steps, _WARM_TRANSITIONS // workload.n_envs)
    adapter = build(contender, workload.first(steps), device)
    fill(adapter)
    for size in workload.batch_sizes:
        draw(adapter, size)
    return adapter


def sample_seconds(adapter: Adapter, size: int, seconds: float = TOTAL_SECONDS) -> float:
    """Each batch comes right after one of stock SB3's, so that the caches are as cold as in training."""
    if isinstance(adapter, Ours):
        _stop_looking_ahead()
    return _steady_seconds(_batches(adapter, size).__next__, adapter.workload, size, seconds)


def _stop_looking_ahead() -> None:
    """Otherwise our decoding would hide behind stock's batch. A revision from before the look-ahead has no module."""
    ahead = sys.modules.get("sb3buf.storage.ahead")
    if ahead:
        vars(ahead)["_SHORTEST_PAUSE"] = math.inf


def _steady_seconds(call: Callable[[], Any], workload: Workload, size: int, seconds: float = TOTAL_SECONDS) -> float:
    steady_allocator()
    return seconds_per_call(call, seconds, before=_batches(_small_stock(workload), size).__next__)


@cache
def _small_stock(workload: Workload) -> Adapter:
    steps = _STOCK_BYTES // (_transition_bytes(workload) * workload.n_envs)
    fill(stock := Stock(workload.first(max(steps, workload.fewest_steps)), "cpu"))
    return stock


def _transition_bytes(workload: Workload) -> int:
    header = workload.header
    return math.prod(header.shape) * np.dtype(header.dtype).itemsize * (1 if workload.rollout else 2)


def _batches(adapter: Adapter, size: int) -> Iterator[Any]:
    """Without end. The last minibatch of a pass is left out if it is short."""
    while True:
        if adapter.workload.rollout:
            yield from islice(adapter.epoch(size), adapter.workload.transitions // size)
        else:
            yield adapter.sample(size)


def _share_exact(adapter: Adapter) -> float:
    """The share of sampled transitions whose ``obs`` and ``next_obs`` have the right dtype, shape and bytes."""
    workload = adapter.workload
    batches = adapter.epoch(256) if workload.rollout else map(adapter.sample, cycle([256]))
    claims = defaultdict(list)
    for batch in islice(batches, _CHECKED_BATCHES):
        numbers, *parts = (part.cpu().numpy() for part in adapter.read(batch) if part is not None)
        for number, *frames in zip(numbers.ravel().astype(int).tolist(), *parts, strict=True):
            claims[number // workload.n_envs].append((number % workload.n_envs, [_digest(frame) for frame in frames]))

    source = replace(workload, float32=False)  # converting only the frames that were drawn is much quicker
    high, right = np.float32(source.header.high), 0
    for row, step in enumerate(source.replay()):
        for env, digests in claims.get(row, ()):
            frames = [step.obs[env]] if workload.rollout else [step.obs[env], step.next_obs[env]]
            right += digests == [_digest(frame / high if workload.float32 else frame) for frame in frames]
    return right / sum(map(len, claims.values()))


def _digest(frame: np.ndarray) -> tuple[Any, ...]:
    return frame.dtype, frame.shape, zlib.crc32(np.ascontiguousarray(frame))


def _save_and_load(adapter: Any) -> dict[str, float]:
    """Leaves the loaded buffer in the adapter, so that it is the one that gets checked."""
    import sb3buf

    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        path = Path(folder, "replay.sb3buf")
        start = perf_counter()
        sb3buf.save(adapter.buffer, path)
        saved = perf_counter()
        loaded = sb3buf.load(path)
        row = {"Load, s": perf_counter() - saved, "Save, s": saved - start}
    adapter.buffer = loaded
    return row
