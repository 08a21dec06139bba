"""Replay buffers from recordings and from other buffers. The oracle is a stock buffer that was given the same play."""

import copy
import pickle
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from oracle import ACTIONS, assert_same, assert_same_samples, assert_same_slots, box
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from toys import Pixels, Reach, transitions

import sb3buf
from sb3buf import CompressedReplayBuffer, TrajectoryBuffer, fill_replay
from sb3buf.buffers.sb3 import bulk
from sb3buf.storage.field import take_slots

COLOUR = partial(Pixels, shape=(24, 28, 3))
SMALL = {"buffer_size": 300, "learning_starts": 999, "seed": 0, "device": "cpu"}


def like(stock, cls=CompressedReplayBuffer, n_envs=None, **options):
    size, envs = stock.buffer_size * stock.n_envs, n_envs or stock.n_envs
    return cls(size, stock.observation_space, stock.action_space, device="cpu", n_envs=envs, **options)


def rows_of(buffer):
    """Each transition as something that can be compared, with its done flag as learning sees it."""
    return [
        (
            *(np.asarray(getattr(buffer, it)[row, env]).tobytes() for it in ("observations", "next_observations")),
            buffer.actions[row, env].item(),
            buffer.rewards[row, env],
            buffer.dones[row, env] > buffer.timeouts[row, env],
        )
        for env in range(buffer.n_envs)
        for row in range(buffer.size())
    ]


def learnt(algorithm, venv, steps, policy="MlpPolicy", **options):
    """The buffer that stock SB3 fills, and a recording of the env as it is, without SB3's own wrappers."""
    recorder = sb3buf.VecRecorder(venv, 200)
    model = algorithm(policy, recorder, **SMALL, train_freq=1, **options).learn(steps * venv.num_envs)
    stock = copy.deepcopy(model.replay_buffer)
    model.learn(venv.num_envs, reset_num_timesteps=False)  # this records the observation that came next
    return stock, recorder.buffer


@pytest.mark.parametrize("cls", [CompressedReplayBuffer, NStepReplayBuffer])
def test_terminal_frames_time_limits_and_channels_are_as_stock_stores_them(cls):
    stock, recording = learnt(DQN, VecFrameStack(DummyVecEnv([COLOUR] * 3), 2), 60, n_steps=3)
    assert stock.obs_shape == (6, 24, 28) and recording.space["observation"].shape == (24, 28, 6)
    assert stock.timeouts.any() and (stock.dones > stock.timeouts).any()
    ours = like(stock, cls, n_steps=3, gamma=0.99)
    assert fill_replay(ours, recording) == 180
    assert_same_slots(ours, stock)
    for name in ("actions", "rewards", "dones", "timeouts"):
        assert_same(getattr(ours, name)[:59], getattr(stock, name)[:59], name)
    assert_same_samples(ours, stock, 2000)


@pytest.mark.parametrize("handle", [True, False])
def test_a_dict_space_with_and_without_time_limits(handle):
    kwargs = {"handle_timeout_termination": handle}
    venv = DummyVecEnv([partial(Pixels, shape=(36, 40, 3), keyed=True)] * 2)
    stock, recording = learnt(DQN, venv, 40, "MultiInputPolicy", replay_buffer_kwargs=kwargs)
    fill_replay(ours := like(stock, **kwargs), recording)
    assert_same_slots(ours, stock)
    assert_same_samples(ours, stock, 500)


def test_without_a_terminal_observation_the_steps_at_time_limits_are_left_out():
    class LikeProcgen(DummyVecEnv):
        def step_wait(self):
            *step, infos = super().step_wait()
            return *step, [{"TimeLimit.truncated": it["TimeLimit.truncated"]} for it in infos]

    stock, recording = learnt(DQN, LikeProcgen([Pixels] * 2), 40)
    ours = like(stock)
    fill_replay(ours, recording)
    wrong = {row for row in rows_of(stock) if row[3] in stock.rewards[stock.timeouts == 1]}  # with a reset's frame
    right = set(rows_of(stock)) - wrong
    assert wrong and not wrong & set(rows_of(ours))
    assert len(right & set(rows_of(ours))) >= len(right) - 2  # the last step may find no row


