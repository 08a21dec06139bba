"""A few threads for heavy batches. The kernels release the GIL; numba's own pool is not fork-safe."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

_executor: ThreadPoolExecutor | None = None


def _count_threads() -> int:
    setting = os.environ.get("SB3BUF_THREADS")
    if setting is None:
        return min(4, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"SB3BUF_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


THREADS = _count_threads()


def share(work: Callable[[int], None], pieces: Iterable[int], threaded: bool) -> None:
    """Call ``work`` on every piece. The caller works too, so helpers that get no core hold nothing up."""
    global _executor
    remaining, task = iter(pieces), [work]

    def drain() -> None:
        for piece in remaining:
            task[0](piece)

    helpers: list[Future[None]] = []
    if threaded:
        _executor = _executor or ThreadPoolExecutor(THREADS - 1, "sb3buf")
        with suppress(RuntimeError):  # the interpreter is exiting, or can start no thread
            helpers += (_executor.submit(drain) for _ in range(THREADS - 1))
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
        task.clear()  # a cancelled helper stays queued for a while, and must not keep the batch alive
    for error in filter(None, errors):
        raise error


def _forget_threads() -> None:
    global _executor
    _executor = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
