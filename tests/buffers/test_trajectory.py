import collections
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from oracle import assert_same, box
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torch.utils.data import ConcatDataset, DataLoader, Subset
from toys import Pixels, transitions

import sb3buf
from sb3buf import TrajectoryBuffer

EXAMPLE = {"agents": {7: {"view": np.zeros((24, 24), np.uint8)}, "red": (0.0, 0)}, "time": 0, "done": False}
PERIODS = np.array([4, 7, 50])


def numbered(time):
    """Every field says which step of which env it is. Env i ends an episode every PERIODS[i] steps."""
    envs = np.arange(3)
    view = np.broadcast_to((time + 80 * envs).astype(np.uint8)[:, None, None], (3, 24, 24))
    agents = {7: {"view": view}, "red": (time / 4 + 0 * envs, envs)}
    return {"agents": agents, "time": np.full(3, time), "done": (time + 1) % PERIODS == 0}


def counted(steps, max_length=20, seed=0):
    buffer = TrajectoryBuffer(EXAMPLE, 3, max_length, seed=seed)
    for time in range(steps):
        buffer.add_batch(numbered(time))
    return buffer


def valid_windows(steps, length, max_length=20):
    starts = range(max(steps - max_length, 0), steps - length + 1)
    return {(t, env) for t in starts for env, p in enumerate(PERIODS) if t // p == (t + length - 1) // p}


@pytest.mark.parametrize(("steps", "length"), [(5, 1), (20, 3), (33, 4), (47, 6), (47, 20)])
def test_windows_are_even_and_cross_neither_an_end_nor_the_write_position(steps, length):
    np.random.seed(0)
    batch = counted(steps).sample(4000, num_steps=length)
    assert np.random.random() == np.random.RandomState(0).random()
    time, env = batch["time"], batch["agents"]["red"][1]
    assert time.shape == (4000, length) and (np.diff(time) == 1).all()
    assert (batch["agents"][7]["view"] == (time + 80 * env)[..., None, None]).all()
    drawn = collections.Counter(zip(time[:, 0].tolist(), env[:, 0].tolist(), strict=True))
    assert set(drawn) == valid_windows(steps, length)
    assert max(drawn.values()) < 2 * min(drawn.values())


def test_sampling_is_seeded_and_says_when_it_cannot():
    assert_same(counted(30).sample(9), counted(30).sample(9))
    assert counted(30).sample(9)["time"].tolist() != counted(30, seed=1).sample(9)["time"].tolist()
    for buffer in (counted(0), counted(60)):
        with pytest.raises(ValueError, match="no episode in the buffer has 11 steps"):
            buffer.sample(1, num_steps=11)


def test_episodes_and_indexing_are_in_time_order():
    buffer = counted(29, max_length=10)
    spans = [(int(it["agents"]["red"][1][0]), *it["time"][[0, -1]].tolist()) for it in buffer.episodes()]
    assert spans == [
        (0, 19, 19),
        (1, 19, 20),
        (2, 19, 28),
        (0, 20, 23),
        (1, 21, 27),
        (0, 24, 27),
        (0, 28, 28),
        (1, 28, 28),
    ]
    assert [it["time"][0] for it in buffer.episodes(whole_only=True)] == [20, 21, 24]
    assert buffer[:, 1]["time"].tolist() == list(range(19, 29))
    assert_same(buffer[-1], numbered(28))


def test_one_env_needs_no_batch_axis_and_several_get_told_the_fix():
    frame = np.ones((4, 84, 84), np.uint8)
    lone, several = (TrajectoryBuffer(spaces.Dict(pixels=box(frame.shape)), envs, 5) for envs in (1, 2))
    lone.add({"pixels": frame}, done=True)
    lone.add_batch({"pixels": frame})
    lone.add_batch({"pixels": frame[None]})
    assert [len(episode["pixels"]) for episode in lone.episodes()] == [1, 2]
    with pytest.raises(ValueError, match=r"step\['pixels'\] has shape \(4, 84, 84\), but \(2, 4, 84, 84\).*np.stack"):
        several.add_batch({"pixels": frame})
    with pytest.raises(ValueError, match=r"step\['pixels'\].*\(4, 84, 84\).*\(2, 4, 84, 84\).*add_batch"):
        several.add({"pixels": frame})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time": np.full(3, 0.5)}, r"step\['time'\] holds 0.5"),
        ({"time": [[1], [2, 3], []]}, "not an array of one shape"),
        ({"agents": {7: numbered(0)["agents"][7]}}, r"step\['agents'\] lacks \['red'\]"),
        ({"extra": 1}, r"has \['extra'\]"),
    ],
)
def test_a_refused_step_changes_nothing(change, message):
    buffer = counted(25)
    before = pickle.dumps(buffer)
    with pytest.raises(ValueError, match=message):
        buffer.add_batch({**numbered(25), **change})
    assert pickle.dumps(buffer) == before


