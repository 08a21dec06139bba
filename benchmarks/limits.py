"""What general-purpose compressors make of a workload's frames. It is slow and never changes, so it is cached."""

import gzip
import json
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import zstandard

from benchmarks.recording import N_ENVS
from benchmarks.workloads import CACHE, Workload

_BLOCK_FRAMES, _BLOCK_BYTES = 1024, 16 << 20


def size_limit(workload: Workload, method: str) -> float:
    """Bytes a transition under one of ``METHODS``. A float workload has the limits of its uint8 frames."""
    path = CACHE / "limits" / f"{workload.source}-{workload.steps}-{method}.json"
    if not path.exists():
        size = METHODS[method](replace(workload, float32=False))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(size))
    return json.loads(path.read_text())


def _distinct(workload: Workload) -> float:
    """One frame for each transition, and one more for each episode."""
    header = workload.header
    ends = sum(int(step.done.sum()) for step in workload.first(workload.steps - 1).replay())
    return header.record["frame"].itemsize * (1 + (N_ENVS + ends) / workload.transitions)


def _layouts(workload: Workload) -> Iterator[Iterator[np.ndarray]]:
    """Each step's new frames. RGB comes interleaved and then planar, and a compressor gets the better of the two."""
    header = workload.header
    yield (header.newest(step.obs) for step in workload.replay())
    if header.transposed and not header.stacked:
        yield (step.obs for step in workload.replay())


def _per_frame(workload: Workload, compress: Callable[[bytes], bytes]) -> float:
    totals = (sum(len(compress(frame.tobytes())) for row in rows for frame in row) for rows in _layouts(workload))
    return min(totals) / workload.transitions


def _solid(workload: Workload) -> float:
    """Four blocks of consecutive frames, each from another env and another part of the run."""
    length = min(_BLOCK_FRAMES, _BLOCK_BYTES // workload.header.record["frame"].itemsize, workload.steps)
    starts = np.linspace(0, workload.steps - length, N_ENVS).astype(int)
    totals = []
    for rows in _layouts(workload):
        blocks = [bytearray() for _ in starts]
        for number, row in enumerate(rows):
            for env in np.flatnonzero((starts <= number) & (number < starts + length)):
                blocks[env] += row[env].tobytes()
        totals.append(sum(len(zstandard.compress(block, 19)) for block in blocks))
    return min(totals) / (length * N_ENVS)


METHODS: dict[str, Callable[[Workload], float]] = {
    "distinct": _distinct,
    "gzip-9": lambda workload: _per_frame(workload, lambda frame: gzip.compress(frame, 9)),
    "zstd-3": lambda workload: _per_frame(workload, zstandard.ZstdCompressor(3).compress),
    "solid": _solid,
}
