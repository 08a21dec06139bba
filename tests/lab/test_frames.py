import gc
import re
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3buf
from sb3buf import hub, lab
from sb3buf.codecs import registry
from sb3buf.storage import inputs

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


@pytest.mark.parametrize(("channels", "colour_type"), [(3, 2), (2, 4), (4, 6)])
def test_a_png_with_channels_of_16_bits_is_refused(tmp_path, channels, colour_type):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = (b"\0" + np.full(8 * channels, 199, ">u2").tobytes()) * 6
    chunks = {b"IHDR": struct.pack(">IIBB3x", 8, 6, 16, colour_type), b"IDAT": zlib.compress(rows), b"IEND": b""}
    (tmp_path / "ids.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks, chunks.values())))
    with pytest.raises(ValueError, match=r"ids\.png has several channels of 16 bits"):
        lab.open_frames(tmp_path)


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"])
def test_a_tiff_of_any_dtype_gives_its_values_or_is_refused(tmp_path, dtype, channels):
    cv2 = pytest.importorskip("cv2")
    frame = np.full((6, 8, *channels), -3).astype(dtype)
    assert cv2.imwrite(str(tmp_path / "a.tif"), frame)
    if dtype in (["uint8"] if channels else ["uint8", "uint16", "int16", "int32", "float32"]):
        assert np.array_equal(lab.open_frames(tmp_path)[0], frame)
    else:
        with pytest.raises(ValueError, match=r"Pillow would change|a kind that can be read"):
            lab.open_frames(tmp_path)


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_an_animated_png_is_read_whole(tmp_path, mode):
    images = [Image.fromarray(it + np.tri(24, 32, dtype=np.uint8)) for it in COUNTERS[:5]]
    for image in images if mode == "P" else ():
        image.putpalette([it for it in range(256) for _ in range(3)])
    first, *rest = images = [it.convert(mode) for it in images]
    first.save(tmp_path / "1.png", save_all=True, append_images=rest[:-1])
    rest[-1].save(tmp_path / "2.png")
    assert np.array_equal(everything(tmp_path / "1.png")[:, 0], images[:4])
    assert np.array_equal(everything(tmp_path)[:, 0], images)


def test_a_folder_of_npy_frames(tmp_path):
    for number, frame in enumerate(COUNTERS, 5):
        np.save(tmp_path / f"{number}.npy", frame.astype(">f4"))
    assert np.array_equal(everything(tmp_path)[:, 0], COUNTERS) and everything(tmp_path).dtype == np.float32
    np.save(tmp_path / "rewards.npy", np.arange(10))
    assert lab.open_recording(tmp_path)[3, 0]["rewards"] == 3 and len(lab.open_frames(tmp_path)) == 10
    np.save(tmp_path / "99.npy", np.zeros((3, 3)))
    with pytest.raises(ValueError, match=r"mixed sizes.*99\.npy.*--match"):
        lab.open_frames(tmp_path)


def test_jpegs_are_read_and_what_is_left_out_is_named(tmp_path):
    for number in (1, 3):
        Image.fromarray(COUNTERS[number]).save(tmp_path / f"{number}.{'jpg' if number == 1 else 'JPEG'}", quality=100)
    assert everything(tmp_path)[:, 0, 0, 0].tolist() == [1, 3] and everything(tmp_path / "1.jpg").max() == 1
    Image.fromarray(COUNTERS[2]).save(tmp_path / "2.png")
    Image.new("RGB", (32, 24)).save(tmp_path / "photo.jpg")
    Image.new("L", (32, 24)).save(tmp_path / "4.bmp")
    (tmp_path / "more").mkdir()
    assert everything(tmp_path)[:, 0, 0, 0].tolist() == [1, 2, 3]
    assert "left out: 4.bmp, more, photo.jpg" in lab.compare(tmp_path, ["rle"]).note


@pytest.mark.parametrize(
    ("shape", "axes", "read_as"),
    [
        ((9, 6, 8), None, (9, 1, 6, 8)),
        ((9, 6, 8, 3), None, (9, 1, 6, 8, 3)),
        ((9, 1, 6, 8), None, (9, 1, 1, 6, 8)),
        ((9, 1, 4, 6, 8), None, (9, 1, 4, 6, 8)),
        ((9, 2, 4, 6, 8), "te", (9, 2, 4, 6, 8)),
        ((9, 6, 8, 3, 4), "THWCS", (9, 1, 6, 8, 3, 4)),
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


@pytest.mark.parametrize(
    "shape", [(6, 8), (6, 8, 3), (9, 4, 6, 8), (2, 9, 1, 6, 8), (9, 2, 6, 8, 3), (9, 6, 8, 3, 4), (2,) * 6]
)
def test_ambiguous_axes_are_refused_with_readings_that_work(shape):
    with pytest.raises(ValueError, match=r"ambiguous.*--axes") as refusal:
        lab.open_frames(np.zeros(shape))
    readings = re.findall(r"\b([A-Z]+) for", str(refusal.value))
    opened = [lab.open_frames(np.zeros(shape), axes=axes) for axes in readings]
    assert [(it.steps, it.envs) for it in opened[:3]] == [(shape[0], 1), shape[:2], shape[1::-1]]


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


TWO_ENVS = np.stack([COUNTERS, COUNTERS + 50], axis=1)
ENV_AFTER_ENV = np.concatenate([COUNTERS, COUNTERS + 50])


@pytest.mark.parametrize(
    "index", [np.s_[:], np.s_[8:13], np.s_[::-3], np.s_[4:4], -1, np.uint8(12), [19, 0, 0], np.arange(20) % 3 == 0]
)
def test_opened_frames_are_indexed_as_an_array_of_them_is(index):
    taken = lab.open_frames(TWO_ENVS, axes="TEHW")[index]
    assert np.array_equal(taken, ENV_AFTER_ENV[index]) and np.asarray(taken).dtype == np.uint8


def test_an_index_that_opened_frames_do_not_take_is_explained():
    frames = lab.open_frames(COUNTERS)
    with pytest.raises(TypeError, match=r"np\.asarray\(frames\)"):
        frames[0, 1]
    with pytest.raises(IndexError, match="no frame 10 among 10"):
        frames[10]
    with pytest.raises(ValueError, match="holds no frames"):
        lab.compare(frames[10:])


@pytest.mark.parametrize(("env_axis", "expected"), [(True, TWO_ENVS), (False, ENV_AFTER_ENV)])
def test_opened_frames_go_into_arrays_and_buffers_a_piece_at_a_time(monkeypatch, env_axis, expected):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 4 * COUNTERS[0].nbytes)
    opened, reads = lab.open_frames(TWO_ENVS, axes="TEHW"), []
    frames = replace(opened, fetch=lambda steps, envs: reads.append(len(steps)) or opened.fetch(steps, envs))
    assert np.array_equal(sb3buf.CompressedArray.from_array(frames, env_axis=env_axis), expected)
    rewards = expected[..., 0, 0] / 2
    buffer = sb3buf.TrajectoryBuffer.from_arrays({"observation": frames, "reward": rewards}, env_axis=env_axis)
    assert np.array_equal(buffer.fields["observation"][:].reshape(expected.shape), expected)
    assert max(reads) <= (2 if env_axis else 4)


def test_a_slice_of_a_folder_is_stored_without_reading_the_rest(tmp_path):
    for number, frame in enumerate(COUNTERS):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    frames = lab.open_frames(tmp_path)
    (tmp_path / "5.png").unlink()
    assert np.array_equal(sb3buf.TrajectoryBuffer.from_arrays(frames[1:5]).fields, COUNTERS[1:5, None])


def test_compare_reports_all_that_an_array_holds():
    frames = np.stack([COUNTERS, COUNTERS[::-1]], axis=1)[:, :, None]
    methods = ["none", "rle", "auto"]
    one_env = np.concatenate([frames[:, :1], frames[:, 1:]])
    held = {it: sb3buf.CompressedArray.from_array(one_env, compression_method=it).nbytes for it in methods}
    assert lab.compare(lab.open_frames(frames, axes="TE"), methods).sizes == held


@pytest.mark.parametrize(("name", "axes"), [("basic", "T"), ("basic", "TE"), ("basic", "ET"), ("arm", "T")])
def test_a_short_comparison_ranks_codecs_as_a_long_buffer_does(name, axes):
    frames = np.asarray(lab.open_frames(hub.load_recording(name))[:256])
    methods = ["none", "rle", "zstd3", "edges"] if name == "basic" else ["none", "lz4", "zstd3", "matches", "planes"]
    long = {it: sb3buf.CompressedArray.from_array(frames[:, None], compression_method=it).nbytes for it in methods}
    episodes = frames.reshape(32, -1, *frames.shape[1:])
    source = {"T": frames, "TE": episodes.swapaxes(0, 1), "ET": episodes}[axes]
    table = lab.compare(lab.open_frames(source, axes=axes), methods, max_frames=16)
    assert list(table.sizes) == [row[0] for row in table.rows] == sorted(long, key=long.get)
    assert "the first 16 of" in table.note and table.sizes["none"] < 1.3 * frames[:16].nbytes


def test_compare_takes_configs_and_codecs():
    methods = [{"id": "zstd", "level": 9}, sb3buf.codecs.get("gzip1"), {"id": "zstd", "level": 1}]
    rows = lab.compare(COUNTERS, methods).rows
    assert {row[0]: row[-1].split()[-1] for row in rows} == {
        "zstd(level=9)": "zstd9",
        "gzip(level=1)": "gzip1",
        "zstd(level=1)": "zstd1",
    }
    with pytest.raises(ValueError, match="must be a list"):
        lab.compare(COUNTERS, methods[0])


def test_compare_gives_the_long_run_ratio_apart_from_fixed_costs():
    masks = np.zeros((3, 375, 500), np.uint8)
    for number, mask in enumerate(masks):
        mask[100:200, 50 + number : 150] = 1
    table = lab.compare(masks, ["rle"])
    row = dict(zip(table.header, table.rows[0], strict=True))
    payload = 3 * (4 + 4 + 3 * 202)  # a reference, an entry, and 201 runs, of which the last is too long for uint16
    assert row["Ratio"] == "3.0×"
    assert row["Long-run ratio"] == f"{masks.nbytes / payload:.0f}×" and "fixed costs" in table.note


def test_no_codec_is_charged_for_a_run_of_the_garbage_collector(monkeypatch):
    may_collect = set()
    write = sb3buf.CompressedArray.__setitem__

    def noting_write(array, index, value):
        may_collect.add(gc.isenabled())
        write(array, index, value)

    monkeypatch.setattr(sb3buf.CompressedArray, "__setitem__", noting_write)
    lab.compare(COUNTERS, ["rle"])
    assert may_collect == {False} and gc.isenabled()


def test_a_codec_that_fails_costs_only_its_own_row(monkeypatch):
    class Careless(sb3buf.codecs.Codec):
        name = "careless"

        def encode(self, frame):
            return b""

        def decode(self, data, out):
            return out

    class Needy(Careless):
        name = "needy"

        def __init__(self, table):
            self.table = table

    monkeypatch.setattr(
        registry, "_CLASSES", {"rle": type(sb3buf.codecs.get("rle")), "careless": Careless, "needy": Needy}
    )
    table = lab.compare(COUNTERS)
    assert list(table.sizes) == ["rle"] and [row[0] for row in table.rows] == ["rle", "careless", "needy"]
    assert "not lossless" in table.rows[1][-1] and "table" in table.rows[2][-1]
    explorer = lab.codec_explorer({"mine": COUNTERS})
    assert explorer.controls["codec"].options == ("rle", "careless")
    assert "not lossless" in dict(explorer.still(codec="careless", frame=1).table.rows)["Failed"]


def test_envs_that_were_left_out_of_steps_are_read_in_their_own_order():
    buffer = sb3buf.TrajectoryBuffer(COUNTERS[0], 2, 4)
    for step in range(7):
        buffer.add_batch(COUNTERS[[step, step]], mask=[True, step % 3 == 0])
    assert everything(buffer)[..., 0, 0].T.tolist() == [[3, 4, 5], [0, 3, 6]]
    browser = lab.browse(buffer)
    assert browser.controls["step"].max == 3
    browser.controls["env"].value = 1
    assert browser.controls["step"].max == 2


def test_dict_and_float32_observations():
    parts = {
        "depth": spaces.Box(0, 1, (1, 40, 48)),
        "map": spaces.Box(0, 9, (9, 9), np.uint8),
        "goal": spaces.Discrete(3),
    }
    made = FakeImageEnv()
    made.observation_space = spaces.Dict(parts)
    env = sb3buf.VecRecorder(DummyVecEnv([lambda: made]), 12)
    sizes = lab.replay_savings(env, 12).sizes
    assert sizes["stock SB3"] == 2e6 * (4 * 40 * 48 + 81 + 8) > 1.5 * sizes["each frame once"]
    for source in (env.buffer, env.buffer.fields["observation"]):
        assert np.array_equal(everything(source), env.buffer.fields["observation"]["depth"])
        assert "depth' alone" in lab.compare(source, ["auto"]).note
        assert dict(lab.codec_explorer({"mine": source}).shown.table.rows)["Round trip"] == "exact"
        assert lab.memory_calculator(source).shown.table.sizes["stock SB3"] == 4 * 4096 * 4 * 40 * 48
    before, after = (env.buffer[step, 0]["observation"] for step in (0, 1))
    assert lab.draw_changes(before, after).axes[2].get_title("left").startswith("120 of 120")
    assert lab.browse(env.buffer).controls["key"].options == ("observation/depth", "observation/map")


def test_a_table_keeps_text_as_text():
    table = lab.Table(["<b>", "n"], [["a|b\n<script>", "1,000"]], "<i>")
    assert not any(tag in table._repr_html_() for tag in ("<b>", "<script>", "<i>"))
    assert str(table).splitlines()[2] == r"| a\|b\\n\<script> | 1,000 |"
    with pytest.raises(ValueError, match="2 columns"):
        lab.Table(["a", "b"], [[1]])
