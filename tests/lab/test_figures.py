import io
import mmap
import platform
import sys
from contextlib import closing

import matplotlib
import numpy as np
import pytest
from oracle import run_python
from PIL import Image, ImageDraw
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger

from sb3buf import hub, lab
from sb3buf.envs import CLASS_NAMES, DoomView, make_atari

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STAIRS = np.tri(8, 12, dtype=np.uint8)  # each row's run of ones is a pixel longer


def check(chart):
    """It renders, with labelled axes and no text beyond its edge."""
    assert Image.open(io.BytesIO(chart._repr_png_())).size == pytest.approx(chart.bbox.size, abs=1)
    assert all(axes.get_xlabel() for axes in chart.axes if len(axes.get_xticks()))
    drawn = chart.get_tightbbox()
    assert min(drawn.min) >= 0 and (drawn.max <= chart.get_size_inches()).all()
    return chart


def test_drawings_count_what_they_show():
    assert check(lab.draw_runs(STAIRS)).axes[0].get_title("left").startswith("16 runs in 96 pixels")
    assert [bar.get_height() for bar in check(lab.draw_row_above(STAIRS)).axes[1].patches] == [0, 7, 1]
    changed = STAIRS.copy()
    changed[3:5, 11] = 9
    assert check(lab.draw_changes(STAIRS, changed)).axes[2].get_title("left").startswith("2 of 6 tiles")


def test_legends_name_the_classes_that_have_a_name():
    names = ["Wall", "Floor"]
    runs, changes = lab.draw_runs(STAIRS, class_names=names), lab.draw_changes(STAIRS, 2 * STAIRS, class_names=names)
    assert [text.get_text() for text in check(runs).legends[0].texts] == ["0 Wall", "1 Floor"]
    assert [text.get_text() for text in check(changes).legends[0].texts] == ["0 Wall", "1 Floor", "class 2"]


def test_a_legend_of_every_doom_class_fits_its_picture():
    mask = np.arange(len(CLASS_NAMES), dtype=np.uint8).reshape(4, -1)
    assert len(check(lab.draw_runs(mask, class_names=CLASS_NAMES)).legends[0].texts) == len(CLASS_NAMES)


def test_charts_leave_matplotlib_s_settings_alone():
    before = dict(matplotlib.rcParams.items())
    chart = check(lab.plot_sizes({r"$\nonsense$": 1, "large": 2**45}))
    assert [bar.get_width() for bar in chart.axes[0].patches] == [1, 2**45]
    assert dict(matplotlib.rcParams.items()) == before


def test_a_table_s_title_stays_text_and_goes_with_its_chart():
    table = lab.Table(["a"], [[1]], sizes={"a": 10}, title="<Pong>")
    assert repr(table).startswith("\\<Pong>\n\n|") and "&lt;Pong&gt;" in table._repr_html_()
    assert check(lab.plot_sizes(table)).axes[0].get_title("left") == "<Pong>"


def test_a_crowded_view_s_legend_names_every_object(monkeypatch):
    labels = np.zeros((40, 60), np.uint8)
    labels[0, :30] = np.arange(2, 32)  # thirty specks, whose labels come first
    labels[5:15, :20], labels[20:, :] = 200, 250
    names = dict.fromkeys(range(2, 32), "Blood") | {200: "Demon", 250: "Cyberdemon"}
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, place, text, *look: written.append(text))
    lab.scrubber([DoomView(np.zeros((40, 60, 3), np.uint8), labels, np.zeros_like(labels), names)])
    legend = written[written.index("Raw labels") + 1 : written.index("Class mask")]
    assert legend == ["0 Wall", *(f"{label} {name}" for label, name in names.items())]


def test_a_pause_shows_the_hit_that_ends_an_episode_and_changes_no_other_view():
    agent = hub.load_model("ppo", "basic")
    plain, paused = (lab.capture("basic", 12, agent, seed=3, pause=pause) for pause in (0, 3))
    hits = ["DeadCacodemon" in view.objects.values() for view in paused]
    assert sum(hits) == len(paused) - 12 >= 3 and not sum(hits) % 3
    others = [view.mask for view, hit in zip(paused, hits, strict=True) if not hit]
    assert np.array_equal(others, [view.mask for view in plain])


def test_all_missing_extras_are_named_in_one_command(monkeypatch):
    for module in ("cv2", "vizdoom"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"'atari' and 'doom' extras.*\"sb3buf\[atari,doom\]\""):
        lab.require_extras("atari", "notebooks", "doom")