def test_actions_are_scaled_as_stock_scales_them():
    stock, recording = learnt(SAC, DummyVecEnv([lambda: gym.make("Pendulum-v1")]), 40)
    scaled, unscaled = like(stock), like(stock)
    fill_replay(scaled, recording), fill_replay(unscaled, recording, scale_actions=False)
    np.testing.assert_allclose(scaled.actions, stock.actions, atol=1e-6)
    assert_same(unscaled.actions[:40], recording[:40]["action"])
    assert np.abs(unscaled.actions).max() > 1.5


@pytest.mark.parametrize("envs", [1, 2, 7])
def test_another_number_of_envs_gets_the_same_transitions_and_no_return_runs_on(envs):
    stock, recording = learnt(DQN, DummyVecEnv([Pixels] * 3), 60)
    ours = like(stock, n_envs=envs, n_steps=2, gamma=0.5)
    before = np.zeros((envs, 1, 24, 28), np.uint8)
    ours.add(before, before, np.zeros(envs), np.zeros(envs), np.zeros(envs), [{}] * envs)
    added = fill_replay(ours, recording)
    assert 180 - envs < added == (ours.size() - 1) * envs
    assert len(set(rows_of(ours)) & set(rows_of(stock))) > 180 - envs
    # Rewards are all different, so they tell which transition came after which.
    runs_on = stock.dones[:59] == 0
    follower = dict(zip(stock.rewards[:59][runs_on], stock.rewards[1:60][runs_on], strict=True))
    for row, env in zip(*np.nonzero(ours.dones[: ours.size()] == 0), strict=True):
        assert (
            ours.rewards[row, env] in stock.rewards[59]
            or follower[ours.rewards[row, env]] == ours.rewards[row + 1, env]
        )
    assert (ours.dones[: ours.size()] == 0).sum() > 120


def test_a_vector_env_that_resets_on_the_next_step_gives_the_transitions_of_a_vec_env():
    makers = [partial(Pixels, longest=longest) for longest in (2, 9)]
    env, venv = sb3buf.VectorRecorder(SyncVectorEnv(makers), 100), DummyVecEnv(makers)
    venv.action_space = gym.spaces.Discrete(1)
    stock = ReplayBuffer(200, venv.observation_space, ACTIONS, "cpu", 2)
    for step in transitions(venv, 60):
        stock.add(*step)
    env.reset(seed=0)
    for _ in range(60):
        env.step(np.zeros(2, int))
    added = fill_replay(ours := like(stock), env.buffer)
    assert len(set(rows_of(ours)) & set(rows_of(stock))) == added >= env.buffer.fields["reward"].astype(bool).sum() - 3


def test_episodes_that_were_cut_short_lose_only_the_step_whose_outcome_is_unknown():
    numbers = np.arange(8.0)
    nest = {"obs": numbers[:, None], "action": np.zeros(8, int), "reward": numbers, "done": numbers % 5 == 2}
    part = TrajectoryBuffer.from_arrays({key: it[:5] for key, it in nest.items()}, env_axis=False)
    rest = TrajectoryBuffer.from_arrays({key: it[5:] for key, it in nest.items()}, env_axis=False)
    buffer = ReplayBuffer(7, box((1,), np.float32), ACTIONS, "cpu")
    assert fill_replay(buffer, TrajectoryBuffer.join([part, rest])) == 7
    assert buffer.observations.ravel().tolist() == buffer.rewards.ravel().tolist() == [0, 1, 2, 3, 5, 6, 7]
    assert buffer.next_observations.ravel().tolist() == [1, 2, 2, 4, 6, 7, 7]
    assert (buffer.dones + buffer.timeouts).ravel().tolist() == [0, 0, 1, 2, 0, 0, 1]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        (["observations", "next_observations", "actions", "rewards", "terminals", "timeouts"], None),
        (["obs", "next_obs", "action", "reward", "dones", "truncated"], None),
        (
            ["s", "s2", "a", "r", "over", "late"],
            ["observation", "next_observation", "action", "reward", "done", "truncated"],
        ),
    ],
)
def test_other_layouts_with_their_own_next_observations(fields, names):
    stock, _ = learnt(DQN, DummyVecEnv([COLOUR]), 50)
    ends = stock.dones - stock.timeouts * ("terminals" in fields)
    parts = stock.observations, stock.next_observations, stock.actions, stock.rewards, ends, stock.timeouts
    nest = {name: part[:50] for name, part in zip(fields, parts, strict=True)}
    recording = TrajectoryBuffer.from_arrays(nest, end_fields=fields[-2:])
    fill_replay(ours := like(stock), recording, names=names and dict(zip(names, fields, strict=True)))
    assert_same_slots(ours, stock)
    assert_same_samples(ours, stock, 500)
    channels_last = CompressedReplayBuffer(50, box((24, 28, 3)), ACTIONS)
    fill_replay(channels_last, recording, names=names and dict(zip(names, fields, strict=True)))
    assert_same(channels_last.observations[:], np.moveaxis(stock.observations[:50], 2, -1))


