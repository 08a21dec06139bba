"""A file holds no attribute that a user added, and save says so."""

import io
import warnings

import pytest
import samples
from oracle import ACTIONS, box

import sb3buf


class Prioritised(sb3buf.CompressedReplayBuffer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.alpha, self.priorities = 0.6, [1.0] * self.buffer_size


def test_a_subclass_is_saved_with_a_warning_that_names_its_attributes(tmp_path):
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=r"this Prioritised: alpha, priorities\. A pickle"):
        warnings.simplefilter("error")
        sb3buf.save(Prioritised(8, box((40, 40)), ACTIONS, "cpu"), tmp_path / "file")
    assert type(sb3buf.load(tmp_path / "file")) is sb3buf.CompressedReplayBuffer


@pytest.mark.parametrize("name", ["replay", "dict-replay", "her"])
def test_only_added_attributes_are_warned_of(name):
    for stored in (samples.build(name), sb3buf.load(samples.FIXTURES / f"{name}.sb3buf")):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            sb3buf.save(stored, io.BytesIO())
        stored.note = "mine"
        with pytest.warns(UserWarning, match=r": note\.") as caught:
            sb3buf.save(stored, io.BytesIO())
        assert caught[0].filename == __file__
