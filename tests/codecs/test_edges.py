"""The shortcuts of the edges kernels, such as painting beyond each run, must never show."""

import numpy as np
import pytest
import reference
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3buf import CompressedReplayBuffer, codecs


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize(("height", "width"), [(9, 7), (28, 28), (9, 32), (9, 33), (12, 84), (5, 700)])
def test_frames_leave_their_neighbours_in_a_batch_alone(stack, height, width):
    random, space = np.random.default_rng(0), spaces.Box(0, 255, (stack, height, width), np.uint8)
    frames = np.empty((40 + stack, height, width), np.uint8)
    for number, frame in enumerate(frames):
        frame[:] = number
        frame[random.integers(height) :, random.integers(width) :] = 100 + number
    stock = ReplayBuffer(40, space, spaces.Discrete(2), "cpu")
    ours = CompressedReplayBuffer(40, space, spaces.Discrete(2), "cpu", compression_method="edges")
    for step in range(40):
        obs, next_obs = (frames[None, first : first + stack] for first in (step, step + 1))
        for buffer in (stock, ours):
            buffer.add(obs, next_obs, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert ours.memory_report().codec.startswith("edges")
    for size in (1, 64):
        batches = []
        for buffer in (stock, ours):
            np.random.seed(size)
            batches.append(buffer.sample(size))
        assert batches[1].observations.equal(batches[0].observations)
        assert batches[1].next_observations.equal(batches[0].next_observations)


@pytest.mark.parametrize("width", [1, 32, 33])
@pytest.mark.parametrize("repeats", [61, 62, 63, 124, 255, 256, 700])
def test_long_stretches_of_equal_rows_come_back(width, repeats):
    frame = np.repeat(np.array([3, 5, 0, 5], np.uint8), [1, repeats, repeats + 1, 2])[:, None].repeat(width, 1)
    data = codecs.get("edges").encode(frame)
    assert np.array_equal(reference.edges_decode(data[5:], *frame.shape), frame)
