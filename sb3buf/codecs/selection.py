"""Choosing a pipeline by trying candidates on recent items, and knowing when to choose again."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sb3buf._kernels.tables import JOB_COLUMNS, JOB_END, JOB_FRAME, JOB_KIND, JOB_STREAM, RAW
from sb3buf.codecs.auto import Candidate, candidates_for
from sb3buf.codecs.contract import Codec, as_bytes
from sb3buf.codecs.layout import Layout, detect
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.transforms import TableFull, Transform, ValueTable

TICK = 32  # writes between a store's rounds of housekeeping
_INCUMBENT_WEIGHT = 0.8  # changing has a cost too
_FLAP_WEIGHT, _FORGETTING_WRITES = 0.4, 8192  # going back to a codec scales that weight, until it has doubled again
_NEW_CONTEXT_SHARE = 0.25  # a trial starts with an empty context; a real one already has most of what it needs
_SAMPLE_FRAMES = 4
_RAREST_REVIEWS = 128, 2048  # the gap grows to a quarter of the rows, within these bounds


class Tally(NamedTuple):
    """Running totals of a store."""

    frames: int = 0
    record_bytes: int = 0
    context_bytes: int = 0

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def frame_bytes(self) -> float:
        return (self.record_bytes + self.context_bytes) / max(self.frames, 1)


class Selector:
    """Reviews a store's pipeline: often at first and after a change, then rarely, and early when frames grow sharply.

    :param narrow: whether wide values may go through a value table.
    """

    def __init__(self, codec: Codec, narrow: bool, rows: int) -> None:
        self.codec, self.narrow = codec, narrow and codec.traits.any_values
        self.next = 0  # the write at which a review is due
        self._candidates = candidates_for(codec)
        self._measured: float | None = None  # bytes a frame under a codec that learns, while it is in use
        self._optimism: dict[Codec, float] = {}  # how far such a codec's trial fell short of that
        self._last_trial = 0.0  # of the pipeline in use
        self._gap, self._longest_gap = 1, int(np.clip(rows // 4, *_RAREST_REVIEWS))
        self._last, self._patience, self._expected = 0, TICK, math.inf
        self._at_tick = self._at_measure = Tally()
        self._new_tables_from, self._table_patience = 0, TICK
        self._weight = _INCUMBENT_WEIGHT
        self._left: set[Codec] = set()

    def restrict(self, codecs: Collection[type[Codec]] | None, current: Pipeline | None) -> bool:
        """Choose among these codecs, unless that leaves none. Says whether a review has become due."""
        every = candidates_for(self.codec)
        self._candidates = [it for it in every if codecs is None or type(it.codec) in codecs] or every
        if barred := current is not None and all(it.codec != current.codec for it in self._candidates):
            self.next = 0
        return barred

    def due(self, writes: int, tally: Tally) -> bool:
        lately, self._at_tick = tally.since(self._at_tick), tally
        if writes >= self.next:
            return True
        if lately.frame_bytes > 4 * (self._expected + 32) and writes >= self._last + self._patience:
            self._patience *= 2  # until a review changes the pipeline
            return True
        return False

    def changed(self, writes: int, tally: Tally) -> None:
        self._gap, self._patience = min(self._gap, max(TICK // 4, writes // 8), 4 * TICK), TICK
        self.next, self._at_measure, self._measured, self._last_trial = writes + self._gap, tally, None, 0.0

    def overflowed(self, writes: int) -> None:
        """A few frames may well fit a table that a game does not, so wait ever longer before starting another."""
        self._new_tables_from, self._table_patience = writes + self._table_patience, 8 * self._table_patience

    def review(self, history: np.ndarray, current: Pipeline | None, fresh: bool, writes: int, tally: Tally) -> Pipeline:
        """The pipeline for items like (streams, steps, *shape). ``fresh`` allows tables besides the current ones."""
        lately = tally.since(self._at_measure)
        for codec, factor in self._optimism.items():
            self._optimism[codec] = max(0.9 * factor, 1.0)  # it gets another chance in time
        if not (current and current.codec.traits.learns):
            self._measured = None
        elif lately.frames >= 4096 or lately.context_bytes >= 1 << 19:
            self._measured, self._at_measure = lately.frame_bytes, tally
        fresh = fresh and writes >= self._new_tables_from
        pipeline, self._expected = self._choose(_Trial(history, current, self.narrow, fresh), current)
        if current and writes > 2 * TICK:
            self._resist_flapping(current.codec, pipeline.codec, writes - self._last)
        self._last, self.next, self._gap = writes, writes + self._gap, min(4 * self._gap, self._longest_gap)
        return pipeline

    def _resist_flapping(self, old: Codec, new: Codec, writes: int) -> None:
        """Where scenes alternate, as day and night do, settle on the codec that loses least in the other's scene."""
        self._weight = min(self._weight * 2 ** min(writes / _FORGETTING_WRITES, 8), _INCUMBENT_WEIGHT)
        if new != old:
            self._weight *= _FLAP_WEIGHT if new in self._left else 1.0
            self._left.add(old)

    def _choose(self, trial: "_Trial", current: Pipeline | None) -> tuple[Pipeline, float]:
        """The best candidate, and the bytes that it should take for each frame."""
        if len(self._candidates) == 1:
            return trial.build(self._candidates[0])[0], math.inf
        if not len(trial.jobs):  # only blanks so far, as in a key that is seldom filled; a library suits any frame
            general = max(self._candidates, key=lambda it: (it.codec.traits.any_order, it.codec != Raw()))
            kept = current and Candidate(tuple(map(type, current.transforms)), current.codec)
            return trial.build(kept or general)[0], 0.0
        tried: dict[Any, tuple[float, float, Pipeline]] = {}
        for candidate in self._candidates:
            enough = any(size < candidate.good_enough * it.shared.nbytes for _, size, it in tried.values())
            if enough and not (current and current.codec == candidate.codec):
                continue
            pipeline, frames = trial.build(candidate)
            if pipeline.parts in tried:
                continue
            size, incumbent = trial.size(pipeline, frames), current and pipeline.parts == current.parts
            if incumbent and size < math.inf:
                if self._measured is not None:  # of two trials, one may have met an unusually easy scene
                    self._optimism[pipeline.codec] = self._measured / max(size, self._last_trial, 1.0)
                self._last_trial = size
            tried[pipeline.parts] = self._weight if incumbent else 1.0, size, pipeline

        # A trial cannot show whether a context will settle. Where one has not, another may not either.
        usual = max(self._optimism.get(current.codec, 1.0), 1.0) if current else 1.0
        ranked = []
        for weight, size, pipeline in tried.values():
            size *= self._optimism.get(pipeline.codec, usual) if pipeline.codec.traits.learns else 1.0
            ranked.append((weight * pipeline.cost(size), size, pipeline))
        _, size, best = min(ranked, key=lambda it: it[0])
        return best, size


