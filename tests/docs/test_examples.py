"""The Python examples of the README and of docs/ run as written, top to bottom within each page.

An example is left out if its first line is a comment that starts "# Needs a GPU" or "# Needs the package".
"""

import re
import sys
import types
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from ray_support import ray_folder
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

import sb3buf
from sb3buf.codecs import registry

ROOT = Path(__file__).parents[2]
LEFT_OUT = re.compile(r"# Needs (a GPU|the package)\b")


def examples(page):
    """Each example, after as many empty lines as come before it on the page, so that tracebacks point there."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    fences = [it for it in tokens if it.type == "fence" and it.info.lower().startswith("py")]
    return ["\n" * (it.map[0] + 1) + it.content for it in fences]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page as a script in an empty folder, and returns the names that it defines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_CLASSES", dict(registry._CLASSES))
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))

    def run(page):
        for source in examples(page):
            code = compile(source, page, "exec")
            if not LEFT_OUT.match(source.lstrip()):
                exec(code, vars(module))
        return vars(module)

    return run


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, run, monkeypatch, tmp_path):
    with ExitStack() as stack:
        if any(re.search("RayVecEnv|local_ray", source) for source in examples(page)):
            stack.enter_context(ray_folder())
            monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
        run(page)


def test_only_marked_examples_are_left_out_and_a_failure_names_its_line(run, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\n# Needs a GPU.\nraise KeyError\n```\n\n"
        "```python\nzero = 0\n```\n\n"
        "- In a list:\n\n  ```python\n  # Needs care.\n  1 / zero\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError) as raised:
        run(page)
    assert (raised.traceback[-1].path, raised.tb.tb_next.tb_next.tb_lineno) == (page, 14)


def test_the_model_on_the_architecture_page_works(run):
    store, random, expected = run(ROOT / "docs/development.md")["Store"](10, stack=3), np.random.default_rng(0), {}
    frames = [random.bytes(50) for _ in range(300)]
    for time in range(200):
        start = time + 5 * (time // 30)  # a jump, as at a reset
        expected[time % 10] = frames[start : start + 3]
        store.write(time % 10, expected[time % 10])
        assert {slot: store.read(slot) for slot in expected} == expected
    assert store.head == 200 + 2 * 7 and len(store.segments) <= 3


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "kind"), [(PPO, "rollout"), (DQN, "replay")])
def test_a_model_opens_as_the_recipe_says_without_the_library_of_its_buffer(algorithm, kind, run, monkeypatch):
    skipped = {key.replace("rollout", kind): value for key, value in run(ROOT / "docs/recipes.md")["skipped"].items()}
    parent = RolloutBuffer if algorithm is PPO else ReplayBuffer
    library = types.ModuleType("their_buffers")
    library.Theirs = type("Theirs", (parent,), {"__module__": library.__name__})
    with monkeypatch.context() as installed:
        installed.setitem(sys.modules, library.__name__, library)
        saved = algorithm("MlpPolicy", "CartPole-v1", **{f"{kind}_buffer_class": library.Theirs})
        saved.save("theirs")

    with pytest.raises(ModuleNotFoundError):
        algorithm.load("theirs")
    model = sb3buf.compressed(algorithm).load("theirs", saved.get_env(), custom_objects=skipped)
    assert np.array_equal(model.policy.parameters_to_vector(), saved.policy.parameters_to_vector())
    assert getattr(model, f"{kind}_buffer").memory_report().stored > 0
