"""Choosing a store's pipeline by trying candidates on recent items, and knowing when to choose again.

docs/codecs.md has an outline, under "How auto chooses". Time is counted in a store's writes.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from sb3buf.codecs.auto import Auto
from sb3buf.codecs.contract import Codec
from sb3buf.codecs.edges import Edges
from sb3buf.codecs.layout import Layout, detect
from sb3buf.codecs.libraries import Zstd
from sb3buf.codecs.matches import Matches
from sb3buf.codecs.pipeline import Pipeline
from sb3buf.codecs.planes import Planes
from sb3buf.codecs.raw import Raw
from sb3buf.codecs.tiles import Tiles
from sb3buf.codecs.transforms import TRANSFORMS, ColourTable, Interleave, Transform, ValueTable
from sb3buf.codecs.trial import Candidate, Trial

Sizes = dict[Pipeline, float]  # the bytes that a frame takes under each

# What ``auto`` tries, in this order.
CANDIDATES = [
    Candidate((ValueTable,), Raw()),
    Candidate((ValueTable, ColourTable), Edges()),
    Candidate((ValueTable, ColourTable), Tiles()),
    Candidate((ValueTable,), Matches(), 1 / 16),
    Candidate((ValueTable, ColourTable), Zstd(3)),
    Candidate((ValueTable, Interleave), Zstd(3)),
    Candidate((ValueTable,), Zstd(3)),
    Candidate((ValueTable,), Planes(), 1 / 16),
    Candidate((), Planes(), 1 / 16),
    # With a sorted table, as on Doom's screen, this is somewhat larger than zstd, and decodes much faster.
    Candidate((ValueTable, ColourTable), Planes(), 1 / 32, only_against=Zstd(3)),
]

TICK = 32  # writes between a store's rounds of housekeeping
_RAREST_REVIEWS = 128, 2048  # the gap between reviews grows to a quarter of the rows, within these bounds
_SHARP_GROWTH = 4  # of the frames' size, which brings a review forward
_NOTABLE_GROWTH = 2  # which reopens what earlier trials have settled

_FIRST_LONG_TRIAL = 768  # frames
_LONG_TRIAL_GROWTH = 8  # the gap between long trials is this many times the frames so far,
_RAREST_LONG_TRIALS = 16384  # but at most so many frames
FEWEST_LONG_FRAMES = 16  # a long trial that meets fewer says nothing
_MOST_UNSORTED = 1.1  # the growth of a sorted colour table that brings a long trial forward

_INCUMBENT_WEIGHT = 0.8  # on the cost of the pipeline in use, since changing has a cost too
_FLAP_WEIGHT = 0.4  # going back to a codec scales that weight by this,
_FORGETTING_WRITES = 8192  # and it doubles again in so many writes

# No speed is worth 1.25 times zstd's size, and this leaves room for a trial's error. It decides for masks with speckle.
_MOST_OF_ZSTD = 1.15
_MOST_OVER_LIBRARY = 1.3  # of the size in use, for a kernel to take a library's place in a long trial


class Tally(NamedTuple):
    """A store's running totals of what it has written."""

    frames: int = 0
    record_bytes: int = 0
    context_bytes: int = 0

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def frame_bytes(self) -> float:
        return (self.record_bytes + self.context_bytes) / max(self.frames, 1)


def candidates_for(codec: Codec) -> list[Candidate]:
    """The pipelines to choose among. A named codec leaves only the steps before it open."""
    if isinstance(codec, Auto):
        return CANDIDATES
    candidates = [Candidate((ValueTable,), codec)]
    if codec.traits.any_order:
        candidates.append(Candidate((ValueTable, Interleave), codec))
    return candidates


