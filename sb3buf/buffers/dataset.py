"""A TrajectoryBuffer as a torch dataset."""

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from sb3buf.buffers.samplers import WindowSampler


class Windows(Dataset[Any]):
    """Every window that lies within an episode. It follows the buffer as steps are added."""

    def __init__(self, buffer: Any, num_steps: int | None) -> None:
        self._buffer, self._num_steps = buffer, num_steps
        self._listed_at = 0
        self._listed = np.zeros(0, np.int64)

    def __len__(self) -> int:
        with self._buffer._fields.lock:
            return len(self._windows())

    def __getitem__(self, index: int) -> Any:
        with self._buffer._fields.lock:
            return self._buffer._read(np.asarray(self._windows()[index]), self._num_steps)

    def _windows(self) -> np.ndarray:
        ring = self._buffer._ring
        if self._listed_at != (now := int(ring.added.sum())):  # ending an episode at its newest step changes no window
            self._listed_at, self._listed = now, WindowSampler.every(ring, self._num_steps or 1)
        return self._listed
