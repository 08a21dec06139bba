"""One upload for all that a batch sends to the device."""

import numpy as np
import torch as th

from sb3buf._kernels.jit import Bytes
from sb3buf.codecs.contract import as_bytes
from sb3buf.gpu._blockwise import copy, divide
from sb3buf.gpu._runtime import MOST_BLOCKS, cuda, launch, view
from sb3buf.gpu.support import SIMULATED, torch_dtype

_LARGEST_PARCEL = 31 << 20  # torch keeps pinned memory for good, in powers of two
_BLOCKS_PER_COPY = 2 if SIMULATED else 16
_SOURCE, _TARGET, _LENGTH, _COPY_COLUMNS = range(4)  # the table of copies, with addresses on the device


def pinned_bytes(size: int, device: th.device) -> th.Tensor:
    """Memory from which to upload without waiting. torch reuses it, but not before each queued copy from it is over."""
    return th.empty(size, dtype=th.uint8, device="cpu", pin_memory=device.type == "cuda")


class Transfer:
    """Gathers bytes in one pinned parcel. That is uploaded, and a kernel copies each part to its place.

    torch hands the parcel's memory out again only once the upload is over, and the memory on the device only to work
    that is later on the same stream. So nothing here waits.
    """

    def __init__(self, device: th.device) -> None:
        self.device = device
        self.stream = th.cuda.current_stream(device) if device.type == "cuda" else None
        self._start_parcel()

    def _start_parcel(self) -> None:
        self._size = 0
        self._parts: list[tuple[int, int, Bytes]] = []  # each with its start in the parcel, and its target's address
        self._copies: list[int] = []  # the table, row after row
        self._held: list[th.Tensor] = []  # so that their memory goes to no other tensor before the copies are queued

    def tensor(self, array: np.ndarray) -> th.Tensor:
        """A new tensor, which has the array's values after :meth:`send`."""
        tensor = th.empty(array.shape, dtype=torch_dtype(array.dtype), device=self.device)
        self.put(tensor, 0, as_bytes(array))
        return tensor

    def put(self, target: th.Tensor, offset: int, data: Bytes) -> None:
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
        self._copies += source.data_ptr(), target.data_ptr(), size
        self._held += source, target

    def send(self) -> None:
        """Upload the parts, followed by the table of copies, and launch the kernel that carries that out."""
        count = len(self._copies) // _COPY_COLUMNS + len(self._parts)
        if not count:
            return
        table_start = self._size + -self._size % 8
        size = table_start + 8 * _COPY_COLUMNS * count
        parcel = pinned_bytes(size, self.device)
        arrived = th.empty(size, dtype=th.uint8, device=self.device)
        contents = parcel.numpy()
        address = arrived.data_ptr()
        for start, target, part in self._parts:
            contents[start : start + len(part)] = part
            self._copies += address + start, target, len(part)
        contents[table_start:].view(np.int64)[:] = self._copies

        arrived.copy_(parcel, non_blocking=True)
        blocks = min(count * _BLOCKS_PER_COPY, MOST_BLOCKS)
        launch(copy_rows, self.stream, blocks, address + table_start, count)
        self._start_parcel()


def copy_rows(table: int, count: int) -> None:
    """The kernel that carries out the table of ``count`` copies at an address. Several blocks share each copy."""
    for number in range(cuda.blockIdx.x, count * _BLOCKS_PER_COPY, cuda.gridDim.x):
        row_number, piece = divide(number, _BLOCKS_PER_COPY)
        row = view(table + 8 * _COPY_COLUMNS * row_number, _COPY_COLUMNS, np.int64)
        piece_bytes = (row[_LENGTH] // _BLOCKS_PER_COPY + 8) & -8  # rounded up to whole words
        start = min(piece * piece_bytes, row[_LENGTH])
        copy(row[_SOURCE] + start, row[_TARGET] + start, min(piece_bytes, row[_LENGTH] - start))
