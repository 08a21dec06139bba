"""``sb3buf info --check``."""

import io
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import samples
from gymnasium import spaces
from oracle import ACTIONS, box, transition
from PIL import Image

import sb3buf
from sb3buf.cli import main
from sb3buf.io import container

STEPS, ENVS, IMAGE = 12, 4, box((32, 32))
# No frame comes twice, and each shrinks.
FRAMES = np.arange(1, 1 + (STEPS + 1) * ENVS, dtype=np.uint8).reshape(-1, ENVS, 1, 1) + np.tri(32, dtype=np.uint8)
GZIP = {"compression_method": "gzip3"}  # each frame is one record, which decodes alone


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(capsys):
    def check(file, status):
        """The lines after the description, and the error."""
        assert main(["info", "--check", str(file)]) == status
        out, err = capsys.readouterr()
        return out.split("\n\n")[-1].splitlines(), err

    return check


def stores(node):
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [node] if isinstance(node, dict) and "segments" in node else [it for at in children for it in stores(at)]


def save_damaged(stored, frames):
    """Zero the records of these frames, wherever they lie, under valid checksums. See docs/format.md."""
    sb3buf.save(stored, "file")
    state, doomed, found = container.read("file"), {it.tobytes() for it in frames}, set()
    for store in stores(state):
        store["segments"] = [it.copy() for it in store["segments"]]
        for segment, count in zip(store["segments"], store["table"][:, 2], strict=True):
            ends = (np.frombuffer(segment[len(segment) - 4 * count :], "<u4")[::-1] % 2**30).tolist()
            for start, end in zip([0, *ends], ends, strict=False):
                if start < end and (frame := zlib.decompress(segment[start:end].tobytes(), 47)) in doomed:
                    segment[start:end] = 0
                    found.add(frame)
    assert found == doomed
    container.write(state, "file")


def places(lines):
    return [line.split(": ")[:2] for line in lines]


@pytest.mark.parametrize("file", sorted(samples.FIXTURES.parent.glob("v*/*.sb3buf")), ids=lambda it: it.stem)
def test_every_released_kind_of_file_is_readable(check, file):
    [line], error = check(file, 0)
    assert line.startswith("Every step can be read") and not error


def test_a_replay_buffer_whose_size_was_raised_past_its_arrays_is_readable(check):
    buffer = sb3buf.CompressedReplayBuffer(2 * ENVS, IMAGE, ACTIONS, "cpu", ENVS)
    for frames in FRAMES[:3]:
        buffer.add(*transition(frames, frames, ENVS))
    vars(buffer)["buffer_size"] = 9  # a full buffer refuses that, but a file of 0.3.0 can hold it
    sb3buf.save(buffer, "file")
    assert check("file", 0)[0][0].startswith("Every step can be read")


@pytest.mark.parametrize("shape", [(STEPS + 1, ENVS, 32, 32), (-1, 1024)])
def test_unreadable_steps_of_an_array_are_named_as_ranges(check, shape):
    array = sb3buf.CompressedArray.from_array(FRAMES, **GZIP).reshape(shape)
    save_damaged(array, [*FRAMES[[0, 3, 4, 5, 12]][:, [0, 1, 3]].reshape(-1, 32, 32), FRAMES[7, 2]])
    assert main(["info", "file"]) == 0
    lines, error = check("file", 1)
    assert places(lines) == [
        *(["array", f"steps 0, 3-5, 12 of env {env}"] for env in (0, 1, 3)),
        ["array", "step 7 of env 2"],
    ]
    assert error == "sb3buf info: error: 16 of 52 steps cannot be read\n"


@pytest.mark.parametrize("kind", [sb3buf.CompressedReplayBuffer, sb3buf.CompressedPrioritizedReplayBuffer])
def test_a_replay_buffer_loses_the_steps_on_both_sides_of_a_frame(check, kind):
    buffer = kind(100, spaces.Dict(eye=IMAGE, speed=box((2,))), ACTIONS, "cpu", ENVS, **GZIP)
    for step in range(STEPS):
        obs, next_obs = ({"eye": FRAMES[at], "speed": np.ones((ENVS, 2), np.uint8)} for at in (step, step + 1))
        buffer.add(obs, next_obs, *np.zeros((3, ENVS)), [{}] * ENVS)
    save_damaged(buffer, FRAMES[[3, 4, 12], 1])
    lines, error = check("file", 1)
    assert places(lines) == [
        ["observations/eye", "steps 3-4 of env 1"],
        ["next_observations/eye", "steps 2-3, 11 of env 1"],
    ]
    assert "4 of 48 steps" in error


