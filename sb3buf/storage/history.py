"""Which of a store's items the codecs are tried on. Slots are given as (envs, steps), the oldest step first."""

import numpy as np

SHORT_STEPS = 8
_MOST_ENVS, _SHORT_BYTES = 4, 2 << 20
_LONG_STEPS, _LONG_BYTES = 256, 4 << 20
_RUN, _FURTHEST_BACK = 32, 4096  # in rows
_FEWEST_RUNS = 4


def newest_slots(rows: list[int], coming: int, envs: np.ndarray, item_bytes: int) -> np.ndarray:
    """For a short trial: of the last of these rows and the first of these envs, with room for some steps to come."""
    room = max(_SHORT_BYTES // item_bytes, 3)
    steps = np.array(rows[::-1][: min(SHORT_STEPS, room) - coming][::-1], np.int64)
    return envs[: min(max(room // SHORT_STEPS, 1), _MOST_ENVS), None] + len(envs) * steps


def spread_slots(rows: np.ndarray, envs: np.ndarray, frame_bytes: int) -> list[np.ndarray]:
    """For a long trial: runs of steps, spread evenly over the last of these rows, so that they meet several scenes."""
    rows, room = rows[-_FURTHEST_BACK:], min(_LONG_BYTES // frame_bytes, _LONG_STEPS)
    steps = max(min(room, len(rows)), 1)
    run, count = min(_RUN, -(-steps // _FEWEST_RUNS)), min(max(room // steps, 1), _MOST_ENVS)
    starts = np.linspace(len(rows) - run, 0, steps // run).astype(np.int64)[::-1]
    return [envs[:count, None] + len(envs) * rows[start : start + run] for start in starts]
