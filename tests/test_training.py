"""Training ends on the same weights as stock SB3."""

import csv
import io
import re
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from oracle import assert_same, assert_same_samples, assert_same_slots, run_python
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toys import Pixels, Reach

import sb3buf
from sb3buf import envs

OFF_POLICY = {"buffer_size": 50, "learning_starts": 24, "batch_size": 8, "train_freq": 4}
SETTINGS = {
    PPO: {"n_steps": 16, "batch_size": 12, "n_epochs": 2},
    A2C: {},
    TRPO: {"n_steps": 24, "batch_size": 16, "n_critic_updates": 2, "cg_max_steps": 2},
    MaskablePPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
    RecurrentPPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 1},
    **dict.fromkeys([DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ], OFF_POLICY),
}
pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")


def build(algorithm, stack=False, normalize=False, toy=Pixels, device="cpu", settings=(), **toy_options):
    continuous = algorithm in (SAC, TD3, DDPG, TQC, CrossQ)
    env = DummyVecEnv([lambda: toy(continuous=continuous, **toy_options)] * 2)
    env = VecFrameStack(env, 3) if stack else env
    env = VecNormalize(env) if normalize else env
    keyed, recurrent = isinstance(env.observation_space, gym.spaces.Dict), algorithm is RecurrentPPO
    policy = ("MultiInput" if keyed else "Mlp") + "Lstm" * recurrent + "Policy"
    network = {"net_arch": [8]} | ({"lstm_hidden_size": 8} if recurrent else {})
    if keyed:  # the toy image is too small for NatureCNN
        network["features_extractor_class"] = Flatten
    return algorithm(policy, env, seed=1, device=device, policy_kwargs=network, **SETTINGS[algorithm] | dict(settings))


class Flatten(th.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.features_dim = gym.spaces.flatdim(space)

    def forward(self, observations):
        return th.cat([observations[key].flatten(1) for key in sorted(observations)], dim=1)


def weights(model):
    return dict(model.policy.state_dict())


def assert_trains_alike(make_ours, make_stock, steps=96):
    stock = make_stock()
    start = {name: tensor.clone() for name, tensor in weights(stock).items()}
    stock.learn(steps).learn(32)
    ours = make_ours().learn(steps).learn(32)
    assert (getattr(ours, "replay_buffer", None) or ours.rollout_buffer).observation_nbytes > 0
    assert_same(weights(ours), weights(stock))
    assert any(not th.equal(start[name], tensor) for name, tensor in weights(stock).items())
    return ours, stock


@pytest.mark.parametrize("observations", [{}, {"dtype": np.float32}, {"keyed": True}], ids=["uint8", "float", "dict"])
@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO, MaskablePPO])
def test_on_policy_with_no_argument_but_the_class(algorithm, observations, tmp_path):
    name = "CompressedMaskableRolloutBuffer" if algorithm is MaskablePPO else "CompressedRolloutBuffer"
    settings = {"rollout_buffer_class": getattr(sb3buf, name)}
    ours, _ = assert_trains_alike(
        lambda: build(algorithm, settings=settings, **observations), lambda: build(algorithm, **observations)
    )
    ours.save(tmp_path / "model")
    assert type(algorithm.load(tmp_path / "model", ours.env).learn(32).rollout_buffer) is type(ours.rollout_buffer)


@pytest.mark.parametrize("normalize", [False, True], ids=["raw", "VecNormalize"])
@pytest.mark.parametrize("stack", [False, True], ids=["single", "stacked"])
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *((algorithm, {}) for algorithm in SETTINGS),
        (DQN, {"settings": {"n_steps": 3, "gamma": 0.9}}),
        (SAC, {"settings": {"n_steps": 2}}),
        (DQN, {"keyed": True}),
        (RecurrentPPO, {"keyed": True}),
        (SAC, {"toy": Reach, "settings": {"replay_buffer_class": HerReplayBuffer}}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join([*value, *value.get("settings", ())]),
)
def test_every_algorithm_through_compress(algorithm, options, stack, normalize):
    options = {"stack": stack, "normalize": normalize, **options}
    if stack and options.get("toy"):
        options["toy"] = StackedReach
    ours, _ = assert_trains_alike(
        lambda: sb3buf.compress(build(algorithm, **options)), lambda: build(algorithm, **options)
    )
    assert not hasattr(ours, "replay_buffer") or ours.replay_buffer.full


class StackedReach(Reach):
    def compute_reward(self, achieved, desired, infos):
        return super().compute_reward(achieved[..., -3:], desired[..., -3:], infos)


@pytest.mark.parametrize(
    ("algorithm", "options", "ours", "stock"),
    [
        (DQN, {}, {"optimize_memory_usage": False}, {}),
        (TD3, {}, {"replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99}}, {"n_steps": 3}),
        (
            TQC,
            {"toy": Reach},
            {"replay_buffer_class": sb3buf.CompressedHerReplayBuffer},
            {"replay_buffer_class": HerReplayBuffer},
        ),
    ],
)
def test_off_policy_by_class(algorithm, options, ours, stock):
    ours = {"replay_buffer_class": sb3buf.CompressedReplayBuffer, **ours}
    assert_trains_alike(
        lambda: build(algorithm, settings=ours, **options), lambda: build(algorithm, settings=stock, **options)
    )


@pytest.mark.slow
def test_real_doom_and_atari():
    def doom():
        network = {"features_extractor_class": envs.MaskCNN}
        return PPO("CnnPolicy", gym.make("sb3buf/basic-v0"), policy_kwargs=network, seed=1, **SETTINGS[PPO])

    def atari():
        return DQN("CnnPolicy", envs.make_atari("Breakout", 2, seed=1), seed=1, **OFF_POLICY)

    for make in (doom, atari):
        for model in assert_trains_alike(lambda make=make: sb3buf.compress(make()), make, steps=64):
            model.env.close()


@pytest.mark.gpu
@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_on_cuda(algorithm):
    options = {"stack": True, "device": "cuda"}
    assert_trains_alike(lambda: sb3buf.compress(build(algorithm, **options)), lambda: build(algorithm, **options))


HER = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 2, "copy_info_dict": True}}


