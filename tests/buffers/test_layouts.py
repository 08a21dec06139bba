"""Other people's layouts. One play is written out in each, and must fill a buffer as that play filled stock SB3's."""

import dataclasses

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from oracle import ACTIONS, assert_same, box
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3buf import TrajectoryBuffer, fill_replay

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SPACE, LENGTHS, TERMINATED = box((24, 24)), [4, 1, 6, 3, 5], [True, False, False, True, False]
TOTAL = sum(LENGTHS)


def play():
    """Episodes with one more observation than actions. No action and no reward is zero."""
    random = np.random.default_rng(0)
    for length, terminated in zip(LENGTHS, TERMINATED, strict=True):
        last = np.arange(length) == length - 1
        yield {
            "observations": random.integers(256, size=(length + 1, 24, 24), dtype=np.uint8),
            "actions": random.integers(1, 5, size=length),
            "rewards": random.random(length, np.float32) + 1,
            "terminations": last & terminated,
            "truncations": last & (not terminated),
        }


EPISODES = list(play())


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("sb3buf.storage.inputs._PIECE_BYTES", 4000)


def joined(rows_of):
    episodes = [rows_of(*it.values()) for it in EPISODES]
    return {name: np.concatenate([it[name] for it in episodes]) for name in episodes[0]}


FLAT = joined(
    lambda obs, a, r, over, late: {"obs": obs[:-1], "next": obs[1:], "a": a, "r": r, "over": over, "late": late}
)
DONE = FLAT["over"] | FLAT["late"]
STARTS = np.roll(DONE, 1)


def stock():
    buffer = ReplayBuffer(TOTAL, SPACE, ACTIONS, "cpu")
    for obs, next_obs, action, reward, over, late in zip(*FLAT.values(), strict=True):
        buffer.add(obs, next_obs, action, reward, over | late, [{"TimeLimit.truncated": late}])
    return buffer


def held(buffer):
    names = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
    return {name: getattr(buffer, name)[: buffer.size()] for name in names}


def filled(recording, **arguments):
    fill_replay(buffer := ReplayBuffer(99, SPACE, ACTIONS, "cpu"), recording, **arguments)
    return held(buffer)


def read(arrays, **options):
    return TrajectoryBuffer.from_arrays(arrays, env_axis=False, **options)


def lengths(recording):
    return [len(next(iter(it.values()))) for it in recording.episodes()]


def before(values):
    return np.pad(values, (1, 0))


def after(values):
    return np.pad(values, (0, 1))


def with_final_rows(action_at, reward_at):
    def rows_of(obs, actions, rewards, over, late):
        marks = {"is_first": np.arange(len(obs)) == 0, "is_last": before(over | late), "is_terminal": before(over)}
        return {"observation": obs, "action": action_at(actions), "reward": reward_at(rewards), **marks}

    return joined(rows_of)


FINAL_ROWS = {
    "DreamerV2": (before, before, {"action": 1, "reward": 1}),
    "DreamerV3": (after, before, {"reward": 1}),
    "RLDS": (after, after, {"terminated": 1}),
}


@pytest.mark.parametrize("name", FINAL_ROWS)
def test_rows_for_final_observations_are_read_with_offsets_and_refused_without(name):
    *places, offsets = FINAL_ROWS[name]
    recording = read(with_final_rows(*places), end_fields="is_last")
    assert_same(filled(recording, offsets=offsets), held(stock()))
    with pytest.raises(ValueError, match=name):
        filled(recording)
    assert len(filled(recording, offsets={})["rewards"]) == TOTAL + sum(TERMINATED)


def test_final_rows_in_several_envs_of_a_ring_that_has_wrapped():
    rows = {name: np.stack([it, np.roll(it, 5, axis=0)], 1) for name, it in with_final_rows(before, before).items()}
    recording = TrajectoryBuffer.from_arrays(rows, end_fields="is_last", max_length=17)
    ours, theirs = filled(recording, offsets={"action": 1, "reward": 1}), held(stock())
    numbers = [theirs["rewards"].ravel().tolist().index(it) for it in ours["rewards"].ravel().tolist()]
    assert numbers == [*range(5, 19), *range(2, 14)]
    for name in ("observations", "next_observations", "actions"):
        assert_same(ours[name], theirs[name][numbers])
    assert_same(ours["dones"] - ours["timeouts"], (theirs["dones"] - theirs["timeouts"])[numbers])


