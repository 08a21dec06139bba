import copy
import gc
import pickle
import weakref

import gymnasium as gym
import numpy as np
import pytest
import reference
import torch as th
from gymnasium import spaces
from oracle import ACTIONS, assert_same, assert_same_samples, assert_same_slots, box, noise, sprites, transition
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage
from toys import Pixels, transitions

import sb3buf
from sb3buf import CompressedReplayBuffer, envs
from sb3buf.storage import _threads, decoder

FRAME = box((1, 30, 30))


def pair(space, size, n_envs=1, stock_class=None, ours_only=(), **shared):
    stock_class = stock_class or (DictReplayBuffer if isinstance(space, spaces.Dict) else ReplayBuffer)
    ours = CompressedReplayBuffer(size, space, ACTIONS, "cpu", n_envs, **shared, **dict(ours_only))
    return ours, stock_class(size, space, ACTIONS, "cpu", n_envs, **shared)


def feed(buffers, steps):
    for arguments in steps:
        for buffer in buffers:
            buffer.add(*copy.deepcopy(arguments))


def counter(number, n_envs=1):
    return (np.full((n_envs, 1, 30, 30), number) + 50 * np.arange(n_envs).reshape(-1, 1, 1, 1)).astype(np.uint8)


def test_a_time_limit_keeps_the_terminal_frame_and_is_not_done():
    ours, _ = pair(FRAME, 8)
    feed([ours], [transition(counter(6), counter(7), 1, True, True), transition(counter(100), counter(101), 1)])
    batch = ours._get_samples(np.array([0, 1]))
    assert batch.next_observations[:, 0, 0, 0].tolist() == [7, 101] and not batch.dones.any()


@pytest.mark.parametrize(("size", "n_envs", "holds"), [(3, 1, 3), (10, 3, 9), (1, 2, 2)])
def test_every_slot_is_exact_after_each_add_over_two_laps(size, n_envs, holds):
    buffers = pair(FRAME, size, n_envs)
    for number in range(2 * size + 1):
        feed(buffers, [transition(counter(number, n_envs), counter(number + 1, n_envs), n_envs, reward=number)])
        assert_same_slots(*buffers)
        assert_same_samples(*buffers)
    assert buffers[0].size() * n_envs == holds


def gym_stack(padding):
    return lambda make: DummyVecEnv([lambda: gym.wrappers.FrameStackObservation(make(), 4, padding_type=padding)] * 2)


STACKS = {
    "VecFrameStack": lambda make: VecFrameStack(DummyVecEnv([make] * 2), 4),
    "channels first": lambda make: VecFrameStack(VecTransposeImage(DummyVecEnv([make] * 2)), 4),
    "transposed after": lambda make: VecTransposeImage(VecFrameStack(DummyVecEnv([make] * 2), 4)),
    "Gymnasium, zeros": gym_stack("zero"),
    "Gymnasium, repeats": gym_stack("reset"),
}


@pytest.mark.parametrize("longest", [1, 9])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("stacking", STACKS)
def test_each_frame_of_a_stack_is_stored_once(stacking, channels, longest):
    env = STACKS[stacking](lambda: Pixels(shape=(20, 20, channels), longest=longest, noisy=True))
    steps = list(transitions(env, 150))
    buffers = pair(env.observation_space, 300, 2)
    feed(buffers, steps)
    assert_same_slots(*buffers)
    assert_same_samples(*buffers, batch_size=100)
    distinct = 2 + sum(2 + done.sum() for *_, done, _ in steps) - steps[-1][4].sum()
    assert reference.records_with_bytes(buffers[0].__getstate__()["fields"]["arrays"][0]) == distinct


@pytest.mark.parametrize("changed", range(3))
def test_stacks_that_overlap_in_all_but_one_frame_share_nothing_wrongly(changed):
    film, buffers = noise(np.random.default_rng(0), (1, 20, 30, 30)), pair(box((4, 30, 30)), 20)
    steps = [transition(film[:, time : time + 4], film[:, time + 1 : time + 5].copy(), 1) for time in range(16)]
    steps[-1][1][0, changed, 15, 15] ^= 1
    feed(buffers, steps)
    assert buffers[0].memory_report().codec.endswith("stacks of 4")
    assert_same_slots(*buffers)


def test_columns_that_are_read_from_different_envs_share_nothing():
    film, (ours, stock) = noise(np.random.default_rng(0), (2, 20, 30, 30)), pair(box((4, 30, 30)), 32, 2)
    feed([ours, stock], [transition(film[:, at : at + 4], film[:, at + 1 : at + 5], 2) for at in range(16)])
    obs, next_obs = ours._fields.gather(np.arange(0, 32, 2), np.arange(1, 32, 2))
    assert_same((obs[None], next_obs[None]), (stock.observations[:, 0], stock.next_observations[:, 1]))