def counting(envs, steps):
    """A recording in which no episode ends, and each observation is one more than the last."""
    numbers = np.arange(steps)[:, None] + 100 * np.arange(envs)
    nest = {"obs": numbers[..., None].astype(np.float32), "action": 0 * numbers, "reward": numbers}
    return TrajectoryBuffer.from_arrays(nest)


@pytest.mark.parametrize(
    "make",
    [
        partial(ReplayBuffer, optimize_memory_usage=True),
        partial(NStepReplayBuffer, n_steps=3, gamma=0.9),
        partial(CompressedReplayBuffer, n_steps=3, gamma=0.9),
    ],
)
def test_a_buffer_that_reads_on_and_cannot_mark_a_cut_takes_only_episodes_that_end(make):
    buffer = make(50, box((1,), np.float32), ACTIONS, "cpu", handle_timeout_termination=False)
    with pytest.raises(ValueError, match="handle_timeout_termination=True"):
        fill_replay(buffer, counting(2, 6))
    assert not buffer.size()
    episode = {"obs": np.ones((4, 1)), "action": [1, 1, 1], "reward": [1, 1, 1], "terminated": True}
    ending = TrajectoryBuffer.from_episodes([episode])
    assert fill_replay(buffer, ending) + fill_replay(buffer, ending) == 6
    buffer.add(np.array([[50]]), np.array([[51]]), np.zeros(1), 0, False, [{}])
    with pytest.raises(ValueError, match="handle_timeout_termination=True"):
        fill_replay(buffer, ending)
    assert buffer.dones[:7, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]


def test_no_return_runs_on_from_where_filling_was_interrupted():
    class Interrupted(ReplayBuffer):
        def add(self, *step):
            if self.pos == 3:
                raise KeyboardInterrupt
            super().add(*step)

    buffer = Interrupted(50, box((1,), np.float32), ACTIONS, "cpu")
    with pytest.raises(KeyboardInterrupt):
        fill_replay(buffer, counting(1, 9))
    assert buffer.dones[:3, 0].tolist() == buffer.timeouts[:3, 0].tolist() == [0, 0, 1]


def played(steps, keyed=False):
    """Arguments of ``add`` for two envs, as arrays of steps, and a recording of them. The last step ends episodes."""
    random = np.random.default_rng(0)
    nest = {name: random.normal(size=(steps, 2, 3)).astype(np.float32) for name in ("obs", "action")}
    nest["next_obs"] = np.roll(nest["obs"], -1, axis=0)
    nest["reward"] = random.normal(size=(steps, 2))
    nest["terminated"], nest["truncated"] = np.moveaxis(random.integers(4, size=(steps, 2, 1)) == [0, 1], -1, 0)
    nest["terminated"][-1], nest["truncated"][-1] = True, False
    nest["next_obs"][nest["terminated"] | nest["truncated"]] += 1
    if keyed:
        nest |= {name: {"x": nest[name], "n": (nest[name][..., 0] > 0).astype(int)} for name in ("obs", "next_obs")}
    return nest, TrajectoryBuffer.from_arrays(nest)


def add_each(buffer, nest):
    for step, truncated in enumerate(nest["truncated"]):
        pair = [nest["obs"], nest["next_obs"]]
        pair = [{key: it[key][step] for key in it} if isinstance(it, dict) else it[step] for it in pair]
        infos = [{"TimeLimit.truncated": it} for it in truncated]
        buffer.add(*pair, nest["action"][step], nest["reward"][step], nest["terminated"][step] | truncated, infos)


def assert_same_arrays(ours, stock):
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos", "full"):
        assert_same(getattr(ours, name, None), getattr(stock, name, None), name)


