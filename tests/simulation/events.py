"""Counting the rare events that a simulation exists to bring about, by watching the library from outside."""

from unittest.mock import patch

import numpy as np
from stable_baselines3.common.buffers import BaseBuffer

from sb3buf import CompressedReplayBuffer
from sb3buf._kernels.tables import DELTA, JOB_KIND, RAW
from sb3buf.buffers.sb3._torch_threads import TEAM
from sb3buf.codecs.selection import Selector
from sb3buf.io import snapshots
from sb3buf.storage import _threads, _writer, decoder, paging, repair, spilling, store
from sb3buf.storage.atomic import Journal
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
    "references were widened",
    "a read was shared with helper threads",
    *["a read was shared with torch's threads"] * bool(TEAM),
    "a minibatch was decoded ahead",
    "a long trial changed the pipeline",
    "a write of many rows was undone",
    "the stragglers of a pack were moved",
    "a snapshot took a pack over from the one before",
    "a snapshot copied a pack",
    "a read was announced to the system",
]


def patches(counts):
    def watch(owner, name, watcher):
        real = getattr(owner, name)
        return patch.object(owner, name, lambda *args, **kwargs: watcher(real, *args, **kwargs))

    def note(owner, name, event, when):
        def watcher(real, *args, **kwargs):
            counts[event] += bool(when(*args, **kwargs))
            return real(*args, **kwargs)

        return watch(owner, name, watcher)

    def write(real, writer, *args):
        context = writer._encoder.context
        real(writer, *args)
        if context not in (None, writer._encoder.context):
            counts[f"{writer._encoder.codec.name} replaced its context"] += 1
        counts["a run of frames without bytes was ended"] += bool(writer._idle.max() >= _writer._LONGEST_IDLE)

    def append(real, streams, jobs, *args):
        repeats = jobs[:, JOB_KIND] == DELTA
        real(streams, jobs, *args)
        counts["a tail beside a directory asked for keyframes"] += streams.wants_keyframes
        counts["a new context came between a frame and its repeat"] += RAW in jobs[repeats, JOB_KIND]

    def drop_unused(real, streams, writing):
        before = streams.counts.sum()
        real(streams, writing)
        counts["a sweep freed a segment"] += bool(streams.counts.sum() < before)

    def try_at_length(real, holder, current):
        real(holder, current)
        counts["a long trial changed the pipeline"] += holder._pipeline is not current

    def commit(real, holder, *args):
        assert holder.lock._is_owned(), "another thread could have swept the prepared frames away"
        real(holder, *args)

    def size(real, buffer):
        """Only an add that wraps round could come between its two reads, which is too rare to wait for."""
        assert not isinstance(buffer, CompressedReplayBuffer) or buffer._fields.lock._is_owned(), "size takes no lock"
        return real(buffer)

    def count_result(owner, name, event, size):
        def watcher(real, *args):
            counts[event] += bool(size(result := real(*args)))
            return result

        return watch(owner, name, watcher)

    def shares_a_table(holder):
        tables = tables_of(holder)
        return len(set(tables)) < len(tables)

    return [
        watch(_writer.Writer, "append", write),
        watch(Streams, "append", append),
        watch(Streams, "drop_unused", drop_unused),
        watch(store.Store, "commit", commit),
        watch(store.Store, "commit_row", commit),
        watch(BaseBuffer, "size", size),
        count_result(store, "slots_to_move", "sparse segments were compacted", np.any),
        count_result(spilling, "_stragglers", "the stragglers of a pack were moved", len),
        count_result(snapshots._Writer, "_inherit", "a snapshot took a pack over from the one before", bool),
        note(snapshots, "write_new", "a snapshot copied a pack", lambda _, pieces: isinstance(pieces, list)),
        note(paging, "announce", "a read was announced to the system", lambda starts, _: len(starts)),
        note(Selector, "overflowed", "a table overflowed", lambda *_: True),
        note(store.Store, "_adopt", "a store changed its pipeline", lambda it, _: it._writes),
        note(store.Store, "_sweep", "a store held several pipelines", lambda it: len(it.pipelines) > 2),
        note(store.Store, "state", "pipelines that share a table were saved", shares_a_table),
        note(store.Store, "_set_index", "references were widened", lambda _, index: index.dtype == np.uint64),
        note(_threads, "share", "a read was shared with helper threads", lambda _, pieces, threaded, helpers: threaded),
        note(decoder, "_fill_as_team", "a read was shared with torch's threads", lambda *_: True),
        count_result(decoder.HostDecoder, "take_ahead", "a minibatch was decoded ahead", lambda it: it is not None),
        watch(store.Store, "_try_at_length", try_at_length),
        note(repair, "_with_repeats", "a cut-off repeat was rejoined on loading", lambda *_: True),
        note(Journal, "close", "a write of many rows was undone", lambda it, undo: undo and it._entries),
    ]
