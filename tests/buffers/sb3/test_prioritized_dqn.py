"""``PrioritizedDQN``, against stock DQN and the loss written out in NumPy."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from oracle import assert_same
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Pixels

import sb3buf
from sb3buf import CompressedPrioritizedReplayBuffer, PrioritizedDQN


def build(algorithm=PrioritizedDQN, keyed=False, **arguments):
    env = DummyVecEnv([lambda: Pixels(shape=(12, 14), dtype=np.float32, keyed=keyed)] * 2)
    small = {"buffer_size": 80, "learning_starts": 16, "batch_size": 16, "policy_kwargs": {"net_arch": [8]}}
    policy = "MultiInputPolicy" if keyed else "MlpPolicy"
    model = algorithm(policy, VecNormalize(env), gamma=0.9, seed=0, device="cpu", **small | arguments)
    model.set_logger(Logger(None, []))
    return model


def drawn_by(model):
    """A list that gets each later batch of the model's buffer, and the beta that was asked for."""
    calls, sample = [], model.replay_buffer.sample

    def spy(*args, beta):
        calls.append((sample(*args, beta=beta), beta))
        return calls[-1][0]

    model.replay_buffer.sample = spy
    return calls


@pytest.mark.parametrize("n_steps", [1, 3])
def test_with_alpha_0_it_ends_on_the_weights_of_stock_dqn_given_the_same_transitions(n_steps, monkeypatch):
    ours, stock = (
        build(it, n_steps=n_steps, learning_starts=99, learning_rate=0.01, **more).learn(96)
        for it, more in [(PrioritizedDQN, {"alpha": 0}), (DQN, {})]
    )
    calls = drawn_by(ours)
    ours.train(20, 16)
    draws = iter([part for batch, _ in calls for part in np.divmod(batch.indices, 2)])
    monkeypatch.setattr(np.random, "randint", lambda *_, **__: next(draws))
    stock.train(20, 16)
    assert_same(ours.policy.state_dict(), stock.policy.state_dict())


