"""RayVecEnv and RLlib's DQN, on one two-node cluster."""

import pickle
import re
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain, repeat
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import torch
from distributed_games import Blocks, Faulty, Filming, Tunable, assert_same
from ray.cluster_utils import Cluster
from ray_support import assert_ended, assert_on_loopback, ray_folder, started_by
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import sb3buf
from sb3buf.distributed import RayVecEnv, _actor, _handle, ray_env
from sb3buf.distributed._local_ray import loopback_settings
from sb3buf.envs import DoomEnv

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # A node's exit hook would outlive it. Python 3.14 frees such hooks in a forked child, where freeing a node crashes.
    with ray_folder() as folder, loopback_settings(), mock.patch("ray._private.node.Node._register_shutdown_hooks"):
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False)
            cluster.add_node(num_cpus=1)
            ray.init(address=cluster.address, log_to_driver=False)
            yield cluster
            processes = started_by(folder)
            assert_on_loopback(processes)
        finally:
            ray.shutdown()
            cluster.shutdown()
        assert_ended(processes)


def kill(pid):
    """End one of our own actors, as a crash would."""
    process = psutil.Process(pid)
    process.kill()
    assert_ended([process])


def assert_same_steps(ours, stock, steps):
    for env in (ours, stock):
        env.seed(5)
        env.set_options({"level": 2})
        env.action_space.seed(0)
    assert_same(ours.reset(), stock.reset())
    endings = set()
    for _ in range(steps):
        actions = np.array([stock.action_space.sample() for _ in range(stock.num_envs)])
        assert_same(ours.reset_infos, stock.reset_infos)
        result = stock.step(actions)
        assert_same(ours.step(actions), result)
        endings |= {info["TimeLimit.truncated"] for info in result[3] if "terminal_observation" in info}
    return endings


def ppo(env, **options):
    return PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=1, device="cpu", **options)


@pytest.fixture(scope="module")
def shared(cluster):
    with closing(RayVecEnv([lambda: gym.wrappers.OrderEnforcing(Blocks("float"))] * 5)) as env:
        yield env


def test_steps_equal_dummy_vec_envs(shared):
    assert assert_same_steps(shared, DummyVecEnv([partial(Blocks, "float")] * 5), 40) == {True, False}


def test_actors_hold_several_envs_on_both_nodes(shared):
    pids = shared.env_method("pid")
    assert pids == [pids[0]] * 3 + [pids[3]] * 2
    assert psutil.Process(pids[0]).ppid() != psutil.Process(pids[3]).ppid()  # each node has its own raylet


def test_ppo_ends_on_the_same_weights(shared):
    ours = ppo(shared, rollout_buffer_class=sb3buf.CompressedRolloutBuffer).learn(160)
    stock = ppo(DummyVecEnv([partial(Blocks, "float")] * 5)).learn(160)
    for one, other in zip(ours.policy.parameters(), stock.policy.parameters(), strict=True):
        assert torch.equal(one, other)


def test_attributes_methods_and_images(shared):
    shared.reset()
    shared.set_attr("label", "x", [4, 0])
    shared.set_attr("label", "y", 3)
    assert shared.get_attr("label", [3, -1, 0, 3]) == ["y", "x", "x", "y"]
    assert shared.has_attr("bonus") and not shared.has_attr("label")
    assert shared.env_is_wrapped(gym.wrappers.OrderEnforcing, 1) == [True]
    assert shared.env_is_wrapped(gym.wrappers.TimeLimit, 1) == [False]
    observations = shared.reset()
    assert_same(np.stack(shared.get_images()) / np.float32(255), observations)
    with pytest.raises(IndexError, match="5 envs"):
        shared.get_attr("bonus", 5)
    with pytest.raises(ValueError, match="5 envs, but 2 actions"):
        shared.step(np.zeros(2, int))


