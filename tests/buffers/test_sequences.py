"""Windows across episodes, writing back, episodes by number, end fields and shared frames. The oracle is a list."""

import collections
import copy
import io
import pickle

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, noise

import sb3buf
from sb3buf import TrajectoryBuffer

ENVS = 3
STEP = {"view": np.zeros((24, 24), np.uint8), "latent": np.zeros(3, np.float32), "env": 0, "time": 0, "done": False}


class Diary:
    """A buffer, and beside it every step that each env was ever given."""

    def __init__(self, max_length, **options):
        self.buffer, self.random = TrajectoryBuffer(STEP, ENVS, max_length, seed=0, **options), np.random.default_rng(0)
        self.steps, self.ends = [[] for _ in range(ENVS)], set()

    def add(self, count, skipping=0.0):
        for _ in range(count):
            step = {"view": noise(self.random, (ENVS, 24, 24)), "latent": np.zeros((ENVS, 3), np.float32)}
            step |= {"env": np.arange(ENVS), "time": np.array([len(it) for it in self.steps])}
            step["done"], mask = self.random.random(ENVS) < 0.25, self.random.random(ENVS) >= skipping * step["env"]
            self.buffer.add_batch(step, mask=mask if skipping else None)
            for env in np.flatnonzero(mask).tolist():
                self.ends |= {(env, len(self.steps[env]))} if step["done"][env] else set()
                self.steps[env].append({key: array[env] for key, array in step.items()})
        return self

    def held(self, env):
        return range(len(self.steps[env]))[-self.buffer.max_length :]

    def stacked(self, env, times):
        return {key: np.stack([self.steps[env][time][key] for time in times]) for key in STEP}

    def windows(self, length, cross):
        every = [(env, time) for env in range(ENVS) for time in self.held(env) if time + length - 1 in self.held(env)]
        return {(e, t) for e, t in every if cross or not self.ends & {(e, t + it) for it in range(length - 1)}}

    def episodes(self, whole_only):
        found = []
        for env in range(ENVS):
            held, times = self.held(env), []
            for time in held:
                times.append(time)
                if (ended := (env, time) in self.ends) or time == held[-1]:
                    if not whole_only or (ended and (times[0] == 0 or times[0] != held[0])):
                        found.append((times[0] - held[0], env, self.stacked(env, times)))
                    times = []
        return [episode for *_, episode in sorted(found, key=lambda it: it[:2])]

    def check(self):
        for whole_only in (False, True):
            assert_same(list(self.buffer.episodes(whole_only)), episodes := self.episodes(whole_only))
            assert self.buffer.count_episodes(whole_only) == len(episodes)
            assert_same([self.buffer.episode(at, whole_only) for at in range(-len(episodes), 0)], episodes)
        assert len(self.buffer) == min(len(self.held(env)) for env in range(ENVS))
        for env in range(ENVS):
            assert_same(self.buffer[:, env], self.stacked(env, self.held(env)))
        newest = [self.steps[env][-1]["time"] for env in range(ENVS)]
        assert self.buffer[-1]["time"].tolist() == newest
        shared = [self.held(env)[: len(self.buffer)] for env in range(ENVS)]
        assert self.buffer[: len(self.buffer)]["time"].T.tolist() == list(map(list, shared))


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize(("steps", "skipping"), [(12, 0), (47, 0), (18, 0.3), (47, 0.3)])
def test_windows_are_even_and_their_first_and_last_steps_are_marked(steps, skipping, cross):
    diary = Diary(20).add(steps, skipping)
    batch, info = diary.buffer.sample(4000, 4, cross_episodes=cross, return_info=True)
    starts = list(zip(batch["env"][:, 0].tolist(), batch["time"][:, 0].tolist(), strict=True))
    drawn = collections.Counter(starts)
    assert set(drawn) == diary.windows(4, cross) and max(drawn.values()) < 2 * min(drawn.values())
    assert info["is_first"][:, 1:].any() == cross
    for at, (env, start) in enumerate(starts[:200]):
        times = range(start, start + 4)
        assert_same({key: array[at] for key, array in batch.items()}, diary.stacked(env, times))
        assert info["is_last"][at].tolist() == [(env, time) in diary.ends for time in times]
        assert info["is_first"][at].tolist() == [(env, t - 1) in diary.ends or t == diary.held(env)[0] for t in times]
        assert info["indices"][at].tolist() == [time * ENVS + env for time in times]


