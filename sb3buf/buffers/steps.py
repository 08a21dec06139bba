"""What a TrajectoryBuffer holds. ``reader.py`` and ``writer.py`` build on this."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3buf.buffers.decode_on import ChoosesDecoder
from sb3buf.buffers.names import ROLES
from sb3buf.buffers.nests import Nest, unflatten
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.ring import Indices, Ring
from sb3buf.buffers.window_priorities import WindowPriorities
from sb3buf.io.states import frozen
from sb3buf.storage.budget import Lock
from sb3buf.storage.inputs import as_numbers
from sb3buf.storage.keys import Key, path
from sb3buf.storage.report import MemoryReport


class HeldSteps(ChoosesDecoder):
    """The values of some steps in fields, their places and episodes in a ring, and perhaps their priorities."""

    ring: Ring
    _space: spaces.Space
    _priorities: WindowPriorities | None = None

    @property
    def space(self) -> spaces.Space:
        """The space of one step of one env."""
        return self._space

    @property
    def batch_size(self) -> int:
        """The number of envs."""
        return self.ring.envs

    @property
    def max_length(self) -> int:
        """The number of steps that are kept for each env."""
        return self.ring.rows

    @property
    def fields(self) -> Nest:
        """The nest of (max_length, batch_size, ...) arrays themselves: in time order until the ring wraps."""
        with self.lock:  # an update in another thread may be replacing one
            return unflatten(self._fields.arrays[0], self.space)

    @property
    def alpha(self) -> float | None:
        """How much priorities count. A new number applies to those that are held, and None discards them."""
        return None if self._priorities is None else self._priorities.alpha

    @alpha.setter
    def alpha(self, alpha: float | None) -> None:
        with self.lock:
            if alpha is None:
                self._priorities = None
            elif self._priorities is None:
                self._priorities = WindowPriorities(self.ring, alpha)
            elif exponent(alpha, "alpha") != self.alpha:
                self._priorities = WindowPriorities.from_state(self._priorities.state() | {"alpha": alpha}, self.ring)

    @property
    def priorities(self) -> np.ndarray:
        """A read-only copy of each step's priority, laid out as :attr:`fields` are."""
        with self.lock:
            priorities = self._needed_priorities().state()["priorities"]
        return frozen(priorities.reshape(self.max_length, self.batch_size))

    def _needed_priorities(self) -> WindowPriorities:
        if self._priorities is None:
            raise ValueError("this buffer has no priorities; give it an alpha, as in buffer.alpha = 0.6")
        return self._priorities

    @property
    def lock(self) -> Lock:
        """While a thread holds this, no other changes the buffer.

        :meta private:
        """
        return self._fields.lock

    @property
    def nbytes(self) -> int:
        """All the bytes that are held, but for the counts that a dataset or a draw of rare windows makes.

        Those take 8 bytes a step for each length of window, and the buffer keeps at most four of them.
        """
        nbytes = self._fields.nbytes + self.ring.ends.nbytes + self.ring.cuts.nbytes
        if self._priorities is not None:
            nbytes += self._priorities.nbytes
        return nbytes

    def memory_report(self) -> MemoryReport:
        """Stored and uncompressed bytes, their ratio and the codec, for each field.

        A ``terminal_observation`` counts as data only in the steps that end an episode.
        """

        def filled_slots(key: Key) -> int:
            if any(name in ROLES["terminal_observation"] for name in path(key)):
                return int(self.ring.ends.sum())
            return int(self.ring.held.sum())

        with self.lock:
            return self._fields.report(filled_slots)

    def __len__(self) -> int:
        """The steps held for each env; where envs have been left out of steps, the fewest that one holds."""
        return len(self.ring)


def as_indices(indices: ArrayLike) -> Indices:
    """Indices of any shape as int64. The ring checks their range."""
    numbers = as_numbers(indices, "indices")
    if numbers.dtype.kind not in "iu" and numbers.size:
        raise ValueError(f"indices must be integers, not {numbers.dtype}")
    return numbers.astype(np.int64, copy=False)
