"""The calculator against buffers that are really filled, ours and stock."""

from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

import sb3buf
from sb3buf import hub, lab
from sb3buf.envs import make_atari
from sb3buf.envs.play import play

OURS = "sb3buf (estimate)"
ACTIONS = spaces.Discrete(2)


def sizes(panel, **values):
    return panel.still(**values).table.sizes


def rollout_of(steps, count, envs):
    """A real rollout buffer, filled with (envs, ...) arrays."""
    buffer, zeros = None, np.zeros(envs)
    for obs in steps:
        space = spaces.Box(0, 255, obs.shape[1:], obs.dtype)
        buffer = buffer or sb3buf.CompressedRolloutBuffer(count, space, ACTIONS, "cpu", n_envs=envs)
        buffer.add(obs, zeros, zeros, zeros, torch.zeros(envs), torch.zeros(envs))
    assert buffer.full
    return buffer


@pytest.fixture(scope="module")
def masks():
    return hub.load_recording("masks").fields["observation"]


@pytest.fixture(scope="module")
def calculator():
    return lab.memory_calculator()


@pytest.mark.parametrize("kind", ["rollout", "replay"])
def test_stock_sizes_are_those_of_sb3_s_arrays(calculator, kind):
    space = spaces.Box(0, 1, (4, 84, 84), np.float32)
    stock = (RolloutBuffer if kind == "rollout" else ReplayBuffer)(100, space, ACTIONS, "cpu", n_envs=7)
    held = sum(array.nbytes for name, array in vars(stock).items() if name.endswith("observations"))
    chosen = {"buffer": kind, "envs": 7, "steps": 100, "stack": 4, "resolution": "84×84", "dtype": "float32"}
    assert sizes(calculator, **chosen)["stock SB3"] == held


@pytest.mark.parametrize(("envs", "steps", "stack"), [(4, 4096, 1), (64, 256, 1), (8, 2048, 4)])
def test_against_a_buffer_of_masks(calculator, masks, envs, steps, stack):
    def stacked(step):
        rows = np.arange(0, 4096, steps)[:, None, None] + np.maximum(step - np.arange(stack)[::-1], 0)
        return masks[rows, np.arange(4)[:, None]].reshape(envs, stack, 144, 256)

    held = rollout_of(map(stacked, range(steps)), steps, envs).observation_nbytes
    assert sizes(calculator, envs=envs, steps=steps, stack=stack)[OURS] == pytest.approx(held, rel=0.08)


@pytest.mark.slow
def test_against_a_buffer_of_pong_whose_stacks_count_once():
    with closing(make_atari("Pong", n_envs=2)) as env:
        buffer = sb3buf.CompressedReplayBuffer(3000, env.observation_space, env.action_space, "cpu", 2)
        for transition in play(env, 1500, 0):
            buffer.add(*transition)
    panel = lab.memory_calculator(lab.open_frames(buffer).first(1000))
    assert panel.controls["stack"].value == 4
    assert sizes(panel, buffer="replay", envs=2, steps=3000)[OURS] == pytest.approx(buffer.observation_nbytes, rel=0.15)
    assert panel.still(buffer="replay", envs=8, steps="1,000,000").table.rows[0][2] == "52.6 GiB"


def test_against_a_stack_of_colour_frames_with_channels_last():
    screens = hub.load_recording("rgb").fields["observation"][:, :, :, ::2, ::2].transpose(0, 1, 3, 4, 2)
    stacks = np.concatenate([screens[:-2], screens[1:-1], screens[2:]], axis=-1)
    panel = lab.memory_calculator(lab.open_frames(stacks, axes="TEHWC"))
    found = sizes(panel, steps=30)
    assert found["stock SB3"] == stacks.nbytes == 3 * found["each frame once"]
    assert found[OURS] == pytest.approx(rollout_of(stacks, 30, 4).observation_nbytes, rel=0.1)


def test_short_vectors_stay_plain():
    found = sizes(lab.memory_calculator(lab.open_frames(np.ones((50, 4), np.float32), axes="TW")), steps=10)
    assert found[OURS] == found["stock SB3"] == 4 * 10 * 16


def test_counts_are_typed_freely():
    panel = lab.memory_calculator(np.ones((2, 30, 30), np.uint8))
    steps = panel.controls["steps"]
    panel.controls["buffer"].value = "replay"
    for typed, count in {"1e6": 10**6, " 12,344 ": 12_344, "2.5E5": 250_000, "1_000": 1000, 4e3: 4000}.items():
        steps.value = typed
        assert panel.shown.table.sizes["stock SB3"] == count * 2 * 900
    for typed in ("1,5", "1.000", "0", "", "<many>", "1e99"):
        with pytest.raises(ValueError, match=r"not a whole number|is more than"):
            steps.value = typed
        assert "ValueError" in panel.widget.children[2].value and "<many>" not in panel.widget.children[2].value
    steps.value = 10**10
    assert panel.shown.table.rows[0][-1] == "no" and "ValueError" not in panel.widget.children[2].value
