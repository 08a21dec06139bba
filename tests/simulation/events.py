"""Counting the rare events that a simulation exists to bring about, by watching the library from outside."""

from unittest.mock import patch

from stable_baselines3.common.buffers import BaseBuffer

from sb3buf import CompressedReplayBuffer
from sb3buf._kernels.tables import DELTA, JOB_KIND, RAW
from sb3buf.buffers.sb3._torch_threads import TEAM
from sb3buf.codecs.selection import Selector
from sb3buf.io import snapshots
from sb3buf.storage import _threads, decoder, housekeeping, store, stream_states, writer
from sb3buf.storage.blocks import Blocks
from sb3buf.storage.field import CompressedField
from sb3buf.storage.groups import Grouping, GroupingStore
from sb3buf.storage.housekeeping import Housekeeper
from sb3buf.storage.journal import Journal
from sb3buf.storage.streams import Streams
from simulation.invariants import tables_of

RARE = [
    *(f"{codec} replaced its context" for codec in ("tiles", "matches", "planes", "album")),
    "a new context came between a frame and its repeat",
    "a run of frames without bytes was ended",
    "a tail beside a directory asked for keyframes",
    "a table overflowed",
    "a store changed its pipeline",
    "a store held several pipelines",
    "pipelines that share a table were saved",
    "a cut-off repeat was rejoined on loading",
    "a sweep freed a segment",
    "sparse segments were compacted",
    "a move was left for later writes",
    "references were widened",
    "a read was shared with helper threads",
    *["a read was shared with torch's threads"] * bool(TEAM),
    "a minibatch was decoded ahead",
    "a minibatch of groups was decoded ahead",
    "groups took the place of other groups",
    "groups were given up for whole items",
    "an empty grouping was let go",
    "a batch had items of groups and others",
    "groups were rearranged after decoding",
    "a write of many rows was undone in groups that began within it",
    "a stack with the newest frame first was found",
    "a stack on an inner axis was found",
    "a long trial changed the pipeline",
    "a write of many rows was undone",
    "the stragglers of a pack were moved",
    "a snapshot took a pack over from the one before",
    "a snapshot copied a pack",
    "a read was announced to the system",
    "a store gave way to a plain array",
]


def watch(owner, name, watcher):
    """Have ``watcher(real, ...)`` called in place of a function."""
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: watcher(real, *args, **kwargs))


class Watchers:
    """Each method stands in for a function of the library, calls it, and counts what happened."""

    def __init__(self, counts):
        self.counts = counts

    def note(self, owner, name, event, when):
        def watcher(real, *args, **kwargs):
            self.counts[event] += bool(when(*args, **kwargs))
            return real(*args, **kwargs)

        return watch(owner, name, watcher)

    def count_result(self, owner, name, event, size):
        def watcher(real, *args):
            result = real(*args)
            self.counts[event] += bool(size(result))
            return result

        return watch(owner, name, watcher)

    def write(self, real, session, *args):
        context = session._encoder.context
        real(session, *args)
        if context not in (None, session._encoder.context):
            self.counts[f"{session._encoder.codec.name} replaced its context"] += 1
        self.counts["a run of frames without bytes was ended"] += bool(session._idle.max() >= writer._LONGEST_IDLE)

    def append(self, real, streams, jobs, *args):
        repeats = jobs[:, JOB_KIND] == DELTA
        real(streams, jobs, *args)
        self.counts["a tail beside a directory asked for keyframes"] += streams.wants_keyframes
        self.counts["a new context came between a frame and its repeat"] += RAW in jobs[repeats, JOB_KIND]

    def drop_unused(self, real, streams, writing):
        before = streams.counts.sum()
        real(streams, writing)
        self.counts["a sweep freed a segment"] += bool(streams.counts.sum() < before)

    def long_trial(self, real, housekeeper, current):
        real(housekeeper, current)
        self.counts["a long trial changed the pipeline"] += housekeeper._writer.pipeline is not current

    def keep_house(self, real, housekeeper, coming):
        before = housekeeper._index.by_slot.dtype
        effort = real(housekeeper, coming)
        self.counts["references were widened"] += housekeeper._index.by_slot.dtype != before
        self.counts["a move was left for later writes"] += bool(housekeeper._move)
        return effort

    def read(self, real, holder, *args, **kwargs):
        ahead = holder.decoder.ahead
        columns = real(holder, *args, **kwargs)
        self.counts["a minibatch of groups was decoded ahead"] += bool(holder.active and ahead and columns is ahead[1])
        self.counts["a minibatch was decoded ahead"] += bool(ahead and columns is ahead[1])
        return columns

    def use(self, real, holder, pipeline):
        layout = pipeline.layout
        self.counts["a store changed its pipeline"] += bool(holder.writes)
        self.counts["a stack with the newest frame first was found"] += layout.newest_first
        self.counts["a stack on an inner axis was found"] += 0 < layout.axis < len(layout.shape) - 1
        real(holder, pipeline)

    def regroup(self, real, holder, *args):
        before = holder.active
        real(holder, *args)
        if before and holder.active is not before:
            event = "groups took the place of other groups" if holder.active else "groups were given up for whole items"
            self.counts[event] += 1

    def undo(self, real, journal, undo):
        is_new = any(set(holder.parts) - set(earlier) for holder, _, _, earlier in journal._entries)
        self.counts["a write of many rows was undone in groups that began within it"] += undo and is_new
        self.counts["a write of many rows was undone"] += bool(undo and journal._entries)
        real(journal, undo)

    def rejoin(self, real, before, segment):
        count = before.count
        real(before, segment)
        self.counts["a cut-off repeat was rejoined on loading"] += before.count > count


