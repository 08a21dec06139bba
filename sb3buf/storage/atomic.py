"""Making a change whole, although Ctrl-C can strike between any two of its lines.

A change first does all that may fail, out of sight. What remains is written so that doing it twice is the same as doing
it once; so if that is cut short, it is simply done again. See "Whole or not at all" in docs/architecture.md.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from sb3buf.storage.store import Store


def finish(change: Callable[..., Any], *args: Any, rewind: Callable[[], None] = lambda: None) -> None:
    """Make a change that may be repeated, if need be after ``rewind``. Ctrl-C is raised only once it is complete."""
    try:
        change(*args)
    except BaseException:
        rewind()
        with suppress(Exception):  # a change that is refused is refused again
            change(*args)
        raise


class Journal:
    """What some slots held before a write of many rows, which cannot all be prepared out of sight."""

    def __init__(self) -> None:
        self._entries: list[tuple[Store, np.ndarray, int, np.ndarray]] = []

    def keep(self, store: "Store", slots: np.ndarray, column: int) -> None:
        """Call this before the slots are written."""
        pins = np.full(len(slots), -1, np.int64)
        self._entries.append((store, slots, column, pins))
        store.pin(slots, column, pins)

    def close(self, undo: bool) -> None:
        """Let go of the earlier items, or put them back. It may be repeated."""
        for store, slots, column, pins in reversed(self._entries):
            store.unpin(slots, column, pins, undo)
        for store in {entry[0] for entry in self._entries}:
            store.tidy(undo)


def wholly(write: Callable[[Journal], Any], conclude: Callable[[], Any] = lambda: None) -> None:
    """Undo ``write`` if it raises. Otherwise go on to ``conclude``, which may be repeated. Hold the stores' locks."""
    journal, written = Journal(), False

    def close() -> None:
        if written:
            conclude()
        journal.close(undo=not written)

    try:
        write(journal)
        written = True
        close()
    except BaseException:
        finish(close)
        raise
