"""The notebooks as they are stored, and how their outputs are compared."""

import ast
import base64
import inspect
import io
import re
import sys

import nbformat
import numpy as np
import pytest
import test_first_notebooks
import test_later_notebooks
from notebook_flow import stale_mixtures
from notebook_support import sanitized
from PIL import Image, ImageSequence

from notebooks.execute import NOTEBOOKS, STILL, WIDGET, tags
from sb3buf import lab
from sb3buf.envs import CLASS_NAMES, DoomView

READERS = [
    tests
    for module in (test_first_notebooks, test_later_notebooks)
    for name, tests in vars(module).items()
    if name.startswith("Test")
]

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == kind]


def nodes(cell, kind):
    return [node for node in ast.walk(ast.parse(cell.source)) if isinstance(node, kind)]


def stored(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


@pytest.mark.parametrize("neighbour", ["a cell that is longer than any timing", "1 B"], ids=["left", "right"])
def test_timings_of_any_length_compare_equal_and_other_cells_do_not(neighbour):
    def table(time, size="180 B"):
        return sanitized(repr(lab.Table(["Size", "Time"], [(size, time), ("2 B", neighbour)])))

    assert len({table(time) for time in ("6.8 µs", "17.8 µs", "12,345.6 µs")}) == 1
    assert table("6.8 µs") != table("6.8 µs", size="181 B")


@each_notebook
def test_choices_stand_once_at_the_top_and_no_cell_asserts(path):
    choices, *others = cells(path, "code")
    assert tags(choices) == ["parameters"]
    chosen = {node.value for node in nodes(choices, ast.Constant) if isinstance(node.value, str)}
    for cell in others:
        assert not chosen & {node.value for node in nodes(cell, ast.Constant)}, cell.source
        assert not nodes(cell, ast.Assert), cell.source


@each_notebook
def test_it_ends_with_its_answer_and_things_to_try(path):
    *_, answer, last = cells(path, "markdown")
    assert "## The answer" in answer.source
    assert last.source.startswith("## Things to try") and last.source.count("\n- ") in (2, 3)


@pytest.mark.parametrize(
    ("number", "needed"),
    [
        (1, {"agent", "frame", "buffer", "env", "scenario", "rollout", "observation", "batch", "codec", "class mask"}),
        (2, {"codec", "run", "kernel", "level", "tiles", "dictionary", "index", "dtype", "value table", "record"}),
        (3, {"codecs", "envs", "rollout", "batch", "run", "level", "transitions", "frame stack", "extrapolate"}),
        (4, {"PPO", "policy", "weights", "rollout", "update", "batch", "codec", "reward", "episode", "return", "seed"}),
        (5, {"DQN", "transitions", "replay buffer", "stack", "episode", "tiles", "codec", "extrapolate", "weights"}),
    ],
)
def test_a_term_is_explained_in_the_cell_that_first_uses_it(number, needed):
    """A term is bold where it is explained. Titles and the map of the course, which ask questions, do not count."""
    prose = [re.sub(r"(?m)^(#|\| \d).*", "", cell.source) for cell in cells(NOTEBOOKS[number - 1], "markdown")]
    explained = set(re.findall(r"\*\*([\w -]+)\*\*", "".join(prose)))
    assert explained >= needed
    for term in explained:
        use = re.compile(rf"\b{term.removesuffix('s')}(s|es)?\b", re.IGNORECASE)
        first = next(text for text in prose if use.search(text))
        assert f"**{term}**" in first, term


@pytest.mark.parametrize("tests", READERS, ids=lambda it: it.path.stem)
def test_each_thing_to_try_has_a_test_that_makes_its_choices(tests):
    assert [it.path for it in READERS] == NOTEBOOKS
    for number, thing in enumerate(cells(tests.path, "markdown")[-1].source.split("\n- ")[1:], 1):
        (test,) = (it for name, it in vars(tests).items() if name.startswith(f"test_thing_{number}_"))
        choices = re.findall(r"`([A-Z_]+)`", thing) + re.findall(r"(?:to|or) `([^`(]+)`", thing)
        assert not [it for it in choices if it not in inspect.getsource(test)], thing


@each_notebook
def test_no_cell_puts_a_new_choice_beside_an_old_result(path):
    assert not list(stale_mixtures([cell.source for cell in cells(path, "code")]))


def test_a_new_choice_beside_an_old_result_is_found():
    sources = ["GAME = 'Pong'", "def play(): return GAME", "size = len(play())", "half = size / 2", "print(half)"]
    assert not list(stale_mixtures(sources))
    assert list(stale_mixtures([*sources, "print(GAME, half)"])) == [("print(GAME, half)", "GAME")]


@each_notebook
@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("matplotlib", "notebooks", r"lab\.(draw|plot)_"),
        ("vizdoom", "doom", r"DoomEnv[,(]|lab\.capture"),
        ("ale_py", "atari", r"make_atari|workload"),
        ("ray", "ray", "RayVecEnv"),
    ],
)
def test_the_first_cell_names_a_missing_extra_if_the_notebook_uses_it(path, module, extra, use, monkeypatch):
    first, *others = cells(path, "code")
    monkeypatch.setitem(sys.modules, module, None)
    if any(re.search(use, cell.source) for cell in others):
        with pytest.raises(ModuleNotFoundError, match=re.escape(f'%pip install "sb3buf[{extra}]"')):
            exec(first.source, {})
    else:
        exec(first.source, {})


