"""Recordings from arrays and from other recordings."""

import tracemalloc
from itertools import pairwise

import h5py
import numpy as np
import pytest
from oracle import ACTIONS, assert_same, box, noise

import sb3buf
from sb3buf import TrajectoryBuffer


def arrays(steps, envs, seed=0):
    random = np.random.default_rng(seed)
    observation = {"eye": noise(random, (steps, envs, 24, 24)), "joints": noise(random, (steps, envs, 3), np.float32)}
    return {"done": random.random((steps, envs)) < 0.2, "observation": observation, "tag": random.random((steps, envs))}


def sliced(nest, index):
    return {key: sliced(it, index) for key, it in nest.items()} if isinstance(nest, dict) else nest[index]


def episodes_of(nest):
    """By the first of their tags, which are all different."""
    found = []
    for env, done in enumerate(nest["done"].T):
        cuts = sorted({0, *(np.flatnonzero(done) + 1), len(done)})
        found += [sliced(nest, (slice(start, stop), env)) for start, stop in pairwise(cuts)]
    return found


def assert_episodes(buffer, expected):
    assert_same(*(sorted(it, key=lambda episode: episode["tag"][0]) for it in (buffer.episodes(), expected)))


def write(group, nest):
    for key, it in nest.items():
        write(group.create_group(key), it) if isinstance(it, dict) else group.create_dataset(key, data=it)
    return group


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("sb3buf.storage.inputs._PIECE_BYTES", 10_000)


@pytest.mark.parametrize("source", ["numpy", "h5py"])
def test_arrays_come_back_with_their_episodes(source, tmp_path):
    nest = arrays(43, 2)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        buffer = TrajectoryBuffer.from_arrays(write(file, nest) if source == "h5py" else nest)
    assert (len(buffer), buffer.max_length, buffer.batch_size) == (43, 43, 2)
    assert_same(buffer[:], nest)
    assert_episodes(buffer, episodes_of(nest))


def test_a_lone_env_with_its_ends_apart_and_a_shorter_ring():
    nest = arrays(43, 1)
    flat = sliced(nest, (slice(None), 0))
    given = {"observation": flat["observation"], "tag": flat["tag"].astype(">f8")}
    buffer = TrajectoryBuffer.from_arrays(given, flat["done"], env_axis=False, max_length=7)
    expected = episodes_of(sliced(nest, slice(-7, None)))
    assert_episodes(buffer, [{key: it[key] for key in given} for it in expected])


def test_end_fields_hold_for_arrays_too():
    nest = {"reward": np.zeros(9), "terminals": np.arange(9) % 3 == 2}
    assert TrajectoryBuffer.from_arrays(nest, env_axis=False, end_fields="terminals").count_episodes() == 3
    assert TrajectoryBuffer.from_arrays(nest, env_axis=False).count_episodes() == 3
    assert TrajectoryBuffer.from_arrays(nest, env_axis=False, end_fields=[]).count_episodes() == 1


@pytest.mark.parametrize(
    ("nest", "options", "message"),
    [
        ({"obs": np.zeros((9, 4)), "reward": np.zeros(9)}, {}, r"\['reward'\] has shape \(9,\).*env_axis=False"),
        ({"obs": np.zeros(10), "reward": np.zeros(9)}, {"env_axis": False}, r"same steps.*\(10,\).*\(9,\)"),
        ({"obs": np.zeros((9, 2))}, {"done": np.zeros(9)}, r"done has shape \(9,\), but \(9, 2\)"),
        ({"mission": np.array([["go"]])}, {}, r"arrays\['mission'\] must be an array of numbers.*leave a field out"),
        ({}, {}, "there are none"),
    ],
)
def test_arrays_that_are_no_recording_are_refused(nest, options, message):
    with pytest.raises(ValueError, match=message):
        TrajectoryBuffer.from_arrays(nest, **options)


