"""A copy of a store's segments and contexts on a device."""

import numpy as np
import torch as th

from sb3buf._kernels.jit import Table, kernel
from sb3buf._kernels.tables import BLOCK, BLOCK_COLUMNS, CONTEXT, PIPELINE, SEAL_AT, SERIAL, SIZE, USED
from sb3buf.gpu._runtime import Stream
from sb3buf.gpu._transfer import Transfer
from sb3buf.storage.streams import Streams

_GRAIN = 512  # torch rounds each allocation up to this


class Mirror:
    """A tensor for each block, with its records or its context so far. The index stays on the host."""

    def __init__(self) -> None:
        self.addresses = np.zeros(1, np.int64)  # by block
        self._tensors: dict[int, th.Tensor] = {}
        self._seen = np.zeros((1, BLOCK_COLUMNS), np.int64)  # the store's table of blocks, when this last caught up
        self._stream: Stream = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def catch_up(self, streams: Streams, unwanted: list[int], transfer: Transfer) -> None:
        """Add what is new in a store to a transfer. If that is not sent, the mirror must be discarded.

        :param unwanted: the numbers of pipelines whose blocks are left out.
        """
        self._follow_stream(transfer.stream)
        table = streams.blocks.table
        new_ids = len(table) - len(self._seen)
        if new_ids:
            self._seen = np.pad(self._seen, ((0, new_ids), (0, 0)))
            self.addresses = np.pad(self.addresses, (0, new_ids))

        changed = np.empty(len(table), np.int64)
        count = _list_changes(table, self._seen, changed)
        skipped = None  # worked out only if there is a new block
        for block in changed[:count].tolist():
            now = table[block].tolist()
            before = self._seen[block].tolist()
            self._seen[block] = now
            if now[SERIAL] != before[SERIAL]:  # the block was dropped, and its id may be another's
                self._tensors.pop(block, None)
                self.addresses[block] = 0
            if block in self._tensors:
                start = before[USED]
            else:
                if skipped is None:
                    skipped = _blocks_of(unwanted, streams.segments)
                if block in skipped or not now[USED]:
                    continue
                start = 0
            # An open block gets room to grow in, and a sealed one gives that back.
            size = now[SIZE] if now[SEAL_AT] else now[USED]
            self._resize(block, size, start, transfer)
            transfer.put(self._tensors[block], start, streams.blocks.arrays[block][start : now[USED]])

    def _resize(self, block: int, size: int, kept: int, transfer: Transfer) -> None:
        """Give a block a tensor of this size, which keeps its first ``kept`` bytes."""
        old = self._tensors.get(block)
        size += -size % _GRAIN
        if old is not None and old.nbytes == size:
            return
        new = th.empty(size, dtype=th.uint8, device=transfer.device)
        self._tensors[block] = new
        self.addresses[block] = new.data_ptr()
        if old is not None:
            transfer.copy(old, new, kept)

    def _follow_stream(self, stream: Stream) -> None:
        """torch orders work, and reuses memory, only within a stream. So a new one is told of the work before it."""
        if stream is not None and self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for tensor in self._tensors.values():
                tensor.record_stream(stream)
        self._stream = stream


def _blocks_of(pipelines: list[int], segments: Table) -> set[int]:
    """The segments and contexts that only these pipelines use."""
    if not pipelines:
        return set()
    blocks = segments[..., [BLOCK, CONTEXT]]
    is_theirs = np.isin(segments[..., PIPELINE], pipelines)
    return set(np.setdiff1d(blocks[is_theirs], blocks[~is_theirs]).tolist())


@kernel
def _list_changes(table: Table, seen: Table, changed: Table) -> int:
    """List the blocks that have come, gone, grown or been sealed. Returns their number."""
    count = 0
    for block in range(len(table)):
        for column in (SERIAL, USED, SEAL_AT):
            if table[block, column] != seen[block, column]:
                changed[count] = block
                count += 1
                break
    return count
