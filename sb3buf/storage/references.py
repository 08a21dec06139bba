"""Which segments the slots need.

A slot's *reference* is the number of the frame after its item's last, or 0 if it was never written. Each segment
counts the references that need it, so finding the dead ones does not take a pass over the slots.
"""

import numpy as np

from sb3buf._kernels.jit import helper, kernel
from sb3buf._kernels.tables import BLOCK, CONTEXT, COUNT, EVER, FIRST, NEEDS, SEAL_AT, SIZE, STACK, find_segment
from sb3buf.storage.streams import Streams

# Together these keep a store within about 1.5 times what its live items take.
_SPARSE_SHARE, _TOLERATED_WASTE = 3 / 4, 1 / 8


@helper
def _last_segment(segments: np.ndarray, stream: int, count: int, end: int, guess: int) -> int:
    if 0 < end - segments[stream, guess, FIRST] <= segments[stream, guess, COUNT]:
        return guess
    return find_segment(segments, stream, count, end - 1)


@helper
def _count(segments: np.ndarray, stream: int, row: int, end: int, change: int, new: int) -> None:
    start = end - segments[stream, row, STACK]
    while end and row >= 0 and segments[stream, row, FIRST] + segments[stream, row, COUNT] > start:
        segments[stream, row, NEEDS] += change
        segments[stream, row, EVER] += new
        row -= 1


@kernel
def refer(
    index: np.ndarray, row: int, first: int, last: int, envs: np.ndarray, first_ends: np.ndarray,
    last_ends: np.ndarray, segments: np.ndarray, counts: np.ndarray,
) -> int:  # fmt: skip
    """Give some envs of a row, in one column or two, their streams' references. Returns how many it replaced."""
    replaced = 0
    for column in range(first, last + 1):
        for env in envs:
            end = last_ends[env] if column == last else first_ends[env]
            old, index[row, env, column] = np.int64(index[row, env, column]), end
            _count(segments, env, _last_segment(segments, env, counts[env], end, max(counts[env] - 1, 0)), end, 1, 1)
            if old:
                _count(segments, env, _last_segment(segments, env, counts[env], old, np.int64(0)), old, -1, 0)
                replaced += 1
    return replaced


@kernel
def count_all(index: np.ndarray, segments: np.ndarray, counts: np.ndarray) -> None:
    for env in range(index.shape[1]):
        found = np.int64(0)
        for row in range(len(index) if counts[env] else 0):
            for column in range(index.shape[2]):
                end = np.int64(index[row, env, column])
                if end:
                    found = _last_segment(segments, env, counts[env], end, found)
                    _count(segments, env, found, end, 1, 1)


@kernel
def pin(
    references: np.ndarray, slots: np.ndarray, column: int, pins: np.ndarray, segments: np.ndarray, counts: np.ndarray
) -> None:
    """Copy the references of some slots to ``pins``, and count those too, so that their frames stay."""
    for i in range(len(slots)):
        env, end = slots[i] % len(counts), np.int64(references[slots[i], column])
        pins[i] = end
        _count(segments, env, find_segment(segments, env, counts[env], end - 1), end, 1, 0)


@kernel
def unpin(
    references: np.ndarray, slots: np.ndarray, column: int, pins: np.ndarray, undo: bool,
    segments: np.ndarray, counts: np.ndarray,
) -> int:  # fmt: skip
    """Drop the pins, or put them back in their slots. A spent pin is -1. Returns how many references it dropped."""
    dropped = 0
    for i in range(len(slots)):
        env, end = slots[i] % len(counts), pins[i]
        if end >= 0:
            if undo:
                end, references[slots[i], column] = np.int64(references[slots[i], column]), end
            _count(segments, env, find_segment(segments, env, counts[env], end - 1), end, -1, 0)
            pins[i], dropped = -1, dropped + (end > 0)
    return dropped


def slots_to_move(index: np.ndarray, streams: Streams, item_bytes: int) -> np.ndarray:
    """The (rows, envs) mask of slots that keep mostly dead segments or contexts; empty while those waste little."""
    segments = streams.segments
    blocks = streams.blocks.table.take(segments[..., BLOCK], axis=0)
    items = np.maximum(segments[..., EVER], segments[..., COUNT] // np.maximum(segments[..., STACK], 1))
    share = segments[..., NEEDS] / np.maximum(items, 1)
    sparse = (share < _SPARSE_SHARE) & (blocks[..., SEAL_AT] == 0) & (segments[..., NEEDS] > 0)
    sparse[:, 0] = False  # in a ring, the oldest is always on its way out
    spare = _spare_context_bytes(streams, item_bytes)
    if (blocks[..., SIZE] * (1 - share))[sparse].sum() + spare.sum() <= _TOLERATED_WASTE * streams.blocks.nbytes:
        return np.zeros((0, index.shape[1]), np.bool_)
    sparse |= spare[segments[..., CONTEXT]] > 0
    moving = np.zeros(index.shape[:2], np.bool_)
    for env in np.flatnonzero(sparse.any(axis=1)).tolist():
        rows = segments[env, sparse[env]]
        before = np.searchsorted(rows[:, FIRST], ends := index[:, env].astype(np.int64)) - 1
        moving[:, env] = ((before >= 0) & (ends < rows[:, [FIRST, COUNT, STACK]].sum(axis=1)[before])).any(axis=1)
    return moving


def _spare_context_bytes(streams: Streams, item_bytes: int) -> np.ndarray:
    """By block, how far a context outweighs the uncompressed items that need it, where that is far."""
    contexts, sizes = streams.segments[..., CONTEXT], streams.blocks.table[:, SIZE]
    needed = np.bincount(contexts.ravel(), streams.segments[..., NEEDS].ravel(), len(sizes)) * item_bytes
    spare = np.where((needed > 0) & (needed < _SPARSE_SHARE * sizes), sizes - needed, 0)
    spare[streams.context_block] = 0
    if streams.counts.any():  # in a ring, the oldest is on its way out
        spare[contexts[streams.counts.argmax(), 0]] = 0
    return spare
