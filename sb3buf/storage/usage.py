"""Where a store's bytes go."""

import numpy as np

from sb3buf._kernels.tables import BLOCK, COUNT, ENTRY, FIRST, OFFSET_MASK, SEAL_AT, SIZE, STACK, USED
from sb3buf.storage.store import Store


def payload_bytes(store: Store) -> int:
    """The records held, with their entries and contexts: what grows with the frames."""
    with store.lock:
        return int(store.streams.blocks.table[:, USED].sum() + ENTRY * store.streams.segments[..., COUNT].sum())


def tail_slack(store: Store) -> int:
    """The room that is left in the open segments."""
    with store.lock:
        segments = store.streams.segments
        blocks = store.streams.blocks.table[segments[..., BLOCK]]
        return int(
            (blocks[..., SIZE] - blocks[..., USED] - ENTRY * segments[..., COUNT])[blocks[..., SEAL_AT] > 0].sum()
        )


def row_bytes(store: Store, env: int) -> np.ndarray:
    """For each row, the records and entries of the frames that it was the first to need. Contexts are left out."""
    with store.lock:
        segments = store.streams.segments[env, : store.streams.counts[env]].copy()
        sizes = [np.diff(_record_ends(store, segment), prepend=0) + ENTRY for segment in segments]
        references = store._index[:, env, ::-1].T.astype(np.int64).ravel()  # a next_obs comes before the equal obs
    if not sizes:
        return np.zeros(store.rows, np.int64)
    numbers = np.concatenate([first + np.arange(count) for first, count in segments[:, [FIRST, COUNT]]])
    before = np.cumsum(np.concatenate([[0], *sizes]))
    ends, first_needs = np.unique(references, return_index=True)
    stacks = segments[np.searchsorted(segments[:, FIRST], ends) - 1, STACK]
    starts = np.maximum(ends - stacks, np.append(0, ends[:-1]))
    charged = np.zeros(len(references), np.int64)
    charged[first_needs] = before[np.searchsorted(numbers, ends)] - before[np.searchsorted(numbers, starts)]
    return charged.reshape(-1, store.rows).sum(axis=0)


def newest_record(store: Store, env: int) -> bytes:
    """The record of the frame that an env stored last."""
    with store.lock:
        segment = store.streams.segments[env, store.streams.counts[env] - 1]
        start, stop = [0, 0, *_record_ends(store, segment)][-2:]
        return store.streams.blocks.arrays[segment[BLOCK]][start:stop].tobytes()


def _record_ends(store: Store, segment: np.ndarray) -> np.ndarray:
    block = store.streams.blocks.arrays[segment[BLOCK]]
    entries = block[block.size - ENTRY * segment[COUNT] :].view("<u4")[::-1]
    return entries.astype(np.int64) & OFFSET_MASK
