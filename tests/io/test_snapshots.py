"""``save(incremental=True)``: folders that share what earlier ones hold, and are whole on their own."""

import io
import os
import shutil
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import reference
import samples
from disk_support import FRAME, WINDOWS, bytes_in, files_in, pair, play
from models import build, weights
from oracle import ACTIONS, KILLED, assert_same, assert_same_slots, box, needs_posix, run_python
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from toys import Pixels
from ways import contents

import sb3buf
from sb3buf import FormatError, cli, lab
from sb3buf.io import container, snapshots

WAYS = ["memory", "mapped", "directory"]


def snapshot(buffer, folder):
    sb3buf.save(buffer, folder, incremental=True)
    return folder


def load(folder, way, **options):
    directory = folder.with_name("loaded") if way == "directory" else None
    return sb3buf.load(folder, mmap=way == "mapped", directory=directory, **options)


def forbid_links(monkeypatch, allowed=lambda source: False):
    def link(source, target, real=os.link):
        if not allowed(Path(source)):
            raise OSError("Invalid cross-device link")
        real(source, target)

    monkeypatch.setattr(os, "link", link)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", samples.SNAPSHOTS)
def test_stored_snapshots_open(name, way, tmp_path):
    folder = shutil.copytree(samples.fixture(f"{name}.snapshot"), tmp_path / "copy")
    assert_same(contents(load(folder, way)), contents(samples.build(name)))


def test_the_page_on_the_format_is_enough_to_read_a_snapshot_and_a_trimmed_file(tmp_path):
    dense = np.zeros((3000, 1, 24, 40), np.uint8)
    array = sb3buf.CompressedArray(dense.shape, directory=tmp_path / "frames", compression_method="none")
    array[:40] = dense[:40] = [[samples.picture(time)] for time in range(40)]
    sb3buf.save(array, tmp_path / "file")
    assert b'"zeros"' in (tmp_path / "file").read_bytes()
    for state in (
        reference.read_snapshot(snapshot(array, tmp_path / "folder")),
        reference.read_file(tmp_path / "file"),
    ):
        assert_same(reference.read_array(state), dense)


@pytest.mark.parametrize("incremental", [False, True])
def test_rows_that_were_never_filled_take_no_room(incremental, tmp_path):
    buffer = sb3buf.CompressedReplayBuffer(1_000_000, box((8,), np.float32), ACTIONS, "cpu")
    for _ in range(10):
        buffer.add(np.ones((1, 8)), np.full((1, 8), -0.0), np.ones(1), np.ones(1), np.zeros(1), [{}])
    sb3buf.save(buffer, tmp_path / "saved", incremental=incremental)
    assert bytes_in(tmp_path) < 500_000
    assert_same(contents(sb3buf.load(tmp_path / "saved")), contents(buffer))


@pytest.mark.parametrize("same_name", [False, True])
@pytest.mark.parametrize("start", ["memory", "directory", "other disk", *(f"loaded: {way}" for way in WAYS)])
def test_a_snapshot_writes_only_what_is_new(start, same_name, tmp_path, monkeypatch):
    in_directory = start in ("directory", "other disk")
    ours, stock = play(pair(3000, directory=tmp_path / "frames" if in_directory else None), range(3500))
    if start == "other disk":
        forbid_links(monkeypatch, lambda source: "frames" not in source.parts)
    folder = snapshot(ours, tmp_path / "0")
    assert bytes_in(tmp_path) < (2.2 if start == "other disk" else 1.2 if WINDOWS else 1.1) * 3000 * FRAME
    if start.startswith("loaded"):
        before, ours = files_in(tmp_path), load(folder, start.split()[1])
        added = sum(size for inode, size in files_in(tmp_path).items() if inode not in before)
        assert added < (0.05 if WINDOWS else 0.01) * 3000 * FRAME
    for lap in range(1, 4):
        before = {it.name for it in folder.iterdir()} - {snapshots.MANIFEST}
        inodes = {(folder / name).stat().st_ino for name in before}
        play([ours, stock], range(3470 + 30 * lap, 3500 + 30 * lap))
        folder = snapshot(ours, folder if same_name else tmp_path / str(lap))
        new = [it for it in folder.iterdir() if it.name not in before or it.stat().st_ino not in inodes]
        assert 30 * FRAME < sum(it.stat().st_size for it in new) < (0.05 if WINDOWS else 0.03) * 3000 * FRAME
        assert_same_slots(sb3buf.load(folder), stock)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("in_directory", [False, True])
