"""Bytes that were damaged on the disk are never passed on, however they came there and however they leave."""

import copy
import io
import os
import pickle
import shutil
from contextlib import suppress

import numpy as np
import pytest
import samples
from disk_support import frame, pair, play
from oracle import assert_same, needs_posix, noise
from ways import spawning

import sb3buf
from sb3buf import FormatError
from sb3buf.io import checksums, snapshots

pytestmark = needs_posix  # Windows lets nobody edit a mapped file

FRAMES = noise(np.random.default_rng(0), (40, 1, 64, 64))
HOMES = ["directory", "mapped file", "mapped snapshot", "linked snapshot", "copied file", "plain array", "spawned"]


def recording(**options):
    return sb3buf.TrajectoryBuffer.from_arrays(FRAMES, **{"compression_method": "none", **options})


def held_in(home, folder):
    """A recording that reads its frames from files in a folder."""
    if home == "directory":
        return recording(directory=folder)
    saved = recording(compression_method="plain" if home == "plain array" else "none")
    sb3buf.save(saved, folder / "saved", incremental="snapshot" in home)
    if home in ("linked snapshot", "copied file"):
        return sb3buf.load(folder / "saved", directory=folder / "frames")
    mapped = sb3buf.load(folder / "saved", mmap=True)
    if home != "spawned":
        return mapped
    with spawning():
        return pickle.loads(pickle.dumps(mapped))


