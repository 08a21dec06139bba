"""Writes of many rows, which are undone if they fail."""

import numpy as np

from sb3buf.storage.atomic import Journal
from sb3buf.storage.atomic import wholly as write_or_undo
from sb3buf.storage.store import Store

__all__ = ["Journal", "put_items", "write_or_undo"]


def put_items(store: Store, slots: np.ndarray, items: np.ndarray, column: int, journal: Journal | None = None) -> None:
    store.put(slots, items, column, journal)
