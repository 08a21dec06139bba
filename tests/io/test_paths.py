"""Where save writes and load reads: permissions, the home folder, file objects and foreign files."""

import errno
import gzip
import io
import os
import pickle
import stat
import struct
import tempfile
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import samples
from oracle import assert_same, needs_posix, noise

import sb3buf
from sb3buf import FormatError
from sb3buf.io import paths
from sb3buf.io.snapshots import MANIFEST

DENSE = noise(np.random.default_rng(0), (6, 2, 30, 30))
USER, OTHER = 54321, 54322
as_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(scope="module")
def array():
    return sb3buf.CompressedArray.from_array(DENSE, compression_method="none")


@pytest.fixture
def target(array):
    """An earlier file, in a folder that every user may write to."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        sb3buf.save(array, io.BytesIO())  # whatever saving imports, another user may be unable to read
        (path := Path(folder, "file")).write_bytes(b"earlier")
        yield path


@contextmanager
def as_a_user():
    if os.geteuid() != 0:
        yield
        return
    os.seteuid(USER)
    try:
        yield
    finally:
        os.seteuid(0)


def access(status):
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@needs_posix
def test_a_read_only_file_is_not_replaced(array, target):
    if os.geteuid() == 0:
        os.chown(target, USER, -1)
    target.chmod(0o444)
    with as_a_user(), pytest.raises(PermissionError, match=r"may not write.*file"):
        sb3buf.save(array, target)
    assert target.read_bytes() == b"earlier" and os.listdir(target.parent) == ["file"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
@needs_posix
def test_the_new_file_is_never_more_open_than_the_earlier_one(mode, array, target, monkeypatch):
    def watched(call):
        def watch(*arguments, **options):
            result = call(*arguments, **options)
            modes.extend(stat.S_IMODE(it.stat().st_mode) for it in target.parent.glob(".*.partial"))
            return result

        return watch

    modes = []
    target.chmod(mode)
    for name in ("open", "fsync"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    sb3buf.save(array, target)
    assert modes and not any(seen & ~mode for seen in modes)
    assert stat.S_IMODE(target.stat().st_mode) == mode
    assert_same(sb3buf.load(target)[:], DENSE)


def test_a_first_file_has_the_usual_permissions(array, target):
    sb3buf.save(array, target.with_name("new"))
    assert access(target.with_name("new").stat()) == access(target.stat())


@as_root
def test_root_keeps_the_owner(array, target):
    os.chown(target, USER, OTHER)
    target.chmod(0o640)
    sb3buf.save(array, target)
    assert access(target.stat()) == (USER, OTHER, 0o640)


@as_root
def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(array, target):
    os.chown(target, USER, OTHER)
    target.chmod(0o664)
    with as_a_user():
        sb3buf.save(array, target)
    assert access(target.stat()) == (USER, os.getegid(), 0o644)


def test_an_access_list_is_kept(array, target):
    entries = [(1, 6, -1), (2, 6, OTHER), (4, 0, -1), (16, 6, -1), (32, 0, -1)]  # the owner and one more user
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(target, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    sb3buf.save(array, target)
    assert os.getxattr(target, "system.posix_acl_access") == acl


@needs_posix
def test_saving_to_a_link_replaces_the_file_that_it_leads_to(array, target):
    (link := target.with_name("latest")).symlink_to(target)
    sb3buf.save(array, link)
    assert link.is_symlink()
    assert_same(sb3buf.load(target)[:], DENSE)


@pytest.mark.parametrize("make", ["mkdir", "mkfifo"])
@needs_posix
def test_a_folder_or_a_pipe_is_not_replaced(make, array, tmp_path):
    getattr(os, make)(path := tmp_path / "taken")
    with pytest.raises(ValueError, match="a folder, a pipe or a device"):
        sb3buf.save(array, path)
    assert os.listdir(tmp_path) == ["taken"] and not path.is_file()


@needs_posix
def test_missing_folders_are_made_and_a_name_may_be_as_long_as_any(array, tmp_path):
    path = tmp_path / "runs" / "first" / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    sb3buf.save(array, path)
    assert_same(sb3buf.load(path)[:], DENSE)


@needs_posix
def test_the_whole_file_reaches_the_disk_before_its_name_does(array, target, monkeypatch):
    def sync(descriptor):
        status = os.fstat(descriptor)
        synced.append((status.st_ino, status.st_size, target.read_bytes() == b"earlier"))
        descriptors.append(descriptor)

    synced, descriptors = [], []
    monkeypatch.setattr(os, "fsync", sync)
    sb3buf.save(array, target)
    file, folder = target.stat(), target.parent.stat()
    assert synced == [(file.st_ino, file.st_size, True), (folder.st_ino, folder.st_size, False)]
    for descriptor in descriptors:
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(descriptor)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("kind", [str, Path, os.fsencode])
def test_a_tilde_is_the_home_folder(kind, incremental, array, tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    sb3buf.save(array, kind("~/f"), incremental=incremental)
    assert os.listdir() == ["home"] and os.listdir("home") == ["f"]
    assert_same(sb3buf.load(kind("~/f"), mmap=True)[:], DENSE)
    loaded = sb3buf.load(kind("~/f"), directory=kind("~/frames"))
    assert_same(loaded[:], DENSE)
    assert os.listdir() == ["home"] and list(Path("home/frames").rglob("*.pack"))


@needs_posix
def test_a_tilde_that_names_no_user_is_part_of_the_name(array, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sb3buf.save(array, "~no such user", incremental=True)
    assert_same(sb3buf.load("~no such user")[:], DENSE)


@pytest.mark.parametrize(("opener", "mode"), [(open, "wb"), (open, "ab"), (gzip.open, "wb"), (io.FileIO, "wb")])
@pytest.mark.parametrize("before", [b"", b"the user's own header"])
def test_file_objects_are_used_from_their_position_and_stay_open(opener, mode, before, array, tmp_path):
    with opener(tmp_path / "file", mode) as file:
        file.write(before)
        sb3buf.save(array, file)
        assert not file.closed
    with opener(tmp_path / "file", "rb") as file:
        assert file.read(len(before)) == before
        assert_same(sb3buf.load(file)[:], DENSE)
        assert not file.closed


def test_a_stream_that_cannot_seek_and_takes_a_little_at_a_time(array, tmp_path):
    class Pipe(io.RawIOBase):
        def write(self, data):
            return held.write(bytes(data)[:100])

        def readinto(self, data):
            return held.readinto(memoryview(data)[:100])

    held = io.BytesIO()
    sb3buf.save(array, Pipe())
    held.seek(0)
    assert_same(sb3buf.load(Pipe())[:], DENSE)
    (tmp_path / "file").write_bytes(held.getvalue())
    assert_same(sb3buf.load(tmp_path / "file", mmap=True)[:], DENSE)
    assert zipfile.ZipFile(held).testzip() is None
    held = io.BytesIO()
    large = np.tile(DENSE, 10)
    with paths.open_to_write(Pipe()) as file:
        pickle.dump(large, file, protocol=5)
    assert_same(pickle.loads(held.getvalue()), large)


def test_a_file_object_is_flushed(array, tmp_path):
    with open(tmp_path / "file", "wb", buffering=1 << 20) as file:
        sb3buf.save(array, file)
        assert_same(sb3buf.load(tmp_path / "file")[:], DENSE)


def test_a_stream_that_would_block_is_an_error_and_not_a_short_file(array):
    class Full(io.RawIOBase):
        def write(self, data):
            return None

    with pytest.raises(BlockingIOError):
        sb3buf.save(array, Full())


def test_misused_file_objects_say_why(array):
    for wrong in (io.StringIO(), None):
        with pytest.raises(TypeError, match="opened with 'wb'"):
            sb3buf.save(array, wrong)
        with pytest.raises(TypeError, match="opened with 'rb'"):
            sb3buf.load(wrong)
    file = io.BytesIO()
    for _ in range(2):
        sb3buf.save(array, file)
    with pytest.raises(FormatError, match=r"this BytesIO.*empty"):
        sb3buf.load(file)
    file.seek(0)
    with pytest.raises(ValueError, match="needs a path"):
        sb3buf.load(file, mmap=True)
    with pytest.raises(FormatError, match="several files"):
        sb3buf.load(file)


@pytest.mark.parametrize(
    ("write", "hint"),
    [
        (lambda file: pickle.dump(DENSE, file), "a pickle.*load_replay_buffer"),
        (lambda file: file.write((samples.FIXTURES / "replay.pkl").read_bytes()), "a pickle.*pickle.load"),
        (lambda file: file.write((samples.FIXTURES / "model-dqn.zip").read_bytes()), "Baselines3 model.*DQN.load"),
        (lambda file: np.save(file, DENSE), r"\.npy file.*numpy.load"),
        (lambda file: np.savez_compressed(file, data=DENSE), r"\.npz file.*numpy.load"),
        (lambda file: file.write(b"PK\3\4 and no more"), "file$"),
    ],
)
def test_a_foreign_file_is_named_with_what_opens_it(write, hint, tmp_path):
    with open(tmp_path / "run.sb3buf", "wb") as file:
        write(file)
    with pytest.raises(FormatError, match=f"run.sb3buf.*not an sb3buf.*{hint}"):
        sb3buf.load(tmp_path / "run.sb3buf")


@needs_posix
def test_a_drive_that_refuses_modes_is_saved_to_and_the_file_is_no_more_open(array, target, monkeypatch):
    target.chmod(0o640)
    monkeypatch.setattr(os, "fchmod", mock.Mock(side_effect=PermissionError(errno.EPERM, "Operation not permitted")))
    sb3buf.save(array, target)
    assert not stat.S_IMODE(target.stat().st_mode) & ~0o640
    assert_same(sb3buf.load(target)[:], DENSE)


@pytest.fixture
def reader(monkeypatch):
    """As on Windows, where a file that is open can be neither replaced nor renamed. Only sleeping takes time."""
    reader, rename = SimpleNamespace(path=None, seconds=0), os.replace

    def replace(*paths):
        if reader.path in paths and reader.seconds > 0:
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(*paths)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(time, "sleep", lambda seconds: setattr(reader, "seconds", reader.seconds - seconds))
    return reader


def test_a_file_that_is_really_open_for_a_moment_is_saved_over(array, target, monkeypatch):
    with open(target, "rb") as file:
        monkeypatch.setattr(time, "sleep", lambda _: file.close())
        sb3buf.save(array, target)
    assert_same(sb3buf.load(target)[:], DENSE)


def test_a_save_waits_for_a_reader_to_let_go(array, target, reader):
    reader.path, reader.seconds = target, 0.5
    sb3buf.save(array, target)
    assert os.listdir(target.parent) == ["file"]
    assert_same(sb3buf.load(target)[:], DENSE)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_save_that_a_reader_outlasts_keeps_both_files_and_names_the_new_one(incremental, array, tmp_path, reader):
    path = tmp_path / "saved"
    sb3buf.save(sb3buf.CompressedArray.from_array(~DENSE), path, incremental=incremental)
    reader.path, reader.seconds = path / MANIFEST if incremental else path, 60
    with pytest.raises(PermissionError, match="may have open") as refusal:
        sb3buf.save(array, path, incremental=incremental)
    assert_same(sb3buf.load(path)[:], ~DENSE)
    [kept] = reader.path.parent.glob(".*.partial")
    assert kept.name in str(refusal.value)
    reader.seconds = 0
    os.replace(kept, reader.path)
    assert_same(sb3buf.load(path)[:], DENSE)


def test_a_first_snapshot_that_cannot_take_its_name_is_kept_and_named(array, tmp_path, reader):
    reader.path, reader.seconds = tmp_path / "saved", 60
    with pytest.raises(PermissionError) as refusal:
        sb3buf.save(array, reader.path, incremental=True)
    [kept] = tmp_path.iterdir()
    assert kept.name in str(refusal.value)
    assert (refusal.value.errno, refusal.value.filename) == (errno.EACCES, str(reader.path))
    assert_same(sb3buf.load(kept)[:], DENSE)


def test_a_refusal_that_waiting_cannot_end_is_raised_at_once_and_leaves_nothing(array, target, monkeypatch):
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=PermissionError(errno.EPERM, "Operation not permitted")))
    with pytest.raises(PermissionError, match="not permitted"):
        sb3buf.save(array, target)
    assert os.replace.call_count == 1 and os.listdir(target.parent) == ["file"]


def test_syncing_keeps_a_last_byte_that_windows_takes_for_the_end_of_a_text(tmp_path):
    (path := tmp_path / "pack").write_bytes(b"frames\x1a")
    paths.sync(path)
    assert path.read_bytes() == b"frames\x1a"