@pytest.mark.parametrize("kind", ["dict", "tuple"])
def test_structured_observations(kind):
    env_fns = [partial(Blocks, kind)] * 2
    with closing(RayVecEnv(env_fns, 2)) as env:
        assert assert_same_steps(env, DummyVecEnv(env_fns), 30)
    assert ray.is_initialized()  # it was not the env's to stop
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_masks_are_exact_and_fifty_times_smaller():
    env_fns = [partial(DoomEnv, "deathmatch")] * 2
    with closing(RayVecEnv(env_fns, 2)) as env, closing(DummyVecEnv(env_fns)) as stock:
        before = env.bytes_received
        assert_same_steps(env, stock, 60)
        assert 0 < 50 * (env.bytes_received - before) < 61 * 2 * 144 * 256


def test_a_dead_actor_is_restarted_and_only_its_episodes_are_truncated():
    with closing(RayVecEnv([Faulty] * 3, 2, getters=["pid"])) as env:
        stock = DummyVecEnv([Blocks] * 3)
        env.seed(0), stock.seed(0)
        first, _ = env.reset(), stock.reset()
        env.set_attr("bonus", 100.0, 1)
        with pytest.warns(RuntimeWarning, match=r"envs \[0, 1\] died.*truncated"):
            obs, rewards, dones, infos = env.step(np.array([0, 2, 0]))
        assert dones[:2].all() and not rewards[:2].any()
        for number in range(2):
            assert infos[number]["TimeLimit.truncated"] and "died" in infos[number]["interrupted"]
            assert_same(infos[number]["terminal_observation"], first[number])
            assert not np.array_equal(obs[number], first[number])  # not the first episode over again
        assert_same(obs[2], stock.step(np.zeros(3, int))[0][2])
        assert list(env.step(np.zeros(3, int))[1] >= 100) == [False, True, False]

        # A death that another call finds still ends the episodes, at the next step.
        kill(env.env_method("pid", indices=2)[0])
        with pytest.warns(RuntimeWarning, match=r"envs \[2\] died"):
            assert env.get_attr("bonus") == [0, 100, 0]
        assert ["interrupted" in info for info in env.step(np.zeros(3, int))[3]] == [False, False, True]


def test_an_envs_exception_arrives_with_its_traceback_and_endless_deaths_stop(tmp_path):
    with closing(RayVecEnv([partial(Faulty, tmp_path / "fuse")], max_restarts=1)) as env:
        with pytest.raises(RuntimeError, match="reset"):
            env.step(np.array([0]))
        env.reset()
        with pytest.raises(KeyError) as raised:
            env.step(np.array([1]))
        assert "distributed_games.py" in str(raised.value) and 'KeyError("the game broke")' in str(raised.value)
        with pytest.raises(RuntimeError, match=r"reset.*after a step that raised"):
            env.step(np.array([0]))
        env.reset()
        (tmp_path / "fuse").touch()
        with pytest.warns(RuntimeWarning, match="died"), pytest.raises(RuntimeError, match="max_restarts=1"):
            env.step(np.array([2]))


def draw_call(random):
    """Any call of the VecEnv interface but a step, for three Tunable envs."""
    indices = [None, 0, -1, [2, 0], [1, 1], range(2), []][random.integers(7)]
    value = int(random.integers(1, 9))
    name = str(random.choice(["level", "bonus", "engine", "action_masks", "absent"]))
    calls = [
        lambda env: env.has_attr(name),
        lambda env: env.get_attr("tasks", indices),
        lambda env: env.set_attr("bonus", value, indices),
        lambda env: env.env_method("set_level", value, times=2, indices=indices),
        lambda env: env.env_method("set_tasks", [value], indices=indices),
        lambda env: env.env_method("add_task", value, indices=indices),
        lambda env: env.env_method("get_level", indices=indices),
        lambda env: env.env_method("action_masks"),
        lambda env: env.env_is_wrapped(gym.Wrapper, indices),
        lambda env: env.get_images(),
        lambda env: env.seed(value),
        lambda env: [env.set_options({"map": value}), env.reset()],
        lambda env: env.reset(),
    ]
    return calls[random.integers(len(calls))]


