import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import sb3buf
from sb3buf import lab

COUNTERS = np.arange(10, dtype=np.uint8)[:, None, None] + np.zeros((24, 32), np.uint8)


def everything(source, **options):
    frames = lab.open_frames(source, **options)
    return frames.read(np.arange(frames.steps))


def test_palette_pngs_keep_their_ids_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        image = Image.fromarray(np.full((6, 8), number, np.uint8))
        image.putpalette([200, 100, 50] * 256)  # every id has the same colour
        image.save(tmp_path / f"frame_{number}.{'PNG' if number == 2 else 'png'}")
    (tmp_path / "notes.txt").write_text("not a frame")
    (tmp_path / "._frame_1.png").write_text("nor this")
    frames = everything(tmp_path)
    assert frames.shape == (3, 1, 6, 8) and frames[:, 0, 0, 0].tolist() == [1, 2, 10]


@pytest.mark.parametrize("frame", [np.tri(8, dtype=bool), np.tri(8, dtype=np.uint16) * 999, COUNTERS[:4].T.copy()])
def test_other_pngs_keep_their_bytes(tmp_path, frame):
    Image.fromarray(frame).save(tmp_path / "one.png")
    assert everything(tmp_path / "one.png").tobytes() == frame.tobytes()


@pytest.mark.parametrize(
    ("shape", "axes", "read_as"),
    [
        ((9, 6, 8), None, (9, 1, 6, 8)),
        ((9, 6, 8, 3), None, (9, 1, 6, 8, 3)),
        ((9, 1, 6, 8), None, (9, 1, 1, 6, 8)),
        ((9, 2, 4, 6, 8), None, (9, 2, 4, 6, 8)),
        ((6, 8, 3), "HWC", (1, 1, 6, 8, 3)),
        ((9, 100), "TW", (9, 1, 100)),
    ],
)
def test_axes(shape, axes, read_as):
    assert everything(np.zeros(shape), axes=axes).shape == read_as


def test_time_and_envs_move_to_the_front():
    array = np.arange(2 * 3 * 4 * 5, dtype=">i2").reshape(2, 3, 4, 5)
    frames = everything(array, axes="EHWT")
    assert np.array_equal(frames, array.transpose(3, 0, 1, 2)) and frames.dtype.isnative
    assert np.array_equal(lab.open_frames(array, axes="EHWT")[6], array[1, ..., 1])


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3), (9, 4, 6, 8), (2, 9, 1, 6, 8)])
def test_ambiguous_axes_are_refused(shape):
    with pytest.raises(ValueError, match=r"ambiguous.*--axes"):
        lab.open_frames(np.zeros(shape))


def test_the_only_image_array_of_a_npz_is_found(tmp_path):
    np.savez(tmp_path / "a.npz", rewards=np.zeros(10), frames=COUNTERS, actions=np.zeros((10, 2)))
    assert np.array_equal(everything(tmp_path / "a.npz")[:, 0], COUNTERS)


@pytest.mark.parametrize(("added", "held"), [(3, [0, 1, 2]), (7, [3, 4, 5, 6])])
def test_buffers_give_their_filled_rows_oldest_first(tmp_path, added, held):
    image = spaces.Box(0, 255, (24, 32), np.uint8)
    trajectory = sb3buf.TrajectoryBuffer({"agent": {"eye": image}, "reward": 0.0}, 1, 4)
    replay = sb3buf.CompressedReplayBuffer(4, image, spaces.Discrete(2), "cpu")
    with pytest.raises(ValueError, match="empty"):
        lab.open_frames(trajectory)
    for step in range(added):
        trajectory.add({"agent": {"eye": COUNTERS[step]}, "reward": 0.0})
        replay.add(COUNTERS[step], COUNTERS[step + 1], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    for buffer, key in ((trajectory, "agent/eye"), (trajectory, None), (replay, None)):
        sb3buf.save(buffer, tmp_path / "file")
        assert everything(tmp_path / "file", key=key)[:, 0, 0, 0].tolist() == held


def test_compare_reports_all_that_an_array_holds():
    frames = np.stack([COUNTERS, COUNTERS[::-1]], axis=1)[:, :, None]
    methods = ["none", "rle", "auto"]
    held = {it: sb3buf.CompressedArray.from_array(frames, compression_method=it).nbytes for it in methods}
    sizes = lab.compare(frames, methods).sizes
    assert sizes == held and list(sizes.values()) == sorted(held.values())


def test_a_table_keeps_text_as_text():
    table = lab.Table(["<b>", "n"], [["a|b\n<script>", "1,000"]], "<i>")
    assert not any(tag in table._repr_html_() for tag in ("<b>", "<script>", "<i>"))
    assert str(table).splitlines()[2] == r"| a\|b\\n\<script> | 1,000 |"
    with pytest.raises(ValueError, match="2 columns"):
        lab.Table(["a", "b"], [[1]])
