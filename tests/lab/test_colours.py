"""Pictures must show the data."""

import io

import numpy as np
import pytest
import samples
from PIL import Image, ImageDraw, ImageSequence

import sb3buf
from sb3buf import hub, lab
from sb3buf.envs import CLASS_NAMES, DoomView
from sb3buf.lab._colours import CLASS_COLOURS, Painter

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SCREENS = np.random.default_rng(0).integers(256, size=(4, 20, 24, 3), dtype=np.uint8)


def pictures(frame):
    return Painter([frame])(frame)


def to_rgb(frame):
    [picture] = pictures(frame)
    return picture.pixels


def least_distance(colours):
    apart = np.linalg.norm(colours[:, None].astype(float) - colours, axis=-1)
    return apart[np.triu_indices(len(colours), 1)].min()


def test_no_colour_repeats():
    assert least_distance(CLASS_COLOURS) > 0
    assert least_distance(CLASS_COLOURS[: len(CLASS_NAMES)]) > 40


@pytest.mark.parametrize(("dtype", "void"), [(np.uint8, 255), (np.int16, -1), (np.uint16, 65535)])
def test_classes_beside_a_void_label(dtype, void):
    mask = np.array([[0, 1, 2, 3, void]] * 5, dtype)
    assert least_distance(to_rgb(mask)[0]) > 60
    legend = pictures(mask)[0].legend
    assert [list(legend[f"class {value}"]) for value in mask[0]] == to_rgb(mask)[0].tolist()


def test_rgba_shows_its_colours():
    rgba = np.dstack([SCREENS[0], np.full((20, 24), 255, np.uint8)])
    assert np.array_equal(to_rgb(rgba), SCREENS[0])
    rgba[:5, :, 3] = 0
    assert np.array_equal(to_rgb(rgba), SCREENS[0])


def test_a_blank_frame_of_floats_is_black():
    assert not to_rgb(np.zeros((20, 24, 3))).any()


def test_infinite_depth_is_not_the_nearest():
    depth = np.array([[1, 2, 3, np.inf, np.nan]] * 5, np.float32)
    row = to_rgb(depth)[0]
    assert row[:3, 0].tolist() == [0, 127, 255] and least_distance(row) > 60
    assert list(pictures(depth)[0].legend) == ["infinity", "NaN"]


@pytest.mark.parametrize("stack", [SCREENS, np.dstack(SCREENS), np.concatenate(SCREENS.transpose(0, 3, 1, 2)[1:])])
def test_colour_frames_that_may_be_cameras_or_a_stack_are_each_shown(stack):
    shown = [picture.pixels for picture in pictures(stack)]
    assert len(shown) == stack.size // SCREENS[0].size and np.array_equal(shown, SCREENS[-len(shown) :])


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
        below = np.asarray(Image.open(io.BytesIO(view.picture)))[22 + 198 :]
        assert len(classes) > 8 and all((below == CLASS_COLOURS[it]).all(axis=-1).sum() > 150 for it in classes)


IDS = np.uint8([1, 124, 155, 157, 158]).repeat(8) + np.zeros((24, 1), np.uint8)


def save_with_palette(ids, palette, path):
    image = Image.fromarray(ids)
    image.putpalette(palette.tobytes())
    image.save(path)


def test_a_palette_png_is_drawn_in_its_own_colours_with_a_legend(tmp_path):
    save_with_palette(IDS, palette := SCREENS.reshape(-1, 3)[:200], tmp_path / "0.png")
    frames = lab.open_frames(tmp_path)
    for chart in (lab.draw_frames({"mine": frames[0]}), lab.draw_changes(frames[0], frames[0])):
        legend = chart.legends[0]
        assert np.array_equal(chart.axes[0].images[0].get_array(), palette[IDS])
        assert [it.get_text() for it in legend.texts] == ["id 1", "id 124", "id 155", "id 157", "id 158"]
        assert np.allclose(
            [np.multiply(255, it.get_facecolor()[:3]) for it in legend.legend_handles], palette[IDS[0, ::8]]
        )
    assert np.array_equal(lab.draw_tiles(frames[0]).axes[0].images[0].get_array(), palette[IDS])
    shown = np.asarray(Image.open(io.BytesIO(lab.codec_explorer({"mine": frames}).shown.picture)))
    for part in (shown[:230, :364], shown[:230, -364:], shown[235:]):  # the frame, the decoded one, and the legend
        assert all((part == colour).all(axis=-1).sum() > 150 for colour in palette[IDS[0, ::8]])


