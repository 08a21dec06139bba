"""One thread adds while another samples, saves or forks."""

import io
import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest
from gymnasium import spaces
from oracle import ACTIONS, assert_same, box, noise, transition

import sb3buf
from sb3buf.codecs import registry
from sb3buf.storage import _threads, decoder

SPACE = spaces.Dict({"image": box((1, 30, 30), np.int32), "count": box((1,), np.int32)})
ENDS = np.random.default_rng(0).random(100_000) < 0.3


def numbered(number):
    return {key: np.full((2, *it.shape), number, np.int32) for key, it in SPACE.items()}


@contextmanager
def meanwhile(work):
    """Call ``work(1)``, ``work(2)`` and so on in another thread, which takes turns with this one very often."""
    stop, interval = threading.Event(), sys.getswitchinterval()

    def loop():
        for number in count(2):
            if stop.is_set():
                return
            work(number)

    work(1)
    thread = threading.Thread(target=loop)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def replay():
    buffer = sb3buf.CompressedReplayBuffer(16, SPACE, ACTIONS, "cpu", 2)
    return buffer, lambda number: buffer.add(*transition(numbered(number), numbered(number + 1), 2, reward=number))


def assert_whole(batch):
    for key in SPACE:
        assert (batch.observations[key].flatten(1) == batch.rewards).all()
        assert (batch.next_observations[key].flatten(1) == batch.rewards + 1).all()


def test_samples_hold_whole_transitions():
    buffer, add = replay()
    with meanwhile(add):
        for _ in range(400):
            assert_whole(buffer.sample(16))


def test_windows_are_whole():
    buffer = sb3buf.TrajectoryBuffer(SPACE, 2, 8)
    for number in range(-7, 1):
        buffer.add_batch(numbered(number))
    with meanwhile(lambda number: buffer.add_batch(numbered(number))):
        for _ in range(200):
            for windows in (buffer.sample(8, 5), pickle.loads(pickle.dumps(buffer)).sample(8, 5)):
                assert (np.diff(windows["count"], axis=1) == 1).all()
                assert (windows["image"][..., 0, 0] == windows["count"]).all()


@pytest.mark.parametrize("how", ["file", "pickle"])
def test_what_is_saved_is_a_snapshot(how, tmp_path):
    buffer, add = replay()
    with meanwhile(add):
        for _ in range(40):
            if how == "file":
                sb3buf.save(buffer, tmp_path / "buffer")
            saved = sb3buf.load(tmp_path / "buffer") if how == "file" else pickle.loads(pickle.dumps(buffer))
            assert_whole(saved.sample(64))
            assert saved.rewards[saved.pos - 1, 0] == saved.rewards.max()


def is_open_to_other_threads(buffer):
    """Whether another thread could use the buffer at this moment. Nothing waits, so load cannot change the answer."""

    def try_lock():
        if taken := buffer._fields.lock.acquire(blocking=False):
            buffer._fields.lock.release()
        return taken

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(try_lock).result()


@contextmanager
def at_every_chance(buffer, work):
    """Do the work at each call and return at which another thread could have done it."""
    before = sys.getprofile()
    sys.setprofile(lambda *_: buffer._fields.lock._is_owned() or work())
    try:
        yield
    finally:
        sys.setprofile(before)


def recording():
    """A full one, and a call that adds a step. ENDS says which steps end an episode."""
    buffer, numbers = sb3buf.TrajectoryBuffer(SPACE, 2, 12, seed=0), count()

    def add():
        buffer.add_batch(numbered(number := next(numbers)), done=[ENDS[number]] * 2)

    for _ in range(12):
        add()
    return buffer, add


def assert_whole_recording(buffer):
    numbers = buffer[:, 0]["count"][:, 0]
    assert (np.diff(numbers) == 1).all() and (buffer[:, 0]["image"][:, 0, 0, 0] == numbers).all()
    assert {it["count"][-1, 0] for it in buffer.episodes()} == {*numbers[ENDS[numbers]], numbers[-1]}


