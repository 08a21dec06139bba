"""The real objects of other libraries, whose own transitions are the oracle. `make test-others` runs these."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import zarr
from d3rlpy.dataset import MDPDataset
from imitation.data.types import TrajectoryWithRew
from oracle import ACTIONS, assert_same
from stable_baselines3.common.buffers import ReplayBuffer
from test_layouts import DONE, EPISODES, FLAT, LENGTHS, SPACE, TERMINATED, TOTAL, filled, held, lengths, read, stock
from tianshou.data import Batch
from tianshou.data import ReplayBuffer as TianshouBuffer
from torchrl.envs import GymWrapper, StepCounter, TransformedEnv

from sb3buf import TrajectoryBuffer, fill_replay

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:sb3buf", "error::UserWarning:test_layouts", f"error::UserWarning:{__name__}"
)


def test_a_rollout_of_torchrl():
    game = gym.make("CartPole-v1", max_episode_steps=16)
    env = TransformedEnv(GymWrapper(game, categorical_action_encoding=True), StepCounter())
    env.set_seed(0)
    steps = env.rollout(300, break_when_any_done=False)
    buffer = ReplayBuffer(300, game.observation_space, game.action_space, "cpu")
    assert fill_replay(buffer, read(steps)) == 300
    batch = buffer._get_samples(np.arange(300))
    assert steps["next", "truncated"].any() and steps["next", "terminated"].any()
    assert_same([batch.observations, batch.actions[:, 0]], [steps["observation"], steps["action"]])
    assert_same([batch.next_observations, batch.rewards], [steps["next", "observation"], steps["next", "reward"]])
    assert_same(batch.dones.bool(), steps["next", "terminated"])

    recording = TrajectoryBuffer(steps[0])
    for step in steps:
        recording.add(step)
    assert_same(recording[:, 0]["next"]["observation"], steps["next", "observation"].numpy())


def test_the_recipe_for_torchrl(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "torchrl_storage.py"), run_name="__main__")
    assert "The batches are those" in capsys.readouterr().out


def test_a_buffer_of_tianshou():
    buffer = TianshouBuffer(TOTAL)
    for step in zip(*FLAT.values(), strict=True):
        buffer.add(Batch(dict(zip(["obs", "obs_next", "act", "rew", "terminated", "truncated"], step, strict=True))))
    assert_same(filled(read(buffer.sample(0)[0])), held(stock()))


def test_the_episodes_of_d3rlpy():
    dataset = MDPDataset(FLAT["obs"], FLAT["a"][:, None], FLAT["r"], FLAT["over"], FLAT["late"])
    buffer = ReplayBuffer(dataset.transition_count, SPACE, ACTIONS, "cpu")
    assert fill_replay(buffer, TrajectoryBuffer.from_episodes(dataset.episodes)) == dataset.transition_count
    theirs = [dataset.transition_picker(it, at) for it in dataset.episodes for at in range(it.transition_count)]
    batch = buffer._get_samples(np.arange(len(theirs)))
    for at, it in enumerate(theirs):
        assert_same([batch.observations[at].numpy(), batch.rewards[at].numpy()], [it.observation, it.reward])
        assert (batch.actions[at].item(), batch.dones[at].item()) == (it.action.item(), it.terminal)
        assert it.terminal or np.array_equal(batch.next_observations[at], it.next_observation)


def test_the_trajectories_of_imitation():
    trajectories = [
        TrajectoryWithRew(it["observations"], it["actions"], None, terminal, it["rewards"])
        for it, terminal in zip(EPISODES, TERMINATED, strict=True)
    ]
    assert_same(filled(TrajectoryBuffer.from_episodes(trajectories)), held(stock()))


def test_a_zarr_group_in_the_layout_of_diffusion_policy(tmp_path):
    root = zarr.open_group(tmp_path / "demos.zarr")
    for name, array in {
        "data/img": FLAT["obs"],
        "data/action": FLAT["a"],
        "meta/episode_ends": np.cumsum(LENGTHS),
    }.items():
        root.create_array(name, data=array)
    recording = read(root["data"], first=np.isin(np.arange(len(DONE)), root["meta/episode_ends"][:]))
    assert lengths(recording) == LENGTHS
    assert_same([recording[:, 0][it] for it in ("img", "action")], [FLAT["obs"], FLAT["a"]])