def test_a_value_of_another_dtype_is_taken_if_it_is_kept_or_a_float_is_only_rounded():
    for dtype, kept, lost in [
        (np.float32, np.array([np.inf, -np.inf, np.nan, 0.1]), np.array([1e39, 0, 0, 0])),
        (np.complex64, np.array([np.inf, np.nan, 0.5, -1]), np.array([1e39, 0, 0, 0])),
        (np.float64, np.array([2**53, 0, 1, -1]), np.array([2**53 + 1, 0, 0, 0])),
    ]:
        array = sb3buf.CompressedArray((1, 1, 4), dtype)
        array[0, 0] = kept
        with pytest.raises(ValueError, match="would turn into"):
            array[0, 0] = lost
        assert_same(array[0, 0], kept.astype(dtype))


def test_episodes_are_counted_afresh_after_an_early_end():
    buffer = counted(5)
    assert buffer.count_episodes(whole_only=True) == 1
    buffer.end_episodes()
    assert buffer.count_episodes(whole_only=True) == 4


def test_episodes_that_were_cut_are_not_whole_until_they_are_overwritten():
    buffer = counted(4, max_length=6)
    buffer.end_episodes(cut=True)
    assert buffer.count_episodes() == 3 and buffer.count_episodes(whole_only=True) == 1
    for time in range(4, 30):
        buffer.add_batch(numbered(time), mask=[True, time != 9, True])
        if time == 8:
            buffer = pickle.loads(pickle.dumps(buffer))
    assert not buffer.__getstate__()["cuts"].any()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("space", spaces.Discrete(2), AttributeError),
        ("end_fields", "finished", ValueError),
        ("device", "graphics card", RuntimeError),
        ("decode_on", "cuda", ValueError),
        ("max_bytes", -1, ValueError),
        ("batch_size", 2, AttributeError),
        ("max_length", 99, AttributeError),
        ("fields", {}, AttributeError),
    ],
)
def test_an_attribute_is_checked_when_it_is_assigned(name, value, error):
    buffer = counted(5)
    before = pickle.dumps(buffer)
    with pytest.raises(error):
        setattr(buffer, name, value)
    assert pickle.dumps(buffer) == before and buffer.device is None


def test_attributes_that_suit_are_taken_and_the_buffer_still_saves(tmp_path):
    buffer = counted(5)
    buffer.end_fields = []
    buffer.device = "cpu"
    sb3buf.save(buffer, tmp_path / "file")
    assert sb3buf.load(tmp_path / "file").end_fields == []


AXES = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize("method", ["plain", "zstd"])
@pytest.mark.parametrize(
    ("largest", "beyond"),
    [
        ([np.zeros((1,) * (AXES - 4) + (40, 40), np.uint8)], [np.zeros((1,) * (AXES - 3) + (40, 40), np.uint8)]),
        ([nested(64)], [nested(65)]),
        ([np.zeros((0, 1 << 28), np.uint8)], [np.zeros((0, 1 << 29), np.uint8)]),
        ([0, 1 << 16], [0, 1 + (1 << 16)]),
    ],
    ids=["axes", "depth", "bytes", "envs"],
)
def test_whatever_can_be_built_loads_again(largest, beyond, method, tmp_path):
    buffer = TrajectoryBuffer(*largest, max_length=2, compression_method=method)
    sb3buf.save(buffer, tmp_path / "file")
    assert sb3buf.load(tmp_path / "file").space == buffer.space
    with pytest.raises(ValueError, match=r"limit|deep|dimension"):
        TrajectoryBuffer(*beyond, max_length=2, compression_method=method)


def test_adding_while_the_episodes_are_walked_is_an_error():
    buffer = counted(29)
    next(episodes := buffer.episodes())
    buffer.add_batch(numbered(29))
    with pytest.raises(RuntimeError, match="added to while"):
        next(episodes)


def test_a_stored_count_of_steps_cannot_be_negative():
    state = counted(5).__getstate__()
    state["added"][1] = -1
    with pytest.raises(sb3buf.FormatError, match="cannot have been added"):
        TrajectoryBuffer.__new__(TrajectoryBuffer).__setstate__(state)