def commit(real, holder, *args):
    assert holder.lock._is_owned(), "another thread could have swept the prepared frames away"
    real(holder, *args)


def size(real, buffer):
    """Only an add that wraps round could come between its two reads, which is too rare to wait for."""
    assert not isinstance(buffer, CompressedReplayBuffer) or buffer._fields.lock._is_owned(), "size takes no lock"
    return real(buffer)


def shares_a_table(holder):
    tables = tables_of(holder)
    return len(set(tables)) < len(tables)


def is_mixed(holder, slots, column, reuse=False):
    holding = [part for part in holder.parts if part.index.by_slot[slots[0], column].any()]
    return holder in holding and len(holding) > 1


def patches(counts):
    watchers = Watchers(counts)
    note = watchers.note
    count_result = watchers.count_result
    return [
        watch(writer.Session, "append", watchers.write),
        watch(Streams, "append", watchers.append),
        watch(Streams, "drop_unused", watchers.drop_unused),
        watch(store.Store, "commit", commit),
        watch(store.Store, "commit_row", commit),
        watch(BaseBuffer, "size", size),
        count_result(housekeeping, "_compaction", "sparse segments were compacted", bool),
        count_result(Blocks, "_find_stragglers", "the stragglers of a pack were moved", len),
        count_result(snapshots._Writer, "_inherit", "a snapshot took a pack over from the one before", bool),
        note(snapshots, "write_new", "a snapshot copied a pack", lambda _, pieces: isinstance(pieces, list)),
        note(decoder, "announce", "a read was announced to the system", lambda starts, _: len(starts)),
        note(CompressedField, "as_plain", "a store gave way to a plain array", lambda _: True),
        note(Selector, "overflowed", "a table overflowed", lambda *_: True),
        note(writer.Writer, "drop_unused", "a store held several pipelines", lambda it: len(it.pipelines) > 2),
        note(store.Store, "state", "pipelines that share a table were saved", shares_a_table),
        watch(Housekeeper, "run", watchers.keep_house),
        note(_threads, "run_pieces", "a read was shared with helper threads", lambda _, __, threaded, *rest: threaded),
        note(decoder, "read_items", "a read was shared with torch's threads", lambda *args: any(args[-2])),
        watch(store.Store, "read", watchers.read),
        watch(Housekeeper, "_run_long_trial", watchers.long_trial),
        watch(stream_states, "_rejoin_repeats", watchers.rejoin),
        watch(writer.Writer, "use", watchers.use),
        watch(Journal, "close", watchers.undo),
        watch(GroupingStore, "_regroup", watchers.regroup),
        note(
            GroupingStore, "_set_groupings", "an empty grouping was let go", lambda it, new: it._groupings[len(new) :]
        ),
        note(GroupingStore, "_decode_parts", "a batch had items of groups and others", is_mixed),
        note(Grouping, "decode", "groups were rearranged after decoding", lambda it, *_: not it.layout.is_planar),
    ]