def test_a_recording_that_has_wrapped_unevenly_is_numbered_by_row(check):
    buffer = sb3buf.TrajectoryBuffer({"a": {"b\x1b": IMAGE}, "a/b\x1b": IMAGE, "reward": 0.0}, ENVS, 10, **GZIP)
    for step in range(STEPS):
        row = {"a": {"b\x1b": FRAMES[step]}, "a/b\x1b": ~FRAMES[step], "reward": np.zeros(ENVS)}
        buffer.add_batch(row, mask=[step < 3, True, True, True])
    save_damaged(buffer, [FRAMES[2, 0], FRAMES[11, 3], ~FRAMES[9, 2], ~FRAMES[0, 1]])  # the last is no longer held
    lines, error = check("file", 1)
    assert [it[1] for it in places(lines)] == ["step 1 of env 3", "step 2 of env 0", "step 9 of env 2"]
    assert len({it[0] for it in places(lines)}) == 2 and "\x1b" not in "".join(lines)
    assert "3 of 33 steps" in error


def test_empty_buffers_pass(check):
    for buffer in (sb3buf.TrajectoryBuffer(IMAGE), sb3buf.CompressedReplayBuffer(9, IMAGE, ACTIONS, "cpu")):
        sb3buf.save(buffer, "file")
        assert check("file", 0)[0] == ["Every step can be read (0 in all)."]


def test_a_large_file_is_decoded_in_little_memory_under_a_progress_bar(check, monkeypatch):
    array = sb3buf.CompressedArray((400, 1, 512, 512), **GZIP)  # 100 MiB
    for row in range(400):
        array[row] = frame = np.arange(512 * 512).reshape(512, 512) <= row
    save_damaged(array, [frame.astype(np.uint8)])
    check("file", 1)  # loads the kernels
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    tracemalloc.start()
    try:
        assert places(check("file", 1)[0]) == [["array", "step 399 of env 0"]]
        assert tracemalloc.get_traced_memory()[1] < 25 << 20
    finally:
        tracemalloc.stop()
    assert "Decoding" in terminal.getvalue() and "/400" in terminal.getvalue()


def flip(file, at):
    data = bytearray(Path(file).read_bytes())
    data[at] ^= 0xFF
    Path(file).write_bytes(data)


NOISE = np.random.default_rng(0).integers(256, size=(3, 128, 128), dtype=np.uint8)


def test_a_flipped_byte_fails_the_whole_of_our_file(check):
    sb3buf.save(sb3buf.CompressedArray.from_array(NOISE, env_axis=False), "flipped")
    flip("flipped", 30_000)
    error = check("flipped", 1)[1]
    assert "flipped" in error and "checksum" in error


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_damaged_array_of_an_archive_is_named(check, save):
    save("a.npz", first=NOISE, second=NOISE, third=NOISE)
    assert check("a.npz", 0)[0] == ["Every array can be read (3 in all)."]
    for share in (0.8, 2.8):
        flip("a.npz", int(share * NOISE.size))
    lines, error = check("a.npz", 1)
    assert [line.split()[0] for line in lines] == ["first.npy", "third.npy"] and "2 of 3 arrays" in error


def test_each_damaged_file_of_a_folder_is_named(check):
    images = list(map(Image.fromarray, NOISE))
    for name in ("1.png", "2.png", "3.jpg"):
        images[0].save(name)
    images[0].save("4.png", save_all=True, append_images=images[1:])
    np.save("5.npy", NOISE[0])
    assert check(".", 0)[0] == ["Every file can be read (5 in all)."]
    assert check("5.npy", 0)[0] == ["Every array can be read (1 in all)."]

    flip("2.png", 9000)
    Path("3.jpg").write_bytes(Path("3.jpg").read_bytes()[:5000])
    data = bytearray(Path("4.png").read_bytes())  # the last frame does not decode, and yet its checksum matches
    start = data.rindex(b"fdAT")
    end = start + 4 + int.from_bytes(data[start - 4 : start], "big")
    data[start + 8] ^= 0xFF
    data[end : end + 4] = zlib.crc32(data[start:end]).to_bytes(4, "big")
    Path("4.png").write_bytes(data)
    assert main(["info", "4.png"]) == 0
    lines, error = check(".", 1)
    assert [line.split()[0] for line in lines] == ["2.png", "3.jpg", "4.png"] and "3 of 5 files" in error
