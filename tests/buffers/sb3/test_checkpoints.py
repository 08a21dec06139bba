"""``save_replay_buffer`` and ``load_replay_buffer`` of a model with a compressed buffer."""

import contextlib
import copy
import io
import itertools
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from models import HER, build, end_episodes, weights
from oracle import KILLED, assert_same, assert_same_samples, assert_same_slots
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import Reach, transitions

import sb3buf
from sb3buf import compressed

RETURNS = {"n_steps": 3, "gamma": 0.9}
IDLE = {"learning_starts": 999}  # random actions, so that models with other settings collect the same steps


class Counting(sb3buf.CompressedReplayBuffer):
    pass


class Dense(ReplayBuffer):
    pass


@pytest.mark.parametrize("codec", ["gzip1", "zstd1"])
@pytest.mark.parametrize("source", ["file", "file object", "our pickle", "stock pickle"])
def test_loading_leaves_the_models_settings(source, codec, tmp_path):
    place = io.BytesIO() if source == "file object" else tmp_path / "new" / "buffer"
    saver = build(DQN, settings=IDLE).learn(64)
    if source != "stock pickle":
        sb3buf.compress(saver, compression_method=codec)
    (tmp_path / "new").mkdir()
    (type(saver) if "file" in source else DQN).save_replay_buffer(saver, place)
    if source == "file object":
        place.seek(0)
    model = build(DQN, wrap=compressed, settings={**RETURNS, "compression_method": "gzip1", "max_bytes": 10**7})
    model.load_replay_buffer(place, truncate_last_traj=False)
    buffer, stock = model.replay_buffer, build(DQN, settings=IDLE | RETURNS).learn(64).replay_buffer
    assert (buffer.memory_report().codec, buffer.max_bytes) == ("gzip1", 10**7)
    assert_same_slots(buffer, stock)
    assert_same_samples(buffer, stock)


