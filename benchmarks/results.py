"""The results file, and the figures that tables, targets and plot all derive from it.

The file maps each section to its workloads, and those to what ``sections`` yields for them.
"""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import psutil

from benchmarks.workloads import CACHE, GAMES, RENDERED

PATH = CACHE / "results.json"
Entry = dict[str, Any]

TITLES = {
    "masks": "Doom masks",
    "atari": "Atari, geometric mean of five games",
    "rendered": "Rendered, geometric mean of six games",
    "float-masks": "Doom masks as float32",
    "float-MsPacman": "MsPacman as float32",
    "rgb": "Doom RGB",
    "noise": "Noise",
    "vectors": "17-float vectors",
}
MEANS = {"atari": GAMES, "rendered": tuple(game.name for game in RENDERED)}
_SIZES = "resident", "resident_sampled", "reported"


def load() -> dict[str, Any]:
    return json.loads(PATH.read_text()) if PATH.exists() else {}


def store(section: str, name: str, entry: Entry) -> None:
    results = load()
    results.setdefault(section, {})[name] = entry
    results["machine"] = _machine()
    partial = PATH.with_suffix(".partial")
    partial.parent.mkdir(exist_ok=True)
    partial.write_text(json.dumps(results, indent=1))
    partial.replace(PATH)


def per_transition(row: Entry) -> Entry:
    """A measured row with its sizes divided by the transitions that it held."""
    return row | {key: row[key] / row["transitions"] for key in _SIZES if key in row}


def comparison(entry: Entry) -> Entry:
    """One workload's rows with sizes per transition, and ``cut`` on those that held only a part of it."""
    rows = entry["rows"].items()
    cut = {name: per_transition(row) | {"cut": row["transitions"] < entry["transitions"]} for name, row in rows}
    return entry | {"rows": cut}


def comparisons(section: dict[str, Entry]) -> dict[str, Entry]:
    """Each workload's comparison, and the geometric mean of each group in ``MEANS`` that is complete."""
    entries = {name: comparison(entry) for name, entry in section.items()}
    for group, games in MEANS.items():
        if all(game in entries for game in games):
            entries[group] = _combine([entries[game] for game in games])
    return entries


def all_comparisons(results: dict[str, Any]) -> dict[str, Entry]:
    sections = (results.get(name, {}) for name in ("peers", "rendered", "untuned", "other"))
    return comparisons({name: entry for section in sections for name, entry in section.items()})


def speedup(entry: Entry, size: int, name: str = "ours", against: str = "stock") -> float:
    return entry["rows"][against]["sample"][str(size)] / entry["rows"][name]["sample"][str(size)]


def _combine(values: list[Any], key: str = "") -> Any:
    if isinstance(values[0], dict):
        shared = [name for name in values[0] if all(name in value for value in values)]
        return {name: _combine([value[name] for value in values], name) for name in shared}
    if key == "codec":
        return values[0] if len(set(values)) == 1 else ""
    if isinstance(values[0], str):
        return ", ".join(dict.fromkeys(values))
    if key == "cut":
        return any(values)
    return mean(values) if key == "exact" or min(values) <= 0 else geometric_mean(values)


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
