"""One upload for all that a batch sends to the device."""

import numpy as np
import torch as th

from sb3buf.codecs.contract import as_bytes
from sb3buf.gpu._blockwise import COPY_COLUMNS, copy_rows
from sb3buf.gpu._runtime import grid, launch
from sb3buf.gpu.pinned import pinned_bytes
from sb3buf.gpu.support import torch_dtype

_PIECE_BYTES = 16 << 10  # what one block copies
_LARGEST_PARCEL = 31 << 20  # torch keeps pinned memory for good, in powers of two


class Transfer:
    """Gathers bytes in one pinned parcel. That is uploaded, and a kernel copies each part to its place.

    torch hands the parcel's memory out again only once the upload is over, and the memory on the device only to work
    that is later on the same stream. So nothing here waits.
    """

    def __init__(self, device: th.device) -> None:
        self.device = device
        self._start()

    def tensor(self, array: np.ndarray) -> th.Tensor:
        """A new tensor, which has the array's values after :meth:`send`."""
        tensor = th.empty(array.shape, dtype=torch_dtype(array.dtype), device=self.device)
        self.put(tensor, 0, as_bytes(array))
        return tensor

    def put(self, target: th.Tensor, offset: int, data: np.ndarray) -> None:
        """Write bytes to a tensor. They must stay as they are until :meth:`send`."""
        address = target.data_ptr() + offset
        for start in range(0, len(data), _LARGEST_PARCEL):
            part = data[start : start + _LARGEST_PARCEL]
            if self._size + len(part) > _LARGEST_PARCEL:  # as when a whole store is first mirrored
                self.send()
            self._size += (address - self._size) % 8  # aligned as its target is
            self._parts.append((self._size, address + start, part))
            self._size += len(part)
            self._held.append(target)

    def copy(self, source: th.Tensor, target: th.Tensor, size: int) -> None:
        """Copy the first bytes of one tensor on the device to another."""
        self._rows += _pieces(source.data_ptr(), target.data_ptr(), size)
        self._held += source, target

    def send(self) -> None:
        count = len(self._rows) // COPY_COLUMNS + sum(-(-len(part) // _PIECE_BYTES) for *_, part in self._parts)
        if count:
            table = self._size + -self._size % 8
            parcel = pinned_bytes(table + 8 * COPY_COLUMNS * count, self.device)
            arrived = th.empty(parcel.shape, dtype=th.uint8, device=self.device)
            contents, address, rows = parcel.numpy(), arrived.data_ptr(), self._rows
            for start, target, part in self._parts:
                contents[start : start + len(part)] = part
                rows += _pieces(address + start, target, len(part))
            contents[table:].view(np.int64)[:] = rows
            arrived.copy_(parcel, non_blocking=True)
            launch(copy_rows, self.device, grid(count), address + table, count)
        self._start()

    def _start(self) -> None:
        self._size = 0
        self._parts: list[tuple[int, int, np.ndarray]] = []
        self._rows: list[int] = []
        self._held: list[th.Tensor] = []  # so that their memory goes to no other tensor before the copies are queued


def _pieces(source: int, target: int, size: int) -> list[int]:
    starts = range(0, size, _PIECE_BYTES)
    return [it for start in starts for it in (source + start, target + start, min(size - start, _PIECE_BYTES))]
