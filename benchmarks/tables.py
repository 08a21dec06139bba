"""Each section's results as tables."""

from collections.abc import Callable
from statistics import harmonic_mean

from benchmarks.contenders import CONTENDERS
from benchmarks.markdown import MISSING, megabytes, microseconds, number, table, times
from benchmarks.results import TITLES, Entry, comparison, comparisons, per_transition, speedup
from benchmarks.workloads import GAMES

Section = dict[str, Entry]

_LIMITS = {
    "distinct": "distinct frames",
    "gzip-9": "per-frame gzip-9",
    "zstd-3": "per-frame zstd-3",
    "solid": "solid zstd-19",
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
        notes += f" sb3buf's codec: `{ours['codec']}`; its reusable batch memory: {megabytes(ours['batch_bytes'])}."
    for name, error in entry["failures"].items():
        notes += f" {CONTENDERS[name].label} fails here: `{error}`."
    return f"{table(head, lines)}\n\n{notes}"


def peers(section: Section) -> str:
    entries = comparisons(section)
    parts = []
    for name in filter(entries.get, TITLES):
        parts += [f"### {TITLES[name]}", contenders(entries[name])]
        if name == "atari":
            parts += ["sb3buf on each game:", other({game: section[game] for game in GAMES})]
    return "\n\n".join(parts)


def other(section: Section) -> str:
    head = ["Data", "Codec", "Stock, B", "Per-frame zstd-3, B", "sb3buf, B", "Resident, B"]
    head += ["Add time ÷ stock's", "Speed at 32 ÷ stock's", "Speed at 256 ÷ stock's"]
    lines = []
    for name, entry in ((name, comparison(entry)) for name, entry in section.items()):
        ours, stock = entry["rows"]["ours"], entry["rows"]["stock"]
        sizes = stock["reported"], entry["limits"]["zstd-3"], ours["reported"], ours["resident"]
        speeds = [times(speedup(entry, size)) if str(size) in ours["sample"] else MISSING for size in (32, 256)]
        lines.append([name, ours["codec"], *map(number, sizes), times(ours["add"] / stock["add"]), *speeds])
    return table(head, lines, text_columns=2)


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
    "other": other,
    "million": million,
    "tenfold": scaling,
    "training": training,
    "startup": startup,
}
