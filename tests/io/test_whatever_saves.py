"""Whatever saves, loads: each oddity is either refused before anything is written, or comes back as it was."""

import enum
import io

import numpy as np
import pytest
from gymnasium import spaces
from oracle import ACTIONS, assert_same, box, noise, transition
from ways import WAYS

import sb3buf
from sb3buf.io import container

MANY_AXES = 26 if np.__version__.startswith("1.") else 29  # NumPy 1 has 32 in all, and a store adds some
SHAPES = [(), (0,), (3,), (40, 40), (1,) * 14 + (2,), (1,) * 16 + (40, 40), (1,) * MANY_AXES + (2,)]
DTYPES = ["?", "i1", "u8", "f2", "f4", ">f4", ">i2", "g"]
KEYS = ["$array", "$extents", "id", "spaces", "attributes", "infos", "\ud800"]
KEYS += [True, enum.Enum("Key", {"IMAGE": "image"}, type=str).IMAGE, enum.IntEnum("Camera", "LEFT").LEFT]


def copies(stored, folder):
    return [WAYS[way](stored, folder / way) for way in ("pickle", "deepcopy", "file", "snapshot")]


@pytest.mark.parametrize("dtype", DTYPES)
def test_observations_of_any_shape_and_dtype(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    random = np.random.default_rng(0)
    for shape in SHAPES:
        space = spaces.Box(0, 1, shape, np.dtype(dtype))
        steps = random.integers(2, size=(2, 1, *shape)).astype(dtype)
        try:
            buffer = sb3buf.CompressedReplayBuffer(2, space, ACTIONS, "cpu", compression_method="none")
        except ValueError:
            assert len(shape) > 14, "only a limit refuses a space"
            continue
        buffer.add(*transition(*steps, 1))
        for loaded in copies(buffer, tmp_path):
            assert np.array_equal(loaded.observations[0], steps[0])
            assert np.array_equal(loaded.next_observations[0], steps[1])


@pytest.mark.parametrize("space", [spaces.Dict({(1, 2): box((3,))}), box((0, 100_000, 100_000))])
def test_a_space_that_could_not_be_loaded_is_refused_when_the_buffer_is_built(space):
    for pair in ((space, ACTIONS), (box((3,)), space)):
        with pytest.raises(ValueError, match=r"a key must be|too large"):
            sb3buf.CompressedReplayBuffer(2, *pair, "cpu")


@pytest.mark.parametrize(
    ("space", "bounds"),
    [(box((3,), ">f4"), ["low", "high"]), (spaces.MultiDiscrete([3, 5], ">i4", start=[1, 2]), ["nvec", "start"])],
)
def test_a_space_in_the_other_byte_order_keeps_its_bounds(space, bounds, tmp_path):
    for loaded in copies(sb3buf.CompressedReplayBuffer(2, space, space, "cpu"), tmp_path):
        for name in bounds:
            assert np.array_equal(getattr(loaded.observation_space, name), getattr(space, name))
            assert np.array_equal(getattr(loaded.action_space, name), getattr(space, name))


def test_arrays_in_the_other_byte_order_keep_their_values(tmp_path):
    buffer = sb3buf.CompressedReplayBuffer(2, box((3,), np.float32), ACTIONS, "cpu")
    buffer.rewards = np.array([[1], [2]], ">f4")
    buffer.observations = np.arange(6).reshape(2, 1, 3).astype(">f4")
    for loaded in copies(buffer, tmp_path):
        assert np.array_equal(loaded.rewards, buffer.rewards)
        assert np.array_equal(loaded.observations, buffer.observations)


@pytest.mark.parametrize("key", KEYS)
def test_keys_that_the_format_uses_too_or_spells_otherwise(key, tmp_path):
    frames = {key: noise(np.random.default_rng(0), (3, 1, 40, 40))}
    methods = "none" if key == "id" else {key: "none"}
    for loaded in copies(sb3buf.TrajectoryBuffer.from_arrays(frames, compression_method=methods), tmp_path):
        assert_same(loaded[:], frames)


@pytest.mark.parametrize("device", [0, None, "auto", "nonsense"])
def test_a_device_that_torch_does_not_know_by_its_name(device, tmp_path):
    buffer = sb3buf.CompressedReplayBuffer(2, box((3,)), ACTIONS, "cpu")
    buffer.device = device
    assert {loaded.device.type for loaded in copies(buffer, tmp_path)} == {"cpu"}


@pytest.mark.parametrize("depth", range(100, 1000, 200))
def test_a_state_of_any_depth(depth):
    state = {"version": 1}
    for _ in range(depth):
        state = {"version": 1, "inner": state}
    file = io.BytesIO()
    try:
        container.write(state, file)
    except RecursionError:
        assert depth > 100 and not file.getvalue()
    else:
        assert container.read(io.BytesIO(file.getvalue())) == state


def test_one_env_among_many_may_hold_all_the_frames(tmp_path):
    """A state is spread out, since writing to so many envs would take long."""
    frames = noise(np.random.default_rng(0), (70, 1, 128, 128))
    state = sb3buf.CompressedArray.from_array(frames, compression_method="none").__getstate__()
    envs = 1 << 16
    assert len(state["store"]["segments"]) * envs > 1 << 22
    state["store"]["index"] = np.pad(state["store"]["index"], ((0, 0), (0, envs - 1), (0, 0)))
    container.write(state, tmp_path / "file")
    assert_same(sb3buf.load(tmp_path / "file")[:, :1], frames)
