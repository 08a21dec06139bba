"""The rule for episodes, from the other side: true episodes are drawn from a seed, written out, and read again."""

import dataclasses
import pickle
from collections import namedtuple
from functools import partial

import h5py
import numpy as np
import pytest
import samples
import torch as th
from gymnasium import spaces
from oracle import assert_same, box
from stable_baselines3.common.buffers import ReplayBuffer
from test_layouts import Group, lengths

import sb3buf
from sb3buf import TrajectoryBuffer, fill_replay

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SPACE = box((3,), np.float32)
FLAG_DTYPES = bool, np.uint8, np.int64, np.float32


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("sb3buf.storage.inputs._PIECE_BYTES", 600)


class Play:
    """True episodes, as flat arrays of transitions. No observation comes twice."""

    def __init__(self, seed, is_telling=False):
        """:param is_telling: no reward and no action is zero, so a dummy stands out."""
        random = np.random.default_rng(seed)
        self.lengths = [*random.integers(1, 8, size=6).tolist(), 2]
        self.stops = np.cumsum(self.lengths)
        steps = self.stops[-1]
        self.numbers = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.done = np.isin(np.arange(steps), self.stops - 1)
        self.first = np.roll(self.done, 1)
        self.terminated = self.done & (random.permutation(len(self.lengths)) < 3)[self.numbers]
        self.truncated = self.done & ~self.terminated
        self.obs = random.random((steps, 3), np.float32)
        self.following = np.roll(self.obs, -1, axis=0)
        self.next_obs = np.where(self.done[:, None], random.random((steps, 3), np.float32), self.following)
        self.reward = random.random(steps, np.float32)
        self.action_space = spaces.Box(-1, 1, (2,))
        self.action = random.uniform(-1, 1, (steps, 2)).astype(np.float32)
        if not is_telling and random.integers(2):
            self.reward *= random.random(steps) < 0.3
        if not is_telling and random.integers(2):
            self.action_space = spaces.Discrete(3)
            self.action = random.integers(3, size=steps)
        self._flag_dtype = FLAG_DTYPES[seed % len(FLAG_DTYPES)]
        self._flag_shape = [(-1,), (-1, 1)][random.integers(2)]

    def flags(self, values):
        return values.astype(self._flag_dtype).reshape(self._flag_shape)

    def rows(self, names="obs action reward", **flags):
        arrays = dict(zip(names.split(), [self.obs, self.action, self.reward, self.next_obs], strict=False))
        return arrays | {name: self.flags(values) for name, values in flags.items()}

    def after(self, values, spare=0):
        """With one more row at the end of each episode."""
        return np.insert(values, self.stops, spare, axis=0)

    def before(self, values, spare=0):
        return np.insert(values, self.stops - self.lengths, spare, axis=0)

    def with_final_rows(self, action, reward, **flags):
        rows = {"observation": self.after(self.obs, self.next_obs[self.done]), "action": action(self.action)}
        return rows | {"reward": reward(self.reward)} | {name: self.flags(values) for name, values in flags.items()}

    def dreamer(self, action, reward):
        marks = {"is_first": self.after(self.first), "is_last": self.before(self.done)}
        return self.with_final_rows(action, reward, **marks, is_terminal=self.before(self.terminated))

    def apart(self, rows):
        """Episode by episode. An array that is longer than the play has one more row for each."""
        stops = {self.stops[-1]: self.stops, self.stops[-1] + len(self.stops): np.cumsum(np.add(self.lengths, 1))}
        parts = [np.split(values, stops[len(values)][:-1]) for values in rows.values()]
        return [dict(zip(rows, episode, strict=True)) for episode in zip(*parts, strict=True)]

    def assert_true(self, buffer, has_finals):
        """The buffer has every transition that can be known, in order, and no return runs on into another episode."""
        kept = np.flatnonzero(has_finals | ~self.truncated)
        count = buffer.size()
        assert_same(buffer.observations[:count, 0], self.obs[kept])
        assert_same(buffer.rewards[:count, 0], self.reward[kept])
        assert np.array_equal(buffer.actions[:count].ravel(), self.action[kept].ravel())
        assert_same(buffer.dones[:count, 0] > buffer.timeouts[:count, 0], self.terminated[kept])
        is_read = has_finals | ~self.terminated[kept]
        assert_same(buffer.next_observations[:count, 0][is_read], self.next_obs[kept][is_read])
        assert_same(buffer.dones[:count, 0] == 1, self.done[kept] | (np.diff(kept, append=-1) != 1))


def as_records(rows):
    dtype = [(name, values.dtype, values.shape[1:]) for name, values in rows.items()]
    return np.array(list(zip(*rows.values(), strict=True)), dtype)


def in_file(rows):
    file = h5py.File(str(id(rows)), "w", driver="core", backing_store=False)
    for name, values in rows.items():
        file[name] = values
    return file


