"""The README's tables of masks and of Atari are those that notebook 3 stores. `pytest --nbval` measures those again."""

import statistics
from pathlib import Path

import pytest
from notebook_support import numbers, rows, text_of

from notebooks.execute import Runner

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def stated(start, end):
    return rows(README.split(start)[1].split(end)[0])


def measured(words):
    cells = Runner(ROOT / "notebooks" / "03_memory_tables.ipynb").cells
    return text_of(next(cell for cell in cells if words in cell.source).outputs)


def test_the_table_of_masks():
    def without_times(table):
        return [(name, size, ratio, published) for name, (size, ratio, _, published) in table.items()]

    table = stated("<!-- masks-table -->", "<!-- /masks-table -->")
    assert len(table) > 10 and without_times(table) == without_times(rows(measured("lab.masks_table(")))


def test_the_table_of_atari_games():
    table = stated("## Atari replay", "## Limits")
    mean = numbers(" ".join(table.pop("Geometric mean")))
    assert table == {game: cells[:3] for game, cells in rows(measured("atari = ")).items()}
    columns = zip(*(numbers(" ".join(cells)) for cells in table.values()), strict=True)
    assert mean == pytest.approx([statistics.geometric_mean(column) for column in columns], rel=0.005)
    game, by_hand = measured("game = workload(").split(":")
    assert numbers(by_hand) == numbers(" ".join(table[game][:2]))
