"""What priorities cost in a full buffer of short vectors, where no decoding hides it."""

from itertools import cycle
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.timing import ballast, resident_bytes, seconds_per_call

_ENVS, _WIDTH, _BATCH, _ALPHA, _BETA = 1000, 17, 256, 0.6, 0.4


def _ours(slots: int, prioritized: bool, step: dict[str, np.ndarray]) -> Any:
    import sb3buf  # not in the peers' venv

    arguments = slots, spaces.Box(0, 1, (_WIDTH,)), spaces.Discrete(2), "cpu", _ENVS
    if prioritized:
        buffer = sb3buf.CompressedPrioritizedReplayBuffer(*arguments, alpha=_ALPHA)
    else:
        buffer = sb3buf.CompressedReplayBuffer(*arguments)
    for _ in range(slots // _ENVS):
        buffer.add(*step.values(), [{}] * _ENVS)
    return buffer


def _cpprb(slots: int, prioritized: bool, step: dict[str, np.ndarray]) -> Any:
    import cpprb  # only in the peers' venv

    fields = {name: {"shape": array.shape[1:] or 1, "dtype": array.dtype} for name, array in step.items()}
    if prioritized:
        buffer = cpprb.PrioritizedReplayBuffer(slots, fields, alpha=_ALPHA)
    else:
        buffer = cpprb.ReplayBuffer(slots, fields)
    for _ in range(slots // _ENVS):
        buffer.add(**step)
    return buffer


_LIBRARIES = {"ours": (_ours, lambda batch: batch.indices), "cpprb": (_cpprb, lambda batch: batch["indexes"])}


def measure(name: str, slots: int, prioritized: bool) -> dict[str, float]:
    """Resident bytes, and seconds for a batch: to draw it, and to update its priorities if there are any."""
    (filled, indices_of), random = _LIBRARIES[name], np.random.default_rng(0)
    obs, next_obs = random.random((2, _ENVS, _WIDTH), np.float32)
    reward, done = np.zeros((2, _ENVS), np.float32)
    step = {"obs": obs, "next_obs": next_obs, "act": np.zeros(_ENVS, np.int64), "rew": reward, "done": done}
    errors = cycle(random.exponential(size=(1000, _BATCH)).astype(np.float32))

    def turn(buffer: Any) -> Any:
        if not prioritized:
            return buffer.sample(_BATCH)
        batch = buffer.sample(_BATCH, beta=_BETA)
        buffer.update_priorities(indices_of(batch), next(errors))
        return batch

    turn(filled(_ENVS, prioritized, step))  # loads the library and its kernels
    resident_bytes()  # collects that garbage
    _ballast, before = ballast(), resident_bytes()
    buffer = filled(slots, prioritized, step)
    if prioritized:
        buffer.update_priorities(np.arange(slots), random.exponential(size=slots))
    return {"resident": resident_bytes() - before, "seconds": seconds_per_call(lambda: turn(buffer))}