KILLED_WHILE_SAVING = """
import os, psutil, sys
from models import build
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback
import sb3buf

model = build(DQN, wrap=sb3buf.compressed, settings={"n_steps": 3, "gamma": 0.9})
model.learn(96, callback=CheckpointCallback(24, sys.argv[1], save_replay_buffer=True))
model.learn(16, reset_num_timesteps=False)
os.fsync = lambda descriptor: psutil.Process().kill()
model.save_replay_buffer(sys.argv[1] + "/rl_model_replay_buffer_96_steps.pkl")
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_run_that_is_killed_while_saving_resumes_as_stock_does_with_its_episodes_ended(tmp_path):
    tests = Path(__file__).parents[2]
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "ours"]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tests)}).returncode == KILLED
    stock = build(DQN, settings=RETURNS)
    stock.learn(96, callback=CheckpointCallback(24, str(tmp_path / "stock"), save_replay_buffer=True))
    assert sb3buf.load(tmp_path / "ours" / "rl_model_replay_buffer_96_steps.pkl").full

    resumed = []
    for algorithm, folder in ((compressed(DQN), tmp_path / "ours"), (DQN, tmp_path / "stock")):
        model = algorithm.load(folder / "rl_model_96_steps", build(DQN).env)
        model.load_replay_buffer(folder / "rl_model_replay_buffer_96_steps")
        if algorithm is DQN:
            end_episodes(model.replay_buffer)
        resumed.append(model.learn(32, reset_num_timesteps=False))
    assert_same(*map(weights, resumed))
    assert_same_slots(*(model.replay_buffer for model in resumed))


@pytest.mark.parametrize("way", ["compressed", "compress", "class"])
def test_a_failed_save_leaves_the_earlier_model_and_buffer(way, tmp_path):
    settings = {"replay_buffer_class": sb3buf.CompressedReplayBuffer} if way == "class" else {}
    model = build(DQN, wrap=compressed if way == "compressed" else None, settings=settings)
    if way == "compress":
        sb3buf.compress(model)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.odd = model.replay_buffer.odd = (step for step in range(3))
    for save, name in ((model.save, "model"), (model.save_replay_buffer, "buffer")):
        with pytest.raises(TypeError, match="generator"):
            save(tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert before.keys() == {"model.zip", "buffer.pkl"}


@pytest.mark.parametrize("buffer_class", [None, Counting])
def test_a_class_or_an_attribute_that_needs_a_pickle_gets_one(buffer_class, tmp_path):
    model, other = (build(DQN, wrap=compressed, settings={"replay_buffer_class": buffer_class}) for _ in range(2))
    model.learn(16).replay_buffer.visits = {3}
    model.save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert (type(other.replay_buffer), other.replay_buffer.visits) == (type(model.replay_buffer), {3})
    assert_same_samples(other.replay_buffer, model.replay_buffer)


def test_a_users_class_is_known_though_the_model_was_loaded_with_a_copy_of_it(tmp_path):
    build(DQN, settings={"replay_buffer_class": Counting}).learn(16).save_replay_buffer(tmp_path / "buffer")
    twin = type("Counting", Counting.__bases__, {"__module__": __name__})  # as cloudpickle makes in another process
    model = build(DQN, settings={"replay_buffer_class": twin})
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 8
    build(DQN).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="model needs a Counting"):
        model.load_replay_buffer(tmp_path / "buffer")


def test_an_info_that_needs_a_pickle_gets_one(tmp_path):
    model = build(SAC, toy=Reach, wrap=compressed, settings=HER | IDLE).learn(32)
    model.replay_buffer.infos[2, 1] = {"seen": {1, 2}}
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert model.replay_buffer.infos[2, 1] == {"seen": {1, 2}}


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("way", ["load_replay_buffer", "stock pickle", "sb3buf.load"])
def test_a_her_buffer_saved_mid_episode_does_not_join_two_episodes(way, tmp_path):
    ours, stock = (build(SAC, toy=Reach, wrap=wrap, settings=HER | IDLE).learn(24) for wrap in (compressed, None))
    assert not stock.replay_buffer.dones[stock.replay_buffer.pos - 1].all()
    ours.save_replay_buffer(tmp_path / "ours")
    stock.save_replay_buffer(tmp_path / "stock")
    stock.load_replay_buffer(tmp_path / "stock")
    if way == "sb3buf.load":
        ours.replay_buffer = sb3buf.load(tmp_path / "ours.pkl")
        ours.replay_buffer.set_env(ours.env)
        ours.replay_buffer.end_episodes()
    else:
        ours.load_replay_buffer(tmp_path / ("stock" if way == "stock pickle" else "ours"))
    for step in transitions(ours.env, 10):
        for model in (ours, stock):
            model.replay_buffer.add(*copy.deepcopy(step))
    assert_same(ours.replay_buffer.ep_length, stock.replay_buffer.ep_length)
    assert_same_samples(ours.replay_buffer, stock.replay_buffer)


def test_what_does_not_suit_the_model_is_refused_and_changes_nothing(tmp_path):
    model = build(DQN, wrap=compressed)
    buffer, path = model.replay_buffer, tmp_path / "buffer.pkl"

    def refused(error, message):
        with pytest.raises(error, match=message):
            model.load_replay_buffer(path)
        assert model.replay_buffer is buffer

    refused(FileNotFoundError, "buffer.pkl")
    build(DQN, settings={"replay_buffer_class": Dense}).save_replay_buffer(path)
    refused(TypeError, "does not replace a Dense")
    build(DQN, shape=(30, 30, 1)).save_replay_buffer(path)
    refused(ValueError, r"\(1, 30, 30\), but the model needs")
    sb3buf.save(sb3buf.CompressedArray.from_array(np.zeros((2, 30, 30), np.uint8)), path)
    refused(sb3buf.FormatError, "not a replay buffer")
    model.save_replay_buffer(path)
    path.write_bytes(path.read_bytes()[:-99])
    refused(sb3buf.FormatError, "truncated")


@pytest.mark.parametrize("wrap", [compressed, None], ids=["file", "stock pickle"])
@pytest.mark.parametrize(("saved", "needed"), [(HER, {}), ({}, HER)], ids=["from HER", "to HER"])
def test_her_and_plain_buffers_of_the_same_space_do_not_stand_in_for_each_other(saved, needed, wrap, tmp_path):
    build(SAC, toy=Reach, wrap=wrap, settings=saved).save_replay_buffer(tmp_path / "buffer")
    model = build(SAC, toy=Reach, wrap=compressed, settings=needed)
    buffer = model.replay_buffer
    with pytest.raises(ValueError, match=r"holds a \w*Her.*needs a" if saved else r"holds a .*needs a \w*Her"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer is buffer


def test_a_pickle_from_before_sb3_recorded_time_limits_loads_as_in_stock(tmp_path):
    saver = build(DQN, settings=IDLE).learn(48)
    assert saver.replay_buffer.timeouts.any()
    del saver.replay_buffer.handle_timeout_termination, saver.replay_buffer.timeouts
    saver.save_replay_buffer(tmp_path / "buffer")
    ours, stock = (build(DQN, wrap=wrap) for wrap in (compressed, None))
    for model in (ours, stock):
        model.load_replay_buffer(tmp_path / "buffer")
    assert ours.replay_buffer.handle_timeout_termination  # for the steps to come, as the model asks
    assert_same_slots(ours.replay_buffer, stock.replay_buffer)
    assert_same_samples(ours.replay_buffer, stock.replay_buffer, 200)


class Still(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space = observations
        self.action_space = actions


def still_model(observations=None, actions=None, n_envs=1, **settings):
    observations = observations or spaces.Dict(view=spaces.Box(0, 1, (4,)), room=spaces.Discrete(3))
    env = DummyVecEnv([lambda: Still(observations, actions or spaces.Box(-1, 1, (2,)))] * n_envs)
    settings = {"buffer_size": 8, "policy_kwargs": {"net_arch": []}} | settings
    return compressed(SAC)("MultiInputPolicy", env, **settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n_envs": 2}, "n_envs 1, but the model needs 2"),
        ({"actions": spaces.Box(-1, 1, (3,))}, "actions"),
        ({"actions": spaces.Box(-2, 2, (2,))}, "actions"),
        ({"observations": spaces.Dict(view=spaces.Box(0, 1, (4,), np.uint8), room=spaces.Discrete(3))}, "uint8"),
        ({"observations": spaces.Dict(view=spaces.Box(0, 1, (2, 2)), room=spaces.Discrete(3))}, r"\(2, 2\)"),
        ({"observations": spaces.Dict(view=spaces.Box(0, 1, (4,)), room=spaces.Discrete(2))}, r"Discrete\(2\)"),
        ({"observations": spaces.Dict(view=spaces.Box(0, 1, (4,)))}, "room"),
    ],
)
def test_a_buffer_of_another_env_is_refused(change, cause):
    still_model().save_replay_buffer(file := io.BytesIO())
    model = still_model(**change)
    buffer = model.replay_buffer
    with pytest.raises(ValueError, match=cause):
        model.load_replay_buffer(io.BytesIO(file.getvalue()))
    assert model.replay_buffer is buffer


def test_other_bounds_of_observations_do_no_harm():
    still_model().save_replay_buffer(file := io.BytesIO())
    model = still_model(spaces.Dict(view=spaces.Box(-np.inf, np.inf, (4,)), room=spaces.Discrete(3)))
    buffer = model.replay_buffer
    model.load_replay_buffer(io.BytesIO(file.getvalue()))
    assert model.replay_buffer is not buffer


def test_a_her_buffer_without_infos_is_refused_by_a_model_that_needs_them(tmp_path):
    build(SAC, toy=Reach, settings=HER | {"replay_buffer_kwargs": {}}).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="copy_info_dict"):
        build(SAC, toy=Reach, wrap=compressed, settings=HER).load_replay_buffer(tmp_path / "buffer")


@pytest.mark.parametrize("size", [20, 100])
def test_a_loaded_buffer_grows_to_the_models_size_and_never_shrinks(size, tmp_path):
    saver = build(DQN, wrap=compressed, settings=IDLE).learn(40)
    saver.save_replay_buffer(tmp_path / "buffer")
    model = build(DQN, wrap=compressed, settings=IDLE | {"buffer_size": size})
    model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.learn(8).replay_buffer
    assert model.buffer_size == 2 * buffer.buffer_size == max(size, 50)
    assert_same(buffer.observations[:20], saver.replay_buffer.observations[:20])


@pytest.mark.parametrize("event", ["kill", "interrupt", "another save"])
@pytest.mark.parametrize("to_folder", [True, False])
def test_a_checkpoint_loads_at_every_moment_of_turning_into_a_folder_or_a_file(event, to_folder, tmp_path, monkeypatch):
    on_disk = {"directory": tmp_path / "frames"}
    old = build(DQN, wrap=compressed, settings=IDLE | ({} if to_folder else on_disk)).learn(8)
    new = build(DQN, wrap=compressed, settings=IDLE | (on_disk if to_folder else {})).learn(16)
    reader = build(DQN, wrap=compressed)
    replace = os.replace

    def held(run):
        reader.load_replay_buffer(run / "buffer")
        return reader.replay_buffer.size()

    def strike(run):
        if event == "kill":  # it leaves the files as they are at this moment
            assert held(run) in (4, 8)
        elif event == "interrupt":
            raise KeyboardInterrupt
        else:  # as a signal's handler makes
            new.save_replay_buffer(run / "buffer")
            assert held(run) == 8

    def watched(*paths):
        if next(moments) == moment:
            strike(run)
        replace(*paths)
        if next(moments) == moment:
            strike(run)

    for moment in itertools.count():
        run = tmp_path / f"run{moment}"
        moments = itertools.count()
        old.save_replay_buffer(run / "buffer")
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", watched)
            new.save_replay_buffer(run / "buffer")
        assert held(run) in ((4, 8) if event == "interrupt" else (8,))
        new.save_replay_buffer(run / "buffer")
        assert event == "interrupt" or os.listdir(run) == ["buffer.pkl"]
        assert not list(run.glob("*earlier")) and held(run) == 8
        if next(moments) <= moment:
            break
    assert moment >= 6  # three renames at the least


def test_a_loaded_buffer_is_on_the_device_of_the_one_that_it_replaces(tmp_path):
    model = build(DQN, wrap=compressed, settings=IDLE).learn(16)
    model.save_replay_buffer(tmp_path / "buffer")
    model.device = model.replay_buffer.device = th.device("meta")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.sample(2).observations.is_meta
