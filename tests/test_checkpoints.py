"""``save_replay_buffer`` and ``load_replay_buffer`` of a ``compressed(Algorithm)``."""

import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from models import HER, build, weights
from oracle import KILLED, assert_same, assert_same_samples, assert_same_slots
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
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
    saver = build(DQN, settings=IDLE, wrap=compressed if "file" in source else None).learn(64)
    if source != "stock pickle":
        sb3buf.compress(saver, compression_method=codec)
    (tmp_path / "new").mkdir()
    saver.save_replay_buffer(place)
    if source == "file object":
        place.seek(0)
    model = build(DQN, wrap=compressed, settings={**RETURNS, "compression_method": "gzip1", "max_bytes": 10**7})
    model.load_replay_buffer(place)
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
def test_a_run_that_is_killed_while_saving_resumes_as_stock_does(tmp_path):
    tests = Path(__file__).parent
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "ours"]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tests)}).returncode == KILLED
    stock = build(DQN, settings=RETURNS)
    stock.learn(96, callback=CheckpointCallback(24, str(tmp_path / "stock"), save_replay_buffer=True))
    assert sb3buf.load(tmp_path / "ours" / "rl_model_replay_buffer_96_steps.pkl").full

    resumed = []
    for algorithm, folder in ((compressed(DQN), tmp_path / "ours"), (DQN, tmp_path / "stock")):
        model = algorithm.load(folder / "rl_model_96_steps", build(DQN).env)
        model.load_replay_buffer(folder / "rl_model_replay_buffer_96_steps")
        resumed.append(model.learn(32, reset_num_timesteps=False))
    assert_same(*map(weights, resumed))
    assert_same_slots(*(model.replay_buffer for model in resumed))


def test_a_failed_save_leaves_the_earlier_model_and_buffer(tmp_path):
    model = build(DQN, wrap=compressed)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.odd = model.replay_buffer.odd = (step for step in range(3))
    for save, name in ((model.save, "model"), (model.save_replay_buffer, "buffer")):
        with pytest.raises(TypeError, match="generator"):
            save(tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert before.keys() == {"model.zip", "buffer.pkl"}


@pytest.mark.parametrize(("buffer_class", "cause"), [(None, "attributes visits"), (Counting, "a Counting")])
def test_a_class_or_an_attribute_that_needs_a_pickle_gets_one(buffer_class, cause, tmp_path):
    model, other = (build(DQN, wrap=compressed, settings={"replay_buffer_class": buffer_class}) for _ in range(2))
    model.learn(16).replay_buffer.visits = {3}
    with pytest.warns(UserWarning, match=f"saved as a pickle.*{cause}"):
        model.save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer")
    assert (type(other.replay_buffer), other.replay_buffer.visits) == (type(model.replay_buffer), {3})
    assert_same_samples(other.replay_buffer, model.replay_buffer)


def test_an_info_that_needs_a_pickle_gets_one(tmp_path):
    model = build(SAC, toy=Reach, wrap=compressed, settings=HER | IDLE).learn(32)
    model.replay_buffer.infos[2, 1] = {"seen": {1, 2}}
    with pytest.warns(UserWarning, match="saved as a pickle.*a set"):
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
        ours.replay_buffer.truncate_last_trajectory()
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
    assert not ours.replay_buffer.handle_timeout_termination
    assert_same_slots(ours.replay_buffer, stock.replay_buffer)
    assert_same_samples(ours.replay_buffer, stock.replay_buffer, 200)


def test_a_loaded_buffer_is_on_the_device_of_the_one_that_it_replaces(tmp_path):
    model = build(DQN, wrap=compressed, settings=IDLE).learn(16)
    model.save_replay_buffer(tmp_path / "buffer")
    model.device = model.replay_buffer.device = th.device("meta")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.sample(2).observations.is_meta