def test_the_episodes_of_drq_have_only_a_discount():
    episodes = [
        {"observation": obs, "action": before(actions), "reward": before(rewards), "discount": 1.0 - before(over)}
        for obs, actions, rewards, over, _ in map(dict.values, EPISODES)
    ]
    recording = TrajectoryBuffer.from_episodes(episodes)
    assert_same(filled(recording, offsets={"action": 1, "reward": 1}), held(stock()))
    with pytest.raises(ValueError, match="DrQ"):
        filled(recording)


def test_one_sign_of_final_rows_is_refused():
    rows = with_final_rows(lambda it: np.append(it, 3), before)
    with pytest.raises(ValueError, match=r"has .*'is_last'.*DreamerV3"):
        filled(read(rows, end_fields="is_last"))
    rows = with_final_rows(before, before)
    rows = {"obs": rows["observation"], "action": rows["action"] / 9, "reward": rows["reward"], "done": rows["is_last"]}
    rows["reward"] *= rows["done"]  # so that it shows nothing
    with pytest.raises(ValueError, match="action is zero in every episode's first row"):
        fill_replay(ReplayBuffer(99, SPACE, spaces.Box(-1, 1), "cpu"), read(rows))


@pytest.mark.parametrize(
    ("more", "offsets", "message"),
    [
        ({}, {"action": 2}, "must be 0 .* or 1"),
        ({}, {"observation": 1}, "some of"),
        ({}, ["action"], "must be a dict"),
        ({}, {"action": 1, "done": 0}, "as its flags do"),
        ({"next_obs": FLAT["next"]}, {"action": 1}, "there is a next_observation"),
    ],
)
def test_offsets_that_cannot_hold_are_refused(more, offsets, message):
    with pytest.raises(ValueError, match=message):
        filled(read({"obs": FLAT["obs"], "act": FLAT["a"], "rew": FLAT["r"], "done": DONE, **more}), offsets=offsets)


TORCHRL = {
    "pixels": FLAT["obs"],
    "action": FLAT["a"],
    "done": ~DONE & DONE,
    "terminated": ~DONE & DONE,
    "next": {"pixels": FLAT["next"], "reward": FLAT["r"], "done": DONE, "terminated": FLAT["over"]},
}
TIANSHOU = {
    "obs": FLAT["obs"],
    "act": FLAT["a"],
    "rew": FLAT["r"],
    "terminated": FLAT["over"],
    "truncated": FLAT["late"],
    "done": DONE,
    "obs_next": FLAT["next"],
}


def test_next_fields_give_every_transition():
    assert_same(filled(read(TORCHRL, end_fields="next/done"), names={"observation": "pixels"}), held(stock()))
    assert_same(filled(read(TIANSHOU)), held(stock()))


@pytest.mark.parametrize("prefix", ["", "observation."])
def test_the_keys_of_a_dict_space_may_lie_among_the_other_fields(prefix):
    rows = {f"{prefix}pixels": FLAT["obs"], "action": FLAT["a"], "next.reward": FLAT["r"], "next.done": DONE}
    rows[f"next_{prefix}pixels"] = FLAT["next"]
    ours = DictReplayBuffer(TOTAL, spaces.Dict(pixels=SPACE), ACTIONS, "cpu")
    assert fill_replay(ours, read(rows, end_fields="next.done")) == TOTAL
    theirs = stock()
    assert_same([ours.next_observations["pixels"], ours.rewards], [theirs.next_observations, theirs.rewards])


NUMBERS = np.repeat(np.arange(len(LENGTHS)) + 7, LENGTHS)
MARKS = {"episode_starts": STARTS, "is_first": STARTS, "episode_index": NUMBERS, "collector/traj_ids": NUMBERS}


@pytest.mark.parametrize("name", MARKS)
def test_a_mark_of_starts_gives_the_episodes_unless_the_caller_states_others(name):
    rows = {"obs": FLAT["obs"], name: MARKS[name]}
    assert lengths(read(rows)) == LENGTHS
    assert lengths(read(rows, end_fields=[])) == [TOTAL]
    assert lengths(read(rows, first=np.arange(TOTAL) == 2)) == [2, TOTAL - 2]
    assert lengths(read(rows, done=np.arange(TOTAL) == 2)) == [3, TOTAL - 3]

    buffer = TrajectoryBuffer({key: it[0] for key, it in rows.items()}, max_length=TOTAL)
    for time in range(TOTAL):
        buffer.add_batch({key: it[time - 1] for key, it in rows.items()}, mask=[False])
        buffer.add({key: it[time] for key, it in rows.items()})
    assert lengths(buffer) == LENGTHS and buffer.count_episodes(whole_only=True) == len(LENGTHS) - 1


