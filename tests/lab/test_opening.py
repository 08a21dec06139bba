"""Files as people save them. True episodes are written in each layout, and must come back as they were."""

import io
import os
import warnings
import zlib
from types import SimpleNamespace

import av
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from oracle import assert_same, needs_posix
from PIL import Image

import sb3buf
from sb3buf import hub, lab
from sb3buf.cli import main
from sb3buf.codecs import registry
from sb3buf.envs import CLASS_NAMES
from sb3buf.lab._names import in_natural_order
from sb3buf.lab._readers import Reader
from sb3buf.storage import inputs

UNEVEN = [5, 9, 7, 6, 8, 12, 5, 9, 7, 6, 8, 10]  # more than ten, since "10" sorts before "2"
EVEN = [6] * 12


def episodes(lengths, shape=(10, 12, 3)):
    random = np.random.default_rng(len(lengths))
    return [
        {
            "obs": random.integers(256, size=(length, *shape), dtype=np.uint8),
            "actions": random.normal(size=(length, 2)).astype(np.float32),
            "rewards": random.normal(size=length),
        }
        for length in lengths
    ]


def flat(played):
    return {name: np.concatenate([it[name] for it in played]) for name in played[0]}


def with_dones(played, name="dones"):
    return [it | {name: np.arange(len(it["obs"])) == len(it["obs"]) - 1} for it in played]


def stacked(played, axis=0):
    return {name: np.stack([it[name] for it in played], axis) for name in played[0]}


def named(pattern):
    return lambda played: {pattern.format(n=n, name=name): it[name] for n, it in enumerate(played) for name in it}


def in_two_runs(played):
    return [flat(with_dones(played[:6])), flat(with_dones(played[6:]))]


def in_a_group(played):
    return {f"data/{name}": array for name, array in flat(with_dones(played, "terminals")).items()}


def with_final_observations(played):
    return named("episode_{n}/{name}")([it | {"obs": np.concatenate([it["obs"], it["obs"][:1]])} for it in played])


# Each gives the arrays by name, with the lengths that it can hold and the axes that it needs.
LAYOUTS = {
    "flat with dones": (lambda played: flat(with_dones(played)), UNEVEN, None),
    "flat with numbers": (
        lambda played: flat([it | {"episode_index": np.full(len(it["obs"]), n)} for n, it in enumerate(played)]),
        UNEVEN,
        None,
    ),
    "flat in a group": (in_a_group, UNEVEN, None),
    "an axis of episodes": (stacked, EVEN, "ETHWC"),
    "an axis of episodes with dones": (lambda played: stacked(with_dones(played)), EVEN, "ET"),
    "an axis of envs first": (lambda played: stacked(in_two_runs(played)), EVEN, "ET"),
    "groups": (named("data/demo_{n}/{name}"), UNEVEN, None),
    "groups of one length": (named("episode_{n}/{name}"), EVEN, None),
    "groups with a spare E": (named("episode_{n}/{name}"), EVEN, "ETHWC"),
    "groups within groups": (
        lambda played: {
            f"task_{n // 5}/episode_{n % 5}_day{n}/{name}": it[name] for n, it in enumerate(played) for name in it
        },
        EVEN,
        None,
    ),
    "groups of numbers": (named("{n}/{name}"), EVEN, None),
    "groups of another name": (named("take {n}/{name}"), UNEVEN, None),
    "groups of another name and one length": (named("take{n}/{name}"), EVEN, "ETHWC"),
    "groups named by words": (
        lambda played: {f"{chr(97 + n)}/{name}": it[name] for n, it in enumerate(played) for name in it},
        EVEN,
        "ETHWC",
    ),
    "groups with final observations": (with_final_observations, UNEVEN, None),
    "groups of several episodes": (lambda played: named("run_{n}/{name}")(in_two_runs(played)), UNEVEN, None),
    "numbers after the names": (named("{name}_{n}"), EVEN, None),
    "numbers before the names": (named("Ep{n}_{name}"), EVEN, None),
    "a group for each field": (named("{name}/{n}"), UNEVEN, None),
}