def test_an_index_leaves_out_no_step_of_envs_that_hold_different_numbers():
    diary = Diary(50).add(40, skipping=0.3)
    held = [len(steps) for steps in diary.steps]
    assert held[0] > held[1] > held[2] > 3
    for index in (np.s_[:], np.s_[2:], np.s_[:, :2], np.s_[::-1], np.s_[: held[2] + 1], held[2]):
        with pytest.raises(ValueError, match=r"would leave some out.*buffer\[:, env\]"):
            diary.buffer[index]
    with pytest.raises(ValueError, match="would leave some out"):
        list(diary.buffer)
    with pytest.raises(IndexError):
        diary.buffer[held[2], 2]
    assert diary.buffer[-3:]["time"].T.tolist() == [list(range(count - 3, count)) for count in held]
    assert diary.buffer[[0, -1], :2]["time"].tolist() == [[0, 0], [held[0] - 1, held[1] - 1]]
    assert diary.buffer[held[2], :2]["time"].tolist() == [held[2]] * 2


def test_crossing_windows_may_be_longer_than_every_episode():
    buffer = Diary(40).add(50).buffer
    assert buffer.sample(2, 40, cross_episodes=True)["time"].tolist() == [list(range(10, 50))] * 2
    with pytest.raises(ValueError, match="no env in the buffer has 41 steps"):
        buffer.sample(2, 41, cross_episodes=True)
    assert buffer.sample(5, return_info=True)[1]["indices"].shape == (5,)


ACTIONS = st.tuples(st.sampled_from(["add", "skip", "sample", "update", "end", "reload"]), st.integers(1, 9))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 12), st.lists(ACTIONS, min_size=4, max_size=14))
def test_any_run_of_calls_leaves_what_lists_would_hold(max_length, actions):
    diary = Diary(max_length, compression_method="zstd").add(2)
    batch, info = diary.buffer.sample(4, 2, cross_episodes=True, return_info=True)
    for action, count in [*actions, ("update", 1)]:
        if action in ("add", "skip"):
            diary.add(count, 0.4 * (action == "skip"))
        elif action == "sample":
            batch, info = diary.buffer.sample(count, 2, cross_episodes=True, return_info=True)
        elif action == "update":
            values = {key: noise(diary.random, batch[key].shape, batch[key].dtype) for key in ("view", "latent")}
            written = diary.buffer.update(info["indices"], values)
            for at in np.ndindex(batch["time"].shape):
                env, time = int(batch["env"][at]), int(batch["time"][at])
                assert written[at] == (time in diary.held(env))
                diary.steps[env][time] |= {key: array[at] for key, array in values.items()}
        elif action == "end":
            diary.buffer.end_episodes(np.arange(ENVS) == count % ENVS)
            diary.ends.add((count % ENVS, len(diary.steps[count % ENVS]) - 1))
        else:
            diary.buffer = pickle.loads(pickle.dumps(diary.buffer))
        diary.check()


@pytest.mark.parametrize("dtype", [th.float64, th.bfloat16])
def test_latents_are_written_back_from_tensors_and_never_onto_newer_steps(dtype):
    diary = Diary(10).add(10)
    batch, info = diary.buffer.sample(50, 10, cross_episodes=True, return_info=True)
    diary.add(4)
    latents = th.ones(50, 10, 3, dtype=dtype, requires_grad=True)
    written = diary.buffer.update(th.as_tensor(info["indices"]), {"latent": latents})
    assert_same(written, batch["time"] >= 4)
    assert diary.buffer[:]["latent"].all(axis=(1, 2)).tolist() == [True] * 6 + [False] * 4
    assert not diary.buffer[6:]["latent"].any()


@pytest.mark.parametrize(
    ("indices", "values", "error", "message"),
    [
        ([0, 15], {}, IndexError, "no step has had the index 15"),
        ([-1, 0], {}, IndexError, "no step has had the index -1"),
        ([0.0, 1.0], {}, ValueError, "indices must be integers"),
        ([0, 1], {"lantent": np.ones((2, 3))}, ValueError, r"values\['lantent'\] is none of the fields \['view'"),
        ([0, 1], {"latent": np.ones(3)}, ValueError, r"has shape \(3,\), but \(2, 3\) is expected"),
        ([0, 1], {"time": [0.5, 1]}, ValueError, r"values\['time'\] holds 0.5"),
    ],
)
def test_a_refused_update_changes_nothing(indices, values, error, message):
    diary = Diary(10).add(5)
    with pytest.raises(error, match=message):
        diary.buffer.update(indices, {"view": np.ones((2, 24, 24), np.uint8), **values})
    diary.check()


def test_an_update_that_meets_max_bytes_changes_nothing():
    buffer = TrajectoryBuffer(STEP, 1, 400)
    for _ in range(400):
        buffer.add(STEP)
    before = buffer.nbytes
    buffer.max_bytes = before + 100_000
    views = noise(np.random.default_rng(0), (400, 24, 24))
    with pytest.raises(sb3buf.MemoryLimitError):
        buffer.update(np.arange(400), {"time": np.ones(400, int), "view": views})
    steps = buffer[:, 0]
    assert not steps["time"].any() and not steps["view"].any()
    assert buffer.nbytes < before + 20_000, "what the update had stored is freed"