def test_starts_of_several_envs_go_together_with_end_fields_that_are_named():
    steps = np.arange(24).reshape(12, 2)
    rows = {"step": steps, "done": steps == 3}
    assert TrajectoryBuffer.from_arrays(rows, first=np.isin(steps, (8, 21))).count_episodes() == 4
    recording = TrajectoryBuffer.from_arrays(rows, first=np.isin(steps, (8, 21)), end_fields="done")
    expected = [range(0, 8, 2), range(1, 5, 2), range(5, 21, 2), range(8, 24, 2), range(21, 24, 2)]
    assert [it["step"].tolist() for it in recording.episodes()] == list(map(list, expected))
    with pytest.raises(ValueError, match="first must be flags"):
        TrajectoryBuffer.from_arrays(steps, first=steps // 8)
    with pytest.raises(ValueError, match=r"first has shape \(12,\)"):
        TrajectoryBuffer.from_arrays(steps, first=np.zeros(12))


@pytest.mark.parametrize("name", ["next.done", "next_done", "TimeLimit.truncated"])
def test_a_mark_of_ends_counts_whatever_its_prefix(name):
    assert lengths(read({"obs": FLAT["obs"], name: DONE})) == LENGTHS


@pytest.mark.parametrize("more", [{}, {"episode_index": NUMBERS}])
def test_time_limits_that_only_the_data_shows_are_never_crossed(more):
    rows = {key: it for key, it in TIANSHOU.items() if key not in ("truncated", "done")} | more
    assert lengths(read(rows)) == LENGTHS
    assert lengths(read(rows, end_fields="terminated")) == [4, 10, 5]
    for end_fields in (None, "terminated"):
        assert_same(filled(read(rows, end_fields=end_fields)), held(stock()))


def test_a_nan_follows_a_nan():
    values = np.array([1, np.nan, 2, np.nan])
    assert lengths(read({"obs": values[:-1], "next_obs": values[1:]})) == [3]


def test_only_an_observation_shows_a_break_and_not_by_its_precision():
    values = np.random.default_rng(0).random(6)
    rows = {"obs": values[:-1], "next_obs": values[1:].astype(np.float32)}
    assert lengths(read(rows)) == [5]
    guesses = {
        "value": values[:-1],
        "next_value": values[:-1],
        "action": FLAT["obs"][:5],
        "next_action": FLAT["obs"][:5],
    }
    assert lengths(read(rows | guesses)) == lengths(read(guesses)) == [5]
    shuffled = read({"pixels": FLAT["obs"][::-1], "next_pixels": FLAT["next"][::-1]})
    with pytest.raises(ValueError, match=r"no episode .* Unless end_fields is given"):
        shuffled.sample(1, 2)


@pytest.mark.parametrize(
    "seen", [{"piece": FLAT["obs"], "next_piece": FLAT["obs"]}, {"first": FLAT["a"]}, {"first": FLAT["a"] > 2}]
)
def test_what_the_agent_sees_is_no_mark_and_no_break(seen):
    assert lengths(read({"time": NUMBERS, "obs": seen, "done": DONE})) == LENGTHS


def test_a_number_that_is_named_like_a_flag_of_starts_is_refused_until_the_flags_are_named():
    rows = {"obs": FLAT["obs"], "action": FLAT["a"], "reward": FLAT["r"], "done": DONE}
    with pytest.raises(ValueError, match="'first' is named like a flag"):
        read({"obs": FLAT["obs"], "first": FLAT["r"]})
    assert_same(filled(read(rows | {"first": FLAT["r"]}, end_fields="done")), filled(read(rows)))


AGE = np.arange(600) % 50  # of a step within its episode
DENSE = np.random.default_rng(0).uniform(0.1, 1, 600)
CHOICES = np.random.default_rng(0).integers(4, size=600)


def fill_with(action, reward, **arguments):
    space = spaces.Box(-1, 1) if action.dtype.kind == "f" else ACTIONS
    rows = {"obs": DENSE[:, None], "action": action, "reward": reward, "done": AGE == 49}
    return fill_replay(ReplayBuffer(600, spaces.Box(0, 1), space, "cpu"), read(rows), **arguments)


@pytest.mark.parametrize(
    ("action", "reward"),
    [
        pytest.param(CHOICES * (AGE > 0), AGE == 49, id="the same first move"),
        pytest.param((1 + CHOICES) * (AGE < 49), AGE == 20, id="a last move that stops"),
        pytest.param(1.0 * (AGE > 0), AGE == 49, id="moves that are whole floats"),
        pytest.param(DENSE * (AGE > 1), AGE == 49, id="an idle start"),
        pytest.param(DENSE * (AGE < 48), DENSE, id="an idle stop"),
        pytest.param(DENSE, DENSE * (AGE > 1), id="a slow start"),
        pytest.param(CHOICES, DENSE * (AGE < 49), id="no cost at the goal"),
    ],
)
def test_the_zeros_of_ordinary_play_are_not_taken_for_dummies(action, reward):
    assert fill_with(action, reward) == 600


@pytest.mark.parametrize(
    ("action", "reward"),
    [
        pytest.param(CHOICES, DENSE * (AGE > 0), id="late rewards"),
        pytest.param(CHOICES, DENSE * (AGE > 0) * (AGE < 49), id="resets, and no cost at the goal"),
        pytest.param(DENSE * (AGE > 0) * (AGE != 20), AGE == 49, id="late actions"),
        pytest.param(DENSE * (AGE < 49), AGE == 48, id="final rows"),
        pytest.param(CHOICES * (AGE < 49), DENSE * (AGE < 49), id="final rows of discrete actions"),
    ],
)
def test_zeros_that_stand_out_at_the_edges_of_episodes_need_offsets(action, reward):
    with pytest.raises(ValueError, match="is zero in every episode's"):
        fill_with(action, reward)
    assert fill_with(action, reward, offsets={}) == 600


def test_reset_frames_in_the_place_of_final_ones_are_left_out_unless_they_are_named_as_final():
    rows = TIANSHOU | {"obs_next": np.roll(FLAT["obs"], -1, axis=0)}
    assert_same(filled(read(rows))["rewards"].ravel(), FLAT["r"][~FLAT["late"]])
    assert len(filled(read(rows), names={"terminal_observation": "obs_next"})["rewards"]) == TOTAL
    assert_same(filled(read(rows | {"final_obs": FLAT["next"]})), held(stock()))


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("next_state", FLAT["next"], "next_observation"),
        ("final_image", FLAT["next"], "terminal_observation"),
        ("infos/timeout", FLAT["late"], "truncated"),
        ("infos/terminated", FLAT["over"], "terminated"),
        ("discount", 1.0 - FLAT["over"], "discount"),
        ("next_reward", FLAT["r"], "reward"),
    ],
)
def test_a_field_that_would_change_the_transitions_is_not_passed_over_silently(name, values, role):
    rows = {"obs": FLAT["obs"], "action": FLAT["a"], "reward": FLAT["r"], "done": DONE, "unrelated": FLAT["r"]}
    recording = read(rows | {name: values})
    with pytest.raises(ValueError, match=f"names={{'{role}': '{name}'}}"):
        filled(recording)
    assert filled(recording, names={role: name})["dones"].any()
    ignored = filled(recording, names={role: role if role in rows else None})
    assert_same(ignored, filled(read(rows)))


