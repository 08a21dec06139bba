"""A rollout's next minibatch is decoded while the learner trains, and that changes no batch."""

import gc
import threading

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from oracle import ACTIONS, assert_same, blobs, box, step
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

import sb3buf
from sb3buf.storage import _threads, ahead
from sb3buf.storage.decoder import HostDecoder
from sb3buf.storage.store import Store

SHAPE, ROWS, ENVS, BATCH = (1, 24, 32), 10, 3, 7  # five minibatches, of which the last is short


def filled(keys=None):
    space = spaces.Dict({key: box(SHAPE) for key in keys}) if keys else box(SHAPE)
    kinds = sb3buf.CompressedRolloutBuffer, DictRolloutBuffer if keys else RolloutBuffer
    buffers, random = [kind(ROWS, space, ACTIONS, "cpu", n_envs=ENVS) for kind in kinds], np.random.default_rng(0)
    for _ in range(ROWS):
        obs = {key: np.array([[blobs(random, SHAPE[1:])] for _ in range(ENVS)]) for key in keys or [None]}
        for buffer in buffers:
            buffer.add(*step(obs if keys else obs[None], ENVS))
    return buffers


def a_pass(buffer, between=lambda buffer, number: None):
    np.random.seed(0)
    return [(batch, between(buffer, number))[0] for number, batch in enumerate(buffer.get(BATCH))]


@pytest.fixture
def decodings(monkeypatch):
    """The learner always leaves a core free. For each decoding, this lists whether it was in the background."""
    found, real = [], HostDecoder.decode

    def decode(*arguments):
        found.append(threading.current_thread() is not threading.main_thread())
        return real(*arguments)

    def to_its_end(work, start=_threads.in_background):
        done = threading.Event()
        start(lambda: (work(), done.set()))
        done.wait()

    monkeypatch.setattr(ahead, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(ahead, "_left_a_core", lambda *_: True)
    monkeypatch.setattr(_threads, "in_background", to_its_end)
    monkeypatch.setattr(HostDecoder, "decode", decode)
    return found


@pytest.mark.parametrize("default_device", ["cpu", "meta"])
@pytest.mark.parametrize("keys", [None, "ab"])
def test_each_later_minibatch_is_decoded_once_in_the_background(keys, default_device, decodings):
    ours, stock = filled(keys)
    for in_the_foreground in (2, 1):  # the first pause of a rollout shows whether a core is free
        decodings.clear()
        with th.device(default_device):
            passes = a_pass(ours), a_pass(stock)
        assert_same(*passes)
        assert decodings == [number >= in_the_foreground for number in range(5) for _ in keys or "a"]


def test_it_follows_a_shuffle_of_32_bit_indices_as_windows_gives(decodings, monkeypatch):
    permutation = np.random.permutation
    monkeypatch.setattr(np.random, "permutation", lambda count: permutation(count).astype(np.int32))
    ours, stock = filled()
    decodings.clear()
    assert_same(a_pass(ours), a_pass(stock))
    assert decodings == [False, False, True, True, True]


def test_an_edit_between_minibatches_shows(decodings):
    def edit(buffer, number):
        buffer.observations[number::2, 0, number] = 200 + number

    ours, stock = filled()
    assert_same(a_pass(ours, edit), a_pass(stock, edit))
    assert any(decodings)


def test_two_passes_at_once_get_their_own_minibatches(decodings):
    passes = []
    for buffer in filled():
        np.random.seed(0)
        passes.append(list(zip(buffer.get(BATCH), buffer.get(BATCH), strict=True)))
    assert_same(*passes)
    assert any(decodings)


def test_an_abandoned_pass_leaves_nothing_to_run_and_holds_no_batch(decodings, monkeypatch):
    ours, _ = filled()
    batches, decoder = ours.get(BATCH), ours._fields.stores[None].decoder
    next(batches), next(batches)
    assert decoder.ahead
    del batches
    gc.collect()
    assert not decoder.ahead

    queued = []
    monkeypatch.setattr(_threads, "in_background", queued.append)
    next(ours.get(BATCH))
    decodings.clear()
    queued.pop()()
    assert not decodings


def test_closing_a_pass_waits_for_the_decoding_that_has_begun(decodings, monkeypatch):
    ours, _ = filled()
    begun, closing, ended = (threading.Event() for _ in range(3))
    batches, wait = ours.get(BATCH), ours._ahead._idle.wait
    monkeypatch.setattr(Store, "read_ahead", lambda *_: (begun.set(), closing.wait(), ended.set()))
    monkeypatch.setattr(_threads, "in_background", lambda work: threading.Thread(target=work, daemon=True).start())
    monkeypatch.setattr(ours._ahead._idle, "wait", lambda _: (closing.set(), wait()))
    next(batches), next(batches), begun.wait()
    batches.close()
    assert ended.is_set()


def test_an_adopted_array_is_left_to_the_caller_for_it_has_another_lock(decodings):
    ours, stock = filled()
    ours.observations = sb3buf.CompressedArray.from_array(stock.observations)
    assert_same(a_pass(ours), a_pass(stock))
    assert decodings and not any(decodings)


def test_a_codec_that_is_not_thread_safe_is_left_to_the_caller(decodings, monkeypatch):
    ours, stock = filled()
    for pipeline in ours._fields.stores[None].pipelines.values():
        monkeypatch.setattr(type(pipeline.codec), "traits", sb3buf.codecs.Traits())
    assert_same(a_pass(ours), a_pass(stock))
    assert decodings and not any(decodings)


def test_a_guess_that_fails_costs_no_batch(decodings, monkeypatch):
    monkeypatch.setattr(sb3buf.CompressedRolloutBuffer, "_next_read", lambda *_: 1 / 0)
    assert_same(*map(a_pass, filled()))


def test_an_error_in_the_background_is_left_to_the_real_read(decodings, monkeypatch):
    monkeypatch.setattr(Store, "read_ahead", lambda *_: 1 / 0)
    assert_same(*map(a_pass, filled()))


@pytest.mark.parametrize(
    ("threads", "seconds", "cpu_seconds", "begins"),
    [(4, 0.01, 0, True), (4, 0.01, 0.03, True), (4, 0.01, 0.038, False), (4, 1e-4, 0, False), (1, 0.01, 0, False)],
)
def test_it_begins_only_where_a_pause_leaves_one_of_four_cores_free(threads, seconds, cpu_seconds, begins, monkeypatch):
    queued = []
    monkeypatch.setattr(_threads, "CORES", 4)
    monkeypatch.setattr(_threads, "THREADS", threads)
    monkeypatch.setattr(_threads, "in_background", queued.append)
    monkeypatch.setattr(ahead, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(ahead, "perf_counter", iter(seconds * np.arange(99)).__next__)
    monkeypatch.setattr(ahead, "process_time", iter(cpu_seconds * np.arange(99)).__next__)
    assert_same(*map(a_pass, filled()))
    assert len(queued) == 3 * begins
