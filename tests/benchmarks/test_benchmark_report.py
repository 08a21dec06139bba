"""The benchmark's pages, written from made-up results."""

import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import installs, report, summaries, tables
from benchmarks.contenders import CONTENDERS, REVISION, Contender
from benchmarks.workloads import CROWD, GAMES, MILLION, RENDERED, UNTUNED


@pytest.fixture(autouse=True)
def copied_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PAGES", [Path(shutil.copy(page, tmp_path)) for page in report.PAGES])
    monkeypatch.setattr(report, "IMAGE", tmp_path / "plot.png")


def blocks(name):
    """That block's text on each page that has it."""
    parts = (page.read_text(encoding="utf-8").partition(f"<!-- begin {name} -->") for page in report.PAGES)
    return [rest.partition("<!-- end")[0] for _, found, rest in parts if found]


def cells(text, start):
    return [[it.strip() for it in line.split("|")[2:-1]] for line in text.splitlines() if line.startswith(f"| {start}")]


def row(size, seconds):
    sizes = dict.fromkeys(("resident", "resident_sampled", "reported", "batch_bytes"), float(size))
    return sizes | {"cut": False, "add": seconds, "sample": {"32": 0.25, "256": seconds}, "exact": 1, "codec": "some"}


def entry(size=100, seconds=1.0):
    rows = {"ours": row(size, seconds), "ours-1": row(size, 2 * seconds), "stock": row(1000, 1.0)}
    return {
        "rows": rows,
        "failures": {},
        "limits": {"png": 200.0, "zstd-3": 9.0},
        "plain_fill": {"32": 0.1, "256": 0.1},
    }


def everything():
    others = dict.fromkeys([*GAMES, "float-masks", "float-MsPacman", "rgb", "rgb+mask", "noise"], entry())
    return {
        "peers": others | {"masks": entry(8, 0.4), "vectors": entry(2000)},
        "rendered": {game.name: entry(seconds=64.0 if game is RENDERED[2] else 1.0) for game in RENDERED},
        "untuned": {game.name: entry(seconds=100.0 if game is UNTUNED[1] else 1.0) for game in UNTUNED},
        "waiting": {"rgb": [{"Wait of a learner that sleeps, µs": it} for it in (1.0, 9.0, 4.0)]},
        "other": {CROWD.name: entry(seconds=1.25)},
        "million": {MILLION.name: [{"Resident, B": 9.0, "Reported, B": 1.0}, {"Resident, B": 6.0, "Reported, B": 5.0}]},
        "training": {"ppo-masks": [{"sb3buf ÷ stock": 0.9799}], "dqn-atari": [{"sb3buf ÷ stock": 1.5}]},
        "startup": {"masks": [{"Compiling, s": 3.0}], "rgb": [{"Compiling, s": 21.0}]},
    }


@pytest.mark.parametrize(
    ("section", "entries", "shown"),
    [
        ("stall", {"masks": [{"Slots": 5000, "Longest add, µs": 0.077}]}, "| 5,000 |          77,000 |"),
        ("million", {"Pong": [{"Add, µs": 0.043}, {"File, MB": 25e6}]}, "43,000 |\n\n| File, MB |"),
        ("untuned", {UNTUNED[0].name: entry(4321)}, "4,321"),
        ("rendered", {RENDERED[0].name: entry(4321)}, "21.6×"),
    ],
)
def test_one_section_is_written_and_the_others_stay(section, entries, shown):
    before = {name: blocks(name) for name in ("peers", "headline", "targets", "losses")}
    kept = report.report({section: entries, "machine": "An abacus."})
    assert shown in blocks(section)[0] and "An abacus." in blocks("machine")[0]
    assert all(blocks(name) == text != [] for name, text in before.items()) and not report.IMAGE.exists()
    assert set(kept) >= set(before) and section not in kept


def test_the_summaries_follow_from_the_sections():
    assert len(blocks("headline")) == 2 and len(set(blocks("headline"))) == 1
    named = [[line.split("|")[1:4] for line in blocks("targets")[0].replace(" ", "").splitlines()[4:]]]
    report.report(everything())
    [headline], [targets], [losses] = set(blocks("headline")), blocks("targets"), blocks("losses")
    assert cells(headline, "Doom class masks") == [["1,000 B", "8.00 B", "125×", "125×", "2.5×"]]
    assert named == [[line.split("|")[1:4] for line in targets.replace(" ", "").splitlines()[4:]]]
    assert [it[2:] for it in cells(targets, "")[2:]] == [
        *[["1.00×", "**missed**"]] * 2,
        ["2.50×", "met"],
        ["0.50×", "met"],
        ["0.50×", "**missed**"],  # the sixth root of 1/64
        ["1.00×", "**missed**"],
        ["0.01×", "**missed**"],
        ["1.00×", "met"],
        ["0.25×", "met"],
        ["0.50×", "**missed**"],
        ["0.80×", "met"],
        ["1.20×", "met"],
        ["0.9799×", "**missed**"],
        ["1.50×", "met"],
        ["21.0 s", "**missed**"],
    ]
    assert ["resident, B", "stock SB3", "1,000", "2,000", "2.00×"] in cells(losses, "17-float vectors")
    assert not cells(losses, "Doom masks  ") and report.IMAGE.exists()


def test_a_target_is_met_at_its_bound():
    assert [summaries.target("", "", 2.0, **{side: 2})["Outcome"] for side in ("most", "least")] == ["met", "met"]


def test_a_revision_is_compared_with_the_checkout(monkeypatch):
    monkeypatch.setitem(CONTENDERS, REVISION, Contender("sb3buf at v1", "adapters.Ours"))
    compared = entry(90, 0.5)
    compared["rows"][REVISION] = row(100, 2.0)
    assert "v1: size 0.900×, add time 0.250×, speed 1.00× at batch 32 and 4.00× at" in tables.contenders(compared)


def test_any_revision_is_unpacked_and_other_text_is_refused(tmp_path, monkeypatch):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=", *words], cwd=tmp_path, check=True)

    monkeypatch.setattr(installs, "ROOT", tmp_path)
    monkeypatch.setattr(installs, "CACHE", tmp_path / "cache")
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message=empty")
    (tmp_path / "sb3buf").mkdir()
    for text in ("old", "new"):
        (tmp_path / "sb3buf" / "file").write_text(text)
        git("add", "sb3buf")
        git("commit", "--quiet", f"--message={text}")
    assert [(installs.unpack(it) / "sb3buf" / "file").read_text() for it in ("HEAD~1", "HEAD")] == ["old", "new"]
    for revision, cause in {"nowhere": "no revision", "--all": "no revision", "HEAD~2": "no sb3buf package"}.items():
        with pytest.raises(ValueError, match=cause):
            installs.unpack(revision)