def as_npz(arrays, folder):
    np.savez(folder / "demos.npz", **arrays)
    return folder / "demos.npz"


def as_hdf5(arrays, folder):
    with h5py.File(folder / "demos.h5", "w") as file:
        file.update(arrays)
    return folder / "demos.h5"


def as_folder(arrays, folder):
    for name, array in arrays.items():
        (path := folder / f"{name}.npy").parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array)
    return folder


def as_open_group(arrays, folder):
    (file := h5py.File(io.BytesIO(), "w")).update(arrays)
    return file


CONTAINERS = [as_npz, as_hdf5, as_folder, as_open_group, lambda arrays, folder: np.load(as_npz(arrays, folder))]


def check_episodes(recording, played):
    for found, true in zip(recording.episodes(), played, strict=True):
        assert_same({name: found[name] for name in true}, true)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_true_episodes_and_their_frames(layout, container, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 2000)
    write, lengths, axes = LAYOUTS[layout]
    played = episodes(lengths)
    source = container(write(played), tmp_path)
    check_episodes(lab.open_recording(source, axes=axes, compression_method="lz4"), played)
    frames = lab.open_frames(source, axes=axes)
    if "final" not in layout:
        assert np.array_equal(frames, flat(played)["obs"]) and np.array_equal(frames[::-7], flat(played)["obs"][::-7])
    if axes and layout != "groups with a spare E":
        with pytest.raises(ValueError, match="axes="):
            lab.open_recording(source)


def test_steps_before_envs_keep_their_envs(tmp_path):
    arrays = stacked(in_two_runs(episodes(EVEN)), axis=1)
    recording = lab.open_recording(as_hdf5(arrays, tmp_path), axes="TE")
    assert recording.count_episodes() == 12
    assert_same({name: recording[:][name] for name in arrays}, arrays)


@pytest.mark.parametrize("lengths", [UNEVEN, EVEN, [7]])
@pytest.mark.parametrize("shape", [(10, 12), (4, 10, 12), (17,)])
def test_an_array_or_a_file_for_each_episode(lengths, shape, tmp_path):
    played = episodes(lengths, shape)
    np.savez(tmp_path / "bare.npz", *(it["obs"] for it in played))
    name, axes = ("arr_0", "T") if len(lengths) == 1 else ("observation", None)
    check_episodes(lab.open_recording(tmp_path / "bare.npz", axes=axes), [{name: it["obs"]} for it in played])
    for number, episode in enumerate(played):
        np.savez_compressed(tmp_path / f"episode_{number}.npz", **episode)
    check_episodes(lab.open_recording(tmp_path, match="episode*"), played)


def test_robomimic_s_layout_keeps_whole_demonstrations_and_names_what_it_leaves_out(tmp_path):
    played = episodes(UNEVEN)
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        for number, it in enumerate(played):
            dones = np.arange(len(it["obs"])) >= len(it["obs"]) - 3  # success lasts for some steps
            nest = {"obs/image": it["obs"], "obs/pose": it["actions"], "actions": it["actions"], "dones": dones}
            file.create_group(f"data/demo_{number}").update(nest | {"task": "lift", "seed": number})
        file["mask/train"] = [b"demo_0"]
    with pytest.raises(ValueError, match=r"\['task'\] have no numbers.*fields=\['actions', 'dones', 'obs/image'"):
        lab.open_recording(tmp_path / "demo.hdf5")
    recording = lab.open_recording(tmp_path / "demo.hdf5", fields=["obs", "actions", "seed", "dones"])
    assert recording.count_episodes(whole_only=True) == 12 and (recording.episode(11)["seed"] == 11).all()
    assert_same(recording.episode(2)["obs"], {"image": played[2]["obs"], "pose": played[2]["actions"]})
    chosen = lab.open_recording(tmp_path / "demo.hdf5", fields=["obs/pose", "dones"], end_fields="dones")
    assert chosen.count_episodes() == 36 and list(chosen.memory_report().keys) == ["dones", "obs/pose"]