def test_masks_say_what_bootstraps_unless_they_are_pictures_or_are_contradicted():
    solved = np.arange(TOTAL) % 4 == 1
    rows = {"obs": FLAT["obs"], "action": FLAT["a"], "reward": FLAT["r"], "next_obs": FLAT["next"]}
    recording = read(rows | {"terminals": DONE, "masks": 1.0 - solved})
    ours = filled(recording)
    assert lengths(recording) == LENGTHS
    assert_same((ours["dones"] > ours["timeouts"]).ravel(), solved)
    assert_same(ours["next_observations"], held(stock())["next_observations"])
    assert_same(filled(read(TIANSHOU | {"masks": FLAT["obs"]})), held(stock()))
    with pytest.raises(ValueError, match="'masks' has no role"):
        filled(read(TIANSHOU | {"masks": np.ones(TOTAL)}))


def test_an_empty_recording_adds_nothing():
    assert not filled(TrajectoryBuffer({key: it[0] for key, it in TIANSHOU.items() if key != "obs_next"}))["dones"].size


def test_episodes_with_one_more_observation_than_actions(tmp_path):
    with h5py.File(tmp_path / "episodes.h5", "w") as file:
        for number, episode in enumerate(EPISODES):
            file.create_group(f"episode_{number}").update(episode)
        recording = TrajectoryBuffer.from_episodes(file.values())
        with pytest.raises(TypeError, match=r"values\(\)"):
            TrajectoryBuffer.from_episodes(file)
    assert recording.max_length == TOTAL and recording.count_episodes(whole_only=True) == len(LENGTHS)
    assert_same(filled(recording), held(stock()))
    assert recording.nbytes < 1.5 * FLAT["obs"].nbytes + TrajectoryBuffer(recording.space, 1, TOTAL).nbytes + 8192
    with pytest.raises(ValueError, match="use from_episodes"):
        read(EPISODES[0])