def test_a_snapshot_stays_whole_and_small_whatever_becomes_of_the_others(in_directory, links, tmp_path, monkeypatch):
    if not links:
        forbid_links(monkeypatch)
    ours, _ = pair(1000, directory=tmp_path / "frames" if in_directory else None)
    for end in range(300, 3001, 300):
        snapshot(play([ours], range(end - 300, end))[0], tmp_path / str(end))
        snapshot(ours, tmp_path / "latest")
        shutil.rmtree(tmp_path / str(end - 300 if end % 600 else end), ignore_errors=True)
        shutil.rmtree(tmp_path / "latest" if end % 900 == 0 else tmp_path / "nothing", ignore_errors=True)
    assert bytes_in(tmp_path / "latest") < 1.25 * 1000 * FRAME
    loaded = [load(shutil.copytree(tmp_path / "2700", tmp_path / way), way) for way in WAYS]
    del ours
    for name in os.listdir(tmp_path):
        shutil.rmtree(tmp_path / name, ignore_errors=WINDOWS)
    (stock,) = play(pair(1000)[1:], range(2700))
    for buffer in loaded:
        assert_same_slots(buffer, stock)


def test_everything_is_on_the_disk_before_the_manifest_names_it(tmp_path, monkeypatch):
    synced, real = set(), os.replace
    monkeypatch.setattr(os, "fsync", lambda file: synced.add((os.fstat(file).st_ino, os.fstat(file).st_size)))

    def replace(source, target):
        if Path(target).name == snapshots.MANIFEST:
            assert set(files_in(Path(target).parent).items()) <= synced
            checked.append(target)
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    checked, (ours, _) = [], pair(directory=tmp_path / "frames")
    for name in (1, 2):
        snapshot(play([ours], range(100 * name))[0], tmp_path / str(name))
    assert len(checked) == 2


def test_a_killed_save_leaves_the_earlier_snapshot_and_the_next_one_tidies_up(tmp_path):
    script = """
    import os, psutil, sys
    import numpy as np, sb3buf
    array = sb3buf.load(sys.argv[1])
    array[:] = 2
    os.replace = lambda *_: psutil.Process().kill()
    sb3buf.save(array, sys.argv[1], incremental=True)
    """
    array = sb3buf.CompressedArray.from_array(ones := np.ones((9, 2, 30, 30), np.uint8))
    folder = snapshot(array, tmp_path / "folder")
    whole = {*os.listdir(folder), ".lock"}
    with pytest.raises(AssertionError, match=f"exit status {KILLED}"):
        run_python(script, folder)
    assert (leftovers := set(os.listdir(folder)) - whole)
    assert_same(sb3buf.load(folder)[:], ones)
    assert leftovers.isdisjoint(os.listdir(snapshot(sb3buf.load(folder), folder)))


def test_adding_goes_on_while_a_snapshot_is_written(tmp_path, monkeypatch):
    ours, stock = play(pair(200, directory=tmp_path / "frames"), range(200))
    adder, real = threading.Thread(target=play, args=([ours], range(200, 700))), snapshots.link

    def link(*arguments):
        if adder.ident is None:  # it overwrites every step, so the buffer has let go of all these files
            adder.start()
            adder.join(600)
            assert not adder.is_alive()
        return real(*arguments)

    monkeypatch.setattr(snapshots, "link", link)
    assert_same_slots(sb3buf.load(snapshot(ours, tmp_path / "folder")), stock)
    assert ours.rewards.min() == 500


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("harm", ["missing", "truncated", "checksum"])
def test_a_damaged_pack_is_named(harm, way, tmp_path):
    folder = snapshot(play(pair(), range(100))[0], tmp_path / "folder")
    pack = max(folder.glob("*.pack"), key=lambda it: it.stat().st_size)
    data = pack.read_bytes()
    pack.unlink()
    if harm != "missing":
        pack.write_bytes(data[:-1] if harm == "truncated" else data[:-9999] + bytes([data[-9999] ^ 1]) + data[-9998:])
    with pytest.raises(FormatError, match=f"cannot load .*folder.*{pack.name} .*{harm}"):
        load(folder, way)
    if harm == "checksum" and way != "memory":  # what is copied is checked in any case
        assert load(folder, way, verify=False).size() == 100
    else:
        with pytest.raises(FormatError, match=harm):
            load(folder, way, verify=False)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_files_checksums_can_be_skipped_only_where_it_is_mapped(mmap, tmp_path):
    sb3buf.save(play(pair(), range(100))[0], path := tmp_path / "file")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(FormatError, match="checksum"):
        sb3buf.load(path, mmap)
    with nullcontext() if mmap else pytest.raises(FormatError, match="checksum"):
        assert sb3buf.load(path, mmap, verify=False).size() == 100