def test_an_array_without_the_steps_is_refused_with_the_fields_that_work(tmp_path):
    played = episodes(UNEVEN)
    ends = np.cumsum(UNEVEN)
    path = as_npz(flat(played) | {"episode_ends": ends, "infos": np.full(ends[-1], {})}, tmp_path)
    with pytest.raises(ValueError, match=r"'infos' holds no numbers.*fields="):
        lab.open_recording(path)
    with pytest.raises(ValueError, match=r"'episode_ends': \(12,\).*fields=\['obs', 'actions'\].*first="):
        lab.open_recording(path, fields=["obs", "actions", "episode_ends"])
    first = np.isin(np.arange(ends[-1]), ends)
    check_episodes(lab.open_recording(path, fields=list(played[0]), first=first), played)


def test_choosing_fields_keeps_the_episodes(tmp_path):
    played = episodes(EVEN)
    pairs = [{"obs": it["obs"], "actions": it["actions"]} for it in played]
    check_episodes(lab.open_recording(flat(with_dones(played)), fields=["obs", "actions"]), pairs)
    rows = stacked(in_two_runs(played)) | {"terminated": np.ones(2, bool)}
    check_episodes(lab.open_recording(rows, axes="ET", fields=["obs", "actions"]), pairs)
    path = as_npz({"pixels": rows["obs"], "actions": rows["actions"]}, tmp_path)
    assert len(lab.open_frames(path, axes="ET")) == 72


def test_an_array_beside_the_episodes_is_not_left_out_unasked(tmp_path):
    path = as_hdf5(named("demo_{n}/{name}")(episodes(EVEN)) | {"goals": np.zeros(12)}, tmp_path)
    with pytest.raises(ValueError, match=r"\['goals'\] belong to no episode"):
        lab.open_recording(path)
    assert len(lab.open_frames(path)) == 72


def test_numbered_cameras_are_not_taken_for_episodes():
    [played] = episodes([9])
    cameras = {"camera_0": played["obs"], "camera_1": played["obs"][::-1]}
    assert lab.open_recording(cameras | {"actions": played["actions"]}).count_episodes() == 1
    with pytest.raises(ValueError, match="may be episodes, or views"):
        lab.open_recording(cameras)
    assert_same(dict(lab.open_recording(cameras, fields=list(cameras)).episode(0)), cameras)
    assert np.array_equal(lab.open_frames(cameras, key="camera_1"), cameras["camera_1"])


@pytest.mark.parametrize(
    ("shapes", "steps"),
    [
        ({"obs": (9, 4, 6, 8), "actions": (9,)}, 9),
        ({"obs": (9, 6, 8, 3), "depth": (9, 6, 8), "rewards": (9, 1)}, 9),
        ({"obs": (10, 4, 6, 8, 3), "actions": (9, 2), "rewards": (9,)}, 9),
        ({"obs": (9, 5, 6, 8, 3), "rewards": (9,)}, None),
        ({"obs": (9, 2), "actions": (9, 2), "rewards": (9,)}, 9),
        ({"obs": (9, 5, 17), "actions": (9, 5, 2)}, None),
        ({"obs": (9, 6, 17), "actions": (9, 5)}, None),
        ({"obs": (9, 5, 6, 8, 3), "returns": (9,)}, None),
        ({"obs": (9, 5, 6, 8, 3), "actions": (9, 5), "terminated": (9,)}, None),
    ],
)
def test_actions_and_rewards_show_the_axes_or_leave_them_open(shapes, steps):
    arrays = {name: np.zeros(shape, np.uint8) for name, shape in shapes.items()}
    if steps:
        recording = lab.open_recording(arrays)
        assert (len(recording), recording.batch_size) == (steps, 1)
    else:
        with pytest.raises(ValueError, match="ambiguous"):
            lab.open_recording(arrays)


