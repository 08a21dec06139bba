"""When a store reconsiders its format, and what it has learned from using it."""

import math
from typing import NamedTuple

TICK = 32  # writes between a store's rounds of housekeeping


class Tally(NamedTuple):
    """Running totals of a store."""

    frames: int = 0
    record_bytes: int = 0
    context_bytes: int = 0

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(*(now - then for now, then in zip(self, earlier, strict=True)))


class Reviews:
    """Reviews come often at first and after a change, then rarely, and early when frames grow sharply."""

    def __init__(self, rows: int) -> None:
        self.next = 0
        #: dictionary bytes for each byte of tile records, once a dictionary has been seen to settle or not to
        self.novelty: float | None = None
        self._gap, self._longest_gap = 1, min(max(rows // 4, 128), 2048)
        self._last, self._patience, self._expected = 0, TICK, math.inf
        self._at_tick = self._at_measure = Tally()

    def due(self, writes: int, tally: Tally) -> bool:
        lately, self._at_tick = tally.since(self._at_tick), tally
        if writes >= self.next:
            return True
        surprised = lately.record_bytes + lately.context_bytes > 4 * (self._expected + 32) * max(lately.frames, 1)
        if surprised and writes >= self._last + self._patience:
            self._patience *= 2  # until a review changes the format
            return True
        return False

    def measure(self, tally: Tally, using_tiles: bool) -> None:
        lately = tally.since(self._at_measure)
        if not using_tiles:
            self.novelty = self.novelty and 0.95 * self.novelty  # so that tiles get another chance in time
        elif lately.frames >= 4096 or lately.context_bytes >= 1 << 19:
            self.novelty, self._at_measure = lately.context_bytes / max(lately.record_bytes, 1), tally

    def held(self, writes: int, expected_frame_bytes: float) -> None:
        self._last, self._expected, self.next = writes, expected_frame_bytes, writes + self._gap
        self._gap = min(4 * self._gap, self._longest_gap)

    def format_changed(self, writes: int, tally: Tally) -> None:
        self._gap, self._patience = min(self._gap, TICK // 4), TICK
        self.next, self._at_measure = writes + self._gap, tally
