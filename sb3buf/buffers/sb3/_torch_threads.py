"""Lending torch's threads to the decoders, for a batch that the host decodes.

Those threads spin for some milliseconds after each of torch's operations, so a helper thread of our own would wait for
a core. They themselves start at once. Stock SB3's batches use them too, for their copy into tensors.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import torch as th

from sb3buf._kernels.team import NO_TEAM, Team
from sb3buf.storage.decoder import borrowed

Tasks = list[Callable[[], None]]

_FOR_KERNELS = "GOMP_parallel", "omp_get_thread_num"
_FOR_PYTHON = "GOMP_parallel_start", "GOMP_parallel_end", "omp_get_level", "omp_pause_resource_all"
_SOFT_PAUSE = 1
_MOST_FOR_PYTHON = 8  # every thread of a team comes for the GIL, whether or not there is a task for it


def _end_woken_threads() -> None:
    """End the threads before a fork, since torch would wait forever for them in the child.

    Only threads that have just served us are known to exist. In a process that is itself forked, OpenMP may still
    count on those of the parent, and ending them would hang.
    """
    if borrowed.is_awake:
        borrowed.is_awake = False
        _openmp.omp_pause_resource_all(_SOFT_PAUSE)


def _stop_borrowing() -> None:
    """Do without the threads in a forked child, which lacks any that torch itself woke in the parent."""
    global TEAM
    TEAM = None


TEAM: Team | None = None
if sys.platform == "linux":
    _openmp = ctypes.CDLL(None)  # torch has loaded OpenMP, if it uses that
    if all(hasattr(_openmp, name) for name in _FOR_KERNELS + _FOR_PYTHON):
        _start, _find_seat = (ctypes.cast(_openmp[name], ctypes.c_void_p).value or 0 for name in _FOR_KERNELS)
        TEAM = _start, _find_seat
        os.register_at_fork(before=_end_woken_threads, after_in_child=_stop_borrowing)


@ctypes.CFUNCTYPE(None, ctypes.py_object)
def _take_a_task(tasks: Tasks) -> None:
    with suppress(IndexError):
        tasks.pop()()


class _AsHelpers:
    """The threads, in place of the helpers of ``storage._threads``. The caller goes on outside any callback."""

    def offer(self, tasks: Tasks) -> None:
        if tasks:
            borrowed.is_awake = True
            self._tasks = tasks  # alive until the last thread has looked
            _openmp.GOMP_parallel_start(_take_a_task, ctypes.py_object(tasks), 0)

    def end(self) -> None:
        if _openmp.omp_get_level():  # only the library knows whether Ctrl-C came before the start
            _openmp.GOMP_parallel_end()


class _Loan:
    """A context in which this thread's reads may use torch's threads."""

    def __enter__(self) -> None:
        threads = th.get_num_threads()
        if TEAM and threads > 1:
            borrowed.team = TEAM
            borrowed.helpers = _AsHelpers() if threads <= _MOST_FOR_PYTHON else None

    def __exit__(self, *_: object) -> None:
        borrowed.team = NO_TEAM
        borrowed.helpers = None


torch_threads = _Loan()
