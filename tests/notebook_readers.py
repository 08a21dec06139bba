"""Each notebook in a real kernel, under a reader who stops it, runs cells again, and does every "thing to try".

`pytest --nbval` runs the notebooks as they are written. Here their sizes are small, and after each change the
answer is checked against its own data. A test named `test_thing_2...` carries out the second thing to try. The tests
stand in the order that reruns the fewest cells.
"""

import re

import pytest
from notebook_support import compared, numbers, reading, text_of

from notebooks.execute import NOTEBOOKS, STILL, WITHHELD, caption, tags


class Notebook:
    SMALL = ()  # choices that make it quick
    CHANGES = ()  # under each of these, every cell runs twice

    def __init_subclass__(cls, number):
        cls.path = NOTEBOOKS[number - 1]
        cls.pytestmark = [pytest.mark.xdist_group(f"reader of {cls.path.stem}")]  # its tests share a kernel

    @pytest.fixture(scope="class")
    @classmethod
    def reader(cls):
        with reading(cls.path) as reader:
            yield reader

    def read(self, reader, edits=(), **choices):
        """Make some changes and run all cells. Gives the numbers in the answer, once they are checked."""
        reader.choose(edits, **dict(self.SMALL, **choices))
        reader.run_all()
        self.check_answer(reader, answer := text_of(reader.outputs(reader.cells[-1])))
        for cell in reader.cells:  # its own checks print True, but for the score of so short a training
            assert "hub.evaluate" in cell.source or not re.search("(?m)(^|: )False$", text_of(reader.outputs(cell)))
        return numbers(answer)

    def test_any_cell_can_be_stopped_or_run_again(self, reader):
        for changes in self.CHANGES:
            reader.choose(**dict(self.SMALL, **changes))
            for cell in reader.cells[1:]:
                first = reader.outputs(cell)
                assert ("training" in tags(cell)) == (".learn(" in cell.source)
                if "training" in tags(cell):
                    reader.stop_during(cell)
                    self.after_a_stop(reader, cell)
                assert compared(reader.run_alone(cell)) == compared(first), cell.source
                if "atari-picture" in tags(cell):
                    assert first == [caption(WITHHELD)]  # so the cell did draw a picture
            self.read(reader, **changes)

    def after_a_stop(self, reader, cell):
        pass


class WithWidgets:
    def test_the_stored_stills_are_those_of_its_widgets(self, reader):
        """nbval sees the live widgets, and cannot compare them."""
        reader.choose()
        cells = [cell for cell in reader.cells if caption(STILL) in cell.outputs]
        assert cells and [compared(reader.outputs(cell)) for cell in cells] == [compared(it.outputs) for it in cells]


def stored_numbers(reader, words):
    """What a cell showed with the notebook's own choices."""
    return numbers(text_of(reader.cell(words).outputs))


def picture(reader, words):
    return reader.outputs(reader.cell(words))[-1].data["image/png"]
