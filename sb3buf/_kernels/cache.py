"""Compiled kernels on disk, in numba's own files.

numba's cache is replaced for three reasons. It reads only folders that it may write to, it watches only a kernel's own
source file, and two processes that compile a kernel for different types can give each other's code the same name.
"""

import hashlib
import inspect
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import IndexDataCacheFile, NullCache
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

_NEWEST_TESTED = (0, 68)  # up to here, a kernel is known to load without the compiler
_config: Any = numba.config  # its settings are made when it is imported
_told: set[str] = set()  # what this process has said already
_SHARED_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))


class KernelCache(NullCache):
    """One kernel's cache. A file's name says all that its code depends on, so no two writers disagree."""

    def __init__(self, function: Callable[..., Any]) -> None:
        source = Path(inspect.getfile(sys.modules[function.__module__]))
        self._name, self._sources = f"{source.stem}.{function.__name__}", _digest_of_sources(source)
        self._beside_source = source.parent / "__pycache__"

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Starting the compiler takes most of a second and imports SciPy. Kernels call nothing that it provides.
        if numba.version_info.short > _NEWEST_TESTED:
            context.refresh()
        for folder in self._folders():
            with suppress(Exception):  # a file that is damaged or forbidden is as good as none
                if saved := self._file(folder, signature, context.codegen()).load(signature):
                    return CompileResult._rebuild(context, *saved)
            if _is_writable(folder):
                _say_compiling()
                break
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # it holds addresses of this process
            return
        if folder := next(filter(_is_writable, self._folders()), None):  # loading looks no further
            with suppress(OSError):
                file = self._file(folder, signature, compiled.codegen)
                file.flush()
                file.save(signature, compiled._reduce())
                return
        if _first_time("unsaved"):
            warnings.warn(
                "sb3buf cannot save its compiled kernels, so every process compiles them again. Set NUMBA_CACHE_DIR "
                "to a folder that you can write to, or run `sb3buf warmup` when you build the image.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _folders(self) -> Iterator[Path]:
        if _config.CACHE_DIR:
            yield Path(_config.CACHE_DIR, "sb3buf")
        yield self._beside_source
        yield Path(user_cache_dir("numba", False), "sb3buf")

    def _file(self, folder: Path, signature: Any, codegen: Any) -> Any:
        versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__
        facts = self._sources, versions, codegen.magic_tuple(), _config.BOUNDSCHECK, signature
        stamp = hashlib.sha256(repr(facts).encode()).hexdigest()
        return IndexDataCacheFile(str(folder), f"{self._name}-{stamp[:16]}", stamp)


def _digest_of_sources(source: Path) -> str:
    """Of a kernel's file, and of those that it may take code from: the private ones beside it, and these."""
    files = [source, *sorted(source.parent.glob("_[a-z]*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + _SHARED_SOURCES).hexdigest()


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _first_time(subject: str) -> bool:
    first = subject not in _told
    _told.add(subject)
    return first


def _say_compiling() -> None:
    if _first_time("compiling") and os.environ.get("SB3BUF_QUIET") != "1" and sys.stderr:
        print("sb3buf: compiling kernels, for up to half a minute. This happens once.", file=sys.stderr, flush=True)
