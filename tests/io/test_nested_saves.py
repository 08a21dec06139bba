"""A signal's handler may save while another save is running, as on a job that is being pre-empted."""

import contextlib
import os
import shutil
import sys
import zipfile
from unittest.mock import patch

import numpy as np
import pytest
from disk_support import quick_folder
from oracle import assert_same, needs_posix, noise

import sb3buf
from sb3buf.io import container, locks, paths, snapshots

FRAMES = noise(np.random.default_rng(0), (3, 4, 1, 40, 40))


@pytest.fixture
def folder():
    with quick_folder() as path:
        yield path


def assert_tidy(path):
    if path.is_dir():
        leftovers = set(os.listdir(path)) - snapshots._manifest(path)[1].keys()
        assert leftovers <= {snapshots.MANIFEST, ".lock"}, "a later save has not tidied up"


def run_with_signal(work, handler, struck, files):
    """Call the handler at the first line that is not in ``struck`` yet. Returns whether there was one."""
    before = len(struck)

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in files or len(struck) > before:
            return None
        place = frame.f_code, frame.f_lineno
        if event == "line" and place not in struck:
            struck.add(place)
            handler()
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except SystemExit:
        pass
    finally:
        sys.settrace(earlier)
    return len(struck) > before


@needs_posix
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a finalizer drops a SystemExit
@pytest.mark.parametrize(
    ("case", "exits"),
    [
        ("file", True),
        ("first snapshot", False),
        ("snapshot", False),
        ("snapshot", True),
        ("no links", False),
        ("another name", False),
        ("another host", False),
    ],
)
def test_a_save_inside_any_line_of_another_leaves_whole_checkpoints(case, exits, folder, monkeypatch):
    """The handler saves the array that the first save replaces, so it wants just the packs that are being deleted."""
    monkeypatch.setattr("sb3buf.storage.streams._USUAL_SEAL", 1)
    if case == "no links":
        monkeypatch.setattr(snapshots, "link", lambda *_: False)
    if case == "another host":  # which sees none of our locks
        monkeypatch.setattr(locks.fcntl, "flock", lambda *_: None)
    options = {"compression_method": "none", "directory": folder / "frames"}
    first, second = (sb3buf.CompressedArray.from_array(frames, **options) for frames in FRAMES[:2])
    incremental = case != "file"
    path = folder / "run" / "latest"
    handlers_path = path.with_name("other") if case == "another name" else path
    modules = {"file": [container, paths, zipfile], "snapshot": [snapshots, paths, locks, contextlib]}.get(
        case, [snapshots]
    )
    files = {module.__file__ for module in modules}
    struck = set()

    def handler():
        with patch.object(locks, "_lock_files", {}) if case == "another host" else contextlib.nullcontext():
            sb3buf.save(second, handlers_path, incremental=incremental)
        assert_same(sb3buf.load(handlers_path)[:], FRAMES[1])
        if exits:
            sys.exit()

    def save_first():
        with contextlib.suppress(FileNotFoundError) if case == "another host" else contextlib.nullcontext():
            sb3buf.save(first, path, incremental=incremental)

    while True:
        if case == "first snapshot":
            shutil.rmtree(path, ignore_errors=True)
        else:
            sb3buf.save(second, path, incremental=incremental)
        assert_tidy(path)
        if not run_with_signal(save_first, handler, struck, files):
            break
        for saved in {path, handlers_path}:
            found = sb3buf.load(saved)[:]
            assert any(np.array_equal(found, frames) for frames in FRAMES[:2])
    assert len(struck) > 80


@needs_posix
def test_a_handler_holds_the_lock_although_the_save_that_it_interrupts_was_still_waiting(tmp_path, monkeypatch):
    def interrupted_wait(file, wait):
        monkeypatch.undo()
        with locks.locked(path) as is_nested:
            assert is_nested
            with pytest.raises(OSError), locks.locked(path, wait=False):
                pass

    path = tmp_path / "lock"
    monkeypatch.setattr(locks, "_lock", interrupted_wait)
    with locks.locked(path) as is_nested:
        assert not is_nested
