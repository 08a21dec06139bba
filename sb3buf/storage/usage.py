"""Where a store's bytes go."""  # GOES

from collections.abc import Iterator

import numpy as np

from sb3buf._kernels.tables import (
    BLOCK,
    CONTEXT,
    COUNT,
    ENTRY,
    FIRST,
    OFFSET_BITS,
    OFFSET_MASK,
    PADDING,
    PIPELINE,
    RAW,
    SEAL_AT,
    SIZE,
    STACK,
    USED,
)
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
    charged = np.zeros(store.rows + 1, np.int64)
    with store.lock:
        for segment, rows in _first_needs(store, env):
            np.add.at(charged, rows, np.diff(_record_ends(store, segment), prepend=0) + ENTRY)
    return charged[:-1]


def context_bytes(store: Store, order: np.ndarray) -> np.ndarray:
    """For each row and env, the bytes of dictionaries that its records are the first to use.

    Nothing records when a dictionary grew, so a codec that has ``_date_context`` reads that from its records. It gets
    a segment's bytes, a (start, stop, kind, date) for each record, the context, and a date for each byte of that, which
    it lowers to the date of any record that uses the byte. The contexts of other codecs are charged to nobody.

    :param order: for each row and env, another number from 0 up to their count, which is larger for a later step.
    """
    never, dates = order.size + 1, {}
    with store.lock:
        blocks = store.streams.blocks
        for env in range(store.envs):
            date_of_row = np.append(order[:, env] + 1, 0)  # what an overwritten frame used was there before
            for segment, rows in _first_needs(store, env):
                pipeline, number = store.pipelines[segment[PIPELINE]], segment[CONTEXT]
                if not number or not (date_context := getattr(pipeline.codec, "_date_context", None)):
                    continue
                context, data = blocks.arrays[number][: blocks.table[number, USED]], blocks.arrays[segment[BLOCK]]
                if number not in dates:
                    dates[number] = np.full(context.size, never)
                stops = np.minimum(_record_ends(store, segment), data.size - PADDING)
                kinds = _entries(store, segment) >> OFFSET_BITS
                records = np.column_stack([np.append(0, stops)[:-1], stops, kinds, date_of_row[rows]])
                date_context(pipeline.coded, data, records[kinds != RAW], context, dates[number])
    return np.bincount(np.concatenate([[never], *dates.values()]))[order + 1]


def newest_record(store: Store, env: int) -> bytes:
    """The record of the frame that an env stored last."""
    with store.lock:
        segment = store.streams.segments[env, store.streams.counts[env] - 1]
        start, stop = [0, 0, *_record_ends(store, segment)][-2:]
        return store.streams.blocks.arrays[segment[BLOCK]][start:stop].tobytes()


def _first_needs(store: Store, env: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each segment of an env, with the first row to need each of its frames, or ``store.rows`` where none does."""
    segments = store.streams.segments[env, : store.streams.counts[env]]
    if not len(segments):
        return
    references = store.index.references[:, env, ::-1].T.astype(np.int64).ravel()  # a next_obs comes before the equal obs
    ends, first_needs = np.unique(references, return_index=True)
    starts = ends - segments[np.searchsorted(segments[:, FIRST], ends) - 1, STACK]
    for segment in segments:
        frames = segment[FIRST] + np.arange(segment[COUNT])
        items = np.minimum(np.searchsorted(ends, frames, "right"), len(ends) - 1)
        needed = (starts[items] <= frames) & (frames < ends[items])
        yield segment, np.where(needed, first_needs[items] % store.rows, store.rows)


def _entries(store: Store, segment: np.ndarray) -> np.ndarray:
    block = store.streams.blocks.arrays[segment[BLOCK]]
    return block[block.size - ENTRY * segment[COUNT] :].view("<u4")[::-1].astype(np.int64)


def _record_ends(store: Store, segment: np.ndarray) -> np.ndarray:
    return _entries(store, segment) & OFFSET_MASK