VECTOR = box((3,), np.float32)


@pytest.mark.parametrize("handle", [True, False])
@pytest.mark.parametrize("cls", [CompressedReplayBuffer, sb3buf.CompressedDictReplayBuffer, NStepReplayBuffer, None])
def test_rows_that_are_written_together_are_what_adds_would_leave(cls, handle, monkeypatch):
    monkeypatch.setattr("sb3buf.storage.inputs._PIECE_BYTES", 2000)  # which is more rows than the buffer has
    keyed = cls in (sb3buf.CompressedDictReplayBuffer, None)
    space = gym.spaces.Dict(x=VECTOR, n=gym.spaces.Discrete(2)) if keyed else VECTOR
    stock = (DictReplayBuffer if keyed else ReplayBuffer)(16, space, VECTOR, "cpu", 2, False, handle)
    options = {"n_steps": 1} if cls else {}
    ours = like(stock, cls or DictReplayBuffer, handle_timeout_termination=handle, **options)
    for buffer in (ours, stock):
        buffer.rewards = buffer.rewards.astype(np.float16)
    for steps in (1, 4, 3, 5, 50):  # the third ends at the last row
        nest, recording = played(steps, keyed)
        add_each(stock, nest)
        with mock.patch.object(bulk, "_add_step", wraps=bulk._add_step) as add:
            assert fill_replay(ours, recording) == 2 * steps
        assert add.call_count < 5
        assert_same_arrays(ours, stock)


def overlap(buffer):
    both = np.zeros((9, 2, 3), np.float32)
    buffer.observations, buffer.next_observations = both[:-1], both[1:]


def double_rewards(buffer):
    add = buffer.add
    buffer.add = lambda obs, next_obs, action, reward, *rest: add(obs, next_obs, action, 2 * reward, *rest)


ODDITIES = {
    "overlapping": overlap,
    "own add": double_rewards,
    "optimized": lambda it: setattr(it, "optimize_memory_usage", True),
    "integer rewards": lambda it: setattr(it, "rewards", it.rewards.astype(np.int8)),
    "read-only": lambda it: it.dones.setflags(write=False),
    "too few rows": lambda it: setattr(it, "buffer_size", 11),
}


@pytest.mark.parametrize("cls", [CompressedReplayBuffer, ReplayBuffer])
@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_buffer_takes_or_refuses_what_its_add_does(cls, oddity):
    nest, recording = played(13)
    nest["reward"][0] = recording.fields["reward"][0] = 1  # so only a later step does not fit an integer
    nest["terminated"] |= nest["truncated"]
    recording.fields["terminated"][:] = nest["terminated"]
    buffers, errors = [], []
    for fill in (partial(fill_replay, recording=recording), partial(add_each, nest=nest)):
        buffers.append(cls(16, VECTOR, VECTOR, "cpu", 2, handle_timeout_termination=False))
        ODDITIES[oddity](buffers[-1])
        try:
            fill(buffers[-1])
        except (ValueError, IndexError) as error:
            errors.append(str(error))
    assert errors[:1] == errors[1:]
    assert_same_arrays(*buffers)


def test_our_add_clears_a_time_limit_though_it_handles_none():
    buffer = CompressedReplayBuffer(16, VECTOR, VECTOR, "cpu", 2, handle_timeout_termination=False)
    buffer.timeouts[:] = 1  # as end_episodes leaves some
    fill_replay(buffer, played(8)[1])
    assert not buffer.timeouts.any()


def test_each_step_is_held_to_an_elem_type():
    buffer = CompressedReplayBuffer(9, box((1,), np.float32), ACTIONS, "cpu", dtypes={"elem_type": np.uint8})
    with pytest.raises(ValueError, match="256"):
        fill_replay(buffer, counting(1, 300))


def test_ctrl_c_among_rows_that_are_written_together_leaves_whole_steps():
    class Interrupted(ReplayBuffer):
        def __setattr__(self, name, value):
            if name == "full" and value and not vars(self).get("was_interrupted"):
                self.was_interrupted = True
                raise KeyboardInterrupt
            super().__setattr__(name, value)

    nest, recording = played(13)
    ours, stock = Interrupted(16, VECTOR, VECTOR, "cpu", 2), ReplayBuffer(16, VECTOR, VECTOR, "cpu", 2)
    with pytest.raises(KeyboardInterrupt):
        fill_replay(ours, recording)
    add_each(stock, nest)
    assert_same_arrays(ours, stock)


