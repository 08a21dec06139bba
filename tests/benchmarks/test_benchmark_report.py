"""The benchmark's pages, written from made-up results."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import installs, report, sections, tables
from benchmarks.contenders import CONTENDERS, REVISION, Contender
from benchmarks.workloads import MAIN, MILLION, OTHER, RENDERED, UNTUNED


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
    sizes = dict.fromkeys(("resident", "resident_sampled", "reported"), float(size))
    times = {"add": seconds, "sample": {"32": 0.25, "256": seconds}}
    return sizes | times | {"transitions": 3000, "batch_bytes": 2e6, "cut": False, "exact": 1, "codec": "some"}


def entry(size=100, seconds=1.0):
    rows = {"ours": row(size, seconds), "ours-1": row(size, 2 * seconds), "stock": row(1000, 1.0)}
    return {
        "rows": rows,
        "failures": {},
        "limits": {"png": 200.0, "zstd-3": 9.0},
        "plain_fill": {"32": 0.1, "256": 0.1},
    }


def everything():
    def alike(workloads):
        return {workload.name: entry() for workload in workloads}

    return {
        "peers": alike(MAIN) | {"masks": entry(8, 0.4), "Seaquest": entry(seconds=0.5)},
        "rendered": alike(RENDERED) | {RENDERED[2].name: entry(seconds=64.0)},
        "untuned": alike(UNTUNED),
        "other": alike(OTHER),
        "million": {MILLION.name: [{"Data": MILLION.name, "Frames, MB": 48e6, "Batches, MB": 2e6}]},
    }


@pytest.mark.parametrize(
    ("section", "entries", "shown"),
    [
        ("stall", {"masks": [{"Slots": 5000, "Longest add, µs": 0.077}]}, "| 5,000 |          77,000 |"),
        ("gpu", {"gpu": [{"Add, µs": 0.043}, {"File, MB": 25e6}]}, "43,000 |\n\n| File, MB |"),
    ],
)
def test_one_section_is_written_and_the_others_stay(section, entries, shown):
    before = {name: blocks(name) for name in ("games", "headline", "peer_sizes", "disk")}
    kept = report.report({section: entries, "untuned": {UNTUNED[0].name: entry()}, "machine": "An abacus."})
    assert shown in blocks(section)[0] and "An abacus." in blocks("machine")[0]
    assert all(blocks(name) == text != [] for name, text in before.items()) and not report.IMAGE.exists()
    assert set(kept) >= set(before) and section not in kept


def test_the_summaries_follow_from_the_sections():
    assert len(blocks("headline")) == 2 and len(set(blocks("headline"))) == 1
    report.report(everything())
    [headline] = set(blocks("headline"))
    assert cells(headline, "Atari, Seaquest") == [["1.00 GB", "50.0 MB", "20.0×", "2.0×", "measured"]]
    assert cells(headline, "Doom class") == [["1.00 GB", "10.0 MB", "100×", "2.5×", "extrapolated from 3,000 steps"]]
    assert cells(headline, "Rendered")[0][3] == "0.5×"  # the sixth root of 1/64
    assert cells(blocks("games")[0], "masks") == [["1,000", "8.00", "0.04×", "0.40×", "–", "2.50×"]]
    assert cells(blocks("peer_sizes")[0], "stock") == [[*["1,000"] * 5, "all"]]
    assert cells(blocks("peer_speeds")[0], "sb3buf, one")[0][0] == "1.25×"
    assert report.IMAGE.exists()


def test_each_section_has_one_filled_table_and_each_table_a_section():
    manual = "".join(page.read_text(encoding="utf-8") for page in report.PAGES if page.name != "README.md")
    names = re.findall(r"<!-- begin (\w+) -->\n\n\S", manual)
    own = {*sections.SECTIONS, *sections.APART} - set(tables.COMPARED)
    assert sorted(names) == sorted([*own, "machine", "headline", "games", "peer_sizes", "peer_speeds"])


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