def test_axes_apply_to_every_kind_of_source(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(5, 6, 8), dtype=np.uint8)
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=rest)
    for number, frame in enumerate(frames):
        np.save(tmp_path / f"{number}.npy", frame)
    sb3buf.save(array := sb3buf.CompressedArray.from_array(frames, env_axis=False), tmp_path / "array")
    recording = sb3buf.TrajectoryBuffer.from_arrays({"obs": frames})
    sources = [tmp_path / "pages.tif", tmp_path / "array", array, recording, {"obs": frames}, lab.open_frames(frames)]
    for source, match in [*((it, None) for it in sources), (tmp_path, "*.npy")]:
        opened = lab.open_frames(source, axes="ETW", match=match)
        assert np.array_equal(opened.read(range(6)), frames.swapaxes(0, 1))
        assert np.array_equal(*lab.open_recording(source, axes="ETW", match=match).episode(4).values(), frames[4])


def test_buffers_open_as_recordings(tmp_path):
    recording = hub.load_recording("basic")
    assert lab.open_recording(recording) is recording
    again = lab.open_recording(hub.data_folder() / "recordings/basic.sb3buf", compression_method="rle")
    assert again.memory_report().keys["observation"].codec == "rle"
    assert again.count_episodes() == recording.count_episodes()

    eye = spaces.Box(0, 255, (10, 12, 3), np.uint8)
    played = flat(with_dones(episodes([5, 9, 7])))
    for space, wrap in [(eye, lambda it: it), (spaces.Dict(eye=eye), lambda it: {"eye": it})]:
        replay = sb3buf.CompressedReplayBuffer(16, space, spaces.Box(-9, 9, (2,)), "cpu")
        for obs, action, reward, done in zip(*(it[:, None] for it in played.values()), strict=True):
            replay.add(wrap(obs), wrap(obs), action, reward, done, [{}])
        opened = lab.open_recording(replay, axes=None if space is eye else "TE")
        assert_same(opened.episode(0)["observation"], wrap(played["obs"][5:14]))
        assert np.array_equal(opened.episode(1)["action"], played["actions"][14:])


def test_the_browser_shows_a_file_s_episodes_with_their_actions(tmp_path):
    played = episodes(UNEVEN)
    browser = lab.browse(as_npz(flat(with_dones(played)), tmp_path))
    shown = browser.still(episode=5, step=11).table
    facts = dict(zip(shown.header, *shown.rows, strict=True))
    assert facts["episode ends"] == "yes" and float(facts["rewards"]) == pytest.approx(played[5]["rewards"][-1], 1e-3)


@pytest.mark.parametrize("names", [["obs"], ["obs", "actions"]])
def test_the_browser_opens_a_file_once(tmp_path, monkeypatch, names):
    [played] = episodes([5])
    path = as_npz({name: played[name] for name in names}, tmp_path)
    opened, arrays = [], Reader.arrays
    monkeypatch.setattr(Reader, "arrays", lambda reader, path: opened.append(path) or arrays(reader, path))
    assert lab.browse(path).controls["step"].max == 4 and opened == [path]


def test_an_opened_file_can_be_written_to(tmp_path):
    path = as_hdf5({"obs": np.ones((3, 6, 8))}, tmp_path)
    frames = lab.open_frames(path)
    assert frames[1].all()
    as_hdf5({"obs": np.zeros((3, 6, 8))}, tmp_path)
    assert not frames[1].any()


@needs_posix
@pytest.mark.parametrize("suffix", ["npy", "npz", "png"])
def test_a_folder_holds_few_files_open(tmp_path, suffix):
    frame = np.zeros((6, 8), np.uint8)
    save = {
        "npy": np.save,
        "npz": lambda path, it: np.savez(path, it[None]),
        "png": lambda path, it: Image.fromarray(it).save(path),
    }
    for number in range(40):
        save[suffix](tmp_path / f"{number}.{suffix}", frame + number)
    before = len(os.listdir("/dev/fd"))
    frames = lab.open_frames(tmp_path)
    assert np.asarray(frames)[:, 0, 0].tolist() == list(range(40)) and len(os.listdir("/dev/fd")) < before + 8


