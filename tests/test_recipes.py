"""Each recipe checks its own result, and fails if that is wrong."""

import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from oracle import assert_same
from stable_baselines3 import DQN
from toys import Pixels

import sb3buf

RECIPES = Path(__file__).parents[1] / "recipes"
APART = "rl_zoo_resume", "sbx_sac", "torchrl_storage"  # the last two are run by `make test-sbx` and `make test-others`

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.py") if path.stem not in APART))
def test_the_recipe_does_its_job(name, capsys):
    runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")  # here, where torch is loaded already
    assert capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_dict_observations_go_to_minari_and_back(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    recipe, env = runpy.run_path(str(RECIPES / "minari_datasets.py")), sb3buf.EnvRecorder(Pixels(keyed=True), 99)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(1)[2:4]):
            pass
    back = recipe["from_minari"](recipe["to_minari"](env.buffer, "toy/keyed-v0"))
    for before, after in zip(env.buffer.episodes(), back.episodes(), strict=True):
        for key, frames in before["observation"].items():
            assert_same(after["observations"][key], frames)
            assert_same(after["next_observations"][key][-1], before["terminal_observation"][key][-1])


def test_the_zoo_resumes():
    """In a process of its own, since importing the Zoo patches Gymnasium."""
    printed = subprocess.check_output([sys.executable, RECIPES / "rl_zoo_resume.py"], text=True, timeout=600)
    assert "The resumed run kept" in printed


def test_a_usual_resume_lets_n_step_returns_run_across_the_break_as_stock_does(tmp_path):
    """As docs/checkpoints.md says."""
    batches = []
    for algorithm in (DQN, sb3buf.compressed(DQN)):
        model = algorithm("MlpPolicy", "CartPole-v1", buffer_size=20, n_steps=3, gamma=0.5, seed=0).learn(4)
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model = algorithm.load(tmp_path / "model", gym.make("CartPole-v1"))
        model.load_replay_buffer(tmp_path / "buffer")
        buffer = model.learn(4, reset_num_timesteps=False).replay_buffer
        assert not np.array_equal(buffer.next_observations[3], buffer.observations[4])
        batches.append(buffer._get_samples(np.array([3])))
    assert_same(*batches)
    assert batches[1].rewards.item() == 1 + 0.5 + 0.25