def test_a_long_check_shows_its_progress(tmp_path, monkeypatch):
    counted = []
    monkeypatch.setattr("sb3buf.io.arrays._LONG_READ", 50 * FRAME)
    monkeypatch.setattr("tqdm.auto.tqdm.update", lambda bar, size: counted.append((size, bar.total)))
    sb3buf.load(snapshot(play(pair(), range(100))[0], tmp_path / "folder"), mmap=True)
    assert sum(size for size, _ in counted) == counted[0][1] > 100 * FRAME


@pytest.mark.parametrize("way", ["memory", "mapped"])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda it: it["packs"][0].__setitem__(0, "../../elsewhere"), "does not describe a pack"),
        (lambda it: it["packs"][0].__setitem__(1, 0), "truncated"),
        (lambda it: it["extents"].__setitem__((0, 0), 99), "outside its pack"),
        (lambda it: it["extents"].__setitem__((0, 1), -1), "outside its pack"),
        (lambda it: it["extents"].__setitem__((0, 2), 1 << 62), "outside its pack"),
        (lambda it: it["extents"].__setitem__((0, 3), 1 << 40), "manifest is damaged"),
        (lambda it: it.update(extents=it["extents"][:1]), "manifest is damaged"),
        (lambda it: it["state"]["rewards"].update(shape=[1 << 50]), "this machine cannot hold"),
        (lambda it: it.update(state=[]), "holds a None"),
        (lambda it: it.update(kind="Other"), "not that of a snapshot"),
    ],
)
def test_a_crafted_manifest_is_refused(edit, cause, way, tmp_path):
    folder = snapshot(samples.build("replay"), tmp_path / "folder")
    edit(manifest := container.read(folder / snapshots.MANIFEST))
    container.write(manifest, folder / snapshots.MANIFEST)
    with pytest.raises(FormatError, match=cause):
        load(folder, way)