# Those of steps hold one step, too. A name that is no identifier stays in a dict.
STEP_CONTAINERS = {
    "dict": dict,
    "group": lambda rows: Group(**rows),
    "tensors": lambda rows: {name: th.as_tensor(np.array(values)) for name, values in rows.items()},
    "namedtuple": lambda rows: namedtuple("Step", rows)(**rows),
    "dataclass": lambda rows: dataclasses.make_dataclass("Step", list(rows))(**rows),
}
CONTAINERS = STEP_CONTAINERS | {
    "hdf5": in_file,
    "records": as_records,
}


def contained(rows, containers, seed):
    name = list(containers)[seed % len(containers)]
    if name in ("namedtuple", "dataclass") and not all(map(str.isidentifier, rows)):
        return rows
    return containers[name](rows)


def at_once(rows, seed):
    return TrajectoryBuffer.from_arrays(contained(rows, CONTAINERS, seed), env_axis=False)


def step_by_step(rows, seed):
    steps = [dict(zip(rows, step, strict=True)) for step in zip(*rows.values(), strict=True)]
    steps = [contained(step, STEP_CONTAINERS, seed) for step in steps]
    recording = TrajectoryBuffer(steps[0], max_length=len(steps))
    for number, step in enumerate(steps):
        recording.add(step)
        if number == seed:
            recording = pickle.loads(pickle.dumps(recording))
    return TrajectoryBuffer.join([recording])


@dataclasses.dataclass
class Written:
    rows: dict
    has_finals: bool = True
    offsets: dict | None = None
    is_apart: bool = False


NEXT = "observations actions rewards next_observations"
LATE = {"action": 1, "reward": 1}

# These never raise.
KNOWN = {
    "Gymnasium": lambda p: Written(p.rows(terminated=p.terminated, truncated=p.truncated), False),
    "Gym": lambda p: Written(p.rows(NEXT, done=p.done, **{"infos/TimeLimit.truncated": p.truncated})),
    "SB3": lambda p: Written(p.rows(NEXT, dones=p.done, timeouts=p.truncated)),
    "D4RL": lambda p: Written(
        p.rows("observations actions rewards", terminals=p.terminated, timeouts=p.truncated), False
    ),
    "D4RL without timeouts": lambda p: Written(p.rows(NEXT, terminals=p.terminated)),
    "Tianshou": lambda p: Written(
        p.rows("obs act rew obs_next", terminated=p.terminated, truncated=p.truncated, done=p.done)
    ),
    "TorchRL": lambda p: Written(
        p.rows(
            "observation action next/reward next/observation",
            is_init=p.first,
            done=p.done & False,
            **{"next/done": p.done, "next/terminated": p.terminated, "next/is_init": p.done & False},
        )
    ),
    "RLlib": lambda p: Written(p.rows("obs actions rewards new_obs", terminateds=p.terminated) | {"eps_id": p.numbers}),
    "LeRobot": lambda p: Written(
        p.rows("observation action next.reward", **{"next.done": p.terminated}) | {"episode_index": p.numbers}, False
    ),
    "CleanRL": lambda p: Written(p.rows(NEXT, done=p.first, next_done=p.done, next_terminated=p.terminated)),
    "jaxrl": lambda p: Written(p.rows(NEXT, masks=~p.terminated, dones_float=p.done)),
    "OGBench": lambda p: Written(p.rows(NEXT, masks=~p.terminated, terminals=p.done)),
    "TD3": lambda p: Written(p.rows(NEXT, not_done=~p.terminated)),
    "starts": lambda p: Written(p.rows(episode_starts=p.first, terminated=p.terminated), False),
    "final_obs": lambda p: Written(
        p.rows(terminated=p.terminated, truncated=p.truncated) | {"final_obs": p.next_obs * p.done[:, None]}
    ),
    "DreamerV3": lambda p: Written(p.dreamer(p.after, p.before), offsets={"reward": 1}),
    "RLDS": lambda p: Written(
        p.dreamer(p.after, p.after) | {"discount": p.after(1.0 - p.terminated)}, offsets={"terminated": 1}
    ),
    "dm_env": lambda p: Written(
        p.with_final_rows(p.before, p.before, discount=p.before(~p.terminated)) | {"step_type": p.before(1 + p.done)},
        offsets=LATE,
    ),
    "DrQ": lambda p: Written(
        p.with_final_rows(p.before, p.before, discount=p.before(~p.terminated, 1)), offsets=LATE, is_apart=True
    ),
    "Minari": lambda p: Written(
        p.rows("observations actions rewards", terminations=p.terminated, truncations=p.truncated)
        | {"observations": p.after(p.obs, p.next_obs[p.done])},
        is_apart=True,
    ),
}

