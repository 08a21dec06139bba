"""Memory stays bounded, whatever is written where."""

import pickle

import numpy as np
import pytest
from oracle import ACTIONS, assert_same, assert_same_slots, box, noise, step, transition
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


def test_lone_items_do_not_each_keep_a_dictionary():
    random, dense = np.random.default_rng(0), np.zeros((24, 1, 128, 128), np.uint8)
    array, largest = sb3buf.CompressedArray(dense.shape, compression_method="tiles"), 0
    for row in range(len(dense)):
        for slot in (row, *[0] * 70):  # 64 such frames fill a dictionary of 1 MiB
            dense[slot] = array[slot] = noise(random, (1, 128, 128))
        largest = max(largest, array.nbytes)
    assert_same(array[:], dense)
    assert largest < 2 * dense.nbytes + (4 << 20)  # the oldest dictionary, the newest, and those in passing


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