@pytest.mark.filterwarnings("ignore:The render mode is None", "ignore:the actor for envs", "ignore:.*use of fork")
def test_any_calls_give_what_subproc_vec_env_gives_also_after_a_restart():
    settings = {"size": 1}
    env_fns = [partial(Tunable, settings)] * 3
    stay = np.zeros(3, int)
    random = np.random.default_rng(0)
    stock = SubprocVecEnv(env_fns, "fork")  # the other ways import torch again, and leave a process running
    with closing(stock), closing(RayVecEnv(env_fns, 3, setters=["add_task"])) as ours:
        settings["size"] = 2  # as for the next VecEnv
        assert_same(ours.reset(), stock.reset())
        for _ in range(2):
            for _ in range(80):
                call = draw_call(random)
                assert_same(call(ours), call(stock))
                obs, rewards, dones, infos = ours.step(stay)
                expected = stock.step(stay)
                assert_same([obs, rewards.tolist(), dones], [expected[0], expected[1].tolist(), expected[2]])
                assert all(infos[at]["terminal_observation"][-1] == 3 for at in np.flatnonzero(dones))
            tasks = [5]
            for env in (ours, stock):
                env.env_method("set_tasks", tasks, indices=0)
            tasks.append(6)
            obs, _, dones, _ = ours.step(stay + 2)
            assert dones.all()
            assert_same(obs, stock.reset())


@pytest.mark.filterwarnings("ignore:the actor for envs")
def test_an_env_that_cannot_be_restored_never_plays_again(tmp_path):
    with closing(RayVecEnv([partial(Tunable, {"size": 1})] * 2, 2)) as env:
        env.reset()
        (tmp_path / "level").write_text("7")
        env.env_method("set_from_file", tmp_path / "level", indices=0)
        (tmp_path / "level").unlink()
        with pytest.raises(FileNotFoundError):
            env.step(np.array([2, 0]))
        (tmp_path / "level").write_text("7")
        assert env.reset()[:, 1].tolist() == [7, 0]

        with pytest.raises(TypeError):
            env.env_method("set_level", None, indices=1)
        assert "did not finish" in env._histories[1].obstacle

        env.env_method("add_task", 1, indices=0)
        for call in (partial(env.step, np.array([0, 2])), env.reset):
            with pytest.raises(RuntimeError, match=r"env 0 cannot be restored.*setters=\['add_task'\]"):
                call()


@pytest.mark.filterwarnings("ignore:the actor for envs")
@pytest.mark.parametrize("fault", ["a repeated call raises", "Ctrl-C", "the warning is an error"])
def test_no_call_reaches_the_actor_of_a_restart_that_failed(fault, tmp_path):
    level = tmp_path / "level"
    level.write_text("7")
    with closing(RayVecEnv([partial(Tunable, {"size": 1})], max_restarts=1)) as env:
        env.reset()
        env.env_method("set_from_file", level)
        # ray.kill returns before the actor has ended. Here it never ends, so any call that is sent to it arrives.
        with mock.patch("ray.kill"):
            if fault == "a repeated call raises":
                level.unlink()
                error, cause = FileNotFoundError, nullcontext()
            elif fault == "Ctrl-C":
                level.unlink()  # nobody sees that the new actor fails
                error, cause = KeyboardInterrupt, mock.patch("ray.wait", side_effect=KeyboardInterrupt)
            else:
                error, cause = RuntimeWarning, mock.patch("warnings.warn", side_effect=RuntimeWarning)
            with cause, pytest.raises(error):
                env.step(np.array([2]))
            level.unlink(missing_ok=True)
            env.set_options({"map": 3})
            calls = [env.reset, partial(env.get_attr, "level"), partial(env.env_method, "get_level")]
            calls += [partial(env.set_attr, "bonus", 1), partial(env.env_method, "set_level", 2)]
            for call in calls:
                with pytest.raises(FileNotFoundError):
                    call()
            level.write_text("7")
            assert env.reset()[0, 1] == 7  # the actor died once, so max_restarts is not used up


