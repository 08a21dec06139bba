"""What people do to a buffer besides adding and sampling gives what it gives on SB3's, or raises."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from oracle import (
    ACTIONS,
    assert_same,
    assert_same_epoch,
    assert_same_samples,
    assert_same_slots,
    blobs,
    box,
    step,
    transition,
)
from stable_baselines3 import DQN
from stable_baselines3.common import buffers as stock

import sb3buf

SHAPE = (1, 24, 32)
IMAGE = box(SHAPE)
KEYED = spaces.Dict({"image": IMAGE, "mask": IMAGE, "speed": box((3,), np.float32)})


def observation(random, space, n_envs):
    if isinstance(space, spaces.Dict):
        return {key: observation(random, it, n_envs) for key, it in space.items()}
    if len(space.shape) == 1:
        return random.random((n_envs, *space.shape), np.float32)
    return np.stack([blobs(random, space.shape[1:])[None] for _ in range(n_envs)])


def replays(space=IMAGE, size=40, n_envs=2, **options):
    theirs = stock.DictReplayBuffer if isinstance(space, spaces.Dict) else stock.ReplayBuffer
    ours = sb3buf.CompressedReplayBuffer(size * n_envs, space, ACTIONS, "cpu", n_envs, **options)
    return ours, theirs(size * n_envs, space, ACTIONS, "cpu", n_envs)


def rollouts(space=IMAGE):
    theirs = stock.DictRolloutBuffer if isinstance(space, spaces.Dict) else stock.RolloutBuffer
    return [it(8, space, ACTIONS, "cpu", n_envs=4) for it in (sb3buf.CompressedRolloutBuffer, theirs)]


def fill(buffers, count, seed=0):
    random, space, n_envs = np.random.default_rng(seed), buffers[0].observation_space, buffers[0].n_envs
    for _ in range(count):
        obs, next_obs, reward = observation(random, space, n_envs), observation(random, space, n_envs), random.random()
        for buffer in buffers:
            replay = isinstance(buffer, stock.ReplayBuffer)
            buffer.add(*transition(obs, next_obs, n_envs, reward=reward) if replay else step(obs, n_envs))
    return buffers


def reloaded(buffer, path):
    sb3buf.save(buffer, path)
    return buffer, pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer), sb3buf.load(path)


@pytest.mark.parametrize("space", [IMAGE, KEYED], ids=["image", "dict"])
@pytest.mark.parametrize(("name", "value"), [("buffer_size", 4), ("buffer_size", 16), ("n_envs", 2), ("n_envs", 6)])
def test_a_rollout_takes_a_new_size_at_reset(space, name, value):
    buffers = fill(rollouts(space), 8)
    for buffer in buffers:
        setattr(buffer, name, value)
    buffers[0] = pickle.loads(pickle.dumps(buffers[0]))
    for buffer in buffers:
        buffer.reset()
    assert_same_epoch(*fill(buffers, buffers[1].buffer_size, seed=1))


def test_a_rollout_that_was_not_reset_refuses_other_envs():
    ours, _ = rollouts()
    ours.n_envs = 2
    with pytest.raises(ValueError):
        fill([ours], 1)
    with pytest.raises(ValueError, match="n_envs is 2, but the arrays are for 4"):
        ours.add(*step(np.ones((4, *SHAPE), np.uint8), 2))
    assert ours.pos == 0 and not ours.observations[:].any()


def test_a_rollout_that_was_flattened_takes_no_step_until_it_is_reset():
    ours, theirs = buffers = fill(rollouts(), 8)
    for buffer in buffers:
        next(buffer.get())
        buffer.pos = 0
    with pytest.raises(IndexError, match="call reset"):
        fill([ours], 1, seed=1)
    assert_same_epoch(ours, theirs)


def test_a_rollout_keeps_its_limit_when_it_takes_a_new_size():
    ours, _ = rollouts()
    ours.max_bytes, ours.buffer_size = 10**6, 16
    ours.reset()
    assert ours.max_bytes == 10**6


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("key", [None, "image", "speed"])
def test_a_rollouts_replaced_array_is_sampled_and_pickled(key, flattened):
    buffers = fill(rollouts(KEYED if key else IMAGE), 8)
    for buffer in buffers:
        if flattened:
            next(buffer.get())
        holder, name = (buffer.observations, key) if key else (vars(buffer), "observations")
        holder[name] = np.asarray(holder[name]) / np.float32(3)
    assert_same_epoch(pickle.loads(pickle.dumps(buffers[0])), buffers[1])
    assert_same_epoch(*buffers)
    for buffer in buffers:
        buffer.reset()
    assert_same_epoch(*fill(buffers, 8, seed=1))
    assert "plain" not in buffers[0].memory_report().keys["image" if key else "observation"].codec


def test_a_replay_of_a_smaller_size_goes_round_there(tmp_path):
    buffers = replays()
    for buffer in buffers:
        buffer.buffer_size = 10
    ours, theirs = fill(buffers, 15)
    copies = reloaded(ours, tmp_path / "buffer")
    for each in fill([*copies, theirs], 7, seed=1)[:-1]:
        assert_same_samples(each, theirs, 200)
        assert_same_slots(each, theirs)


def test_a_replay_cannot_outgrow_its_arrays():
    ours, theirs = buffers = replays(size=5)
    ours.buffer_size = theirs.buffer_size = 10
    fill(buffers, 5)
    with pytest.raises(IndexError, match="5 rows"):
        fill([ours], 1)
    assert_same_slots(pickle.loads(pickle.dumps(ours)), theirs)


@pytest.mark.parametrize("cut", [np.s_[:10], np.s_[:, :1], np.r_[0:40, 0:20]], ids=["rows", "envs", "grown"])
def test_a_replay_is_resized_by_replacing_every_array(cut, tmp_path):
    ours, theirs = buffers = fill(replays(), 8)
    for buffer in buffers:
        for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
            setattr(buffer, name, getattr(buffer, name)[cut])
        buffer.buffer_size, buffer.n_envs = buffer.rewards.shape
    fill(buffers, 45, seed=1)
    for each in reloaded(ours, tmp_path / "buffer"):
        assert_same_samples(each, theirs, 200)


EDITS = {
    "inverted": lambda obs, next_obs: (255 - np.asarray(obs), next_obs),
    "floats": lambda obs, next_obs: (obs, np.asarray(next_obs) / np.float32(255)),
    "swapped": lambda obs, next_obs: (next_obs, obs),
    "shared": lambda obs, next_obs: (obs, obs),
    "copied": lambda obs, next_obs: (copy.deepcopy(obs), copy.deepcopy(next_obs)),
    "strided": lambda obs, next_obs: (np.asarray(obs)[::-1], np.asarray(next_obs)[::-1]),
    "sliced": lambda obs, next_obs: (obs[::-1], next_obs[:]),
}


@pytest.mark.parametrize("key", [None, "image"])
@pytest.mark.parametrize("edit", EDITS)
def test_replaced_observations_are_sampled_added_to_and_saved(edit, key, tmp_path):
    ours, theirs = buffers = fill(replays(KEYED if key else IMAGE), 30)
    for it in buffers:
        if key:
            it.observations[key], it.next_observations[key] = EDITS[edit](
                it.observations[key], it.next_observations[key]
            )
        else:
            it.observations, it.next_observations = EDITS[edit](it.observations, it.next_observations)
    assert_same_samples(ours, theirs, 100)
    copies = reloaded(ours, tmp_path / "buffer")
    for each in fill([*copies, theirs], 25, seed=1)[:-1]:
        assert_same_samples(each, theirs, 100)
        assert_same_slots(each, theirs)
        assert each.memory_report().uncompressed == ours.memory_report().uncompressed


def test_a_slice_that_replaces_an_array_lets_go_of_it():
    ours, _ = fill(replays(), 3)
    store = weakref.ref(ours.observations.store)
    ours.observations, ours.next_observations = ours.observations[:], ours.next_observations[:]
    fill([ours], 1)
    assert store() is None


@pytest.mark.parametrize("space", [IMAGE, box((3,), np.float32)], ids=["image", "vector"])
def test_a_read_only_array_is_sampled_and_refuses_a_whole_step(space):
    ours, theirs = fill(replays(space), 3)
    ours.next_observations = ours.next_observations[:].copy()
    ours.next_observations.flags.writeable = False
    with pytest.raises(ValueError, match=r"read-only\. np\.array"):
        fill([ours], 1)
    assert_same_slots(ours, theirs)
    assert_same_samples(ours, theirs)


@pytest.mark.parametrize("space", [IMAGE, KEYED], ids=["image", "dict"])
@pytest.mark.parametrize("make", [replays, rollouts])
def test_an_edit_through_a_row_or_a_slice_changes_the_buffer(make, space):
    arrays = []
    for buffer in fill(make(space), 8):
        array = buffer.observations["mask"] if space is KEYED else buffer.observations
        array[0][1] = 9
        for frame in array[1]:
            frame[:, :3] = 7
        held = array[: buffer.pos]
        held += 8
        arrays.append(array[:])
    assert_same(*arrays)


def test_bytes_are_cast_for_compressed_arrays_of_floats_that_replace_the_buffers_own():
    buffers = ours, theirs = fill(replays(), 2)
    for name in ("observations", "next_observations"):
        setattr(theirs, name, getattr(theirs, name).astype(np.float32))
        setattr(ours, name, sb3buf.CompressedArray.from_array(getattr(theirs, name)))
    assert_same_slots(*fill(buffers, 2, seed=1))


@pytest.mark.parametrize("items", [np.zeros((2, *SHAPE), np.int8), np.zeros((2, 1, 24, 31), np.uint8)])
def test_a_store_refuses_items_that_a_kernel_would_misread(items):
    with pytest.raises(ValueError, match="cannot store"):
        sb3buf.CompressedArray((4, 2, *SHAPE)).store.prepare(items)


@pytest.mark.parametrize("space", [IMAGE, KEYED], ids=["image", "dict"])
@pytest.mark.parametrize("kind", [th.tensor, list], ids=["tensor", "list"])
@pytest.mark.parametrize("make", [replays, rollouts])
def test_get_samples_takes_the_indices_that_sb3s_takes(make, kind, space):
    batches = []
    for buffer in fill(make(space), 8):
        np.random.seed(0)
        if make is rollouts:
            next(buffer.get())
        batches.append(buffer._get_samples(kind([5, 0, 5, 7])))
    assert_same(*batches)


def test_a_replaced_array_stays_the_users_and_is_counted():
    ours, _ = fill(replays(max_bytes=1 << 20), 3)
    before, mine = ours.observation_nbytes, np.zeros(ours.observations.shape, np.uint8)
    ours.observations = mine
    fill([ours], 1)
    assert mine[3].any() and ours.observation_nbytes >= before + mine.nbytes
    mine[...] = 7
    assert (ours.sample(9).observations == 7).all()


def test_another_buffers_arrays_stay_compressed_and_obey_the_limit():
    old, theirs = fill(replays(), 30)
    new, _ = replays(max_bytes=old.observation_nbytes + 20_000)
    for name in ("observations", "next_observations", "actions", "rewards", "pos"):
        setattr(new, name, getattr(old, name))
    assert_same_samples(new, theirs)
    assert new.memory_report().stored == old.memory_report().stored
    frames = np.random.default_rng(0).integers(256, size=(40, 2, *SHAPE), dtype=np.uint8)
    with pytest.raises(sb3buf.MemoryLimitError):
        for frame in frames:
            new.add(*transition(frame, frame, 2))


@pytest.mark.parametrize(
    ("edit", "error", "cause"),
    [
        (lambda it: it.observations.update(image=th.zeros(40, 2, *SHAPE)), TypeError, "image must be a NumPy array"),
        (lambda it: it.observations.update(image=it.observations["image"][:9]), ValueError, r"same \(rows, envs\)"),
        (lambda it: it.observations.pop("mask"), ValueError, r"observations lacks \['mask'\]"),
        (lambda it: setattr(it, "rewards", it.rewards[:, :1]), ValueError, "rewards has shape"),
        (lambda it: setattr(it, "rewards", np.zeros((40, 2, 2))), ValueError, "rewards has shape"),
        (lambda it: setattr(it, "n_envs", 3), ValueError, "n_envs is 3|made for 2"),
    ],
)
def test_arrays_that_disagree_are_refused_until_they_are_mended(edit, error, cause, tmp_path):
    ours, theirs = fill(replays(KEYED), 5)
    mended = {"observations": dict(ours.observations), "rewards": ours.rewards, "n_envs": 2}
    edit(ours)
    for use in (lambda: ours.sample(4), lambda: fill([ours], 1), lambda: sb3buf.save(ours, tmp_path / "buffer")):
        with pytest.raises(error, match=cause):
            use()
    vars(ours).update(mended)
    assert_same_slots(ours, theirs)
    assert not list(tmp_path.iterdir())


def read_only(array):
    copied = array.copy()
    copied.flags.writeable = False
    return copied


@pytest.mark.parametrize("space", [IMAGE, KEYED], ids=["box", "dict"])
@pytest.mark.parametrize("name", ["actions", "rewards", "dones", "timeouts"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda array: array[:3], "has shape"), (lambda array: array[:, :1], "has shape"), (read_only, "is read-only")],
    ids=["short", "narrow", "read-only"],
)
def test_an_add_into_an_unfit_array_overwrites_nothing(space, name, spoil, cause):
    ours, theirs = fill(replays(space, size=8), 13)
    array = getattr(ours, name)
    setattr(ours, name, spoil(array))
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        fill([ours], 1)
    setattr(ours, name, array)
    assert_same_slots(ours, theirs)


def test_sampling_from_fewer_envs_than_are_stored(tmp_path):
    ours, theirs = fill(replays(n_envs=3), 9)
    ours.n_envs = theirs.n_envs = 2
    for each in reloaded(ours, tmp_path / "buffer"):
        assert_same_samples(each, theirs, 50)


def test_to_torch_takes_a_whole_array_and_copies_a_decoded_one():
    ours, theirs = fill(replays(), 5)
    assert_same(ours.to_torch(ours.observations), theirs.to_torch(theirs.observations))
    decoded = ours.observations[2]
    tensor = ours.to_torch(decoded)
    decoded += 1
    assert_same(tensor, theirs.to_torch(theirs.observations[2]))


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 2, 1)])
def test_to_torch_copies(shape):
    array = np.ones(shape, np.float32)
    tensor = replays()[0].to_torch(array)
    array += 1
    assert_same(tensor, th.ones(shape))


def test_extend_with_time_limits_as_arrays():
    frames = observation(np.random.default_rng(0), IMAGE, 4)[:, None]
    infos = [[{"TimeLimit.truncated": np.array([cut])}] for cut in (0.0, 1.0, 0.0)]
    buffers = replays(n_envs=1)
    for buffer in buffers:
        buffer.extend(frames[:3], frames[1:], np.ones((3, 1, 1)), np.ones((3, 1)), np.ones((3, 1)), infos)
    assert_same_samples(*buffers)
    assert buffers[0].timeouts.sum() == 1


class Means(stock.RolloutBuffer):
    def reset(self):
        self.means, self.scratch = np.zeros(self.buffer_size), np.zeros(self.obs_shape)
        super().reset()

    def add(self, obs, *args):
        self.means[self.pos] = obs.mean()
        super().add(obs // 2, *args)


class ByName(Means):
    def reset(self):
        self.means, self.scratch = np.zeros(self.buffer_size), np.zeros(self.obs_shape)
        stock.RolloutBuffer.reset(self)

    def add(self, obs, *args):
        stock.RolloutBuffer.add(self, obs, *args)


class BothMeans(sb3buf.CompressedRolloutBuffer, Means): ...


class BothByName(sb3buf.CompressedRolloutBuffer, ByName): ...


@pytest.mark.parametrize("classes", [(BothMeans, Means), (BothByName, ByName)])
def test_a_rollouts_other_parent_sees_real_shapes_and_frames(classes):
    ours, theirs = fill([it(8, IMAGE, ACTIONS, "cpu", n_envs=4) for it in classes], 8)
    ours = pickle.loads(pickle.dumps(ours))
    assert isinstance(ours.observations, sb3buf.CompressedArray)
    assert_same((ours.means, ours.scratch), (theirs.means, theirs.scratch))
    assert_same_epoch(ours, theirs)


class Latest(stock.ReplayBuffer):
    def __init__(self, buffer_size, observation_space, *args, **kwargs):
        self.given = observation_space.shape
        super().__init__(buffer_size, observation_space, *args, **kwargs)
        self.latest = np.zeros((self.n_envs, *self.obs_shape))

    def add(self, obs, *args):
        self.latest[...] = obs
        super().add(obs, *args)


class LatestByName(Latest):
    def __init__(self, buffer_size, observation_space, *args, **kwargs):
        stock.ReplayBuffer.__init__(self, buffer_size, observation_space, *args, **kwargs)
        self.given, self.latest = observation_space.shape, np.zeros((self.n_envs, *self.obs_shape))


class BothLatest(sb3buf.CompressedReplayBuffer, Latest): ...


class BothLatestByName(sb3buf.CompressedReplayBuffer, LatestByName): ...


@pytest.mark.parametrize("both", [BothLatest, BothLatestByName])
def test_a_replays_other_parent_sees_real_shapes_and_keeps_its_attributes(both):
    ours, theirs = fill([it(40, IMAGE, ACTIONS, "cpu", n_envs=2) for it in (both, Latest)], 8)
    assert set(ours.__getstate__()["attributes"]) == {"given", "latest"}
    ours = pickle.loads(pickle.dumps(ours))
    assert isinstance(ours.observations, sb3buf.CompressedArray) and ours.given == SHAPE
    assert_same(ours.latest, theirs.latest)
    assert_same_samples(ours, theirs)


class Weighted(stock.ReplayBuffer):
    def __init__(self, *args, weight, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight = weight


class BothWeighted(sb3buf.CompressedReplayBuffer, Weighted): ...


def test_a_replays_other_parent_takes_arguments_of_its_own_and_still_pickles():
    ours, theirs = fill([kind(40, IMAGE, ACTIONS, "cpu", weight=3) for kind in (BothWeighted, Weighted)], 8)
    ours = pickle.loads(pickle.dumps(ours))
    assert ours.weight == 3
    assert_same_samples(ours, theirs)
    with pytest.raises(TypeError, match="compresion"):
        replays(compresion="rle")


@pytest.mark.parametrize("base", [sb3buf.CompressedReplayBuffer, sb3buf.CompressedPrioritizedReplayBuffer])
def test_another_parents_reset_runs_once_when_it_raises(base):
    sizes = []

    class Archiving(stock.ReplayBuffer):
        def reset(self):
            sizes.append(self.size())
            super().reset()
            raise OSError("the archive is full")

    (buffer,) = fill([type("Both", (base, Archiving), {})(10, IMAGE, ACTIONS, "cpu")], 3)
    with pytest.raises(OSError, match="archive"):
        buffer.reset()
    assert (sizes, buffer.size()) == ([3], 0)


def test_a_rollouts_subclass_may_ask_for_the_size_in_the_constructors_reset():
    sizes = []

    class Counting(sb3buf.CompressedRolloutBuffer):
        def reset(self):
            sizes.append(self.size())
            super().reset()

    fill([Counting(8, IMAGE, ACTIONS, "cpu")], 3)[0].reset()
    assert sizes == [0, 3]


def test_a_rollouts_plain_array_is_freed_before_its_first_batch_is_gathered():
    class Watching(sb3buf.CompressedRolloutBuffer):
        def to_torch(self, array, copy=True):
            alive.append(unflattened() is not None)
            return super().to_torch(array, copy)

    (buffer,), alive = fill([Watching(8, IMAGE, ACTIONS, "cpu", n_envs=2, compression_method="plain")], 8), []
    unflattened = weakref.ref(buffer.observations)
    next(buffer.get())
    assert set(alive) == {False}


def test_a_method_for_each_key(tmp_path):
    methods = {"image": {"id": "zstd", "level": 5}, "mask": "plain", "speed": "gzip1"}
    ours, theirs = fill(replays(KEYED, compression_method=methods), 45)
    for each in reloaded(ours, tmp_path / "buffer"):
        assert [it.codec for it in each.memory_report().keys.values()] == ["zstd5", "plain", "gzip1"]
        assert type(each.observations["mask"]) is np.ndarray
        assert_same_samples(each, theirs)
    rollout = sb3buf.CompressedRolloutBuffer(4, KEYED, ACTIONS, compression_method={"mask": "plain"})
    rollout = pickle.loads(pickle.dumps(rollout))
    rollout.reset()
    assert [type(it) for it in rollout.observations.values()] == [sb3buf.CompressedArray, np.ndarray, np.ndarray]
    nested = sb3buf.TrajectoryBuffer({"obs": KEYED}, compression_method={"obs/mask": "plain"})
    assert type(nested.fields["obs"]["mask"]) is np.ndarray


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"compression_method": {"imgae": "zstd"}}, r"names \['imgae'\], but the keys are \['image'"),
        ({"compression_method": {"image": {"mask": "zstd"}}}, "outer/inner"),
        ({"compression_method": {"image": "zstd"}, "compression_kwargs": {"level": 1}}, "as a config"),
    ],
)
def test_a_bad_mapping_of_methods_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        replays(KEYED, **options)


def test_compress_refuses_observations_of_another_dtype():
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=8)
    model.replay_buffer.observations = model.replay_buffer.observations.astype(np.float64)
    with pytest.raises(ValueError, match="observations do not fit"):
        sb3buf.compress(model)


@pytest.mark.parametrize("make", [lambda: sb3buf.CompressedArray((2, 1, 9)), lambda: sb3buf.TrajectoryBuffer(IMAGE)])
def test_added_attributes_outlast_a_pickle_and_are_named_when_a_file_would_drop_them(make, tmp_path):
    stateful = make()
    stateful.note = "mine"
    assert pickle.loads(pickle.dumps(stateful)).note == "mine"
    with pytest.raises(TypeError, match="note"):
        sb3buf.save(stateful, tmp_path / "file")
