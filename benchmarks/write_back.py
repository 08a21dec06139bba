"""What it costs to write a batch of latents back into a TrajectoryBuffer."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import sb3buf
from benchmarks.markdown import Row
from benchmarks.timing import seconds_per_call

ROWS = 4096
ENVS = 4
BATCH = (16, 64)


def seconds(width: int, method: str) -> tuple[float, float]:
    """For our update and for NumPy's ``array[rows, envs] = latents``, in a ring that has wrapped."""
    random = np.random.default_rng(0)
    dense = random.random((ROWS + 100, ENVS, width), np.float32)
    buffer = sb3buf.TrajectoryBuffer.from_arrays({"latent": dense}, max_length=ROWS, seed=0, compression_method=method)
    indices = buffer.sample(*BATCH, return_info=True)[1]["indices"]
    latents = random.random((*BATCH, width), np.float32)
    rows_and_envs = np.divmod(indices % (ROWS * ENVS), ENVS)
    ours = seconds_per_call(partial(buffer.update, indices, {"latent": latents}))
    numpy = seconds_per_call(partial(dense.__setitem__, rows_and_envs, latents))
    return ours, numpy


def write_back(shrink: int) -> Iterator[Row]:
    for full_width, method in [(32, "plain"), (256, "plain"), (1024, "plain"), (4096, "plain"), (1024, "auto")]:
        width = max(full_width // shrink, 1)
        ours, numpy = seconds(width, method)
        yield {
            "Floats in a latent": width,
            "Method": f"`{method}`",
            "`update`, µs": ours,
            "NumPy, µs": numpy,
            "`update` ÷ NumPy": ours / numpy,
        }
