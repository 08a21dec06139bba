"""What a store does now and then besides writing and reading. None of it changes what any slot holds.

- A *sweep* frees the segments that no slot refers to.
- *Compaction* rewrites the few items that keep mostly dead segments alive, as writing out of order leaves them.
- A *review* has the selector try pipelines on the newest few steps. A *long trial* gives it many steps.
- *Spilling* moves sealed blocks to a directory.

So that no write waits long, items are rewritten a few with each, and a buffer's stores share a limit on their effort.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sb3buf._kernels.jit import Table
from sb3buf._kernels.tables import BLOCK, CONTEXT, COUNT, EVER, FIRST, PIPELINE, REFERENCE_COUNT, SEAL_AT, SIZE, STACK
from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.selection import FEWEST_LONG_FRAMES, TICK
from sb3buf.io.packs import PackWriter
from sb3buf.io.scratch import is_in_memory
from sb3buf.storage.blocks import Mask
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.references import Index, Items, Prepared
from sb3buf.storage.streams import Streams, reach_of
from sb3buf.storage.writer import DUE_NOW, Writer

Read = Callable[..., list[Items]]  # as HostDecoder.read

_MOST_NARROW_FRAMES = (1 << 32) - (1 << 24)  # in a stream, before references get 64 bits
_MOST_PIPELINES = 16  # a batch takes one pass for each; beyond this many, no new table is started

# Together these keep a store within about 1.5 times what its live items take.
_GROWTH_TO_COMPACT = 17 / 16
_SPARSE_SHARE = 3 / 4
_TOLERATED_WASTE = 1 / 8

# What trials are given.
_MOST_ENVS = 4
_SHORT_STEPS = 8
_SHORT_BYTES = 2 << 20
_LONG_STEPS = 256
_LONG_BYTES = 4 << 20
_FURTHEST_BACK = 4096  # rows
_RUN = 32  # rows
_FEWEST_RUNS = 4

_MOST_ITEMS_TO_UNIFY = 1 << 14  # held
_MOST_BYTES_TO_UNIFY = 128 << 20  # rewritten

# What one write may do towards a move.
_MOST_SLOTS_TO_CHECK = 1 << 16
_MOST_BYTES_TO_REWRITE = 24 << 20
_ROW_BYTES = 64 << 10  # however small a row is, it takes about as long as this many more bytes

MOST_EFFORT = 8  # of one step's housekeeping in all of a buffer's stores. A review counts 1, and a long trial all.


class _Move(NamedTuple):
    """Items that are yet to be rewritten."""

    rows: range  # those to check, which may count from the end
    is_wanted: Callable[[Table], Mask]  # given some rows, which of their envs to rewrite


class Housekeeper:
    """Looks after the parts of one store. Hold the store's lock for every call."""

    def __init__(self, index: Index, writer: Writer, decoder: HostDecoder) -> None:
        self.recent_rows: deque[int] = deque(maxlen=2 * TICK)  # the store notes what it commits here
        self.recent_column = 0
        self.directory: str | None = None
        self.rewritten = 0  # the bytes that storing items again has written
        self._index = index
        self._writer = writer
        self._decoder = decoder
        self._streams = writer.streams
        self._selector = writer.selector
        self._envs = writer.streams.envs
        self._item_bytes = decoder.item_bytes
        self._least_bytes = 0  # in blocks, since the last compaction
        self._move: _Move | None = None
        self._sweep_waits = False  # for a journal to be closed

    @property
    def first_written(self) -> int:
        """The bytes that new items have taken, which tell how fast the store grows."""
        return self._streams.written - self.rewritten

    def run(self, coming: Sequence[Items]) -> int:
        """Do whatever is due, before the ``coming`` items of each column are written. Returns the effort."""
        index = self._index
        writer = self._writer
        streams = self._streams
        selector = self._selector

        if index.by_slot.dtype == np.uint32 and streams.heads.max() > _MOST_NARROW_FRAMES:
            streams.claim(index.by_slot.nbytes)
            index.by_slot = index.by_slot.astype(np.uint64)
        # An empty commit compiles the kernel now. A signal's handler may have to repeat a commit, and cannot compile.
        nothing = Prepared(streams.heads[:0], streams.heads, newest=False)
        index.refer(0, 0, nothing, 0, nothing)

        if index.replaced >= index.sweep_at:
            self._sweep_and_compact()

        effort = 0
        if self._move:
            self._go_on_moving(self._move)
            effort = MOST_EFFORT
        if selector.due(writer.writes, writer.tally()) or not writer.pipeline:  # Ctrl-C may have ended the first review
            effort += 1
            try:
                self._review(coming)
            except FormatError:  # an item of a damaged file must not stop new ones from being written
                self.recent_rows.clear()
                self._review(coming)
        elif not effort and len(self.recent_rows) == 2 * TICK and selector.long_trial_due(writer.tally()):
            effort = MOST_EFFORT
            with suppress(FormatError):
                self._run_long_trial(writer.pipeline)

        next_tick = (writer.writes // TICK + 1) * TICK
        writer.next_housekeeping = DUE_NOW if self._move else min(selector.next, next_tick)
        return effort

    def resume(self, pipelines: dict[int, Pipeline]) -> None:
        """Go on with a restored store's newest pipeline, and review it once there are new steps to go by."""
        writer = self._writer
        writer.pipelines = pipelines
        writer.pipeline = next(reversed(pipelines.values()), None)
        writer.writes = int(self._index.references[..., -1].any(axis=1).sum())
        self._selector.changed(writer.writes, writer.tally())
        self._selector.next = writer.writes + _SHORT_STEPS

    # Freeing memory

    def sweep(self) -> None:
        """Free the segments that no slot refers to: now, or else once the store's journal is closed."""
        self._index.replaced = 0
        self._sweep_waits = self._index.has_journal
        if not self._sweep_waits:
            self._writer.drop_unused()

    def tidy(self, undone: bool, is_within_limit: bool) -> None:
        """After a journal, free what the write has replaced, or else what the undone write has stored."""
        if undone:
            self._writer.stop()
        if undone or self._sweep_waits or not is_within_limit:
            self._sweep_and_compact()

    def _sweep_and_compact(self) -> None:
        """Sweep, and begin a compaction if the store has grown nonetheless."""
        self.sweep()
        if self._sweep_waits:
            return
        held = self._streams.blocks.nbytes
        if not self._move and held > _GROWTH_TO_COMPACT * self._least_bytes:
            self._move = _compaction(self._index, self._item_bytes)
            self._least_bytes = held
        self._least_bytes = min(self._least_bytes, held)

    def set_directory(self, directory: str | None) -> None:
        """Say where sealed blocks go. Those that are in memory follow with the next write."""
        if directory == self.directory:
            return
        self._writer.stop()  # tails that were sized for memory would be used again and again
        # Files on tmpfs would take more memory than the frames do, and no limit or forecast would count it.
        if directory is None or is_in_memory(directory):
            self._streams.blocks.packs = None
        else:
            self._streams.blocks.packs = PackWriter(directory)
        self.directory = directory

    def spill_tails(self) -> None:
        """Move even the newest frames to the directory, if there is one. Prepared ones stay valid."""
        if self._streams.blocks.packs:
            self._writer.stop()
            self._streams.blocks.spill_sealed()

    # Choosing a pipeline

    def _review(self, coming: Sequence[Items]) -> None:
        writer = self._writer
        current = writer.pipeline
        recent = self.recent_rows
        if current and len(recent) < min(3, self._streams.rows - 1, writer.writes):  # just cleared or loaded
            self._selector.next = writer.writes + 1
            return

        history = self.history(coming, self._decoder.read)
        may_start_table = len(writer.pipelines) < _MOST_PIPELINES
        chosen = self._selector.review(history, current, may_start_table, writer.writes, writer.tally())
        if current is None or chosen.parts != current.parts:
            writer.use(chosen)
            if 0 < writer.writes == len(recent):
                # These few were stored before there was much to go on.
                rows = np.array(list(dict.fromkeys(recent)))
                self._rewrite(rows, np.ones((len(rows), self._envs), bool))

    def history(self, coming: Sequence[Items], read: Read) -> np.ndarray:
        """The newest rows of some envs, and then the coming items, as (envs, steps, *item_shape)."""
        room = max(_SHORT_BYTES // self._item_bytes, 3)
        envs = self._envs_in_turn(room // _SHORT_STEPS)
        newest_first = list(dict.fromkeys(reversed(self.recent_rows)))[: min(_SHORT_STEPS, room) - len(coming)]
        steps = [self._read_steps(np.array(newest_first[::-1], np.int64), envs, read)]
        for items in coming:
            steps.append(items[envs % len(items), None])
        return np.ascontiguousarray(np.concatenate(steps, axis=1))

    def _run_long_trial(self, current: Pipeline) -> None:
        writer = self._writer
        reach = min(max(_FURTHEST_BACK, _MOST_ITEMS_TO_UNIFY // self._envs + 1), self._streams.rows)
        end = self.recent_rows[-1] + 1
        oldest_first = np.arange(end - reach, end) % self._streams.rows
        references = self._index.references[oldest_first[:, None], self._envs_in_turn(_MOST_ENVS), self.recent_column]
        held = oldest_first[references.any(axis=1)]
        if not len(held):  # the recent writes were undone
            return

        runs = self._read_runs(held[-_FURTHEST_BACK:], self._item_bytes // current.layout.stack)
        may_start_table = len(writer.pipelines) < _MOST_PIPELINES
        chosen = self._selector.try_at_length(runs, current, may_start_table, writer.writes, writer.tally())
        if chosen is None:
            return
        if chosen.parts != current.parts:
            writer.use(chosen)
        if len(held) * self._envs <= _MOST_ITEMS_TO_UNIFY:
            # Each other pipeline costs a batch a pass, so its items are rewritten if they are few.
            others = [number for number, other in writer.pipelines.items() if other is not writer.pipeline]
            segments = self._streams.segments
            has_other = _finder_of_items(self._index, np.isin(segments[..., PIPELINE], others))
            if 0 < has_other(held).sum() * self._item_bytes <= _MOST_BYTES_TO_UNIFY:
                self._go_on_moving(_Move(range(end - reach, end), has_other))

    def _read_runs(self, rows: Table, frame_bytes: int) -> Iterator[np.ndarray]:
        """Runs of steps for a long trial. They are spread evenly over these rows, so that they meet several scenes."""
        room = min(_LONG_BYTES // frame_bytes, _LONG_STEPS)
        steps = max(min(room, len(rows)), 1)
        length = min(_RUN, math.ceil(steps / _FEWEST_RUNS))
        envs = self._envs_in_turn(room // steps)
        count = steps // length
        if count * length < FEWEST_LONG_FRAMES <= steps:  # as for a screen of 320×240
            count += 1
        starts = np.linspace(len(rows) - length, 0, count).astype(np.int64)
        for start in starts[::-1]:
            yield self._read_steps(rows[start : start + length], envs, self._decoder.read)

    def _envs_in_turn(self, count: int) -> Table:
        """About this many envs for a trial. Each trial starts at a later one."""
        envs = np.roll(np.arange(self._envs), -(self._writer.writes // TICK))
        return envs[: min(max(count, 1), _MOST_ENVS)]

    def _read_steps(self, rows: Table, envs: Table, read: Read) -> np.ndarray:
        """The newest column's items, as (envs, rows, *item_shape)."""
        slots = envs[:, None] + self._envs * rows
        [items] = read([slots.ravel()], self.recent_column)
        return items.reshape(slots.shape + self._decoder.item_shape)

    # Storing items again

    def _go_on_moving(self, move: _Move) -> None:
        """Rewrite the next few items."""
        checked = move.rows[: max(_MOST_SLOTS_TO_CHECK // self._envs, 1)]
        rows = np.arange(checked.start, checked.stop) % self._streams.rows
        self._move = None
        try:
            is_wanted = move.is_wanted(rows)
            counts = is_wanted.sum(axis=1)
            work = np.cumsum(counts * self._item_bytes + (counts > 0) * _ROW_BYTES)
            done = max(int(work.searchsorted(_MOST_BYTES_TO_REWRITE, "right")), 1)
            self._rewrite(rows[:done], is_wanted[:done])
        except (MemoryError, FormatError, OSError):  # the write that was asked for may still succeed
            self._writer.stop()
            self.sweep()
        else:
            if done < len(move.rows):
                self._move = move._replace(rows=move.rows[done:])
        self._least_bytes = min(self._least_bytes, self._streams.blocks.nbytes)

    def _rewrite(self, rows: Table, is_wanted: Mask) -> None:
        """Store some items afresh, in all columns. ``is_wanted`` has the envs of each of these rows."""
        index = self._index
        streams = self._streams
        if is_wanted.any():
            streams.blocks.verify()  # damage must not get fresh checksums
        for position in np.flatnonzero(is_wanted.any(axis=1)):
            row = rows.item(position)
            envs = np.flatnonzero(is_wanted[position])
            columns = self._decoder.read([row * streams.envs + envs] * index.columns)
            written = streams.written
            for column, prepared in enumerate(self._writer.write(columns, envs)):
                prepared.ends[index.references[row, :, column] == 0] = 0  # what was never written stays so
                index.refer(row, column, prepared, column, prepared)
            self.rewritten += streams.written - written
        if index.replaced:
            self.sweep()


def _finder_of_items(index: Index, is_chosen: Mask) -> Callable[[Table], Mask]:
    """A function that tells, for some rows, which of their envs have an item with a frame in a chosen segment."""
    streams = index.streams
    is_chosen = is_chosen & streams.in_use()
    chosen_by_env = {env: streams.segments[env, is_chosen[env]] for env in np.flatnonzero(is_chosen.any(axis=1))}

    def find(rows: Table) -> Mask:
        is_found = np.zeros((len(rows), streams.envs), bool)
        for env, chosen in chosen_by_env.items():
            ends = index.references[rows, env].astype(np.int64)
            # An item has a frame in a chosen segment if the last one to start before its end reaches it.
            last = np.searchsorted(chosen[:, FIRST], ends) - 1
            is_reached = (last >= 0) & (ends < reach_of(chosen)[last])
            is_found[:, env] = is_reached.any(axis=1)
        return is_found

    return find


def _compaction(index: Index, item_bytes: int) -> _Move | None:
    """The move of the items that keep mostly dead segments or contexts; or None, while those waste little."""
    streams = index.streams
    segments = streams.segments
    blocks = streams.blocks.table.take(segments[..., BLOCK], axis=0)
    references = segments[..., REFERENCE_COUNT]
    items = segments[..., COUNT] // np.maximum(segments[..., STACK], 1)
    live_share = references / np.maximum(segments[..., EVER], items).clip(1)
    is_sparse = (references > 0) & (live_share < _SPARSE_SHARE) & (blocks[..., SEAL_AT] == 0)
    is_sparse[:, 0] = False  # in a ring, the oldest is always on its way out

    dead_bytes = blocks[..., SIZE] * (1 - live_share)
    spare_bytes = _spare_context_bytes(streams, item_bytes)
    if dead_bytes[is_sparse].sum() + spare_bytes.sum() <= _TOLERATED_WASTE * streams.blocks.nbytes:
        return None

    is_sparse |= spare_bytes[segments[..., CONTEXT]] > 0
    return _Move(range(streams.rows), _finder_of_items(index, is_sparse))


def _spare_context_bytes(streams: Streams, item_bytes: int) -> np.ndarray:
    """By block, how far a context outweighs the uncompressed items that refer to it, where that is far."""
    contexts = streams.segments[..., CONTEXT]
    sizes = streams.blocks.table[:, SIZE]
    references = np.bincount(contexts.ravel(), streams.segments[..., REFERENCE_COUNT].ravel(), len(sizes))
    plain_bytes = references * item_bytes
    is_spare = (references > 0) & (plain_bytes < _SPARSE_SHARE * sizes)
    # The newest stays, and in a ring the oldest is on its way out.
    is_spare[streams.context_block] = False
    is_spare[contexts[streams.counts.argmax(), 0]] = False
    return np.where(is_spare, sizes - plain_bytes, 0)
