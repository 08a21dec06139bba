"""Keeps the results, and writes them into the README and the manual, between their marker comments."""

import json
import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks import summaries
from benchmarks.markdown import table
from benchmarks.tables import COMPARED, with_means
from benchmarks.workloads import CACHE, MILLION, ROOT, TITLES

RESULTS = CACHE / "figures.json"  # by section and then by workload, what ``sections`` yields
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "gpu.md"
IMAGE = ROOT / "docs" / "images" / "benchmark.png"
_BLOCK = re.compile(r"(<!-- begin (\w+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def load() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def store(section: str, name: str, entry: Any) -> None:
    results = load()
    if section != "gpu":  # which names its own machine
        results["machine"] = _machine()
    results.setdefault(section, {})[name] = entry
    partial = RESULTS.with_suffix(".partial")
    partial.parent.mkdir(exist_ok=True)
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(RESULTS)


def report(results: dict[str, Any]) -> list[str]:
    """Returns the blocks that stay as they are, for want of results. So a fresh clone can run one section again."""
    blocks = {}
    entries = {}
    for section, measured in results.items():
        if section == "machine":
            blocks[section] = measured
        elif section in COMPARED:
            entries |= measured
        else:
            blocks[section] = table(row for rows in measured.values() for row in rows)

    compared = with_means(entries)
    for summary in (summaries.games, summaries.peer_sizes, summaries.peer_speeds):
        with suppress(KeyError):
            blocks[summary.__name__] = table(summary(compared))
    with suppress(KeyError):
        [million] = results["million"][MILLION.name]
        blocks["headline"] = table(summaries.headline(compared, million))
    if compared.keys() >= TITLES.keys():
        from benchmarks.plot import plot  # matplotlib is slow to import, and a quick run needs none of it

        plot(compared, IMAGE)

    def rewrite(match: re.Match[str]) -> str:
        return f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}" if match[2] in blocks else match[0]

    texts = {page: page.read_text(encoding="utf-8") for page in PAGES}
    for page, text in texts.items():
        page.write_text(_BLOCK.sub(rewrite, text), encoding="utf-8")
    return sorted({match[2] for text in texts.values() for match in _BLOCK.finditer(text)} - blocks.keys())


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    packages = ", ".join(f"{name} {version(name)}" for name in ("stable-baselines3", "torch", "numpy", "numba"))
    threads = "".join(
        f", `{name}={os.environ[name]}`" for name in ("OMP_NUM_THREADS", "SB3BUF_THREADS") if name in os.environ
    )
    return (
        f"{cpu}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {packages}{threads}."
    )