@pytest.mark.filterwarnings("ignore:The last trajectory", "ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("steps", [32, 96])
@pytest.mark.parametrize("options", [{"stack": True}, {"settings": {"n_steps": 3}}, {"toy": Reach, "settings": HER}])
def test_compress_carries_over_and_lasts_through_saving(options, steps, tmp_path):
    model = build(SAC, **options).learn(steps)
    stock = model.replay_buffer
    assert sb3buf.compress(model, compression_method="zstd1") is model
    assert_same_slots(model.replay_buffer, stock)
    assert_same_samples(model.replay_buffer, stock)

    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert not re.search(rb"sb3buf[a-z0-9.]*\._", (tmp_path / "buffer.pkl").read_bytes())  # no private module
    loaded = SAC.load(tmp_path / "model", model.env)
    assert type(loaded.replay_buffer) is type(model.replay_buffer)
    assert loaded.replay_buffer.n_steps == model.replay_buffer.n_steps
    assert "zstd" in loaded.replay_buffer.memory_report().codec
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert_same_samples(loaded.replay_buffer, stock)
    loaded.learn(32)


def test_compress_carries_over_an_optimized_buffer():
    settings = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = build(DQN, settings=settings).learn(64)
    stock, ours = model.replay_buffer, sb3buf.compress(model).replay_buffer
    valid = np.delete(np.arange(stock.buffer_size), stock.pos)
    batches = [(np.random.seed(0), buffer._get_samples(valid))[1] for buffer in (ours, stock)]
    assert_same(*batches)
    assert_same(ours.observations[stock.pos], stock.observations[stock.pos + 1])


def test_compressing_again_keeps_the_earlier_options():
    model = sb3buf.compress(build(DQN), output_dtype="float", max_bytes=10**7, compression_method="gzip1")
    buffer = sb3buf.compress(model, normalize_images=True).replay_buffer
    assert (buffer.output_dtype, buffer.max_bytes, buffer.memory_report().codec) == ("float", 10**7, "gzip")


def test_compress_refuses_what_it_would_spoil():
    model = build(DQN, settings={"replay_buffer_class": type("Mine", (ReplayBuffer,), {})})
    with pytest.raises(TypeError, match="does not replace a Mine"):
        sb3buf.compress(model)
    model = build(DQN)
    with pytest.raises(ValueError, match="unknown codec"):
        sb3buf.compress(model, compression_method="zsdt")
    assert type(model.replay_buffer) is model.replay_buffer_class is ReplayBuffer
    with pytest.raises(TypeError, match="built SB3 model"):
        sb3buf.compress(model.env)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_callback_logs_bytes_and_ratio(algorithm, tmp_path):
    model = sb3buf.compress(build(algorithm, shape=(90, 90, 1)))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(96, callback=sb3buf.MemoryCallback(), log_interval=1)
    last = list(csv.DictReader(io.StringIO((tmp_path / "progress.csv").read_text())))[-1]
    report = (getattr(model, "replay_buffer", None) or model.rollout_buffer).memory_report()
    assert int(last["buffer/stored_bytes"]) == pytest.approx(report.stored, rel=0.3)
    assert float(last["buffer/ratio"]) == pytest.approx(report.ratio, rel=0.3)
    with pytest.raises(TypeError, match="needs a compressed buffer"):
        build(algorithm).learn(8, callback=sb3buf.MemoryCallback())


ZOO_FILE = """
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 120
  buffer_size: 1000000
  learning_starts: 100
  optimize_memory_usage: true
  replay_buffer_class: "__import__('sb3buf').CompressedReplayBuffer"
"""


@pytest.mark.slow
def test_rl_zoo_takes_our_class_from_its_hyperparameter_file(tmp_path):
    (tmp_path / "dqn.yml").write_text(ZOO_FILE)
    arguments = ["--algo", "dqn", "--env", "PongNoFrameskip-v4", "--conf-file", tmp_path / "dqn.yml", "--seed", 0]
    arguments += ["--log-folder", tmp_path, "--eval-freq", -1, "--save-replay-buffer", "--device", "cpu"]
    run_python("from rl_zoo3.train import train; train()", *arguments)
    run = next(tmp_path.glob("dqn/Pong*"))
    model = DQN.load(run / "PongNoFrameskip-v4.zip")
    model.load_replay_buffer(run / "replay_buffer.pkl")
    assert type(model.replay_buffer) is sb3buf.CompressedReplayBuffer and model.replay_buffer.size() == 120
    assert model.replay_buffer.memory_report().codec == "tiles, stacks of 4"


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "sb3buf.buffers.sb3.contrib", raising=False)
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[contrib\]"'):
        sb3buf.CompressedMaskableRolloutBuffer  # noqa: B018