# These may, and so may the others when their offsets are not given.
DOUBTFUL = {
    "reset frames": lambda p: Written(
        p.rows(terminated=p.terminated, truncated=p.truncated) | {"next_obs": p.following}, False
    ),
    "late actions": lambda p: Written(p.with_final_rows(p.before, p.before, done=p.before(p.done))),
    "late rewards": lambda p: Written(p.with_final_rows(p.after, p.before, done=p.before(p.done))),
    "spare rows": lambda p: Written(p.with_final_rows(p.after, p.after, done=p.before(p.done))),
    "rows of resets": lambda p: Written(
        p.with_final_rows(
            partial(p.after, spare=0.5), p.after, terminated=p.after(p.terminated), truncated=p.after(p.truncated)
        )
    ),
    "nested flags": lambda p: Written(
        p.rows(**{"info/terminated": p.terminated, "info/truncated": p.truncated}), False
    ),
    "a flag for each agent": lambda p: Written(p.rows() | {"dones": np.stack([p.done, p.done], axis=1)}, False),
    "only a discount": lambda p: Written(p.rows(discount=~p.terminated), False),
    "done and a discount": lambda p: Written(p.rows(NEXT, done=p.done, discount=~p.terminated)),
    "flags that stay on": lambda p: Written(
        p.rows(NEXT, done=p.done | np.roll(p.done, -1)) | {"episode_index": p.numbers}
    ),
    "seconds": lambda p: Written(p.rows(NEXT, terminals=p.terminated) | {"timeout": np.full(len(p.done), 30)}),
    "no reasons": lambda p: Written(p.rows(NEXT, is_first=p.first)),
}


def read_and_check(play, written, seed, route, offsets):
    if written.is_apart:
        containers = STEP_CONTAINERS | {"hdf5": in_file}
        recording = TrajectoryBuffer.from_episodes([contained(it, containers, seed) for it in play.apart(written.rows)])
    else:
        recording = route(written.rows, seed)
    buffer = ReplayBuffer(99, SPACE, play.action_space, "cpu")
    try:
        fill_replay(buffer, recording, offsets=offsets)
    except ValueError:
        assert not buffer.size()
        raise
    play.assert_true(buffer, written.has_finals)
    assert lengths(recording) == [length + bool(written.offsets) for length in play.lengths]


@pytest.mark.parametrize("route", [at_once, step_by_step])
@pytest.mark.parametrize("layout", KNOWN)
def test_a_known_layout_gives_the_true_episodes_and_transitions(layout, route):
    for seed in range(len(CONTAINERS)):
        play = Play(seed)
        written = KNOWN[layout](play)
        read_and_check(play, written, seed, route, written.offsets)


@pytest.mark.parametrize("route", [at_once, step_by_step])
@pytest.mark.parametrize("layout", [*DOUBTFUL, "DreamerV3", "RLDS", "dm_env", "DrQ"])
def test_any_other_gives_them_too_or_names_what_settles_it(layout, route):
    for seed in range(4):
        play = Play(seed, is_telling=True)
        try:
            read_and_check(play, (KNOWN | DOUBTFUL)[layout](play), seed, route, None)
        except ValueError as error:
            assert any(f"{argument}=" in str(error) for argument in ("end_fields", "names", "offsets")), error


@pytest.mark.parametrize("seed", range(8))
def test_adding_to_several_envs_finds_the_ends_and_cuts_of_the_plain_arrays(seed):
    """Steps are lost at random, and each env is left out of some calls."""
    random = np.random.default_rng(seed)
    columns = []
    for play in (Play(seed), Play(seed + 99)):
        rows = play.rows(NEXT, terminals=play.terminated)
        if seed % 2:
            rows = play.rows(NEXT, is_first=play.first)
        kept = np.sort(random.permutation(len(play.done))[:12])
        columns.append({name: values[kept].reshape(12, -1)[:, :1] for name, values in rows.items()})
    rows = {name: np.stack([column[name] for column in columns], axis=1).astype(float) for name in columns[0]}
    from_arrays = TrajectoryBuffer.from_arrays(rows)
    ends, cuts = from_arrays.ring.ends, from_arrays.ring.cuts
    assert cuts.any()

    recording = TrajectoryBuffer(from_arrays.space, 2, 12)
    added = np.zeros(2, int)
    while added.min() < 12:
        mask = (added < 12) & (random.random(2) < 0.7)
        recording.add_batch({name: values[added % 12, [0, 1]] for name, values in rows.items()}, mask=mask)
        added += mask
    assert_same([recording.to_state()[name] for name in ("ends", "cuts")], [ends, cuts])


