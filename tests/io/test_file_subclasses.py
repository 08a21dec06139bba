"""A file holds no attribute that a user added, so save refuses unless it is told to drop them."""

import io

import pytest
import samples
from oracle import ACTIONS, box
from test_files import contents

import sb3buf


class Prioritised(sb3buf.CompressedReplayBuffer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.alpha, self.priorities = 0.6, [1.0] * self.buffer_size


@pytest.mark.parametrize("incremental", [False, True])
def test_a_subclass_with_attributes_is_refused_before_anything_is_written(incremental, tmp_path):
    buffer = Prioritised(8, box((40, 40)), ACTIONS, "cpu")
    with pytest.raises(TypeError, match=r"this Prioritised: alpha, priorities\. Pickle .* drop_attributes=True"):
        sb3buf.save(buffer, tmp_path / "saved", incremental=incremental)
    assert not list(tmp_path.iterdir())
    sb3buf.save(buffer, tmp_path / "saved", incremental=incremental, drop_attributes=True)
    assert type(sb3buf.load(tmp_path / "saved")) is sb3buf.CompressedReplayBuffer


@pytest.mark.parametrize("name", [*samples.BUFFERS, "array-none"])
def test_only_added_attributes_are_refused(name):
    for stored in (samples.build(name), sb3buf.load(samples.fixture(f"{name}.sb3buf"))):
        contents(stored)  # reading leaves no attribute behind
        sb3buf.save(stored, io.BytesIO())
        stored.note = "mine"
        with pytest.raises(TypeError, match=r": note\."):
            sb3buf.save(stored, io.BytesIO())
