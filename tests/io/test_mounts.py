"""Directories and saves on other file systems: in memory, shared between hosts, or in cloud storage."""

import errno
import io
import mmap
import os
import socket
import tempfile

import numpy as np
import pytest
from disk_support import FRAME, pair, play
from models import build
from oracle import assert_same, assert_same_slots, needs_posix
from stable_baselines3 import DQN
from toys import Pixels

import sb3buf
from sb3buf.io import locks, mapping, paths, scratch, snapshots
from sb3buf.storage import budget

pytestmark = needs_posix


@pytest.fixture
def tmpfs():
    if not os.path.ismount("/dev/shm"):
        pytest.skip("this machine has no /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


@pytest.mark.parametrize("start", ["built", "file", "snapshot"])
def test_frames_in_a_directory_on_tmpfs_count_as_memory(start, tmpfs, tmp_path):
    directory = os.path.join(tmpfs, "not", "yet")
    ours, stock = play(pair(directory=directory), range(100))
    if start != "built":
        sb3buf.save(ours, tmp_path / "saved", incremental=start == "snapshot")
        ours = sb3buf.load(tmp_path / "saved", directory=directory)
    ours.max_bytes = 200 * FRAME
    with pytest.raises(sb3buf.MemoryLimitError):
        play([ours, stock], range(100, 200))
    assert_same_slots(ours, stock)
    assert ours.memory_report().disk_bytes == 0 and not os.listdir(tmpfs)


def test_forecasts_find_no_disk_on_tmpfs(tmpfs, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmpfs)
    assert scratch.free_space(tmp_path / "link") == 0 < scratch.free_space(tmp_path)
    estimate = sb3buf.estimate(Pixels(), 1000, transitions=64, directory=tmpfs)
    assert estimate.fits and estimate.directory is None
    monkeypatch.setattr(budget, "available_memory", lambda: 1 << 20)
    with pytest.warns(RuntimeWarning, match=r"of memory is available.* is in memory too"):
        play(pair(100_000, directory=tmp_path / "link")[:1], range(130))


@pytest.fixture
def local_locks(monkeypatch):
    """As where each host sees only its own locks."""
    monkeypatch.setattr(locks.fcntl, "flock", lambda *_: None)


def test_a_host_leaves_the_files_of_other_hosts_alone(local_locks, tmp_path, monkeypatch):
    ours, stock = play(pair(directory=tmp_path), range(100))
    (tmp_path / f"sb3buf-{'0' * 16}").mkdir()  # as release 0.3.0 names it, on any host
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    other = scratch.Scratch(tmp_path)
    assert set(tmp_path.rglob("*")) > before
    scratch.Scratch(tmp_path)
    assert not other.folder.exists(), "a host does clear its own, where it finds no lock"
    assert_same_slots(ours, stock)


def test_a_snapshot_that_another_host_has_tidied_away_is_not_named(local_locks, tmp_path, monkeypatch):
    def write_and_be_overtaken(*arguments):
        paths.write_new(*arguments)
        monkeypatch.setattr(snapshots, "write_new", paths.write_new)
        locks._lock_files.clear()  # which is another process's
        sb3buf.save(other, tmp_path, incremental=True)

    ours, _ = play(pair(), range(10))
    other, stock = play(pair(), range(20))
    monkeypatch.setattr(snapshots, "write_new", write_and_be_overtaken)
    with pytest.raises(OSError, match="If another host saves there too"):
        sb3buf.save(ours, tmp_path, incremental=True)
    assert_same_slots(sb3buf.load(tmp_path), stock)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """As on a mount of cloud storage: there are no links, and a file is written once, from start to end."""

    class Upload(io.FileIO):
        def write(self, data):
            if self.tell() != os.path.getsize(self.name):
                raise OSError(errno.ESPIPE, "Illegal seek")
            return super().write(data)

    def open_in_cloud(path, mode, **options):
        if mode == "rb" or not str(path).startswith(str(folder)):
            return open(path, mode, **options)
        if os.path.exists(path) and mode != "wb":
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return io.BufferedWriter(Upload(path, mode, **options))

    folder = tmp_path / "cloud"
    for module in (paths, locks):
        monkeypatch.setattr(module, "open", open_in_cloud, raising=False)
    monkeypatch.setattr(snapshots, "link", lambda *_: False)
    return folder


@pytest.mark.parametrize("kind", ["file", "snapshot", "pickle"])
def test_checkpoints_are_saved_where_nothing_can_seek(kind, cloud, tmp_path):
    settings = {"compression_method": "none", "directory": tmp_path / "frames" if kind == "snapshot" else None}
    model = build(DQN, wrap=sb3buf.compressed, settings=settings)
    if kind == "pickle":
        model.replay_buffer.note = "mine"
    for _ in range(3):
        frames = np.array(model.learn(8, reset_num_timesteps=False).replay_buffer.observations)
        model.save_replay_buffer(cloud / "buffer")
        model.load_replay_buffer(cloud / "buffer")
        assert_same(model.replay_buffer.observations[:], frames)


def test_a_directory_that_cannot_be_appended_to_refuses_the_first_step(cloud):
    ours, _ = pair(directory=cloud)
    with pytest.raises(OSError, match=r"cannot keep frames .* Pass a directory on a local disk"):
        play([ours], range(1))
    assert ours.size() == 0


@pytest.mark.parametrize("pages", ["unreadable", "stale"])
def test_a_directory_whose_mappings_do_not_work_refuses_the_first_step(pages, tmp_path, monkeypatch):
    def map_another_file(file, length, real=mapping._map):
        with tempfile.TemporaryFile() as other:
            other.truncate(0 if pages == "unreadable" else mmap.PAGESIZE)  # beyond the end, a touch is SIGBUS
            return real(other, length)

    monkeypatch.setattr(mapping, "_map", map_another_file)
    with pytest.raises(OSError, match="cannot be written and mapped"):
        play(pair(directory=tmp_path), range(1))
