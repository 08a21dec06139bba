"""The benchmark's page, written from a part of the results."""

import shutil
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.targets import verdicts
from benchmarks.workloads import CROWD, GAMES, LOOPED, RENDERED, UNTUNED


@pytest.fixture(autouse=True)
def copied_pages(tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for name in ("PAGE", "README"):
        monkeypatch.setattr(report, name, Path(shutil.copy(getattr(report, name), tmp_path)))


def block(text, name):
    return text.partition(f"<!-- begin {name} -->")[2].partition("<!-- end")[0]


def row(size, seconds):
    sizes = dict.fromkeys(("resident", "resident_sampled", "reported", "batch_bytes"), 10 * size)
    return sizes | {"transitions": 10, "add": seconds, "sample": {"256": seconds}, "exact": 1, "codec": "some"}


def entry(size=100, seconds=1):
    rows = {"ours": row(size, seconds), "release": row(100, 1), "stock": row(1000, 1)}
    limits = {"png": 100, "zstd-3": 100}
    return {"transitions": 10, "rows": rows, "failures": {}, "limits": limits, "plain_fill": {"256": 0.1}}


def outcomes(results):
    return [(one.measured, one.outcome) for one in verdicts(results) if one.outcome != "not run"]


@pytest.mark.parametrize(
    ("size", "seconds", "outcome"), [(104, 1, ("0", "met")), (106, 0.6, ("1", "missed")), (200, 0.5, ("0", "met"))]
)
def test_an_untuned_game_may_grow_only_if_it_is_twice_as_fast(size, seconds, outcome):
    games = {game.name: entry() for game in UNTUNED} | {UNTUNED[0].name: entry(size, seconds)}
    assert outcomes({"untuned": games}) == [outcome]


def test_many_envs_are_judged_by_their_worst_lap():
    assert outcomes({"laps": {CROWD.name: {"ours": [2, 5, 3], "stock": [1, 1, 1]}}}) == [("5.00×", "missed")]


def test_priorities_are_judged_by_cpprbs_speed_and_by_their_size():
    rows = {"ours": {"prioritized": 4, "slot_bytes": 18.3}, "cpprb": {"prioritized": 3, "slot_bytes": 99}}
    assert outcomes({"priorities": {"vectors": rows}}) == [("0.75×", "missed"), ("18.3 B", "met")]


@pytest.mark.parametrize(
    ("section", "entries", "shown"),
    [
        ("stall", {LOOPED.name: {"ours": {"slots": 5, "median": 0.001, "longest": 0.077}}}, "77,000"),
        ("priorities", {"vectors": {"ours": {"uniform": 1, "prioritized": 0.043, "slot_bytes": 3}}}, "43,000"),
        ("untuned", {UNTUNED[0].name: entry(4321)}, "4,321"),
        ("rendered", {RENDERED[0].name: entry(4321)}, "43.2×"),
    ],
)
def test_one_section_is_written_and_the_others_stay(section, entries, shown):
    before = report.PAGE.read_text(encoding="utf-8")
    report.report({section: entries, "machine": "An abacus."})
    after = report.PAGE.read_text(encoding="utf-8")
    assert shown in block(after, section)
    assert "not run" in block(after, "targets")
    assert "An abacus." in block(after, "machine")
    assert block(after, "peers") == block(before, "peers") != ""


def test_the_readme_and_the_page_open_with_the_same_measured_table():
    def headlines():
        return {block(page.read_text(encoding="utf-8"), "headline") for page in (report.PAGE, report.README)}

    assert len(headlines()) == 1
    peers = {"masks": entry(8, 0.4)} | {game: entry() for game in GAMES}
    report.report({"peers": peers, "rendered": {game.name: entry() for game in RENDERED}, "machine": ""})
    [table] = headlines()
    [masks] = [line for line in table.splitlines() if "masks" in line]
    assert [cell.strip() for cell in masks.split("|")[2:-1]] == ["1,000 B", "8.00 B", "125×", "125×", "2.5×"]
