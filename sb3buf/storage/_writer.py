"""Frame sharing: turning items into the few frames that their streams do not end with already."""

from collections.abc import Callable

import numpy as np

from sb3buf._kernels.jit import kernel
from sb3buf._kernels.tables import BLANK, DELTA, JOB_COLUMNS, JOB_FRAME, JOB_KIND, JOB_STREAM, KEYFRAME
from sb3buf._kernels.words import copy, equal, load8
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.raw import Raw
from sb3buf.storage.streams import Streams

# A frame without bytes is found by searching back, and no segment can be sealed before it. So after
# this many in a row, one is encoded whatever it holds.
_LONGEST_IDLE = 255
_NO_ITEM = -1


class Writer:
    """Writes items in one pipeline. After an error it is out of step with the streams, and must be replaced."""

    def __init__(self, pipeline: Pipeline, number: int, streams: int, few: bool, claim: Callable[[int], None]) -> None:
        """:param few: a stream holds so few items that a copy of its last one is a burden."""
        self._pipeline, self._number = pipeline, number
        self._stack, self._frame_bytes = pipeline.layout.stack, pipeline.shared.nbytes
        self._encoder = pipeline.writing_codec.start_encoding(pipeline.coded, streams, claim)
        kept = 0 if few and self._stack == 1 and type(pipeline.codec) is Raw else self._frame_bytes
        claim(streams * (self._stack * (kept + 8 * JOB_COLUMNS) + 8) + self._encoder.nbytes)
        self._last = np.empty(streams * self._stack * kept, np.uint8)
        self._idle = np.full(streams, _NO_ITEM, np.int64)
        self._jobs = np.empty((streams * self._stack, JOB_COLUMNS), np.int64)

    @property
    def nbytes(self) -> int:
        return self._last.nbytes + self._idle.nbytes + self._jobs.nbytes + self._encoder.nbytes

    def forget(self) -> None:
        """Share nothing with what has been written, for its segments are sealed and about to go."""
        self._idle[:] = _NO_ITEM
        self._encoder.forget()

    def append(self, items: np.ndarray, envs: np.ndarray, streams: Streams) -> None:
        """Make the stream of each of these envs end with the frames of its item."""
        pipeline, encoder = self._pipeline, self._encoder
        frames = pipeline.split(items)
        count = _list_new_frames(
            frames, envs, self._last, self._idle, _LONGEST_IDLE, self._stack, self._frame_bytes, self._jobs
        )
        if not count:
            return
        jobs = self._jobs[:count]
        if pipeline.coded is not pipeline.shared:
            frames = pipeline.prepare(frames, jobs[:, JOB_FRAME])
        if streams.wants_keyframes:
            encoder.forget()
            streams.wants_keyframes = False
        while True:
            payload, done = encoder.run(frames, jobs)
            if encoder.context or streams.context_block:
                streams.use(encoder.context)
            part = jobs if done == len(jobs) else jobs[:done]
            streams.append(part, frames, pipeline.coded.nbytes, payload, self._number, self._stack)
            if part is jobs:
                return
            jobs = jobs[done:]


@kernel
def _list_new_frames(
    frames: np.ndarray, envs: np.ndarray, last: np.ndarray, idle: np.ndarray, longest_idle: int, stack: int,
    frame_bytes: int, jobs: np.ndarray,
) -> int:  # fmt: skip
    """Compare each item with the last of its stream, list the frames beyond their overlap, and keep the item."""
    count, item_bytes = 0, stack * frame_bytes
    for number in range(len(envs)):
        stream = envs[number]
        item, end = number * item_bytes, (stream + 1) * item_bytes
        shared = stack if len(last) and idle[stream] != _NO_ITEM else 0
        while shared:
            size = shared * frame_bytes
            # The newest frame first, since that is where items that only look alike differ.
            if equal(frames, item + size - frame_bytes, last, end - frame_bytes, frame_bytes) and equal(
                frames, item, last, end - size, size - frame_bytes
            ):
                break
            shared -= 1
        for frame in range(shared, stack):
            at = item + frame * frame_bytes
            kind = KEYFRAME
            if idle[stream] < longest_idle:
                if not load8(frames, at) and equal(frames, at, frames, at + 1, frame_bytes - 1):
                    kind = BLANK
                elif frame and equal(frames, at, frames, at - frame_bytes, frame_bytes):
                    kind = DELTA
            idle[stream] = 0 if kind == KEYFRAME else max(idle[stream], 0) + 1
            jobs[count, JOB_STREAM], jobs[count, JOB_FRAME], jobs[count, JOB_KIND] = stream, at // frame_bytes, kind
            count += 1
        if shared < stack and len(last):
            copy(last, end - item_bytes, frames, item, item_bytes)
    return count
