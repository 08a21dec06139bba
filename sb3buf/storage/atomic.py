"""Making a change whole, although Ctrl-C can strike, or a signal's handler can save, between any two of its lines.

A call that changes a buffer first does all that may fail, out of sight. What remains is written so that doing it twice
is the same as doing it once, and runs inside :func:`atomically`. If it is cut short, it is *mended*: usually, it is
simply done again. See "Whole or not at all" in docs/development.md.
"""

import inspect
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Action = Callable[[], object]
Bookmark = Callable[[], Action]  # notes some values, and gives the call that puts them back

# How often mending may itself be interrupted. The range is made here, since Ctrl-C could strike at that call.
_ATTEMPTS = range(100)


def atomically(
    change: Callable[..., Result],
    *args: object,
    mend: Callable[..., object] | None = None,
    bookmark: Bookmark | None = None,
) -> Result:
    """Call ``change(*args)``, so that nobody sees it half made. Ctrl-C is raised only once the change is mended.

    A save that interrupts the change mends it too, and the change then goes on from where it was. For that,
    :func:`between_calls` reads this function's arguments by their names.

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


def atomically_from_start(change: Action, bookmark: Bookmark) -> None:
    """Make a change that may be repeated only once the bookmark's values are back, such as SB3's ``add``."""
    rewind = bookmark()

    def start_again() -> None:
        rewind()
        change()

    atomically(change, mend=start_again, bookmark=bookmark)


def between_calls(take_state: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a method that takes a state, so that it sees a buffer as it is between two calls.

    A lock keeps other threads out, but not a signal's handler, which runs on top of the call that it interrupts::

        add -> atomically -> the change, half made -> the handler -> save -> the decorated method

    So the half-made changes are exactly the calls of :func:`atomically` on this thread's stack. Each is mended before
    the state is taken, and its bookmark is put back afterwards, so that it can go on when the handler returns.

    A list of the changes under way would do in place of the stack, but every ``add`` would pay to keep it, and Ctrl-C
    could leave a finished change in it. The stack is never out of date.
    """

    @wraps(take_state)
    def take_mended_state(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with ExitStack() as afterwards:
            for frame, _ in traceback.walk_stack(inspect.currentframe()):
                if frame.f_code is not atomically.__code__:
                    continue
                call = frame.f_locals
                if call["bookmark"]:
                    afterwards.callback(call["bookmark"]())
                mend = call["mend"] or call["change"]
                # The interrupted call may be about to be refused, which is no fault of the save.
                with suppress(IndexError, ValueError):
                    mend(*call["args"])
            return take_state(*args, **kwargs)

    return take_mended_state
