"""Plays the cameras workload: dm_control's lift_brick under uniform random actions. It runs in the games' own venv.

`python -m benchmarks.cameras STEPS FOLDER` writes one .npy file for each field. A row holds an observation, the action
taken on it, its reward, and whether the episode's time ran out with it.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

SIDE = 224
_FRONT, _WRIST = "front_close", "wrist"


def _lift_brick() -> Any:
    from dm_control import manipulation

    env = manipulation.load("lift_brick_features", seed=0)
    # The task has only fixed cameras. This one sits on the hand, and looks past the fingers.
    hand = env.task.hand.mjcf_model.find_all("body")[0]
    hand.add("camera", name=_WRIST, pos=(0, 0.09, -0.11), euler=(-0.4, 0, 0), fovy=75)
    return env


def _observe(physics: Any, features: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    wrist = next(it for it in range(physics.model.ncam) if physics.model.camera(it).name.endswith(_WRIST))
    arm = [values.ravel() for name, values in features.items() if name.startswith("jaco_arm/")]
    return {
        "front": physics.render(SIDE, SIDE, _FRONT).copy(),
        "wrist": physics.render(SIDE, SIDE, wrist).copy(),
        "depth": physics.render(SIDE, SIDE, _FRONT, depth=True).astype(np.float32),
        "state": np.concatenate(arm, dtype=np.float32),
    }


def play() -> Iterator[dict[str, Any]]:
    env, random = _lift_brick(), np.random.default_rng(0)
    spec = env.action_spec()
    try:
        while True:
            step = env.reset()
            while not step.last():
                observation = _observe(env.physics, step.observation)
                action = random.uniform(spec.minimum, spec.maximum).astype(np.float32)
                step = env.step(action)
                yield {**observation, "action": action, "reward": np.float32(step.reward), "truncated": step.last()}
    finally:
        env.physics.free()  # at exit is too late: its rendering thread has gone


def record(steps: int, folder: Path) -> None:
    with closing(play()) as rows:
        played = list(islice(rows, steps))
    for name in played[0]:
        np.save(folder / f"{name}.npy", [row[name] for row in played])


if __name__ == "__main__":
    os.environ.update(MUJOCO_GL="osmesa")
    record(int(sys.argv[1]), Path(sys.argv[2]))
