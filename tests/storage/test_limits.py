import pickle
import tracemalloc
from contextlib import suppress

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from oracle import ACTIONS, assert_same, assert_same_slots, box, needs_posix, noise, run_python, sprites, transition
from simulation.own_codec import Album
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Pixels

import sb3buf
from sb3buf import envs
from sb3buf.codecs import registry
from sb3buf.storage import budget

SPACE = spaces.Dict(busy=box((1, 40, 40)), calm=box((1, 40, 40)), vector=box((3,), np.float32))


def steps(count):
    random = np.random.default_rng(0)
    calm = sprites(random, 2 * count + 2, (40, 40)).reshape(-1, 2, 1, 40, 40)
    rows = [{"busy": noise(random, it.shape), "calm": it, "vector": np.ones((2, 3), np.float32)} for it in calm]
    return [transition(rows[at], rows[at + 1], 2, reward=at) for at in range(count)]


@pytest.mark.parametrize("limit", [90_000, 131_000, 400_000, 777_777])
def test_max_bytes_raises_before_it_is_crossed_and_the_buffer_stays_whole(limit, tmp_path):
    ours = sb3buf.CompressedReplayBuffer(600, SPACE, ACTIONS, "cpu", 2, max_bytes=limit)
    stock, remaining = DictReplayBuffer(600, SPACE, ACTIONS, "cpu", 2), steps(300)
    with pytest.raises(sb3buf.MemoryLimitError, match=f"max_bytes={limit:,}"):
        while True:
            ours.add(*remaining[0])
            stock.add(*remaining.pop(0))
            assert ours.observation_nbytes <= limit
    assert 0.6 * limit < ours.observation_nbytes <= limit
    sb3buf.save(ours, tmp_path / "file")
    loaded = sb3buf.load(tmp_path / "file")
    assert loaded.max_bytes == limit
    for buffer in (ours, loaded):
        assert_same_slots(buffer, stock)
        buffer.max_bytes = None
    for arguments in remaining:
        for buffer in (ours, loaded, stock):
            buffer.add(*arguments)
    assert_same_slots(ours, stock)
    assert_same_slots(loaded, stock)


