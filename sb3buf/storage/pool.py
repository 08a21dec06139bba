"""Memory for decoded batches. Touching fresh pages costs more than decoding, so it is reused."""

import sys

import numpy as np

ALIGNMENT = 64  # as torch aligns its own tensors; BLAS may round differently otherwise
_MOST_BLOCKS, _MOST_BYTES = 12, 256 << 20


class _Owner(np.ndarray):
    """Views of a block refer to the block, not to this, because NumPy stops at a change of type."""


def allocate(size: int) -> np.ndarray:
    owner = _Owner(size + ALIGNMENT, np.uint8)
    return np.ndarray(size, np.uint8, owner, -owner.ctypes.data % ALIGNMENT)


def is_decoded(array: np.ndarray) -> bool:
    """Whether ``array`` came out of a store, so that nothing else will write to it."""
    return type(getattr(array.base, "base", None)) is _Owner


def _references(blocks: list[np.ndarray], number: int) -> int:
    return sys.getrefcount(blocks[number])


_UNUSED = _references([np.empty(0)], 0)


class Pool:
    """Hands a block out again only when no array or tensor refers to it."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in self._blocks)

    def take(self, size: int) -> np.ndarray:
        blocks = self._blocks
        for number in range(len(blocks)):
            if size <= blocks[number].size <= 4 * size and _references(blocks, number) == _UNUSED:
                return blocks[number]
        block = allocate(size)
        blocks.append(block)
        while len(blocks) > _MOST_BLOCKS or self.nbytes > _MOST_BYTES:
            del blocks[0]
        return block