class Selector:
    """Reviews a store's pipeline: often at first and after a change, then rarely, and early when frames grow sharply.

    A review tries the candidates on a few steps. Now and then a long trial has many, which shows what a context is
    worth. Its choice stands until the next, unless the items change their layout, grow, or stop shrinking.

    :param narrow: whether wide values may go through a value table.
    :param rows: the store's length.
    """

    def __init__(self, codec: Codec, narrow: bool, rows: int) -> None:
        self.codec = codec
        self.narrow = narrow and codec.traits.any_values
        self.on_device = False  # whether a device restricts the candidates
        self.layout: Layout | None = None  # of the items, if it is not to be found from them
        self._candidates = candidates_for(codec)

        # When to review.
        self.next = 0  # the write at which a review is due
        self._last_review = 0
        self._gap = 1
        self._longest_gap = int(np.clip(rows // 4, *_RAREST_REVIEWS))
        self._shortest_gap = TICK  # before a review that growth brings forward
        self._long_trial_at = _FIRST_LONG_TRIAL  # in frames
        self.new_tables_from = 0  # the write; it is 0 until a table overflows
        self._table_delay = TICK

        # What is really stored, against what trials promised. Sizes are the bytes of a frame.
        self._tally_at_tick = Tally()
        self._tally_at_choice = Tally()  # when the pipeline changed, or a long trial last judged it
        self.expected_size = math.inf
        self._latest_size = 0.0
        self._growth = 0.0  # that size, over the expected one

        # What speaks for or against a codec, besides its size.
        self._weight = _INCUMBENT_WEIGHT
        self._left: set[Codec] = set()  # those that were once in use
        self._standing: Codec | None = None  # the choice of the last long trial

    def untried(self, shape: tuple[int, ...], dtype: np.dtype) -> Pipeline:
        """A pipeline for the items that have to be written before there is time for a trial."""
        codec = max(self._candidates, key=_generality).codec
        return Pipeline(self.layout or Layout.of_stack(shape), dtype, (), codec)

    def restrict(self, codecs: Collection[type[Codec]] | None, current: Pipeline | None) -> bool:
        """Choose only among these codecs, unless that leaves none. Says whether a review has become due."""
        candidates = candidates_for(self.codec)
        allowed = [candidate for candidate in candidates if codecs and type(candidate.codec) in codecs]
        self._candidates = allowed or candidates
        self.on_device = bool(codecs)
        if not current or any(candidate.codec == current.codec for candidate in self._candidates):
            return False
        self.next = 0
        self._standing = None
        return True

    def due(self, writes: int, tally: Tally) -> bool:
        """Note how large the latest frames are, and say whether it is time for a review."""
        lately = tally.since(self._tally_at_tick)
        self._tally_at_tick = tally
        self._latest_size = lately.frame_bytes
        self._growth = lately.frame_bytes / (self.expected_size + 32)  # so that a few bytes are no sharp growth
        if writes >= self.next:
            return True
        if self._growth > _SHARP_GROWTH and writes >= self._last_review + self._shortest_gap:
            self._shortest_gap *= 2  # until a review changes the pipeline
            return True
        return False

    def long_trial_due(self, tally: Tally) -> bool:
        has_choice = len(self._candidates) > 1 and any(candidate.codec.traits.learns for candidate in self._candidates)
        return has_choice and tally.frames >= self._long_trial_at

    def changed(self, writes: int, tally: Tally) -> None:
        """Note that the store has taken another pipeline, which is then reviewed soon."""
        self._gap = min(self._gap, max(TICK // 4, writes // 8), 4 * TICK)
        self._shortest_gap = TICK
        self.next = writes + self._gap
        self._tally_at_choice = tally

    def overflowed(self, writes: int) -> None:
        """Note that a table is full. A few frames may fit where a game does not, so the next one waits ever longer."""
        self.new_tables_from = writes + self._table_delay
        self._table_delay *= 8

    def review(self, history: np.ndarray, current: Pipeline | None, fresh: bool, writes: int, tally: Tally) -> Pipeline:
        """The pipeline for items like those in ``history``, which is (streams, steps, *shape).

        :param fresh: whether tables besides the current ones are allowed.
        """
        layout = self.layout or detect(history, current.layout if current else Layout.of_stack(history.shape[2:]))

        # The pipeline in use, if the last long trial chose it for items like these.
        standing = None
        if current and current.codec == self._standing and current.layout == layout:
            standing = current
        if standing and self._growth <= _NOTABLE_GROWTH and self._latest_size < standing.coded.nbytes:
            chosen = standing
        else:
            chosen = self.choose(Trial([history], layout, current, self._barred(fresh, writes)))
            if standing and standing.codec.traits.learns and chosen.codec.traits.learns:
                chosen = standing  # a few steps cannot tell which of two contexts will pay

        if self._standing and chosen.codec != self._standing:  # the change may be a passing one
            self._standing = None
            self._long_trial_at = tally.frames + _FIRST_LONG_TRIAL
        if _has_many_unsorted_colours(chosen):
            self._long_trial_at = tally.frames
        if current and writes > 2 * TICK:
            self._resist_flapping(current.codec, chosen.codec, writes - self._last_review)
        self._last_review = writes
        self.next = writes + self._gap
        self._gap = min(4 * self._gap, self._longest_gap)
        return chosen

    def try_at_length(
        self, runs: Iterable[np.ndarray], current: Pipeline, fresh: bool, writes: int, tally: Tally
    ) -> Pipeline | None:
        """Make a long trial: the pipeline for items like those of these runs of steps, which ``current`` has stored.

        None says that its tables cannot take them, so they are of scenes that have passed.
        """
        self._long_trial_at = tally.frames + min(_LONG_TRIAL_GROWTH * tally.frames, _RAREST_LONG_TRIALS)
        trial = Trial(runs, current.layout, current, self._barred(fresh, writes), long=True)
        if len(trial.jobs) < FEWEST_LONG_FRAMES:
            return current

        # A long trial is there to correct sizes. So a kernel in use is favoured, is judged by what it really stores,
        # and gives way only to something smaller. A library has learned nothing, and may also give way for speed.
        lately = tally.since(self._tally_at_choice)
        self._tally_at_choice = tally
        favoured = None
        stored_size = 0.0
        allowed_growth = _MOST_OVER_LIBRARY
        if current.codec.traits.releases_gil:
            favoured = current
            allowed_growth = 1
            if lately.frames >= len(trial.jobs):
                stored_size = lately.frame_bytes

        sizes = self._try_candidates(trial, stored_size)
        steps = len(current.transforms)
        if not any(pipeline.codec == current.codec and len(pipeline.transforms) >= steps for pipeline in sizes):
            return None

        if current in sizes and self._cheapest(sizes, favoured) is not current:
            sizes[current] = min(sizes[current], trial.size(current))  # these scenes may be easier than the usual ones
            limit = allowed_growth * sizes[current]
            sizes = _near_zstd(sizes)
            sizes = {pipeline: size for pipeline, size in sizes.items() if size <= limit or pipeline.codec == Raw()}
        chosen = self._cheapest(sizes, favoured)
        self.expected_size = sizes[chosen]
        self._resist_flapping(current.codec, chosen.codec, 0)
        # A library is slow to decode, so short trials may go on looking for better.
        self._standing = chosen.codec if chosen.codec.traits.releases_gil else None
        return chosen

    def _barred(self, fresh: bool, writes: int) -> Collection[type[Transform]]:
        """The kinds of transform of which a trial may start no new one."""
        if not fresh or writes < self.new_tables_from:
            return TRANSFORMS
        if not self.narrow:
            return [ValueTable]
        return []

    def choose(self, trial: Trial) -> Pipeline:
        """The best candidate by a short trial."""
        current = trial.current
        if len(self._candidates) == 1:
            self.expected_size = math.inf
            return trial.build(self._candidates[0])
        if not len(trial.jobs):  # only blanks so far, as in a key that is seldom filled
            self.expected_size = 0.0
            if current:
                kinds = tuple(type(transform) for transform in current.transforms)
                return trial.build(Candidate(kinds, current.codec))
            return trial.build(max(self._candidates, key=_generality))

        sizes = self._try_candidates(trial)
        chosen = self._cheapest(sizes, current)
        self.expected_size = sizes[chosen]
        return chosen

    def _try_candidates(self, trial: Trial, stored_size: float = 0) -> Sizes:
        """The size under each candidate that is worth trying.

        :param stored_size: what a frame has really taken of late under the pipeline in use, or 0 if that is unknown.
        """
        current = trial.current
        has_colours = current is not None and ColourTable in map(type, current.transforms)
        sizes: Sizes = {}
        for candidate in self._candidates:
            is_in_use = current is not None and current.codec == candidate.codec
            is_needless = any(
                max(size, stored_size) < candidate.good_enough * tried.shared.nbytes for tried, size in sizes.items()
            )
            if candidate.only_against and sizes:
                is_needless |= not trial.is_long or self._cheapest(sizes, None).codec != candidate.only_against
                is_in_use &= has_colours
            if is_needless and not is_in_use:
                continue
            pipeline = trial.build(candidate)
            if stored_size and pipeline is current:
                sizes[pipeline] = stored_size
            elif pipeline not in sizes:
                sizes[pipeline] = trial.size(pipeline)
        return sizes

    def _cheapest(self, sizes: Sizes, current: Pipeline | None) -> Pipeline:
        costs = {pipeline: pipeline.cost(size) for pipeline, size in _near_zstd(sizes).items()}
        if current in costs and sizes[current] <= current.coded.nbytes:  # or else it has learned nothing of use
            costs[current] *= self._weight
        return min(costs, key=lambda pipeline: costs[pipeline])

    def _resist_flapping(self, old: Codec, new: Codec, elapsed: int) -> None:
        """Where scenes alternate, as day and night do, settle on the codec that loses least in the other's scene."""
        doublings = min(elapsed / _FORGETTING_WRITES, 8)
        self._weight = min(self._weight * 2**doublings, _INCUMBENT_WEIGHT)
        if new != old:
            if new in self._left:
                self._weight *= _FLAP_WEIGHT
            self._left.add(old)


def size_under_auto(frames: np.ndarray, barred: Collection[type[Transform]]) -> float:
    """The bytes that each of these planar frames would take, by a short trial. Blank and repeated ones take none."""
    selector = Selector(Auto(), True, len(frames))
    trial = Trial([frames[None]], Layout(frames.shape[1:], "first"), None, barred)
    selector.choose(trial)
    return selector.expected_size * len(trial.jobs) / len(frames)


def _has_many_unsorted_colours(pipeline: Pipeline) -> bool:
    """Whether a codec that predicts has met many colours since a long trial sorted its table."""
    if pipeline.codec.traits.any_values:
        return False
    return any(isinstance(table, ColourTable) and table.growth > _MOST_UNSORTED for table in pipeline.transforms)


def _near_zstd(sizes: Sizes) -> Sizes:
    """Leave out what is much larger than ``compression_method="zstd"`` would be, which has no colour table."""
    largest = math.inf
    for pipeline, size in sizes.items():
        if type(pipeline.codec) is Zstd and ColourTable not in map(type, pipeline.transforms):
            largest = min(largest, _MOST_OF_ZSTD * size)
    return {pipeline: size for pipeline, size in sizes.items() if size <= largest}


def _generality(candidate: Candidate) -> tuple[bool, bool]:
    """A rank for frames that are not known yet: a library suits any, and any codec beats none."""
    return candidate.codec.traits.any_order, candidate.codec != Raw()
