"""The surroundings in which tests start Ray."""

import ipaddress
import os
import secrets
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

_TOKEN = secrets.token_hex()  # Ray remembers the first one it sees; without one, it writes to the home folder


def started_by(mark):
    """Processes that inherited ``mark``, even those whose parent is gone."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("RAY_TMPDIR") == mark:
                found.append(process)
    return list({*found, *(child for process in found for child in _children(process))})


def _children(process):
    with suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def assert_on_loopback(processes):
    addresses = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            addresses += [end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end]
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses), addresses


def assert_ended(processes):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    for _ in range(120):
        if not (processes := list(filter(running, processes))):
            return
        psutil.wait_procs(processes, timeout=0.5)
    raise AssertionError(f"left behind: {processes}")


@contextmanager
def ray_folder():
    """Ray's files go to a folder whose path is short enough for its sockets, and which marks its processes."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, RAY_TMPDIR=folder, RAY_AUTH_TOKEN=_TOKEN, PYTHONPATH=path):
            yield folder
        assert_ended(started_by(folder))
