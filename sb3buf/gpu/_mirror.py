"""A copy of a store's segments and contexts on a device."""

import numpy as np
import torch as th

from sb3buf._kernels.tables import BLOCK, CONTEXT, PIPELINE, SEAL_AT, SIZE, USED
from sb3buf.gpu._transfer import Transfer
from sb3buf.storage.streams import Streams

_GRAIN = 512  # torch rounds each allocation up to this


class Mirror:
    """A tensor for each block, with its records or its context so far. The index stays on the host."""

    def __init__(self, device: th.device) -> None:
        self.device = device
        self.addresses = np.zeros(1, np.int64)  # by block
        self._tensors: dict[int, th.Tensor] = {}
        self._seen: np.ndarray | None = None
        self._totals: tuple[int, ...] = ()
        self._stream: th.cuda.Stream | None = None

    @property
    def nbytes(self) -> int:
        return sum(it.nbytes for it in self._tensors.values())

    def catch_up(self, streams: Streams, unwanted: list[int], transfer: Transfer) -> None:
        """Add what is new to a transfer, but for the blocks of ``unwanted`` pipelines. Discard this if that fails."""
        self._follow_stream()
        blocks = streams.blocks
        if self._totals == (totals := (streams.record_bytes, streams.context_bytes, blocks.nbytes)):
            return
        dropped, appended, sealed, self._seen = blocks.changes(self._seen)
        if len(self.addresses) < len(blocks.table):
            self.addresses = np.pad(self.addresses, (0, len(blocks.table) - len(self.addresses)))
        for number in dropped:
            self._tensors.pop(number, None)
            self.addresses[number] = 0
        if unwanted and any(number not in self._tensors for number, _, _ in appended):
            named, left = streams.segments[..., BLOCK : CONTEXT + 1], np.isin(streams.segments[..., PIPELINE], unwanted)
            skipped = set(np.setdiff1d(named[left], named[~left]).tolist())
            appended = [it for it in appended if it[0] not in skipped]
        for number, start, stop in appended:
            start = start if number in self._tensors else 0
            is_open = blocks.table.item(number, SEAL_AT)
            self._resize(number, blocks.table.item(number, SIZE) if is_open else stop, start, transfer)
            transfer.put(self._tensors[number], start, blocks.arrays[number][start:stop])
        for number in sealed:
            if number in self._tensors:
                self._resize(number, used := blocks.table.item(number, USED), used, transfer)
        self._totals = totals

    def _resize(self, number: int, size: int, kept: int, transfer: Transfer) -> None:
        old, size = self._tensors.get(number), size + -size % _GRAIN
        if old is None or old.nbytes != size:
            new = self._tensors[number] = th.empty(size, dtype=th.uint8, device=self.device)
            self.addresses[number] = new.data_ptr()
            if old is not None:
                transfer.copy(old, new, kept)

    def _follow_stream(self) -> None:
        """torch orders work, and reuses memory, only within a stream. So a new one is told of the work before it."""
        if self.device.type == "cuda" and (stream := th.cuda.current_stream(self.device)) != self._stream:
            if self._stream is not None:
                stream.wait_stream(self._stream)
                for tensor in self._tensors.values():
                    tensor.record_stream(stream)
            self._stream = stream
