"""``compressed(Algorithm)``: its options, its memory and its saved models."""

import copy
import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch as th
from models import HER, buffer_of, build, weights
from oracle import assert_same, run_python
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from toys import Pixels, Reach

import sb3buf
from sb3buf import compressed

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
RETURNS = {"n_steps": 3, "gamma": 0.9}


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {"settings": {"n_steps": 20_000}}),
        (MaskablePPO, {"settings": {"n_steps": 20_000}}),
        (RecurrentPPO, {"settings": {"n_steps": 20_000}}),
        (DQN, {"settings": {"buffer_size": 40_000, **RETURNS}}),
        (SAC, {"toy": Reach, "settings": {"buffer_size": 40_000, **HER}}),
    ],
)
def test_the_dense_buffer_is_never_allocated(algorithm, options, tmp_path):
    def peak(make):
        tracemalloc.start()
        try:
            return make(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    dense, options = 40_000 * 100 * 100, {"shape": (100, 100, 1), **options}
    model = build(algorithm, wrap=compressed, **options)
    model.save(tmp_path / "model")
    assert peak(lambda: build(algorithm, **options))[1] > dense
    assert peak(lambda: build(algorithm, wrap=compressed, **options))[1] < dense / 5
    assert peak(lambda: compressed(algorithm).load(tmp_path / "model", model.env))[1] < dense / 5


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO, DQN])
def test_options_come_from_the_class_the_constructor_the_file_and_load(algorithm, tmp_path):
    def settings(model):
        return buffer_of(model.learn(16)).memory_report().codec, buffer_of(model).max_bytes

    zstd = compressed(algorithm, compression_method=sb3buf.codecs.get("zstd1"), max_bytes=10**7)
    assert settings(build(algorithm, wrap=lambda _: zstd)) == ("zstd1", 10**7)
    model = build(algorithm, wrap=lambda _: zstd, settings={"compression_method": "gzip2"})
    assert settings(model) == ("gzip2", 10**7) and isinstance(model, algorithm)
    model.save(path := tmp_path / "model")
    assert settings(compressed(algorithm).load(path, model.env)) == ("gzip2", 10**7)
    assert settings(zstd.load(path, model.env, max_bytes=None)) == ("zstd1", None)
    sb3buf.compress(model, compression_method="gzip3").save(path)
    assert settings(compressed(algorithm).load(path, model.env)) == ("gzip3", 10**7)


@pytest.mark.filterwarnings("error:.*n_steps")
@pytest.mark.parametrize("keyed", [False, True])
def test_n_step_returns_last_through_saving(keyed):
    build(DQN, wrap=compressed, keyed=keyed, settings=RETURNS).save(file := io.BytesIO())
    buffer = compressed(DQN).load(file).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (3, 0.9)


def test_n_steps_in_the_kwargs_discounts_by_the_models_gamma():
    settings = {"gamma": 0.9, "replay_buffer_kwargs": {"n_steps": 3}}
    buffer = build(DQN, wrap=compressed, settings=settings).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (3, 0.9)


WITHOUT_SB3BUF = """
import json, sys, warnings
warnings.filterwarnings("error", "Could not deserialize")
sys.modules["sb3buf"] = None
import stable_baselines3, sb3_contrib, torch, toys
for name, path in json.loads(sys.argv[1]):
    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    env = toys.Reach(continuous=True) if name == "TD3" else None  # HER needs its env
    model = algorithm.load(path, env)
    torch.save(dict(model.policy.state_dict()), path + ".weights")
    print(type(getattr(model, "replay_buffer", None) or model.rollout_buffer).__name__)
"""


