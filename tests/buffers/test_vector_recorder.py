"""Recording Gymnasium's vector envs. The oracle is each env played alone, with the same seed and actions."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from oracle import assert_same
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from torch.utils.data import default_convert
from toys import Pixels

import sb3buf
from sb3buf.buffers.nests import flatten

HAS_MODES = hasattr(gym.vector, "AutoresetMode")  # from Gymnasium 1.1
MODES = ["NextStep", "SameStep", "Disabled"] if HAS_MODES else ["NextStep"]
LONGEST = 1, 4, 30  # so that the envs spend very different shares of their steps on resets


def vector(mode, keyed=False, kind=SyncVectorEnv):
    makers = [partial(Pixels, keyed=keyed, longest=longest) for longest in LONGEST]
    return kind(makers, copy=False, **({"autoreset_mode": mode} if HAS_MODES else {}))


def act(obs):
    """The same for the same observation, so that it does not matter which steps were resets."""
    image = obs["image"] if isinstance(obs, dict) else obs
    return image.sum(axis=(-3, -2, -1), dtype=np.int64) % 5


def record(env, mode, steps, seed=7):
    obs, _ = env.reset(seed=seed)
    for _ in range(steps):
        obs, _, terminated, truncated, _ = env.step(act(obs))
        if mode == "Disabled" and (terminated | truncated).any():
            obs, _ = env.reset(options={"reset_mask": terminated | truncated})
    return env.buffer


def alone(env, seed, calls, resets_take_a_call):
    """The episodes of one env, each as arrays by key."""
    episodes, (obs, _) = [[]], env.reset(seed=seed)
    while calls > 0:
        following, reward, terminated, truncated, _ = env.step(act(obs))
        ended = terminated or truncated
        final = {key: it * ended for key, it in following.items()} if env.keyed else following * ended
        step = {"observation": obs, "action": act(obs), "reward": reward, "terminated": terminated}
        episodes[-1].append(flatten(step | {"truncated": truncated, "terminal_observation": final}))
        obs, calls = env.reset()[0] if ended else following, calls - 1 - (ended and resets_take_a_call)
        episodes += [[]] * ended
    return [{key: np.stack([step[key] for step in steps]) for key in steps[0]} for steps in episodes if steps]


def assert_holds(buffer, expected, whole_only=False):
    def order(episode):
        return episode["reward"].tolist()

    def plain(episode):  # adding 0 drops the sign that a product gave to some zeros
        return {key: array + np.zeros((), array.dtype) for key, array in episode.items()}

    found = sorted((plain(flatten(it)) for it in buffer.episodes(whole_only)), key=order)
    assert_same(found, sorted(map(plain, expected), key=order))


def played_alone(mode, steps, keyed=False, seed=7):
    envs = [Pixels(keyed=keyed, longest=longest) for longest in LONGEST]
    return [it for at, env in enumerate(envs) for it in alone(env, seed + at, steps, mode == "NextStep")]


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_every_autoreset_mode_records_what_each_env_does_alone(mode, keyed):
    env = sb3buf.VectorRecorder(vector(mode, keyed), 100)
    vector(MODES[MODES.index(mode) - 1])  # this overwrites the metadata that they share
    assert_holds(record(env, mode, 61), played_alone(mode, 61, keyed))


@pytest.mark.parametrize("mode", MODES)
def test_envs_in_processes_and_infos_in_a_list(mode):
    env = sb3buf.VectorRecorder(DictInfoToList(vector(mode, kind=AsyncVectorEnv)), 100)
    try:
        assert_holds(record(env, mode, 30), played_alone(mode, 30))
    finally:
        env.close()


@pytest.mark.parametrize("mode", MODES)
def test_a_reset_ends_the_running_episodes_and_a_loaded_recording_goes_on(mode):
    first = record(sb3buf.VectorRecorder(vector(mode), 100), mode, 21)
    env = sb3buf.VectorRecorder(vector(mode), pickle.loads(pickle.dumps(first)))
    record(env, mode, 13, seed=20)
    expected = played_alone(mode, 21) + played_alone(mode, 13, seed=20) + played_alone(mode, 9, seed=30)
    assert_holds(record(env, mode, 9, seed=30), expected)
    whole = [episode for episode in expected if episode["terminated"][-1] or episode["truncated"][-1]]
    assert len(whole) < len(expected)
    assert_holds(sb3buf.TrajectoryBuffer.join([env.buffer]), whole, whole_only=True)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_MODES, reason="ALE's vector env needs Gymnasium 1.1")
def test_the_vector_env_of_ale_records_the_same_in_both_its_modes():
    from ale_py.vector_env import AtariVectorEnv

    episodes = []
    for mode in MODES[:2]:
        game = AtariVectorEnv("breakout", 2, max_num_frames_per_episode=120, noop_max=0, autoreset_mode=mode)
        env = sb3buf.VectorRecorder(game, 100)
        env.reset(seed=0)
        for _ in range(70):
            env.step(np.ones(2, np.int64))
        episodes.append([env.buffer.episode(at, whole_only=True) for at in range(4)])
    assert_same(*episodes)
    for episode in episodes[0]:
        assert episode["truncated"][-1]
        assert_same(episode["terminal_observation"][-1, :-1], episode["observation"][-1, 1:])


def test_a_step_in_which_every_env_resets_adds_nothing():
    env = sb3buf.VectorRecorder(SyncVectorEnv([Pixels]), 100)
    assert_holds(record(env, "NextStep", 40), alone(Pixels(), 7, 40, True))


def test_an_action_is_recorded_as_it_was_given_though_the_env_changes_it():
    class Clips(gym.vector.VectorWrapper):
        def step(self, actions):
            return self.env.step(np.minimum(actions, 1, out=actions))

    env = sb3buf.VectorRecorder(Clips(vector("NextStep")), 9)
    env.reset(seed=0)
    env.step(np.array([4, 0, 3]))
    assert env.buffer[0]["action"].tolist() == [4, 0, 3]


def test_the_first_reset_ends_no_episode():
    env = sb3buf.VectorRecorder(vector("NextStep"), 9)
    env.reset(seed=0)
    assert env.buffer.memory_report().keys["terminal_observation"].uncompressed == 0


def test_a_recording_goes_on_only_with_its_own_options_envs_and_spaces():
    buffer = sb3buf.VectorRecorder(vector("NextStep"), 9).buffer
    for env, options in [
        (vector("NextStep"), {"compression_method": "zstd"}),
        (SyncVectorEnv([Pixels]), {}),
        (vector("NextStep", keyed=True), {}),
    ]:
        with pytest.raises(ValueError, match="to go on with a buffer"):
            sb3buf.VectorRecorder(env, buffer, **options)


def test_an_assigned_recording_is_checked_and_begins_with_no_whole_episode():
    game = gym.make("Pendulum-v1", max_episode_steps=4)
    env = sb3buf.VecRecorder(DummyVecEnv([lambda: game]), 20)
    env.reset()
    env.step(np.zeros((1, 1)))
    with pytest.raises(ValueError, match="to go on with a buffer"):
        env.buffer = sb3buf.TrajectoryBuffer(env.buffer.space, 2)
    with pytest.raises(TypeError, match="must be a TrajectoryBuffer"):
        env.buffer = 20
    env.buffer = sb3buf.TrajectoryBuffer(env.buffer.space)
    for _ in range(8):
        env.step(np.zeros((1, 1)))
    assert VecMonitor(env).buffer is env.buffer
    assert [len(episode["reward"]) for episode in env.buffer.episodes()] == [3, 4, 1]
    assert [len(episode["reward"]) for episode in env.buffer.episodes(whole_only=True)] == [4]


class Counter(gym.Env):
    """It is rewarded, and terminated, at every step from the third on. Its keys are named like marks of episodes."""

    observation_space = gym.spaces.Dict({name: gym.spaces.Discrete(9) for name in ("first", "done", "episode_id")})
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return dict.fromkeys(self.observation_space, 0), {}

    def step(self, action):
        self.count += 1
        return dict.fromkeys(self.observation_space, self.count), self.count >= 3, self.count >= 3, False, {}


def test_only_the_env_ends_an_episode_and_play_beyond_the_end_is_kept_but_is_no_whole_episode():
    env = sb3buf.EnvRecorder(Counter(), 20)
    env.reset()
    for _ in range(5):
        env.step(0)
    assert [episode["observation"]["first"].tolist() for episode in env.buffer.episodes()] == [[0, 1, 2], [3], [4]]
    assert env.buffer.count_episodes(whole_only=True) == 1


def test_the_reset_of_an_autoreset_wrapper_is_left_out_although_it_has_a_reward():
    game = gym.wrappers.Autoreset(Counter())
    env = sb3buf.EnvRecorder(gym.wrappers.TransformReward(game, lambda reward: reward - 1), 20)
    env.reset()
    for _ in range(8):
        env.step(0)
    assert env.buffer[:, 0]["observation"]["first"].tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize("off", ["norm_obs", "norm_reward"])
def test_a_recorder_goes_inside_vec_normalize(off):
    venv = DummyVecEnv([lambda: gym.make("CartPole-v1")])
    with pytest.raises(ValueError, match=r"VecNormalize\(VecRecorder"):
        sb3buf.VecRecorder(VecMonitor(VecNormalize(venv, **{off: False})), 9)
    env = VecNormalize(sb3buf.VecRecorder(venv, 9), **{off: False})
    env.reset()
    first = env.get_original_obs()
    env.step(np.zeros(1, int))
    assert np.array_equal(env.buffer[0]["observation"], first) and env.buffer[0]["reward"] == 1


@pytest.mark.parametrize(("final", "message"), [(0.5, "would turn into 0"), (np.ones(2), r"has shape \(2,\)")])
def test_a_final_observation_is_checked_like_any_other(final, message):
    class Odd(Counter):
        def step(self, action):
            return dict.fromkeys(self.observation_space, final), 0.0, True, False, {}

    env = sb3buf.EnvRecorder(Odd(), 20)
    env.reset()
    with pytest.raises(ValueError, match=f"final observation.*{message}"):
        env.step(0)


def test_an_env_that_cannot_be_recorded_is_told_the_way_out():
    game = Counter()
    game.observation_space = gym.spaces.Dict(**Counter.observation_space, mission=gym.spaces.Text(8))
    with pytest.raises(ValueError, match=r"mission.*FilterObservation"):
        sb3buf.EnvRecorder(game, 9)
    env = sb3buf.EnvRecorder(gym.wrappers.FilterObservation(game, ["first"]), 9)
    env.reset()
    env.step(0)
    assert env.buffer[0, 0]["observation"] == {"first": 0}
    with pytest.raises(TypeError, match=r"single_observation_space.*VecRecorder"):
        sb3buf.VectorRecorder(gym.vector.VectorEnv(), 9)


def test_each_recorder_names_the_other():
    with pytest.raises(TypeError, match="use VectorRecorder"):
        sb3buf.VecRecorder(vector("NextStep"), 10)
    with pytest.raises(TypeError, match="use VecRecorder"):
        sb3buf.VectorRecorder(DummyVecEnv([Pixels]), 10)
    with pytest.raises(RuntimeError, match="call reset"):
        sb3buf.VectorRecorder(vector("NextStep"), 10).step(np.zeros(3, int))


@pytest.mark.parametrize("mode", MODES)
def test_estimate_takes_a_vector_env(mode):
    makers = [partial(Pixels, noisy=True, longest=99)] * 2
    theirs = sb3buf.estimate(DummyVecEnv(makers), 50_000, transitions=600)
    env = SyncVectorEnv(makers, **({"autoreset_mode": mode} if HAS_MODES else {}))
    ours = sb3buf.estimate(env, 50_000, transitions=600)
    assert ours.uncompressed == theirs.uncompressed == 50_000 * 2 * 24 * 28
    assert ours.expected == pytest.approx(theirs.expected, rel=0.15 if mode == "NextStep" else 0.01)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("autoresets", [False, True])
def test_a_lone_env_needs_no_vector_wrapper(keyed, autoresets):
    env = Pixels(keyed=keyed, longest=4)
    env = sb3buf.EnvRecorder(gym.wrappers.Autoreset(env) if autoresets else env, 100)
    with pytest.raises(RuntimeError, match="call reset"):
        env.step(0)
    for seed, steps in [(7, 22), (8, 9)]:
        obs, _ = env.reset(seed=seed)
        for _ in range(steps):
            obs, _, terminated, truncated, _ = env.step(act(obs))
            obs = env.reset()[0] if (terminated or truncated) and not autoresets else obs
    lone = partial(Pixels, keyed=keyed, longest=4)
    assert_holds(env.buffer, alone(lone(), 7, 22, autoresets) + alone(lone(), 8, 9, autoresets))
    with pytest.raises(TypeError, match="use EnvRecorder"):
        sb3buf.VectorRecorder(Pixels(), 10)
    with pytest.raises(TypeError, match="use VectorRecorder"):
        sb3buf.EnvRecorder(vector("NextStep"), 10)


class Unnamed(gym.vector.VectorEnv):
    """As ManiSkill's: it names no mode, resets in the ending step, and gives tensors, with every env's as final."""

    def __init__(self, keyed=False, final="final_observation", **metadata):
        self.envs, self.final, self.metadata = vector("Disabled", keyed), final, metadata
        self.num_envs, self.single_action_space = self.envs.num_envs, self.envs.single_action_space
        self.single_observation_space = self.envs.single_observation_space

    def reset(self, *, seed=None, options=None):
        return self.envs.reset(seed=seed)

    def step(self, actions):
        obs, *outcome, _ = self.envs.step(actions)
        infos = {}
        if (ended := outcome[1] | outcome[2]).any():
            infos[self.final] = default_convert(copy.deepcopy(obs))
            obs, _ = self.envs.reset(options={"reset_mask": ended})
        return obs, *map(default_convert, outcome), infos


@pytest.mark.skipif(not HAS_MODES, reason="it is built on the mode that Gymnasium 1.1 calls Disabled")
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_env_that_names_no_mode_is_read_by_its_info_or_refused():
    for keyed in (False, True):
        env = sb3buf.VectorRecorder(Unnamed(keyed), 100)
        assert_holds(record(env, "SameStep", 30), played_alone("SameStep", 30, keyed))
    with pytest.raises(ValueError, match="names no autoreset mode"):
        record(sb3buf.VectorRecorder(Unnamed(final="other"), 100), "SameStep", 5)
    with pytest.raises(ValueError, match=r"has a final observation\. Set env\.unwrapped\.autoreset_mode"):
        record(sb3buf.VectorRecorder(Unnamed(autoreset_mode="NextStep"), 100), "SameStep", 5)
    told = Unnamed(autoreset_mode="NextStep")
    told.autoreset_mode = "SameStep"
    assert_holds(record(sb3buf.VectorRecorder(told, 100), "SameStep", 30), played_alone("SameStep", 30))
    with pytest.raises(ValueError, match="has no 'final_obs'"):
        record(sb3buf.VectorRecorder(Unnamed(final="other", autoreset_mode="SameStep"), 100), "SameStep", 5)
