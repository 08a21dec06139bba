"""The process's resident memory over time."""

import ctypes
import gc
import platform
import threading
import time

import psutil

_SAMPLE_SECONDS = 0.02


def resident_bytes() -> int:
    """The resident memory without mapped files such as code, which the system takes back and reads again as it likes.

    psutil tells those apart only on Linux. Elsewhere its ``uss`` still counts a file that one process maps, and
    Windows's ``private`` counts memory that has never been written, such as an empty buffer.
    """
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _release_unused_memory() -> None:
    gc.collect()
    # glibc keeps a part of the freed memory resident, and how much varies from run to run.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class MemoryTrace:
    """Inside ``with``, samples how far resident memory has grown: ``grown[i]`` bytes after ``seconds[i]``.

    Unused memory is released before the first sample and the last, so ``grown[-1]`` is what the block left in use.
    On Linux, mapped files such as code do not count. Elsewhere they do, so a machine that is short of memory can show
    too little growth.
    """

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.grown: list[int] = []

    def __enter__(self) -> "MemoryTrace":
        _release_unused_memory()  # or reusing it would hide growth
        self.seconds = [0]
        self.grown = [0]
        self._start = time.perf_counter()
        self._base = resident_bytes()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sample()
        _release_unused_memory()
        self._sample()
        self.seconds[-1] = self.seconds[-2]  # releasing takes a while, and is no part of the block

    def _watch(self) -> None:
        while not self._stop.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.grown.append(resident_bytes() - self._base)
