"""Writes the results into docs/benchmarks.md and the README, between their marker comments."""

import re
from collections import Counter
from typing import Any

from benchmarks.headline import headline
from benchmarks.losses import losses
from benchmarks.markdown import table
from benchmarks.results import TITLES, all_comparisons
from benchmarks.tables import TABLES
from benchmarks.targets import Verdict, verdicts
from benchmarks.workloads import ROOT

PAGE, README = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
_IMAGE = "images/benchmark.png"
_BLOCK = re.compile(r"(<!-- begin (\w+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)
_HEAD = "Data", "Measure", "Target", "Measured", "Outcome"


def report(results: dict[str, Any]) -> None:
    """A section's block stays as it is when the results have nothing for it, so a fresh clone can re-run one."""
    blocks = {name: render(results[name]) for name, render in TABLES.items() if name in results}
    blocks |= {"machine": results["machine"], "targets": _targets(list(verdicts(results)))}
    if (entries := all_comparisons(results)).keys() & TITLES:
        from benchmarks.plot import plot  # matplotlib is slow to import, and a quick run needs none of it

        blocks |= {"losses": losses(entries), **headline(entries)}
        plot(entries, PAGE.parent / _IMAGE)
        blocks["plot"] = f"![Resident memory against sampling speed, for each contender and workload]({_IMAGE})"

    def rewrite(match: re.Match[str]) -> str:
        return f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}" if match[2] in blocks else match[0]

    for page in (PAGE, README):
        page.write_text(_BLOCK.sub(rewrite, page.read_text(encoding="utf-8")), encoding="utf-8")


def _targets(rows: list[Verdict]) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(row.outcome for row in rows).most_common())
    marked = [row._replace(outcome="**missed**") if row.outcome == "missed" else row for row in rows]
    return f"{len(rows)} targets: {counts}.\n\n{table(_HEAD, marked, text_columns=2)}"
