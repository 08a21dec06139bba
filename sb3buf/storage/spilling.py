"""Moving a store's sealed blocks from memory to packs in a directory."""

from contextlib import suppress

import numpy as np

from sb3buf._kernels.tables import SEAL_AT, SIZE
from sb3buf.codecs.contract import FormatError
from sb3buf.io.checksums import verify
from sb3buf.io.mapping import file_behind
from sb3buf.io.packs import Pack, PackWriter
from sb3buf.storage.blocks import Blocks

# A pack is deleted with its last block. Blocks die roughly in the order in which they were sealed, but not all do.
_TOLERATED_WASTE, _SPARSE_SHARE, _PACKS_AT_ONCE = 1 / 8, 7 / 8, 2


def spill(blocks: Blocks, writer: PackWriter) -> None:
    """If this raises, each block is whole, in its old place or its new one."""
    table = blocks.table
    for number in np.flatnonzero((table[:, SEAL_AT] == 0) & (table[:, SIZE] > 0) & (blocks.files == 0)).tolist():
        spill_block(blocks, number, writer)
    if writer.has_new_pack:  # often enough, since each pack is a small share of the whole
        stragglers = _stragglers(blocks, writer).tolist()
        with suppress(FormatError):  # damaged blocks stay under the checksum that shows it
            verify(blocks.arrays[number] for number in stragglers)
            for number in stragglers:
                spill_block(blocks, number, writer)
        writer.has_new_pack = False
    blocks.newly_sealed = False


def spill_block(blocks: Blocks, number: int, writer: PackWriter) -> None:
    blocks.move(number, writer.keep(blocks.arrays[number], blocks.disk_bytes))


def _stragglers(blocks: Blocks, writer: PackWriter) -> np.ndarray:
    """The blocks that are left in the emptiest packs, once packs waste much."""
    files, examples, which = np.unique(blocks.files, return_index=True, return_inverse=True)
    used = np.bincount(which, blocks.table[:, SIZE])
    packs = [file_behind(blocks.arrays[number]) for number in examples.tolist()]
    ours = [it.written[0] if isinstance(it, Pack) and it.scratch and it is not writer.pack else 0 for it in packs]
    sizes = np.maximum(ours, used)
    if (sizes - used).sum() <= _TOLERATED_WASTE * blocks.disk_bytes:
        return files[:0]
    shares = np.where(sizes > used, used / np.maximum(sizes, 1), 1)
    emptiest = np.argsort(shares)[:_PACKS_AT_ONCE]
    return np.flatnonzero(np.isin(which, emptiest[shares[emptiest] < _SPARSE_SHARE]))
