"""The tables that draw on several sections. Each raises KeyError if a workload that it needs has not been measured."""

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.markdown import Row, number, times
from benchmarks.tables import Comparison, speedup

_HEADLINE = {
    "atari": "Atari, mean of 5 games",
    "masks": "Doom class masks",
    "rgb+mask": "Doom's screen and mask",
    "rendered": "Rendered colour, mean of 6 games",
}
_AGAINST_PEERS = {"masks": "Masks", "atari": "Atari", "rendered": "Rendered", "rgb": "Screen", "vectors": "Vectors"}
_MILLION = 1_000_000


def headline(compared: dict[str, Comparison], million: Row) -> Iterator[Row]:
    """What a million steps take. Stock SB3 cannot hold them here, so each speed is that of a short buffer."""
    held = million["Frames, MB"] + million["Batches, MB"]
    yield _headline_row(f"Atari, {million['Data']}", compared[million["Data"]], held, "measured")
    for name, title in _HEADLINE.items():
        ours = compared[name]["rows"]["ours"]
        held = ours["reported"] * _MILLION + ours["batch_bytes"]
        yield _headline_row(title, compared[name], held, f"extrapolated from {ours['transitions']:,.0f} steps")


def _headline_row(title: str, entry: Comparison, held: float, source: str) -> Row:
    stock = entry["rows"]["stock"]["reported"] * _MILLION
    return {
        "Frames": title,
        "A million steps in SB3": _size(stock),
        "In sb3buf": _size(held),
        "Smaller": times(stock / held),
        "Sampling speed": f"{speedup(entry, 256):.1f}×",
        "Our size is": source,
    }


def _size(nbytes: float) -> str:
    if nbytes >= 1e9:
        return f"{number(nbytes / 1e9)} GB"
    return f"{number(nbytes / 1e6)} MB"


def games(compared: dict[str, Comparison]) -> Iterator[Row]:
    for workload in (*workloads.MAIN, *workloads.RENDERED, *workloads.UNTUNED, *workloads.OTHER):
        entry = compared[workload.name]
        ours = entry["rows"]["ours"]
        stock = entry["rows"]["stock"]
        png = entry["limits"].get("png")
        yield {
            "Data": workload.name,
            "Stock, B": stock["reported"],
            "sb3buf, B": ours["reported"],
            "Size ÷ PNG": ours["reported"] / png if png else None,
            "Add time ÷ stock": ours["add"] / stock["add"],
            "Speed at 32 ÷ stock": None if workload.rollout else speedup(entry, 32),
            "Speed at 256 ÷ stock": speedup(entry, 256),
        }


def peer_sizes(compared: dict[str, Comparison]) -> Iterator[Row]:
    for name, row in _against_peers(compared, lambda entry, name: entry["rows"][name]["resident"]):
        exact = compared["atari"]["rows"][name]["exact"]
        yield row | {"Exact": "all" if exact == 1 else f"{min(exact, 0.999):.1%}"}


def peer_speeds(compared: dict[str, Comparison]) -> Iterator[Row]:
    for name, row in _against_peers(compared, lambda entry, name: times(speedup(entry, 256, name))):
        if name != "stock":
            yield row


def _against_peers(
    compared: dict[str, Comparison], figure: Callable[[Comparison, str], Any]
) -> Iterator[tuple[str, Row]]:
    for name in compared["atari"]["rows"]:  # every contender can hold Atari
        row: Row = {"Contender": CONTENDERS[name].label}
        for data, title in _AGAINST_PEERS.items():
            entry = compared[data]
            row[title] = figure(entry, name) if name in entry["rows"] else None
        yield name, row
