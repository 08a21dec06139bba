"""Fields at their own offsets. The oracle is a list of each episode's steps, indexed in a loop."""

import numpy as np
import pytest
import torch as th
from oracle import assert_same
from torch.utils.data import DataLoader, Subset, default_collate

from sb3buf import TrajectoryBuffer
from sb3buf.storage.store import Store

ENVS, ROWS = 3, 20
OFFSETS = {"seen/front": [-1, 0], "seen": [2], "action": range(-2, 6), "tag": [0, 10**15, -(10**15), 0]}


def played(steps):
    """A buffer, and the episodes that it should hold. Envs are left out of steps, and some episodes have one step."""
    random, buffer, diaries = np.random.default_rng(steps), None, [[] for _ in range(ENVS)]
    for time in range(steps):
        seen = {name: random.integers(4, size=(ENVS, 24, 24), dtype=np.uint8) for name in ("front", "wrist")}
        step = {"seen": seen, "action": random.random((ENVS, 2)), "tag": time * ENVS + np.arange(ENVS)}
        step["done"], mask = random.random(ENVS) < [0.6, 0.2, 0], random.random(ENVS) < [1, 0.9, 0.5]
        buffer = buffer if time else TrajectoryBuffer(pick(step, 0), ENVS, ROWS, seed=0)
        buffer.add_batch(step, mask=mask)
        for env in np.flatnonzero(mask):
            diaries[env].append(pick(step, env))
    episodes = []
    for diary in diaries:
        episodes.append([])
        for step in diary[-ROWS:]:
            episodes[-1].append(step)
            episodes += [[]] * bool(step["done"])
    return buffer, episodes


def pick(nest, index):
    return {key: pick(it, index) for key, it in nest.items()} if isinstance(nest, dict) else nest[index]


def stacked(nests):
    return (
        {key: stacked([it[key] for it in nests]) for key in nests[0]} if isinstance(nests[0], dict) else np.stack(nests)
    )


def expected(episodes):
    """For the tag of every step, its sample."""
    samples = {}
    for episode in episodes:
        for at, step in enumerate(episode):
            sample = samples[int(step["tag"])] = {}
            for name, offsets in OFFSETS.items():
                value = stacked([episode[min(max(at + it, 0), len(episode) - 1)] for it in offsets])
                for part in name.split("/"):
                    value = value[part]
                sample[name] = value
                sample[f"{name}_is_pad"] = np.array([not 0 <= at + it < len(episode) for it in offsets])
    return samples


@pytest.mark.parametrize("steps", [1, 13, 20, 57])
def test_every_step_is_drawn_evenly_and_padded_with_the_ends_of_its_episode(steps):
    buffer, episodes = played(steps)
    samples = expected(episodes)
    batch, info = buffer.sample(100 * len(samples), offsets=OFFSETS, return_info=True)
    tags, counts = np.unique(batch["tag"][:, 0], return_counts=True)
    assert tags.tolist() == sorted(samples) and 60 < counts.min() <= counts.max() < 140
    assert_same(batch, stacked([samples[tag] for tag in batch["tag"][:, 0]]))
    assert_same(info["is_first"], batch["seen/front_is_pad"][:, 0])

    dataset = buffer.as_dataset(offsets=OFFSETS)
    assert_same(sorted(dataset, key=lambda it: it["tag"][0]), [samples[tag] for tag in tags])


@pytest.fixture
def reads(monkeypatch):
    """The store and the number of frames of each read."""
    calls, read = [], Store.read
    monkeypatch.setattr(
        Store, "read", lambda it, *slots, **more: calls.append((it, len(slots[0]))) or read(it, *slots, **more)
    )
    return calls


def test_a_loader_decodes_a_batch_in_one_call_and_only_what_was_asked_for(reads):
    buffer, _ = played(30)
    dataset = buffer.as_dataset(offsets={"seen/wrist": [0], "action": range(16)})
    reads.clear()
    batch = next(iter(DataLoader(Subset(dataset, range(3, 40)), batch_size=8)))
    assert reads == [(buffer.fields["seen"]["wrist"].store, 8)]
    assert_same(batch, default_collate([dataset[at] for at in range(3, 11)]))
    assert batch["action_is_pad"].dtype == th.bool and batch["action"].shape == (8, 16, 2)


@pytest.mark.parametrize("num_steps", [None, 2])
def test_a_batch_of_windows_is_its_samples_and_later_batches_leave_them_alone(num_steps, reads):
    dataset = played(30)[0].as_dataset(num_steps)
    reads.clear()
    samples = dataset.__getitems__([5, -1, 0, 5])
    assert len(reads) == 2
    dataset.__getitems__([1, 2, 3, 4])
    assert_same(samples, [dataset[at] for at in (5, -1, 0, 5)])
    with pytest.raises(IndexError):
        dataset.__getitems__([0, len(dataset)])


def test_collating_copies_nothing_unless_the_samples_were_changed():
    dataset = played(30)[0].as_dataset(offsets={"seen/front": [0], "tag": [0]})

    def halve(samples):
        return [it | {"tag": it["tag"] // 2} for it in samples]

    def mix(samples):
        return [samples[0], dataset.__getitems__([9, 8])[1], dataset[7]]

    def mirror(samples):
        return [it | {"seen/front": it["seen/front"].swapaxes(1, 2)} for it in samples]

    for change in (list, halve, mix, mirror, lambda it: it[::-1], lambda it: it[:2]):
        samples = dataset.__getitems__([4, 5, 6])
        batch = default_collate(change(samples))
        assert_same(batch, default_collate(change([dataset[at] for at in (4, 5, 6)])))
        assert np.shares_memory(batch["seen/front"].numpy(), samples[0]["seen/front"]) == (change in (list, halve))


def test_tuples_shared_frames_and_a_lone_array_have_names_too():
    frames = np.arange(5 * 900, dtype=np.uint16).reshape(5, 30, 30)
    nest = {"obs": frames[:-1], "next_obs": frames[1:], "pair": (np.arange(4), np.arange(4.0))}
    offsets = {"next_obs": [0, 1], "pair": [1], "pair/0": [-1]}
    sample = TrajectoryBuffer.from_arrays(nest, env_axis=False).as_dataset(offsets=offsets)[2]
    assert_same([sample[it] for it in offsets], [frames[3:], (np.array([3]), np.array([3.0])), np.array([1])])
    lone = TrajectoryBuffer.from_arrays(frames, env_axis=False).as_dataset(offsets={"observation": [-1, 1]})
    assert_same(lone[4], {"observation": frames[3:], "observation_is_pad": np.array([False, True])})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offsets": {"a/c": [0]}}, r"'a/c', which is none of \['a', 'a/b'"),
        ({"offsets": {"a/b": [0]}}, "more than one"),
        ({"offsets": {"x": [0], "x_is_pad": [0]}}, "the name of the mask"),
        ({"offsets": {"x": [-0.1, 0.0]}}, "whole steps"),
        ({"offsets": {"x": []}}, "one or more"),
        ({"offsets": {"x": 0}}, r"as in \[-1, 0\]"),
        ({"offsets": ["x"]}, "must be a dict"),
        ({"offsets": {"x": [0]}, "num_steps": 2}, "neither num_steps"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(arguments, message):
    buffer = TrajectoryBuffer({"a": {"b": 0}, "a/b": 0, "x": 0, "x_is_pad": False})
    with pytest.raises(ValueError, match=message):
        buffer.sample(1, **arguments)
    with pytest.raises(ValueError, match=message):
        buffer.as_dataset(**arguments)