@pytest.mark.slow
def test_saved_models_open_where_sb3buf_cannot_be_imported(tmp_path):
    zstd = {"compression_method": sb3buf.codecs.get("zstd"), "dtypes": np.uint8}
    by_class = {"replay_buffer_class": sb3buf.CompressedReplayBuffer, "replay_buffer_kwargs": zstd}
    cases = [
        (build(DQN, wrap=compressed, settings=RETURNS | zstd), "NStepReplayBuffer"),
        (build(DQN, wrap=compressed, settings=by_class), "ReplayBuffer"),
        (sb3buf.compress(build(PPO, wrap=compressed), **zstd), "RolloutBuffer"),
        (build(MaskablePPO, wrap=compressed), "MaskableRolloutBuffer"),
        (build(RecurrentPPO, wrap=compressed), "RecurrentRolloutBuffer"),
        (build(DQN, settings=by_class), "ReplayBuffer"),
        (sb3buf.compress(build(SAC, settings=RETURNS), **zstd), "NStepReplayBuffer"),
        (sb3buf.compress(build(PPO), **zstd), "RolloutBuffer"),
        (sb3buf.compress(build(MaskablePPO, keyed=True)), "MaskableDictRolloutBuffer"),
        (sb3buf.compress(build(TD3, toy=Reach, settings=HER)), "HerReplayBuffer"),
    ]
    jobs = []
    for number, (model, _) in enumerate(cases):
        model.learn(32).save(path := f"{tmp_path}/{number}")
        jobs.append([type(model).__name__.removeprefix("Compressed"), path])
    assert run_python(WITHOUT_SB3BUF, json.dumps(jobs)).split() == [name for *_, name in cases]
    for number, (model, *_) in enumerate(cases):
        assert_same(th.load(tmp_path / f"{number}.weights"), weights(model))


def test_a_her_model_is_saved_with_sb3s_own_class(tmp_path):
    settings = HER | {"replay_buffer_class": sb3buf.CompressedHerReplayBuffer, "max_bytes": 10**7}
    model = build(SAC, toy=Reach, wrap=compressed, settings=settings)
    model.save(tmp_path / "model")
    assert b"sb3buf" not in zipfile.ZipFile(tmp_path / "model.zip").read("data")
    buffer = SAC.load(tmp_path / "model", model.env).replay_buffer
    assert (type(buffer), buffer.n_sampled_goal) == (HER["replay_buffer_class"], 2)


def test_a_subclass_of_an_algorithm_sees_its_true_settings():
    class Mine(PPO):
        def __init__(self, policy, env):
            super().__init__(policy, env, n_steps=16, batch_size=16)

        def _setup_model(self):
            super()._setup_model()
            self.seen = self.n_steps, self.rollout_buffer

    model = compressed(Mine)("MlpPolicy", Pixels(), max_bytes=10**7)
    assert model.seen == (16, model.rollout_buffer)
    assert (model.rollout_buffer.buffer_size, model.rollout_buffer.max_bytes) == (16, 10**7)


@pytest.mark.parametrize(
    ("algorithm", "name", "stock", "ours"),
    [
        (DQN, "replay", ReplayBuffer, sb3buf.CompressedReplayBuffer),
        (PPO, "rollout", RolloutBuffer, sb3buf.CompressedRolloutBuffer),
    ],
)
def test_a_users_buffer_class_is_kept_if_compressed_and_otherwise_refused(algorithm, name, stock, ours):
    mine = type("Mine", (ours,), {})
    buffer = buffer_of(build(algorithm, wrap=compressed, settings={f"{name}_buffer_class": mine, "max_bytes": 10**7}))
    assert (type(buffer), buffer.max_bytes) == (mine, 10**7)
    with pytest.raises(TypeError, match="does not replace a Dense"):
        build(algorithm, wrap=compressed, settings={f"{name}_buffer_class": type("Dense", (stock,), {})})


def test_a_model_can_be_copied_and_pickled():
    model = build(DQN, wrap=lambda it: compressed(it, max_bytes=10**7))
    model.env = None  # SB3's VecEnv cannot be pickled
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin, compressed(DQN)) and twin.replay_buffer.max_bytes == 10**7
        assert_same(weights(twin), weights(model))


def test_bad_arguments():
    with pytest.raises(TypeError, match="For a built model, use compress"):
        compressed(build(DQN))
    with pytest.raises(TypeError, match="not max_byte"):
        compressed(DQN, max_byte=1)
    with pytest.raises(ValueError, match="unknown codec"):
        build(DQN, wrap=compressed, settings={"compression_method": "zsdt"})