@pytest.mark.parametrize("others", [{"terminated": np.zeros((3, 1))}, {"control": np.ones((3, 2)), "cost": np.ones(3)}])
def test_an_observation_of_any_name_may_have_one_more_row_than_the_steps(others):
    recording = TrajectoryBuffer.from_episodes([{"view": np.zeros((4, 8, 8)), **others}])
    assert list(recording.fields) == ["view", "next_view", *others]


def test_an_episode_may_be_a_dataclass_with_values_for_the_whole_of_it():
    episode = dataclasses.make_dataclass("Episode", ["id", "obs", "acts", "rews", "terminal", "infos", "extras"])
    episodes = (
        episode(at, {"eye": it["observations"]}, it["actions"], it["rewards"], TERMINATED[at], None, {})
        for at, it in enumerate(EPISODES)
    )
    expected = {"id": NUMBERS - 7, "obs": {"eye": FLAT["obs"]}, "next_obs": {"eye": FLAT["next"]}}
    expected |= {"acts": FLAT["a"], "rews": FLAT["r"], "terminal": FLAT["over"]}
    recording = TrajectoryBuffer.from_episodes(episodes, max_length=50)
    assert_same(recording[:, 0], expected)
    assert lengths(recording) == LENGTHS


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "one or more"),
        (iter(EPISODES), "give max_length"),
        ([{"obs": np.zeros(5), "act": np.zeros(3)}], r"has shape \(5,\)"),
        ([{"obs": {"a": np.zeros(4), "b": np.zeros(3)}, "act": np.zeros(3)}], "not in all of its arrays"),
        ([{"obs": np.zeros(4), "next_obs": np.zeros(3)}], "'next_obs' is there already"),
        ([{"obs": np.zeros(4), "act": np.zeros(3)}, {"obs": np.zeros(3), "act": np.zeros(3)}], "episode 1 lacks"),
        ([{"obs": np.zeros(3), "act": np.zeros(4)}], r"\['act'\] have 4 rows, but \['obs'\] have 3"),
        ([{"front": np.zeros((3, 8, 8)), "wrist": np.zeros((4, 8, 8))}], "Only an observation may have one row more"),
        ([{"obs": np.zeros(4), "act": np.zeros(3), "rew": np.zeros(4)}], "Only an observation may have one row more"),
        ([{"obs": np.zeros(3), "task": "lift"}], r"\['task'\] must be an array of numbers"),
        ([{"obs": np.zeros(3, int)}, {"obs": np.full(3, 0.5)}], "would turn into 0"),
    ],
)
def test_episodes_that_do_not_fit_together_are_refused(episodes, message):
    with pytest.raises(ValueError, match=message):
        TrajectoryBuffer.from_episodes(episodes)


@dataclasses.dataclass
class Group:
    """Like zarr's, it is a dataclass and no Mapping; like a TensorDict, it does not iterate over its names."""

    arrays: dict

    def __init__(self, **arrays):
        self.arrays = arrays

    def keys(self):
        return iter(self.arrays)

    def __getitem__(self, name):
        return self.arrays[name]


def test_anything_with_keys_is_a_nest():
    expected = {"seen": {"eye": FLAT["obs"]}, "action": FLAT["a"]}
    assert_same(read(Group(seen=Group(eye=FLAT["obs"]), action=FLAT["a"]))[:, 0], expected)
    steps = [Group(seen=Group(eye=obs), action=action) for obs, action in zip(FLAT["obs"], FLAT["a"], strict=True)]
    buffer = TrajectoryBuffer(steps[0])
    for step in steps:
        buffer.add(step)
    assert_same(buffer[:, 0], expected)
