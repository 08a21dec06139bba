"""A model that a release saved loads in every later one."""

import pickle

import pytest
import samples
from oracle import assert_same
from safetensors.torch import load_file
from stable_baselines3 import DQN, PPO
from toys import Pixels, Reach

from sb3buf import compressed

SHAPE = 3, 3


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(("name", "path"), samples.stored(samples.MODELS, "model-{}.zip"))
def test_models_that_a_release_saved_load_and_go_on_learning(name, path):
    built = samples.model(name)
    loaded = type(built).load(path, built.env, device="cpu")
    saved = load_file(path.with_suffix(".safetensors"))
    assert_same(dict(sorted(loaded.policy.state_dict().items())), dict(sorted(saved.items())))
    buffer = loaded.learn(16).rollout_buffer if name == "ppo" else loaded.learn(16).replay_buffer
    assert type(buffer) is samples.MODELS[name]
    assert getattr(buffer, "alpha", 0.5) == 0.5 and getattr(loaded, "double_q", True)
    assert "gzip1" in buffer.memory_report().codec and getattr(buffer, "n_steps", 3) == 3


def test_a_pickle_of_a_whole_model_opens_with_the_models_gamma():
    model = pickle.loads(samples.fixture("model-whole.pkl").read_bytes())
    assert type(model) is compressed(DQN)
    assert model.gamma == model.replay_buffer.gamma == 0.9


@pytest.mark.parametrize("algorithm", [DQN, compressed(DQN)])
def test_a_model_with_a_users_buffer_class_opens_with_the_models_gamma(algorithm):
    buffer = algorithm.load(samples.fixture("model-own-class.zip"), Pixels(SHAPE)).learn(4).replay_buffer
    assert (type(buffer).__name__, buffer.n_steps, buffer.gamma) == ("Mine", 3, 0.9)


@pytest.mark.parametrize(
    ("name", "algorithm", "env", "cause", "mend"),
    [
        ("normalized", PPO, Pixels(SHAPE), "normalize_images", ("rollout_buffer", "normalize_images", False)),
        ("unused-priorities", DQN, Pixels(SHAPE), "priorities", ("replay_buffer", "alpha", 0)),
        ("two-gammas", DQN, Pixels(SHAPE, keyed=True), "gamma=0.8", (None, "gamma", 0.8)),
        ("her-n-steps", DQN, Reach(shape=SHAPE), "n_steps must be 1", (None, "n_steps", 1)),
    ],
)
def test_a_model_whose_settings_are_refused_opens_and_learns_once_they_are_mended(name, algorithm, env, cause, mend):
    model = compressed(algorithm).load(samples.fixture(f"model-{name}.zip"), env)
    assert env.action_space.contains(model.predict(env.reset()[0])[0].item())
    with pytest.raises(ValueError, match=cause):
        model.learn(8)
    owner, attribute, value = mend
    setattr(getattr(model, owner) if owner else model, attribute, value)
    assert model.learn(8).num_timesteps == 8