@pytest.mark.parametrize(("sizes", "envs"), [((2, 2), 2), ((4, 2, 6), 2), ((3, 2), 1)])
def test_joined_recordings_keep_every_episode_apart(sizes, envs):
    nests = [arrays(30 + seed, size, seed) for seed, size in enumerate(sizes)]
    parts = [TrajectoryBuffer.from_arrays(it, max_length=25, compression_method="lz4-block") for it in nests]
    joined = TrajectoryBuffer.join(iter(parts))
    assert (joined.batch_size, len(joined)) == (envs, 25 * sum(sizes) // envs)
    assert_episodes(joined, [it for nest in nests for it in episodes_of(sliced(nest, slice(-25, None)))])
    whole = [episode["tag"][0] for part in parts for episode in part.episodes(whole_only=True)]
    assert sorted(episode["tag"][0] for episode in joined.episodes(whole_only=True)) == sorted(whole)
    assert "lz4" in joined.fields["observation"]["eye"].codec
    assert_same(TrajectoryBuffer.join(parts, max_length=5)[:], sliced(nests[-1], np.s_[-5:, -envs:]))


def test_envs_of_different_lengths_are_joined_whole():
    nest = arrays(30, 2)
    uneven = TrajectoryBuffer(sliced(nest, (0, 0)), 2, 50)
    for time in range(30):
        uneven.add_batch(sliced(nest, time), mask=[True, time < 11])
    expected = episodes_of(sliced(nest, np.s_[:, :1])) + episodes_of(sliced(nest, np.s_[:11, 1:]))
    other = arrays(9, 2, seed=1)
    assert_episodes(TrajectoryBuffer.join([uneven, TrajectoryBuffer.from_arrays(other)]), expected + episodes_of(other))


def test_recordings_that_differ_are_not_joined():
    nest = arrays(5, 1)
    parts = [TrajectoryBuffer.from_arrays(it) for it in (nest, nest | {"tag": nest["tag"].astype(np.float32)})]
    with pytest.raises(ValueError, match=r"recordings 0 and 1 differ .* \['tag'\]"):
        TrajectoryBuffer.join(parts)
    with pytest.raises(ValueError, match="one or more"):
        TrajectoryBuffer.join([])


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["memmap", "h5py"])
def test_every_way_in_takes_a_bounded_share_of_memory(source, tmp_path):
    steps, shape = 400, (200, 200, 3)  # 46 MiB of frames
    with h5py.File(tmp_path / "data.h5", "w") as file:
        if source == "h5py":
            frames = file.create_dataset("frames", (steps, *shape), np.uint8)
        else:  # big-endian, so that anything but a piece at a time would copy it whole
            frames = np.lib.format.open_memmap(tmp_path / "frames.npy", "w+", ">u2", (steps, 100, 200, 3))
        for time in range(steps):
            frames[time, time % 100] = time % 251
        nest = {"obs": frames, "action": np.zeros(steps, int), "reward": np.zeros(steps), "done": np.ones(steps)}
        options = {"env_axis": False, "compression_method": "lz4-block"}
        TrajectoryBuffer.from_arrays(sliced(nest, slice(40)), **options)[:]  # compiles the kernels
        recording, reading = peak_of(lambda: TrajectoryBuffer.from_arrays(nest, **options))
        last = frames[-1].astype(frames.dtype.newbyteorder("="))
    joined, joining = peak_of(lambda: TrajectoryBuffer.join([recording]))
    space = box(last.shape, last.dtype)
    replay = sb3buf.CompressedReplayBuffer(steps, space, ACTIONS, compression_method="lz4-block")
    _, filling = peak_of(lambda: sb3buf.fill_replay(replay, joined))
    resized, resizing = peak_of(lambda: sb3buf.compress(replay, buffer_size=steps - 1))
    assert_same(resized.observations[-1, 0], last)
    assert max(reading, joining, filling, resizing) < 8 << 20
