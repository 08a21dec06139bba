"""The pictures that the lessons draw."""

import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

from sb3buf import lab

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_tiles_are_counted_and_the_most_common_comes_first():
    frame = np.full((8, 14), 200, np.uint8)  # the last column of tiles is cut short
    frame[0, 0] = 100
    left, right = lab.draw_tiles(frame).axes
    assert left.get_title("left").startswith("8 tiles") and right.get_title("left") == "2 different tiles"
    dictionary = right.images[0].get_array()[..., 0]
    assert np.array_equal(dictionary[:4, :4], frame[4:, :4]) and np.array_equal(dictionary[:4, 5:9], frame[:4, :4])


def test_errors_wrap_around():
    errors = np.uint8([[0, 255, 255, 3]])
    picture, histogram, _ = lab.draw_errors({"errors": errors}).axes
    assert picture.images[0].get_array().tolist() == [[0, 1, 1, 3]]
    assert {bar.get_center()[0]: bar.get_height() for bar in histogram.patches if bar.get_height()} == {
        -1: 50,
        0: 25,
        3: 25,
    }


def test_frames_keep_their_names_and_pixels():
    frames = {f"$frame {it}$": np.full((3, 6, 9), 100 + it, np.uint8) for it in range(11)}
    chart = lab.draw_frames(frames)
    assert chart._repr_png_() and [axes.get_title("left") for axes in chart.axes] == list(frames)
    assert [axes.images[0].get_array().max() for axes in chart.axes] == list(range(100, 111))


def test_each_run_has_a_line_and_each_name_a_colour():
    (axes,) = lab.plot_lines({"one": [[3, 2], [4, 2, 1]], "two": [[5]]}, "x", "y").axes
    assert [(list(line.get_ydata()), line.get_color()) for line in axes.lines] == [
        ([3, 2], "C0"),
        ([4, 2, 1], "C0"),
        ([5], "C1"),
    ]
    assert [text.get_text() for text in axes.get_legend().texts] == ["one", "two"]


def test_an_animation_shows_each_screen():
    views = lab.capture("defend_the_center", 4, policy=lambda _: 1)
    pictures = ImageSequence.Iterator(Image.open(io.BytesIO(lab.animate(views).data)))
    for view, picture in zip(views, pictures, strict=True):
        shown = np.asarray(picture.convert("RGB"), int)[:, : view.screen.shape[1]]
        assert np.abs(shown - view.screen).mean() < 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lab.draw_frames([np.zeros((4, 4))]), "a dict"),
        (lambda: lab.draw_errors({"floats": np.zeros((4, 4))}), "between bytes"),
        (lambda: lab.draw_tiles(np.zeros((8, 8, 3))), "one channel"),
        (lambda: lab.plot_lines({"flat": [1, 2]}, "x", "y"), "a list of runs"),
        (lambda: lab.animate([]), "DoomView"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
