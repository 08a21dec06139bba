"""Byte arrays with stable ids: all the memory that a decoder reads."""

from typing import NamedTuple

import numpy as np

from sb3buf._kernels.tables import ADDRESS, BLOCK_COLUMNS, SEAL_AT, SERIAL, SIZE, USED
from sb3buf.storage.atomic import finish

ARRAY_OVERHEAD = 160  # an ndarray object, its shape, its list slot and malloc's header
_NOTHING = np.zeros(0, np.uint8)


class Changes(NamedTuple):
    """What a copy of the blocks must do to catch up, in this order. ``seen`` is for the next call."""

    dropped: list[int]
    appended: list[tuple[int, int, int]]  # a block, and where its new bytes start and stop
    sealed: list[int]  # these will grow no more
    seen: np.ndarray


class Blocks:
    """A block keeps its id, and the bytes it has used, until it is dropped. Id 0 is always empty.

    Kernels reach blocks by address, and Ctrl-C can strike at any call. So an address and the array that
    it points to change together, without a call in between.
    """

    def __init__(self) -> None:
        self.table = np.zeros((1, BLOCK_COLUMNS), np.int64)
        self.arrays = [_NOTHING]
        self._held = self._serial = 0
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return self._held + self.table.nbytes

    def cost(self, size: int, count: int = 1) -> int:
        """The most that adding blocks of this size will take."""
        return count * (size + ARRAY_OVERHEAD) + self._ids_to_add(count) * self.table[0].nbytes

    def add(self, arrays: list[np.ndarray], used: int | list[int], seal_at: int) -> list[int]:
        if more := self._ids_to_add(len(arrays)):
            count = len(self.table)
            self.table, self.arrays = np.pad(self.table, ((0, more), (0, 0))), self.arrays + [_NOTHING] * more
            self._free[:0] = range(count + more - 1, count - 1, -1)
        numbers = [self._free.pop() for _ in arrays]
        sizes, serials = [data.size for data in arrays], range(self._serial + 1, self._serial + 1 + len(arrays))
        rows = np.empty((len(arrays), BLOCK_COLUMNS), np.int64)
        rows[:, ADDRESS], rows[:, SIZE], rows[:, SERIAL] = [data.ctypes.data for data in arrays], sizes, serials
        rows[:, USED], rows[:, SEAL_AT] = used, seal_at
        for number, data in zip(numbers, arrays, strict=True):  # first, for an array without an address does no harm
            self.arrays[number] = data
        held = self._held + sum(sizes) + ARRAY_OVERHEAD * len(arrays)
        self.table[numbers], self._serial, self._held = rows, serials.stop - 1, held
        return numbers

    def _ids_to_add(self, count: int) -> int:
        return 0 if count <= len(self._free) else len(self.table) // 8 + count - len(self._free)

    def move(self, number: int, data: np.ndarray) -> None:
        """Put a larger or a smaller copy in a block's place."""
        place, held = (data.ctypes.data, data.size), self._held + data.size - self.arrays[number].size
        self.table[number, ADDRESS : SIZE + 1], self.arrays[number], self._held = place, data, held

    def keep_only(self, numbers: np.ndarray) -> None:
        dead = self.table[:, SERIAL] > 0
        dead[numbers] = False
        if dead.any():
            finish(self._drop, dead)

    def _drop(self, dead: np.ndarray) -> None:
        self.table[dead] = 0
        for number in np.flatnonzero(dead).tolist():
            self.arrays[number] = _NOTHING
        self._free = np.flatnonzero(self.table[:, SERIAL] == 0)[:0:-1].tolist()
        self._held = int(self.table[:, SIZE].sum()) + ARRAY_OVERHEAD * (len(self.table) - 1 - len(self._free))

    def changes(self, seen: np.ndarray | None = None) -> Changes:
        """What has happened since the call that returned ``seen``; without it, since the start."""
        now, then = self.table.copy(), np.zeros_like(self.table)
        if seen is not None:
            then[: len(seen)] = seen
        replaced = then[:, SERIAL] != now[:, SERIAL]
        dropped = np.flatnonzero(replaced & (then[:, SERIAL] > 0)).tolist()
        starts = np.where(replaced, 0, then[:, USED])
        appended = [(n, int(starts[n]), int(now[n, USED])) for n in np.flatnonzero(now[:, USED] > starts).tolist()]
        sealed = (now[:, SERIAL] > 0) & (now[:, SEAL_AT] == 0) & (replaced | (then[:, SEAL_AT] > 0))
        return Changes(dropped, appended, np.flatnonzero(sealed).tolist(), now)
