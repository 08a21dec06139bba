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
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba
from numba.core import config
from numba.core.base import BaseContext
from numba.core.caching import IndexDataCacheFile, NullCache
from numba.core.codegen import CPUCodegen
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

_NEWEST_TESTED = (0, 68)  # up to here, a kernel is known to load without the compiler
_NOTICE = "sb3buf: compiling kernels. Each takes some seconds on its first use, and is kept for later runs."
_SHARED_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


class KernelCache(NullCache):
    """One kernel's cache. A file's name says all that its code depends on, so no two writers disagree."""

    def __init__(self, function: Callable) -> None:
        source = Path(inspect.getfile(sys.modules[function.__module__]))
        self._name = f"{source.stem}.{function.__name__}"

        # A kernel may take code from its own file, from the private ones beside that, and from this package.
        self._sources = hashlib.sha256(_SHARED_SOURCES)
        for path in [source, *sorted(source.parent.glob("_[a-z]*.py"))]:
            self._sources.update(path.read_bytes())

        self._folders = [source.parent / "__pycache__", Path(user_cache_dir("numba", False), "sb3buf")]
        if config.CACHE_DIR:
            self._folders.insert(0, Path(config.CACHE_DIR, "sb3buf"))

    def load_overload(self, signature: tuple, context: BaseContext) -> CompileResult | None:
        """Look for the kernel in each folder, up to the first to which it could be saved."""
        # Starting the compiler takes most of a second and imports SciPy. Kernels call nothing that it provides.
        if numba.version_info.short > _NEWEST_TESTED:
            context.refresh()
        for folder in self._folders:
            with suppress(Exception):  # a file that is damaged or forbidden is as good as none
                saved = self._file(folder, signature, context.codegen()).load(signature)
                if saved:
                    return CompileResult._rebuild(context, *saved)  # noqa: SLF001
            if _is_writable(folder):
                _say_compiling()
                break
        return None

    def save_overload(self, signature: tuple, compiled: CompileResult) -> None:
        """Save the kernel in the first folder that allows it, since loading looks no further."""
        if compiled.library.has_dynamic_globals:  # it holds addresses of this process
            return
        for folder in self._folders:
            if _is_writable(folder):
                with suppress(OSError):
                    file = self._file(folder, signature, compiled.codegen)
                    file.flush()  # drops an index that may be damaged
                    file.save(signature, compiled._reduce())  # noqa: SLF001
                    return
                break
        _warn_unsaved()

    def _file(self, folder: Path, signature: tuple, codegen: CPUCodegen) -> IndexDataCacheFile:
        versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__
        facts = self._sources.digest(), versions, codegen.magic_tuple(), config.BOUNDSCHECK, signature
        stamp = hashlib.sha256(repr(facts).encode()).hexdigest()
        return IndexDataCacheFile(str(folder), f"{self._name}-{stamp[:16]}", stamp)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@cache  # once in a process
def _say_compiling() -> None:
    stream = sys.stderr
    if type(stream).__module__.startswith("ipykernel."):  # a notebook shows stderr in red, like an error
        stream = sys.stdout
    if stream and os.environ.get("SB3BUF_QUIET") != "1":
        print(_NOTICE, file=stream, flush=True)


@cache
def _warn_unsaved() -> None:
    warnings.warn(
        "sb3buf cannot save its compiled kernels, so every process compiles them again. Set NUMBA_CACHE_DIR "
        "to a folder that you can write to, or run `sb3buf warmup` when you build the image.",
        RuntimeWarning,
        stacklevel=1,
    )
