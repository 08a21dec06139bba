"""Each recipe checks its own result, and fails if that is wrong."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import assert_same
from toys import Pixels

import sb3buf

RECIPES = Path(__file__).parents[2] / "recipes"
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
