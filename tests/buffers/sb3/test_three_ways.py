"""A model treats its buffer alike, whether it got it from ``compressed``, from ``compress`` or by naming a class."""

import copy
import functools
import io
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from models import HER, SETTINGS, buffer_of, build, end_episodes, weights
from oracle import assert_same, assert_same_samples
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.buffers import NStepReplayBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Pixels, Reach

import sb3buf
from sb3buf import compress, compressed

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size", "ignore:`n_steps=")
every_way = pytest.mark.parametrize("way", ["compressed", "compress", "class"])
SMALL = {"shape": (12, 14, 1)}
IDLE = {"learning_starts": 999}


def by_class(algorithm, settings, options):
    settings = dict(settings)
    if algorithm in (PPO, MaskablePPO):
        name = "CompressedMaskableRolloutBuffer" if algorithm is MaskablePPO else "CompressedRolloutBuffer"
        return settings | {"rollout_buffer_class": getattr(sb3buf, name), "rollout_buffer_kwargs": options}
    is_her = settings.get("replay_buffer_class") is HER["replay_buffer_class"]
    settings["replay_buffer_class"] = sb3buf.CompressedHerReplayBuffer if is_her else sb3buf.CompressedReplayBuffer
    settings["replay_buffer_kwargs"] = settings.get("replay_buffer_kwargs", {}) | options
    return settings


def made(way, algorithm, settings=(), options=(), **toy):
    options = dict(options)
    if way == "compressed":
        return build(algorithm, wrap=compressed, settings=dict(settings) | options, **SMALL, **toy)
    if way == "compress":
        return compress(build(algorithm, settings=settings, **SMALL, **toy), **options)
    return build(algorithm, settings=by_class(algorithm, settings, options), **SMALL, **toy)


def reopened(way, algorithm, model, folder, **arguments):
    """Saved, and loaded by the class that the program names."""
    model.save(folder / "model")
    loader = compressed(algorithm) if way == "compressed" else algorithm
    return loader.load(folder / "model", model.env, device="cpu", **arguments)


@every_way
@pytest.mark.parametrize(("algorithm", "toy"), [(DQN, {}), (DQN, {"keyed": True}), (PPO, {}), (MaskablePPO, {})])
def test_the_model_is_of_one_class_and_keeps_its_options_through_two_saves(way, algorithm, toy, tmp_path):
    model = made(way, algorithm, options={"compression_method": "gzip1"}, **toy)
    buffer_of(model).max_bytes = 10**7
    for _ in range(2):
        assert type(model) is compressed(algorithm)
        model = reopened(way, algorithm, model, tmp_path)
        assert "gzip" in buffer_of(model).memory_report().codec
        assert buffer_of(model).max_bytes == 10**7


@every_way
@pytest.mark.parametrize("owner", [lambda model: model, buffer_of], ids=["model", "buffer"])
@pytest.mark.parametrize(
    ("algorithm", "before", "after"),
    [
        (DQN, {"n_steps": 5, "gamma": 0.8}, {"n_steps": 2, "gamma": 0.99}),
        (DQN, {"n_steps": 5, "gamma": 0.8}, {"n_steps": 1, "gamma": 0.7}),
        (DQN, {}, {"n_steps": 3}),
        (PPO, {}, {"gamma": 0.8, "gae_lambda": 0.5}),
    ],
)
def test_an_assigned_setting_applies_and_lasts(way, owner, algorithm, before, after, tmp_path):
    model = made(way, algorithm, before)
    if algorithm is DQN:
        model.save_replay_buffer(tmp_path / "buffer")
    for name, value in after.items():
        setattr(owner(model), name, value)
    assert_same(weights(model.learn(32)), weights(build(algorithm, settings=after, **SMALL).learn(32)))

    resumed = reopened(way, algorithm, model, tmp_path)
    if algorithm is DQN:
        resumed.load_replay_buffer(tmp_path / "buffer")
    model.env = None  # SB3's VecEnv cannot be pickled
    for each in (resumed, pickle.loads(pickle.dumps(model))):
        for holder in (each, buffer_of(each)):
            assert {name: getattr(holder, name) for name in after} == after


@pytest.mark.parametrize("saver", ["compressed", "compress", "class", "stock"])
@pytest.mark.parametrize("given", [{"n_steps": 1}, {"gamma": 0.99}, {"n_steps": 2, "gamma": 0.5}])
def test_a_setting_that_is_given_to_load_replaces_the_saved_one(saver, given, tmp_path):
    saved = {"n_steps": 5, "gamma": 0.8}
    model = build(DQN, settings=saved, **SMALL) if saver == "stock" else made(saver, DQN, saved)
    buffer = reopened(saver.replace("stock", "compressed"), DQN, model, tmp_path, **given).learn(2).replay_buffer
    assert {"n_steps": buffer.n_steps, "gamma": buffer.gamma} == saved | given


@pytest.mark.parametrize("way", ["compressed", "class"])
@pytest.mark.parametrize(
    ("on_model", "in_kwargs"),
    [
        ({"gamma": 0.9}, {"n_steps": 3}),
        ({}, {"n_steps": 3, "gamma": 0.9}),
        ({"n_steps": 3, "gamma": 0.9}, {}),
        ({"n_steps": 3, "gamma": 0.9}, {"n_steps": 3, "gamma": 0.9}),
    ],
)
def test_returns_are_the_same_wherever_their_settings_are_stated(way, on_model, in_kwargs):
    model = made(way, DQN, on_model | IDLE | {"replay_buffer_kwargs": in_kwargs}).learn(32)
    stock = build(DQN, settings={"n_steps": 3, "gamma": 0.9} | IDLE, **SMALL).learn(32)
    assert_same_samples(model.replay_buffer, stock.replay_buffer)
    assert (model.n_steps, model.gamma) == (3, 0.9)


@every_way
@pytest.mark.parametrize("gamma", [np.float64(0.9), np.float64(0.99)])
def test_a_gamma_of_numpys_gives_sb3s_returns(way, gamma):
    settings = {"n_steps": 3, "gamma": gamma} | IDLE
    model = made(way, DQN, settings).learn(32)
    stock = build(DQN, settings=settings, **SMALL).learn(32)
    assert_same_samples(model.replay_buffer, stock.replay_buffer)


@pytest.mark.parametrize("adopt", [lambda settings: compress(build(DQN, settings=settings)), None])
def test_sb3s_n_step_class_gets_the_models_gamma(adopt):
    settings = {"gamma": 0.9, "replay_buffer_class": NStepReplayBuffer}
    buffer = (adopt(settings) if adopt else build(DQN, wrap=compressed, settings=settings)).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (3, 0.9)


@pytest.mark.parametrize("way", ["compressed", "class"])
@pytest.mark.parametrize("name", ["n_steps", "gamma"])
def test_a_setting_with_two_values_is_refused(way, name):
    stated = {"n_steps": 3, "gamma": 0.99}
    other = {"n_steps": 5, "gamma": 0.9}
    with pytest.raises(ValueError, match=f"model has {name}={other[name]}.*given {name}={stated[name]}"):
        made(way, DQN, {name: other[name], "replay_buffer_kwargs": stated}).learn(2)


def test_a_buffer_that_is_assigned_to_a_model_follows_it():
    model = made("compress", DQN, {"n_steps": 3, "gamma": 0.9})
    earlier = model.replay_buffer
    model.replay_buffer = sb3buf.CompressedReplayBuffer(8, model.observation_space, model.action_space, n_envs=2)
    assert (model.replay_buffer.n_steps, model.replay_buffer.gamma) == (3, 0.9)
    model.gamma = 0.5
    assert (model.replay_buffer.gamma, earlier.gamma) == (0.5, 0.9)


class Call(BaseCallback):
    """Calls a function of the model in the middle of the first rollout."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        if self.n_calls == 2:
            self.function(self.model)
        return True


def assigning(name, value):
    return Call(lambda model: setattr(model, name, value))


@pytest.mark.parametrize(
    ("way", "algorithm"), [("class", PPO), ("compressed", RecurrentPPO), ("compress", MaskablePPO)]
)
@pytest.mark.parametrize("n_steps", [8, 24])
def test_a_new_n_steps_sizes_the_next_rollout(way, algorithm, n_steps):
    model = made(way, algorithm).learn(33, assigning("n_steps", n_steps))
    assert model.num_timesteps == 2 * (16 + n_steps)
    assert model.rollout_buffer.full and len(model.rollout_buffer.rewards) == n_steps


@every_way
@pytest.mark.parametrize("size", [20, 200])
def test_a_new_buffer_size_applies_and_loses_no_step_that_fits(way, size):
    ours = made(way, DQN, IDLE).learn(80, assigning("buffer_size", size)).replay_buffer
    stock = build(DQN, settings=IDLE | {"buffer_size": size}, **SMALL).learn(80).replay_buffer
    assert ours.buffer_size == stock.buffer_size
    assert_same_samples(ours, stock)


@every_way
def test_hers_assigned_settings_apply_and_last(way, tmp_path):
    model = made(way, SAC, HER | IDLE, toy=Reach).learn(32)
    model.replay_buffer.n_sampled_goal = 1
    model.replay_buffer.goal_selection_strategy = "final"
    kwargs = {"n_sampled_goal": 1, "goal_selection_strategy": "final"}
    stock = build(SAC, toy=Reach, settings=HER | IDLE | {"replay_buffer_kwargs": kwargs}, **SMALL).learn(32)
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = reopened(way, SAC, model, tmp_path)
    resumed.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    for each in (model, resumed):
        assert_same_samples(each.replay_buffer, stock.replay_buffer)


@pytest.mark.parametrize("algorithm", [DQN, PPO, SAC])
def test_a_bad_value_is_refused_when_it_is_assigned(algorithm):
    model = made("compress", algorithm, *([HER] * (algorithm is SAC)), **({"toy": Reach} if algorithm is SAC else {}))
    buffer = buffer_of(model)
    numbers = ["gamma", "gae_lambda", "n_steps", "buffer_size", "n_sampled_goal", "her_ratio"]
    others = ["n_envs", "normalize_images", "output_dtype", "handle_timeout_termination", "goal_selection_strategy"]
    targets = [(buffer, name) for name in numbers + others if hasattr(buffer, name)]
    if algorithm is not SAC:
        targets += [(model, name) for name in numbers if hasattr(model, name)]
    for holder, name in targets:
        before = getattr(holder, name)
        for value in ["no", None, float("nan"), *([-1] * (name in numbers))]:
            with pytest.raises(ValueError, match=name):
                setattr(holder, name, value)
        assert getattr(holder, name) == before


@every_way
@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_normalize_images_is_refused_however_it_comes(way, algorithm):
    with pytest.raises(ValueError, match="normalize_images=True would"):
        made(way, algorithm, options={"normalize_images": True}).learn(2)
    model = made(way, algorithm)
    buffer_of(model).normalize_images = True
    with pytest.raises(ValueError, match="normalize_images=True would"):
        model.learn(2)
    assert model.num_timesteps == 0


@every_way
def test_her_refuses_n_step_returns(way):
    with pytest.raises(ValueError, match="HER buffer has no n-step returns"):
        made(way, SAC, HER | {"n_steps": 3}, toy=Reach).learn(2)


def test_a_refused_compress_leaves_the_model_as_it_was():
    model = build(DQN, settings={"n_steps": 3})
    before = vars(model).copy()
    with pytest.raises(ValueError, match="normalize_images"):
        compress(model, normalize_images=True, gamma=0.5)
    assert type(model) is DQN and vars(model).keys() == before.keys()
    assert all(getattr(model, name) is value for name, value in before.items())


def test_an_algorithm_with_a_mixin_and_a_second_buffer_is_adopted_once():
    class Mixin:
        def _setup_model(self):
            super()._setup_model()
            self.demos = sb3buf.CompressedReplayBuffer(8, self.observation_space, self.action_space)

    class Mine(Mixin, DQN): ...

    stock = Mine("MlpPolicy", "CartPole-v1", buffer_size=8, n_steps=3)
    assert type(stock) is Mine and type(stock.replay_buffer) is NStepReplayBuffer
    assert type(compress(stock)) is compressed(Mine)
    assert (stock.replay_buffer.n_steps, stock.demos.n_steps) == (3, 1)


@every_way
@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_name_opens_what_was_last_saved_under_it(way, algorithm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    loader = compressed(algorithm) if way == "compressed" else algorithm
    model = made(way, algorithm)
    os.mkdir("~")
    for steps, name in enumerate(["~/agent", "~/agent.v2", "agent"], 1):
        build(algorithm, **SMALL).save(name)  # by the same program, before it took up sb3buf
        model.num_timesteps = steps
        model.save(name)
        assert loader.load(name).num_timesteps == compressed(algorithm).load(name).num_timesteps == steps
        model.set_parameters(name)
    os.mkdir("agent")  # the run's folder
    assert compressed(algorithm).load("agent").num_timesteps == 3


class Clock(gym.Env):
    """Each observation tells its episode and its step, and each step is worth 1. No episode ends by itself."""

    action_space = spaces.Discrete(2)
    episodes = 0

    def __init__(self, goals):
        self.goals = goals
        count = spaces.Box(0, 1e6, (2,))
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict(dict.fromkeys(keys, count)) if goals else count

    def observe(self):
        now = self.now.copy()
        return dict.fromkeys(self.observation_space.spaces, now) if self.goals else now

    def reset(self, *, seed=None, options=None):
        Clock.episodes += 1
        self.now = np.float32([Clock.episodes, 0])
        return self.observe(), {}

    def step(self, action):
        self.now[1] += 1
        return self.observe(), 1.0, False, False, {}

    def compute_reward(self, achieved, desired, infos):
        return np.ones(len(achieved))


def clock_model(way, settings):
    env = DummyVecEnv([functools.partial(Clock, "replay_buffer_class" in settings)] * 2)
    policy = "MultiInputPolicy" if "replay_buffer_class" in settings else "MlpPolicy"
    settings = settings | IDLE | {"buffer_size": 40, "policy_kwargs": {"net_arch": []}}
    if way == "class":
        return DQN(policy, env, **by_class(DQN, settings, {}))
    return compress(DQN(policy, env, **settings)) if way == "compress" else compressed(DQN)(policy, env, **settings)


@every_way
@pytest.mark.parametrize("time_limits", [True, False])
@pytest.mark.parametrize("kind", [{"n_steps": 3}, HER], ids=["n-step", "HER"])
def test_no_batch_joins_two_episodes_or_ends_one_whatever_resets_the_envs(way, time_limits, kind, tmp_path):
    model = clock_model(way, kind | {"replay_buffer_kwargs": {"handle_timeout_termination": time_limits}}).learn(8)

    def resume(model):
        model.save_replay_buffer(tmp_path / "buffer")
        resumed = reopened(way, DQN, model, tmp_path)
        resumed.load_replay_buffer(tmp_path / "buffer")
        return resumed

    def set_env(model):
        model.set_env(model.env)
        return model

    for interrupt in [resume, set_env, None] * 2:  # the buffer goes round
        model = interrupt(model) if interrupt else model
        model.learn(8, reset_num_timesteps=interrupt is None).learn(8, reset_num_timesteps=False)
        batch = model.replay_buffer.sample(200)
        assert not batch.dones.any()
        if kind is HER:
            start, end = batch.observations["observation"], batch.observations["desired_goal"]
        else:
            start, end = batch.observations, batch.next_observations
            assert_same((end - start)[:, 1:], batch.discounts.log().div(np.log(0.99)).round())
        assert_same(start[:, 0], end[:, 0])
        assert model.replay_buffer.timeouts.sum() == model.replay_buffer.dones.sum() <= 2 * 3


@pytest.mark.parametrize("truncate", [True, False])
def test_loading_ends_the_running_episodes_unless_it_is_told_not_to(truncate, tmp_path):
    model = clock_model("compress", {"n_steps": 3}).learn(8)
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = reopened("compress", DQN, model, tmp_path)
    resumed.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=truncate)
    assert resumed.replay_buffer.timeouts.sum() == 2 * truncate
    assert resumed.learn(8, reset_num_timesteps=False).replay_buffer.timeouts.sum() == 2 * truncate
    assert resumed.learn(8).replay_buffer.timeouts.sum() == 2 * truncate + 2


class Counters(gym.Env):
    observation_space = spaces.Dict(counts=spaces.Box(0, 255, (4,), np.uint8), speed=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, True, {}


@pytest.mark.parametrize(("algorithm", "settings"), [(DQN, {"buffer_size": 8}), (PPO, {"n_steps": 4})])
def test_vec_normalize_is_refused_for_integers_alone(algorithm, settings):
    def learn(**normalize):
        env = VecNormalize(DummyVecEnv([Counters]), **normalize)
        return compressed(algorithm)("MultiInputPolicy", env, **settings).learn(4)

    with pytest.raises(ValueError, match=r"VecNormalize.*uint8.*norm_obs"):
        learn()
    assert learn(norm_obs=False).num_timesteps == learn(norm_obs_keys=["speed"]).num_timesteps == 4


def reload_buffer(model):
    file = io.BytesIO()
    model.save_replay_buffer(file)
    model.load_replay_buffer(io.BytesIO(file.getvalue()), truncate_last_traj=False)


def assign_copy(model):
    model.replay_buffer = copy.deepcopy(model.replay_buffer)


@pytest.mark.parametrize("replace", [compress, reload_buffer, assign_copy])
@pytest.mark.parametrize("is_stock", [True, False])
def test_a_replay_buffer_that_a_callback_replaces_misses_no_step(replace, is_stock):
    model = build(DQN, settings={"n_steps": 3}, wrap=None if is_stock else compressed, **SMALL)
    model.learn(40, Call(lambda model: replace(compress(model))))
    stock = build(DQN, settings={"n_steps": 3}, **SMALL).learn(40)
    assert_same(weights(model), weights(stock))
    for each in (model, stock):
        each.learning_starts = 999
    end_episodes(stock.replay_buffer)
    assert_same(model.learn(8).replay_buffer.timeouts, stock.learn(8).replay_buffer.timeouts)


def test_a_rollout_can_fill_a_buffer_that_the_model_has_given_up():
    model = made("compressed", DQN)
    earlier = model.replay_buffer
    _, callback = compress(model)._setup_learn(8)
    model.collect_rollouts(model.env, callback, model.train_freq, earlier)
    assert (earlier.size(), model.replay_buffer.size()) == (4, 0)


@pytest.mark.parametrize("wrap", [None, compressed])
def test_a_rollout_buffer_that_a_callback_replaces_is_refused(wrap):
    with pytest.raises(ValueError, match="replaced in the middle of a rollout"):
        build(PPO, wrap=wrap, **SMALL).learn(8, Call(compress))


@every_way
@pytest.mark.parametrize("drop", [delattr, lambda model, name: setattr(model, name, None)], ids=["del", "None"])
@pytest.mark.parametrize(("algorithm", "settings"), [(PPO, {}), (DQN, {"n_steps": 3}), (DQN, HER)])
def test_a_model_that_has_let_go_of_its_buffer_saves_as_it_was(way, drop, algorithm, settings, tmp_path):
    model = made(way, algorithm, settings, {"max_bytes": 10**7}, toy=Reach if settings is HER else Pixels)
    buffer = buffer_of(model)
    drop(model, "rollout_buffer" if algorithm is PPO else "replay_buffer")
    again = buffer_of(reopened(way, algorithm, model, tmp_path))
    assert type(again) is type(buffer)
    for name in ("max_bytes", "n_steps", "n_sampled_goal"):
        assert getattr(again, name, None) == getattr(buffer, name, None)


def limited_buffer(*args, **kwargs):
    return sb3buf.CompressedRolloutBuffer(*args, **{"max_bytes": 10**7} | kwargs)


@pytest.mark.parametrize("wrap", [None, compressed])
@pytest.mark.parametrize("make", [functools.partial(sb3buf.CompressedRolloutBuffer, max_bytes=10**7), limited_buffer])
def test_a_function_that_builds_the_buffer_counts_as_its_class(wrap, make, tmp_path):
    model = build(PPO, wrap=wrap, settings={"rollout_buffer_class": make}, **SMALL)
    model.gamma = 0.5
    for change in (lambda model: model, lambda model: compress(model, compression_method="gzip1")):
        model = reopened("compressed" if wrap else "class", PPO, change(model), tmp_path)
        assert type(model) is compressed(PPO)
        assert (model.rollout_buffer.gamma, model.rollout_buffer.max_bytes) == (0.5, 10**7)
    assert "gzip" in model.rollout_buffer.memory_report().codec


class WithDefault(DQN):
    gamma = 0.99


class WithProperty(DQN):
    @property
    def gamma(self):
        return 1 - 1 / self.horizon

    @gamma.setter
    def gamma(self, gamma):
        self.horizon = 1 / (1 - gamma)


@every_way
@pytest.mark.parametrize("algorithm", [WithDefault, WithProperty])
def test_the_buffer_follows_a_setting_that_a_subclass_defines(way, algorithm, tmp_path, monkeypatch):
    monkeypatch.setitem(SETTINGS, algorithm, SETTINGS[DQN])
    model = made(way, algorithm, {"n_steps": 3, "gamma": 0.75})
    model.gamma = 0.5
    resumed = reopened(way, algorithm, model, tmp_path)
    stock = build(DQN, settings={"n_steps": 3, "gamma": 0.5}, **SMALL).learn(32)
    assert_same(weights(made(way, algorithm, {"n_steps": 3, "gamma": 0.5}).learn(32)), weights(stock))
    assert model.learn(2).replay_buffer.gamma == resumed.replay_buffer.gamma == 0.5


@pytest.mark.parametrize("wrap", [None, compressed])
def test_a_rollout_class_of_the_users_trains_as_it_does_over_sb3s(wrap):
    class Twice:
        """Monte Carlo returns, of each step twice."""

        def __init__(self, steps, *args, **kwargs):
            super().__init__(2 * steps, *args, **kwargs | {"gae_lambda": 1.0})

        def add(self, *step):
            super().add(*step)
            super().add(*step)

    def trained(base, wrap):
        settings = {"rollout_buffer_class": type("Mine", (Twice, base), {"__module__": __name__})}
        return weights(build(PPO, wrap=wrap, settings=settings, **SMALL).learn(32))

    assert_same(trained(sb3buf.CompressedRolloutBuffer, wrap), trained(RolloutBuffer, None))


class OwnDiscount(sb3buf.CompressedReplayBuffer):
    def __init__(self, *args, discount=0.99, **kwargs):
        super().__init__(*args, **kwargs)
        self.gamma = discount


def test_a_replay_class_of_the_users_does_not_lose_its_own_gamma_silently():
    settings = {"replay_buffer_class": OwnDiscount, "gamma": 0.9}
    assert build(DQN, settings=settings, **SMALL).learn(2).replay_buffer.gamma == 0.9
    with pytest.raises(ValueError, match=r"model has gamma=0\.9.*given gamma=0\.5"):
        build(DQN, settings=settings | {"replay_buffer_kwargs": {"discount": 0.5}}, **SMALL).learn(2)


def test_a_replay_class_of_the_users_is_resized_by_giving_the_model_another_buffer():
    model = build(DQN, settings={"replay_buffer_class": OwnDiscount}, **SMALL)
    with pytest.raises(ValueError, match="cannot resize a OwnDiscount"):
        model.buffer_size = 20
    assert model.buffer_size == 50
    model.replay_buffer = OwnDiscount(20, model.observation_space, model.action_space, n_envs=2)
    model.buffer_size = 20


@every_way
def test_setting_a_model_up_again_keeps_its_buffer_and_settings(way):
    model = made(way, DQN, {"n_steps": 3, "gamma": 0.9})
    buffer = model.replay_buffer
    buffer.gamma = 0.5
    model._setup_model()  # as algorithms do that reset their networks
    assert model.learn(2).replay_buffer is buffer and model.gamma == 0.5


@every_way
def test_a_tilde_means_home_and_makes_no_folder(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    model = made(way, DQN)
    model.save("~/agent")
    model.save_replay_buffer("~/buffer")
    assert os.listdir() == ["home"] and sorted(os.listdir("home")) == ["agent.zip", "buffer.pkl"]


@every_way
def test_models_that_share_a_buffer_each_learn_with_their_own_gamma(way):
    def trained(make):
        first = make({"gamma": 0.9})
        second = make({"gamma": 0.5})
        second.replay_buffer = first.replay_buffer
        for model in (first, second, first):
            model.learn(32, reset_num_timesteps=False)
            second.gamma = 0.25
        return [weights(first), weights(second)]

    stock = trained(lambda settings: build(DQN, settings=settings, **SMALL))
    assert_same(trained(lambda settings: made(way, DQN, settings)), stock)


class Narrow(DQN):
    """Its methods take fewer arguments than SB3's, and it tidies up when it is deleted."""

    def save(self, path):
        super().save(path)

    @classmethod
    def load(cls, path):
        return super().load(path)

    def __del__(self):
        vars(self).get("resources", []).clear()


@every_way
def test_a_subclass_saves_and_loads_by_its_own_methods(way, tmp_path, monkeypatch):
    monkeypatch.setitem(SETTINGS, Narrow, SETTINGS[DQN])
    model = made(way, Narrow)
    model.resources = ["open"]
    model.save(tmp_path / "model")
    assert type(model).load(tmp_path / "model").resources == model.resources == ["open"]
