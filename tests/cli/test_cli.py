import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import sb3buf
from sb3buf import hub, lab
from sb3buf.cli import main

FRAMES = np.arange(12, dtype=np.uint8)[:, None, None] + np.tri(24, 32, dtype=np.uint8)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*argv):
        assert main(argv) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def fail(capsys):
    def fail(*argv, status=1):
        assert main(argv) == status
        out, err = capsys.readouterr()
        assert not out and err.count("\n") == 1 and "error: " in err
        return err

    return fail


def rows(output):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"]
    return {row[0]: row[1:] for row in cells[2:]}


def test_compare_tries_every_codec(run):
    np.save("frames.npy", FRAMES)
    output = run("compare", "frames.npy")
    assert {sb3buf.codecs.get(name).name for name in rows(output)} == set(sb3buf.codecs.names())
    assert "12 frames of (24, 32) uint8" in output


def test_compare_says_when_it_used_a_part(run):
    np.save("frames.npy", FRAMES)
    output = run("compare", "frames.npy", "--codec", "rle", "--codec", "zstd5", "--max-frames", "5")
    assert set(rows(output)) == {"rle", "zstd5"}
    assert "the first 5 of 12 frames" in output


def test_each_ambiguity_names_the_option_that_resolves_it(run, fail, tmp_path):
    np.save("stacks.npy", FRAMES.reshape(4, 3, 24, 32))
    np.savez("two.npz", a=FRAMES, b=FRAMES[:5])
    for folder, odd in {"sizes": np.zeros((8, 9), np.uint8), "modes": np.zeros((24, 32, 3), np.uint8)}.items():
        (tmp_path / folder).mkdir()
        for name, frame in {"mask_1": FRAMES[0], "mask_2": FRAMES[1], "odd": odd}.items():
            Image.fromarray(frame).save(f"{folder}/{name}.png")
    for file, cause, option, value, reading in [
        ("stacks.npy", "(4, 3, 24, 32) are ambiguous", "--axes", "tehw", "3 envs × 4 frames of (24, 32)"),
        ("two.npz", "'b' (5, 24, 32)", "--key", "b", "5 frames of (24, 32)"),
        ("sizes", "odd.png is 9x8 L", "--size", "32x24", "2 frames of (24, 32)"),
        ("modes", "odd.png is 32x24 RGB", "--match", "mask_*", "2 frames of (24, 32)"),
    ]:
        message = fail("compare", file)
        assert cause in message and option in message
        assert reading in run("compare", file, option, value, "--codec", "rle")


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_no_pickle_is_run(fail, tmp_path):
    objects = np.full((2, 8, 8), Trap(), object)
    np.save("objects.npy", objects)
    np.savez("objects.npz", objects)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    assert "pickled" in fail("compare", "objects.npy")
    assert "pickled" in fail("compare", "objects.npz")
    assert "not a picture, a video, or a file of NumPy" in fail("compare", "pickle.npy")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.png", "a.sb3buf"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5])
def test_a_cut_file_is_named(fail, tmp_path, name, kept):
    np.save("a.npy", FRAMES)
    np.savez_compressed("a.npz", FRAMES)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)).save("a.png")
    sb3buf.save(sb3buf.CompressedArray.from_array(FRAMES, env_axis=False), "a.sb3buf")
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    assert name in fail("compare", name) and name in fail("info", name)


@pytest.mark.parametrize("encoding", ["cp1251", "ascii"])
def test_output_in_an_encoding_that_lacks_our_signs(encoding):
    np.save("帧.npy", FRAMES)
    script = (
        "from sb3buf.cli import main; exit(main(['compare', '帧.npy', '--codec', 'rle']) + main(['info', '帧.npy']))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONIOENCODING": encoding})
    assert rows(output.decode(encoding))["rle"][1].endswith("x") and rb"\u5e27.npy" in output


@pytest.mark.parametrize(
    ("argv", "status", "cause"),
    [
        ("", 2, "COMMAND"),
        ("tabel", 2, "tabel"),
        ("table --steps 0", 2, "at least 1"),
        ("table --recording --replay", 2, "not allowed"),
        ("compare . --size big", 2, "WIDTHxHEIGHT"),
        ("compare empty", 1, "no arrays, pictures or videos"),
        ("compare a.npy --codec zsdt", 1, "'zstd'"),
        ("compare a.npy --axes HW", 1, "3 different letters"),
        ("compare a.npy --key x", 1, "no array 'x'"),
        ("info absent", 1, "no file or folder absent"),
        ("estimate Nowhere-v0", 1, "Nowhere"),
        ("train sac basic", 1, "ppo, dqn, random"),
        ("train ppo ../basic", 1, "unknown env_id"),
    ],
)
def test_errors_are_one_line(fail, argv, status, cause):
    np.save("a.npy", FRAMES)
    os.mkdir("empty")
    assert cause in fail(*argv.split(), status=status)


