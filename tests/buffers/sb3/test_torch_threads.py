"""Batches for the CPU are decoded by torch's own threads."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch as th
from oracle import ACTIONS, assert_same_samples, blobs, box, run_python, transition
from stable_baselines3.common.buffers import ReplayBuffer

import sb3buf
from sb3buf.buffers.sb3 import _torch_threads
from sb3buf.codecs.libraries import Zstd
from sb3buf.storage import _reading, _threads, decoder

pytestmark = pytest.mark.skipif(not _torch_threads.TEAM, reason="this build of torch has no such threads")
KERNEL_CODECS = "edges", "tiles", "matches", "planes"


def filled(method):
    video = np.array([blobs(np.random.default_rng(seed), (64, 80)) for seed in range(63)])
    stacks, space = np.lib.stride_tricks.sliding_window_view(video, 3, 0).transpose(0, 3, 1, 2), box((3, 64, 80))
    ours = sb3buf.CompressedReplayBuffer(60, space, ACTIONS, "cpu", compression_method=method)
    stock = ReplayBuffer(60, space, ACTIONS, "cpu")
    for at in range(60):
        for buffer in (ours, stock):
            buffer.add(*transition(stacks[at, None], stacks[at + 1, None], 1))
    return ours, stock


@pytest.fixture
def teams(monkeypatch):
    """The counters of the teams that have been used. torch has four threads, of which three may work."""
    used, real, before = [], decoder.read_items, th.get_num_threads()

    def read_items(*arguments):
        memory, team, _ = arguments[-3:]
        if any(team):
            used.append(memory[0])
        return real(*arguments)

    monkeypatch.setattr(decoder, "read_items", read_items)
    monkeypatch.setattr(_threads, "THREADS", 3)
    th.set_num_threads(4)
    yield used
    th.set_num_threads(before)


@pytest.mark.parametrize("method", [*KERNEL_CODECS, "none"])
def test_a_batch_is_the_same_when_they_all_come(method, teams):
    ours, stock = filled(method)
    for seed, size in enumerate((9, 32, 257)):
        assert_same_samples(ours, stock, size, seed)
        assert teams.pop()[0, _reading._CALLS] - 1 == th.get_num_threads() == 4


@pytest.mark.parametrize("method", KERNEL_CODECS)
def test_a_damaged_record_is_an_error_in_any_thread(method, teams):
    ours, _ = filled(method)
    for array in ours._fields.stores[None].streams.blocks.arrays[1:]:
        array[:200] = 255
    with pytest.raises(sb3buf.FormatError, match=f"damaged {method} data"):
        ours.sample(256)
    assert teams


@pytest.mark.parametrize("fault", [None, KeyboardInterrupt, ValueError])
def test_they_help_with_a_library_too_and_are_free_again_however_that_ends(fault, teams, monkeypatch):
    def decode_batch(codec, batch, real=Zstd.decode_batch):
        if threading.get_ident() not in decoders:
            decoders.add(threading.get_ident())
            all_three.wait(300)
        if fault and (threading.get_ident() == caller) == (fault is KeyboardInterrupt):
            raise fault
        real(codec, batch)

    ours, stock = filled("zstd")
    decoders, all_three, caller = set(), threading.Barrier(3), threading.get_ident()
    monkeypatch.setattr(decoder, "_THREADED_BYTES", 1)
    monkeypatch.setattr(decoder, "_LONG_RECORD", 0)
    with monkeypatch.context() as patched, pytest.raises(fault) if fault else nullcontext():
        patched.setattr(Zstd, "decode_batch", decode_batch)
        assert_same_samples(ours, stock, 64)
    assert decoders.isdisjoint(it.ident for it in threading.enumerate() if it.name == "sb3buf")
    assert _torch_threads._openmp.omp_get_level() == 0
    assert_same_samples(ours, stock, 64)


def test_other_reads_and_a_torch_with_one_thread_leave_them_alone(teams):
    ours, stock = filled("tiles")
    ours.sample(64)
    teams.clear()
    assert np.array_equal(ours.observations[np.arange(60)], stock.observations)
    th.set_num_threads(1)
    assert_same_samples(ours, stock, 64)
    assert not teams


@pytest.mark.slow
def test_a_child_can_sample_and_use_torch_after_its_parent_has():
    script = """
        import multiprocessing, torch
        from oracle import assert_same_samples
        from test_torch_threads import filled

        torch.set_num_threads(3)
        buffers = filled("tiles")
        assert_same_samples(*buffers, 256)
        context = multiprocessing.get_context("fork")
        child = context.Process(target=assert_same_samples, args=(*buffers, 256), daemon=True)
        child.start()
        child.join(300)
        assert_same_samples(*buffers, 256)
        print(child.exitcode, torch.get_num_threads())
    """
    assert run_python(script, SB3BUF_THREADS="2").split() == ["0", "3"]


@pytest.mark.slow
def test_forks_work_whoever_has_woken_them_and_wherever_we_are_first_used():
    script = """
        import multiprocessing, signal, sys, torch
        import oracle, sb3buf

        def in_child(work, *arguments):
            child = multiprocessing.get_context("fork").Process(target=lambda: (signal.alarm(120), work(*arguments)))
            child.start()
            child.join()
            assert child.exitcode == 0, (work.__name__, arguments)

        def use_and_fork(threads, batch_size):
            from test_torch_threads import filled

            torch.set_num_threads(threads)
            filled("tiles")[0].sample(batch_size)
            in_child(int)

        torch.set_num_threads(2)
        (torch.ones(1 << 20) * 2).sum()
        assert "sb3buf.buffers.sb3._torch_threads" not in sys.modules
        in_child(use_and_fork, 1, 256)
        in_child(use_and_fork, 2, 1)
        use_and_fork(2, 1)
        in_child(use_and_fork, 2, 256)
    """
    run_python(script, SB3BUF_THREADS="2")