@pytest.mark.parametrize("pattern", ["{n}/{name}", "episode_{n}/{name}", "{name}_{n}"])
def test_episodes_may_differ_in_their_dtypes_and_their_text(pattern):
    played = episodes(EVEN)
    played[0]["rewards"] = np.arange(6)
    arrays = named(pattern)([it | {"task": np.array("x" * n)} for n, it in enumerate(played)])
    played[0]["rewards"] = np.arange(6.0)
    with pytest.raises(ValueError, match=r"\['task'\] have no numbers"):
        lab.open_recording(arrays)
    check_episodes(lab.open_recording(arrays, fields=list(played[0])), played)


@pytest.mark.parametrize("mark", [{"episode_id": np.repeat(["a", "b"], 6)}, {"episode_length": 6}])
def test_text_or_a_lone_number_that_may_mark_episodes_is_not_left_out_unasked(mark):
    arrays = flat(episodes([6, 6]))
    with pytest.raises(ValueError, match=rf"'{min(mark)}'\] have no numbers"):
        lab.open_recording(arrays | mark)
    assert list(lab.open_recording(arrays | mark, fields=list(arrays)).fields) == list(arrays)


def test_files_beside_frames_do_not_join_their_episodes_and_are_not_lost(tmp_path):
    for step in range(6):
        np.save(tmp_path / f"ep{step // 3}_frame{step}.npy", np.zeros((6, 8)))
    (tmp_path / "README.txt").touch()
    assert lab.open_recording(tmp_path).count_episodes() == 2
    np.save(tmp_path / "actions.npy", np.zeros(6))
    with pytest.raises(ValueError, match="belong to no episode"):
        lab.open_recording(tmp_path)
    np.save(tmp_path / "dones.npy", np.arange(6) % 3 == 2)
    assert lab.open_recording(tmp_path).count_episodes() == 2
    (tmp_path / "rewards.csv").touch()
    with pytest.raises(ValueError, match=r"rewards\.csv would be left out"):
        lab.open_recording(tmp_path)


def test_an_episode_that_differs_is_named_and_the_other_fields_open():
    played = episodes(UNEVEN)
    del played[3]["rewards"]
    played[5]["obs2"] = played[5]["obs"]
    with pytest.raises(ValueError, match="'episode_3' and 'episode_0' do not both have 'rewards'"):
        lab.open_recording(played)
    assert list(lab.open_recording(played, fields=["obs", "actions"]).fields) == ["obs", "actions"]
    assert len(lab.open_frames(played)) == sum(UNEVEN)


@pytest.mark.parametrize(("shape", "axes"), [((10, 12, 3), "THWC"), ((10, 12), "THW")])
@pytest.mark.parametrize("name", ["{}.npz", "episode_{:07}.npz"])
def test_a_file_for_each_step_is_not_taken_for_an_episode(tmp_path, name, shape, axes):
    played = episodes([5, 7], shape)
    steps = flat(with_dones(played)) | {"actions": np.arange(12)}
    for step in range(12):
        np.savez(tmp_path / name.format(step), **{key: array[step] for key, array in steps.items()})
    with pytest.raises(ValueError, match=f"{axes} if each array is one step"):
        lab.open_recording(tmp_path)
    check_episodes(lab.open_recording(tmp_path, axes=axes), [{"obs": it["obs"]} for it in played])


