"""Plays the rendered games under uniform random actions. It runs in the games' own venv, so it needs no sb3buf.

`python -m benchmarks.games FAMILY.GAME STEPS FILE` writes an .npz of channels-last `frames`, and `first`, which marks
those that start an episode. Every other frame is one step.
"""

import os
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np

Frames = Generator[tuple[np.ndarray, bool], None, None]
_REPEAT = 2
_SIDE = 84


def _dm_control(env: Any, render: Callable[[Any], np.ndarray], random: np.random.Generator) -> Frames:
    spec = env.action_spec()
    try:
        while True:
            step = env.reset()
            yield render(env.physics), True
            while not step.last():
                action = random.uniform(spec.minimum, spec.maximum)
                for _ in range(_REPEAT):
                    step = step if step.last() else env.step(action)
                yield render(env.physics), False
    finally:
        env.physics.free()  # at exit is too late: its rendering thread has gone


def control(game: str, random: np.random.Generator) -> Frames:
    from dm_control import suite

    env = suite.load(*game.split("-"), task_kwargs={"random": 0})
    return _dm_control(env, lambda physics: physics.render(_SIDE, _SIDE, camera_id=0), random)


def arm(camera: str, random: np.random.Generator) -> Frames:
    from dm_control import manipulation

    def render(physics: Any) -> np.ndarray:
        image = physics.render(_SIDE, _SIDE, 0, depth=camera == "depth", segmentation=camera == "segmentation")
        return image.reshape(_SIDE, _SIDE, -1)[..., : 3 if camera == "rgb" else 1]

    return _dm_control(manipulation.load("lift_brick_features", seed=0), render, random)


def procgen(game: str, random: np.random.Generator) -> Frames:
    from procgen import ProcgenGym3Env

    env = ProcgenGym3Env(1, game, distribution_mode="easy", rand_seed=0)
    while True:
        _, obs, first = env.observe()
        yield obs["rgb"][0], bool(first[0])
        env.act(random.integers(15, size=1))


def crafter(_: str, random: np.random.Generator) -> Frames:
    import crafter

    env = crafter.Env(seed=0)
    while True:
        yield env.reset(), True
        done = False
        while not done:
            frame, _, done, _ = env.step(random.integers(env.action_space.n))
            yield frame, False


def gymnasium(game: str, random: np.random.Generator) -> Frames:
    import gymnasium

    env = gymnasium.make(game)
    while True:
        yield env.reset(seed=int(random.integers(1 << 30)))[0], True
        done = False
        while not done:
            action = random.uniform(env.action_space.low, env.action_space.high).astype(np.float32)
            for _ in range(_REPEAT):
                if not done:
                    frame, _, terminated, truncated, _ = env.step(action)
                    done = terminated or truncated
            yield frame, False


def minatar(game: str, random: np.random.Generator) -> Frames:
    from minatar import Environment

    env = Environment(game)
    env.seed(0)
    while True:
        env.reset()
        yield env.state(), True
        done = False
        while not done:
            _, done = env.act(random.integers(env.num_actions()))
            yield env.state(), False


FAMILIES = {it.__name__: it for it in (control, arm, procgen, crafter, gymnasium, minatar)}


def record(name: str, steps: int, path: str) -> None:
    family, game = name.split(".")
    frames, firsts = [], []
    with closing(FAMILIES[family](game, np.random.default_rng(0))) as play:
        while len(firsts) - sum(firsts) < steps:
            frame, first = next(play)
            frames.append(np.array(frame))
            firsts.append(first)
    np.savez(path, frames=frames, first=firsts)


if __name__ == "__main__":
    os.environ.update(MUJOCO_GL="osmesa", SDL_VIDEODRIVER="dummy")
    record(sys.argv[1], int(sys.argv[2]), sys.argv[3])