def test_frames_with_a_palette_each_are_read_as_colours(tmp_path):
    images = [Image.fromarray(screen.repeat(13, 0).repeat(11, 1)).quantize(100) for screen in SCREENS]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    frames = lab.open_frames(tmp_path)
    assert np.array_equal(frames, [image.convert("RGB") for image in images])
    lab.browse(frames[::-1]).save_gif(file := io.BytesIO())
    played = [np.asarray(it.convert("RGB")) for it in ImageSequence.Iterator(Image.open(file))]
    assert np.array_equal(played, [it.convert("RGB") for it in images[::-1]])
    assert "palettes differ" in repr(frames) and not lab.draw_frames({"mine": frames[0]}).legends
    images[0].save(tmp_path / "0.png", transparency=3)
    assert np.array_equal(lab.open_frames(tmp_path)[0][..., 3] == 0, np.asarray(images[0]) == 3)


def test_masks_whose_palettes_differ_only_in_length_keep_their_ids(tmp_path):
    palette = SCREENS.reshape(-1, 3)[:200]
    save_with_palette(IDS % 20, palette[:20], tmp_path / "0.png")
    save_with_palette(IDS, palette, tmp_path / "1.png")
    assert np.array_equal(lab.open_frames(tmp_path), [IDS % 20, IDS])


def test_a_palette_of_each_id_s_own_grey_leaves_classes_their_colours(tmp_path):
    save_with_palette(IDS % 5, np.arange(256, dtype=np.uint8).repeat(3), tmp_path / "0.png")
    assert np.array_equal(to_rgb(lab.open_frames(tmp_path)[0]), CLASS_COLOURS[IDS % 5])