@pytest.mark.parametrize(
    ("name", "marked", "lengths"),
    [
        ("dones", [[7, 8, 9], [9]], [10, 10]),
        ("dones", [[8], []], [9, 1, 10]),
        ("is_first", [[0, 9], [0]], [9, 1, 10]),
        ("dones", [[7, 8, 9], [4, 8, 9]], None),
    ],
)
def test_marks_within_a_row_part_it_unless_they_last_to_its_end(name, marked, lengths):
    arrays = {"obs": np.zeros((2, 10, 6, 8)), name: np.array([np.isin(range(10), it) for it in marked])}
    if lengths:
        assert [len(it["obs"]) for it in lab.open_recording(arrays, axes="ET").episodes()] == lengths
    else:
        with pytest.raises(ValueError, match=r"end_fields=\[\]"):
            lab.open_recording(arrays, axes="ET")
    assert lab.open_recording(arrays, axes="ET", end_fields=[]).count_episodes() == 2
    with pytest.raises(ValueError, match="for flat arrays"):
        lab.open_recording(arrays, axes="ET", done=arrays[name])


def test_a_small_array_with_an_episode_s_name_does_not_hide_the_frames():
    arrays = {"frames": np.ones((9, 6, 8)), "run1_rewards": np.zeros(9)}
    assert lab.open_frames(arrays).shape == (6, 8) and list(lab.open_recording(arrays).fields) == list(arrays)


def test_the_browser_takes_the_advice_of_its_errors(tmp_path):
    path = as_npz({"frames": np.ones((9, 6, 8)), "stats": np.zeros(3)}, tmp_path)
    with pytest.raises(ValueError, match=r"fields=\['frames'\]"):
        lab.browse(path)
    assert lab.browse(path, fields=["frames"]).controls["step"].max == 8


# Pictures and videos

MOVING = np.stack([np.roll(np.tri(16, 32, dtype=np.uint8) * (9 * step + 9), step, 1) for step in range(14)])
COLOURED = np.stack([MOVING, MOVING // 2, 255 - MOVING], axis=-1)
DEEP = MOVING.astype(np.uint16) * 257 + 1


def save_pages(frames, path, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, **options)


def save_video(frames, path, codec="ffv1", stored="bgr0", given="rgb24", times=None):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=30)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = stored
        for time, frame in zip(times or range(len(frames)), frames, strict=True):
            picture = av.VideoFrame.from_ndarray(frame, given)
            picture.pts = time
            file.mux(stream.encode(picture))
        file.mux(stream.encode())


def check_any_order(path, expected):
    frames = lab.open_frames(path)
    assert_same(np.asarray(frames), expected)
    order = [9, 9, 2, 13, 0, 1, 7, 3]
    assert np.array_equal([frames[it] for it in order], expected[order]) and np.array_equal(
        frames[order], expected[order]
    )


@pytest.mark.parametrize(
    ("name", "frames", "options"),
    [
        ("colour.gif", COLOURED, {}),
        ("colour.png", COLOURED, {}),
        ("colour.webp", np.concatenate([COLOURED, 255 - MOVING[..., None]], -1), {"lossless": True}),
        ("colour.tiff", COLOURED, {"compression": "tiff_lzw"}),
        ("depth.tif", DEEP, {}),
        ("depth.tif", DEEP.astype(">u2"), {}),
        ("metres.TIF", DEEP / np.float32(1000), {"format": "TIFF"}),
    ],
)
def test_animations_and_pages_give_their_values_in_any_order(tmp_path, name, frames, options):
    save_pages(frames, tmp_path / name, **options)
    check_any_order(tmp_path / name, frames.astype(frames.dtype.newbyteorder("=")))


def test_a_gif_that_begins_grey_keeps_its_later_colours(tmp_path):
    frames = np.concatenate([MOVING[:1, ..., None].repeat(3, -1), COLOURED[1:]])
    save_pages([MOVING[0], *COLOURED[1:]], tmp_path / "a.gif")
    check_any_order(tmp_path / "a.gif", frames)


@pytest.mark.parametrize("suffix", ["tif", "bmp"])
def test_other_palette_pictures_keep_their_ids(tmp_path, suffix):
    image = Image.fromarray(MOVING[3])
    image.putpalette([200, 100, 50] * 256)
    image.save(tmp_path / f"ids.{suffix}")
    [frame] = lab.open_frames(tmp_path)
    assert np.array_equal(frame, MOVING[3]) and frame.palette[:6] == bytes([200, 100, 50] * 2)


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        (COLOURED, {"times": [3, 4, 5, 9, 10, 11, 20, 21, 22, 23, 30, 31, 32, 50]}),  # a recorder that stalled
        (MOVING, {"stored": "gray", "given": "gray"}),
        (DEEP, {"stored": "gray16le", "given": "gray16le"}),
    ],
)
def test_a_lossless_video_gives_its_values_in_any_order(tmp_path, frames, options):
    save_video(frames, tmp_path / "a.mkv", **options)
    check_any_order(tmp_path / "a.mkv", frames)


