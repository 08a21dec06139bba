"""``gather`` gives what stock SB3 samples when it draws the same transitions."""

import numpy as np
import pytest
import samples
import torch as th
from oracle import ACTIONS, assert_same
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer
from toys import Pixels, Reach, transitions

import sb3buf

KINDS = {
    "plain": (ReplayBuffer, {}),
    "dict": (DictReplayBuffer, {}),
    "n-step": (NStepReplayBuffer, {"n_steps": 3, "gamma": 0.9}),
}


def played(our_class, kind, steps):
    """Our buffer and SB3's with the same transitions of three envs, and a VecNormalize that has seen such."""
    stock_class, arguments = KINDS[kind]
    env = DummyVecEnv([lambda: Pixels(dtype=np.float32, keyed=kind == "dict")] * 3)
    buffers = [it(60, env.observation_space, ACTIONS, "cpu", 3, **arguments) for it in (our_class, stock_class)]
    for step in transitions(env, steps):
        for buffer in buffers:
            buffer.add(*step)
    normalizer = VecNormalize(env)
    list(transitions(normalizer, 9))
    return *buffers, normalizer


def stock_batch(stock, indices, monkeypatch, env=None):
    rows, envs = np.divmod(indices, stock.n_envs)
    with monkeypatch.context() as patch:
        patch.setattr(np.random, "randint", lambda *_, **__: envs)
        return stock._get_samples(rows, env)


@pytest.mark.parametrize("steps", [13, 27])
@pytest.mark.parametrize("kind", KINDS)
def test_every_index_gives_stocks_transition_and_draws_nothing(kind, steps, monkeypatch):
    ours, stock, normalizer = played(sb3buf.CompressedReplayBuffer, kind, steps)
    indices = np.random.default_rng(0).permutation(np.arange(stock.size() * 3).repeat(2))
    np.random.seed(0)
    for env in (None, normalizer):
        assert_same(ours.gather(indices, env), stock_batch(stock, indices, monkeypatch, env))
    assert np.random.random() == np.random.RandomState(0).random_sample()


@pytest.mark.parametrize("kind", KINDS)
def test_a_prioritized_batch_has_stocks_fields_for_its_indices(kind, monkeypatch):
    ours, stock, normalizer = played(sb3buf.CompressedPrioritizedReplayBuffer, kind, 27)
    ours.update_priorities(np.arange(60), np.arange(60))
    for env in (None, normalizer):
        batch = ours.sample(200, env)
        expected = stock_batch(stock, batch.indices, monkeypatch, env)
        assert batch._fields == (*expected._fields, "indices", "weights")
        assert_same(batch[:-2], tuple(expected))
        assert_same(ours.gather(batch.indices, env), expected)


def test_indices_follow_a_lowered_n_envs(monkeypatch):
    ours, stock, _ = played(sb3buf.CompressedReplayBuffer, "n-step", 27)
    ours.n_envs = stock.n_envs = 2
    assert_same(ours.gather(np.arange(40)), stock_batch(stock, np.arange(40), monkeypatch))


def test_her_gives_transitions_with_their_own_goals():
    env = DummyVecEnv([Reach] * 2)
    ours, stock = (
        it(30, env.observation_space, ACTIONS, env, "cpu", 2)
        for it in (sb3buf.CompressedHerReplayBuffer, HerReplayBuffer)
    )
    for step in transitions(env, 22):
        ours.add(*step), stock.add(*step)
    assert_same(ours.gather(np.arange(30)), stock._get_real_samples(*np.divmod(np.arange(30), 2)))


def test_indices_come_in_any_container_and_images_are_scaled_as_in_sample():
    buffer = samples.replay("dict-replay", range(5))
    buffer.normalize_images = True
    expected = th.from_numpy(np.array([samples.stack(4)[1], samples.stack(1)[0]])).float() / 255
    for indices in ([9, 2], range(9, 1, -7), th.tensor([[9], [2]]), np.array([9, 0, 2], np.uint8)[::2]):
        assert_same(buffer.gather(indices).observations["observation"], expected)
    assert buffer.gather([]).observations["observation"].shape == (0, 3, 24, 40)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, 10], IndexError, "index 10 is not among the buffer's 10 transitions"),
        ([-1, 3], IndexError, "index -1 is not"),
        (np.array([2**63], np.uint64), IndexError, f"index {2**63} is not"),
        ([0.0], ValueError, "integers, not float64"),
        ([True, False], ValueError, "integers, not bool"),
        ([[0, 1]], ValueError, r"shape \(1, 2\)"),
        (3, ValueError, "a sequence"),
    ],
)
def test_bad_indices_are_named(indices, error, message):
    with pytest.raises(error, match=message):
        samples.replay("replay", range(5)).gather(indices)