def test_what_is_computed_from_a_palette_image_is_plain(tmp_path):
    save_with_palette(IDS, SCREENS[0, :8], tmp_path / "0.png")
    frame = lab.open_frames(tmp_path)[0]
    assert type(frame // 2) is np.ndarray and type(frame.max()) is np.uint8
    assert np.array_equal(to_rgb(frame.astype(np.float32)), to_rgb(IDS.astype(np.float32)))


@pytest.mark.parametrize("last", [False, True])
def test_each_group_of_channels_gets_its_own_picture(last):
    screen_and_mask = samples.views(1)[0]
    depth = np.tile(np.arange(40, dtype=np.uint8) // 4, (1, 32, 1))
    frame = np.concatenate([screen_and_mask, depth])
    frame = np.moveaxis(frame, 0, -1) if last else frame
    chart = lab.draw_frames({"step": frame})
    assert [it.get_title("left") for it in chart.axes] == ["step, channels 0–2", "step, channel 3", "step, channel 4"]
    screen, mask, grey = (it.images[0].get_array() for it in chart.axes)
    assert np.array_equal(screen, np.moveaxis(screen_and_mask[:3], 0, -1))
    assert np.array_equal(mask, CLASS_COLOURS[screen_and_mask[3]])
    assert np.array_equal(grey[0, ::4].T, [np.arange(10) * 255 // 9] * 3)  # depth is no mask, however small


@pytest.fixture
def written(monkeypatch):
    """The texts that the widgets write into their pictures."""
    texts = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, place, text, *look: texts.append(text))
    return texts


def test_the_widgets_name_the_groups_and_draw_each(written):
    frames = samples.views(12)
    stacks = sb3buf.CompressedArray.from_array(np.concatenate([frames[1:], frames[:-1]], axis=1)[:, None])
    explored = lab.codec_explorer({"mine": stacks}).still(codec="auto", frame=8)
    facts = dict(explored.table.rows)
    assert "; channel 3: " in facts["Stored as"] and facts["Round trip"] == "exact"
    lab.browse(stacks).still(step=8)
    for title in ("The frame", "Episode 0, step 8"):
        assert {f"{title}, channels 0–2", f"{title}, channel 3"} <= set(written)
    assert "; channel 3: " in lab.compare(stacks, ["auto"]).rows[0][-1]
    report = sb3buf.TrajectoryBuffer.from_arrays({"obs": frames}, env_axis=False).memory_report()
    assert "\nchannel 3: " in lab.plot_sizes(report).axes[0].get_yticklabels()[-1].get_text()
    assert [axes.images[0].get_array().shape for axes in lab.draw_changes(*frames[:2]).axes] == [(32, 40, 3)] * 6


def test_one_frame_loses_no_colour_and_no_view():
    screen, mask = np.split(samples.views(1)[0], [3])
    screen[2] = 0
    assert np.array_equal(to_rgb(screen), np.moveaxis(screen, 0, -1))
    assert len(lab.draw_frames({"alike": np.concatenate([mask, 2 * mask])}).axes) == 2
    stack = samples.views(13)[::4, 3]
    assert np.array_equal(to_rgb(stack), CLASS_COLOURS[stack[-1]])


MASK = np.uint8([0, 1, 4, 11, 19]).repeat(6) + np.zeros((20, 1), np.uint8)


@pytest.mark.parametrize(
    "scaled", [np.float32(MASK), np.float32(MASK) / 31, np.float16(MASK / 19), MASK / 255, MASK * 13]
)
def test_a_mask_looks_the_same_whatever_its_dtype_and_scale(scaled):
    assert lab.draw_frames({"mask": scaled}).png() == lab.draw_frames({"mask": MASK}).png()


def test_the_explorer_draws_its_float32_masks_as_it_draws_their_bytes():
    explorer = lab.codec_explorer()
    assert explorer.still(dataset="float32", codec="zstd").picture == explorer.still(codec="zstd").picture


def test_a_value_between_the_classes_of_the_samples_is_not_rounded_to_one():
    [picture] = Painter([MASK / 31])(MASK / 31 + 0.01)
    assert picture.scale and not picture.legend


RAMP = np.arange(100, 120, dtype=np.uint8).repeat(3) + np.zeros((20, 1), np.uint8)
DEPTHS = [
    (RAMP, ["100", "119"]),
    (RAMP * np.uint16(70) + 1, ["7001", "8331"]),
    (1.5**RAMP / 1.5**100 + 0.1, ["1.1", "2216.9"]),
]


def scales(chart):
    return [[label.get_text() for label in bar.get_yticklabels()] for axes in chart.axes for bar in axes.child_axes]


@pytest.mark.parametrize(("depth", "ends"), DEPTHS)
def test_depth_has_a_scale_in_figures(depth, ends):
    for chart in (lab.draw_frames({"a": depth}), lab.draw_tiles(depth)):
        assert scales(chart) == [ends]
    assert scales(lab.draw_changes(depth, depth)) == [ends] * 2  # the third is only a pale ground for marks
    assert not scales(lab.draw_frames({"colours": SCREENS[0] / 255, "grey": SCREENS[0, ..., 0], "mask": MASK}))


@pytest.mark.parametrize(("depth", "ends"), DEPTHS)
@pytest.mark.parametrize("widget", [lab.browse, lambda frames: lab.codec_explorer({"depth": frames})])
def test_depth_has_a_scale_in_every_widget(depth, ends, widget, written):
    widget(np.stack([depth, depth]))
    assert written[1:3] == ends