def test_a_video_for_each_episode_with_its_actions_beside_it(tmp_path):
    for number, length in [(2, 14), (10, 6)]:
        save_video(COLOURED[:length], tmp_path / f"episode_{number}.mp4", "mpeg4", "yuv420p")
        np.savez(tmp_path / f"episode_{number}.npz", actions=np.arange(length))
    first, second = lab.open_recording(tmp_path).episodes()
    assert first["actions"].tolist() == list(range(14)) and len(second["actions"]) == 6
    with av.open(str(tmp_path / "episode_2.mp4")) as video:
        assert np.array_equal(first["observation"], [it.to_ndarray(format="rgb24") for it in video.decode()])


def test_a_folder_of_pictures_for_each_episode(tmp_path):
    for name, length in [("pick", 9), ("place", 4)]:
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "actions.npy", np.arange(length))
        for step in range(length):
            Image.fromarray(DEEP[step]).save(tmp_path / name / f"{step + 7}.png")
    expected = [{"observation": DEEP[:length], "actions": np.arange(length)} for length in (9, 4)]
    check_episodes(lab.open_recording(tmp_path), expected)
    Image.fromarray(MOVING[0]).save(tmp_path / "preview.png")
    with pytest.raises(ValueError, match="pick, place would be left out"):
        lab.open_recording(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_episodes(lab.open_recording(tmp_path, match="[!p]*"), expected)


@pytest.mark.parametrize("suffix", ["png", "npy"])
def test_the_names_of_frames_tell_their_episodes_and_their_series(tmp_path, suffix):
    def save(folder, pattern):
        folder.mkdir()
        for at, frame in enumerate(MOVING):
            path = folder / f"{pattern(*divmod(at, 7))}.{suffix}"
            np.save(path, frame) if suffix == "npy" else Image.fromarray(frame).save(path)
        return folder

    folder = save(tmp_path / "a", lambda episode, step: f"run{episode + 9}_frame_{step + 7}")
    check_episodes(lab.open_recording(folder), [{"observation": MOVING[:7]}, {"observation": MOVING[7:]}])
    folder = save(tmp_path / "b", lambda view, step: f"{['rgb', 'seg'][view]}_{step}")
    with pytest.raises(ValueError, match=r"several series|may be episodes, or views"):
        lab.open_frames(folder)
    assert np.array_equal(lab.open_frames(folder, match="seg*"), MOVING[7:])


@needs_posix
def test_a_folder_of_videos_holds_few_open(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "imageio.plugins.pyav.gc", SimpleNamespace(collect=int), raising=False
    )  # which it runs for each file
    for number in range(20):
        save_video(COLOURED[:2], tmp_path / f"rl-video-step-{number}-to-step-{number + 2}.mkv")
    with pytest.raises(ValueError, match="may be episodes"):
        lab.open_frames(tmp_path)
    before = len(os.listdir("/dev/fd"))
    frames = lab.open_frames(tmp_path, axes="ETHWC")
    assert len(np.asarray(frames)) == 40 and len(os.listdir("/dev/fd")) <= before + 8


@pytest.mark.parametrize(
    "names",
    [
        ["frame_2.png", "Frame_10.PNG", "frame_011.png", "frame_100.jpg"],
        ["shot.png", "shot (1).png", "shot (2).png", "shot (10).png"],
        ["t=-1.5.png", "t=-0.5.png", "t=0.0.png", "t=0.05.png", "t=0.25.png", "t=0.5.png", "t=1.png", "t=10.125.png"],
        ["t=0.00.png", "t=0.05.png", "t=0.10.png", "t=0.5.png"],
        ["1305031102.175304.png", "1305031102.21121.png", "1305031102.243210.png", "1305031102.3.png"],
        ["1.1.png", "1.9.png", "1.10.png", "1.11.png", "2.1.png"],
        ["ep2-9.png", "ep2-10.png", "ep10-1.png"],
        ["2026-12-31_23-59.png", "2027-01-01_00-00.png", "2027-01-02_00-00.png"],
    ],
)
def test_names_are_ordered_as_a_person_would(names):
    assert in_natural_order(sorted(names, reverse=True)) == in_natural_order(sorted(names)) == names


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.h5", "a.mp4"])
def test_info_lists_a_file_and_names_it_once_it_is_cut(tmp_path, name, capsys):
    path = tmp_path / name
    if name == "a.h5":
        as_hdf5({"obs": COLOURED}, tmp_path).rename(path)
    elif name == "a.mp4":
        save_video(COLOURED, path, "mpeg4", "yuv420p")
    else:
        save_pages(COLOURED, path)
    assert main(["info", "--check", str(path)]) == 0 and "14" in capsys.readouterr().out
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert main(["info", "--check", str(path)]) == 1 and name in "".join(capsys.readouterr())


# A user's codec, and the names of classes


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.setattr(registry, "_CLASSES", dict(registry._CLASSES))

    @sb3buf.codecs.register
    class Mine(sb3buf.codecs.Codec):
        name = "mine"

        def __init__(self, level=1):
            self.level = level

        def encode(self, frame):
            return zlib.compress(frame.tobytes(), self.level)

        def decode(self, data, out):
            out.flat = np.frombuffer(zlib.decompress(data), out.dtype)
            return out

    return Mine


def test_the_level_slider_moves_a_user_s_codec(mine):
    panel = lab.codec_explorer({"mine": MOVING})
    panel.controls["codec"].value = "mine"
    level = panel.controls["level"]
    assert (level.disabled, level.min, level.value, level.max) == (False, 0, 1, 9)
    level.value = 9
    assert "level=9" in panel.shown.table.header[1]
    mine.levels = (1, 40, 100)
    shown = panel.still(level=45).table
    assert "level=40" in shown.header[1] and "Bad compression level" in dict(shown.rows)["Failed"]


def test_info_lists_a_file_without_its_codec_and_says_what_decoding_needs(mine, tmp_path, capsys):
    arrays = {"obs": COLOURED, "nothing": np.zeros((14, 0))}
    recording = sb3buf.TrajectoryBuffer.from_arrays(arrays, env_axis=False, compression_method={"obs": "mine9"})
    sb3buf.save(recording, path := str(tmp_path / "file"))
    del registry._CLASSES["mine"]
    assert main(["info", path]) == 0
    listed = capsys.readouterr().out
    assert "mine9" in listed and "nothing" in listed
    assert main(["info", "--check", path]) == 1 and "needs the codec 'mine'" in capsys.readouterr().err
    with pytest.raises(sb3buf.FormatError, match="unknown codec 'mine'"):
        sb3buf.load(path)


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 144, 256)])
def test_only_doom_s_masks_get_doom_s_names(shape, tmp_path):
    space = spaces.Box(0, 31, shape, np.uint8)
    for names in [(), ("road", "car")]:
        if names:
            space.class_names = names
        buffer = sb3buf.TrajectoryBuffer({"observation": space})
        buffer.add({"observation": np.ones(shape, np.uint8)})
        sb3buf.save(buffer, tmp_path / "file")
        assert lab.open_frames(tmp_path / "file").class_names == names
    for name in set(hub.RECORDINGS) - {"rgb"}:
        assert lab.open_frames(hub.data_folder() / f"recordings/{name}.sb3buf").class_names == CLASS_NAMES