def test_terminal_steps_under_an_unknown_name_are_not_silently_taken_for_cuts():
    steps = np.arange(6)
    nest = {
        "obs": steps[:, None] * 1.0,
        "action": 0 * steps,
        "reward": steps,
        "lost": steps == 1,
        "timeout": steps == 3,
    }
    recording = TrajectoryBuffer.from_arrays(nest, env_axis=False, end_fields=["lost", "timeout"])
    buffer = ReplayBuffer(9, box((1,), np.float32), ACTIONS, "cpu")
    with pytest.raises(ValueError, match="no field that says why an episode ended"):
        fill_replay(buffer, recording)
    assert fill_replay(buffer, recording, names={"terminated": None}) == 3
    assert fill_replay(buffer, recording, names={"terminated": "lost"}) == 4


def test_her_gets_whole_episodes():
    venv = DummyVecEnv([Reach] * 2)
    recorder = sb3buf.VecRecorder(venv, 100)
    stock = HerReplayBuffer(200, venv.observation_space, ACTIONS, venv, "cpu", 2)
    for step in list(transitions(recorder, 41))[:40]:
        stock.add(*step)
    with pytest.warns(UserWarning, match="last trajectory"):
        stock.truncate_last_trajectory()
    fill_replay(ours := like(stock, sb3buf.CompressedHerReplayBuffer, env=venv), recorder.buffer)
    assert_same_samples(ours, stock, 500)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("cls", [HerReplayBuffer, sb3buf.CompressedHerReplayBuffer])
def test_an_episode_that_her_was_playing_ends_before_the_recording_begins(cls):
    venv = DummyVecEnv([Reach])
    recorder = sb3buf.VecRecorder(venv, 100)
    buffer = cls(200, venv.observation_space, ACTIONS, env=venv, device="cpu")
    played = list(transitions(recorder, 20))
    buffer.add(*played[0])
    assert not buffer.dones[0]
    fill_replay(buffer, recorder.buffer)
    assert buffer.dones[0] == buffer.timeouts[0] == buffer.ep_length[0] == buffer.ep_start[1] == 1


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ({"obs": np.full((4, 5, 6), 0.5)}, {}, "observation holds 0.5, which uint8 would turn into 0"),
        ({"obs": np.zeros((4, 6, 6), np.uint8)}, {}, r"has shape \(6, 6\), but the buffer's has \(5, 6\)"),
        ({"obs": {"eye": np.zeros((4, 5, 6), np.uint8)}}, {}, r"needs one array.*has the keys \['eye'\]"),
        ({"action": np.zeros((4, 2), int)}, {}, r"action has shape \(2,\)"),
        ({"action": np.array([0, 1, 2, 2.5])}, {}, "action holds 2.5"),
        ({"reward": np.array([0, 1, 2, np.nan])}, {}, "reward holds nan"),
        ({}, {"reward": "score"}, r"none of \['score'\]"),
        ({}, {"prize": "reward"}, r"not \['prize'\]"),
        ({}, {"reward": "done"}, "no field that says why an episode ended"),
    ],
)
def test_a_recording_that_does_not_suit_adds_nothing(change, names, message):
    nest = {"obs": np.zeros((4, 5, 6), np.uint8), "action": np.zeros(4, int), "reward": np.ones(4), "done": np.ones(4)}
    buffer = CompressedReplayBuffer(9, box((5, 6)), ACTIONS)
    with pytest.raises(ValueError, match=message):
        fill_replay(buffer, TrajectoryBuffer.from_arrays(nest | change, env_axis=False), names=names)
    assert not buffer.size()


MISFITS = [  # a space, a value that it holds, and one that it does not
    (gym.spaces.Discrete(3), 2.0, 3),
    (gym.spaces.Discrete(3, start=1), 3, 0),
    (gym.spaces.MultiDiscrete([2, 5]), [1, 4], [2, 4]),
    (gym.spaces.MultiBinary(2), [True, False], [2, 0]),
    (gym.spaces.Box(-1, 1, (2,)), [-1.0, 0.5], [255, 0]),
    (gym.spaces.Box(-1, 1, (2,)), [1, 1], [np.nan, 0]),
    (gym.spaces.Box(-1, 1, (1, 2, 2)), np.ones((2, 2)), np.full((2, 2), 1.5)),
    (gym.spaces.Box(0, 9, (2, 2, 1), np.uint8), np.full((2, 2), 9.0), np.full((2, 2), 10)),
    (gym.spaces.Box(0, 255, (2, 2), np.uint8), np.full((1, 2, 2), 255), np.full((1, 2, 2), -1)),
]