def test_dict_keys_share_on_their_own_and_vec_normalize_applies():
    env = VecNormalize(VecFrameStack(DummyVecEnv([lambda: Pixels(keyed=True)] * 2), 3), norm_obs_keys=["vector"])
    buffers = pair(env.observation_space, 60, 2)
    feed(buffers, transitions(env, 50))
    assert isinstance(buffers[0], DictReplayBuffer) and isinstance(buffers[0], sb3buf.CompressedDictReplayBuffer)
    assert buffers[0].memory_report().keys["image"].codec.endswith("stacks of 3")
    assert_same_samples(*buffers, env=env)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_optimize_memory_usage_is_accepted_with_time_limits_and_n_steps(n_steps):
    env = DummyVecEnv([Pixels] * 2)
    shared = {"stock_class": NStepReplayBuffer, "n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    buffers = pair(env.observation_space, 40, 2, ours_only={"optimize_memory_usage": True}, **shared)
    feed(buffers, transitions(env, 50))
    assert_same_samples(*buffers, batch_size=200)


@pytest.mark.parametrize("time_limits", [False, True])
@pytest.mark.parametrize("n_steps", [2, 9, 30])
def test_n_step_returns_equal_sb3s_wherever_the_newest_row_lies(n_steps, time_limits):
    env = VecNormalize(DummyVecEnv([lambda: Pixels(shape=(4, 4), dtype=np.float32)] * 3))
    settings = {"n_steps": n_steps, "gamma": 0.93, "handle_timeout_termination": time_limits}
    buffers = pair(env.observation_space, 60, 3, NStepReplayBuffer, **settings)
    for added in transitions(env, 45):
        feed(buffers, [added])
        assert_same_samples(*buffers, batch_size=200, env=env)


@pytest.mark.parametrize("gamma", [np.float64(0.93), np.float64(0.99), np.float32(0.93), np.int64(1), 1])
def test_n_step_returns_have_the_dtype_that_gamma_gives_sb3s(gamma, tmp_path):
    env = DummyVecEnv([Pixels] * 2)
    ours, stock = pair(env.observation_space, 40, 2, NStepReplayBuffer, n_steps=3, gamma=gamma)
    feed([ours, stock], transitions(env, 30))
    sb3buf.save(ours, tmp_path / "file")
    for buffer in (ours, sb3buf.compress(stock), pickle.loads(pickle.dumps(ours)), sb3buf.load(tmp_path / "file")):
        assert_same_samples(buffer, stock, batch_size=100)


def test_n_steps_on_a_dict_equal_sb3s_on_each_key():
    env = DummyVecEnv([lambda: Pixels(keyed=True)] * 2)
    steps, settings = list(transitions(env, 50)), {"n_steps": 3, "gamma": 0.9}
    ours = CompressedReplayBuffer(40, env.observation_space, ACTIONS, "cpu", 2, True, **settings)
    feed([ours], steps)
    np.random.seed(0)
    batch = ours.sample(100)
    for key, space in env.observation_space.items():
        stock = NStepReplayBuffer(40, space, ACTIONS, "cpu", 2, **settings)
        feed([stock], [(obs[key], next_obs[key], *rest) for obs, next_obs, *rest in steps])
        np.random.seed(0)
        mine = batch._replace(observations=batch.observations[key], next_observations=batch.next_observations[key])
        assert_same(tuple(mine), tuple(stock.sample(100)))


def test_a_loaded_buffer_does_not_join_episodes_with_a_fresh_env():
    env = STACKS["VecFrameStack"](Pixels)
    ours, stock = pair(env.observation_space, 100, 2)
    feed([ours, stock], transitions(env, 33))
    ours = pickle.loads(pickle.dumps(ours))
    feed([ours, stock], transitions(env, 33, seed=5))
    assert_same_slots(ours, stock)


def test_hand_filled_slots():
    random, buffers = np.random.default_rng(0), pair(FRAME, 10, 2)
    for name, row in [("next_observations", 3), ("observations", 0), ("observations", 3), ("next_observations", 0)]:
        items = noise(random, (2, 1, 30, 30))
        for buffer in buffers:
            getattr(buffer, name)[row], buffer.full = items, True
        assert_same_slots(*buffers)
        assert_same_samples(*buffers)


def test_output_dtype_and_normalize_images():
    env = DummyVecEnv([lambda: Pixels(keyed=True)])
    for options, divisor in [({"output_dtype": "float"}, 1), ({"normalize_images": True}, 255)]:
        buffers = pair(env.observation_space, 10, ours_only=options)
        feed(buffers, transitions(env, 10))
        mine, theirs = ((np.random.seed(0), buffer.sample(5))[1] for buffer in buffers)
        for ours, stock in [(mine.observations, theirs.observations), (mine[2], theirs[2])]:
            assert_same(ours, {**stock, "image": stock["image"].float() / divisor})
    with pytest.raises(ValueError, match="output_dtype"):
        pair(FRAME, 10, ours_only={"output_dtype": "half"})


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, np.zeros((2, 30, 30, 1), np.uint8), "next_obs has shape.*channels-last"),
        (2, np.zeros(3), "action has shape"),
        (3, np.zeros(3, np.float32), "reward has shape"),
        (4, None, "done must be an array"),
        (5, [{}, None], "infos must be a list of 2 dicts"),
        (5, [{"TimeLimit.truncated": np.ones(3)}] * 2, "at most one TimeLimit.truncated"),
    ],
)
def test_a_refused_add_leaves_a_full_ring_as_it_was(position, value, message):
    buffers = pair(FRAME, 6, 2)
    feed(buffers, [transition(counter(n, 2), counter(n + 1, 2), 2) for n in range(4)])
    before, arguments = pickle.dumps(buffers[0]), list(transition(counter(8, 2), counter(9, 2), 2))
    with pytest.raises(ValueError, match=message):
        buffers[0].add(*arguments[:position], value, *arguments[position + 1 :])
    assert pickle.dumps(buffers[0]) == before
    feed(buffers, [arguments])
    assert_same_slots(*buffers)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("method", ["auto", "tiles", "edges", "none"])
