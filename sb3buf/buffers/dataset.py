"""A TrajectoryBuffer as a torch dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from sb3buf.buffers.nests import flatten, unflatten
from sb3buf.buffers.offsets import Offsets
from sb3buf.buffers.samplers import WindowSampler


class Windows(Dataset[Any]):
    """Every window that lies within an episode, or with offsets every step. It follows the buffer as that grows."""

    _offsets: Offsets | None = None  # which an earlier release's pickle lacks

    def __init__(self, buffer: Any, num_steps: int | None, offsets: Offsets | None) -> None:
        self._buffer, self._num_steps, self._offsets = buffer, num_steps, offsets
        self._listed_at = 0
        self._listed = np.zeros(0, np.int64)

    def __len__(self) -> int:
        with self._buffer._fields.lock:
            return len(self._windows())

    def __getitem__(self, index: Any) -> Any:
        with self._buffer._fields.lock:
            return self._buffer._read(np.asarray(self._windows()[index]), self._num_steps, self._offsets)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a DataLoader calls for a batch. It is decoded at once, and each sample is a view of that."""
        batch = self[np.asarray(indices, np.int64)]
        leaves = flatten(batch).items()
        return [unflatten({key: it[at, ...] for key, it in leaves}, batch) for at in range(len(indices))]

    def _windows(self) -> np.ndarray:
        ring = self._buffer._ring
        if self._listed_at != (now := int(ring.added.sum())):  # ending an episode at its newest step changes no window
            self._listed_at, self._listed = now, WindowSampler.every(ring, self._num_steps or 1)
        return self._listed