@pytest.mark.parametrize("field", ["obs", "next_obs", "action"])
@pytest.mark.parametrize(("space", "fitting", "misfit"), MISFITS)
def test_a_value_is_stored_as_it_is_or_nothing_is_added(field, space, fitting, misfit, monkeypatch):
    monkeypatch.setattr("sb3buf.storage.inputs._PIECE_BYTES", 1)  # so the misfit comes in the last of several pieces
    nest = dict.fromkeys(["obs", "next_obs", "action"], np.array([fitting] * 3)) | {"reward": np.ones(3)}
    buffer = ReplayBuffer(9, space, space, "cpu")
    with pytest.raises(ValueError, match=r"the recording's \w+ holds"):
        odd = TrajectoryBuffer.from_arrays(nest | {field: np.array([fitting, fitting, misfit])}, env_axis=False)
        fill_replay(buffer, odd)
    assert not buffer.size()
    assert fill_replay(buffer, TrajectoryBuffer.from_arrays(nest, env_axis=False), scale_actions=False) == 3
    for stored in (buffer.observations, buffer.next_observations, buffer.actions):
        assert np.array_equal(stored[:3].ravel(), nest["obs"].ravel())


@pytest.mark.parametrize("shape", [(1,), (1, 1)])  # the second is that of stacked readings
def test_a_sensor_may_overshoot_its_bounds_but_an_action_may_not(shape):
    space = gym.spaces.Box(0, 1, shape)
    nest = {"obs": np.full((3, 1), 1.5), "action": np.full((3, 1), -0.5), "reward": np.ones(3)}
    recording = TrajectoryBuffer.from_arrays(nest, env_axis=False)
    buffer = ReplayBuffer(9, space, space, "cpu")
    with pytest.raises(ValueError, match=r"action holds -0\.5"):
        fill_replay(buffer, recording)
    assert fill_replay(buffer, recording, scale_actions=False) == 2
    assert buffer.observations[:2].ravel().tolist() == [1.5, 1.5]


def test_images_of_bytes_are_decoded_only_to_be_added_since_any_byte_fits():
    frames = np.random.default_rng(0).integers(256, size=(9, 1, 24, 28), dtype=np.uint8)
    nest = {"obs": frames, "action": np.zeros(9, int), "reward": np.ones(9)}
    recording = TrajectoryBuffer.from_arrays(nest, env_axis=False)
    with mock.patch("sb3buf.buffers.transitions.take_slots", wraps=take_slots) as take:
        assert fill_replay(ReplayBuffer(9, box((1, 24, 28)), ACTIONS, "cpu"), recording) == 8
    decoded = [len(call.args[1]) for call in take.call_args_list if call.args[0] is recording.fields["obs"]]
    assert sum(decoded) == 2 * 8  # as obs, and as next_obs


def test_actions_that_sb3_has_rounded_beyond_their_bounds_are_taken():
    random = np.random.default_rng(0)
    space = gym.spaces.Box(-random.random(20, np.float32), random.random(20, np.float32))
    game = gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: action[:1], space)
    model = SAC("MlpPolicy", game, buffer_size=9, device="cpu")
    actions = model.policy.unscale_action(np.ones((3, 20), np.float32))
    assert (actions > space.high).any()
    nest = {"obs": np.zeros((3, 3)), "action": actions, "reward": np.ones(3)}
    assert fill_replay(model.replay_buffer, TrajectoryBuffer.from_arrays(nest, env_axis=False)) == 2
    np.testing.assert_allclose(model.replay_buffer.actions[:2], 1, atol=1e-6)


