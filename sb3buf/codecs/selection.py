"""Choosing a pipeline by trying candidates on recent items, and knowing when to choose again."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from sb3buf.codecs.auto import Candidate, candidates_for
from sb3buf.codecs.contract import Codec
from sb3buf.codecs.layout import Layout, detect
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.trial import Trial

TICK = 32  # writes between a store's rounds of housekeeping
_INCUMBENT_WEIGHT = 0.8  # changing has a cost too
_FLAP_WEIGHT, _FORGETTING_WRITES = 0.4, 8192  # going back to a codec scales that weight, until it has doubled again
_RAREST_REVIEWS = 128, 2048  # the gap grows to a quarter of the rows, within these bounds
_FIRST_LONG_TRIAL, _RAREST_LONG_TRIALS = 768, 16384  # in frames
_LONG_TRIAL_GROWTH = 8  # the gap between them is this many times the frames so far
_SHARP_GROWTH, _DOUBTFUL_GROWTH = 4, 2  # one brings a review forward; the other reopens the choice of a long trial
_HOPELESS, _FEWEST_TO_GIVE_UP = 2.5, 4  # so many times the best cost, on so many frames
_FEWEST_LONG_FRAMES = 16  # a long trial that meets fewer says nothing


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

    A review tries the candidates on a few steps. Now and then a long trial has many, which shows what a context is
    worth. Its choice stands until the next, unless the items change their layout or grow sharply.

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
        self._hopeless: set[Codec] = set()  # not tried again until frames grow, or in a long trial
        self._long_trial_at = _FIRST_LONG_TRIAL
        self._standing: Codec | None = None  # what the last long trial chose
        self._growth = 0.0  # the size of the latest frames, over what was expected

    def restrict(self, codecs: Collection[type[Codec]] | None, current: Pipeline | None) -> bool:
        """Choose among these codecs, unless that leaves none. Says whether a review has become due."""
        every = candidates_for(self.codec)
        self._candidates = [it for it in every if codecs is None or type(it.codec) in codecs] or every
        if barred := current is not None and all(it.codec != current.codec for it in self._candidates):
            self.next, self._standing, self._hopeless = 0, None, set()
        return barred

    def due(self, writes: int, tally: Tally) -> bool:
        lately, self._at_tick = tally.since(self._at_tick), tally
        self._growth = lately.frame_bytes / (self._expected + 32)
        if writes >= self.next:
            return True
        if self._growth > _SHARP_GROWTH and writes >= self._last + self._patience:
            self._patience *= 2  # until a review changes the pipeline
            return True
        return False

    def long_trial_due(self, tally: Tally) -> bool:
        may_choose = len(self._candidates) > 1 and any(it.codec.traits.learns for it in self._candidates)
        return may_choose and tally.frames >= self._long_trial_at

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
        layout = detect(history, current.layout if current else Layout.unstacked(history.shape[2:]))
        standing = current if current and (current.codec, current.layout) == (self._standing, layout) else None
        if standing and self._growth <= _DOUBTFUL_GROWTH:
            pipeline = standing
        else:
            pipeline, self._expected = self._choose(Trial([history], layout, current, self.narrow, fresh), current)
            if standing and standing.codec.traits.learns and pipeline.codec.traits.learns:
                pipeline = standing  # a few steps cannot tell which of two contexts will pay
        if self._standing not in (None, pipeline.codec):  # the change may be a passing one
            self._standing, self._long_trial_at = None, tally.frames + _FIRST_LONG_TRIAL
        if current and writes > 2 * TICK:
            self._resist_flapping(current.codec, pipeline.codec, writes - self._last)
        self._last, self.next, self._gap = writes, writes + self._gap, min(4 * self._gap, self._longest_gap)
        return pipeline

    def try_at_length(
        self, runs: Iterable[np.ndarray], current: Pipeline, fresh: bool, writes: int, tally: Tally
    ) -> Pipeline:
        """The pipeline for items like those of these runs of steps, which ``current`` has stored."""
        self._long_trial_at = tally.frames + min(_LONG_TRIAL_GROWTH * tally.frames, _RAREST_LONG_TRIALS)
        fresh, lately = fresh and writes >= self._new_tables_from, tally.since(self._at_measure)
        trial = Trial(runs, current.layout, current, self.narrow, fresh, long=True)
        if len(trial.jobs) < _FEWEST_LONG_FRAMES:
            return current
        stored = lately.frame_bytes if lately.frames >= len(trial.jobs) else 0
        self._hopeless.clear()
        sizes = self._sizes(trial, current, stored)
        own = next((it for it in sizes if it.parts == current.parts), None)
        if own and self._cheapest(sizes, current)[0] is not own:
            # The trial's scenes may be easier than the usual ones.
            sizes[own] = min(sizes[own], trial.size(*trial.build(Candidate.of(own))))
            # Sizes are what short trials get wrong, so speed alone is no reason to change here.
            sizes = {it: size for it, size in sizes.items() if size <= sizes[own] or it.codec == Raw()}
        pipeline, self._expected = self._cheapest(sizes, current)
        self._resist_flapping(current.codec, pipeline.codec, 0)
        # A library is slow to decode, so short trials may go on looking for better.
        self._standing = pipeline.codec if pipeline.codec.traits.releases_gil else None
        return pipeline

    def _resist_flapping(self, old: Codec, new: Codec, writes: int) -> None:
        """Where scenes alternate, as day and night do, settle on the codec that loses least in the other's scene."""
        self._weight = min(self._weight * 2 ** min(writes / _FORGETTING_WRITES, 8), _INCUMBENT_WEIGHT)
        if new != old:
            self._weight *= _FLAP_WEIGHT if new in self._left else 1.0
            self._left.add(old)

    def _choose(self, trial: Trial, current: Pipeline | None) -> tuple[Pipeline, float]:
        """The best candidate, and the bytes that it should take for each frame."""
        if len(self._candidates) == 1:
            return trial.build(self._candidates[0])[0], math.inf
        if not len(trial.jobs):  # only blanks so far, as in a key that is seldom filled; a library suits any frame
            general = max(self._candidates, key=lambda it: (it.codec.traits.any_order, it.codec != Raw()))
            kept = current and Candidate.of(current)
            return trial.build(kept or general)[0], 0.0
        if self._growth > _DOUBTFUL_GROWTH:
            self._hopeless.clear()
        sizes = self._sizes(trial, current)
        for pipeline, size in sizes.items():
            if current and pipeline.parts == current.parts and size < math.inf:
                if self._measured is not None:  # of two trials, one may have met an unusually easy scene
                    self._optimism[pipeline.codec] = self._measured / max(size, self._last_trial, 1.0)
                self._last_trial = size

        # A short trial cannot show whether a context will settle. Where one has not, another may not either.
        usual = max(self._optimism.get(current.codec, 1.0), 1.0) if current else 1.0
        for pipeline in sizes:
            sizes[pipeline] *= self._optimism.get(pipeline.codec, usual) if pipeline.codec.traits.learns else 1.0
        best, size = self._cheapest(sizes, current)
        if len(trial.jobs) >= _FEWEST_TO_GIVE_UP and best.codec.traits.learns:
            near = {it.codec for it in sizes if it.cost(sizes[it]) < _HOPELESS * best.cost(size)}
            self._hopeless |= {it.codec for it in sizes if not it.codec.traits.learns} - near - {Raw()}
        return best, size

    def _sizes(self, trial: Trial, current: Pipeline | None, stored: float = 0) -> dict[Pipeline, float]:
        """Bytes a frame under each candidate that is worth trying.

        :param stored: what the current one has really taken of late, if that is known.
        """
        sizes: dict[Pipeline, float] = {}
        for candidate in self._candidates:
            enough = any(max(size, stored) < candidate.good_enough * it.shared.nbytes for it, size in sizes.items())
            if (enough or candidate.codec in self._hopeless) and not (current and current.codec == candidate.codec):
                continue
            pipeline, frames = trial.build(candidate)
            if all(pipeline.parts != it.parts for it in sizes):
                known = stored and current and pipeline.parts == current.parts
                sizes[pipeline] = stored if known else trial.size(pipeline, frames)
        return sizes

    def _cheapest(self, sizes: dict[Pipeline, float], current: Pipeline | None) -> tuple[Pipeline, float]:
        def cost(pipeline: Pipeline) -> float:
            return pipeline.cost(sizes[pipeline]) * (self._weight if current and pipeline.parts == current.parts else 1)

        best = min(sizes, key=cost)
        return best, sizes[best]