def test_threads_never_part_a_next_obs_from_the_obs_that_it_copies(method, backwards, monkeypatch):
    share, counts = _threads.run_pieces, []

    def watched(work, pieces, threaded, helpers=None):
        counts.append(len(pieces) * threaded)
        if backwards:  # the worst order that threads could take
            share(work, reversed(pieces), False)
        else:
            share(work, pieces, threaded, helpers)

    monkeypatch.setattr(_threads, "run_pieces", watched)
    monkeypatch.setattr(_threads, "THREADS", 3)
    monkeypatch.setattr(decoder, "_THREADED_BYTES", 0)
    monkeypatch.setattr(decoder, "_TEAM_BYTES", np.inf)  # torch's threads take the same pieces, but out of sight
    random = np.random.default_rng(0)
    video = np.concatenate([noise(random, (80, 84, 84)), sprites(random, 200, (84, 84))])
    video[150:154] = 0
    arguments = 300, box((4, 84, 84)), ACTIONS, "cpu"
    ours, stock = CompressedReplayBuffer(*arguments, compression_method=method), ReplayBuffer(*arguments)
    for time in range(len(video) - 5):
        for buffer in (ours, stock):
            buffer.add(*transition(video[None, time : time + 4], video[None, time + 1 : time + 5], 1))
    assert (len(ours._fields.stores[None].pipelines) > 1) == (method == "auto")
    for seed, size in enumerate([1, 2, 7, 100, 256] * 4):
        assert_same_samples(ours, stock, size, seed)
    assert max(counts) >= _threads.THREADS


@pytest.mark.parametrize("shape", [(1, 30, 30), (3,)], ids=["compressed", "plain"])
def test_every_step_is_held_to_a_narrow_elem_type(shape):
    buffers, whole = pair(box(shape, np.float32), 6, ours_only={"dtypes": np.uint8}), np.ones((1, *shape), np.float32)
    feed(buffers, [transition(whole, whole + 1, 1)] * 3)
    with pytest.raises(ValueError, match=r"0\.5 does not survive elem_type=uint8"):
        buffers[0].add(*transition(whole, whole / 2, 1))
    assert_same_slots(*buffers)


def test_n_step_returns_need_a_gamma_however_they_are_asked_for():
    with pytest.raises(ValueError, match="n_steps=3 needs the gamma"):
        pair(FRAME, 6, ours_only={"n_steps": 3})
    with pytest.raises(ValueError, match="n_steps=3 needs the gamma"):
        sb3buf.compress(pair(FRAME, 6)[1], n_steps=3)
    buffer = pair(FRAME, 6)[0]
    for each in (pickle.loads(pickle.dumps(buffer)), buffer):
        with pytest.raises(ValueError, match="n_steps=3 needs the gamma"):
            each.n_steps = 3
        each.gamma = 0.99
        each.n_steps = 3
        assert copy.deepcopy(each).n_steps == 3


