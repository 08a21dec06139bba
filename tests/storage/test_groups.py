"""Channels that differ in kind take what they would apart, and everything that a store does still works."""

import copy
import pickle
import sys

import numpy as np
import pytest
import reference
import torch as th
from gymnasium import Env, spaces
from oracle import ACTIONS, assert_same, assert_same_epoch, assert_same_samples, blobs, box, noise, step, transition
from simulation.invariants import check_store
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

import sb3buf
from sb3buf import CompressedArray, FormatError
from sb3buf.storage import groups

SIZE, STEPS = (48, 64), 300


def screens(seed, count=STEPS):
    """Textured pictures in 200 colours, of which a frame has only some, so that a table overflows late."""
    random = np.random.default_rng(seed)
    palette = noise(random, (200, 3))
    texture = random.integers(20, size=(count, SIZE[0], SIZE[1] // 2)).repeat(2, axis=2)
    return palette[(texture + np.arange(count)[:, None, None] // 2) % 200].transpose(0, 3, 1, 2)


def masks(seed, count=STEPS):
    random = np.random.default_rng(seed)
    return np.array([[blobs(random, SIZE)] for _ in range(count)])


def camera(seed, count=STEPS):
    """Smooth colour with grain."""
    y, x = np.indices(SIZE)
    smooth = np.array([[y + x + time, 2 * y + time, 3 * x - time] for time in range(count)])
    return (smooth + np.random.default_rng(seed).integers(4, size=(count, 1, *SIZE))).astype(np.uint8)


def depth(count=STEPS):
    y, x = np.indices(SIZE)
    return np.array([[(x + time) // 9 + y // 16] for time in range(count)], np.uint8)


def joined(count=STEPS):
    return np.concatenate([screens(0, count), masks(1, count)], axis=1)


def arranged(frames, stack=1, last=False):
    """Stacks of frames, with the newest first if ``stack`` is negative."""
    count = len(frames) - abs(stack) + 1
    items = np.concatenate([frames[at : at + count] for at in range(abs(stack))][:: np.sign(stack)], axis=1)
    return np.ascontiguousarray(items.transpose(0, 2, 3, 1)) if last else items


def stored(items, **options):
    return CompressedArray.from_array(items, env_axis=False, **options)


VIEWS = {
    "screen, mask": lambda: [screens(0), masks(1)],
    "mask, screen": lambda: [masks(1), screens(0)],
    "depth, screen, mask": lambda: [depth(), screens(0), masks(1)],
    "two screens": lambda: [screens(0), screens(1)],
    "camera, mask, screen": lambda: [camera(2), masks(1), screens(0)],
    "floats": lambda: [screens(0) / np.float32(255), masks(1) / np.float32(31)],
    "wide integers": lambda: [masks(1).astype(np.int16), screens(0).astype(np.int16)],
    "a mask that is blank at first": lambda: [screens(0), masks(1) * (np.arange(STEPS) > 90)[:, None, None, None]],
    "all blank at first": lambda: [it * (np.arange(STEPS) > 90)[:, None, None, None] for it in (screens(0), masks(1))],
}


@pytest.mark.parametrize(("stack", "last"), [(1, False), (1, True), (4, False), (-3, True)])
@pytest.mark.parametrize("name", VIEWS)
def test_views_together_take_what_they_take_apart(name, stack, last):
    views = VIEWS[name]()
    items = arranged(np.concatenate(views, axis=1), stack, last)
    array = stored(items)
    assert array.nbytes <= 1.1 * sum(stored(arranged(view, stack, last)).nbytes for view in views)
    assert array.codec.count("channel") == len(views)
    assert_same(array[:], items)
    assert_same(reference.read_item(array.__getstate__()["store"], len(items) - 1, 0), items[-1])


@pytest.mark.parametrize("shape", [(75, 4), (2, 150), (4, 75)], ids=str)
def test_groups_are_found_in_few_rows_and_beside_an_env_that_is_blank(shape):
    items = joined().reshape(*shape, 4, *SIZE)
    items[:, 0] = 0
    assert "channel 3" in CompressedArray.from_array(items).codec


def test_small_pictures_and_many_channels_are_grouped():
    one_hot = (masks(1) == np.arange(70)[:, None, None]).astype(np.uint8)
    for views in ([screens(0)[..., :28, :28], masks(1)[..., 10:38, 18:46]], [screens(0), one_hot]):
        assert stored(np.concatenate(views, axis=1)).nbytes <= 1.1 * sum(stored(view).nbytes for view in views)


def test_the_report_names_the_groups_and_the_same_frames_give_the_same_choice():
    first, second = (sb3buf.TrajectoryBuffer.from_arrays({"obs": joined()}, env_axis=False) for _ in range(2))
    report = first.memory_report()
    assert report.codec.startswith("channels 0–2: colour table + ") and report.codec.endswith("; channel 3: edges")
    assert report.codec in str(report) and report == second.memory_report()


@pytest.mark.parametrize(
    ("items", "options"),
    [
        (screens(0), {}),
        (camera(0), {}),
        (arranged(camera(0), 2), {}),
        (joined()[..., :12, :12], {}),
        (joined(), {"compression_method": "zstd"}),
    ],
    ids=["a screen", "a camera", "a stack", "small planes", "a named codec"],
)
def test_what_stays_whole(items, options):
    assert not stored(items, **options).store.members


@pytest.mark.parametrize(("stack", "last"), [(1, False), (3, False), (-3, False), (2, True)])
def test_a_replay_buffer_gives_stock_batches_before_and_after_it_wraps(stack, last):
    items = np.stack(np.split(arranged(joined(), stack, last)[:280], 2), axis=1)
    kinds = sb3buf.CompressedReplayBuffer, ReplayBuffer
    ours, stock = (kind(120, box(items.shape[2:]), ACTIONS, "cpu", n_envs=2) for kind in kinds)
    for row in range(139):
        for buffer in (ours, stock):
            buffer.add(*transition(items[row], items[row + 1], 2))
        if row in (2, 5, 40, 138):
            assert_same_samples(ours, stock, 64)
    assert "channel 3" in ours.memory_report().codec


def test_a_rollout_gives_stock_minibatches_lap_after_lap():
    items = joined(72).reshape(3, 8, 3, 4, *SIZE)
    kinds = sb3buf.CompressedRolloutBuffer, RolloutBuffer
    ours, stock = (kind(8, box((4, *SIZE)), ACTIONS, "cpu", n_envs=3) for kind in kinds)
    for lap in items:
        for buffer in (ours, stock):
            buffer.reset()
            for row in lap:
                buffer.add(*step(row, 3))
        assert_same_epoch(ours, stock)
    assert ours.observation_nbytes < lap.nbytes and "channel 3" in ours.memory_report().codec


def test_groups_follow_the_data_and_those_that_hold_nothing_go(monkeypatch):
    monkeypatch.setattr("sb3buf.codecs.selection._FIRST_LONG_TRIAL", 1 << 30)  # as the short array below has none
    array = CompressedArray((100, 1, 4, *SIZE))
    array[:] = joined(100)[:, None]
    assert array.codec.startswith("channels 0–2:")
    turned = np.roll(joined(), 1, axis=1)
    held = joined(100)
    for number in range(1200):
        array[number % 100] = held[number % 100] = turned[number % STEPS]
        if number % 25 == 0:
            assert_same(array[:, 0], held)
    assert array.codec.startswith("channel 0: edges") and len(array.store.members) == 2
    assert array.nbytes < 1.2 * stored(held).nbytes


def test_a_failed_write_is_undone_although_groups_began_within_it(monkeypatch):
    def prepare(store, *columns, real=groups.GroupingStore.prepare, **envs):
        if store.writer.writes == 12:
            raise KeyboardInterrupt
        return real(store, *columns, **envs)

    array, before = CompressedArray((20, 1, 4, *SIZE)), np.zeros((20, 1, 4, *SIZE), np.uint8)
    array[:2] = before[:2] = joined(2)[::-1, None]
    monkeypatch.setattr(groups.GroupingStore, "prepare", prepare)
    with pytest.raises(KeyboardInterrupt):
        array[:] = joined(20)[:, None]
    assert array.store.members
    assert_same(array[:], before)


@pytest.mark.parametrize("way", ["pickle", "deepcopy", "file", "mapped", "snapshot"])
def test_a_copy_has_the_groups_and_goes_on_in_them(way, tmp_path):
    items = joined(60)[:, None]
    array = CompressedArray(items.shape, directory=tmp_path / "frames")
    array[:40] = items[:40]
    if way in ("pickle", "deepcopy"):
        loaded = pickle.loads(pickle.dumps(array)) if way == "pickle" else copy.deepcopy(array)
    else:
        sb3buf.save(array, tmp_path / "saved", incremental=way == "snapshot")
        loaded = sb3buf.load(tmp_path / "saved", mmap=way == "mapped")
    assert loaded.codec == array.codec and "channel 3" in loaded.codec
    loaded[40:] = items[40:]
    assert len(loaded.store.members) == 2
    assert_same(loaded[:], items)


def test_a_directory_takes_every_group_s_frames_and_a_limit_counts_them(tmp_path):
    items = joined(2000)
    on_disk = sb3buf.TrajectoryBuffer.from_arrays({"obs": items}, env_axis=False, directory=tmp_path).memory_report()
    assert on_disk.disk_bytes > 0.9 * on_disk.stored

    array = CompressedArray(items.shape, env_axis=False, max_bytes=on_disk.stored // 2)
    with pytest.raises(sb3buf.MemoryLimitError):
        for row, item in enumerate(items):
            array[row] = item
    assert 0.9 * on_disk.stored // 2 < array.nbytes <= on_disk.stored // 2
    assert_same(array[:row], items[:row])


@pytest.mark.parametrize("event", ["nothing", "pickle", "update", "reset"])
def test_a_limit_still_counts_the_groups_once_the_fields_have_been_replaced(event):
    items = joined(70)
    if event == "reset":
        buffer = sb3buf.CompressedRolloutBuffer(len(items), box(items.shape[1:]), ACTIONS, "cpu")
        for _ in range(2):
            buffer.reset()
            for item in items:
                buffer.add(item[None], *np.zeros((3, 1)), *th.zeros(2, 1))
    else:
        latents = np.random.default_rng(0).random((len(items), 256), np.float32)
        buffer = sb3buf.TrajectoryBuffer.from_arrays({"views": items, "latent": latents}, env_axis=False)
    if event == "pickle":
        buffer = pickle.loads(pickle.dumps(buffer))
    if event == "update":
        buffer.update([0], {"latent": latents[:1]})
    report = buffer.memory_report()
    assert "channel 3" in report.codec and ("plain" in report.codec) == (event == "update")
    assert buffer.store_budget.held == report.stored


def test_an_estimate_counts_the_groups():
    class Replay(Env):
        observation_space, action_space = box((4, *SIZE)), spaces.Discrete(2)
        frames, time = joined(1201), 0

        def reset(self, **_):
            return self.frames[0], {}

        def step(self, action):
            self.time += 1
            return self.frames[self.time], 0.0, False, False, {}

    estimate = sb3buf.estimate(Replay(), 1200, transitions=300)
    assert "channel 3" in estimate.codec
    assert estimate.expected == pytest.approx(stored(Replay.frames).nbytes, rel=0.1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda grouping: grouping["members"].pop(),
        lambda grouping: grouping["members"].append(grouping["members"][0]),
        lambda grouping: grouping["members"][1]["index"].__setitem__(3, 0),
        lambda grouping: grouping["members"][0]["formats"][-1].update(newest_first=True),
        lambda grouping: grouping["members"][1].update(dtype="int8"),
        lambda grouping: grouping.update(stack=2),
        lambda grouping: grouping.update(axis=7),
    ],
)
def test_stored_groups_that_do_not_make_up_the_items_are_refused(damage):
    state = copy.deepcopy(stored(joined(10)).to_state())
    damage(state["store"]["groupings"][0])
    with pytest.raises(FormatError):
        CompressedArray.from_state(state)


def test_a_save_from_a_signal_s_handler_leaves_no_journal_in_a_group_that_a_write_has_just_made():
    frames = joined(40)
    array = CompressedArray(frames.shape, env_axis=False)
    copies = []

    def save_as_the_journal_closes(frame, event, _):
        if event == "return" and frame.f_code.co_name == "parts" and frame.f_back.f_code.co_name == "close":
            sys.setprofile(None)
            copies.append(copy.deepcopy(array))

    sys.setprofile(save_as_the_journal_closes)
    try:
        array[:] = frames
    finally:
        sys.setprofile(None)
    check_store(array.store)
    assert array.store.members and np.array_equal(copies, [frames])
