"""Runs each job in a process of its own, forked from one that has paid for the slow imports."""

import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
import traceback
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
    context = multiprocessing.get_context("fork")
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        results, sender = context.Pipe(duplex=False)
        with results:
            with sender:
                process = context.Process(target=_work, args=(sender, *job))
                process.start()
            try:
                reply = results.recv()
            except EOFError:
                reply = None
        process.join()  # before replying, so that the next job does not run beside this one's exit
        connection.send(reply or (None, f"exit code {process.exitcode}", ""))


def _work(sender: Connection, function: str, args: tuple[Any, ...], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    module, name = function.split(".")
    try:
        sender.send((getattr(importlib.import_module(f"benchmarks.{module}"), name)(*args), "", ""))
    except Exception as error:
        sender.send((None, f"{type(error).__name__}: {error}", traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