@pytest.mark.parametrize(("n_steps", "size"), [(1, 5), (2, 5), (2, 3)])
def test_a_full_buffer_refuses_a_size_at_which_it_would_draw_steps_that_never_were(n_steps, size):
    buffer = pair(FRAME, 6, ours_only={"n_steps": n_steps, "gamma": 0.9})[0]
    buffer.buffer_size = 4
    feed([buffer], [transition(counter(n), counter(n + 1), 1) for n in range(5)])
    with pytest.raises(ValueError, match="use compress"):
        buffer.buffer_size = size
    assert buffer.buffer_size == 4


def test_an_empty_buffer_says_so():
    with pytest.raises(ValueError, match="empty"):
        pair(FRAME, 6)[0].sample(1)


def test_blank_and_noisy_laps_level_off_and_a_deleted_buffer_is_freed():
    random, buffer, sizes = np.random.default_rng(0), pair(box((1, 84, 84)), 400, 2)[0], []
    obs = np.zeros((2, 1, 84, 84), np.uint8)
    for lap in range(20):
        for _ in range(200):
            following = noise(random, obs.shape) * np.uint8(lap % 2)
            buffer.add(*transition(obs, following, 2))
            obs = following
        sizes.append(buffer.observation_nbytes)
    assert max(sizes[1::2]) < 1.1 * 400 * 7056 and max(sizes[::2]) < 0.1 * 400 * 7056
    gc.disable()
    try:
        watched = weakref.ref(buffer), weakref.ref(buffer.observations.store.streams)
        del buffer
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()


def test_noise_costs_at_most_two_percent_more_than_its_frames_on_every_lap():
    steps = envs.workload("noise", steps=5000)
    buffer = CompressedReplayBuffer(8000, steps.observation_space, steps.action_space, "cpu", 4)
    for number, arguments in enumerate(steps):
        buffer.add(*arguments)
        if number >= 1999:
            assert buffer.observation_nbytes <= 1.02 * (8000 + 4 * buffer.dones.sum()) * 84 * 84


def test_real_atari_is_exact_and_tiny_also_when_pickled():
    steps = envs.workload("Breakout", steps=500)
    ours, stock = (
        cls(1600, steps.observation_space, steps.action_space, "cpu", 4)
        for cls in (CompressedReplayBuffer, ReplayBuffer)
    )
    feed([ours, stock], steps)
    assert stock.dones.any() and ours.memory_report().codec == "tiles, stacks of 4"
    assert_same_slots(ours, stock)
    assert_same_samples(copy.deepcopy(ours), stock, 256)
    assert len(pickle.dumps(ours)) < ours.observation_nbytes < ours.memory_report().uncompressed / 200


class Prioritized(CompressedReplayBuffer):
    def __init__(self, alpha, *args):
        super().__init__(*args)
        self.priorities, self.actions = np.full(self.buffer_size, alpha), self.actions.astype(np.uint8)

    def to_torch(self, array, copy=True):
        return super().to_torch(array, copy).double()


def test_what_a_subclass_changes_takes_effect_and_survives_a_pickle():
    loaded = pickle.loads(pickle.dumps(Prioritized(0.5, 5, FRAME, ACTIONS)))
    assert type(loaded) is Prioritized and loaded.priorities.tolist() == [0.5] * 5 and loaded.actions.dtype == np.uint8
    loaded.add(*transition(counter(0), counter(1), 1))
    assert loaded.sample(1).observations.dtype == th.float64


def test_a_subclass_s_own_normalising_applies_without_an_env():
    class Inverts:
        def _normalize_obs(self, obs, env=None):
            return 255 - obs

    ours, stock = (type("Mine", (Inverts, it), {})(5, FRAME, ACTIONS) for it in (CompressedReplayBuffer, ReplayBuffer))
    feed([ours, stock], [transition(counter(0), counter(1), 1)])
    assert_same_samples(ours, stock)


@pytest.mark.gpu
@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("keyed", [False, True])
def test_batches_on_cuda_equal_stock_even_while_earlier_ones_are_in_flight(keyed):
    env = DummyVecEnv([lambda: Pixels(keyed=keyed)] * 2)
    buffers = pair(env.observation_space, 60, 2)
    feed(buffers, transitions(env, 50))
    batches = []
    for buffer in buffers:
        buffer.device = th.device("cuda")
        np.random.seed(0)
        batches.append([buffer.sample(512) for _ in range(20)])
    assert batches[0][0].rewards.is_cuda
    assert_same(*batches)