def test_space_from_example():
    space = sb3buf.space_from_example(EXAMPLE)
    assert list(space) == list(EXAMPLE) and space["agents"][7]["view"] == box((24, 24))
    assert space["done"].dtype == bool and space["agents"]["red"][0] == box((), np.float64)
    with pytest.raises(ValueError, match=r"example\['mission'\] must be an array of numbers"):
        sb3buf.space_from_example({"mission": "go"})
    with pytest.raises(ValueError, match="fixed shape"):
        TrajectoryBuffer(spaces.Dict(mission=spaces.Text(9)))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_dataset_works_in_dataloader_workers(context):
    buffer = counted(33)
    dataset = buffer.as_dataset(num_steps=3)
    batches = list(DataLoader(dataset, batch_size=8, num_workers=1, multiprocessing_context=context))
    seen = [(int(t[0]), int(e[0])) for it in batches for t, e in zip(it["time"], it["agents"]["red"][1], strict=True)]
    assert sorted(seen) == sorted(valid_windows(33, 3))
    assert batches[0]["agents"][7]["view"].shape == (8, 3, 24, 24)
    buffer.add_batch(numbered(33))
    assert len(dataset) == len(valid_windows(34, 3)) and buffer.as_dataset()[0]["time"] == 14


LOADERS = {
    "plain": lambda dataset: DataLoader(dataset, 4),
    "shuffled": lambda dataset: DataLoader(dataset, 4, shuffle=True),
    "joined": lambda dataset: DataLoader(ConcatDataset([dataset, dataset]), 4),
    "subset": lambda dataset: DataLoader(Subset(dataset, range(len(dataset))), 4),
    "persistent": lambda dataset: DataLoader(dataset, 4, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("steps", [6, 20])
@pytest.mark.parametrize("kind", LOADERS)
def test_an_epoch_finishes_with_true_windows_while_steps_are_added(kind, steps):
    """From now on every step ends an episode. So a short buffer grows, and a full one loses windows."""
    buffer = counted(steps)
    dataset = buffer.as_dataset(num_steps=3)
    loader = LOADERS[kind](dataset)
    for _ in range(2):
        wanted = len(loader.dataset)
        batches = []
        for batch in loader:
            batches.append(batch)
            if len(batches) < 5:
                buffer.add_batch(numbered(steps), done=[True] * 3)
                steps += 1
            len(loader)  # as a progress bar asks
        times = np.concatenate([batch["time"] for batch in batches])
        assert len(times) == wanted or kind == "shuffled"  # whose sampler asks for the length again at its end
        assert len(times) >= wanted and (np.diff(times) == 1).all()
        assert not any(batch["done"][:, :-1].any() for batch in batches)
    assert len(list(dataset)) == len(dataset)
    with pytest.raises(IndexError, match="there is no sample 99"):
        dataset[99]


@pytest.mark.parametrize("keyed", [False, True])
def test_the_recorder_keeps_everything_that_happened(keyed):
    recorder = sb3buf.VecRecorder(VecFrameStack(DummyVecEnv([lambda: Pixels(keyed=keyed)] * 2), 3), 100)
    played = list(transitions(recorder, 40))
    for time, (obs, next_obs, actions, rewards, dones, infos) in enumerate(played):
        recorded = recorder.buffer[time]
        assert_same((recorded["observation"], recorded["action"]), (dict(obs) if keyed else obs, actions))
        assert (recorded["reward"] == rewards).all()
        assert recorded["truncated"].tolist() == [info["TimeLimit.truncated"] for info in infos]
        assert ((recorded["terminated"] ^ recorded["truncated"]) == dones).all()
        terminal, wanted = (it["image"] if keyed else it for it in (recorded["terminal_observation"], next_obs))
        assert_same(terminal, wanted * dones[:, None, None, None])

    episodes = len(list(recorder.buffer.episodes()))
    resumed = sb3buf.VecRecorder(recorder.venv, pickle.loads(pickle.dumps(recorder.buffer)))
    list(transitions(resumed, 1))
    assert len(list(resumed.buffer.episodes())) == episodes + 2


@pytest.mark.parametrize("key", [1, slice(None), (slice(1, 3), 0), (2, 1)])
def test_a_write_to_what_indexing_gave_is_refused(key):
    frames = np.zeros((4, 2, 30, 30), np.uint8)
    buffer = sb3buf.TrajectoryBuffer.from_arrays({"frame": frames, "info": {"score": np.zeros((4, 2))}})
    steps = buffer[key]
    for array in (steps["frame"], steps["info"]["score"]):
        with pytest.raises(ValueError, match=r"buffer\.fields"):
            array[...] = 1
        with pytest.raises(ValueError, match=r"buffer\.fields"):
            array += 1
        assert array.flags.writeable  # torch would warn otherwise
        array.copy()[...] = 1
    buffer[[1, 2]]["frame"][...] = 1  # a copy in NumPy too
    buffer.fields["frame"][1][0] = 5
    frames[1, 0] = 5
    assert np.array_equal(buffer[:]["frame"], frames)
