"""Decoding the next batch while a learner trains on this one.

What comes next is only a guess. A decoder hands the frames over only to a read of exactly those, so neither a wrong
guess nor an edit changes a batch.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np

from sb3buf.storage import _threads
from sb3buf.storage.store import Store

_FEWEST_BYTES = 1 << 20  # a smaller batch is decoded about as soon as it is handed to a thread
_SHORTEST_PAUSE, _LONGEST_WAIT = 1e-3, 10  # in seconds
_MOST_OF_A_CORE = 0.75


class Guess(NamedTuple):
    """The next read of some stores."""

    stores: list[Store]
    slots: np.ndarray


class LookAhead:
    """It begins once the learner has left a core free between two batches."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._core_is_free = lock, False
        self._waiting: list[tuple[Store, np.ndarray]] = []
        self._served: list[Store] = []
        self._idle = threading.Event()
        self._idle.set()

    def over(self, batches: Iterator[Any], guess: Callable[[], Guess | None]) -> Iterator[Any]:
        """The same batches. However the iteration ends, it leaves nothing running."""
        try:
            for batch in batches:
                with suppress(Exception):  # a guess that fails must not cost the batch at hand
                    if self._core_is_free and (coming := guess()):
                        self._start(*coming)
                clock, cpu = perf_counter(), process_time()
                yield batch
                del batch  # its memory may serve for the next
                self._core_is_free |= _left_a_core(perf_counter() - clock, process_time() - cpu)
        finally:
            self._stop()

    def _start(self, stores: list[Store], slots: np.ndarray) -> None:
        stores = [it for it in stores if it.lock is self._lock]  # an adopted array may be written under its own
        if len(slots) * sum(store.item_bytes for store in stores) >= _FEWEST_BYTES:
            self._served = stores
            self._waiting = [(store, slots) for store in stores]
            _threads.in_background(self._decode)

    def cancel(self) -> None:
        """Give up what has not begun."""
        self._waiting = []

    def _decode(self) -> None:
        # The real read waits for the lock. An error will come again there, where it can be raised.
        with self._lock, suppress(Exception):
            try:
                self._idle.clear()
                waiting, self._waiting = self._waiting, []
                for store, slots in waiting:
                    request = store.request(slots)
                    if request and all(it.codec.traits.thread_safe for it in request.pipelines.values()):
                        store.decoder.read_ahead(request)
            finally:
                self._idle.set()

    def _stop(self) -> None:
        self.cancel()
        # The garbage collector may close a pass in any thread, even in one that the decoding waits for.
        self._idle.wait(0 if sys.is_finalizing() else _LONGEST_WAIT)
        for store in self._served:
            store.decoder.ahead = None
        self._served = []


def _left_a_core(seconds: float, cpu_seconds: float) -> bool:
    return (
        _threads.THREADS > 1
        and seconds >= _SHORTEST_PAUSE
        and _threads.CORES - cpu_seconds / seconds >= _MOST_OF_A_CORE
    )
