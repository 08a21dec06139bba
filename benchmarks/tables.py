"""Each section's results as tables."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from statistics import harmonic_mean

from benchmarks.contenders import CONTENDERS
from benchmarks.markdown import MISSING, megabytes, microseconds, number, table, times
from benchmarks.results import MEANS, TITLES, Entry, comparison, comparisons, per_transition, speedup

Section = dict[str, Entry]

_LIMITS = {
    "distinct": "distinct frames",
    "gzip-9": "per-frame gzip9",
    "zstd-3": "per-frame zstd3",
    "png": "PNG",
    "webp": "lossless WebP",
    "solid": "solid zstd19",
}
_RUNS = {"ppo-masks": "PPO on masks", "dqn-atari": "DQN on MsPacman"}


def contenders(entry: Entry) -> str:
    """One comparison: a row for each contender, then the limits."""
    rows, floor = entry["rows"], entry["plain_fill"]
    stock = rows.get("stock", {}).get("sample")

    def speeds(seconds: dict[str, float]) -> list[str]:
        return [microseconds(seconds[n]) + (f" ({times(stock[n] / seconds[n])})" if stock else "") for n in floor]

    head = ["Contender", "Resident, B", "After sampling, B", "Reported, B", "Add, µs"]
    head += [*(f"Batch of {size}, µs" for size in floor), "Exact"]
    lines = [
        [
            CONTENDERS[name].label + (" †" if row["cut"] else ""),
            *(number(row.get(key)) for key in ("resident", "resident_sampled", "reported")),
            microseconds(row["add"]),
            *speeds(row["sample"]),
            "all" if row["exact"] == 1 else f"{min(row['exact'], 0.999):.1%}",
        ]
        for name, row in rows.items()
    ]
    lines.append(["*plain fill*", *[""] * 4, *speeds(floor), ""])
    notes = "Limits, B: " + ", ".join(f"{_LIMITS[name]} {number(size)}" for name, size in entry["limits"].items()) + "."
    if "ours" in rows:
        ours = rows["ours"]
        notes += f" sb3buf's codec: `{ours['codec']}`." if ours["codec"] else ""
        notes += f" sb3buf's reusable batch memory: {megabytes(ours['batch_bytes'])}."
        if stock:
            stored, whole = (rows["stock"][key] / ours[key] for key in ("reported", "resident_sampled"))
            notes += f" It is {times(stored)} smaller than stock as stored, and {times(whole)} resident with batches."
    for name, error in entry["failures"].items():
        notes += f" {CONTENDERS[name].label} fails here: `{error}`."
    return f"{table(head, lines)}\n\n{notes}"


def peers(section: Section) -> str:
    """The workloads that have a title, with a row for each game after a mean."""
    entries = comparisons(section)
    parts = []
    for name, title in TITLES.items():
        games = {game: section[game] for game in MEANS.get(name, ()) if game in section}
        if name in entries:
            parts += [f"### {title}", contenders(entries[name])]
        if games:
            parts += [f"sb3buf on each {name} game:", other(games)]
    return "\n\n".join(parts)


_COLUMNS: dict[str, Callable[[Entry], str]] = {
    "Codec": lambda entry: entry["rows"]["ours"]["codec"],
    "Stock, B": lambda entry: number(entry["rows"]["stock"]["reported"]),
    "Per-frame zstd3, B": lambda entry: number(entry["limits"]["zstd-3"]),
    "PNG, B": lambda entry: number(entry["limits"]["png"]),
    "WebP, B": lambda entry: number(entry["limits"]["webp"]),
    "sb3buf 0.1, B": lambda entry: number(entry["rows"]["release"]["reported"]),
    "sb3buf, B": lambda entry: number(entry["rows"]["ours"]["reported"]),
    "Size ÷ PNG": lambda entry: times(entry["rows"]["ours"]["reported"] / entry["limits"]["png"]),
    "Resident, B": lambda entry: number(entry["rows"]["ours"]["resident"]),
    "Add time ÷ stock's": lambda entry: times(entry["rows"]["ours"]["add"] / entry["rows"]["stock"]["add"]),
    "Speed at 32 ÷ stock's": lambda entry: times(speedup(entry, 32)),
    "Speed at 256 ÷ stock's": lambda entry: times(speedup(entry, 256)),
    "Speed at 256 ÷ 0.1's": lambda entry: times(speedup(entry, 256, against="release")),
}


def other(section: Section) -> str:
    """A row for each workload, in the columns that any of them has a figure for."""
    cells: dict[str, dict[str, str]] = {name: {} for name in section}
    for (name, entry), (label, show) in product(section.items(), _COLUMNS.items()):
        with suppress(KeyError):
            cells[name][label] = show(comparison(entry))
    head = [label for label in _COLUMNS if any(label in row for row in cells.values())]
    lines = [[name, *(row.get(label, MISSING) for label in head)] for name, row in cells.items()]
    return table(["Data", *head], lines, text_columns=2)


def laps(section: Section) -> str:
    [rows] = section.values()
    lines = [[CONTENDERS[name].label, *map(microseconds, seconds)] for name, seconds in rows.items()]
    count = max(map(len, rows.values()), default=0)
    return table(["Contender", *(f"Lap {lap + 1}, µs" for lap in range(count))], lines)


def stall(section: Section) -> str:
    [rows] = section.values()
    lines = [
        [CONTENDERS[name].label, f"{row['slots']:,}", microseconds(row["median"]), microseconds(row["longest"])]
        for name, row in rows.items()
    ]
    return table(["Contender", "Slots", "Median add, µs", "Longest add, µs"], lines)


def scaling(section: Section) -> str:
    head = ["Data", "Transitions", "Reported, B", "Resident, B", "Add, µs", "Batch of 32, µs", "Batch of 256, µs"]
    lines = [
        [
            name,
            f"{row['transitions']:,}",
            number(row["reported"]),
            number(row["resident"]),
            microseconds(row["add"]),
            *(microseconds(row["sample"][size]) if size in row["sample"] else MISSING for size in ("32", "256")),
        ]
        for name, entry in section.items()
        for row in map(per_transition, (entry["small"], entry["large"]))
    ]
    return table(head, lines)


def million(section: Section) -> str:
    [large] = (entry["large"] for entry in section.values())
    lines = [
        ["`observation_nbytes`", megabytes(large["reported"])],
        ["SB3's arrays of actions, rewards and flags", megabytes(large["scalar_bytes"])],
        ["Resident growth after filling", megabytes(large["resident"])],
        ["Reusable batch memory", megabytes(large["batch_bytes"])],
        ["Resident growth after sampling", megabytes(large["resident_sampled"])],
        ["File", megabytes(large["file_bytes"])],
        ["`sb3buf.save`", f"{number(large['save'])} s"],
        ["`sb3buf.load`", f"{number(large['load'])} s"],
    ]
    return scaling(section) + "\n\n" + table([f"At {large['transitions']:,} transitions", "Measured"], lines)


def priorities(section: Section) -> str:
    [rows] = section.values()
    head = ["Contender", "Uniform batch, µs", "Prioritized batch and update, µs", "Priorities, B a slot"]
    lines = [
        [
            CONTENDERS[name].label,
            microseconds(row["uniform"]),
            microseconds(row["prioritized"]),
            number(row["slot_bytes"]),
        ]
        for name, row in rows.items()
    ]
    return table(head, lines)


def training(section: Section) -> str:
    def spread(speeds: list[float]) -> str:
        return f"{number(harmonic_mean(speeds))} ({number(min(speeds))}–{number(max(speeds))})"

    lines = [
        [
            _RUNS[name],
            spread(entry["stock"]),
            spread(entry["ours"]),
            times(harmonic_mean(entry["ours"]) / harmonic_mean(entry["stock"])),
            "yes" if entry["same_weights"] else "no",
        ]
        for name, entry in section.items()
    ]
    return table(["Run", "Stock, steps/s", "sb3buf, steps/s", "Ratio", "Same final weights"], lines)


def startup(section: Section) -> str:
    head = ["Data", "Compiling, s", "First batch, empty cache, s", "First batch, warm cache, s"]
    lines = [[name, *(number(entry[key]) for key in ("compile", "cold", "warm"))] for name, entry in section.items()]
    return table(head, lines)


TABLES: dict[str, Callable[[Section], str]] = {
    "peers": peers,
    "rendered": peers,
    "untuned": other,
    "other": other,
    "laps": laps,
    "stall": stall,
    "million": million,
    "tenfold": scaling,
    "priorities": priorities,
    "training": training,
    "startup": startup,
}