def test_no_thread_gets_in_between_choosing_windows_and_reading_them():
    buffer, add = recording()
    with at_every_chance(buffer, add):
        windows, info = buffer.sample(50, 2, return_info=True)
    numbers = windows["count"][..., 0]
    assert not ENDS[numbers[:, 0]].any()
    assert (info["indices"] // 2 == numbers).all() and (info["is_last"] == ENDS[numbers]).all()


def test_a_recording_that_is_being_added_to_is_joined_as_it_was_at_one_moment():
    buffer, add = recording()
    with at_every_chance(buffer, add):
        joined = sb3buf.TrajectoryBuffer.join([buffer])
    assert_whole_recording(joined)


def test_a_recording_that_is_being_added_to_is_saved_as_it_was_at_one_moment():
    (buffer, add), file = recording(), io.BytesIO()
    with at_every_chance(buffer, add):
        sb3buf.save(buffer, file)
    assert_whole_recording(sb3buf.load(io.BytesIO(file.getvalue())))


def test_adding_goes_on_while_the_file_is_written():
    class File(io.BytesIO):
        def write(self, data):
            assert is_open_to_other_threads(buffer)
            if not self.tell():
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(add, 2).result()
            return super().write(data)

    (buffer, add), file = replay(), File()
    add(1)
    sb3buf.save(buffer, file)
    saved = sb3buf.load(io.BytesIO(file.getvalue()))
    assert (buffer.pos, saved.pos) == (2, 1) and not saved.rewards[1].any() and not saved.observations["count"][1].any()


def test_adding_goes_on_while_a_save_waits_for_the_disk(tmp_path, monkeypatch):
    (buffer, add), was_open = replay(), []
    add(1)
    monkeypatch.setattr(os, "fsync", lambda _: was_open.append(is_open_to_other_threads(buffer)))
    sb3buf.save(buffer, tmp_path / "buffer")
    assert was_open and all(was_open)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_reads_and_adds():
    buffer, add = replay()

    def child():
        add(5)
        assert_whole(buffer.sample(16))

    def add_and_sample(number):
        add(number)
        buffer.sample(16)

    with meanwhile(add_and_sample):
        for _ in range(8):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            assert process.exitcode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_starts_helpers_of_its_own(monkeypatch):
    def share_two_pieces():
        both = threading.Barrier(2)
        _threads.run_pieces(lambda _: both.wait(30), range(2), threaded=True)

    monkeypatch.setattr(_threads, "THREADS", 2)
    share_two_pieces()
    process = multiprocessing.get_context("fork").Process(target=share_two_pieces, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("setting", ["0", "-1", "many"])
def test_the_number_of_threads_must_be_positive(setting, monkeypatch):
    monkeypatch.setenv("SB3BUF_THREADS", setting)
    with pytest.raises(ValueError, match="SB3BUF_THREADS must be a positive integer"):
        _threads._count_threads()


@pytest.mark.parametrize("releases_gil", [False, True])
@pytest.mark.parametrize("thread_safe", [False, True])
def test_only_a_codec_that_is_thread_safe_is_given_to_helpers(thread_safe, releases_gil, monkeypatch):
    traits, offered = sb3buf.codecs.Traits(thread_safe=thread_safe, releases_gil=releases_gil), []
    monkeypatch.setattr(registry, "_CLASSES", dict(registry._CLASSES))
    sb3buf.codecs.register(type("Mine", (type(sb3buf.codecs.get("lz4")),), {"name": "mine", "traits": traits}))
    dense = noise(np.random.default_rng(0), (8, 1, 9000)) % 4
    array = sb3buf.CompressedArray.from_array(dense, compression_method="mine")
    monkeypatch.setattr(_threads, "THREADS", 2)
    monkeypatch.setattr(_threads._helpers, "start", lambda _: offered.append(True) or 0)
    monkeypatch.setattr(decoder, "_THREADED_BYTES", 0)
    assert_same(array[:], dense)
    assert any(offered) == thread_safe


def test_each_thread_has_its_own_zstd_contexts():
    """They are not thread safe, and they release the GIL."""
    contexts = sb3buf.codecs.get("zstd")._contexts
    with ThreadPoolExecutor(1) as pool:
        compressor, decompressor = pool.submit(lambda: (contexts.compressor_for(3), contexts.decompressor)).result()
    assert compressor is not contexts.compressor_for(3) and decompressor is not contexts.decompressor
