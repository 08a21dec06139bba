"""Byte arrays with stable ids: all the memory that a decoder reads."""

from itertools import compress

import numpy as np

from sb3buf._kernels.tables import ADDRESS, BLOCK_COLUMNS, SEAL_AT, SERIAL, SIZE, USED
from sb3buf.io.mapping import file_behind
from sb3buf.storage.atomic import finish

ARRAY_OVERHEAD = 160  # an ndarray object, its shape, its slots in the lists, and malloc's header
_NOTHING = np.zeros(0, np.uint8)


class Blocks:
    """A block keeps its id, and the bytes it has used, until it is dropped. Id 0 is always empty.

    Kernels reach blocks by address, and Ctrl-C can strike at any call. So an address and the array that
    it points to change together, without a call in between.
    """

    def __init__(self) -> None:
        self.table = np.zeros((1, BLOCK_COLUMNS), np.int64)
        self.arrays = [_NOTHING]
        self.files = np.zeros(1, np.int64)  # for a block in a mapped file, that file's address; else 0
        self.newly_sealed = True  # whether a sealed block may have come into memory since they were last spilled
        self._totals = 0, 0  # the bytes of all arrays, and of those in files
        self._serial = 0
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return self._totals[0] + self.table.nbytes

    @property
    def disk_bytes(self) -> int:
        return self._totals[1]

    def cost(self, size: int, count: int = 1) -> int:
        """The most that adding blocks of this size will take."""
        return count * (size + ARRAY_OVERHEAD) + self._ids_to_add(count) * self.table[0].nbytes

    def add(self, arrays: list[np.ndarray], used: int | list[int], seal_at: int) -> list[int]:
        if more := self._ids_to_add(len(arrays)):
            count = len(self.table)
            longer = np.pad(self.table, ((0, more), (0, 0))), np.pad(self.files, (0, more))
            (self.table, self.files), self.arrays = longer, self.arrays + [_NOTHING] * more
            self._free[:0] = range(count + more - 1, count - 1, -1)
        numbers = [self._free.pop() for _ in arrays]
        sizes, serials = [data.size for data in arrays], range(self._serial + 1, self._serial + 1 + len(arrays))
        rows = np.empty((len(arrays), BLOCK_COLUMNS), np.int64)
        rows[:, ADDRESS], rows[:, SIZE], rows[:, SERIAL] = [data.ctypes.data for data in arrays], sizes, serials
        rows[:, USED], rows[:, SEAL_AT] = used, seal_at
        for number, data in zip(numbers, arrays, strict=True):  # first, for an array without an address does no harm
            self.arrays[number] = data
        held = self._totals[0] + sum(sizes) + ARRAY_OVERHEAD * len(arrays)
        files = [0] * len(arrays) if seal_at else list(map(_file_of, arrays))  # an open block is in memory
        totals = held, self.disk_bytes + sum(compress(sizes, files))
        self.table[numbers], self.files[numbers], self._serial, self._totals = rows, files, serials.stop - 1, totals
        return numbers

    def _ids_to_add(self, count: int) -> int:
        return 0 if count <= len(self._free) else len(self.table) // 8 + count - len(self._free)

    def move(self, number: int, data: np.ndarray) -> None:
        """Put a copy in a block's place: a larger one, a smaller one, or one in a file."""
        place, file, old = (data.ctypes.data, data.size), _file_of(data), self.arrays[number].size
        on_disk = self.disk_bytes + (data.size if file else 0) - (old if self.files[number] else 0)
        # The old array may be the last of a file, whose release is a call. So it is kept until all is assigned.
        totals, _kept = (self._totals[0] + data.size - old, on_disk), self.arrays[number]
        self.table[number, ADDRESS : SIZE + 1], self.files[number], self.arrays[number], self._totals = (
            place, file, data, totals
        )  # fmt: skip

    def seal(self, number: int, data: np.ndarray) -> None:
        """Put the last copy in an open block's place."""
        self.move(number, data)  # first, for a save takes a sealed block's array to be one that never changes
        self.table[number, SEAL_AT], self.newly_sealed = 0, True

    def keep_only(self, numbers: np.ndarray) -> None:
        dead = self.table[:, SERIAL] > 0
        dead[numbers] = False
        if dead.any():
            finish(self._drop, dead)

    def _drop(self, dead: np.ndarray) -> None:
        self.table[dead] = self.files[dead] = 0
        for number in np.flatnonzero(dead).tolist():
            self.arrays[number] = _NOTHING
        self._free = np.flatnonzero(self.table[:, SERIAL] == 0)[:0:-1].tolist()
        sizes, count = self.table[:, SIZE], len(self.table) - 1 - len(self._free)
        self._totals = int(sizes.sum()) + ARRAY_OVERHEAD * count, int(sizes[self.files != 0].sum())


def _file_of(data: np.ndarray) -> int:
    file = None if data.base is None else file_behind(data)
    return file.address if file else 0
