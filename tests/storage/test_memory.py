"""Memory stays bounded, whatever is written where."""

import pickle
import tracemalloc

import numpy as np
import pytest
from oracle import ACTIONS, assert_same, assert_same_slots, box, noise, sprites, step, transition
from stable_baselines3.common.buffers import ReplayBuffer

import sb3buf


@pytest.mark.slow
@pytest.mark.parametrize("envs", [1, 4])
def test_writes_that_favour_a_few_slots_level_off(envs):
    random, dense = np.random.default_rng(0), np.zeros((1000 // envs, envs, 1024), np.uint8)
    array, largest = sb3buf.CompressedArray(dense.shape), 0
    for write in range(40_000):
        slot = divmod(int(random.integers(10 if random.random() < 0.95 else 1000)), envs)
        dense[slot] = array[slot] = noise(random, (1024,))
        if write % 100 == 0:
            largest = max(largest, array.nbytes)
        if write % 10_000 == 0:
            array = pickle.loads(pickle.dumps(array))
    assert_same(array[:], dense)
    assert largest < 2 * dense.nbytes


def test_writes_of_several_rows_that_favour_a_few_slots_level_off():
    """Each of these has a journal, during which nothing is swept."""
    random, dense = np.random.default_rng(0), np.zeros((400, 1, 1024), np.uint8)
    array, largest = sb3buf.CompressedArray(dense.shape, compression_method="none"), 0
    for _ in range(500):
        rows = np.append(random.integers(10, size=11), random.integers(400))
        dense[rows] = array[rows] = noise(random, (12, 1, 1024))
        largest = max(largest, array.nbytes)
    assert_same(array[:], dense)
    assert largest < 2 * dense.nbytes


def test_lone_items_do_not_each_keep_a_dictionary():
    random, dense = np.random.default_rng(0), np.zeros((24, 1, 128, 128), np.uint8)
    array, largest = sb3buf.CompressedArray(dense.shape, compression_method="tiles"), 0
    for row in range(len(dense)):
        for slot in (row, *[0] * 70):  # 64 such frames fill a dictionary of 1 MiB
            dense[slot] = array[slot] = noise(random, (1, 128, 128))
        largest = max(largest, array.nbytes)
    assert_same(array[:], dense)
    assert largest < 2 * dense.nbytes + (4 << 20)  # the oldest dictionary, the newest, and those in passing


def test_a_frame_that_its_codec_would_enlarge_is_kept_as_it_is():
    dense = noise(np.random.default_rng(0), (100, 1, 100, 100))
    assert sb3buf.CompressedArray.from_array(dense, compression_method="rle").nbytes < 1.1 * dense.nbytes


def test_a_short_ring_of_nothing_but_blanks_levels_off():
    array, blank = sb3buf.CompressedArray((4, 1, 8), compression_method="none"), np.zeros((1, 8), np.uint8)
    for write in range(5000):
        array[write % 4] = blank
    assert array.nbytes < 10_000  # a blank's entry takes 4 bytes


def test_a_reset_really_frees_the_frames():
    dense = noise(np.random.default_rng(0), (50, 1, 1, 200, 200))
    buffer = sb3buf.CompressedRolloutBuffer(50, box((1, 200, 200)), ACTIONS, "cpu", compression_method="none")
    tracemalloc.start()
    try:
        buffer.observations[:] = dense
        full, _ = tracemalloc.get_traced_memory()
        buffer.reset()
        empty, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert full - empty > 0.9 * dense.nbytes


def test_a_sweep_keeps_the_frames_that_the_next_item_may_share():
    """No slot needs those of a step that was prepared, and then refused for the sake of another key."""
    item, array = (
        noise(np.random.default_rng(0), (1, 30, 30)),
        sb3buf.CompressedArray((100, 1, 30, 30), compression_method="zstd"),
    )
    array.store.prepare(item)
    array.store.housekeeper.sweep()
    array[0] = item
    assert_same(array[0], item)


def test_a_pipeline_goes_with_its_last_frame():
    random, array = np.random.default_rng(0), sb3buf.CompressedArray((20, 1, 40, 40), np.float32)
    array[:] = random.integers(3, size=array.shape)
    assert "value table" in array.codec
    for _ in range(3):
        array[:] = random.random(array.shape, np.float32)
    assert all(it["values"] is None for it in array.__getstate__()["store"]["formats"])


def test_slots_that_were_never_written_hold_no_frames_after_a_change_of_codec():
    array, frames = sb3buf.CompressedArray((40, 2, 48, 64)), sprites(np.random.default_rng(0), 40, (48, 64))
    array[0, 0] = frames[0]
    first = array.codec
    array[1:, 0] = frames[1:]
    assert array.codec != first and not array.__getstate__()["store"]["index"][:, 1].any()


def test_batch_memory_is_aligned_as_torchs_and_only_so_much_is_kept(monkeypatch):
    monkeypatch.setattr("sb3buf.storage.decoder._MOST_POOLED_BYTES", 100_000)
    buffer = sb3buf.CompressedReplayBuffer(9, box((1, 33, 33)), ACTIONS, "cpu")
    buffer.observations[:], buffer.full = 3, True
    batches = [buffer.sample(size) for size in range(10, 20)]
    assert 0 < buffer.memory_report().batch_bytes <= 100_000
    assert {tensor.data_ptr() % 64 for it in batches for tensor in (it.observations, it.next_observations)} == {0}


def test_moved_stacks_keep_both_columns():
    random, space = np.random.default_rng(0), box((3, 16, 16))
    ours, stock = (it(400, space, ACTIONS, "cpu", 2) for it in (sb3buf.CompressedReplayBuffer, ReplayBuffer))
    frames = noise(random, (2, 6004, 16, 16))
    for number in range(6000):
        if number > 200:
            ours.pos = stock.pos = int(random.integers(5 if random.random() < 0.9 else 200))
        for buffer in (ours, stock):
            buffer.add(*transition(frames[:, number : number + 3], frames[:, number + 1 : number + 4], 2))
    assert_same_slots(ours, stock)
    assert ours.observation_nbytes < 1.5 * stock.observations.nbytes * 4 / 3  # a lone transition has four frames


@pytest.mark.slow
def test_a_rollout_that_does_not_shrink_costs_little_more_than_stocks():
    dense = np.random.default_rng(0).uniform(-1, 1, (24, 4096, 256)).astype(np.float32)
    buffer = sb3buf.CompressedRolloutBuffer(24, box((256,), np.float32), ACTIONS, "cpu", n_envs=4096)
    for _ in range(2):
        buffer.reset()
        for obs in dense:
            buffer.add(*step(obs, 4096))
            assert buffer.observation_nbytes <= 1.05 * dense.nbytes
    assert_same(buffer.observations[:], dense)


def test_a_rollout_buffer_holds_batch_memory_only_until_its_reset():
    buffer = sb3buf.CompressedRolloutBuffer(8, box((1, 64, 64)), ACTIONS, "cpu")
    buffer.observations[:], buffer.full = 3, True
    last = list(buffer.get(4))[-1]
    assert buffer.memory_report().batch_bytes >= 4 * 64 * 64
    buffer.reset()
    assert buffer.memory_report().batch_bytes == 0
    assert last.observations.eq(3).all()