def test_an_episode_that_is_not_there_is_refused():
    diary = Diary(10).add(9)
    with pytest.raises(IndexError, match=f"no episode 99 among {len(diary.episodes(False))}"):
        diary.buffer.episode(99)
    assert Diary(10).buffer.count_episodes() == 0 and not list(Diary(10).buffer.episodes())


def three_episodes(buffer, step):
    for time in range(9):
        buffer.add(step(time % 3 == 2))
    return [len(episode["reward"]) for episode in buffer.episodes()]


@pytest.mark.parametrize("name", ["terminations", "truncations", "terminals", "dones", "is_last", "next/done"])
def test_the_usual_end_fields_count_unless_others_are_named(name, tmp_path):
    def step(ended):
        return {"reward": 0.0, "terminated": False, **({"next": {"done": ended}} if "/" in name else {name: ended})}

    for end_fields, lengths in [(None, [3, 3, 3]), (name, [3, 3, 3]), ("terminated", [9]), ([], [9])]:
        sb3buf.save(TrajectoryBuffer(step(False), end_fields=end_fields), tmp_path / "file")
        assert three_episodes(sb3buf.load(tmp_path / "file"), step) == lengths
        assigned = TrajectoryBuffer(step(False))
        assigned.end_fields = end_fields
        assert three_episodes(assigned, step) == lengths


@pytest.mark.parametrize("name", ["finished", "latent"])
def test_an_end_field_must_be_one_number(name):
    with pytest.raises(ValueError, match=rf"end_fields names \['{name}'\]"):
        TrajectoryBuffer(STEP, end_fields=["done", name])


LAYOUTS = {
    "next_obs": lambda obs, following: {"obs": obs, "next_obs": following},
    "next first": lambda obs, following: {"next_observations": following, "observations": obs},
    "suffix": lambda obs, following: {"obs": {"eye": obs}, "obs_next": {"eye": following}},
    "nested": lambda obs, following: {"pixels": obs, "next": {"pixels": following}},
}


def paired(layout, times, buffer=None, **options):
    """Stacks of four frames of noise, which only sharing can shrink."""
    film = noise(np.random.default_rng(0), (2, 300, 32, 32))
    buffer = buffer or TrajectoryBuffer(layout(film[0, :4], film[0, :4]), 2, 100, **options)
    steps = [layout(film[:, time : time + 4], film[:, time + 1 : time + 5]) for time in times]
    for step in steps:
        buffer.add_batch(step)
    assert_same([buffer[at] for at in range(-min(len(steps), 100), 0)], steps[-100:])
    return buffer


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_observation_and_the_next_share_their_frames(layout):
    alone = paired(lambda obs, _: {"obs": obs}, range(150))
    both = paired(LAYOUTS[layout], range(150))
    sb3buf.save(both, file := io.BytesIO())
    loaded = paired(LAYOUTS[layout], range(150, 290), sb3buf.load(io.BytesIO(file.getvalue())))
    assert max(both.nbytes, loaded.nbytes) < 1.1 * alone.nbytes
    assert both.memory_report().stored == pytest.approx(both.nbytes, rel=0.01)


def test_shared_fields_are_updated_apart_and_can_be_given_methods_apart():
    buffer = paired(LAYOUTS["next_obs"], range(20), compression_method={"obs": "zstd"})
    before = copy.deepcopy(buffer[:])
    buffer.update([5], {"next_obs": np.ones((1, 4, 32, 32), np.uint8)})
    before["next_obs"][2, 1] = 1
    assert_same(buffer[:], before)
    assert "zstd" in buffer.fields["next_obs"].codec
    apart = paired(LAYOUTS["next_obs"], range(20), compression_method={"next_obs": "plain"})
    assert isinstance(apart.fields["next_obs"], np.ndarray) and not isinstance(apart.fields["obs"], np.ndarray)


@pytest.mark.parametrize("leader", [1, 2, -1, "obs"])
def test_a_file_whose_field_follows_the_wrong_one_is_refused(leader):
    state = paired(LAYOUTS["next_obs"], range(3)).to_state()
    state["fields"]["arrays"][1] = {"follows": leader}
    with pytest.raises(sb3buf.FormatError):
        TrajectoryBuffer.from_state(state)


def test_a_file_whose_field_follows_one_of_another_shape_is_refused():
    state = paired(LAYOUTS["next_obs"], range(3)).to_state()
    state["space"] = paired(lambda obs, other: {"obs": obs, "next_obs": other[..., :9]}, range(3)).to_state()["space"]
    with pytest.raises(sb3buf.FormatError, match="cannot share"):
        TrajectoryBuffer.from_state(state)


def test_the_bfloat16_of_jax_is_read_as_float32():
    latents = np.full((3, 2), 1.5, pytest.importorskip("ml_dtypes").bfloat16)
    buffer = TrajectoryBuffer.from_arrays({"latent": latents}, env_axis=False, max_length=4)
    buffer.add({"latent": latents[0]})
    assert_same(buffer[:, 0], {"latent": np.full((4, 2), 1.5, np.float32)})
