"""What priorities add to a draw of 16 windows from a million steps, in a loop that also adds and updates."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np

import sb3buf
from benchmarks.markdown import Row

STEPS = 1_000_000
WINDOWS = 16
EPISODE = 200
TURNS = 2000


def seconds(steps: int, envs: int, length: int, cross_episodes: bool, turns: int) -> np.ndarray:
    """The median time of a uniform draw, of one by priority, and of the update that follows that."""
    random = np.random.default_rng(0)
    shape = steps // envs, envs
    # No frame is decoded, which would hide the difference.
    arrays = {"reward": random.random(shape), "done": random.random(shape) < 1 / EPISODE}
    uniform = sb3buf.TrajectoryBuffer.from_arrays(arrays, seed=0)
    ranked = sb3buf.TrajectoryBuffer.from_arrays(arrays, seed=0, alpha=0.6)
    # As late in training, every window's priority is far below that of the steps which begin none.
    starts = ranked.indices(length, cross_episodes=cross_episodes)
    ranked.update_priorities(starts, random.exponential(1e-3, len(starts)))

    times = []
    for turn in range(turns):
        step = {name: array[turn] for name, array in arrays.items()}
        row = []
        for buffer in (uniform, ranked):
            buffer.add_batch(step)
            start = perf_counter()
            _, info = buffer.sample(WINDOWS, length, cross_episodes=cross_episodes, return_info=True)
            row.append(perf_counter() - start)
        errors = random.exponential(1e-3, WINDOWS)
        start = perf_counter()
        ranked.update_priorities(info["indices"], errors)
        times.append([*row, perf_counter() - start])
    return np.median(times, axis=0)


def windows(shrink: int) -> Iterator[Row]:
    for envs, length, cross_episodes in [(16, 64, False), (16, 64, True), (4, 1, False)]:
        uniform, ranked, update = seconds(STEPS // shrink, envs, length, cross_episodes, max(TURNS // shrink, 5))
        yield {
            "Envs": envs,
            "Steps in a window": length,
            "Crossing episodes": "yes" if cross_episodes else "no",
            "Uniform, µs": uniform,
            "By priority, µs": ranked,
            "`update_priorities`, µs": update,
        }
