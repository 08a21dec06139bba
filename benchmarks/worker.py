"""Runs each job in a process of its own, forked from one that has paid for the slow imports."""

import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.workloads import ROOT


class JobError(RuntimeError):
    """A job raised, or its process died."""

    def __init__(self, summary: str, details: str) -> None:
        super().__init__(f"{summary}\n{details}")
        self.summary = summary


class Worker:
    """A server on the given Python, which first imports ``modules``."""

    def __init__(self, python: str | Path, *modules: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [python, "-m", "benchmarks.worker", str(theirs.fileno()), *modules]
            self._server = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])

    def run(self, function: str, *args: Any, environment: dict[str, str] | None = None) -> Any:
        """Call ``"module.function"`` of this package in a new process, with more environment variables."""
        self._connection.send((function, args, environment or {}))
        result, error, details = self._connection.recv()
        if error:
            raise JobError(error, f"in {function}{args}\n{details}")
        return result

    def close(self) -> None:
        self._connection.close()
        self._server.wait()


def _serve(connection: Connection, modules: list[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or each collection in a job would walk, and so copy, all that is imported
    with suppress(EOFError):
        while True:
            job = connection.recv()
            try:  # the pool waits for its process, so the next job does not run beside this one's exit
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    reply = pool.submit(_work, *job).result(), "", ""
            except Exception as error:
                reply = None, f"{type(error).__name__}: {error}", traceback.format_exc()
            connection.send(reply)


def _work(function: str, args: tuple[Any, ...], environment: dict[str, str]) -> Any:
    os.environ.update(environment)
    module, name = function.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)(*args)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
