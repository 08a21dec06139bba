"""The envs, the hub, the lab and the server leave the process as they found it."""

import os
from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from oracle import needs_posix
from test_process_state import process_state

import sb3buf
from sb3buf import envs, hub, lab
from sb3buf.distributed import PolicyServer

LEFT_BY_OTHER_TESTS = {"children", "open files", "threads that keep it alive"}  # these may end at any moment
FRAMES = np.arange(4 * 32 * 32, dtype=np.uint8).reshape(4, 1, 32, 32) // 64


def play_doom():
    with envs.DoomEnv("deathmatch") as env:
        env.reset()
        env.step(1)


def serve():
    with closing(PolicyServer(spaces.Discrete(2), spaces.Discrete(2), port=0)) as server:
        server.has_attr("action_masks")


CALLS = {
    "Doom": play_doom,
    "Atari": lambda: list(envs.workload("Pong", steps=1)),
    "estimate": lambda: sb3buf.estimate("CartPole-v1", 100, transitions=64),
    "evaluate": lambda: hub.evaluate(hub.load_model("ppo", "basic"), "basic", episodes=1),
    "capture": lambda: lab.capture("basic", steps=2),
    "figure": lambda: lab.plot_tradeoff(lab.compare(FRAMES, ["zstd"])),
    "server": serve,
}


@needs_posix
@pytest.mark.parametrize("name", CALLS)
def test_the_process_is_left_as_it_was(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CALLS[name]()  # other libraries change some of this when they are imported
    before = process_state()
    with monkeypatch.context() as patch:
        patch.setattr(os, "chdir", lambda _: pytest.fail("other threads rely on the working folder"))
        CALLS[name]()
    after = process_state()
    differences = {part for part in before | after if before.get(part) != after.get(part)}
    assert differences <= LEFT_BY_OTHER_TESTS
    assert not os.listdir()
