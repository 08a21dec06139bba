"""The process's resident memory over time."""

import ctypes
import gc
import platform
import threading
import time

import psutil

_INTERVAL = 0.02


class MemoryTrace:
    """Inside ``with``, samples how far resident memory has grown: ``grown[i]`` bytes after ``seconds[i]``."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.grown: list[int] = []

    def __enter__(self) -> "MemoryTrace":
        gc.collect()  # or earlier garbage, freed on the way, would hide growth
        if platform.libc_ver()[0] == "glibc":  # and so would memory that was freed earlier but is still resident
            ctypes.CDLL(None).malloc_trim(0)
        self._process, self._stop = psutil.Process(), threading.Event()
        self._start, self._base = time.perf_counter(), self._process.memory_info().rss
        self.seconds, self.grown = [0.0], [0]
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sample()

    def _watch(self) -> None:
        while not self._stop.wait(_INTERVAL):
            self._sample()

    def _sample(self) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.grown.append(self._process.memory_info().rss - self._base)