@pytest.mark.parametrize("method", ["tiles", "planes", "matches"])
def test_a_growing_dictionary_stays_within_the_limit(method):
    def fill(limit):
        array = sb3buf.CompressedArray(dense.shape, compression_method=method, max_bytes=limit)
        with suppress(sb3buf.MemoryLimitError):
            for row, items in enumerate(dense):
                array[row] = items
                yield array.nbytes
        yield array.nbytes

    dense = np.repeat(noise(np.random.default_rng(0), (6, 1, 1, 64, 64)) // 16, 30, axis=0)  # six scenes
    dense[:, 0, 0, 0, 0] = np.arange(len(dense))
    sizes = np.array(list(fill(None)))
    leaps = np.flatnonzero(np.diff(sizes) > 2000)
    assert len(leaps) >= 3
    for limit in [*sizes[leaps], *sizes[leaps + 1] - 1]:
        assert max(fill(limit)) <= limit


def test_a_users_context_stays_within_every_limit(monkeypatch):
    """Its encoder claims only the context's own bytes, and a refused write has little else to free."""
    monkeypatch.setitem(registry._CLASSES, "album", Album)
    frames = noise(np.random.default_rng(0), (12, 1, 4, 4))
    unlimited = sb3buf.CompressedArray(frames.shape, compression_method="album")
    least = unlimited.nbytes
    unlimited[:] = frames
    for limit in range(least, unlimited.nbytes, 16):
        array = sb3buf.CompressedArray(frames.shape, compression_method="album", max_bytes=limit)
        for row, items in enumerate(frames):
            with suppress(sb3buf.MemoryLimitError):
                array[row] = items
            assert array.nbytes <= limit


def test_frames_that_no_slot_needs_are_freed_before_a_write_is_refused():
    frames = noise(np.random.default_rng(0), (300, 1, 64, 64))
    array = sb3buf.CompressedArray((100_000, 1, 64, 64), compression_method="none", max_bytes=800_000)
    for frame in frames:
        array[0] = frame
    assert_same(array[0], frames[-1])


def test_a_ring_that_fits_its_limit_goes_round_for_good():
    frames = noise(np.random.default_rng(0), (900, 1, 90, 90))
    array = sb3buf.CompressedArray((100, 1, 90, 90), max_bytes=int(1.15 * 100 * 8100))
    for number, frame in enumerate(frames):
        array[number % 100] = frame
    assert_same(pickle.loads(pickle.dumps(array))[:], frames[-100:])


def test_a_limit_too_small_for_the_index_or_not_a_size_is_refused_at_once():
    with pytest.raises(sb3buf.MemoryLimitError):
        sb3buf.CompressedReplayBuffer(10**6, SPACE, ACTIONS, max_bytes=10**6)
    for limit in ("1GB", True, 0, 1e6 + 0.5):
        with pytest.raises(ValueError, match="max_bytes must be"):
            sb3buf.CompressedArray((5, 1, 9), max_bytes=limit)


def test_plain_arrays_may_take_the_whole_limit_and_not_a_byte_more():
    arguments, needed = (100, box((3,), np.float32), ACTIONS), 2 * 100 * 3 * 4
    assert sb3buf.CompressedReplayBuffer(*arguments, max_bytes=needed).observation_nbytes == needed
    with pytest.raises(sb3buf.MemoryLimitError):
        sb3buf.CompressedReplayBuffer(*arguments, max_bytes=needed - 1)


def test_a_first_step_that_cannot_fit_is_refused_before_it_is_copied():
    items = np.ones((512, 200, 200), np.uint8)
    array = sb3buf.CompressedArray((100, *items.shape), compression_method="zstd", max_bytes=1 << 20)
    sb3buf.CompressedArray.from_array(items[:2, None], compression_method="zstd")  # loads the kernels
    tracemalloc.start()
    try:
        with pytest.raises(sb3buf.MemoryLimitError):
            array[0] = items
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < items.nbytes / 2


def test_references_do_not_widen_past_the_limit():
    array = sb3buf.CompressedArray((100_000, 1, 9), max_bytes=600_000)  # 4 bytes a slot, and then 8
    array[0] = 1
    array.store.streams.heads[:] = 2**32 - 1000
    with pytest.raises(sb3buf.MemoryLimitError):
        for row in range(100):
            array[row] = 1
    assert array.nbytes <= 600_000


def test_growth_that_would_outrun_memory_warns_early_and_once(monkeypatch, recwarn):
    for available, expected in [(8 << 30, 0), (1 << 30, 1)]:  # a million noisy frames take 1.5 GiB
        monkeypatch.setattr(budget, "available_memory", lambda available=available: available)
        buffer = sb3buf.CompressedReplayBuffer(10**6, SPACE, ACTIONS, "cpu", 2)
        for number, arguments in enumerate(steps(300)):
            buffer.add(*arguments)
            assert number < 64 or len(recwarn) == expected
    assert "needs 1.5" in str(recwarn[0].message) and "1 GiB of memory is available" in str(recwarn[0].message)


def test_growth_that_max_bytes_will_stop_in_time_does_not_warn(monkeypatch, recwarn):
    monkeypatch.setattr(budget, "available_memory", lambda: 1 << 30)
    buffer = sb3buf.CompressedReplayBuffer(10**6, SPACE, ACTIONS, "cpu", 2, max_bytes=1 << 29)
    for arguments in steps(130):
        buffer.add(*arguments)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "anon 400\ninactive_file 100",
            },
        ),
        ("3:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 400}),
    ],
)
def test_available_memory_obeys_cgroups(membership, files, tmp_path, monkeypatch):
    machine = psutil.virtual_memory()._replace(available=7000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    assert budget.available_memory(tmp_path) == 7000
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert budget.available_memory(tmp_path) == 500


@pytest.mark.slow
def test_the_estimate_is_within_a_factor_of_two_on_real_atari():
    estimate, played = (
        sb3buf.estimate("BreakoutNoFrameskip-v4", 4000, transitions=1000),
        envs.workload("Breakout", 1000),
    )
    buffer = sb3buf.CompressedReplayBuffer(4000, played.observation_space, played.action_space, "cpu", 4)
    for arguments in played:
        buffer.add(*arguments)
    assert 0.5 < estimate.expected / buffer.observation_nbytes < 2
    assert estimate.uncompressed == 4000 * 56_448 and estimate.fits and "stacks of 4" in str(estimate)


def test_estimates_for_other_envs():
    assert sb3buf.estimate(gym.make("CartPole-v1"), 10**6, transitions=100).expected == 32 * 10**6
    masks = sb3buf.estimate("sb3buf/basic-v0", 10**10, rollout=True, transitions=100)
    assert masks.uncompressed == 36_864 * 10**10 > 100 * masks.expected and "does not fit" in str(masks)
    with pytest.raises(ValueError, match="unknown env 'Nothing-v0'"):
        sb3buf.estimate("Nothing-v0", 10)


def test_the_estimate_sees_through_vec_normalize_and_leaves_its_statistics():
    env = VecNormalize(DummyVecEnv([lambda: Pixels(dtype=np.float32)] * 2))
    assert (
        sb3buf.estimate(env, 10**5, transitions=200).expected
        == sb3buf.estimate(env.venv, 10**5, transitions=200).expected
    )
    assert env.obs_rms.count < 1 and env.training and env.norm_obs


def test_plain_arrays_that_cannot_fit_warn_at_once(monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda: 10**8)
    with pytest.warns(RuntimeWarning, match="needs 130 MiB more"):
        sb3buf.CompressedReplayBuffer(10**6, box((17,), np.float32), ACTIONS)


@pytest.mark.slow
@needs_posix
def test_a_million_slots_are_built_and_loaded_without_a_raw_size_allocation(tmp_path):
    script = """
        import pickle, resource, sys, numpy as np, psutil, sb3buf
        from gymnasium import spaces
        from oracle import ACTIONS, box, step, transition

        classes = sb3buf.CompressedReplayBuffer, sb3buf.CompressedRolloutBuffer
        limit = psutil.Process().memory_info().vms + 4 * 10**9
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        image, frames = box((4, 84, 84)), np.ones((1, 4, 84, 84), np.uint8)
        for space, obs in [(image, frames), (spaces.Dict(image=image), {"image": frames})]:
            replay, rollout = (cls(10**6, space, ACTIONS, "cpu") for cls in classes)
            rollout.reset()
            rollout.add(*step(obs, 1))
            replay.add(*transition(obs, obs, 1))
            sb3buf.save(replay, sys.argv[1])
            for loaded in (sb3buf.load(sys.argv[1]), pickle.loads(pickle.dumps(replay))):
                print(loaded.buffer_size, len(loaded.sample(3).rewards))
    """
    assert run_python(script, tmp_path / "file").split() == ["1000000", "3"] * 4


@pytest.mark.slow
def test_reported_bytes_agree_with_resident_memory():
    script = """
        import numpy as np, sb3buf
        from oracle import noise
        from sb3buf.lab._trace import resident_bytes

        def fill(rows, laps):
            array, random = sb3buf.CompressedArray((rows, 4, 144, 256)), np.random.default_rng(0)
            frames = np.zeros((4, 144, 256), np.uint8)
            for row in range(laps * rows):
                frames[:, :24] = noise(random, (4, 24, 256))
                array[row % rows] = frames
            return array

        fill(70, 1)
        before = resident_bytes()
        array = fill(3000, 2)
        print((resident_bytes() - before) / array.nbytes)
    """
    assert 0.85 < float(run_python(script)) < 1.25


@pytest.mark.parametrize("edit", ["a[:] = x[::-1]", "a += 1", "a[:, :, 0, 0] = 0", "a[::2] = x[1::2]"])
@pytest.mark.parametrize("method", ["auto", "tiles"])
def test_overwriting_many_rows_needs_no_room_for_the_old_ones(edit, method):
    values = noise(np.random.default_rng(0), (600, 2, 32, 32))
    array, expected = sb3buf.CompressedArray.from_array(values, compression_method=method), values.copy()
    array.max_bytes = int((1.7 if "::2" in edit or method == "tiles" else 1.2) * array.nbytes)
    for each in (array, expected):
        exec(edit, {"a": each, "x": values})
    assert_same(array[:], expected)
    assert array.nbytes <= array.max_bytes
