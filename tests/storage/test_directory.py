"""``directory=``: frames on disk, in scratch space that cleans itself up."""

import copy
import errno
import gc
import io
import os
import pickle
import re
import shutil
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import samples
from disk_support import FRAME, SHAPE, WINDOWS, bytes_in, pair, play
from models import build, weights
from oracle import (
    ACTIONS,
    KILLED,
    assert_same,
    assert_same_samples,
    assert_same_slots,
    box,
    needs_posix,
    noise,
    run_python,
)
from stable_baselines3 import DQN, PPO
from toys import Pixels

import sb3buf
from sb3buf._kernels.tables import BLOCK, SIZE
from sb3buf.storage import budget, decoder, streams


@contextmanager
def peak_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def test_frames_leave_memory_and_the_disk_levels_off(tmp_path):
    # Kernels load here, and not while memory is traced.
    play(pair(directory=tmp_path / "warm"), range(100))[0].sample(1)
    ours, stock = pair(4000, directory=tmp_path / "frames", max_bytes=1 << 20)
    with peak_below(1 << 20):
        play([ours, stock], range(10_000))
    assert_same_slots(ours, stock)
    report = ours.memory_report()
    assert 0.98 * 4000 * FRAME < report.disk_bytes < report.stored < 1.03 * 4000 * FRAME
    assert report.disk_bytes <= bytes_in(tmp_path / "frames") < (1.2 if WINDOWS else 1.1) * 4000 * FRAME
    assert f"files on disk hold {report.disk_bytes / 2**20:.1f} MiB" in repr(report)


def test_writes_out_of_order_do_not_fill_the_disk(tmp_path):
    random = np.random.default_rng(0)
    dense = noise(random, (100, 16, 32, 32))
    array = sb3buf.CompressedArray.from_array(dense, compression_method="none", directory=tmp_path)
    for _ in range(6000):  # one env is written again and again, while most of the frames beside it stay
        place = random.integers(100), min(random.geometric(0.4), 15)
        array[place] = dense[place] = noise(random, (32, 32))
    assert_same(array[:], dense)
    assert bytes_in(tmp_path) < 1.25 * array.nbytes + (1 << 18)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
