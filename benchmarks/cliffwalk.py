"""``python -m benchmarks.cliffwalk``: the Blind Cliffwalk of Schaul et al. (2016), replayed from our buffers.

In each of n states, one action leads on and the other ends the episode. Only leaving the last state is rewarded.
"""

from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

import numpy as np
from gymnasium import spaces

import sb3buf
from benchmarks.markdown import number, table, times

_STEP_SIZE, _TOLERANCE, _EPSILON = 0.25, 1e-3, 1e-6
_LENGTHS, _SEEDS = (4, 6, 8, 10, 12), range(10)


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


def main() -> None:
    lines = []
    for n in _LENGTHS:
        counts = [[updates_needed(n, prioritized, seed) for seed in _SEEDS] for prioritized in (False, True)]
        uniform, prioritized = (f"{number(median(it))} ({min(it):,}–{max(it):,})" for it in counts)
        row = {"States": n, "Transitions": 2 ** (n + 1) - 2, "Uniform": uniform, "Prioritized": prioritized}
        lines.append(row | {"Ratio": times(median(counts[0]) / median(counts[1]))})
    print(table(lines))


if __name__ == "__main__":
    main()
