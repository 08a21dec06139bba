"""What general-purpose compressors make of a workload's frames. It is slow and never changes, so it is cached."""

import io
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import mean

import numpy as np
import zstandard
from PIL import Image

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


def _layouts(workload: Workload) -> Iterator[Iterator[np.ndarray]]:
    """Each step's new frames. RGB comes interleaved and then planar, and a compressor gets the better of the two."""
    header = workload.header
    yield (header.newest(step.obs) for step in workload.replay())
    if header.transposed and header.frame_shape[-1] > 1:
        yield (header.newest(step.obs).transpose(0, 3, 1, 2) for step in workload.replay())


def _per_frame(workload: Workload, compress: Callable[[bytes], bytes]) -> float:
    totals = (sum(len(compress(frame.tobytes())) for row in rows for frame in row) for rows in _layouts(workload))
    return min(totals) / workload.transitions


def _png(workload: Workload) -> float:
    """The mean size of the files that Pillow makes of the new frames."""

    def size(frame: np.ndarray) -> int:
        file = io.BytesIO()
        Image.fromarray(frame.squeeze()).save(file, format="PNG")
        return file.tell()

    return mean(size(frame) for row in next(_layouts(workload)) for frame in row)


def _solid(workload: Workload) -> float:
    """Four blocks of consecutive frames, each from another env and another part of the run."""
    length = min(_BLOCK_FRAMES, _BLOCK_BYTES // workload.header.record["frame"].itemsize, workload.steps)
    starts = np.linspace(0, workload.steps - length, workload.n_envs).astype(int)
    totals = []
    for rows in _layouts(workload):
        blocks = [bytearray() for _ in starts]
        for number, row in enumerate(rows):
            for env in np.flatnonzero((starts <= number) & (number < starts + length)):
                blocks[env] += row[env].tobytes()
        totals.append(sum(len(zstandard.compress(block, 19)) for block in blocks))
    return min(totals) / (length * workload.n_envs)


METHODS: dict[str, Callable[[Workload], float]] = {
    "zstd-3": lambda workload: _per_frame(workload, zstandard.ZstdCompressor(3).compress),
    "png": _png,
    "solid": _solid,
}
