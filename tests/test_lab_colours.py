"""Pictures must show the data."""

import io

import numpy as np
import pytest
from PIL import Image

from sb3buf import hub, lab
from sb3buf.envs import CLASS_NAMES, DoomView
from sb3buf.lab._colours import CLASS_COLOURS, LABEL_COLOURS, Painter, to_rgb

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SCREENS = np.random.default_rng(0).integers(256, size=(4, 20, 24, 3), dtype=np.uint8)


def least_distance(colours):
    apart = np.linalg.norm(colours[:, None].astype(float) - colours, axis=-1)
    return apart[np.triu_indices(len(colours), 1)].min()


def test_no_colour_repeats():
    assert least_distance(CLASS_COLOURS) > 0 and least_distance(LABEL_COLOURS) > 0
    assert least_distance(CLASS_COLOURS[: len(CLASS_NAMES)]) > 40


@pytest.mark.parametrize(("dtype", "void"), [(np.uint8, 255), (np.int16, -1), (np.uint16, 65535)])
def test_classes_beside_a_void_label(dtype, void):
    mask = np.array([[0, 1, 2, 3, void]] * 5, dtype)
    assert least_distance(to_rgb(mask)[0]) > 60
    legend = Painter([mask]).legend(mask)
    assert [legend[f"class {value}"].tolist() for value in mask[0]] == to_rgb(mask)[0].tolist()


def test_rgba_shows_its_colours():
    rgba = np.dstack([SCREENS[0], np.full((20, 24), 255, np.uint8)])
    assert np.array_equal(to_rgb(rgba), SCREENS[0])
    rgba[:5, :, 3] = 0
    assert np.array_equal(to_rgb(rgba)[5:], SCREENS[0, 5:]) and np.ptp(to_rgb(rgba)[:5]) == 0


def test_infinite_depth_is_not_the_nearest():
    depth = np.array([[1, 2, 3, np.inf, np.nan]] * 5, np.float32)
    row = to_rgb(depth)[0]
    assert row[:3, 0].tolist() == [0, 127, 255] and least_distance(row) > 60
    assert list(Painter([depth]).legend(depth)) == ["infinity", "NaN"]


@pytest.mark.parametrize("stack", [SCREENS, np.dstack(SCREENS), np.concatenate(SCREENS.transpose(0, 3, 1, 2)[1:])])
def test_a_stack_of_colour_frames_shows_its_newest(stack):
    assert np.array_equal(to_rgb(stack), SCREENS[-1])


@pytest.mark.parametrize("depth", [3, 4])
def test_a_stack_of_grey_frames_is_not_taken_for_colours(depth):
    greys = np.random.default_rng(0).integers(256, size=(12, 256, 256), dtype=np.uint8)
    stacks = np.stack([greys[it : it + 8] for it in range(depth)], axis=-1)
    lab.browse(stacks).save_gif(file := io.BytesIO())
    assert np.array_equal(Image.open(file).convert("L"), greys[depth - 1])


def test_legends_cover_every_class_of_deathmatch():
    mask = np.zeros((144, 256), np.uint8)
    classes = np.unique(hub.load_recording("masks").fields["observation"][::8])
    mask[0, : len(classes)] = classes
    scrubbed = lab.scrubber([DoomView(np.zeros((144, 256, 3), np.uint8), mask * 0, mask, {})]).shown
    for view in (scrubbed, lab.codec_explorer({"mine": mask[None]}).shown):
        below = np.asarray(Image.open(io.BytesIO(view.picture)))[32 + 288 :]
        assert len(classes) > 8 and all((below == CLASS_COLOURS[it]).all(axis=-1).sum() > 400 for it in classes)