def test_her_gets_no_terminal_step_whose_achieved_goal_is_unknown():
    venv = DummyVecEnv([Reach])
    recorder = sb3buf.VecRecorder(venv, 100)
    list(transitions(recorder, 40))
    steps = recorder.buffer[:]
    del steps["terminal_observation"]
    steps["terminated"] = steps["terminated"] | steps.pop("truncated")
    buffer = HerReplayBuffer(200, venv.observation_space, ACTIONS, venv, "cpu")
    assert fill_replay(buffer, TrajectoryBuffer.from_arrays(steps)) == np.count_nonzero(~steps["terminated"][:-1]) < 39


STOCK = {
    "plain": (Pixels, ReplayBuffer),
    "n-step": (Pixels, partial(NStepReplayBuffer, n_steps=3, gamma=0.9)),
    "dict": (partial(Pixels, keyed=True), DictReplayBuffer),
    "her": (Reach, partial(HerReplayBuffer, copy_info_dict=True)),
}


def stock_of(kind, rows, steps):
    venv = DummyVecEnv([STOCK[kind][0]] * 2)
    env = {"env": venv} if kind == "her" else {}
    buffer = STOCK[kind][1](2 * rows, venv.observation_space, ACTIONS, device="cpu", n_envs=2, **env)
    played = list(transitions(venv, 90))
    for step in played[steps]:
        buffer.add(*step)
    return buffer, played


@pytest.mark.parametrize("kind", STOCK)
def test_a_stock_buffer_is_copied_and_left_alone(kind):
    stock, _ = stock_of(kind, 30, slice(47))
    before = pickle.dumps(stock)
    ours = sb3buf.compress(stock, compression_method="zstd")
    assert isinstance(ours, CompressedReplayBuffer) and "zstd" in ours.memory_report().codec
    assert pickle.dumps(stock) == before
    assert_same_samples(ours, stock, 200)


@pytest.mark.parametrize(("added", "rows", "kept"), [(47, 12, 12), (47, 30, 30), (47, 50, 30), (20, 25, 20), (0, 9, 0)])
@pytest.mark.parametrize("kind", STOCK)
def test_a_resized_buffer_is_one_that_was_given_the_newest_transitions(kind, added, rows, kept):
    old, played = stock_of(kind, 30, slice(added))
    ours = sb3buf.compress(sb3buf.compress(old) if rows % 10 else old, buffer_size=2 * rows)
    stock, _ = stock_of(kind, rows, slice(added - kept, added))
    for env in range(2 if kind == "her" and kept < added else 0):
        if not played[added - kept - 1][4][env]:  # the first episode has lost its start, so HER never draws it
            stock.ep_length[: stock.ep_length[0, env], env] = 0
    assert_same_slots(ours, stock)
    for step in played[added : added + 40]:
        ours.add(*step), stock.add(*step)
        if kind != "her" or stock.ep_length.any():
            assert_same_samples(ours, stock, 50)


def test_resizing_drops_the_row_that_an_optimized_buffer_has_half_overwritten():
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    old = ReplayBuffer(5, box((1,)), ACTIONS, **options)
    for time in range(8):
        old.add(np.array([[time]]), np.array([[time + 1]]), np.zeros(1), time, False, [{}])
    new = sb3buf.compress(old, buffer_size=9)
    assert new.size() == 4 and new.observations[:4].ravel().tolist() == new.rewards[:4].ravel().tolist() == [4, 5, 6, 7]
    assert new.next_observations[:4].ravel().tolist() == [5, 6, 7, 8]


def test_resizing_keeps_each_transition_with_its_priority():
    old = sb3buf.compress(stock_of("plain", 30, slice(47))[0], alpha=0.5)
    old.update_priorities(np.arange(60), old.rewards.ravel())
    new = sb3buf.compress(old, buffer_size=40)
    assert new.alpha == 0.5 and new.priorities.tolist() == new.rewards.ravel().tolist()


def test_a_model_keeps_its_new_size(tmp_path):
    model = DQN("MlpPolicy", Pixels(), **SMALL).learn(40)
    newest = model.replay_buffer.observations[15:40]
    assert_same(sb3buf.compress(model, buffer_size=25).replay_buffer.observations[:], newest)
    model.save(tmp_path / "model")
    assert DQN.load(tmp_path / "model").replay_buffer.buffer_size == 25
    with pytest.raises(ValueError, match="positive integer"):
        sb3buf.compress(model, buffer_size=0)
    with pytest.raises(ValueError, match="n_steps"):
        sb3buf.compress(PPO("MlpPolicy", Pixels()), buffer_size=25)
