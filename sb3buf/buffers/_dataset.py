"""A TrajectoryBuffer as a torch dataset."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

if TYPE_CHECKING:
    from sb3buf.buffers._trajectory import TrajectoryBuffer


class Windows(Dataset[Any]):
    """Every window that lies within an episode. It follows the buffer as steps are added."""

    def __init__(self, buffer: "TrajectoryBuffer", num_steps: int | None) -> None:
        self._buffer, self._num_steps = buffer, num_steps
        self._listed_at, self._listed = -1, np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._windows())

    def __getitem__(self, index: int) -> Any:
        start, env = map(np.asarray, divmod(self._windows()[index], self._buffer.batch_size))
        if self._num_steps is None:
            return self._buffer._read(start, env)
        return self._buffer._read_windows(start, env, self._num_steps)

    def _windows(self) -> np.ndarray:
        if self._listed_at != self._buffer._added:
            self._listed_at, self._listed = self._buffer._added, self._buffer._windows(self._num_steps or 1)
        return self._listed
