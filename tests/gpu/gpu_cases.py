"""Batches that are decoded on a device, against stock SB3. test_gpu.py runs these in the simulator, and on a GPU."""

import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import samples
import torch as th
from oracle import (
    ACTIONS,
    assert_same,
    assert_same_epoch,
    assert_same_samples,
    blobs,
    box,
    noise,
    sprites,
    step,
    transition,
)
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Pixels, Reach, transitions

import sb3buf
from sb3buf._kernels.tables import BLOCK, USED
from sb3buf.gpu import _decoder, _runtime, _transfer
from sb3buf.gpu.support import SIMULATED
from sb3buf.storage import ahead
from sb3buf.storage.decoder import HostDecoder

DEVICE = "cpu" if SIMULATED else "cuda"
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # as is the one that gives decoding back to the host
real_sizes = pytest.mark.skipif(SIMULATED, reason="too slow in the simulator")


class _NoWrapping(np.ndarray):
    def __getitem__(self, at):
        assert at >= 0
        return super().__getitem__(at)

    def __setitem__(self, at, value):
        assert at >= 0
        super().__setitem__(at, value)


@pytest.fixture(autouse=True)
def guarded_memory(monkeypatch):
    """In the simulator, a kernel may view only aligned parts of live tensors, and those start as junk."""
    if not SIMULATED:
        return
    live, empty, unguarded = {}, th.empty, _runtime.host_array

    def tracked(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if "device" in kwargs and tensor.numel():
            tensor.view(-1).view(th.uint8).fill_(0xA5)
            live[tensor.data_ptr()] = weakref.ref(tensor), tensor.nbytes
        return tensor

    def guarded(address, count, dtype):
        size = np.dtype(dtype).itemsize
        assert count >= 0 and not address % size
        inside = (
            at <= address and address + count * size <= at + n and it() is not None for at, (it, n) in live.items()
        )
        assert not count or any(inside), "a kernel has left its arrays"
        return unguarded(address, count, dtype).view(_NoWrapping)

    def is_alive(thread):  # the simulator polls this without a pause, which starves its own threads
        time.sleep(1e-5)
        return threading.Thread.is_alive(thread)

    monkeypatch.setattr("numba.cuda.simulator.kernel.BlockThread.is_alive", is_alive)
    monkeypatch.setattr(th, "empty", tracked)
    monkeypatch.setattr(_runtime, "host_array", guarded)


@pytest.fixture
def host_reads(monkeypatch):
    """Grows with each read that the host decodes."""
    reads, decode = [], HostDecoder.decode
    monkeypatch.setattr(HostDecoder, "decode", lambda *args: reads.append(1) or decode(*args))
    return reads


@pytest.fixture
def uploads(monkeypatch):
    """The size of each parcel."""
    sizes, pinned_bytes = [], _transfer.pinned_bytes
    monkeypatch.setattr(_transfer, "pinned_bytes", lambda size, to: sizes.append(size) or pinned_bytes(size, to))
    return sizes


def replays(item, size=12, **options):
    space = box(item.shape, item.dtype)
    ours = sb3buf.CompressedReplayBuffer(size, space, ACTIONS, DEVICE, decode_on="gpu", **options)
    return ours, ReplayBuffer(size, space, ACTIONS, DEVICE)


def play(buffers, items):
    for number in range(len(items) - 1):
        for buffer in buffers:
            buffer.add(*transition(items[number][None], items[number + 1][None], 1, reward=number))
    return buffers


def stacks(frames, depth, axis):
    """As VecFrameStack gives them, starting with blank frames."""
    frames = np.concatenate([np.zeros_like(frames[: depth - 1]), frames])
    return np.array([np.concatenate(frames[t : t + depth], axis) for t in range(len(frames) - depth + 1)])


def assert_decoded_on_device(ours, stock, host_reads, batch_size=6):
    """The first batch is compared with the host's, so it is the same one again that shows who decodes."""
    assert_same_samples(ours, stock, batch_size)
    host_reads.clear()
    assert_same_samples(ours, stock, batch_size)
    assert not host_reads
    assert ours.memory_report().device_bytes


def masks(count, shape=(12, 20)):
    random = np.random.default_rng(0)
    return np.array([blobs(random, shape) for _ in range(count)])


def video(count, shape=(12, 20)):
    return sprites(np.random.default_rng(0), count, shape)


def shaded(count):
    return samples.landscape(count, 18, 13)


def mixed(count):
    """Frames of every kind of record: coded, blank, repeated and raw."""
    frames = masks(count)
    frames[2::5], frames[3::5], frames[1::5] = 0, noise(np.random.default_rng(0), frames.shape[1:]), frames[0]
    return frames


_COLOURS = noise(np.random.default_rng(1), (256, 4))
_PICTURES = {
    "masks": lambda: stacks(masks(14)[:, None], 3, 0),
    "odd sides": lambda: stacks(video(14, (13, 19))[:, None], 2, 0),
    "every kind of record": lambda: stacks(mixed(14)[:, None], 2, 0),
    "channels last": lambda: stacks(video(14)[..., None], 3, -1),
    "newest first": lambda: stacks(video(14)[:, None], 3, 0)[:, ::-1],
    "side by side": lambda: stacks(np.stack([video(14), masks(14)], 1), 2, -1),
    "shaded": lambda: stacks(shaded(14), 2, 0),
    "shaded, channels last": lambda: stacks(np.moveaxis(shaded(14), 1, -1), 2, -1),
    "stacked before the channels": lambda: stacks(np.moveaxis(shaded(14), 1, -1)[:, None], 2, 0),
    "few floats": lambda: stacks(masks(14)[:, None] / np.float32(7), 2, 0),
    "many floats": lambda: shaded(14)[:, :1] + np.arange(14, dtype=np.float32)[:, None, None, None] / 16,
    "uint16": lambda: np.moveaxis(shaded(14), 1, -1)[..., :2] * np.uint16(201),
    "vectors": lambda: stacks(np.repeat(masks(14)[:, 5], 5, axis=1) * -1.5, 2, 0),
}


# Layouts are undone by the same code after any codec, so the simulator is spared most pairs.
_FEWER = {
    "none": ["channels last", "newest first", "side by side", "stacked before the channels", "many floats", "vectors"],
    "edges": ["masks", "odd sides", "every kind of record", "few floats", "vectors"],
    "tiles": ["odd sides", "every kind of record", "channels last", "uint16"],
    "planes": ["masks", "shaded", "shaded, channels last", "many floats", "uint16"],
}


@pytest.mark.parametrize(
    ("picture", "codec"), [(it, codec) for codec, few in _FEWER.items() for it in (few if SIMULATED else _PICTURES)]
)
def test_each_codec_gives_stock_batches(picture, codec, host_reads):
    items = _PICTURES[picture]()
    ours, stock = play(replays(items[0], compression_method=codec), items)
    assert_decoded_on_device(ours, stock, host_reads, 4)


@pytest.mark.parametrize(
    ("items", "pipeline"),
    [
        (stacks(np.moveaxis(_COLOURS[masks(14), :3], -1, 1), 2, 0), "colour table"),
        (stacks(_COLOURS[masks(14)], 2, -1), "colour table"),
        (_COLOURS[masks(14), :3] / np.float32(255), "value table + colour table"),
        (masks(14).astype(np.int64) - 3, "value table"),
        (masks(14, (12, 24)).astype(np.float16), "value table"),
        (masks(14) > 1, ""),
    ],
)
def test_tables_are_undone(items, pipeline, host_reads):
    ours, stock = play(replays(items[0]), items)
    assert ours.observations.codec.startswith(pipeline)
    assert_decoded_on_device(ours, stock, host_reads)


@pytest.mark.parametrize(
    ("items", "words"),
    [(samples.views(14), "channel 3"), (stacks(shaded(14)[:, :, None], 2, 1), "stacks of 2")],
    ids=["groups", "an inner axis"],
)
def test_the_host_decodes_what_no_kernel_can(items, words):
    ours, stock = play(replays(items[0]), items)
    assert words in ours.observations.codec
    assert_same_samples(ours, stock)


def test_a_table_that_grows_is_sent_again(host_reads):
    items = masks(10) * np.repeat(np.float32([1, 1.1]), 5)[:, None, None]
    buffers = play(replays(items[0], compression_method="edges"), items[:5])
    assert_same_samples(*buffers)
    assert_decoded_on_device(*play(buffers, items[4:]), host_reads)


def test_tiles_on_the_second_page_of_a_dictionary(host_reads):
    frames = noise(np.random.default_rng(0), (160, 64, 64))
    frames[:, :8] = frames[0, :8]  # so that each keyframe also names tiles of the first page
    frames[-6:-3, 8:] = frames[1:4, 8:]
    frames[-3:, :, :32] = frames[1:4, :, :32]
    frames[-3:, 32:] = noise(np.random.default_rng(1), (3, 32, 64))
    ours, stock = play(replays(frames[0], 3, compression_method="tiles"), frames)
    assert ours._fields.stores[None].streams.context_bytes > 16 * (32768 + 1000)
    assert_decoded_on_device(ours, stock, host_reads, 2)


@pytest.mark.parametrize(("codec", "frames"), [("tiles", video(4, (68, 132))), ("edges", masks(4, (40, 700)))])
def test_frames_that_outgrow_shared_memory(codec, frames, host_reads):
    assert_decoded_on_device(*play(replays(frames[0], compression_method=codec), frames), host_reads, 1)


@pytest.mark.parametrize("codec", ["none", "tiles", "edges", "planes"])
def test_the_mirror_follows_a_ring_that_wraps(codec):
    items = stacks(masks(211, (12, 16))[:, None], 2, 0)
    ours, stock = buffers = replays(items[0], 40, compression_method=codec)
    for start in range(0, len(items) - 1, 21):
        play(buffers, items[start : start + 22])
        assert_same_samples(ours, stock, 2, seed=start)
        assert 0 < (report := ours.memory_report()).device_bytes <= 1.3 * report.stored


def test_only_new_bytes_are_uploaded_and_once_a_batch(uploads):
    items = noise(np.random.default_rng(0), (42, 16, 64))
    ours, stock = buffers = play(replays(items[0], 64), items[:-1])
    assert_same_samples(ours, stock, 1)
    assert_same_samples(ours, stock, 1)
    play(buffers, items[-2:])
    assert_same_samples(ours, stock, 1)
    first, idle, after_a_step = uploads
    assert first > 41 * 1024 and idle < 512 and 1024 <= after_a_step - idle < 1024 + 256


def test_a_store_too_large_for_one_parcel(monkeypatch, uploads, host_reads):
    monkeypatch.setattr(_transfer, "_LARGEST_PARCEL", 700)
    items = noise(np.random.default_rng(0), (6, 9, 99))
    assert_decoded_on_device(*play(replays(items[0]), items), host_reads)
    assert len(uploads) > 6 and max(uploads) < 1024


def test_a_batch_of_several_pipelines(host_reads):
    random = np.random.default_rng(0)
    items = np.concatenate([masks(43) / np.float32(3), noise(random, (3, 12, 20), np.float32)])
    ours, stock = play(replays(items[0], 7), items)
    assert len(ours._fields.stores[None].pipelines) > 1
    assert_decoded_on_device(ours, stock, host_reads, 12)


def test_auto_leaves_a_library_codec_whose_frames_the_host_goes_on_decoding(host_reads):
    random = np.random.default_rng(0)
    items = np.tile(noise(random, (40, 1, 37)), (1, 9))
    ours, stock = buffers = replays(items[0], 16)
    ours.decode_on = "cpu"
    play(buffers, items[:12])
    before, ours.decode_on = ours.observations.codec, "gpu"
    assert "zstd" in before or "matches" in before
    assert_same_samples(ours, stock)
    assert ours.memory_report().device_bytes == 0
    play(buffers, items[11:18])
    assert ours.observations.codec != before
    for seed in range(2):
        assert_same_samples(ours, stock, 10, seed)
    assert_decoded_on_device(*play(buffers, np.tile(items[17:], (2, 1, 1))), host_reads)


def test_a_library_codec_that_is_asked_for_stays():
    items = masks(6)
    ours, stock = play(replays(items[0], compression_method="zstd"), items)
    assert_same_samples(ours, stock)
    assert (ours.observations.codec, ours.memory_report().device_bytes) == ("zstd3", 0)


@pytest.mark.parametrize("elem_type", [np.uint8, np.float16])
def test_elem_type_is_widened(elem_type):
    items = masks(6).astype(np.float32)
    assert_same_samples(*play(replays(items[0], dtypes=elem_type), items), 3)


def test_a_first_batch_in_inference_mode():
    items = masks(3)
    buffers = play(replays(items[0]), items)
    with th.inference_mode():
        assert_same_samples(*buffers, 1)
    assert_same_samples(*buffers, 1)


def test_slots_that_were_never_written():
    items = stacks(masks(3)[..., None], 2, -1)
    ours, stock = play(replays(items[0]), items)
    ours.pos = stock.pos = 5
    assert_same_samples(ours, stock, 8)


@pytest.mark.parametrize("reopen", ["file", "pickle"])
def test_a_loaded_buffer_goes_on(reopen, tmp_path, host_reads):
    items = stacks(video(12)[:, None], 2, 0)
    ours, stock = play(replays(items[0], compression_method="tiles"), items[:7])
    assert_same_samples(ours, stock, 2)
    sb3buf.save(ours, tmp_path / "buffer")
    ours = sb3buf.load(tmp_path / "buffer") if reopen == "file" else pickle.loads(pickle.dumps(ours))
    assert (ours.decode_on, ours.memory_report().device_bytes) == ("cpu", 0)
    ours.decode_on = "gpu"
    assert_same_samples(ours, stock, 2)
    assert_decoded_on_device(*play((ours, stock), items[6:]), host_reads)
    ours.decode_on = "cpu"
    assert ours.memory_report().device_bytes == 0
    assert_same_samples(ours, stock)


@pytest.mark.parametrize(
    ("codec", "frames"), [("edges", masks(3)), ("tiles", video(3)), ("tiles", video(3, (9, 7))), ("planes", shaded(3))]
)
def test_damaged_records_are_reported_or_read_as_on_the_host(codec, frames):
    ours, _ = play(replays(frames[0], compression_method=codec), frames)
    ours.pos = 3  # a slot that was never written cannot be damaged
    ours.gather([0]), ours.gather([2])  # so that the host compares no more
    store, random, reported = ours._fields.stores[None], np.random.default_rng(0), 0
    blocks = store.streams.blocks
    segment = store.streams.segments[0, store.streams.counts[0] - 1, BLOCK]
    records = blocks.arrays[segment][: blocks.table[segment, USED]]
    whole = records.copy()
    for _ in range(12 if SIMULATED else 500):
        records[:] = whole
        records[random.integers(len(records), size=2)] = random.integers(256, size=2)
        store.device_decoder.forget()
        batch = ours.gather([0, 1])
        batch.rewards.cpu()  # which waits for the kernel
        try:
            ours.gather([2])
        except sb3buf.FormatError:
            reported += 1
            continue
        on_host = ours.next_observations[:2, 0]  # which raises if the device has overlooked something
        if frames.shape[-1] != 7:  # overlapping tiles that disagree are painted in any order
            assert_same(batch.next_observations.cpu().numpy(), on_host)
    assert reported >= 3


def test_a_difference_from_the_host_warns_and_gives_decoding_back(monkeypatch, host_reads):
    items = masks(6)
    ours, stock = play(replays(items[0], compression_method="edges"), items)
    monkeypatch.setitem(_decoder.KERNELS, _decoder.Edges, _decoder.KERNELS[_decoder.Raw])
    with pytest.warns(RuntimeWarning, match="decoded on the host from now on.*differently"):
        assert_same_samples(ours, stock, 2)
    host_reads.clear()
    assert_same_samples(ours, stock, seed=1)
    assert host_reads and ours.memory_report().device_bytes == 0


@pytest.mark.parametrize("failing", ["copy_rows", "decode_frames"])
def test_a_kernel_that_does_not_compile_warns_once_and_the_host_decodes(failing, monkeypatch):
    items, compiled = masks(6), _runtime._compiled
    ours, stock = play(replays(items[0], compression_method="edges"), items)

    def compile_some(kernel, index):
        if kernel.__name__ != failing:
            return compiled(kernel, index)
        with monkeypatch.context() as patch:
            patch.setattr(_runtime.cuda, "jit", lambda *_: np.no_such_function)  # as under too new a NumPy
            return compiled.__wrapped__(kernel, index)

    monkeypatch.setattr(_runtime, "_compiled", compile_some)
    _runtime._function.cache_clear()
    with pytest.warns(RuntimeWarning, match="did not compile.*no_such_function"):
        assert_same_samples(ours, stock, 2)
    assert_same_samples(ours, stock, seed=1)
    assert (ours.decode_on, ours.memory_report().device_bytes) == ("gpu", 0)


def test_no_kernel_runs_on_the_mirror_once_it_is_given_up(monkeypatch):
    frames = masks(9)
    steps = [{"obs": frames[t], "next_obs": frames[t + 1], "time": np.int64(t)} for t in range(8)]
    ours = sb3buf.TrajectoryBuffer(steps[0], 1, 8, seed=0, compression_method="edges", decode_on="gpu")
    for each in steps:
        ours.add(each)
    monkeypatch.setitem(_decoder.KERNELS, _decoder.Edges, _decoder.KERNELS[_decoder.Raw])
    with pytest.warns(RuntimeWarning, match="decoded on the host from now on.*differently") as warned:
        batch = ours.sample(2, 2)
    times = batch["time"].cpu().numpy()
    assert_same([batch["obs"], batch["next_obs"]], [th.from_numpy(frames[times]), th.from_numpy(frames[times + 1])])
    assert len(warned) == 1


def test_frames_take_turns_where_their_scratch_memory_is_scarce(monkeypatch):
    items, blocks, launch = masks(8), [], _decoder.launch
    ours, stock = play(replays(items[0], compression_method="edges"), items)
    monkeypatch.setattr(_decoder, "_SCRATCH_BYTES", 1)
    monkeypatch.setattr(_decoder, "launch", lambda *args: blocks.append(args[2]) or launch(*args))
    assert_same_samples(ours, stock, 3)
    assert set(blocks) == {1}


def test_a_key_that_starts_blank_is_compressed():
    items = np.zeros((100, 40, 40), np.uint8)
    items[-1] = masks(1, (40, 40))[0]
    ours, _ = play(replays(items[0], 400), items)
    assert "none" not in ours.memory_report().codec


def test_running_out_of_device_memory_loses_nothing(monkeypatch):
    items = video(60)
    ours, stock = buffers = play(replays(items[0], 64, compression_method="tiles"), items[:3])
    assert_same_samples(ours, stock, 1)
    empty, room = th.empty, 0

    def scarce(*args, **kwargs):
        nonlocal room
        if not (room := room - 1):
            raise th.OutOfMemoryError("CUDA out of memory")
        return empty(*args, **kwargs)

    monkeypatch.setattr(th, "empty", scarce)
    for failing in range(1, 9):
        play(buffers, items[2 + 7 * (failing - 1) :][:8])
        room = failing
        with pytest.raises(th.OutOfMemoryError):
            ours.sample(1)
        assert_same_samples(ours, stock, 2, failing)


def test_n_steps_and_rewards_that_are_normalised(host_reads):
    env = VecNormalize(DummyVecEnv([lambda: Pixels((12, 16, 1))] * 2), norm_obs=False)
    arguments = 20, env.observation_space, ACTIONS, DEVICE, 2
    ours = sb3buf.CompressedReplayBuffer(*arguments, n_steps=3, gamma=0.9, decode_on="gpu")
    stock = NStepReplayBuffer(*arguments, n_steps=3, gamma=0.9)
    for added in transitions(env, 14):
        ours.add(*added), stock.add(*added)
    assert_same_samples(ours, stock, 6, env=env)
    host_reads.clear()
    assert_same_samples(ours, stock, 6, env=env)
    assert not host_reads
    env = VecNormalize(env.venv)
    env.reset()
    assert_same_samples(ours, stock, 6, env=env)


@pytest.mark.parametrize("hindsight", [False, True])
def test_keys_that_are_not_normalised_stay_on_the_device(hindsight, host_reads):
    toy, key = (Reach(shape=(12, 16, 1)), "desired_goal") if hindsight else (Pixels((12, 16, 1), keyed=True), "vector")
    env = VecNormalize(DummyVecEnv([lambda: toy]), norm_obs_keys=[key])
    arguments = 40, env.observation_space, env.action_space, *[env] * hindsight, DEVICE
    ours = (sb3buf.CompressedHerReplayBuffer if hindsight else sb3buf.CompressedReplayBuffer)(
        *arguments, decode_on="gpu"
    )
    stock = (HerReplayBuffer if hindsight else DictReplayBuffer)(*arguments)
    env.reset()
    for added in transitions(env.venv, 25):
        ours.add(*added), stock.add(*added)
    assert_same_samples(ours, stock, 6, env=env)
    host_reads.clear()
    assert_same_samples(ours, stock, 6, env=env)
    assert not host_reads


def test_priorities_and_chosen_indices(host_reads):
    items = masks(8)
    ours = sb3buf.CompressedPrioritizedReplayBuffer(8, box(items.shape[1:]), ACTIONS, DEVICE, decode_on="gpu")
    play([ours], items)
    ours.sample(3)
    host_reads.clear()
    batch = ours.sample(3)
    assert_same(batch.observations, th.from_numpy(items[batch.indices]))
    assert_same(ours.gather([6, 0]).next_observations, th.from_numpy(items[[7, 1]]))
    assert ours.gather([]).observations.shape == (0, *items.shape[1:])
    assert not host_reads and batch.weights.device == batch.observations.device


def test_hindsight(host_reads):
    env = DummyVecEnv([lambda: Reach(shape=(12, 16, 1))] * 2)
    arguments = 40, env.observation_space, env.action_space, env, DEVICE, 2
    ours, stock = sb3buf.CompressedHerReplayBuffer(*arguments, decode_on="gpu"), HerReplayBuffer(*arguments)
    for added in transitions(env, 25):
        ours.add(*added), stock.add(*added)
    assert_decoded_on_device(ours, stock, host_reads)


@pytest.mark.parametrize("method", ["_get_real_samples", "_get_virtual_samples", "_normalize_obs"])
def test_a_user_s_hindsight_class_sees_the_frames(method):
    def inverted(self, *args):
        result = getattr(super(Mine, self), method)(*args)
        observations = getattr(result, "observations", result)
        observations["observation"] = 255 - observations["observation"]
        return result

    Mine = type("Mine", (HerReplayBuffer,), {method: inverted})
    Both = type("Both", (sb3buf.CompressedHerReplayBuffer, Mine), {})
    env = DummyVecEnv([lambda: Reach(shape=(12, 16, 1))] * 2)
    arguments = 40, env.observation_space, env.action_space, env, DEVICE, 2
    ours, stock = Both(*arguments, decode_on="gpu"), Mine(*arguments)
    for added in transitions(env, 25):
        ours.add(*added), stock.add(*added)
    assert_same_samples(ours, stock, 6)


def test_rollouts_over_resets_and_a_change_of_size(host_reads):
    items = np.stack([masks(10), video(10)], 1)
    arguments = 5, box(items.shape[2:]), ACTIONS, DEVICE
    ours = sb3buf.CompressedRolloutBuffer(*arguments, n_envs=2, compression_method="edges", decode_on="gpu")
    stock = RolloutBuffer(*arguments, n_envs=2)
    for rows in (items[:5], items[5:], items[2:5]):
        for buffer in (ours, stock):
            buffer.buffer_size = len(rows)
            buffer.reset()
            for row in rows:
                buffer.add(*step(row, 2))
        assert_same_epoch(ours, stock, 4)
        host_reads.clear()
        assert_same_epoch(ours, stock, None)
        assert not host_reads and ours.memory_report().device_bytes


def test_trajectories_are_sampled_as_tensors(host_reads):
    frames = masks(9)
    steps = [{"obs": frames[t], "next_obs": frames[t + 1], "time": np.int64(t)} for t in range(8)]
    ours = sb3buf.TrajectoryBuffer(steps[0], 1, 6, seed=0, compression_method="edges", decode_on="gpu")
    for each in steps:
        ours.add(each)
    ours.sample(2, 3)
    host_reads.clear()
    batch = ours.sample(2, 3)
    assert not host_reads and {it.device.type for it in batch.values()} == {DEVICE}
    times = batch["time"].cpu().numpy()
    assert times.shape == (2, 3) and (np.diff(times) == 1).all()
    assert_same([batch["obs"], batch["next_obs"]], [th.from_numpy(frames[times]), th.from_numpy(frames[times + 1])])
    batch = ours.sample(2, offsets={"obs": [0, 9], "time": [0]})
    assert not host_reads and {it.device.type for it in batch.values()} == {DEVICE}
    assert_same(batch["obs"], th.from_numpy(frames[[[int(it), 7] for it in batch["time"]]]))
    assert_same(batch["obs_is_pad"], th.tensor([[False, True]] * 2))
    assert_same(ours[:, 0]["obs"], frames[2:8])
    batch, info = ours.sample(2, 2, cross_episodes=True, return_info=True)
    ours.update(info["indices"], {"obs": th.ones_like(batch["obs"]) * 9})
    batch, later = ours.sample(1, 6, return_info=True)
    written = np.isin(later["indices"], info["indices"])[..., None, None]
    assert_same(batch["obs"], th.from_numpy(np.where(written, np.uint8(9), frames[2:8])))
    assert 0 < (report := ours.memory_report()).device_bytes <= 1.3 * report.stored


def _models():
    from sb3_contrib import MaskablePPO, RecurrentPPO

    on_policy, off_policy = {"n_steps": 8, "batch_size": 4, "n_epochs": 1}, {"learning_starts": 10, "batch_size": 4}
    small = {"shape": (12, 16, 1), "dtype": np.float32}
    hindsight = {"buffer_size": 30, "train_freq": 3, "replay_buffer_class": HerReplayBuffer, **off_policy}
    return {
        "DQN": (DQN, "MlpPolicy", lambda: Pixels(**small), {"buffer_size": 12, **off_policy}),
        "HER": (SAC, "MultiInputPolicy", lambda: Reach(continuous=True, **small), hindsight),
        "PPO": (PPO, "MultiInputPolicy", lambda: Pixels(keyed=True, **small), on_policy),
        "MaskablePPO": (MaskablePPO, "MlpPolicy", lambda: Pixels(**small), on_policy),
        "RecurrentPPO": (RecurrentPPO, "MlpLstmPolicy", lambda: Pixels(longest=3, **small), on_policy),
        "keyed RecurrentPPO": (RecurrentPPO, "MultiInputLstmPolicy", lambda: Pixels(keyed=True, **small), on_policy),
    }


@pytest.mark.parametrize(
    ("name", "route"), [*((it, "compress") for it in _models()), ("DQN", "compressed"), ("PPO", "compressed")]
)
def test_training_ends_on_the_same_weights(name, route):
    algorithm, policy, env, settings = _models()[name]
    settings = {**settings, "seed": 0, "device": DEVICE, "policy_kwargs": {"net_arch": [4]}}
    stock = algorithm(policy, env(), **settings).learn(16)
    if route == "compress":
        ours = sb3buf.compress(algorithm(policy, env(), **settings), decode_on="gpu").learn(16)
    else:
        ours = sb3buf.compressed(algorithm, decode_on="gpu")(policy, env(), **settings).learn(16)
    assert_same(dict(ours.policy.state_dict()), dict(stock.policy.state_dict()))
    assert (getattr(ours, "replay_buffer", None) or ours.rollout_buffer).memory_report().device_bytes


def test_prioritized_dqn_learns_as_it_does_on_the_host():
    settings = {"buffer_size": 12, "learning_starts": 8, "batch_size": 3, "seed": 0, "device": DEVICE}
    host, ours = (
        sb3buf.PrioritizedDQN("MlpPolicy", Pixels((12, 16, 1)), decode_on=it, **settings).learn(16)
        for it in ("cpu", "gpu")
    )
    assert_same(dict(ours.policy.state_dict()), dict(host.policy.state_dict()))
    assert ours.replay_buffer.memory_report().device_bytes


def test_a_model_keeps_the_option_when_it_loads_a_replay_buffer(tmp_path):
    model = sb3buf.compressed(DQN, decode_on="gpu")("MlpPolicy", Pixels(), buffer_size=12, device=DEVICE).learn(8)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    model.replay_buffer.sample(1)
    assert model.replay_buffer.memory_report().device_bytes


@real_sizes
@pytest.mark.parametrize("codec", ["auto", "none", "tiles", "edges", "planes"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: stacks(video(900, (84, 84))[:, None], 4, 0),
        lambda: stacks(samples.landscape(300, 84, 84), 3, 0),
        lambda: stacks(_COLOURS[video(200, (210, 160)), :3], 2, -1),
        lambda: masks(300, (120, 160))[:, None] / np.float32(9),
    ],
    ids=["atari", "drq", "screens", "float masks"],
)
def test_real_sizes(make, codec, host_reads):
    items = make()
    ours, stock = buffers = replays(items[0], len(items) // 2, compression_method=codec)
    for start in range(0, len(items) - 1, 50):
        assert_same_samples(*play(buffers, items[start : start + 51]), 32, start)
    assert_decoded_on_device(ours, stock, host_reads, 1024)
    assert (report := ours.memory_report()).device_bytes <= 1.3 * report.stored


@real_sizes
@pytest.mark.parametrize("codec", ["tiles", "zstd"])
def test_sampling_never_waits_even_across_streams(codec):
    items = stacks(video(200, (84, 84))[:, None], 4, 0)
    ours, _ = play(replays(items[0], 256, compression_method=codec), items[:100])
    ours.sample(256)
    streams, batches = [th.cuda.current_stream(), th.cuda.Stream()], []
    th.cuda.set_sync_debug_mode("error")
    try:
        for number in range(99, 199):
            play([ours], items[number : number + 2])
            with th.cuda.stream(streams[number % 2]):
                th.cuda._sleep(1 << 22)  # so that the host is far ahead, and would reuse memory too soon
                batches.append(ours.gather([number, number // 2]).next_observations)
    finally:
        th.cuda.set_sync_debug_mode("default")
    th.cuda.synchronize()
    assert_same(batches, [th.from_numpy(items[[it + 1, it // 2 + 1]]) for it in range(99, 199)])


@real_sizes
def test_batches_follow_the_device_and_memory_is_given_back():
    items = masks(20)
    ours, stock = play(replays(items[0]), items)
    gc.collect()
    before = th.cuda.memory_allocated()
    for device in [*(f"cuda:{it}" for it in range(th.cuda.device_count())), "cpu", "cuda:0"]:
        ours.device = th.device(device)
        assert ours.sample(4).observations.device == ours.device
        assert_same_samples(ours, stock)
    ours.decode_on = "cpu"
    gc.collect()
    assert th.cuda.memory_allocated() == before


@real_sizes
def test_a_thread_that_has_never_used_the_device_samples():
    items = masks(20)
    buffers = play(replays(items[0]), items)
    for seed in range(2):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_same_samples, *buffers, seed=seed).result()
    assert buffers[0].memory_report().device_bytes


@real_sizes
@pytest.mark.parametrize("decode_on", ["cpu", "gpu"])
@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_cnn_ends_on_the_same_weights_by_either_route(algorithm, default_device, decode_on, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(ahead, "_left_a_core", lambda *_: True)
    settings = {"n_steps": 512, "batch_size": 256} if algorithm is PPO else {"buffer_size": 200, "learning_starts": 50}
    models = []
    with th.device(default_device):
        for kind in (algorithm, sb3buf.compressed(algorithm, decode_on=decode_on)):
            model = kind("CnnPolicy", Pixels((84, 84, 1)), seed=0, device=DEVICE, **settings)
            models.append(model.learn(300))
    assert_same(*(dict(model.policy.state_dict()) for model in models))
