"""The README's table of mask sizes, measured again from data/."""

from pathlib import Path

import pytest

from sb3buf import lab

README = Path(__file__).parents[1] / "README.md"
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
ROUNDING = 0.005  # of three significant figures
LIBRARY_VERSIONS = {"gzip": 0.1, "zstd": 0.05, "lz4": 0.05}


def parse(markdown):
    header, _, *rows = [[it.strip() for it in line.split("|")[1:-1]] for line in markdown.splitlines() if "|" in line]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.slow
def test_the_masks_table_has_not_drifted():
    _, start, rest = README.read_text(encoding="utf-8").partition("<!-- masks-table -->")
    block, end, _ = rest.partition("<!-- /masks-table -->")
    assert start and end, "README.md has no masks table between its markers"
    stated, table = parse(block), lab.masks_table()
    measured, advice = parse(str(table)), f"paste the output of `sb3buf table --recording` into README.md:\n\n{table}"
    assert list(stated) == list(measured), advice
    for name, row in stated.items():
        number, unit = row["Size"].split()
        tolerance = ROUNDING + sum(slack for library, slack in LIBRARY_VERSIONS.items() if name.startswith(library))
        assert float(number) * UNITS[unit] == pytest.approx(table.sizes[name], rel=tolerance), f"{name}: {advice}"
        assert row["sb3-extra-buffers 0.1"] == measured[name]["sb3-extra-buffers 0.1"], advice
