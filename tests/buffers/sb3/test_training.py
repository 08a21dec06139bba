"""Training ends on the same weights as stock SB3."""

import csv
import io
import pickle
import re
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from models import HER, OFF_POLICY, SETTINGS, build, end_episodes, weights
from oracle import assert_same, assert_same_samples, assert_same_slots, run_python
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import configure
from toys import Reach

import sb3buf
from sb3buf import envs

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")


def assert_trains_alike(make_ours, make_stock, steps=96):
    stock = make_stock()
    start = {name: tensor.clone() for name, tensor in weights(stock).items()}
    stock.learn(steps)
    if hasattr(stock, "replay_buffer"):
        end_episodes(stock.replay_buffer)  # the next call resets the envs
    stock.learn(32)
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
@pytest.mark.slow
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


@pytest.mark.filterwarnings("error:.*n_steps")
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *((algorithm, {}) for algorithm in SETTINGS),
        *((algorithm, {"keyed": True}) for algorithm in (PPO, MaskablePPO, RecurrentPPO, DQN)),
        (DQN, {"settings": {"n_steps": 3, "gamma": 0.9}, "stack": True, "normalize": True}),
        (SAC, {"toy": Reach, "settings": HER}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join([*value, *value.get("settings", ())]),
)
def test_every_algorithm_through_compressed(algorithm, options):
    assert_trains_alike(
        lambda: build(algorithm, wrap=sb3buf.compressed, **options), lambda: build(algorithm, **options)
    )


@pytest.mark.parametrize(
    ("algorithm", "options", "ours", "stock"),
    [
        *((algorithm, {}, {}, {}) for algorithm in (DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ)),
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


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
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
    assert not re.search(rb"sb3buf[a-z0-9.]*\._", pickle.dumps(model.replay_buffer))  # no private module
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
    buffer = sb3buf.compress(model, decode_on="cpu").replay_buffer
    assert (buffer.output_dtype, buffer.max_bytes, buffer.memory_report().codec) == ("float", 10**7, "gzip")


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("way", ["class", "compress", "compressed"])
def test_compress_after_loading_a_stock_pickle_keeps_the_models_settings(way, tmp_path):
    returns, options = {"n_steps": 3, "gamma": 0.9}, {"max_bytes": 10**7, "compression_method": "gzip1"}
    by_class = {"replay_buffer_class": sb3buf.CompressedReplayBuffer, "replay_buffer_kwargs": returns | options}
    model = {
        "class": lambda: build(DQN, settings=by_class),
        "compress": lambda: sb3buf.compress(build(DQN, settings=returns), **options),
        "compressed": lambda: build(DQN, settings=returns | options, wrap=sb3buf.compressed),
    }[way]()
    build(DQN, settings={"learning_starts": 99}).learn(64).save_replay_buffer(tmp_path / "stock")
    DQN.load_replay_buffer(model, tmp_path / "stock")
    buffer = sb3buf.compress(model).replay_buffer
    assert (buffer.max_bytes, buffer.memory_report().codec) == (10**7, "gzip1")
    assert_same_samples(buffer, build(DQN, settings=returns | {"learning_starts": 99}).learn(64).replay_buffer)


def test_n_steps_given_to_compress_discounts_by_the_models_gamma():
    assert sb3buf.compress(build(DQN, settings={"gamma": 0.9}), n_steps=3).replay_buffer.gamma == 0.9


@pytest.mark.parametrize("steps", [16, 64])
def test_compress_carries_over_a_buffer_whose_size_was_lowered(steps):
    model = build(DQN).learn(40)
    stock = model.replay_buffer
    stock.buffer_size, stock.pos, stock.origin = 10, 0, "mine"
    ours = sb3buf.compress(model.learn(steps)).replay_buffer
    assert (ours.buffer_size, ours.origin) == (10, "mine")
    assert_same_slots(ours, stock)
    assert_same_samples(ours, stock)


def test_compress_refuses_arrays_that_do_not_fit_the_size():
    model = build(DQN)
    model.replay_buffer.buffer_size = 99
    with pytest.raises(ValueError, match="buffer_size=99"):
        sb3buf.compress(model)
    assert type(model.replay_buffer) is model.replay_buffer_class is ReplayBuffer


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
    monkeypatch.delitem(vars(sb3buf), "CompressedMaskableRolloutBuffer", raising=False)  # cached by earlier use
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "sb3buf\[contrib\]"'):
        sb3buf.CompressedMaskableRolloutBuffer  # noqa: B018