def damage(folder, frame, harm="flip"):
    """Harm each file that holds a frame, and leave its times as they were, as a failing disk does."""
    files = {path.stat().st_ino: path for path in folder.rglob("*") if path.is_file()}
    places = {path: path.read_bytes().find(frame.tobytes()) for path in files.values()}
    assert max(places.values()) >= 0
    for path, place in places.items():
        if place >= 0:
            before = path.stat()
            with open(path, "r+b") as file:
                file.seek(place)
                if harm == "flip":
                    file.write(bytes([frame.flat[0] ^ 1]))
                else:
                    file.truncate()
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("harm", ["flip", "truncate"])
@pytest.mark.parametrize("home", HOMES)
def test_no_save_passes_on_damage_and_earlier_saves_stay(home, harm, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3buf.io.container._SMALLEST_MAPPED", 1000)
    buffer = held_in(home, tmp_path / "home")
    for name in ("file", "snapshot"):
        sb3buf.save(recording(), tmp_path / name, incremental=name == "snapshot")
    damage(tmp_path / "home", FRAMES[5], harm)
    stream = io.BytesIO()
    for save in (
        lambda: sb3buf.save(buffer, tmp_path / "file"),
        lambda: sb3buf.save(buffer, stream),
        lambda: sb3buf.save(buffer, tmp_path / "snapshot", incremental=True),
        lambda: sb3buf.save(buffer, tmp_path / "new", incremental=True),
        lambda: pickle.dumps(buffer),
        lambda: copy.deepcopy(buffer),
        lambda: copy.copy(buffer.fields if home != "plain array" else buffer),
    ):
        with pytest.raises(FormatError, match=r"home.* is damaged"):
            save()
    assert not stream.getvalue()
    assert sorted(os.listdir(tmp_path)) == ["file", "home", "snapshot"]
    for name in ("file", "snapshot"):
        assert_same(sb3buf.load(tmp_path / name)[:], FRAMES)


def test_damaged_frames_are_not_encoded_again_for_another_buffer(tmp_path):
    recorded = recording(directory=tmp_path)
    replay, _ = play(pair(directory=tmp_path), range(40))
    damage(tmp_path, FRAMES[5])
    damage(tmp_path, frame(5))
    with pytest.raises(FormatError, match="is damaged"):
        sb3buf.TrajectoryBuffer.join([recorded])
    with pytest.raises(FormatError, match="is damaged"):
        sb3buf.compress(replay, compression_method="zstd")


@pytest.mark.parametrize("name", [*samples.BUFFERS, "rollout"])
def test_the_pickle_of_every_kind_of_buffer_is_checked(name, tmp_path):
    buffer = samples.build(name)
    buffer.store_budget.use_directory(tmp_path)
    pickle.dumps(buffer)
    for path in tmp_path.rglob("*.pack"):
        path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
    with pytest.raises(FormatError, match="is damaged"):
        pickle.dumps(buffer)


def test_a_mapped_file_is_checked_even_after_it_has_been_deleted(tmp_path):
    buffer = held_in("mapped file", tmp_path)
    damage(tmp_path, FRAMES[5])
    (tmp_path / "saved").unlink()
    with pytest.raises(FormatError, match="is damaged"):
        pickle.dumps(buffer)


@pytest.mark.parametrize("name", ["first", "second"])
@pytest.mark.parametrize("home", ["memory", "loaded", "another disk"])
def test_a_snapshot_mends_what_the_one_before_has_lost(home, name, tmp_path, monkeypatch):
    buffer = recording(directory=tmp_path / "frames" if home == "another disk" else None)
    with monkeypatch.context() as patches:
        patches.setattr(snapshots, "link", lambda *_: False)
        sb3buf.save(buffer, tmp_path / "first", incremental=True)
    if home == "loaded":
        buffer = sb3buf.load(tmp_path / "first")
    damage(tmp_path / "first", FRAMES[5])
    sb3buf.save(buffer, tmp_path / name, incremental=True)
    assert_same(sb3buf.load(tmp_path / name)[:], FRAMES)


@pytest.fixture
def large(monkeypatch):
    """As if the recording took many times what a snapshot reads again."""
    monkeypatch.setattr("sb3buf.io.packs._SMALLEST_PACK", 1)
    monkeypatch.setattr("sb3buf.storage.streams._USUAL_SEAL", 1)
    monkeypatch.setattr(snapshots, "_RECHECKED", FRAMES.nbytes // 4)


@pytest.mark.parametrize("on_disk", [False, True])
def test_snapshots_of_a_large_buffer_check_what_they_share_in_turn(on_disk, large, tmp_path, monkeypatch):
    def count(file, start, size, advance=None, real=checksums._checksum):
        sizes.append(size)
        return real(file, start, size, advance)

    buffer = recording(directory=tmp_path / "frames" if on_disk else None)
    sb3buf.save(buffer, tmp_path / "first", incremental=True)
    monkeypatch.setattr(checksums, "_checksum", count)
    totals = []
    for name in "aabbc":
        sizes = []
        sb3buf.save(buffer, tmp_path / name, incremental=True)
        totals.append(sum(sizes))
    assert max(totals) < FRAMES.nbytes / 2 and sum(totals) >= FRAMES.nbytes


@pytest.mark.parametrize("cause", ["new", "deleted", "truncated", "turn"])
def test_damage_in_a_large_buffer_is_found(cause, large, tmp_path):
    buffer = recording(directory=tmp_path / "frames")
    if cause != "new":
        sb3buf.save(buffer, tmp_path / "first", incremental=True)
    damage(tmp_path, FRAMES[5], "truncate" if cause == "truncated" else "flip")
    if cause == "deleted":
        shutil.rmtree(tmp_path / "first")
    with pytest.raises(FormatError, match="cannot save"):
        for _ in range(5 if cause == "turn" else 1):
            sb3buf.save(buffer, tmp_path / "second", incremental=True)
            with pytest.raises(FormatError, match="checksum"):
                sb3buf.load(tmp_path / "second")


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"directory": "frames"}])
@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("method", ["none", "plain"])
def test_what_load_did_not_verify_is_not_saved_unverified(method, incremental, options, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3buf.io.container._SMALLEST_MAPPED", 1000)
    monkeypatch.chdir(tmp_path)
    sb3buf.save(recording(compression_method=method), "saved", incremental=incremental)
    damage(tmp_path, FRAMES[5])
    with pytest.raises(FormatError, match="checksum"):
        sb3buf.save(sb3buf.load("saved", verify=False, **options), io.BytesIO())


@pytest.mark.parametrize("mover", ["stragglers", "compaction"])
def test_housekeeping_gives_damage_no_fresh_checksum_and_overwriting_ends_it(mover, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3buf.io.packs._SMALLEST_PACK", 30_000)
    monkeypatch.setattr("sb3buf.storage.streams._USUAL_SEAL", 1)
    monkeypatch.setattr("sb3buf.storage.streams._SMALLEST_TAIL", 1 if mover == "stragglers" else 20_000)
    random = np.random.default_rng(1)
    dense = FRAMES.copy()
    array = sb3buf.CompressedArray.from_array(dense, compression_method="none", directory=tmp_path)
    damage(tmp_path, FRAMES[10])
    for row in [row for row in range(40) if row % 5] * 8:  # each fifth frame is left among dead ones
        array[row] = dense[row] = noise(random, dense[row].shape)
    with suppress(FormatError):
        assert_same(copy.deepcopy(array)[:], dense)
    array[:] = dense
    array[:] = dense
    assert_same(copy.deepcopy(array)[:], dense)
