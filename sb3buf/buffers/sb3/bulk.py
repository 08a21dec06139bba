"""Adding many steps to a replay buffer, ours or SB3's. Plain arrays take them together, which is far quicker."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3buf.buffers.sb3.inner import Nest, by_key, row_of
from sb3buf.buffers.sb3.replay import CompressedReplayBuffer
from sb3buf.storage.atomic import atomically
from sb3buf.storage.inputs import fit_dtype

Writes = list[tuple[np.ndarray, np.ndarray]]  # each of a buffer's arrays, with its new rows

_PLAIN_ADDS = ReplayBuffer.add, DictReplayBuffer.add, CompressedReplayBuffer.add  # these only write a row of each array


class Steps(NamedTuple):
    """What several calls of ``add`` store, as (steps, envs, ...), under the names of the buffer's attributes."""

    observations: Nest
    next_observations: Nest
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray


def add_steps(buffer: ReplayBuffer, steps: Steps) -> None:
    """Leave a buffer as a call of ``add`` for each step would."""
    _add_step(buffer, steps, 0)  # which raises if the buffer takes no step at all, as with a read-only array
    lock = buffer.store_budget.lock if isinstance(buffer, CompressedReplayBuffer) else nullcontext()
    with lock:
        writes = _plain_writes(buffer, steps)
        if writes:
            atomically(_write_rows, buffer, buffer.pos, writes)
            return
    for step in range(1, len(steps.dones)):
        _add_step(buffer, steps, step)


def _add_step(buffer: ReplayBuffer, steps: Steps, step: int) -> None:
    obs, next_obs, action, reward, done, timeouts = (row_of(values, step) for values in steps)
    infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts.tolist()]
    buffer.add(obs, next_obs, action, reward, done, infos)


def _plain_writes(buffer: ReplayBuffer, steps: Steps) -> Writes | None:
    """What ``add`` would write for the steps after the first; or None, if it might do anything else."""
    if "add" in vars(buffer) or type(buffer).add not in _PLAIN_ADDS or buffer.optimize_memory_usage:
        return None
    if isinstance(buffer, CompressedReplayBuffer) and buffer.codec_arguments()["dtypes"]["elem_type"]:
        return None  # add checks each value against that

    steps = steps._replace(
        actions=steps.actions.reshape(*steps.dones.shape, buffer.action_dim),
        timeouts=steps.timeouts & bool(buffer.handle_timeout_termination),
    )
    writes: Writes = []
    for name, nest in steps._asdict().items():
        for key, values in by_key(nest).items():
            # An array may be compressed, or a user may have put any other in its place.
            array = by_key(getattr(buffer, name))[key]
            if type(array) is not np.ndarray or array.shape != (buffer.buffer_size, *values.shape[1:]):
                return None
            if any(np.may_share_memory(array, other) for other, _ in writes):
                return None
            try:
                writes.append((array, fit_dtype(values[1:], array.dtype, name)))
            except ValueError:  # our add refuses such a value, and SB3's casts it
                return None
    return writes


def _write_rows(buffer: ReplayBuffer, start: int, writes: Writes) -> None:
    """Write rows from a position on, and move the buffer's position past them. It may be repeated."""
    size = buffer.buffer_size
    stop = start + len(writes[0][1])
    rows = np.arange(start, stop)[-size:] % size  # any earlier ones would be overwritten
    for array, values in writes:
        array[rows] = values[-size:]
    if stop >= size:
        buffer.full = True
    buffer.pos = stop % size
