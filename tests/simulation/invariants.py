"""What must hold inside a store and a sum tree between calls, worked out with NumPy."""

from itertools import compress

import numpy as np

from sb3buf._kernels import tables as t
from sb3buf.codecs.transforms import ValueTable
from sb3buf.io.mapping import file_behind
from sb3buf.storage.blocks import ARRAY_OVERHEAD
from sb3buf.storage.budget import Budget
from sb3buf.storage.store import Store


def check_store(store):
    for part in store.parts:
        _check_part(part)
    places = [store.index.by_slot != 0]
    for grouping in store._groupings:
        first, *others = (member.index.by_slot != 0 for member in grouping.members)
        assert all((first == it).all() for it in others), "an item has only some of its groups"
        places.append(first)
    assert np.sum(places, axis=0).max() <= 1, "an item lies in two places"
    assert [*store.members] == [member for it in store._groupings for member in it.members], "a member is not listed"
    assert store.active in (None, *store._groupings), "the active grouping is not listed"


def _check_part(store):
    assert not store.index.has_journal, "a closed journal still holds sweeps back"
    streams = store.streams
    segments, in_use = streams.segments, np.arange(streams.segments.shape[1]) < streams.counts[:, None]
    first, end, used = segments[..., t.FIRST], segments[..., t.FIRST] + segments[..., t.COUNT], segments[in_use]
    assert not segments[~in_use].any(), "a spare row of the segments is not empty"
    assert (first[:, 1:] >= end[:, :-1])[in_use[:, 1:]].all(), "segments overlap"
    assert (end <= streams.heads[:, None]).all(), "a segment runs past its stream's head"
    assert set(used[:, t.PIPELINE].tolist()) <= store.pipelines.keys(), "a segment's pipeline is gone"

    references = store.index.references.swapaxes(0, 1).reshape(store.envs, -1, 1).astype(np.int64)
    begun = (first[:, None] < references) & in_use[:, None]
    stacks = ((begun & (references <= end[:, None])) * segments[:, None, :, t.STACK]).sum(axis=2, keepdims=True)
    counts = (begun & (end[:, None] > references - stacks)).sum(axis=1)
    assert (counts == segments[..., t.REFERENCE_COUNT]).all(), "a segment's count of references is wrong"

    _check_blocks(streams.blocks, used)
    last = in_use & ~np.pad(in_use[:, 1:], ((0, 0), (0, 1)))
    assert not streams.blocks.table[segments[~last, t.BLOCK], t.SEAL_AT].any(), "a segment before the tail is open"
    for pipeline in store.pipelines.values():
        for table in pipeline.transforms:
            if isinstance(table, ValueTable):
                slots = table.entries.astype(np.uint64) * table._multiplier >> np.uint64(51)
                assert table._slots[slots].tolist() == list(range(len(slots))), "a table cannot find its own values"
    # Pipelines seldom share a table for long enough to meet a call that copies the buffer.
    if len(set(tables := tables_of(store))) < len(tables):
        copy = Store.from_state(store.state(), Budget())
        assert len(set(tables_of(copy))) <= len(set(tables)), "a copy shares fewer tables"


def tables_of(store):
    return [table for pipeline in store.pipelines.values() for table in pipeline.transforms if table.nbytes]


def _check_blocks(blocks, segments):
    table = blocks.table
    live = np.flatnonzero(table[:, t.SERIAL])
    assert len(set(segments[:, t.BLOCK].tolist())) == len(segments), "two segments share a block"
    assert {*segments[:, t.BLOCK].tolist(), *segments[:, t.CONTEXT].tolist()} <= {0, *live.tolist()}, "a block is gone"
    assert set(live.tolist()).isdisjoint(blocks._free), "a block in use is offered again"
    arrays = [blocks.arrays[number] for number in live.tolist()]
    found = [[array.__array_interface__["data"][0], array.size] for array in arrays]
    assert table[live, t.ADDRESS : t.SIZE + 1].tolist() == found, "a block's address is not its array's"
    assert blocks.nbytes == table.nbytes + sum(it.size + ARRAY_OVERHEAD for it in arrays), "the bytes are miscounted"
    files = [file_behind(array) for array in arrays]
    assert blocks.files[live].tolist() == [it.address if it else 0 for it in files], "a block is in another file"
    assert blocks.disk_bytes == sum(it.size for it in compress(arrays, files)), "the bytes on disk are miscounted"
    taken = table[segments[:, t.BLOCK], t.USED] + t.PADDING + t.ENTRY * segments[:, t.COUNT]
    assert (taken <= table[segments[:, t.BLOCK], t.SIZE]).all(), "a segment's records run into its entries"


def check_tree(tree):
    """The priorities are small whole numbers, so every sum is exact."""
    level = np.zeros(tree._starts[1])
    level[: tree.held] = tree.priorities[: tree.held] ** tree.alpha
    assert tree._least[-1] == level[level > 0].min(initial=np.inf), "the least mass is wrong"
    for start, stop in zip(tree._starts, [*tree._starts[1:], len(tree._sums)], strict=True):
        level = np.pad(level, (0, stop - start - len(level)))
        assert (tree._sums[start:stop] == level).all(), "a node is not the sum of its children"
        level = np.add.reduceat(level, np.arange(0, len(level), 8))
