"""A model that a release saved loads in every later one."""

import pytest
import samples
from oracle import assert_same
from safetensors.torch import load_file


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
