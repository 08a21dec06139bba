"""The site builds without a warning, has every public name, and links only to what is there."""

import functools
import inspect
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from public_names import public_objects

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("site")]


def build(source, folder):
    """As `make docs` does."""
    options = ["--fail-on-warning", "--quiet", "-c", ROOT / "docs/site", "-d", folder / "doctrees"]
    command = [sys.executable, "-m", "sphinx", *options, source, folder / "site"]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    built = build(ROOT, folder := tmp_path_factory.mktemp("build"))
    assert built.returncode == 0, built.stderr
    return folder / "site"


@functools.cache
def parsed(page):
    return BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")


@functools.cache
def anchors(page):
    return {tag["id"] for tag in parsed(page).find_all(id=True)}


def bad_addresses(site):
    """Those that lead nowhere, and those that a browser would fetch from a network. Sphinx does not check raw HTML."""
    for page in site.rglob("*.html"):
        for tag in parsed(page).select("[href], [src]"):
            address = urlsplit(text := tag.get("href", tag.get("src")))
            if address.scheme or address.netloc:
                good = tag.name == "a" or address.scheme == "data"
            else:
                target = (page.parent / unquote(address.path)).resolve() if address.path else page
                good = target.is_file() and (not address.fragment or unquote(address.fragment) in anchors(target))
            if not good:
                yield f"{page.relative_to(site)}: {text}"


def test_every_link_leads_somewhere_and_nothing_is_fetched(site):
    assert not list(bad_addresses(site))


def test_broken_links_are_found(tmp_path):
    (docs := tmp_path / "source/docs").mkdir(parents=True)
    raw = '<a href="other.html#nowhere">raw</a> <img src="http://127.0.0.1/far.png">'
    (docs / "index.md").write_text("# Contents\n\n## Pages\n\n| Page |\n|---|\n| [Other](other.md) |\n")
    links = ["gone.md", "index.md#absent", "#missing", "../gone.py", "index.md#pages"]
    (docs / "other.md").write_text(f"# Other\n\n{raw}\n\n" + "".join(f"[link]({it})\n" for it in links))
    (docs / "unlisted.md").write_text("# Unlisted\n")
    built = build(docs.parent, tmp_path)
    faults = ["'gone", "'absent'", "'missing'", "gone.py", "unlisted"]
    assert built.returncode and [it for it in faults if it not in built.stderr] == [] and "pages" not in built.stderr
    found = set(bad_addresses(tmp_path / "site"))
    assert {"docs/other.html: other.html#nowhere", "docs/other.html: http://127.0.0.1/far.png"} <= found


def test_the_reference_describes_every_public_name(site):
    entries = parsed(site / "docs/api.html").select("dl.py > dt[id]")
    described = {it["id"] for it in entries if it.find_next_sibling("dd").get_text().strip()}
    missing, seen = [], []
    for name, value in public_objects():
        if inspect.ismodule(value) or any(value is it for it in seen):
            continue  # its names come by themselves, or it has a shorter name
        seen.append(value)
        members = own_members(value) if inspect.isclass(value) and "Dict" not in name else []
        missing += [it for it in (name, *(f"{name}.{member}" for member in members)) if it not in described]
    assert not missing
    replay = parsed(site / "docs/api.html").find(id="sb3buf.CompressedReplayBuffer")
    assert "n_steps" in replay.get_text() and "compression_method" in replay.find_next_sibling("dd").get_text()


def own_members(cls):
    """Its public methods and properties, apart from those that another library's class has already."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sb3buf")]
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    members = {name: it for base in ours for name, it in vars(base).items() if name[0] != "_" and name not in theirs}
    callables = [name for name, it in members.items() if inspect.isroutine(it) or isinstance(it, property)]
    # The package's own parts call these, and the manual says that they may change.
    return [name for name in callables if ":meta private:" not in (inspect.getdoc(getattr(cls, name)) or "")]


def test_the_notebooks_come_with_their_pictures(site):
    notebooks = sorted(ROOT.glob("notebooks/*.ipynb"))
    assert notebooks and all(parsed(site / f"notebooks/{it.stem}.html").select(".cell_output img") for it in notebooks)


def test_the_entry_of_each_buffer_links_to_the_compression_arguments(site):
    entries = parsed(site / "docs/api.html").select('dl.class > dt[id$="Buffer"]')
    assert len(entries) > 10
    assert [it["id"] for it in entries if not it.find_next_sibling("dd").select('a[href^="arguments.html"]')] == []
