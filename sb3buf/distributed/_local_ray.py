"""A Ray that stays on this machine, and leaves the process as it found it."""

import logging
import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import psutil

from sb3buf.extras import needs_extra

with needs_extra("ray"):
    import ray
    from ray._private import ray_constants, services

_ENVIRONMENT = {
    # Despite its name this works on Linux too. Without it Ray finds its own address by opening a
    # socket towards a public DNS server, and listens there even when asked for 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray lowers its workers' priority, so on a busy machine the learner would wait for starved envs.
    "RAY_worker_niceness": "0",
}
_TOO_BUSY = (
    "Ray did not start in time, which happens on a machine that is short of CPU or memory. What it had started has "
    "been stopped. Close other busy programs, such as the kernels of other notebooks, and then try again"
)
_open_blocks: Counter[str | None] = Counter()  # for each session that `local_ray` has started


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Run Ray on loopback only, without dashboard or usage statistics, until the last such block ends.

    A Ray that you initialised yourself is used as it is, and left running.

    :param options: arguments for ``ray.init``, such as ``num_cpus``, if Ray has to be started.
    """
    with ExitStack() as stack:
        with _interrupt_postponed():
            starts_here = not ray.is_initialized()
            if starts_here:
                _start(options)
            session = ray_session()
            if starts_here or _open_blocks[session]:
                _open_blocks[session] += 1
                stack.callback(_leave, session)
        yield


def ray_session() -> str | None:
    """A name that differs for each ``ray.init``, and None while there is no Ray."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


@contextmanager
def loopback_settings() -> Iterator[None]:
    """Ray nodes that start within this block bind to loopback and contact nothing else."""
    with (
        _environment_for_ray(),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        # Even with the dashboard and the statistics off, Ray starts the dashboard's process, which
        # asks three clouds' metadata addresses where it runs. No setting prevents that.
        mock.patch.object(services, "start_api_server", return_value=("", None)),
        # The same goes for a machine with TPUs, once Ray has counted them.
        mock.patch("ray._private.accelerators.tpu._get_tpu_metadata", return_value=None),
    ):
        yield


def _start(options: dict) -> None:
    """Start Ray, or else leave nothing of it running."""
    earlier_children = psutil.Process().children()
    options.setdefault("logging_level", logging.ERROR)
    try:
        # Ray's handler for SIGTERM would replace one that saves a checkpoint. Its processes end with ours anyway.
        with loopback_settings(), mock.patch("ray._private.utils.set_sigterm_handler"):
            ray.init(address="local", include_dashboard=False, **options)
    except BaseException as error:
        # When ray.init fails, it leaves its processes until Python exits, and a client that waits for them.
        ray.shutdown()
        ray_folder = os.path.dirname(ray.__file__)
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child not in earlier_children and any(part.startswith(ray_folder) for part in child.cmdline()):
                    child.kill()
        if "timed out" in str(error).lower():  # Ray raises several classes for this, plain Exception among them
            raise RuntimeError(_TOO_BUSY) from error
        raise


def _leave(session: str | None) -> None:
    """End a block of ``local_ray``. The last one stops Ray, unless the user has started another meanwhile."""
    with _interrupt_postponed():
        _open_blocks[session] -= 1
        if not _open_blocks[session] and ray_session() == session:
            ray.shutdown()


@contextmanager
def _interrupt_postponed() -> Iterator[None]:
    """Keep Ctrl-C until the block ends, since a Ray that is half started or half stopped leaves processes behind.

    The first interrupt only puts the usual handler back, so a second one does not wait.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, handler))
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, handler) is handler
        if was_interrupted:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _environment_for_ray() -> Iterator[None]:
    """Set our variables. Put back only those and Ray's own, since another thread may use the others meanwhile."""
    before = {name: os.environ.get(name) for name in [*_ENVIRONMENT, "PYTHONBREAKPOINT"]}
    try:
        os.environ.update(_ENVIRONMENT)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
