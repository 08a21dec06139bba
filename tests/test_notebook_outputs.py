"""What nbval compares must not depend on the machine's speed."""

import re
from pathlib import Path

import pytest
from nbval.plugin import get_sanitize_patterns

from sb3buf import lab

PATTERNS = get_sanitize_patterns((Path(__file__).parents[1] / "notebooks" / "nbval.cfg").read_text(encoding="utf-8"))


def compared(table):
    text = repr(table)
    for pattern, replacement in PATTERNS:
        text = re.sub(pattern, replacement, text)
    return text


@pytest.mark.parametrize("neighbour", ["a cell that is longer than any timing", "1 B"], ids=["left", "right"])
def test_timings_of_any_length_compare_equal_and_other_cells_do_not(neighbour):
    def table(time, size="180 B"):
        return lab.Table(["Size", "Time"], [(size, time), ("2 B", neighbour)])

    assert len({compared(table(time)) for time in ("6.8 µs", "17.8 µs", "12,345.6 µs")}) == 1
    assert compared(table("6.8 µs")) != compared(table("6.8 µs", size="181 B"))
