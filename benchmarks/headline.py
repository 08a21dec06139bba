"""The table of what to expect, which opens both the README and the benchmark's page."""

from benchmarks.markdown import number, table, times
from benchmarks.results import Entry, speedup

_ROWS = {
    "atari": "Atari (5 games)",
    "masks": "Doom class masks",
    "rendered": "Rendered colour (6 games: MuJoCo, Procgen, Crafter, CarRacing)",
}
_HEAD = "Frames", "A step in SB3", "In sb3buf", "Smaller", "Smaller, counting batches", "Sampling speed"


def headline(entries: dict[str, Entry]) -> dict[str, str]:
    """The block by its name, or nothing until all its workloads have been measured."""
    if not entries.keys() >= _ROWS.keys():
        return {}
    return {"headline": table(_HEAD, [[title, *_cells(entries[name])] for name, title in _ROWS.items()])}


def _cells(entry: Entry) -> list[str]:
    ours, stock = entry["rows"]["ours"], entry["rows"]["stock"]
    sizes = [f"{number(row['reported'])} B" for row in (stock, ours)]
    ratios = [times(stock[key] / ours[key]) for key in ("reported", "resident_sampled")]
    return [*sizes, *ratios, f"{speedup(entry, 256):.1f}×"]
