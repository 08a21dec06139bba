"""The write-back figures of docs/sequences.md: python -m benchmarks.write_back"""

from functools import partial

import numpy as np

import sb3buf
from benchmarks.timing import seconds_per_call

ROWS, ENVS, BATCH = 4096, 4, (16, 64)
TARGET = 3  # times NumPy's assignment, for a plain key


def seconds(width: int, method: str) -> tuple[float, float]:
    """For our update and for NumPy's ``array[rows, envs] = latents``, in a ring that has wrapped."""
    random = np.random.default_rng(0)
    dense = random.random((ROWS + 100, ENVS, width), np.float32)
    buffer = sb3buf.TrajectoryBuffer.from_arrays({"latent": dense}, max_length=ROWS, seed=0, compression_method=method)
    indices = buffer.sample(*BATCH, return_info=True)[1]["indices"]
    latents, where = random.random((*BATCH, width), np.float32), np.divmod(indices % (ROWS * ENVS), ENVS)
    ours, numpy = partial(buffer.update, indices, {"latent": latents}), partial(dense.__setitem__, where, latents)
    return seconds_per_call(ours), seconds_per_call(numpy)


def main() -> None:
    print("| Floats in a latent | Method | `update` | NumPy | Ratio |\n|--:|---|--:|--:|--:|")
    missed = False
    for width, method in [(32, "plain"), (256, "plain"), (1024, "plain"), (4096, "plain"), (1024, "auto")]:
        ours, numpy = seconds(width, method)
        missed |= method == "plain" and ours > TARGET * numpy
        print(f"| {width:,} | `{method}` | {ours * 1e3:.3f} ms | {numpy * 1e3:.3f} ms | {ours / numpy:.1f}× |")
    if missed:
        raise SystemExit(f"A plain key took more than {TARGET}× NumPy's time.")


if __name__ == "__main__":
    main()
