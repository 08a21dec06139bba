"""Making a change whole, although Ctrl-C can strike, or a signal's handler can save, between any two of its lines.

A change first does all that may fail, out of sight. What remains is written so that doing it twice is the same as doing
it once; so if that is cut short, it is simply done again. See "Whole or not at all" in docs/architecture.md.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

if TYPE_CHECKING:
    from sb3buf.storage.store import Store

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Bookmark = Callable[[], Callable[[], object]]  # notes some values, and gives the call that puts them back

_SPENT = -1  # in place of a reference that a journal does not hold
_ATTEMPTS = range(100)  # at mending; not endless, in case the change itself exits


def atomically(
    change: Callable[..., Result],
    *args: Any,
    mend: Callable[..., object] | None = None,
    bookmark: Bookmark | None = None,
) -> Result:
    """Make a change that nobody sees half made. Ctrl-C is raised only once the change has been mended.

    A save that interrupts the change mends it too, and the change then goes on from where it was.

    :param mend: leads from any point of the change to the state before or after it. By default, it is the change.
    :param bookmark: for the values that the change reads as it goes on, and that mending alters.
    """
    try:
        return change(*args)
    except BaseException:
        for _ in _ATTEMPTS:
            try:
                (mend or change)(*args)
                break
            except Exception:  # a change that is refused is refused again
                break
            except BaseException:  # Ctrl-C once more
                continue
        raise


def atomically_from_start(change: Callable[[], object], bookmark: Bookmark) -> None:
    """Finish a change that may be repeated only once the bookmark's values are back, such as SB3's ``add``."""
    rewind = bookmark()

    def start_again() -> None:
        rewind()
        change()

    atomically(change, mend=start_again, bookmark=bookmark)


def between_calls(take_state: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a method that takes a state, so that it finds whole whatever this thread was changing.

    A lock keeps other threads out, but not a signal's handler, which runs on top of the call that it interrupts. So
    the unfinished changes are the calls of :func:`atomically` on the stack, and listing them costs ``add`` nothing.
    """

    @wraps(take_state)
    def take_mended(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with ExitStack() as afterwards:
            frame = inspect.currentframe()
            while frame is not None:
                if frame.f_code is atomically.__code__:
                    _mend_meanwhile(frame.f_locals, afterwards)
                frame = frame.f_back
            return take_state(*args, **kwargs)

    return take_mended


def _mend_meanwhile(call: dict[str, Any], afterwards: ExitStack) -> None:
    """:param call: the arguments of a call of :func:`atomically` that is under way."""
    if call["bookmark"]:
        afterwards.callback(call["bookmark"]())
    mend = call["mend"] or call["change"]
    with suppress(IndexError, ValueError):  # the interrupted call is about to be refused, which is no fault of the save
        mend(*call["args"])


class Journal:
    """What some slots held before a write of many rows, which cannot all be prepared out of sight."""

    def __init__(self) -> None:
        self._entries: list[tuple[Store, np.ndarray, int, np.ndarray]] = []

    def keep(self, store: "Store", slots: np.ndarray, column: int) -> None:
        """Call this before the slots are written."""
        pins = np.full(len(slots), _SPENT, np.int64)
        store.unpin(slots, column, pins, undo=False)  # only to compile it, which a save that interrupts us could not
        self._entries.append((store, slots, column, pins))
        store.pin(slots, column, pins)

    def close(self, undo: bool) -> None:
        """Let go of the earlier items, or put them back. It may be repeated."""
        for store, slots, column, pins in reversed(self._entries):
            store.unpin(slots, column, pins, undo)

    def tidy(self, undone: bool) -> None:
        """Free the frames that nothing needs after :meth:`close`. It may be repeated."""
        for store in {entry[0] for entry in self._entries}:
            store.tidy(undone)

    def bookmark(self) -> Callable[[], None]:
        """A call that takes back a :meth:`close`, so that the write can go on."""
        pinned = [entry for entry in self._entries if _SPENT not in entry[-1]]
        later = Journal()
        for store, slots, column, _ in pinned:
            later.keep(store, slots, column)

        def resume() -> None:
            for store, slots, column, pins in pinned:
                if _SPENT in pins:
                    store.pin(slots, column, pins)
            later.close(undo=True)

        return resume


def wholly(write: Callable[[Journal], object], conclude: Callable[[], object] = lambda: None) -> None:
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


finish = atomically  # GOES
finish_from_start = atomically_from_start  # GOES
