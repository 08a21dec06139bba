"""Trying candidates on some items, to see how many bytes each takes."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from sb3buf._kernels.tables import JOB_COLUMNS, JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, RAW
from sb3buf.codecs.auto import Candidate
from sb3buf.codecs.contract import as_bytes
from sb3buf.codecs.layout import Layout
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.transforms import TableFull, Transform, ValueTable

# How much of a context's growth counts at least. A trial starts with an empty one, where a real one already has most of
# what it needs; that matters less once a long trial is half over.
_NEW_CONTEXT_SHARE, _OLDER_CONTEXT_SHARE = 0.25, 0.5
_SAMPLE_FRAMES = 4
_JOBS_AT_ONCE = 32  # an encoder makes room for all that it is given


class Trial:
    """The newest frame of each item, as each candidate's codec would see it.

    :param runs: items as (streams, steps, *shape), a few steps at a time.
    :param long: a codec that learns first sees half of each stream's frames for free, and not just one.
    """

    def __init__(
        self, runs: Iterable[np.ndarray], layout: Layout, current: Pipeline | None, narrow: bool, fresh: bool,
        long: bool = False,
    ) -> None:  # fmt: skip
        self._current, self._narrow, self._fresh = current, narrow, fresh
        history = np.concatenate([_newest_frames(run, layout) for run in runs], axis=1)
        (self._streams, steps), newest = history.shape[:2], history.reshape(-1, *layout.frame_shape)
        self._built: dict[Any, tuple[Pipeline, np.ndarray]] = {(): (Pipeline(layout, history.dtype, (), Raw()), newest)}

        frames = as_bytes(newest).reshape(self._streams, steps, -1)
        real = np.asarray(frames.any(axis=2))  # blank and repeated frames cost nothing under any codec
        real[:, 1:] &= (frames[:, 1:] != frames[:, :-1]).any(axis=2)
        self.jobs = np.zeros((real.sum(), JOB_COLUMNS), np.int64)
        self.jobs[:, JOB_STREAM], self.jobs[:, JOB_FRAME] = np.nonzero(real)[0], np.flatnonzero(real)
        self._free = (real.cumsum(axis=1) <= (np.maximum(real.sum(axis=1, keepdims=True) // 2, 1) if long else 1))[real]
        self._least_share = _OLDER_CONTEXT_SHARE if long else _NEW_CONTEXT_SHARE

    def build(self, candidate: Candidate) -> tuple[Pipeline, np.ndarray]:
        base, frames = self._transformed(candidate.transforms)
        return Pipeline(base.layout, base.dtype, base.transforms, candidate.codec), as_bytes(frames)

    def size(self, pipeline: Pipeline, frames: np.ndarray) -> float:
        """Bytes for each frame."""
        jobs, codec, frame = self.jobs, pipeline.codec, pipeline.coded
        sample = jobs[:: -max(len(jobs) // _SAMPLE_FRAMES, 1)][:_SAMPLE_FRAMES].copy()
        parts = (jobs[self._free], jobs[~self._free]) if codec.traits.learns else (sample,)
        if not codec.suits(frame) or not len(parts[-1]):
            return math.inf
        encoder = codec.start_encoding(frame, self._streams, lambda _: None)
        for part in parts:
            size, learned = 0, 0
            while len(part):
                context, before = encoder.context, encoder.context_bytes().size
                _, done = encoder.run(frames, part[:_JOBS_AT_ONCE])
                size += int(part[done - 1, JOB_END] + frame.nbytes * (part[:done, JOB_KIND] == RAW).sum())
                learned += encoder.context_bytes().size - before * (encoder.context is context)
                part = part[done:]
        # The more of each frame is new, the less likely the context is to settle.
        share = min(self._least_share + (1.5 * learned + size) / (len(parts[-1]) * frame.nbytes), 1.0)
        return (size + share * learned) / len(parts[-1])

    def _transformed(self, kinds: tuple[type[Transform], ...]) -> tuple[Pipeline, np.ndarray]:
        if kinds not in self._built:
            base, frames = self._built[kinds] = self._transformed(kinds[:-1])
            with suppress(TableFull):
                if transform := self._transform(kinds[-1], base):
                    longer = Pipeline(base.layout, base.dtype, (*base.transforms, transform), base.codec)
                    transform.apply(np.ascontiguousarray(frames[::-16]))  # most tables that overflow do so on a few
                    self._built[kinds] = longer, transform.apply(frames)
        return self._built[kinds]

    def _transform(self, kind: type[Transform], base: Pipeline) -> Transform | None:
        """One that can follow ``base``: the one in use where that fits, since its table has learned already."""
        if not kind.result(base.coded) or (kind is ValueTable and not self._narrow):
            return None
        for transform in self._current.transforms if self._current else ():
            if type(transform) is kind and (kind is ValueTable or transform.source.shape == base.coded.shape):
                return transform
        return kind(base.coded) if self._fresh else None


def _newest_frames(items: np.ndarray, layout: Layout) -> np.ndarray:
    frames = layout.frames(items.reshape(-1, *layout.shape))[:, -1]
    return np.ascontiguousarray(frames).reshape(*items.shape[:2], *layout.frame_shape)
