"""A memory report counts every field once, and only what holds data."""

import pickle

import numpy as np
import pytest
from oracle import assert_same, noise

import sb3buf

FRAME = (32, 32)


def test_keys_that_print_alike_are_both_counted():
    random = np.random.default_rng(0)
    buffer = sb3buf.TrajectoryBuffer({"a": {"b": np.zeros(FRAME, np.uint8)}, "a/b": np.zeros((64, 64), np.uint8)}, 1, 9)
    for _ in range(5):
        buffer.add({"a": {"b": noise(random, FRAME)}, "a/b": noise(random, (64, 64))})
    report = buffer.memory_report()
    assert sorted(it.uncompressed for it in report.keys.values()) == [5 * 32 * 32, 5 * 64 * 64]
    assert report.stored > report.uncompressed == 5 * (32 * 32 + 64 * 64)


@pytest.mark.parametrize("step", [{"a": {"b": True}, "a/b": False}, {"a": {"b": False}, "a/b": True}])
def test_either_of_two_flags_that_print_alike_ends_an_episode(step):
    buffer = sb3buf.TrajectoryBuffer(step, 1, 9, end_fields="a/b")
    for _ in range(3):
        buffer.add(step)
    assert buffer.count_episodes() == 3


def test_a_terminal_observation_is_data_only_where_an_episode_ends():
    random, blank = np.random.default_rng(0), np.zeros(FRAME, np.uint8)
    buffer = sb3buf.TrajectoryBuffer({"observation": blank, "terminal_observation": blank, "terminated": False}, 1, 200)
    for number in range(230):  # the ends of the first 30 steps are overwritten
        ends = number % 25 == 24
        last = noise(random, FRAME) if ends else blank
        buffer.add({"observation": noise(random, FRAME), "terminal_observation": last, "terminated": ends})
    report = buffer.memory_report()
    assert report.keys["terminal_observation"].uncompressed == 8 * blank.nbytes
    assert report.ratio < 1, "noise does not shrink"


def test_a_copy_is_no_larger_where_several_pipelines_share_a_value_table():
    random, buffer = np.random.default_rng(0), sb3buf.TrajectoryBuffer(np.zeros((24, 24), np.float32), 1, 1000)
    blocks = [np.kron(random.integers(4, size=(2, 2)), np.ones((12, 12))) for _ in range(80)]
    specks = [random.integers(values, size=(24, 24)) for values in [4] * 120 + [250] * 200]
    frames = np.array(blocks + specks, np.float32)
    for frame in frames:
        buffer.add(frame)
    buffer.max_bytes = buffer.memory_report().stored
    twin = pickle.loads(pickle.dumps(buffer))
    assert twin.memory_report().stored <= twin.max_bytes == buffer.max_bytes
    assert_same(twin.episode(0), frames)
