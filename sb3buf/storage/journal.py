"""Writes of many rows, such as ``array[:] = frames``, which are undone if they fail.

Such a write cannot all be prepared out of sight in bounded memory. It writes row after row, and keeps the references
that it replaces in a *journal*. Those are *pinned*: they still count as references, so their frames stay.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sb3buf._kernels.jit import Table
from sb3buf.storage.atomic import Action, atomically
from sb3buf.storage.references import NO_PIN, Items
from sb3buf.storage.store import Store


class _Entry(NamedTuple):
    """What some slots held in one part of a store."""

    part: Store
    slots: Table
    column: int
    pins: Table


class Journal:
    """What some slots held before a write."""

    def __init__(self) -> None:
        # A store, its slots, their column, and their pins in each of the store's parts.
        self._writes: list[tuple[Store, Table, int, dict[Store, Table]]] = []

    def keep(self, store: Store, slots: Table, column: int) -> None:
        """Pin what these slots hold. Call it before they are written."""
        pins = {part: np.full(len(slots), NO_PIN, np.int64) for part in store.parts}
        # This only compiles the kernel. A signal's handler may have to undo the write, and cannot compile.
        store.index.unpin(slots, column, pins[store], undo=False)
        self._writes.append((store, slots, column, pins))
        for part, own_pins in pins.items():
            part.index.pin(slots, column, own_pins)

    def _entries(self) -> list[_Entry]:
        """The writes, part by part. A part that is newer than a write held nothing in its slots."""
        entries = []
        for store, slots, column, pins in self._writes:
            for part in store.parts:
                # One call, since a save in a signal's handler may make these pins meanwhile.
                own_pins = pins.setdefault(part, np.zeros(len(slots), np.int64))
                entries.append(_Entry(part, slots, column, own_pins))
        return entries

    def close(self, undo: bool) -> None:
        """Let go of the earlier items, or put them back. This may be repeated."""
        for store, slots, column, pins in reversed(self._entries()):
            store.index.unpin(slots, column, pins, undo)

    def tidy(self, undone: bool) -> None:
        """Free the frames that nothing refers to after :meth:`close`. This may be repeated."""
        for store in {entry.part for entry in self._entries()}:
            store.housekeeper.tidy(undone, store.budget.has_room(0))

    def bookmark(self) -> Action:
        """Give a call that takes back a :meth:`close`, so that the write can go on."""
        pinned = [entry for entry in self._entries() if NO_PIN not in entry.pins]
        written_so_far = Journal()
        for store, slots, column, _ in pinned:
            written_so_far.keep(store, slots, column)

        def resume() -> None:
            for store, slots, column, pins in pinned:
                if NO_PIN in pins:
                    store.index.pin(slots, column, pins)
            written_so_far.close(undo=True)

        return resume


def write_or_undo(write: Callable[[Journal], object], conclude: Action = lambda: None) -> None:
    """Undo ``write`` if it raises. Otherwise go on to ``conclude``, which may be repeated. Hold the stores' locks."""
    journal = Journal()
    written = False

    def change() -> None:
        nonlocal written
        write(journal)
        written = True
        close()

    def close() -> None:
        if written:
            conclude()
        journal.close(undo=not written)

    # Tidying is no part of mending, since a sweep cannot go on after another has come in between.
    try:
        atomically(change, mend=close, bookmark=journal.bookmark)
        journal.tidy(undone=False)
    except BaseException:
        journal.tidy(undone=not written)
        raise


def put_items(store: Store, slots: Table, items: Items, column: int, journal: Journal | None = None) -> None:
    """Write (n, *item_shape) to one or more slots, in order; or raise and change nothing. Hold the store's lock.

    :param journal: that of a larger write, which this one is a part of.
    """
    # One commit takes a run of slots that lie in one row, each env at most once.
    rows, envs = np.divmod(slots, store.envs)
    starts_run = (rows[1:] != rows[:-1]) | (envs[1:] <= envs[:-1])
    starts = (np.flatnonzero(starts_run) + 1).tolist()
    if journal:
        journal.keep(store, slots, column)
    elif starts:
        write_or_undo(lambda journal: put_items(store, slots, items, column, journal))
        return
    for first, end in pairwise([0, *starts, len(slots)]):
        [prepared] = store.prepare(items[first:end], envs=envs[first:end])
        store.commit(rows.item(first), column, prepared)
