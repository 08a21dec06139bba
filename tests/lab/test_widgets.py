"""No notebook moves a slider, so these do. Setting a control's value runs its callback, and raises what it raises."""

import io
from itertools import product

import ipywidgets
import numpy as np
import pytest
from PIL import Image

import sb3buf
from sb3buf import hub, lab

BUILT_IN = [
    "auto",
    "none",
    "rle",
    "edges",
    "tiles",
    "matches",
    "planes",
    "gzip",
    "igzip",
    "zstd",
    "lz4-frame",
    "lz4-block",
]


def extremes(control):
    return (control.options[0], control.options[-1]) if hasattr(control, "options") else (control.min, control.max)


def move(panel, **values):
    for name, value in values.items():
        before, moved = panel.shown, panel.controls[name].value != value
        panel.controls[name].value = value
        assert (panel.shown is not before) == moved
    Image.open(io.BytesIO(panel.shown.picture)).verify()
    return {row[0]: row[-1] for row in panel.shown.table.rows} if panel.shown.table else {}


@pytest.fixture(scope="module")
def views():
    return lab.capture("basic", 8)


def test_a_raising_callback_fails_a_move(views):
    good = lab.scrubber(views).shown
    panel = lab.Panel(lambda x: good if x < 9 else 1 / 0, {"x": ipywidgets.IntSlider(max=9)})
    with pytest.raises(ZeroDivisionError):
        move(panel, x=9)
    assert "ZeroDivisionError" in panel.widget.children[-1].value


