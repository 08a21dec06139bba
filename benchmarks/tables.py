"""Comparisons of contenders, their means, and how the terminal shows one."""

from statistics import geometric_mean, mean
from typing import Any

from benchmarks.contenders import CONTENDERS, REVISION
from benchmarks.markdown import Row, number, table, times
from benchmarks.workloads import GROUPS

Comparison = dict[str, Any]  # what ``Run.compare`` gives
COMPARED = "peers", "rendered", "untuned", "other"  # the sections that give those; the others give rows

_LIMITS = {"zstd-3": "per-frame zstd3", "png": "PNG", "solid": "solid zstd19"}


def with_means(entries: dict[str, Comparison]) -> dict[str, Comparison]:
    """The same, and the geometric mean of each group of games that is complete."""
    complete = {group: games for group, games in GROUPS.items() if entries.keys() >= set(games)}
    return entries | {group: _mean([entries[game] for game in games]) for group, games in complete.items()}


def speedup(entry: Comparison, size: int | str, name: str = "ours", against: str = "stock") -> float:
    return entry["rows"][against]["sample"][str(size)] / entry["rows"][name]["sample"][str(size)]


def contenders(entry: Comparison) -> str:
    """One comparison: a row for each contender, then the limits."""
    rows, stock = entry["rows"], entry["rows"].get("stock")

    def batches(sample: dict[str, float]) -> Row:
        return {
            f"Batch of {size}, µs": f"{number(1e6 * it)} ({times(stock['sample'][size] / it)})" if stock else it
            for size, it in sample.items()
        }

    lines = [
        {
            "Contender": CONTENDERS[name].label + " †" * row["cut"],
            "Resident, B": row["resident"],
            "After sampling, B": row["resident_sampled"],
            "Reported, B": row.get("reported"),
            "Add, µs": row["add"],
            **batches(row["sample"]),
            "Exact": "all" if row["exact"] == 1 else f"{min(row['exact'], 0.999):.1%}",
        }
        for name, row in rows.items()
    ]
    lines += [dict.fromkeys(it, "") | {"Contender": "*plain fill*"} | batches(entry["plain_fill"]) for it in lines[:1]]
    notes = [f"Limits, B: {', '.join(f'{_LIMITS[name]} {number(it)}' for name, it in entry['limits'].items())}."]
    if ours := rows.get("ours"):
        notes += [f"sb3buf's codec: `{ours['codec']}`."] * bool(ours["codec"])
        notes.append(f"sb3buf's reusable batch memory: {number(ours['batch_bytes'] / 1e6)} MB.")
    if ours and stock:
        stored, whole = (times(stock[key] / ours[key]) for key in ("reported", "resident_sampled"))
        notes.append(f"It is {stored} smaller than stock as stored, and {whole} resident with batches.")
    if ours and REVISION in rows:
        size, add = (f"{ours[key] / rows[REVISION][key]:.3f}×" for key in ("reported", "add"))
        speeds = " and ".join(f"{times(speedup(entry, it, against=REVISION))} at batch {it}" for it in ours["sample"])
        notes.append(f"Against {CONTENDERS[REVISION].label}: size {size}, add time {add}, speed {speeds}.")
    notes += [f"{CONTENDERS[name].label} fails here: `{error}`." for name, error in entry["failures"].items()]
    return f"{table(lines)}\n\n{' '.join(notes)}"


def _mean(values: list[Any], key: str = "") -> Any:
    if isinstance(values[0], dict):
        shared = [name for name in values[0] if all(name in value for value in values)]
        return {name: _mean([value[name] for value in values], name) for name in shared}
    if isinstance(values[0], str):
        kinds = dict.fromkeys(values)
        return "" if key == "codec" and len(kinds) > 1 else ", ".join(kinds)
    if key == "cut":
        return any(values)
    return mean(values) if key == "exact" or min(values) <= 0 else geometric_mean(values)