@pytest.mark.parametrize(("alpha", "double_q", "keyed"), [(0, False, False), (0.6, True, False), (1, False, True)])
def test_the_loss_and_the_new_priorities_are_the_papers(alpha, double_q, keyed):
    arguments = {"alpha": alpha, "double_q": double_q, "priority_epsilon": 0.01, "final_beta": 0.8}
    model = build(keyed=keyed, learning_rate=0.01, **arguments).learn(120)
    before, networks, calls = model.replay_buffer.priorities, copy.deepcopy(model.policy), drawn_by(model)
    model.train(1, 64)
    [(batch, _)], each = calls, np.arange(64)
    with th.no_grad():
        now, online = (networks.q_net(it).numpy() for it in (batch.observations, batch.next_observations))
        target = networks.q_net_target(batch.next_observations).numpy()
    assert (online.argmax(1) != target.argmax(1)).any()
    following = target[each, online.argmax(1)] if double_q else target.max(1)
    actions, dones, rewards = (it.numpy().ravel() for it in (batch.actions, batch.dones, batch.rewards))
    errors = np.abs(rewards + 0.9 * (1 - dones) * following - now[each, actions])
    weights = (before[batch.indices] / before.min()) ** (-alpha * 0.8)
    huber = np.where(errors < 1, errors**2 / 2, errors - 0.5)
    assert model.logger.name_to_value["train/loss"] == pytest.approx(np.mean(weights * huber), rel=1e-5)
    expected = before.copy()
    expected[batch.indices] = errors + 0.01
    np.testing.assert_allclose(model.replay_buffer.priorities, expected, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("arguments", "schedule"),
    [({}, lambda done: 0.4 + 0.6 * done), ({"beta": lambda remaining: remaining**2}, lambda done: (1 - done) ** 2)],
)
def test_beta_follows_its_schedule(arguments, schedule):
    model = build(**arguments)
    calls = drawn_by(model)
    model.learn(100)
    assert [beta for _, beta in calls] == pytest.approx([schedule(min(step / 100, 1)) for step in range(24, 105, 8)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keyed", [False, True])
def test_a_checkpoint_keeps_the_settings_and_the_priorities(keyed, tmp_path):
    model = build(keyed=keyed, alpha=0.3, beta=0.2, double_q=True, n_steps=3, compression_method="gzip1").learn(60)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = PrioritizedDQN.load(tmp_path / "model", model.env)
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    loaded.set_logger(model.logger)
    buffer = loaded.replay_buffer
    assert (buffer.alpha, buffer.n_steps, buffer.gamma, loaded.beta, loaded.double_q) == (0.3, 3, 0.9, 0.2, True)
    assert "gzip1" in buffer.memory_report().codec
    assert_same(sb3buf.load(tmp_path / "buffer.pkl").priorities, model.replay_buffer.priorities)
    for each in (model, loaded):
        np.random.seed(0)
        each.train(5, 16)
    assert_same(loaded.policy.state_dict(), model.policy.state_dict())

    other = PrioritizedDQN.load(tmp_path / "model", model.env, alpha=1, compression_method="zstd")
    other.load_replay_buffer(tmp_path / "buffer")
    assert other.replay_buffer.alpha == 1 and "zstd" in other.replay_buffer.memory_report().codec
    assert_same(other.replay_buffer.priorities, sb3buf.load(tmp_path / "buffer.pkl").priorities)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("uniform", [DQN, sb3buf.compressed(DQN)])
def test_models_and_buffers_pass_between_uniform_and_prioritized_dqn(uniform, tmp_path):
    model = build(uniform).learn(40)
    model.save(tmp_path / "uniform")
    model.save_replay_buffer(tmp_path / "uniform")
    ours = PrioritizedDQN.load(tmp_path / "uniform.zip", model.env, alpha=0.5)
    ours.load_replay_buffer(tmp_path / "uniform")
    assert ours.replay_buffer.priorities.tolist() == [1] * 40 and ours.replay_buffer.alpha == 0.5
    assert_same(ours.replay_buffer.observations[:], model.replay_buffer.observations[:])

    ours.learn(40).save(tmp_path / "ours")
    ours.save_replay_buffer(tmp_path / "ours")
    back = uniform.load(tmp_path / "ours.zip", model.env)
    assert back.replay_buffer_class is ReplayBuffer and type(back.replay_buffer) is type(model.replay_buffer)
    if uniform is not DQN:
        back.load_replay_buffer(tmp_path / "ours")
        assert type(back.replay_buffer) is sb3buf.CompressedReplayBuffer
        assert not back.replay_buffer.added_attributes()  # nothing is left of the tree


@pytest.mark.parametrize(
    ("name", "value"),
    [("alpha", 1), ("beta", 0), ("beta", abs), ("final_beta", 0), ("priority_epsilon", 1), ("double_q", True)],
)
def test_a_setting_trains_the_same_whether_it_was_given_assigned_or_loaded(name, value, tmp_path):
    def trained(model):
        model.set_logger(Logger(None, []))
        model._current_progress_remaining = 0.5
        np.random.seed(0)
        model.train(9, 16)
        return model.policy.state_dict()

    def played(**arguments):
        model = build(learning_starts=99, learning_rate=0.1, **arguments).learn(80)
        model.replay_buffer.update_priorities(np.arange(80), np.arange(80) + 1)
        return model

    assigned = played()
    assigned.save(tmp_path / "before")
    assigned.save_replay_buffer(tmp_path / "buffer")
    setattr(assigned, name, value)
    assigned.set_parameters(str(tmp_path / "before"))
    assigned.save(tmp_path / "after")
    loaded = [
        PrioritizedDQN.load(tmp_path / "after", assigned.env),
        PrioritizedDQN.load(tmp_path / "before", assigned.env, **{name: value}),
        PrioritizedDQN.load(tmp_path / "before", assigned.env, custom_objects={name: value}),
    ]
    for model in loaded:
        model.load_replay_buffer(tmp_path / "buffer")
    expected = trained(played(**{name: value}))
    assert any(not th.equal(it, expected[key]) for key, it in trained(played()).items())
    for model in (assigned, *loaded):
        assert_same(trained(model), expected)


@pytest.mark.parametrize("owner", [lambda model: model, lambda model: model.replay_buffer], ids=["model", "buffer"])
def test_the_model_and_its_buffer_have_one_alpha(owner, tmp_path):
    model = sb3buf.compress(build(alpha=0.3), compression_method="zstd")
    owner(model).alpha = 0.9
    model.save(tmp_path / "model")
    for each in (model, PrioritizedDQN.load(tmp_path / "model"), sb3buf.compress(model, buffer_size=40)):
        assert each.alpha == each.replay_buffer.alpha == 0.9


def test_compress_keeps_the_priorities(tmp_path):
    model = build(replay_buffer_kwargs={"alpha": 0.3}).learn(40)
    before = model.replay_buffer.priorities
    sb3buf.compress(model, compression_method="zstd").save(tmp_path / "model")
    assert_same(model.replay_buffer.priorities, before)
    assert model.replay_buffer.alpha == PrioritizedDQN.load(tmp_path / "model").replay_buffer.alpha == 0.3


def test_a_model_with_options_on_its_class_pickles_as_a_prioritized_dqn():
    blank, arguments = build(sb3buf.compressed(PrioritizedDQN, max_bytes=10**8)).__reduce_ex__(4)[:2]
    assert type(blank(*pickle.loads(pickle.dumps(arguments)))) is PrioritizedDQN


@pytest.mark.parametrize("algorithm", [DQN, sb3buf.compressed(DQN)])
def test_sb3s_own_algorithms_refuse_priorities_unless_they_count_for_nothing(algorithm):
    with pytest.raises(ValueError, match=r"does not update the priorities.*sb3buf.PrioritizedDQN"):
        build(algorithm, replay_buffer_class=CompressedPrioritizedReplayBuffer).learn(2)
    with pytest.raises(ValueError, match="does not update the priorities"):
        sb3buf.compress(build(algorithm), alpha=0.5)
    uniform = {"replay_buffer_class": CompressedPrioritizedReplayBuffer, "replay_buffer_kwargs": {"alpha": 0}}
    assert build(algorithm, **uniform).learn(120).num_timesteps == 120


@pytest.mark.parametrize("wrap", [lambda algorithm: algorithm, sb3buf.compressed], ids=["class", "compressed"])
def test_a_users_own_train_may_have_priorities_if_it_updates_them(wrap, tmp_path):
    class Mine(DQN):
        updates = True

        def train(self, gradient_steps, batch_size):
            batch = self.replay_buffer.sample(batch_size)
            if self.updates:
                self.replay_buffer.update_priorities(batch.indices, batch.rewards.abs())

    buffer = {"replay_buffer_class": CompressedPrioritizedReplayBuffer, "replay_buffer_kwargs": {"alpha": 0.3}}
    model = build(wrap(Mine), **buffer).learn(120)
    model.save(tmp_path / "model")
    model = wrap(Mine).load(tmp_path / "model", model.env)
    build(DQN).learn(8).save_replay_buffer(tmp_path / "stock")
    model.load_replay_buffer(tmp_path / "stock")
    assert sb3buf.compress(model).replay_buffer.alpha == 0.3
    model.updates = False
    with pytest.raises(ValueError, match=r"Mine\.train does not update the priorities"):
        model.learn(120)


def test_batches_that_a_callback_draws_are_not_held_against_the_model():
    model = build(learning_starts=40)

    def look(*_):
        if model.replay_buffer.size():
            model.replay_buffer.sample(1)
        return True

    assert len(set(model.learn(60, look).replay_buffer.priorities)) > 1


def test_a_buffer_class_must_have_priorities():
    mine = type("Mine", (CompressedPrioritizedReplayBuffer,), {})
    buffer = build(replay_buffer_class=mine, alpha=0.3).learn(40).replay_buffer
    assert (type(buffer), buffer.alpha) == (mine, 0.3)
    with pytest.raises(TypeError, match="cannot use a HerReplayBuffer"):
        build(replay_buffer_class=HerReplayBuffer)
    model = build()
    model.replay_buffer = build(DQN).replay_buffer
    with pytest.raises(TypeError, match="has no priorities"):
        model.learn(40)


@pytest.mark.parametrize("name", ["alpha", "beta", "final_beta", "priority_epsilon"])
def test_a_negative_setting_is_refused_at_once(name, tmp_path):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        build(**{name: -1})
    model = build(**{name: 0.5})
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"^{name} must be"):
        PrioritizedDQN.load(tmp_path / "model", **{name: -1})
    with pytest.raises(ValueError, match=f"^{name} must be"):
        setattr(model, name, -1)
    assert getattr(model, name) == 0.5
