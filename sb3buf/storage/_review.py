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
        self._measured: float | None = None  # bytes a frame under tiles, while they are in use
        self._optimism = 1.0  # how far the trial of tiles fell short of that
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
            self._measured, self._optimism = None, max(0.9 * self._optimism, 1.0)  # tiles get another chance in time
        elif lately.frames >= 4096 or lately.context_bytes >= 1 << 19:
            self._measured, self._at_measure = (
                (lately.record_bytes + lately.context_bytes) / max(lately.frames, 1),
                tally,
            )

    def tile_cost(self, trial: float) -> float:
        """Correct a trial, which is too short to show whether the dictionary will settle."""
        if self._measured is not None:
            self._optimism = max(self._measured / max(trial, 1.0), 1.0)
        return max(trial, 1.0) * self._optimism

    def held(self, writes: int, expected_frame_bytes: float) -> None:
        self._last, self._expected, self.next = writes, expected_frame_bytes, writes + self._gap
        self._gap = min(4 * self._gap, self._longest_gap)

    def format_changed(self, writes: int, tally: Tally) -> None:
        self._gap, self._patience = min(self._gap, TICK // 4), TICK
        self.next, self._at_measure = writes + self._gap, tally
