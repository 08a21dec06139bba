"""The contract of saving: each kind of object goes through each way, and meets the same checks."""

import io
import shutil
from functools import partial

import numpy as np
import pytest
import samples
import torch as th
from disk_support import WINDOWS, quick_folder
from oracle import ACTIONS, assert_same, assert_same_epoch, box, needs_posix
from ways import COPIES, FILES, WAYS, contents

import sb3buf

# A kind is a call that takes some steps, in an object that it is given or else in a new one, and returns that.


def array(steps, stored=None, dtype=np.uint8, **options):
    if stored is None:
        stored = sb3buf.CompressedArray((10, 2, 3, 24, 40), dtype, **options)
    for time in steps:
        stored[time % 10] = samples.stack(time)
    return stored


def reshaped_array(steps, stored=None):
    if stored is None:
        stored = array([]).swapaxes(0, 1).reshape(2, 5, 2, 72, 40)
    for time in steps:
        stored[:, time % 5, time % 2] = samples.stack(time).reshape(2, 72, 40)
    return stored


def shared_frames(steps, stored=None):
    if stored is None:
        stored = sb3buf.TrajectoryBuffer({"obs": samples.stack(0)[0], "next_obs": samples.stack(0)[0]}, 2, 10, seed=0)
    for time in steps:
        stored.add_batch({"obs": samples.stack(time), "next_obs": samples.stack(time + 1)})
    return stored


def replaced_array(steps, stored=None):
    if stored is None:
        stored = samples.replay("replay", [])
        stored.observations = np.array(stored.observations)
    return samples.replay("replay", steps, stored)


KINDS = {
    "array": array,
    "narrowed array": partial(array, dtype=np.float32, dtypes=np.uint8),
    "reshaped array": reshaped_array,
    "trajectory": samples.trajectory,
    "trajectory with priorities": samples.ranked_trajectory,
    "shared frames": shared_frames,
    "replaced array": replaced_array,
    **{name: partial(samples.replay, name) for name in samples.BUFFERS if name != "trajectory"},
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture
def folder():
    with quick_folder() as path:
        yield path


def saved_bytes(folder):
    paths = [folder / "saved", *folder.glob("saved/*")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


@each_way
@each_kind
def test_what_comes_back_goes_on_as_the_original_would_and_changes_neither_it_nor_its_files(kind, way, folder):
    play = KINDS[kind]
    uninterrupted = contents(play(range(45)))
    for pause in (0, 7):
        original = play(range(pause))
        resumed = WAYS[way](original, folder / str(pause))
        saved = saved_bytes(folder / str(pause))
        assert type(resumed) is type(original)
        assert_same(contents(play(range(pause, 45), resumed)), uninterrupted)
        assert_same(contents(play(range(pause, 45), original)), uninterrupted)
        assert saved_bytes(folder / str(pause)) == saved


@each_way
@each_kind
def test_frames_in_a_directory_come_back_and_outlast_the_original(kind, way, folder):
    play = KINDS[kind]
    original = play(range(14))
    original.store_budget.use_directory(folder / "frames")
    loaded = WAYS[way](original, folder)
    play(range(14, 45), original)
    del original
    shutil.rmtree(folder / "frames", ignore_errors=WINDOWS)
    assert_same(contents(loaded), contents(play(range(14))))


@pytest.mark.parametrize("way", [pytest.param(way, marks=needs_posix) if "mapped" in way else way for way in WAYS])
@pytest.mark.parametrize("kind", ["array", "trajectory", "replay"])
def test_what_came_back_can_be_saved_again_under_the_same_name(kind, way, folder):
    play = KINDS[kind]
    loaded = play(range(14, 16), WAYS[way](play(range(14)), folder))
    for each in (WAYS[way](loaded, folder), loaded):
        assert_same(contents(each), contents(play(range(16))))


@each_way
def test_a_buffer_from_a_missing_device_comes_back_on_the_cpu_and_follows_its_device(way, folder):
    buffer = samples.build("replay")
    buffer.device = th.device("cuda:63")
    loaded = WAYS[way](buffer, folder)
    assert loaded.sample(2).observations.device.type == "cpu"
    loaded.device = th.device("meta")
    assert {tensor.device.type for tensor in loaded.sample(2)} == {"meta"}


@each_way
@each_kind
def test_an_added_attribute_is_kept_by_a_copy_and_refused_by_a_file_before_anything_is_written(kind, way, folder):
    stored = KINDS[kind](range(3))
    stored.note = "mine"
    if way in COPIES:
        assert WAYS[way](stored, folder).note == "mine"
    else:
        with pytest.raises(TypeError, match=r": note\."):
            WAYS[way](stored, folder)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("name", [*samples.BUFFERS, "array-none"])
def test_building_loading_and_reading_add_no_attribute(name):
    for stored in (samples.build(name), sb3buf.load(samples.fixture(f"{name}.sb3buf"))):
        contents(stored)
        sb3buf.save(stored, io.BytesIO())


class Prioritised(sb3buf.CompressedReplayBuffer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.alpha = 0.6
        self.priorities = [1.0] * self.buffer_size


@pytest.mark.parametrize("incremental", [False, True])
def test_a_subclass_whose_attributes_are_dropped_comes_back_as_our_class(incremental, folder):
    buffer = Prioritised(8, box((40, 40)), ACTIONS, "cpu")
    with pytest.raises(TypeError, match=r"this Prioritised: alpha, priorities\. Pickle .* drop_attributes=True"):
        sb3buf.save(buffer, folder / "saved", incremental=incremental)
    sb3buf.save(buffer, folder / "saved", incremental=incremental, drop_attributes=True)
    assert type(sb3buf.load(folder / "saved")) is sb3buf.CompressedReplayBuffer


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_keeps_what_no_file_can_hold(way, folder):
    assert_same_epoch(COPIES[way](samples.rollout(), folder), samples.rollout())
    assert type(COPIES[way](Prioritised(8, box((40, 40)), ACTIONS, "cpu"), folder)) is Prioritised
    her = samples.build("her")
    her.infos[0, 0] = {"env": object}
    assert COPIES[way](her, folder).infos[0, 0] == {"env": object}


@pytest.mark.parametrize("way", FILES)
def test_what_no_file_can_hold_is_refused_before_anything_is_written(way, folder):
    her = samples.build("her")
    her.infos[0, 0] = {"env": object}
    of_text = samples.build("replay")
    of_text.actions = of_text.actions.astype(str)
    for unsaveable, message in [
        (np.zeros(3), "not a ndarray"),
        (samples.rollout(), "rollout"),
        (her, "an info holds"),
        (of_text, "a file holds numbers"),
    ]:
        with pytest.raises(TypeError, match=message):
            FILES[way](unsaveable, folder)
    assert not list(folder.iterdir())
