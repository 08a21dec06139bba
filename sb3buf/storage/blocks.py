"""Blocks: byte arrays with stable ids. They are all the memory that a decoder reads.

A block is a segment or a context. It is *open* while it is appended to, and *sealed* afterwards. A sealed block never
changes, so it can be *spilled*: written to a pack in a directory, and replaced by its mapping. No kernel can tell.
"""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from sb3buf._kernels.jit import Bytes, Table
from sb3buf._kernels.tables import BLOCK_COLUMNS, SEAL_AT, SERIAL, SIZE, USED
from sb3buf.codecs.contract import FormatError
from sb3buf.io.checksums import verify
from sb3buf.io.mapping import file_behind
from sb3buf.io.packs import Pack, PackWriter
from sb3buf.storage.atomic import atomically

Mask = NDArray[np.bool_]

ARRAY_OVERHEAD = 160  # an ndarray object, its shape, its slots in the lists, and malloc's header
_NOTHING = np.zeros(0, np.uint8)  # the array of id 0, and of each free id

# A pack is deleted with its last block. Blocks die roughly in the order in which they were sealed, but not all do. So
# once packs waste this share of the disk, the blocks of a few sparse ones are moved.
_TOLERATED_WASTE = 1 / 8
_SPARSE_SHARE = 7 / 8
_PACKS_AT_ONCE = 2


class Blocks:
    """The blocks of one store. Each keeps its id, and the bytes that it has used, until it is dropped.

    Kernels reach a block by the address in ``table``, and Ctrl-C can strike at any call. So an address and its array
    change in one statement, without a call in between.
    """

    def __init__(self) -> None:
        self.table = np.zeros((1, BLOCK_COLUMNS), np.int64)  # a row for each id; id 0 is always empty
        self.arrays = [_NOTHING]
        self.files = np.zeros(1, np.int64)  # for a block in a mapped file, that file's address; else 0
        self.disk_bytes = 0  # the part of nbytes that lies in files
        self.packs: PackWriter | None = None  # where sealed blocks go, if they leave memory
        self.awaits_spill = True  # a block may have been sealed since the last spill
        self._array_bytes = 0
        self._serial = 0
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return self._array_bytes + self.table.nbytes

    def is_open(self, numbers: int | Table) -> Mask:
        return self.table[numbers, SEAL_AT] > 0

    def used_part(self, number: int) -> Bytes:
        return self.arrays[number][: self.table[number, USED]]

    def cost(self, size: int, count: int) -> int:
        """The most that ``count`` new blocks of this size will take."""
        return count * (size + ARRAY_OVERHEAD) + self._ids_to_add(count) * self.table[0].nbytes

    def reserve(self, count: int) -> None:
        """Have this many ids free."""
        more = self._ids_to_add(count)
        if more:
            table = np.pad(self.table, ((0, more), (0, 0)))
            files = np.pad(self.files, (0, more))
            # One statement, against Ctrl-C.
            self.table, self.files, self.arrays = table, files, self.arrays + [_NOTHING] * more
            self._free[:0] = reversed(range(len(table) - more, len(table)))

    def add(self, data: Bytes, used: int, seal_at: int) -> int:
        """Make an array a block, and return its id."""
        self.reserve(1)
        number = self._free.pop()
        self._serial += 1
        self.put(number, data, used, seal_at, self._serial)
        return number

    def put(self, number: int, data: Bytes, *columns: int) -> None:
        """Give a block an array: its first, or a copy that is larger, smaller or in a file.

        :param columns: new values for the table's columns from USED on.
        """
        old = self.arrays[number]  # held to the end, since releasing the last array of a file is a call
        array_bytes = self._array_bytes + data.size - old.size
        if old is _NOTHING:
            array_bytes += ARRAY_OVERHEAD
        disk_bytes = self.disk_bytes
        if self.files[number]:
            disk_bytes -= old.size
        address = 0
        file = file_behind(data)
        if file:
            address = file.address
            disk_bytes += data.size
        row = (data.ctypes.data, data.size, *columns)
        end = len(row)
        values = (row, address, data, array_bytes, disk_bytes)
        # One statement, against Ctrl-C.
        self.table[number, :end], self.files[number], self.arrays[number], self._array_bytes, self.disk_bytes = values

    def seal(self, number: int, data: Bytes) -> None:
        """Put the last copy in an open block's place."""
        self.put(number, data)  # first, for a save takes a sealed block's array to be one that never changes
        self.awaits_spill = True
        self.table[number, SEAL_AT] = 0

    def drop(self, is_dead: Mask) -> None:
        """Free some blocks, given a flag for each id."""
        if is_dead.any():
            atomically(self._drop, is_dead)

    def recount(self) -> None:
        """Work the totals out afresh, which :meth:`put` only adjusts."""
        sizes = self.table[:, SIZE]
        self._array_bytes = int(sizes.sum() + ARRAY_OVERHEAD * np.count_nonzero(self.table[:, SERIAL]))
        self.disk_bytes = int(sizes[self.files != 0].sum())

    def verify(self) -> None:
        """Raise FormatError if a block on disk has been damaged."""
        verify(self.arrays)

    def spill(self, number: int) -> None:
        """Move a sealed block to the directory, if there is one."""
        if self.packs:
            self.put(number, self.packs.keep(self.arrays[number], self.disk_bytes))

    def spill_sealed(self) -> None:
        """Spill each sealed block that is in memory. If this raises, each is whole, in its old place or its new one."""
        if not self.packs:
            return
        is_waiting = (self.table[:, SEAL_AT] == 0) & (self.table[:, SIZE] > 0) & (self.files == 0)
        for number in np.flatnonzero(is_waiting).tolist():
            self.spill(number)
        if self.packs.has_new_pack:  # often enough, since each pack is a small share of the whole
            stragglers = self._find_stragglers(self.packs.pack)
            with suppress(FormatError):  # damaged blocks stay under the checksum that shows it
                verify(self.arrays[number] for number in stragglers)
                for number in stragglers:
                    self.spill(number)
            self.packs.has_new_pack = False
        self.awaits_spill = False

    def _ids_to_add(self, count: int) -> int:
        missing = count - len(self._free)
        if missing <= 0:
            return 0
        return missing + len(self.table) // 8

    def _drop(self, is_dead: Mask) -> None:
        self.table[is_dead] = 0
        self.files[is_dead] = 0
        for number in np.flatnonzero(is_dead).tolist():
            self.arrays[number] = _NOTHING
        # Ids are popped from the end, the lowest first. Id 0 is left out.
        self._free = np.flatnonzero(self.table[:, SERIAL] == 0)[:0:-1].tolist()
        self.recount()

    def _find_stragglers(self, open_pack: Pack | None) -> Table:
        """The blocks that are left in the emptiest of our own packs, once packs waste much."""
        waste = 0
        sparse_shares = {}
        for file, example in zip(*np.unique(self.files, return_index=True), strict=True):
            pack = file_behind(self.arrays[example])
            if isinstance(pack, Pack) and pack.scratch and pack is not open_pack:
                size, _ = pack.written
                used = self.table[self.files == file, SIZE].sum()
                waste += size - used
                if used < _SPARSE_SHARE * size:
                    sparse_shares[file] = used / size
        emptiest = []
        if waste > _TOLERATED_WASTE * self.disk_bytes:
            emptiest = sorted(sparse_shares, key=sparse_shares.__getitem__)[:_PACKS_AT_ONCE]
        return np.flatnonzero(np.isin(self.files, emptiest))
