"""Where another contender beats sb3buf."""

from collections.abc import Iterator

from benchmarks.contenders import CONTENDERS
from benchmarks.markdown import microseconds, number, table, times
from benchmarks.results import TITLES, Entry


def losses(entries: dict[str, Entry]) -> str:
    """For each workload that the peers run, and each measure that we do not lead, the contender that does."""
    lines = [[title, *loss] for name, title in TITLES.items() if name in entries for loss in _losses(entries[name])]
    if not lines:
        return "No contender is smaller or faster on any workload that was run."
    return table(["Data", "Measure", "Leader", "Leader's", "sb3buf's", "Ratio"], lines, text_columns=3)


def _losses(entry: Entry) -> Iterator[list[str]]:
    rows = {name: row | row["sample"] for name, row in entry["rows"].items() if name not in ("ours-1", "release")}
    measures = [
        ("resident", "resident, B", number),
        ("resident_sampled", "resident after sampling, B", number),
        ("add", "add, µs", microseconds),
        *((size, f"batch of {size}, µs", microseconds) for size in entry["plain_fill"]),
    ]
    for key, label, show in measures:
        best, leader = min((row[key], name) for name, row in rows.items())
        ours = rows["ours"][key]
        if 0 < best < ours:
            yield [label, CONTENDERS[leader].label, show(best), show(ours), times(ours / best)]
