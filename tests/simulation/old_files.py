"""States as release 0.2.0 could write them: with repeats cut off from their frames by a change of context."""

from unittest.mock import patch

import numpy as np

from sb3buf.storage import store

DELTA, FIRST, COUNT = 1 << 30, 1, 2  # a kind of entry, and two columns of the table; see docs/format.md


def _entry(segment, number):
    return int(segment[-4 * (number + 1) :][:4].view("<u4")[0])


def _cut_off(state):
    table, segments = state["table"], state["segments"]
    for at in range(len(table) - 1):
        (stream, first, count, pipeline, context), following = table[at].tolist(), table[at + 1].tolist()
        if following[:2] != [stream, first + count] or following[3] != pipeline or following[4] == context:
            continue
        while count > 1 and _entry(segments[at], count - 1) == DELTA | _entry(segments[at], count - 2) % DELTA:
            segments[at] = np.delete(segments[at], np.arange(4) + len(segments[at]) - 4 * count)
            segments[at + 1] = np.append(segments[at + 1], np.array([DELTA], "<u4").view(np.uint8))
            count -= 1
            table[at, COUNT], table[at + 1, FIRST] = count, first + count
            table[at + 1, COUNT] += 1
    return state


def as_written_by_0_2():
    real = store.state_of_streams
    return patch.object(store, "state_of_streams", lambda streams: _cut_off(real(streams)))
