"""Figures as Markdown tables that also read well in a terminal."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

Row = dict[str, Any]  # cells by the heading of their column


def number(value: float) -> str:
    """Three significant digits or the whole number, whichever is longer."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def times(ratio: float) -> str:
    return f"{ratio:.2g}×" if abs(ratio) < 0.1 else f"{number(ratio)}×"


def table(rows: Iterable[Row]) -> str:
    """Another table starts where the headings change. A column of nothing but None is left out."""
    return "\n\n".join(_table(list(alike)) for _, alike in groupby(rows, list))


def _table(rows: list[Row]) -> str:
    columns = []
    for heading in rows[0]:
        if any(row[heading] is not None for row in rows):
            cells = [_cell(heading, row[heading]) for row in rows]
            width, words = max(3, *map(len, [heading, *cells])), any(re.match("[A-Za-z*`]", it) for it in cells)
            rule = "-" * (width - 1) + ("-" if words else ":")
            columns.append([it.ljust(width) if words else it.rjust(width) for it in (heading, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _cell(heading: str, value: Any) -> str:
    """A float is in seconds or bytes, and the heading says how to show it."""
    if not isinstance(value, float):
        return "–" if value is None else f"{value:,}" if isinstance(value, int) else value
    if "÷" in heading:
        return times(value)
    return number(value * {"µs": 1e6, "MB": 1e-6}.get(heading.rpartition(", ")[2], 1))
