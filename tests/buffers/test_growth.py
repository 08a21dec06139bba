"""No add or batch makes a pass over the whole buffer. A pass by NumPy shows in the memory that it takes."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from oracle import ACTIONS, assert_same, box, peak_of
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import Pixels, Reach, transitions

import sb3buf
from sb3buf import TrajectoryBuffer
from sb3buf.buffers.samplers import draw_windows, list_windows

SMALL = 1 << 9
LARGE = 1 << 16
ZEROS = np.zeros(2, np.float32)


def trajectory(read, size, **options):
    """Two envs that have wrapped unevenly, and in which only the first episodes to be kept have five steps."""
    done = np.ones((size // 2, 2), bool)
    done[9:13] = False
    buffer = TrajectoryBuffer.from_arrays({"x": np.zeros(done.shape, np.float32)}, done, seed=0, **options)
    dataset = buffer.as_dataset(2)

    def step():
        buffer.add_batch({"x": ZEROS}, done=[True, True], mask=[True, False])
        read(buffer, dataset)

    return step


def replay(cls, size, **options):
    venv = DummyVecEnv([Reach] * 2)
    if cls is sb3buf.CompressedHerReplayBuffer:
        options["env"] = venv
    buffer = cls(size, venv.observation_space, ACTIONS, n_envs=2, device="cpu", compression_method="rle", **options)
    played = list(transitions(venv, 13))
    for transition in played[:10]:
        buffer.add(*transition)
    buffer.full = True

    def step():
        buffer.add(*played.pop(10))
        batch = buffer.sample(4)
        if hasattr(batch, "indices"):
            buffer.update_priorities(batch.indices, np.ones(4))

    return step


def rollout(size):
    buffer = sb3buf.CompressedRolloutBuffer(size, box((3,), np.float32), ACTIONS, "cpu", n_envs=2)
    return partial(buffer.add, np.zeros((2, 3), np.float32), ZEROS, ZEROS, ZEROS, th.zeros(2), th.zeros(2))


def recorder(cls, vector_env, size):
    env = cls(vector_env([Pixels] * 2), size, compression_method="rle")
    env.reset()
    return partial(env.step, np.zeros(2, int))


STEPS = {
    "windows": partial(trajectory, lambda it, _: it.sample(4, 2, cross_episodes=True, return_info=True)),
    "rare windows": partial(trajectory, lambda it, _: it.sample(4, 5)),
    "offsets": partial(trajectory, lambda it, _: it.sample(4, offsets={"x": [-1, 1]})),
    "by priority": partial(trajectory, lambda it, _: (it.sample(4, 5), it.update_priorities([99], [2])), alpha=1),
    "by index": partial(trajectory, lambda it, _: (it[-1], it.gather([99], 2), it.update([99], {"x": [1]}))),
    "dataset": partial(trajectory, lambda _, it: (len(it), it[-1], it[:2], it[np.arange(4)])),
    "episode": partial(trajectory, lambda it, _: it.episode(-1)),
    "replay": partial(replay, sb3buf.CompressedReplayBuffer, n_steps=3, gamma=0.9),
    "prioritized": partial(replay, sb3buf.CompressedPrioritizedReplayBuffer),
    "her": partial(replay, sb3buf.CompressedHerReplayBuffer),
    "rollout": rollout,
    "vec recorder": partial(recorder, sb3buf.VecRecorder, DummyVecEnv),
    "vector recorder": partial(recorder, sb3buf.VectorRecorder, SyncVectorEnv),
}
# Episodes are listed again after an add, and HER draws by SB3's own code, which looks at every episode length.
MAKE_A_PASS = "episode", "her"


@pytest.mark.parametrize("kind", STEPS)
def test_an_add_and_a_batch_take_no_more_memory_in_a_larger_buffer(kind):
    peaks = []
    for size in (SMALL, LARGE):
        step = STEPS[kind](size)
        step()  # which may build what later ones keep up
        peaks.append(min(peak_of(step), peak_of(step)))
    assert (peaks[1] - peaks[0] > LARGE / 4) == (kind in MAKE_A_PASS)


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 2), (7, 1), (7, 3), (7, 7), (7, 2**70)])
def test_a_dataset_and_rare_draws_follow_the_list_of_windows(rows, length, monkeypatch):
    monkeypatch.setattr("sb3buf.buffers.samplers._GUESSES", 0)
    random = np.random.default_rng(0)
    buffer = TrajectoryBuffer({"x": 0.0}, 3, rows)
    dataset = buffer.as_dataset(length)
    for count in [0, 1, 1, 2, 1, 6, 1, 7, 8, 1, 20, 1, 1]:
        for _ in range(count):
            buffer.add_batch({"x": random.random(3)}, random.random(3) < 0.15, mask=random.random(3) < [1, 0.8, 0.5])
        expected = buffer.indices(min(length, 8))
        assert len(dataset) == len(expected)
        buffer.end_episodes(random.random(3) < 0.1)
        if not len(expected):
            continue
        assert_same([dataset[at] for at in range(len(dataset))], [buffer.gather(it, length) for it in expected])
        for index in (-1, slice(None), slice(None, None, -3), [[0, -1]], np.uint8(0), expected % 4 == 0):
            assert_same(dataset[index], buffer.gather(expected[index], length))
        for cross in (False, True):
            drawn = draw_windows(buffer.ring, np.random.default_rng(count), rows, length, cross)
            assert_same(drawn, np.random.default_rng(count).choice(list_windows(buffer.ring, length, cross), rows))


def test_the_counts_of_windows_are_neither_pickled_nor_kept_for_every_length():
    buffer = TrajectoryBuffer.from_arrays(np.zeros(SMALL), np.arange(SMALL) > 9, env_axis=False, seed=0)
    dataset = buffer.as_dataset(2)
    assert len(dataset) == 10 and b"WindowCounts" not in pickle.dumps(dataset)
    for length in range(2, 9):
        buffer.sample(9, length)
    assert len(buffer.ring.window_counts) == 4


def test_a_large_example_takes_less_than_its_own_size_and_one_past_the_limit_next_to_nothing():
    def refused(example):
        with pytest.raises(ValueError, match="the limit is"):
            TrajectoryBuffer(example)

    screen = np.broadcast_to(np.uint8(0), (2160, 3840, 3))
    assert peak_of(partial(TrajectoryBuffer, screen)) < screen.size
    assert peak_of(partial(refused, np.broadcast_to(screen, (11, *screen.shape)))) < 1 << 20
    assert peak_of(partial(refused, dict.fromkeys(range(33), screen[..., 0]))) < 1 << 20
    assert TrajectoryBuffer(screen).space.high[-1, -1, -1] == 255
    small = TrajectoryBuffer(screen[0]).space
    assert small == spaces.Box(0, 255, (3840, 3), np.uint8) and small.low.flags.writeable
