"""Trying candidates on some items, to see how many bytes each takes."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from sb3buf._kernels.jit import Bytes, Table
from sb3buf._kernels.tables import JOB_COLUMNS, JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, RAW
from sb3buf.codecs.contract import Codec, Encoder, FrameType, as_bytes
from sb3buf.codecs.kernel_codec import claim_freely
from sb3buf.codecs.layout import Layout
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.transforms import ColourTable, TableFull, Transform, ValueTable

_SAMPLE_FRAMES = 4  # for a codec that does not learn; a long trial has four times as many
_GROWTH_TO_SORT = 1.03  # of a colour table; each new order makes a new pipeline
_JOBS_AT_ONCE = 32  # an encoder makes room for all that it is given


class Candidate(NamedTuple):
    """A pipeline to try. Those of its transforms that cannot take the frames are left out."""

    transforms: tuple[type[Transform], ...]
    codec: Codec
    good_enough: float = 0.0  # it is not tried once a frame has shrunk to this share, nor are its kernels compiled
    only_against: Codec | None = None  # it is taken up only in a long trial, and where this codec leads


class Trial:
    """The newest frame of each of some items, and what candidates make of those frames.

    :param runs: the items as (streams, steps, *shape), a few steps at a time.
    :param current: the pipeline in use, whose tables are taken wherever they fit.
    :param barred: the kinds of transform of which no new one may be started.
    :param long: a codec that learns first sees half of each stream's frames for free, and not just one.
    """

    def __init__(
        self,
        runs: Iterable[np.ndarray],
        layout: Layout,
        current: Pipeline | None,
        barred: Collection[type[Transform]],
        long: bool = False,
    ) -> None:
        history = np.concatenate([_newest_frames(run, layout) for run in runs], axis=1)
        self.current = current
        self.is_long = long
        self._layout = layout
        self._dtype = history.dtype
        self._barred = barred
        self._streams, steps = history.shape[:2]

        # What has been worked out so far, since candidates have steps in common.
        self._frames: dict[tuple[Transform, ...], np.ndarray] = {(): history.reshape(-1, *layout.frame_shape)}
        self._next_transforms: dict[object, Transform | None] = {}
        self._pipelines = {current.parts: current} if current else {}

        # Blank and repeated frames cost nothing under any codec, so only the others become jobs.
        frames = as_bytes(history).reshape(self._streams, steps, -1)
        is_new = np.asarray(frames.any(axis=2))
        is_new[:, 1:] &= (frames[:, 1:] != frames[:, :-1]).any(axis=2)
        self.jobs = np.zeros((is_new.sum(), JOB_COLUMNS), np.int64)
        self.jobs[:, JOB_STREAM] = np.nonzero(is_new)[0]
        self.jobs[:, JOB_FRAME] = np.flatnonzero(is_new)

        # A codec that learns is not charged for the first frames of each stream. Nor does all of its context's growth
        # count, since a real context has most of what it needs already. That matters less in a long trial.
        warm_up = 1
        self._least_share = 0.25
        self._samples = _SAMPLE_FRAMES
        if long:
            warm_up = np.maximum(is_new.sum(axis=1, keepdims=True) // 2, 1)
            self._least_share = 0.5
            self._samples *= 4
        self._is_warm_up = (is_new.cumsum(axis=1) <= warm_up)[is_new]
        # A long trial meets several scenes, so other codecs must be judged on the same ones.
        self._comparable = self.jobs[~self._is_warm_up] if long else self.jobs

    def build(self, candidate: Candidate) -> Pipeline:
        """The candidate's pipeline for these frames. Equal pipelines are one object, which may be ``current``."""
        pipeline = Pipeline(self._layout, self._dtype, (), candidate.codec)
        for kind in candidate.transforms:
            step = pipeline.transforms, kind
            if step not in self._next_transforms:
                self._next_transforms[step] = self._try_transform(kind, pipeline)
            transform = self._next_transforms[step]
            if isinstance(transform, ColourTable) and not candidate.codec.traits.any_values:
                transform = self._sorted(transform, pipeline.transforms)
            if transform:
                pipeline = Pipeline(self._layout, self._dtype, (*pipeline.transforms, transform), candidate.codec)
        return self._pipelines.setdefault(pipeline.parts, pipeline)

    def size(self, pipeline: Pipeline) -> float:
        """The bytes that a frame takes under a pipeline from :meth:`build`."""
        if pipeline.codec.traits.learns:
            warm_up = self.jobs[self._is_warm_up]
            jobs = self.jobs[~self._is_warm_up]
        else:
            stride = max(len(self._comparable) // self._samples, 1)
            warm_up = self.jobs[:0]
            jobs = self._comparable[::-stride][: self._samples].copy()
        if not pipeline.codec.suits(pipeline.coded) or not len(jobs):
            return math.inf

        frames = as_bytes(self._frames[pipeline.transforms])
        encoder = pipeline.codec.start_encoding(pipeline.coded, self._streams, claim_freely)
        _encode(encoder, frames, warm_up)
        size, learned = _encode(encoder, frames, jobs)
        # The more of each frame is new, the less likely the context is to settle.
        novelty = (1.5 * learned + size) / (len(jobs) * pipeline.coded.nbytes)
        share = min(self._least_share + novelty, 1.0)
        return (size + share * learned) / len(jobs)

    def _try_transform(self, kind: type[Transform], pipeline: Pipeline) -> Transform | None:
        """Apply a transform of this kind after those of a pipeline. Returns it, unless it cannot take the frames."""
        transform = self._find_transform(kind, pipeline.coded)
        if transform is None:
            return None
        frames = self._frames[pipeline.transforms]
        try:
            transform.apply(np.ascontiguousarray(frames[::-16]))  # most tables that overflow do so on a few
            self._frames[(*pipeline.transforms, transform)] = transform.apply(frames)
        except TableFull:
            return None
        return transform

    def _sorted(self, table: ColourTable, earlier: tuple[Transform, ...]) -> ColourTable:
        """The table in an order that suits a codec which predicts, after some earlier transforms."""
        # The one scene of a short trial gives a poor order.
        if not self.is_long or ColourTable in self._barred or table.growth <= _GROWTH_TO_SORT:
            return table
        numbers = self._frames[(*earlier, table)].reshape(-1, *table.source.shape[-2:])
        table = table.sorted_by_adjacency(numbers)
        self._frames[(*earlier, table)] = table.apply(self._frames[earlier])
        return table

    def _find_transform(self, kind: type[Transform], source: FrameType) -> Transform | None:
        """The transform in use where that fits, since its table has learned already. Or else a new one, if allowed."""
        if not kind.result(source):
            return None
        in_use = self.current.transforms if self.current else ()
        for transform in in_use:
            if type(transform) is kind and (kind is ValueTable or transform.source.shape == source.shape):
                return transform
        return None if kind in self._barred else kind(source)


def _newest_frames(items: np.ndarray, layout: Layout) -> np.ndarray:
    """(streams, steps, *shape) to (streams, steps, *frame_shape)."""
    frames = layout.newest_frames(items.reshape(-1, *layout.shape))
    return np.ascontiguousarray(frames).reshape(*items.shape[:2], *layout.frame_shape)


def _encode(encoder: Encoder, frames: Bytes, jobs: Table) -> tuple[int, int]:
    """Carry out some jobs. Returns the bytes of their records, and the bytes by which contexts grew."""
    size = 0
    learned = 0
    while len(jobs):
        context = encoder.context
        known = encoder.context_bytes().size
        _, done = encoder.run(frames, jobs[:_JOBS_AT_ONCE])
        raw_frames = np.count_nonzero(jobs[:done, JOB_KIND] == RAW)
        size += int(jobs[done - 1, JOB_END] + raw_frames * encoder.frame.nbytes)
        learned += encoder.context_bytes().size
        if encoder.context is context:
            learned -= known
        jobs = jobs[done:]
    return size, learned