@pytest.mark.parametrize("route", [at_once, step_by_step])
@pytest.mark.parametrize("seed", range(4))
def test_whole_episodes_are_just_those_of_which_no_step_is_lost(seed, route):
    """A play is stored in three parts that begin and stop anywhere. One loses a step, and one its oldest steps."""
    play = Play(seed)
    steps = np.arange(len(play.done))
    rows = play.rows(NEXT, done=play.done, is_first=play.first) | {"step": steps}
    lost = np.flatnonzero(~play.first & ~play.done)[1]
    splits = np.sort(np.random.default_rng(seed).choice(steps[2:-2], 2, replace=False))
    pieces = np.split(np.delete(steps, lost), splits)
    parts = [route({name: values[piece] for name, values in rows.items()}, seed) for piece in pieces]
    parts.append(TrajectoryBuffer.join([route(rows, seed)], max_length=play.lengths[-1] + 1))
    true = [episode.tolist() for episode in np.split(steps, play.stops[:-1])]
    whole = [episode for episode in true if any(set(episode) <= set(piece) for piece in pieces)]
    joined = TrajectoryBuffer.join(parts)
    assert [episode["step"].tolist() for episode in joined.episodes(whole_only=True)] == [*whole, true[-1]]


@pytest.mark.parametrize(("module", "maker"), [("pandas", "DataFrame"), ("pyarrow", "table")])
def test_a_table_is_read_by_its_columns(module, maker):
    play = Play(0)
    rows = KNOWN["SB3"](play).rows
    table = getattr(pytest.importorskip(module), maker)({name: list(values) for name, values in rows.items()})
    recording = TrajectoryBuffer.from_arrays(table, env_axis=False)
    assert_same(recording[:, 0], rows)
    assert lengths(recording) == play.lengths
    if module == "pandas":
        recording = TrajectoryBuffer(table.iloc[0])
        for _, step in table.iterrows():
            recording.add(step)
        assert lengths(recording) == play.lengths


@pytest.mark.parametrize("max_length", [1, 2, 3, 9])
def test_arrays_that_go_round_a_short_ring_leave_the_ends_of_their_newest_steps(max_length):
    play = Play(0)
    for stop in range(max_length, len(play.done)):
        rows = {"obs": play.obs[:stop], "is_first": play.first[:stop]}
        recording = TrajectoryBuffer.from_arrays(rows, env_axis=False, max_length=max_length)
        ends = recording.ring.ends.take(recording.ring.slots_by_step()).ravel()
        assert ends.tolist() == [*play.done[stop - max_length : stop - 1], False]


def test_a_step_that_contradicts_the_one_before_is_refused_until_the_caller_decides():
    recording = TrajectoryBuffer({"done": False, "episode_index": 0})
    recording.add({"done": True, "episode_index": 0})
    before = pickle.dumps(recording)
    with pytest.raises(ValueError, match="'episode_index' says that an episode goes on"):
        recording.add({"done": True, "episode_index": 0})
    assert pickle.dumps(recording) == before
    recording.end_fields = "done"
    recording.add({"done": True, "episode_index": 0})
    assert lengths(recording) == [1, 1]


def test_episodes_that_are_given_apart_stay_whole_although_their_flags_stay_on():
    demo = {"obs": np.arange(21.0).reshape(7, 3), "action": np.ones(6, int), "reward": np.ones(6)}
    recording = TrajectoryBuffer.from_episodes([demo | {"done": np.arange(6) > 2}] * 4)
    assert [len(episode["done"]) for episode in recording.episodes(whole_only=True)] == [6] * 4
    buffer = ReplayBuffer(24, SPACE, spaces.Discrete(2), "cpu")
    assert fill_replay(buffer, recording) == 24
    assert np.array_equal(buffer.next_observations, buffer.observations + 3)


@pytest.mark.parametrize("folder", samples.FORMATS, ids=lambda folder: folder.name)
def test_what_an_earlier_release_stored_has_its_own_ends_and_no_cuts(folder):
    recording = pickle.loads((folder / "trajectory.pkl").read_bytes())
    assert [len(episode[1]) for episode in recording.episodes(whole_only=True)] == [3, 3]
    for path in folder.glob("trajectory.s*"):
        assert not sb3buf.load(path).to_state()["cuts"].any()


@pytest.mark.parametrize("layout", ["D4RL", "LeRobot", "D4RL without timeouts"])
def test_marks_that_an_earlier_release_ignored_end_no_stored_episode_but_no_transition_crosses_them(layout):
    play = Play(0)
    written = KNOWN[layout](play)
    state = TrajectoryBuffer.from_arrays(written.rows, env_axis=False, end_fields=[]).to_state()
    del state["cuts"]
    recording = TrajectoryBuffer.from_state(state | {"end_fields": None})
    assert lengths(recording) == lengths(TrajectoryBuffer.join([recording])) == [len(play.done)]
    buffer = ReplayBuffer(99, SPACE, play.action_space, "cpu")
    fill_replay(buffer, recording)
    play.assert_true(buffer, written.has_finals)
