"""The Blind Cliffwalk of Schaul et al. (2016), replayed from our buffers.

In each of n states, one action leads on and the other ends the episode. Only leaving the last state is rewarded.
"""

from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

import numpy as np
from gymnasium import spaces

import sb3buf
from benchmarks.markdown import Row, number, times

_STEP_SIZE, _TOLERANCE, _EPSILON = 0.25, 1e-3, 1e-6
_LENGTHS = 4, 8, 12
_SEEDS = 10


def fill(buffer: Any, n: int) -> None:
    """Play every sequence of n actions, in random order. One of them finds the reward."""
    for actions in np.random.permutation(list(product((0, 1), repeat=n))):
        for state, action in enumerate(actions):
            right, last = action == state % 2, state == n - 1
            step = state, (state + 1) % n, action, float(right and last), last or not right
            buffer.add(*(np.array([it]) for it in step), [{}])
            if not right:
                break


def _rows(batch: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*(field.reshape(-1).tolist() for field in batch[:5]), strict=True)


def updates_needed(n: int, prioritized: bool, seed: int) -> int:
    """Q-learning updates of a table, one transition each, until its mean squared error is under the tolerance."""
    np.random.seed(seed)
    arguments, gamma = (2 ** (n + 1) - 2, spaces.Discrete(n), spaces.Discrete(2), "cpu"), 1 - 1 / n
    if prioritized:
        buffer = sb3buf.CompressedPrioritizedReplayBuffer(*arguments, alpha=1)
    else:
        buffer = sb3buf.CompressedReplayBuffer(*arguments)
    fill(buffer, n)
    states, truth, q = np.arange(n), np.zeros((n, 2)), np.random.normal(0, 0.1, (n, 2))
    truth[states, states % 2] = gamma ** (n - 1 - states)
    updates = 0
    while True:
        batch = buffer.sample(1 if prioritized else 1024)  # uniform draws do not depend on the updates between them
        for state, action, following, done, reward in _rows(batch):
            error = reward + (1 - done) * gamma * max(q[following]) - q[state, action]
            q[state, action] += _STEP_SIZE * error
            updates += 1
            if np.square(q - truth).sum() < _TOLERANCE * q.size:
                return updates
        if prioritized:
            buffer.update_priorities(batch.indices, [abs(error) + _EPSILON])


def _median_and_range(counts: list[int]) -> str:
    return f"{number(median(counts))} ({min(counts):,}–{max(counts):,})"


def cliffwalk(shrink: int) -> Iterator[Row]:
    seeds = range(max(_SEEDS // shrink, 1))
    for n in _LENGTHS:
        uniform = [updates_needed(n, False, seed) for seed in seeds]
        prioritized = [updates_needed(n, True, seed) for seed in seeds]
        yield {
            "States": n,
            "Transitions": 2 ** (n + 1) - 2,
            "Uniform": _median_and_range(uniform),
            "Prioritized": _median_and_range(prioritized),
            "Ratio": times(median(uniform) / median(prioritized)),
        }