def test_a_panel_leaves_a_hint_that_outlives_its_widget(views, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display_markdown", lambda text, raw: shown.append(text))
    assert "application/vnd.jupyter.widget-view+json" in lab.scrubber(views)._repr_mimebundle_()
    [hint] = shown
    assert "from its first cell" in hint


def test_scrubber(views):
    panel = lab.scrubber(views)
    first, last = extremes(panel.controls["step"])
    move(panel, step=last)
    assert last == 7 and panel.shown.picture == panel.still(step=7).picture != panel.still(step=0).picture
    move(panel, step=first)
    assert bytes(panel.widget.children[1].value) == panel.still(step=0).picture


@pytest.fixture(scope="module")
def explorer():
    return lab.codec_explorer()


@pytest.mark.parametrize("codec", BUILT_IN)
def test_explorer_at_each_codec_s_extremes(explorer, codec):
    controls = explorer.controls
    move(explorer, frame=0, codec=codec)
    for dataset in controls["dataset"].options:
        move(explorer, dataset=dataset)
        assert (
            move(explorer, frame=controls["frame"].max if dataset in ("basic", "noise") else 1)["Round trip"] == "exact"
        )
        move(explorer, frame=0)
    for level in extremes(controls["level"]) if not controls["level"].disabled else ():
        assert (
            move(explorer, level=level)["Round trip"] == "exact" and f"level={level}" in explorer.shown.table.header[1]
        )


def ratio(text):
    return float(text.replace(",", "").removesuffix("×"))


@pytest.mark.parametrize("codec", ["rle", "zstd", "planes"])
@pytest.mark.parametrize("stack", [1, 3])
def test_explorer_agrees_with_a_buffer_on_channels_last_colours(codec, stack):
    masks = hub.load_recording("masks").fields["observation"][1227:1236, 2, 0]
    screens = np.random.default_rng(0).integers(256, size=(32, 3), dtype=np.uint8)[masks]
    items = np.concatenate([screens[it : it + 6] for it in range(stack)], axis=-1)
    array = sb3buf.CompressedArray(items.shape, env_axis=False, compression_method=codec)
    for step, item in enumerate(items):
        before, array[step] = array.store.written, item
    shown = lab.codec_explorer({"mine": array}).still(codec=codec, frame=5).table
    assert ratio(dict(shown.rows)["Ratio"]) == pytest.approx(item.nbytes / (array.store.written - before), rel=0.01)
    assert ratio(dict(shown.rows)["Ratio"]) > 4 * stack and array.codec in dict(shown.rows)["Stored as"]
    assert ratio(dict(shown.rows)["Mean ratio"].split(", ")[0]) == pytest.approx(
        items.nbytes / array.store.payload_bytes, rel=0.01
    )


def test_explorer_does_not_charge_a_step_for_the_frames_that_are_rewritten_as_stacks():
    masks = hub.load_recording("masks").fields["observation"][1227:1236, 2, 0]
    panel = lab.codec_explorer({"mine": lab.open_frames(np.stack([masks[:-1], masks[1:]], axis=1), axes="TCHW")})
    for frame in range(8):
        facts = dict(panel.still(frame=frame).table.rows)
        record = int(facts["Encoded"].split()[0].replace(",", ""))
        assert f"adds {record + 4:,} bytes" in facts["Stored as"]
    assert "stacks of 2" in facts["Stored as"]


def test_explorer_keeps_noise_raw_as_a_buffer_does(explorer):
    facts = dict(explorer.still(dataset="noise", codec="rle", frame=1).table.rows)
    assert list(facts)[:2] == ["Ratio", "Round trip"] and facts["Ratio"] == "1.0×" and "raw" in facts["Stored as"]


def test_explorer_s_controls_follow_the_codec():
    panel = lab.codec_explorer(
        {"mine": np.ones((2, 20, 30), np.uint8), "tiny": lab.open_frames(np.ones((2, 3)), axes="TW")}
    )
    assert "level=9" in panel.still(codec="gzip").table.header[1]
    for codec, level in {"gzip": 9, "zstd": 3, "igzip": 1}.items():
        move(panel, codec=codec, elem_type="float16")
        assert panel.shown.table.header[1] == f"{codec}(level={level}) on float16 values"
    move(panel, codec="rle", auto_slice=True)
    assert "elem_type='float16', len_type='uint8'" in panel.shown.table.header[1]
    assert isinstance(panel.controls["auto_slice"], ipywidgets.Checkbox)
    assert set(panel.controls["codec"].options) >= set(BUILT_IN)
    move(panel, codec="matches", dataset="tiny")
    assert panel.controls["len_type"].disabled and panel.controls["frame"].max == 1


def test_explorer_s_rle_options():
    panel = lab.codec_explorer({"flat": np.ones((2, 20, 30), np.uint8)})
    for elem_type, len_type, sliced in product(
        panel.controls["elem_type"].options, extremes(panel.controls["len_type"]), (False, True)
    ):
        facts = move(panel, elem_type=elem_type, len_type=len_type, auto_slice=sliced)
        runs = 5 if sliced else 3 if len_type == "uint8" else 1  # 600 is 255+1+255+1+88, or 255+255+90
        size = runs * (np.dtype(elem_type.replace("own", "uint8")).itemsize + (1 if runs > 1 else 4))
        assert facts["Runs"] == str(runs) and facts["Encoded"].startswith(f"{size} bytes")
        assert facts["Round trip"] == "exact"


def test_explorer_says_why_a_lossy_choice_is_refused():
    panel = lab.codec_explorer({"fractions": np.full((1, 8, 8), 0.25, np.float32)})
    facts = move(panel, elem_type="uint8")
    assert "0.25 does not survive" in facts["Refused"] and "Round trip" not in facts
    assert move(panel, elem_type="float16")["Round trip"] == "exact"


def test_explorer_shows_the_digits_that_a_shorter_float_changes():
    panel = lab.codec_explorer({"depth": np.full((1, 8, 8), 10.01, np.float32)})
    refusal = move(panel, elem_type="float16")["Refused"]
    assert "value 10.01 does not" in refusal and "become 10.0078125" in refusal  # 10 and 1/128


@pytest.mark.parametrize("codec", ["rle", "auto"])
def test_in_the_explorer_a_named_dtype_turns_the_value_table_off(explorer, codec):
    def facts(**values):
        chosen = {"dataset": "float32", "codec": codec, "frame": 0, "elem_type": "float32"} | values
        return dict(explorer.still(**chosen).table.rows)

    named, own = facts(), facts(elem_type="own")
    assert "value table" not in named["Stored as"] and "value table" in own["Stored as"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("frames", "axes"),
    [
        (np.full((2, 8, 8), [np.nan, np.inf, -0.0, 1e308, -1e308, 0, 1, 2]), None),
        (np.arange(2 * 9 * 8 * 3).reshape(2, 9, 8, 3), None),
        (np.ones((2, 4, 8, 8), bool), "TCHW"),
        (np.ones((2, 1000), np.float32), "TW"),
        (np.ones((1, 1, 1), np.int8), "THW"),
    ],
)
def test_widgets_take_odd_frames(frames, axes):
    source = lab.open_frames(frames, axes=axes)
    panel = lab.codec_explorer({"<b>mine</b>": source})
    assert move(panel, codec="auto")["Round trip"] == "exact"
    assert move(panel, elem_type="bool").keys() & {"Refused", "Round trip"}
    assert min(lab.memory_calculator(source).shown.table.sizes.values()) > 0


def test_still_refuses_what_no_slider_offers(views):
    with pytest.raises(ValueError, match="only step"):
        lab.scrubber(views).still(frame=1)
    with pytest.raises(ValueError, match="from 0 to 7"):
        lab.scrubber(views).still(step=8)
    with pytest.raises(ValueError, match="must be one of"):
        lab.codec_explorer().still(codec="zsdt")
