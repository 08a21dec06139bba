"""Following each of a batch's transitions for the steps of its n-step return."""

from functools import lru_cache

import numpy as np

from sb3buf._kernels.jit import Table, kernel


@lru_cache(maxsize=16, typed=True)  # a NumPy scalar gives other dtypes than a float does
def return_tables(n_steps: int, gamma: float, envs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each step of a return: its slot from the first's, its reward's discount, and that of a value after it."""
    steps = np.arange(n_steps)
    return steps * envs, gamma ** steps.astype(np.float32), gamma ** (steps + 1).astype(np.float32)


@kernel
def follow_episodes(
    windows: Table, newest_row: int, envs: int, flags: np.ndarray, last_slots: Table, last_steps: Table
) -> None:
    """Find where each return stops: at the end of its episode, at the newest row, or with its window of slots.

    :param flags: which steps of the windows end an episode. They are changed to say which steps count.
    """
    for i, window in enumerate(windows):
        goes_on = True
        for step, slot in enumerate(window):
            is_last = flags[i, step] or slot // envs == newest_row
            flags[i, step] = goes_on
            if goes_on:
                last_slots[i] = slot
                last_steps[i, 0] = step
                goes_on = not is_last
