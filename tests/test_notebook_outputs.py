"""The notebooks as they are stored, and how their outputs are compared."""

import ast
import re

import nbformat
import pytest
from notebook_support import masked

from notebooks.execute import NOTEBOOKS, STILL, WIDGET, tags
from sb3buf import lab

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
        return masked(repr(lab.Table(["Size", "Time"], [(size, time), ("2 B", neighbour)])))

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
    if any(re.search(r"make_atari|workload\(", cell.source) for cell in code):
        pictured = [cell.source for cell in code if stored(cell, "image/png")]
        assert not [source for source in pictured if not source.splitlines()[-1].startswith("lab.plot_")]
    assert not [cell.source for cell in code if "atari-picture" in tags(cell) and stored(cell, "image/png")]
