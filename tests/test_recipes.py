"""Each recipe checks its own result, and fails if that is wrong."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[1] / "recipes"
APART = "rl_zoo_resume", "sbx_sac"  # the second is run by `make test-sbx`

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.py") if path.stem not in APART))
def test_the_recipe_does_its_job(name, capsys):
    runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")  # here, where torch is loaded already
    assert capsys.readouterr().out


def test_the_zoo_resumes():
    """In a process of its own, since importing the Zoo patches Gymnasium."""
    printed = subprocess.check_output([sys.executable, RECIPES / "rl_zoo_resume.py"], text=True, timeout=600)
    assert "The resumed run kept" in printed