class _Trial:
    """The newest frame of each recent item, as each candidate's codec would see it."""

    def __init__(self, history: np.ndarray, current: Pipeline | None, narrow: bool, fresh: bool) -> None:
        self._streams, steps, *shape = history.shape
        self._current, self._narrow, self._fresh = current, narrow, fresh
        layout = detect(history, current.layout if current else Layout.unstacked(tuple(shape)))
        newest = np.ascontiguousarray(layout.frames(history.reshape(-1, *shape))[:, -1])
        self._built: dict[Any, tuple[Pipeline, np.ndarray]] = {(): (Pipeline(layout, history.dtype, (), Raw()), newest)}

        frames = as_bytes(newest).reshape(self._streams, steps, -1)
        real = np.asarray(frames.any(axis=2))  # blank and repeated frames cost nothing under any codec
        real[:, 1:] &= (frames[:, 1:] != frames[:, :-1]).any(axis=2)
        self.jobs = np.zeros((real.sum(), JOB_COLUMNS), np.int64)
        self.jobs[:, JOB_STREAM], self.jobs[:, JOB_FRAME] = np.nonzero(real)[0], np.flatnonzero(real)

    def build(self, candidate: Candidate) -> tuple[Pipeline, np.ndarray]:
        base, frames = self._transformed(candidate.transforms)
        return Pipeline(base.layout, base.dtype, base.transforms, candidate.codec), as_bytes(frames)

    def size(self, pipeline: Pipeline, frames: np.ndarray) -> float:
        """Bytes for each frame. A codec that learns first sees one frame of each stream for free."""
        jobs, codec, frame = self.jobs, pipeline.codec, pipeline.coded
        first = np.diff(jobs[:, JOB_STREAM], prepend=-1) > 0
        sample = jobs[:: -max(len(jobs) // _SAMPLE_FRAMES, 1)][:_SAMPLE_FRAMES].copy()
        parts = (jobs[first], jobs[~first]) if codec.traits.learns else (sample,)
        if not codec.suits(frame) or not len(parts[-1]):
            return math.inf
        encoder = codec.start_encoding(frame, self._streams, lambda _: None)
        for part in parts:
            size, learned = 0, 0
            while len(part):
                context, before = encoder.context, encoder.context_bytes().size
                _, done = encoder.run(frames, part)
                size += int(part[done - 1, JOB_END] + frame.nbytes * (part[:done, JOB_KIND] == RAW).sum())
                learned += encoder.context_bytes().size - before * (encoder.context is context)
                part = part[done:]
        # The more of each frame is new, the less likely the context is to settle.
        share = min(_NEW_CONTEXT_SHARE + (1.5 * learned + size) / (len(parts[-1]) * frame.nbytes), 1.0)
        return (size + share * learned) / len(parts[-1])

    def _transformed(self, kinds: tuple[type[Transform], ...]) -> tuple[Pipeline, np.ndarray]:
        if kinds not in self._built:
            base, frames = self._built[kinds] = self._transformed(kinds[:-1])
            with suppress(TableFull):
                if transform := self._transform(kinds[-1], base):
                    longer = Pipeline(base.layout, base.dtype, (*base.transforms, transform), base.codec)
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