def test_tradeoff_names_points_that_coincide():
    names = [f"lz4-block/{level}" for level in range(6)]
    table = lab.Table(["a"], [], sizes=dict.fromkeys(names, 5000), decode_seconds=dict.fromkeys(names, 1e-5))
    [legend] = check(lab.plot_tradeoff(table)).legends
    assert [text.get_text() for text in legend.texts] == names
    assert len({handle.get_marker() for handle in legend.legend_handles}) == 6


def test_shipped_curves():
    assert [len(axes.lines) for axes in check(lab.plot_curves(kind="eval")).axes] == [3, 3, 3]


def test_memory_trace_sees_an_allocation():
    with lab.MemoryTrace() as trace:
        held = np.ones(2**26, np.uint8)
    assert trace.grown[-1] == pytest.approx(held.nbytes, rel=0.2)
    check(lab.plot_memory({"ones": trace}))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators cannot be asked to return memory")
def test_memory_trace_ends_on_what_is_still_held():
    """In a process of its own, since what earlier tests have left in the heap may be returned meanwhile."""
    script = """
        import numpy as np
        from sb3buf import lab

        with lab.MemoryTrace() as trace:
            blocks = [np.ones(2**16, np.uint8) for _ in range(1024)]  # small enough to come from the heap
            held = blocks[7::8]  # they keep the heap from shrinking
            del blocks
        print(max(trace.grown), trace.grown[-1])
    """
    peak, last = map(int, run_python(script).split())
    assert peak > 2**25
    assert last == pytest.approx(128 * 2**16, abs=2**22)


@pytest.mark.skipif(platform.system() != "Linux", reason="elsewhere psutil cannot tell mapped files apart")
def test_memory_trace_ignores_mapped_files_that_come_and_go(tmp_path):
    (path := tmp_path / "library").write_bytes(bytes(2**26))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        with lab.MemoryTrace() as read:
            assert mapped.find(b"\1") == -1
        with lab.MemoryTrace() as taken_back:
            held = np.ones(2**26, np.uint8)
            mapped.madvise(mmap.MADV_DONTNEED)  # what the system does when it is short of memory
    assert max(read.grown) < 2**24
    assert taken_back.grown[-1] == pytest.approx(held.nbytes, rel=0.2)


def test_live_curve_has_every_episode():
    model, curve = PPO("MlpPolicy", "CartPole-v1", n_steps=128, n_epochs=1, seed=0, device="cpu"), lab.LiveCurve()
    model.set_logger(Logger(None, []))
    model.learn(128, curve)
    assert curve.returns == [episode["r"] for episode in model.ep_info_buffer] != []
    assert curve.steps == np.cumsum(curve.returns).tolist()  # a point for each step
    check(curve.figure())


def test_each_idea_saves_memory():
    with closing(make_atari("Pong")) as env:
        sizes = list(lab.replay_savings(env, 300).sizes.values())
    assert sizes[:2] == [56_448e6, 28_224e6]
    assert sizes[1] / 3 > sizes[2] > 3 * max(sizes[3:])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lab.draw_runs(np.zeros((8, 8, 3))), "one channel"),
        (lambda: lab.draw_runs(STAIRS, row=8), "from 0 to 7"),
        (lambda: lab.draw_changes(STAIRS, STAIRS.T), "one shape"),
        (lambda: lab.plot_sizes({"none": 0}), "a byte or more"),
        (lambda: lab.plot_tradeoff(lab.Table(["a"], [])), "speeds"),
        (lambda: lab.masks_table(np.zeros((2, 8, 8))), "must be uint8"),
        (lambda: lab.compare(np.zeros((2, 8, 8)), "rle"), "a list"),
        (lambda: lab.capture("basic", pause=-1), "at least 0"),
        (lambda: lab.require_extras("dom"), "doom.*not 'dom'"),
        (lambda: lab.scrubber([STAIRS]), "DoomView"),
        (lambda: lab.codec_explorer(STAIRS), "a dict"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_live_curve_starts_again_with_its_model():
    model, curve = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, device="cpu"), lab.LiveCurve()
    model.set_logger(Logger(None, []))
    model.learn(64, curve).learn(64, curve).learn(64, curve, reset_num_timesteps=False)
    assert curve.returns == [episode["r"] for episode in model.ep_info_buffer]
    assert curve.steps == sorted(curve.steps) and curve.steps[0] <= 64 < curve.steps[-1]