def test_traceback_on_request():
    with pytest.raises(FileNotFoundError):
        main(["info", "absent", "--traceback"])


def test_info_describes_each_kind_of_file(run, tmp_path):
    array = sb3buf.CompressedArray.from_array(FRAMES, env_axis=False, compression_method="gzip3")
    sb3buf.save(array, "array")
    assert rows(run("info", "array"))["–"][::5] == ["(12, 24, 32)", "gzip3"]

    image = spaces.Box(0, 255, (24, 32), np.uint8)
    replay = sb3buf.CompressedReplayBuffer(10, spaces.Dict({"eye": image}), spaces.Discrete(2), "cpu")
    replay.add({"eye": FRAMES[:1]}, {"eye": FRAMES[1:2]}, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    sb3buf.save(replay, "replay")
    output = run("info", "replay")
    assert "ReplayBuffer with 1 of 10 steps" in output and rows(output)["eye"][0] == "(10, 1, 24, 32)"

    np.savez("two.npz", **{"a\x1b[2J": FRAMES, "b": np.zeros(3)})
    output = run("info", "two.npz")
    assert rows(output)["b"] == ["(3,)", "float64"] and "\x1b" not in output

    for number in (10, 2):
        Image.fromarray(FRAMES[0]).save(f"frame_{number}.png")
    output = run("info", ".")
    assert "from frame_2.png to frame_10.png" in output and rows(output) == {"32x24": ["L", "PNG", "2"]}


def test_a_capture_gives_the_sizes_of_the_recording(run):
    captured, shipped = rows(run("table", "--steps", "16")), rows(run("table", "--steps", "16", "--recording"))
    assert {name: row[:2] for name, row in captured.items()} == {name: row[:2] for name, row in shipped.items()}
    assert captured["uint8 (stock SB3)"][0] == "2.25 MiB"
    assert len(captured["gzip-9"]) == 3, "the published figures are for the whole workload only"


@pytest.mark.slow
def test_table_of_replay_buffers(run, monkeypatch):
    whole = lab.replay_table
    monkeypatch.setattr(lab, "replay_table", lambda **options: whole(["Pong"], **options), raising=False)
    output = run("table", "--replay", "--steps", "5")
    assert rows(output)["Pong"][0] == f"{2 * 4 * 84 * 84:,} B" and "over 20 transitions" in output


def test_estimate(run):
    output = run("estimate", "CartPole-v1", "--buffer-size", "2e6", "--transitions", "64", "--rollout")
    assert "2,000,000 transitions" in output and "30.5 MiB" in output  # four float32 values each
    assert "free on that disk" in run("estimate", "CartPole-v1", "--transitions", "64", "--directory", "frames")


@pytest.mark.slow
def test_train_saves_a_run_that_the_hub_loads(run):
    output = run("train", "random", "basic", "--episodes", "2", "--seed", "5", "--folder", "mine")
    assert "seed 5" in output and f"mean return {hub.load_scores('mine')['random'].item():.1f} over 2" in output


def test_demo_passes_on_only_what_was_typed(run, monkeypatch):
    monkeypatch.setattr(hub, "demo", lambda **options: print(options))
    assert run("demo") == "{}\n"
    assert run("demo", "--steps", "1,024", "--seed", "0") == "{'steps': 1024, 'seed': 0}\n"


def test_commands_need_no_notebook_packages():
    np.save("frames.npy", FRAMES)
    script = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "ipywidgets", "IPython", "vizdoom"]))
from sb3buf import lab
from sb3buf.cli import main
assert main(["info", "frames.npy"]) == main(["compare", "frames.npy", "--codec", "rle"]) == 0
assert "torch" not in sys.modules
assert main(["table", "--recording", "--steps", "2"]) == 0
assert main(["table", "--steps", "2"]) == 1
lab.plot_sizes
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "sb3buf[doom]"' in result.stderr
    assert 'pip install "sb3buf[notebooks]"' in result.stderr.splitlines()[-1], result.stderr


@pytest.mark.parametrize(
    "command", ["notebooks", "train random basic --episodes 1 --folder", "estimate CartPole-v1 --directory"]
)
def test_an_empty_path_is_not_taken_for_the_current_folder(fail, command):
    assert "must be the path of a folder" in fail(*command.split(), "")
    assert not os.listdir()