@pytest.mark.parametrize("how", ["compressed", "compress"])
def test_training_ends_on_the_weights_of_stock(algorithm, how, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3buf.storage.streams._USUAL_SEAL", 64)
    options = {"directory": tmp_path, "compression_method": "none"}
    if how == "compress":
        model = sb3buf.compress(build(algorithm), **options)
    else:
        model = build(algorithm, wrap=sb3buf.compressed, settings=options)
    assert_same(weights(model.learn(96)), weights(build(algorithm).learn(96)))
    assert bytes_in(tmp_path) > 0


def test_every_kind_of_buffer_takes_a_directory(tmp_path):
    frames = noise(np.random.default_rng(0), (50, 1, *SHAPE))
    recording = sb3buf.TrajectoryBuffer.from_arrays({"obs": frames}, directory=tmp_path)
    prioritized = sb3buf.CompressedPrioritizedReplayBuffer(50, box(SHAPE), ACTIONS, "cpu", directory=tmp_path)
    converted = sb3buf.compress(play(pair(), range(50))[1], directory=tmp_path)
    for buffer in (recording, sb3buf.TrajectoryBuffer.join([recording]), *play([prioritized], range(50)), converted):
        assert buffer.memory_report().disk_bytes > 40 * FRAME
    assert_same(recording[:]["obs"], frames)
    assert sb3buf.compress(samples.build("her"), directory=tmp_path).store_budget.directory == str(tmp_path)


def test_a_buffer_removes_its_files_and_no_others(tmp_path):
    (tmp_path / "sb3buf-notes").mkdir()
    (first, _), (second, stock) = (play(pair(directory=tmp_path), range(200)) for _ in range(2))
    both = bytes_in(tmp_path)
    del first
    assert bytes_in(tmp_path) == both // 2
    assert_same_slots(second, stock)
    del second
    assert os.listdir(tmp_path) == ["sb3buf-notes"]


FILLING = """
    import os, psutil, sys
    import numpy as np, sb3buf
    frames = np.random.default_rng(0).integers(256, size=(200, 1, 64, 64), dtype=np.uint8)
    array = sb3buf.CompressedArray.from_array(frames, compression_method="none", directory=sys.argv[1])
"""


def test_files_of_a_killed_process_are_cleared_and_those_of_a_living_one_are_not(tmp_path):
    ours, stock = play(pair(directory=tmp_path), range(200))
    before = set(tmp_path.rglob("*"))
    with pytest.raises(AssertionError, match=f"exit status {KILLED}"):
        run_python(FILLING + "    psutil.Process().kill()", tmp_path)
    assert set(tmp_path.rglob("*")) > before
    run_python(FILLING, tmp_path)
    assert {it for it in tmp_path.rglob("*") if it in before or it.is_file() or not WINDOWS} == before
    assert_same_slots(*play([ours, stock], range(200, 300)))


@needs_posix
def test_a_forked_child_and_its_parent_leave_each_others_frames_alone(tmp_path):
    script = """
    import gc
    to_child, from_parent = os.pipe()
    child = os.fork()
    if not child:
        os.read(to_child, 1)  # its writes would land on the parent's
    array[:100] = frames[:100] = frames[:100] + (1 if child else 2)
    if not child:
        same = (array[:] == frames).all()
        del array
        gc.collect()
        os._exit(0 if same else 1)
    os.write(from_parent, b"!")
    assert os.waitpid(child, 0)[1] == 0 and (array[:] == frames).all()
    assert len(os.listdir(sys.argv[1])) == 2  # the parent's folder and its lock
    """
    run_python(FILLING + script, tmp_path)


@needs_posix
def test_many_files_take_no_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3buf.io.packs._LARGEST_PACK", 1)
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    ours, stock = play(pair(directory=tmp_path), range(1000))
    assert len(list(tmp_path.rglob("*.pack"))) > 50 and len(os.listdir("/dev/fd")) <= before + 1
    assert_same_slots(ours, stock)


@contextmanager
def no_file_larger_than(size):
    """To a writer, this is much like a full disk. Python ignores the signal that comes with it."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@needs_posix
def test_a_full_disk_refuses_a_step_and_loses_nothing(tmp_path):
    ours, stock = play(pair(directory=tmp_path), range(100))
    with no_file_larger_than(1000):
        for _ in range(2):
            with pytest.raises(OSError, match=f"cannot keep frames in the directory '{tmp_path}'") as refusal:
                play([ours, stock], range(ours.pos, 200))
            assert refusal.value.errno == errno.EFBIG
        assert_same_slots(ours, stock)
    assert_same_slots(*play([ours, stock], range(ours.pos, 300)))


@needs_posix
def test_a_buffer_outlives_the_cleaning_of_its_directory(tmp_path):
    ours, stock = play(pair(directory=tmp_path / "frames"), range(100))
    shutil.rmtree(tmp_path / "frames")
    sb3buf.save(play([ours, stock], range(100, 200))[0], tmp_path / "snapshot", incremental=True)
    assert_same_slots(sb3buf.load(tmp_path / "snapshot"), stock)


@pytest.mark.parametrize("directory", [7, "", True, io.BytesIO()])
def test_a_directory_is_a_path(directory):
    with pytest.raises(ValueError, match="directory must be the path of a folder"):
        pair(directory=directory)


def test_a_saved_model_opens_where_its_directory_cannot_be(tmp_path):
    settings = {"directory": tmp_path / "disk" / "frames", "compression_method": "none"}
    model = build(DQN, wrap=sb3buf.compressed, settings=settings).learn(64)
    model.save(tmp_path / "model")
    env, trained = model.env, weights(model)
    del model  # Windows keeps the folder of a buffer that is in use
    gc.collect()
    shutil.rmtree(tmp_path / "disk")
    (tmp_path / "disk").write_text("a file is in the way")
    loaded = sb3buf.compressed(DQN).load(tmp_path / "model", env)
    assert_same(weights(loaded), trained)
    with pytest.raises(OSError if WINDOWS else NotADirectoryError, match="cannot keep frames in the directory"):
        loaded.learn(64)
    for directory in (None, tmp_path / "other"):
        moved = sb3buf.compressed(DQN).load(tmp_path / "model", env, directory=directory).learn(64)
        assert bool(moved.replay_buffer.memory_report().disk_bytes) == bool(directory)


def test_a_loaded_pickle_goes_back_in_the_models_directory(tmp_path):
    model = sb3buf.compress(build(DQN), compression_method="none", directory=tmp_path / "frames").learn(64)
    DQN.save_replay_buffer(model, tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.memory_report().disk_bytes


def test_files_pickles_and_copies_stream_and_outlast_the_buffer(tmp_path):
    ours, stock = play(pair(4000, directory=tmp_path / "frames"), range(4000))
    copy.deepcopy(ours)  # kernels are compiled here, and not while memory is traced
    with peak_below(4000 * FRAME // 4):
        sb3buf.save(ours, tmp_path / "file")
        with open(tmp_path / "pickle", "wb") as file:
            pickle.dump(ours, file, protocol=5)
        copied, loaded = copy.deepcopy(ours), sb3buf.load(tmp_path / "file", directory=tmp_path / "other")
    play([ours], range(5000, 5500))
    del ours
    for each in (sb3buf.load(tmp_path / "file"), pickle.loads((tmp_path / "pickle").read_bytes())):
        assert each.memory_report().disk_bytes == 0
        assert_same_samples(each, stock)
    (tmp_path / "file").write_bytes(b"")
    for each in play([copied, loaded, stock], range(4000, 6000))[:2]:
        assert each.memory_report().disk_bytes > 3900 * FRAME
        assert_same_slots(each, stock)


def test_max_bytes_does_not_count_a_mapped_file(tmp_path):
    sb3buf.save((buffers := play(pair(), range(500)))[0], tmp_path / "file")
    mapped = sb3buf.load(tmp_path / "file", mmap=True)
    mapped.max_bytes = 100 * FRAME
    assert_same_slots(*play([mapped, buffers[1]], range(500, 550)))
    with pytest.raises(sb3buf.MemoryLimitError):
        play([mapped], range(550, 650))


def test_the_warning_looks_at_the_disk_where_there_is_a_directory(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(budget, "available_memory", lambda: 1 << 20)
    play(pair(100_000, directory=tmp_path)[:1], range(130))
    assert not [it for it in recwarn if it.category is RuntimeWarning]
    with pytest.warns(RuntimeWarning, match="of memory is available. Pass directory="):
        play(pair(100_000)[:1], range(130))
    monkeypatch.setattr(budget, "free_space", lambda _: 1 << 20)
    with pytest.warns(RuntimeWarning, match=re.escape(f"1 MiB in {str(tmp_path)!r} is available")):
        play(pair(100_000, directory=tmp_path)[:1], range(130))


def test_estimate_offers_a_directory_and_checks_its_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3buf.estimates.available_memory", lambda: 1 << 26)

    def estimate(free, **options):
        monkeypatch.setattr("sb3buf.estimates.free_space", lambda _: free)
        return sb3buf.estimate(Pixels((64, 64, 1), noisy=True), 100_000, transitions=100, **options)

    in_memory, roomy, tight = estimate(1 << 30), estimate(1 << 30, directory=tmp_path), estimate(1 << 28, directory="x")
    assert (in_memory.fits, roomy.fits, tight.fits) == (False, True, False)
    assert 100_000 * FRAME < roomy.frames < 1.3 * 100_000 * FRAME and not os.listdir(tmp_path)
    assert "With directory= in the current folder, it fits" in str(in_memory)
    assert "it does not fit" in str(tight) and "256 MiB free" in str(tight)


@pytest.mark.parametrize("codec", ["planes", "tiles", "matches", "zstd", "none"])
@needs_posix
def test_a_read_needs_no_page_that_it_has_not_announced(codec, tmp_path):
    """In a child process, each page of the file is unreadable until it is announced."""
    script = """
    import ctypes, mmap, sys
    import numpy as np, sb3buf
    from sb3buf.io import mapping
    from sb3buf.codecs import matches, planes, tiles
    from simulation.cameras import film

    matches._KEYS, planes._LARGEST_CONTEXT, tiles._LARGEST_DICTIONARY = 0, 0, 1 << 15  # so that contexts are sealed
    random = np.random.default_rng(0)
    style = "shaded" if sys.argv[2] == "planes" else "drawn"
    frames = np.concatenate([film(random, style, (1, 84, 84), "uint8") for _ in range(30)])
    dense = np.concatenate([frames[at : len(frames) - 3 + at] for at in range(3)], axis=1)
    array = sb3buf.CompressedArray.from_array(dense, env_axis=False, compression_method=sys.argv[2])
    sb3buf.save(array, sys.argv[1])
    array, libc, announced = sb3buf.load(sys.argv[1], mmap=True), mapping._libc, []
    file = next(filter(None, map(mapping.file_behind, array.store.streams.blocks.arrays)))
    libc.mprotect.argtypes = libc.madvise.argtypes
    libc.madvise = lambda start, size, _: announced.append(size) or libc.mprotect(start, size, mmap.PROT_READ)
    for _ in range(8):
        assert libc.mprotect(file.address, file.length, 0) == 0
        rows = random.integers(len(dense), size=2)
        assert (array[rows] == dense[rows]).all()
    print(sum(announced) / 8 / file.length)
    """
    share = float(run_python(script, tmp_path / "file", codec))
    assert 0 < share < 0.2


def test_announcing_stops_while_the_disk_is_not_needed(tmp_path, monkeypatch):
    ours, _ = play(pair(directory=tmp_path), range(100))
    calls, reads = [], iter([0] * 40 + [0, 1] + [1] * 9)
    monkeypatch.setattr(decoder, "_count_disk_reads", lambda: next(reads))
    monkeypatch.setattr(decoder, "announce", lambda *_: calls.append(batch))
    for batch in range(22):  # noqa: B007
        ours.sample(4)
    assert max(set(calls) - {21}) < 8 and 21 in calls


def test_an_array_that_is_put_in_a_buffer_keeps_its_directory(tmp_path):
    ours, stock = pair()
    ours.observations = sb3buf.CompressedArray(ours.observations.shape, directory=tmp_path)
    assert_same_slots(*play([ours, stock], range(100)))
    assert 90 * FRAME < ours.memory_report().disk_bytes <= bytes_in(tmp_path)
    assert WINDOWS or ours.memory_report().disk_bytes == bytes_in(tmp_path)


@pytest.mark.parametrize("start", ["built", "moved", "rollout"])
@pytest.mark.parametrize(("envs", "side"), [(1, 256), (8, 128), (24, 200)])
def test_the_newest_frames_take_the_memory_that_the_manual_states(envs, side, start, tmp_path, monkeypatch):
    """At an eighth of the real limits. Beyond those, each env has its last item and part of one more frame."""
    monkeypatch.setattr(streams, "_TAILS_BESIDE_DISK", streams._TAILS_BESIDE_DISK // 8)
    monkeypatch.setattr(streams, "_TAIL_BESIDE_DISK", streams._TAIL_BESIDE_DISK // 8)
    frames = noise(np.random.default_rng(0), (2, envs, side, side))
    options = {"compression_method": "none", "directory": None if start == "moved" else tmp_path}
    if start == "rollout":
        buffer = sb3buf.CompressedRolloutBuffer(40, box((side, side)), ACTIONS, "cpu", n_envs=envs, **options)
        array = buffer.observations
    else:
        array = sb3buf.CompressedArray((10_000, *frames.shape[1:]), **options)
    held = array.store_budget
    promised = held.held + 1.2 * max(4 << 20, envs << 18) / 8 + 2 * frames[0].nbytes
    for row in range(40):
        array[row] = frames[row % 2]
        if start == "moved":
            held.use_directory(tmp_path)
        assert held.held < promised + 300 * len(array.store.streams.blocks.arrays)
    assert_same(array[38:40], frames)


def test_the_newest_frames_do_not_wait_in_memory_for_a_keyframe(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_TAILS_BESIDE_DISK", 0)
    monkeypatch.setattr(streams, "_TAIL_BESIDE_DISK", 20_000)
    random = np.random.default_rng(0)
    frames = noise(random, (3, 2, 32, 32)).repeat(4, axis=2).repeat(4, axis=3)[np.arange(200) % 3]  # 4 kB a delta
    array = sb3buf.CompressedArray((10_000, 2, 128, 128), compression_method="tiles", directory=tmp_path)
    blocks = array.store.streams.blocks
    for row, items in enumerate(frames):
        array[row] = items
        assert blocks.table[array.store.streams.tails()[:, BLOCK], SIZE].max() < 20_000 + 3 * 4100
    assert_same(array[:200], frames)


@pytest.mark.parametrize("in_directory", [False, True])
@pytest.mark.parametrize("limit", [500_000, 600_000, 900_000])
def test_max_bytes_refuses_only_a_step_that_cannot_fit(limit, in_directory, tmp_path):
    """With a directory, that is none: the newest frames of every key give way."""
    random = np.random.default_rng(0)
    frames = {"large": noise(random, (60, 2, 100, 100)), "small": noise(random, (60, 2, 50, 50))}
    options = {"compression_method": "none", "max_bytes": limit, "directory": tmp_path if in_directory else None}
    buffer = sb3buf.TrajectoryBuffer({key: array[0, 0] for key, array in frames.items()}, 2, 10_000, **options)
    for row in range(60):
        step = {key: array[row] for key, array in frames.items()}
        try:
            buffer.add_batch(step)
        except sb3buf.MemoryLimitError:
            assert not in_directory
            with pytest.raises(sb3buf.MemoryLimitError):
                buffer.add_batch(step)
            break
        assert buffer.store_budget.held <= limit
    assert_same(buffer[:], {key: array[: len(buffer)] for key, array in frames.items()})
    assert (len(buffer) == 60) == in_directory
