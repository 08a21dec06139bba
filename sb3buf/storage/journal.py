"""Writes of many rows, such as ``array[:] = frames``, which are undone if they fail.

Such a write cannot all be prepared out of sight in bounded memory. It writes row after row, and keeps the references
that it replaces in a *journal*. Their frames stay, since a store is not swept while it has a journal.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from sb3buf._kernels.jit import Table
from sb3buf.storage.atomic import Action, atomically
from sb3buf.storage.references import Items, References
from sb3buf.storage.store import Store


class Journal:
    """What some slots held before a write."""

    def __init__(self) -> None:
        # A store, its slots, their column, and their references in each of the store's parts.
        self._entries: list[tuple[Store, Table, int, dict[Store, References]]] = []

    def parts(self) -> set[Store]:
        """Every store in which a written item may lie."""
        return {part for store, *_ in self._entries for part in store.parts}

    def keep(self, store: Store, slots: Table, column: int) -> None:
        """Note what these slots hold. Call it before they are written."""
        # This only compiles the kernel. A signal's handler may have to undo the write, and cannot compile.
        store.index.recount(envs=0)
        earlier = {part: part.index.by_slot[slots, column] for part in store.parts}
        self._entries.append((store, slots, column, earlier))
        for part in earlier:
            part.index.has_journal = True

    def close(self, undo: bool) -> None:
        """Let go of the earlier items, or put them back. This may be repeated."""
        if undo:
            for store, slots, column, earlier in reversed(self._entries):
                for part in store.parts:  # one that is newer than the entry held nothing in its slots
                    part.index.by_slot[slots, column] = earlier.get(part, 0)
        for part in self.parts():
            if undo:
                part.index.recount()
            part.index.has_journal = False

    def tidy(self, undone: bool) -> None:
        """Free the frames that nothing refers to after :meth:`close`. This may be repeated."""
        for part in self.parts():
            part.housekeeper.tidy(undone, part.budget.has_room(0))

    def bookmark(self) -> Action:
        """Give a call that takes back a :meth:`close`, so that the write can go on."""
        had_journal = {part: part.index.has_journal for part in self.parts()}
        written_so_far = Journal()
        for store, slots, column, _ in self._entries:
            written_so_far.keep(store, slots, column)

        def resume() -> None:
            written_so_far.close(undo=True)
            for part, has_journal in had_journal.items():
                part.index.has_journal = has_journal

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