def test_nbval_compares_all_but_widgets_atari_s_pictures_and_the_whole_atari_table():
    for cell in (cell for path in NOTEBOOKS for cell in cells(path, "code")):
        live = STILL in stored(cell, "text/markdown") or "atari-picture" in tags(cell)
        assert ("nbval-ignore-output" in tags(cell)) == live, cell.source
        assert ("nbval-skip" in tags(cell)) == bool(re.search(r"replay_table\(GAMES, STEPS\)|def summary", cell.source))
        assert cell.execution_count, "nbval would not compare it; run notebooks/execute.py"


def test_the_stored_agent_is_better_than_chance_and_is_seen_to_hit():
    code = cells(NOTEBOOKS[3], "code")
    assert next(it for it in code if "hub.evaluate" in it.source).outputs[0].text.endswith("explains: True\n")

    (animation,) = stored(next(it for it in code if "lab.animate" in it.source), "image/png")
    frames = [np.array(it.convert("RGB"), int) for it in ImageSequence.Iterator(opened(base64.b64decode(animation)))]
    mask = np.full((4, 4), CLASS_NAMES.index("Gore"), np.uint8)  # the class of a dead monster
    gore = opened(lab.animate([DoomView(np.zeros((4, 4, 3), np.uint8), mask, mask, {})]).data).convert("RGB")
    hits = [(np.abs(it[:, -256:] - np.array(gore)[0, -1]).max(axis=2) < 16).sum() > 50 for it in frames]
    assert len(frames) > 10 and 2 <= sum(hits) < len(frames) / 2


def opened(data):
    return Image.open(io.BytesIO(data))


@each_notebook
def test_links_lead_to_files(path):
    links = [link for cell in cells(path, "markdown") for link in re.findall(r"\]\(([^)#]+)", cell.source)]
    assert links and not [link for link in links if not (path.parent / link).is_file()]


def test_the_first_notebook_and_the_readme_link_to_all():
    first, *others = NOTEBOOKS
    for page in (cells(first, "markdown")[0].source, (first.parents[1] / "README.md").read_text(encoding="utf-8")):
        assert not [path.name for path in others if f"{path.name})" not in page]


@each_notebook
def test_a_widget_is_stored_as_a_captioned_picture(path):
    for cell in cells(path, "code"):
        assert not stored(cell, WIDGET)
        if re.search(r"lab\.(scrubber|codec_explorer|memory_calculator|browse)\(", cell.source):
            assert stored(cell, "image/png") and stored(cell, "text/markdown") == [STILL]


@each_notebook
def test_no_atari_frame_is_stored(path):
    """A notebook that plays Atari may store charts, and no other pictures."""
    code = cells(path, "code")
    if any(re.search(r"make_atari|workload\(|replay_table", cell.source) for cell in code):
        pictured = [cell.source for cell in code if stored(cell, "image/png")]
        charts = "lab.plot_", "lab.memory_calculator", "plt.show()"
        assert not [source for source in pictured if re.search(r"imshow|matshow|pcolor|lab\.draw_", source)]
        assert not [source for source in pictured if not source.splitlines()[-1].startswith(charts)]
    assert not [cell.source for cell in code if "atari-picture" in tags(cell) and stored(cell, "image/png")]