def test_an_actor_that_was_out_of_reach_is_never_used_again():
    with closing(RayVecEnv([Blocks], max_restarts=0)) as env, mock.patch("ray.kill"):
        env.reset()
        unreachable = mock.patch("ray.get", side_effect=ray.exceptions.ActorUnavailableError("no route", None))
        with unreachable, pytest.raises(RuntimeError, match="max_restarts=0"):
            env.step(np.array([0]))
        with pytest.raises(RuntimeError, match="max_restarts=0"):
            env.reset()


@pytest.mark.parametrize(
    "loss",
    [
        ray.exceptions.OutOfMemoryError("killed by the memory monitor"),
        ray.exceptions.NodeDiedError("the node is gone"),
        ray.exceptions.ObjectLostError("00", None, ""),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_each_way_in_which_ray_reports_a_death_leads_to_a_restart(loss):
    with closing(RayVecEnv([Blocks], getters=["pid"])) as env:
        env.reset()
        pids = env.env_method("pid")
        env.step_async(np.array([0]))
        get = mock.patch("ray.get", wraps=ray.get, side_effect=chain([loss], repeat(mock.DEFAULT)))
        with get, pytest.warns(RuntimeWarning, match="died"):
            assert "interrupted" in env.step_wait()[3][0]
        assert env.env_method("pid") != pids


def test_a_death_counts_once_when_a_call_finds_it_before_step_wait():
    with closing(RayVecEnv([Faulty], max_restarts=1)) as env:
        env.reset()
        env.step_async(np.array([2]))
        with pytest.warns(RuntimeWarning, match="died"):
            assert env.get_attr("bonus") == [0]
        assert "interrupted" in env.step_wait()[3][0]


@pytest.mark.filterwarnings("ignore:the actor for envs")
def test_options_of_a_reset_that_raised_are_not_lost_in_a_restart():
    with closing(RayVecEnv([partial(Tunable, {"size": 1})] * 2, 2)) as env:
        env.set_options([{"map": 4}, {"map": -1}])
        with pytest.raises(ValueError, match="no such map"):
            env.reset()
        env.set_options([{}, {"map": 1}])
        assert env.reset()[:, 2].tolist() == [4, 1]
        with pytest.raises(RuntimeError, match="'reset' did not finish"):
            env.step(np.array([2, 0]))


def test_close_lets_every_living_env_finish(tmp_path):
    env = RayVecEnv([Blocks, partial(Filming, tmp_path / "film")], 1)
    kill(env.env_method("pid", indices=0)[0])
    with pytest.raises(RuntimeError, match=r"envs \[0\] died before they were closed"):
        env.close()
    assert (tmp_path / "film").exists()


def test_an_env_that_fails_to_close_says_so_and_spares_the_others(tmp_path):
    films = [tmp_path / "first", None, tmp_path / "third", tmp_path / "fourth"]
    env = RayVecEnv([partial(Filming, film) for film in films], 3)
    pids = set(env.env_method("pid"))
    processes = [psutil.Process(pid) for pid in pids]
    with pytest.raises(OSError, match="the disk is full"):
        env.close()
    assert len(list(tmp_path.iterdir())) == 3
    assert_ended(processes)


def test_an_env_that_is_killed_while_it_closes_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_env, "_CLOSE_SECONDS", 0.1)
    env = RayVecEnv([partial(Filming, tmp_path / "film", seconds=60)])
    with pytest.raises(TimeoutError, match="did not close"):
        env.close()


@pytest.mark.parametrize(
    ("obs", "cause"), [([0.5, 1], r"0\.5"), ([300, 1], "300"), ([1], "shape"), (1, "shape"), ([[1], [1]], "shape")]
)
def test_an_observation_that_its_space_would_change_is_refused(obs, cause):
    game = Blocks()
    game.observation_space = gym.spaces.Box(0, 255, (2,), np.uint8)
    game.observe = lambda: [2.0, 1]
    assert_same(_actor.reset(game, None, {})[0], {None: np.array([2, 1], np.uint8)})
    game.observe = lambda: obs
    with pytest.raises(ValueError, match=cause):
        _actor.step(game, 0)


def test_a_history_is_bounded(monkeypatch):
    monkeypatch.setattr(_handle, "_LARGEST_HISTORY", 1000)
    history = _handle.History(b"build")
    for number in range(200):
        history.add(bytes([number]), "level")
    history.add(b"method")
    assert history.calls() == [b"build", bytes([199]), b"method"]
    for _ in range(200):
        history.add(b"method")
    assert "Use set_attr" in history.obstacle and not history.calls()


def test_envs_that_cannot_start():
    with pytest.raises(ValueError, match="env 1 has the observation_space"):
        RayVecEnv([Blocks, partial(Blocks, size=20)], 2)
    with pytest.raises(TypeError, match="not NoneType"):
        RayVecEnv([lambda: None])
    with pytest.raises(TimeoutError, match="unobtainium"):
        RayVecEnv([Blocks], actor_options={"resources": {"unobtainium": 1}}, start_timeout=0.5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*Overriding environment")
@pytest.mark.parametrize("name", ["EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"])
def test_rllib_dqn_trains_to_the_same_weights_and_keeps_its_replay_in_a_checkpoint(name, tmp_path, monkeypatch):
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.dqn import DQNConfig

    from sb3buf.distributed import DQNWithReplay

    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))

    def train(buffer_type):
        algorithm = (
            DQNConfig(algo_class=DQNWithReplay)
            .environment("blocks")
            .env_runners(num_envs_per_env_runner=2)
            .training(
                replay_buffer_config={"type": buffer_type, "capacity": 40, "alpha": 0.6, "beta": 0.4},
                num_steps_sampled_before_learning_starts=40,
                train_batch_size_per_learner=4,
            )
            .rl_module(model_config={"conv_filters": [[4, 8, 8]], "head_fcnet_hiddens": [8]})
            .reporting(min_sample_timesteps_per_iteration=60, min_time_s_per_iteration=0)
            .debugging(seed=0)
            .build_algo()
        )
        algorithm.local_replay_buffer.rng = np.random.default_rng(0)
        before = pickle.dumps(weights(algorithm))
        algorithm.train()
        assert pickle.dumps(weights(algorithm)) != before
        return algorithm

    def weights(algorithm):
        return algorithm.learner_group.get_weights()

    def sample(algorithm):
        algorithm.local_replay_buffer.rng = np.random.default_rng(1)
        episodes = algorithm.local_replay_buffer.sample(32, n_step=1, batch_length_T=0, sample_episodes=True)
        return [episode.get_observations() for episode in episodes]

    ray.tune.register_env("blocks", lambda _: Blocks("float"))
    stock, ours = train(name), train(f"sb3buf.distributed.Compressed{name}")
    assert_same(weights(ours), weights(stock))
    assert_same(sample(ours), sample(stock))

    ours.save_to_path(tmp_path / "checkpoint")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "checkpoint").glob("*.pkl"))
    assert b"sb3buf.distributed" in stored and not re.search(rb"sb3buf(\.\w+)?\._", stored)
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    assert type(restored.local_replay_buffer) is type(ours.local_replay_buffer)
    assert_same(sample(restored), sample(stock))
    restored.train()
    assert restored.local_replay_buffer.get_added_timesteps() > ours.local_replay_buffer.get_added_timesteps()
    for algorithm in (stock, ours, restored):
        algorithm.stop()


def test_training_outlives_a_whole_node(cluster):
    node = cluster.add_node(num_cpus=1)
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.node_id, soft=True)
    options = {"scheduling_strategy": strategy}
    with closing(RayVecEnv([Blocks] * 2, 2, actor_options=options, getters=["pid"])) as env:
        model, pids = ppo(env), env.env_method("pid")
        actor = psutil.Process(pids[0])

        def lose_node(*_):
            if model.num_timesteps == 10:
                cluster.remove_node(node)
                assert_ended([actor])  # it can outlive its node by a moment
            return True

        with pytest.warns(RuntimeWarning, match="died"):
            model.learn(64, lose_node)
        assert model.num_timesteps == 64 and env.env_method("pid") != pids