def test_what_is_no_snapshot_is_neither_overwritten_nor_opened(tmp_path):
    array = samples.build("array-none")
    (tmp_path / "notes.txt").write_text("mine")
    for place in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match="a file, or a folder of other files"):
            snapshot(array, place)
    with pytest.raises(ValueError, match="needs the path of a folder"):
        snapshot(array, io.BytesIO())
    with pytest.raises(FormatError, match="is no snapshot"):
        sb3buf.load(tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"] and (tmp_path / "notes.txt").read_text() == "mine"
    (snapshot(array, tmp_path / "folder") / "notes.txt").write_text("mine")
    assert (snapshot(array, tmp_path / "folder") / "notes.txt").exists()
    with pytest.raises(FormatError, match="give the path of the folder"):
        sb3buf.load(tmp_path / "folder" / snapshots.MANIFEST)


def test_sb3s_callback_saves_snapshots_and_any_model_resumes_from_one(tmp_path):
    settings = {"directory": tmp_path / "frames", "compression_method": "none"}
    model = build(DQN, wrap=sb3buf.compressed, settings=settings)
    model.learn(64, CheckpointCallback(32 // model.n_envs, tmp_path / "run", save_replay_buffer=True))
    assert (tmp_path / "run" / "rl_model_replay_buffer_32_steps.pkl").is_dir()
    model.save_replay_buffer(tmp_path / "last")
    for options in ({}, {"directory": None}, {"compression_method": "zstd"}):
        resumed = sb3buf.compressed(DQN).load(tmp_path / "run" / "rl_model_64_steps", model.env, **options)
        resumed.load_replay_buffer(tmp_path / "last", truncate_last_traj=False)
        assert_same(contents(resumed.replay_buffer), contents(model.replay_buffer))
        assert bool(resumed.replay_buffer.memory_report().disk_bytes) == ("directory" not in options)


@pytest.mark.slow
def test_sac_from_more_pixels_than_its_memory_may_hold_is_killed_and_resumes(tmp_path):
    script = """
    import os, psutil, sys
    from stable_baselines3.common.callbacks import CheckpointCallback
    from test_snapshots import pixel_sac, sb3buf, SAC
    os.chdir(sys.argv[1])
    model = pixel_sac(sb3buf.compressed(SAC, directory="frames", max_bytes=1 << 19))
    model.learn(500, CheckpointCallback(200, "run", save_replay_buffer=True))
    psutil.Process().kill()
    """
    with pytest.raises(AssertionError, match=f"exit status {KILLED}"):
        run_python(script, tmp_path)
    abandoned, stock = set(os.listdir(tmp_path / "frames")), pixel_sac(SAC)
    stock.learn(500, CheckpointCallback(200, tmp_path / "stock", save_replay_buffer=True))
    resumed = []
    for algorithm, run in ((sb3buf.compressed(SAC), tmp_path / "run"), (SAC, tmp_path / "stock")):
        model = algorithm.load(run / "rl_model_400_steps", pixel_sac(SAC).env)
        model.load_replay_buffer(run / "rl_model_replay_buffer_400_steps")
        resumed.append(model.learn(200, reset_num_timesteps=False))
    assert_same(*map(weights, resumed))
    assert resumed[0].replay_buffer.memory_report().disk_bytes > 4 * resumed[0].replay_buffer.max_bytes
    assert abandoned and (WINDOWS or abandoned.isdisjoint(os.listdir(tmp_path / "frames")))


def pixel_sac(algorithm):
    network = {"net_arch": [8], "features_extractor_kwargs": {"features_dim": 8}}
    env = Pixels((36, 36, 3), continuous=True, noisy=True)
    settings = {"buffer_size": 550, "batch_size": 8, "train_freq": 20, "seed": 0, "device": "cpu"}
    return algorithm("CnnPolicy", env, policy_kwargs=network, **settings)


@needs_posix
def test_a_child_that_is_forked_during_a_save_does_not_keep_its_lock(tmp_path):
    script = """
    import os, sys
    from pathlib import Path
    from sb3buf.io.locks import locked
    reading, writing = os.pipe()
    with locked(Path(sys.argv[1])):
        if not os.fork():
            os.close(writing)
            os.read(reading, 1)  # until the parent has ended
            os._exit(0)
    with locked(Path(sys.argv[1]), wait=False):
        print("locked again")
    """
    assert run_python(script, tmp_path / "lock") == "locked again\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of resident memory as Linux counts it")
def test_saving_takes_no_memory_for_rows_that_were_never_filled(tmp_path):
    script = """
    import resource, sys
    import numpy as np, sb3buf
    from oracle import ACTIONS, box, transition
    buffer = sb3buf.CompressedReplayBuffer(1_000_000, box((64,), np.float32), ACTIONS, "cpu")
    buffer.add(*transition(*np.ones((2, 1, 64), np.float32), 1))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sb3buf.save(buffer, sys.argv[1], incremental=True)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(script, tmp_path / "folder")) < 100_000  # kB, where the observations have 500,000


def test_frequent_snapshots_stay_near_the_stored_size(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    ours, _ = pair(2000)
    for end in range(20, 3000, 20):
        snapshot(play([ours], range(end - 20, end))[0], tmp_path)
    assert bytes_in(tmp_path) < 1.1 * ours.observation_nbytes


def test_the_later_of_two_saves_to_a_new_folder_wins(tmp_path, monkeypatch):
    first, second, real = *(play(pair(), range(count))[0] for count in (10, 20)), snapshots._Writer.write

    def write(*arguments):
        monkeypatch.undo()
        snapshot(first, tmp_path / "folder")
        return real(*arguments)

    monkeypatch.setattr(snapshots._Writer, "write", write)
    assert sb3buf.load(snapshot(second, tmp_path / "folder")).size() == 20 and os.listdir(tmp_path) == ["folder"]


def test_a_checkpoint_keeps_its_name_as_it_turns_from_a_file_to_a_folder_and_back(tmp_path):
    run, frames = tmp_path / "run", {"directory": tmp_path / "frames"}
    for steps, settings in enumerate([{}, frames, {}, frames], 1):
        model = build(DQN, wrap=sb3buf.compressed, settings=settings).learn(8 * steps)
        model.save_replay_buffer(run / "buffer")
        assert os.listdir(run) == ["buffer.pkl"] and (run / "buffer.pkl").is_dir() == bool(settings)
        assert_same(contents(sb3buf.load(run / "buffer.pkl")), contents(model.replay_buffer))
    (run / "buffer.pkl" / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="it is a folder"):
        build(DQN, wrap=sb3buf.compressed).save_replay_buffer(run / "buffer")
    with pytest.raises(FormatError, match="is no snapshot"):
        model.load_replay_buffer(run)


def test_info_and_the_lab_open_a_snapshot(tmp_path, capsys):
    ours, stock = play(pair(), range(100))
    assert cli.main(["info", "--check", str(snapshot(ours, tmp_path / "folder"))]) == 0
    assert f"100 of 1,000 steps of 1 env; {bytes_in(tmp_path) / 1024:.0f} KiB on disk" in capsys.readouterr().out
    assert_same(lab.open_frames(tmp_path / "folder").read(np.arange(100)), stock.observations[:100])


@needs_posix
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("when", ["_open", "progress"])
def test_a_snapshot_loads_while_it_is_being_saved_over(when, way, tmp_path, monkeypatch):
    def save_first(*arguments):
        monkeypatch.undo()
        snapshot(later, folder)
        return getattr(snapshots, when)(*arguments)

    folder = snapshot(play(pair(), range(10))[0], tmp_path / "folder")
    later, _ = play(pair(), range(20))
    monkeypatch.setattr(snapshots, when, save_first)
    loaded = load(folder, way)
    assert_same_slots(loaded, play(pair(), range(20 if when == "_open" else 10))[1])
