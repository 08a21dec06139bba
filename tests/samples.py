"""One small, deterministic object of each kind that can be stored.

`python tests/samples.py` adds the fixtures that the newest format lacks. It never replaces one: they stand for
what users have stored, and must open in every later release.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import sb3buf

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
FORMATS = [FIXTURES.with_name(f"v{number}") for number in (1, 2, 3, 4)]
NEWEST = FORMATS[-1]
SETTINGS = {name: name for name in sb3buf.codecs.names()} | {"rle-sliced": {"id": "rle", "pos_type": "uint8"}}


def fixture(name):
    """The oldest of that name. Each lies in the folder of the format that was current when it was added."""
    return next((folder for folder in FORMATS if (folder / name).exists()), NEWEST) / name


def stored(names, pattern):
    """(name, path) for the newest format's fixture of each name, and for those that earlier formats have."""
    paths = [(name, folder / pattern.format(name)) for folder in FORMATS for name in names]
    found = [(name, path) for name, path in paths if path.parent == NEWEST or path.exists()]
    return [pytest.param(name, path, id=f"{path.parent.name}-{name}") for name, path in found]


def picture(time, env=0):
    """From arithmetic alone, so that no library's random stream is part of a fixture."""
    y, x = np.indices((24, 40))
    frame = (y * 4 > 30 + x).astype(np.uint8) + ((x // 8 + y // 8) % 3 == 0) * np.uint8(2)
    frame[(y - 5 - 9 * env) ** 2 + (x - 3 * time % 40) ** 2 < 14] = 9
    return frame


def stack(time, depth=3):
    return np.array([[picture(t, env) * (t >= 0) for t in range(time - depth + 1, time + 1)] for env in range(2)])


def scroller(count):
    """RGB frames of a scrolling wall, with a band of shading and a band of confetti in 900 colours."""
    time, y, x = np.indices((count, 24, 40))
    wall = (x + time) % 7 * 0x1F0B05 + y % 5 * 0x000A11
    confetti = ((time * 960 + y * 40 + x) ** 2 * 2654435761 >> 13) % 900 * 2654435761
    colours = np.select([y < 2, y < 14], [(x * x + time) * 0x010101, confetti], wall)
    return np.stack([colours >> shift & 255 for shift in (0, 8, 16)], axis=1).astype(np.uint8)


def landscape(count, height=21, width=75):
    """RGB frames of a ball that crosses a scrolling, grainy slope, above a floor whose rows each have one shade."""
    time, channel, y, x = np.indices((count, 3, height, width))
    slope = 2 * y + (x + time) * (1 + channel) // 2 + ((y * 997 + x + time) ** 2 * 2654435761 >> 17) % 5
    ball = (y - 8) ** 2 + (x - 7 * time % width) ** 2
    floor, flicker = np.minimum(y, 19) ** 2 * (time + channel), (y < 1) * (time > 0) * (1 + x % 2)
    return np.select([y > 15, ball < 30], [floor, 250 - ball * channel], slope + flicker).astype(np.uint8)


def views(count):
    """A textured picture of 150 colours with a mask as its fourth channel, both 32×40."""
    time, y, x = np.indices((count, 32, 40))
    colours = ((time * 1280 + y * 40 + x // 2) ** 2 * 2654435761 >> 13) % 150 * 2654435761
    mask = (x + time) // 9 % 3 + 4 * ((y - 12) ** 2 + (x - 3 * time % 40) ** 2 < 40)
    return np.stack([colours & 255, colours >> 8 & 255, colours >> 16 & 255, mask], axis=1).astype(np.uint8)


def arrays():
    """{name: (dense, options)}"""
    stacks = np.array([stack(time) for time in range(36)])
    colours = (np.arange(30).reshape(10, 3) * 37 % 256).astype(np.uint8)
    return {
        **{name: (stacks[: 36 if name == "tiles" else 3], {"compression_method": it}) for name, it in SETTINGS.items()},
        "matches-rgb": (scroller(44).reshape(22, 2, 3, 24, 40), {"compression_method": "matches"}),
        "planes-rgb": (landscape(12).reshape(6, 2, 3, 21, 75), {"compression_method": "planes"}),
        "planes-uint16": (landscape(6)[:, None, 1:2].astype(np.uint16) * 201, {"compression_method": "planes"}),
        "planes-float32": (landscape(6)[:, None, 1:2] + np.float32(3e5), {"compression_method": "planes"}),
        "float-rgb": (colours[stacks[:9, :, -1]] / np.float32(255), {}),
        "channels-last": (np.moveaxis(stacks[:9], 2, -1), {}),
        "side-by-side": (np.moveaxis(stacks[:9], 2, 3).reshape(9, 2, 24, 120), {}),
        "newest-first": (stacks[:9, :, ::-1], {}),
        "inner-axis": (np.moveaxis(stacks[:9], 2, 3), {}),
        "groups": (views(6)[:, None], {}),
        "stacked-groups": (np.concatenate([views(7)[1:], views(6)], axis=1).transpose(0, 2, 3, 1)[:, None], {}),
        "elem-type": (stacks[:3].astype(np.float64), {"dtypes": np.uint8}),
    }


def replay(kind, steps=range(14), buffer=None):
    image, goal = spaces.Box(0, 255, (3, 24, 40), np.uint8), spaces.Box(np.zeros(2), np.array([50, 9.0]), dtype=float)
    keyed, actions = (
        spaces.Dict(observation=image, achieved_goal=goal, desired_goal=goal),
        spaces.MultiDiscrete([3, 99]),
    )
    prioritized = sb3buf.CompressedPrioritizedReplayBuffer
    buffer = (
        buffer
        or {
            "replay": lambda: sb3buf.CompressedReplayBuffer(20, image, actions, "cpu", 2, n_steps=2, gamma=0.5),
            "dict-replay": lambda: sb3buf.CompressedReplayBuffer(20, keyed, actions, "cpu", 2),
            "her": lambda: sb3buf.CompressedHerReplayBuffer(20, keyed, actions, None, "cpu", 2, copy_info_dict=True),
            "prioritized": lambda: prioritized(20, image, actions, "cpu", 2, alpha=0.5, n_steps=2, gamma=0.5),
            "prioritized-dict": lambda: prioritized(20, keyed, actions, "cpu", 2, alpha=0.5),
        }[kind]()
    )

    def observe(time):
        goals = {"achieved_goal": np.full((2, 2), time * 1.0), "desired_goal": np.ones((2, 2))}
        return stack(time) if kind in ("replay", "prioritized") else {"observation": stack(time), **goals}

    for time in steps:
        infos = [{"TimeLimit.truncated": time == 8, "kept": (np.float32(time), [np.arange(2), None], {3: "x"})}] * 2
        done = np.array([time % 3 == 2, time % 5 == 4])
        buffer.add(observe(time), observe(time + 1), np.full((2, 2), time), np.array([time, -time]), done, infos)
        if isinstance(buffer, prioritized):
            buffer.update_priorities([time % 10 * 2 + 1], [time / 4])
    return buffer


def trajectory(steps=range(14), buffer=None):
    if buffer is None:
        space = spaces.Dict([("view", spaces.Box(0, 9, (3, 24, 40), np.uint8)), (5, spaces.MultiBinary(2))])
        buffer = sb3buf.TrajectoryBuffer(spaces.Tuple([space, spaces.Discrete(99, start=-1)]), 2, 10, seed=3)
    for time in steps:
        step = {"view": stack(time), 5: np.full((2, 2), time % 2)}, np.full(2, time)
        buffer.add_batch(step, done=[time % 3 == 2, False])
    return buffer


def ranked_trajectory(steps=range(14), buffer=None):
    if buffer is None:
        buffer = trajectory([])
        buffer.alpha = 0.5
    for time in steps:
        trajectory([time], buffer).update_priorities([2 * time + 1], [time / 4])
    return buffer


def unfilled():
    """Its file leaves out the rows at the end."""
    buffer = sb3buf.TrajectoryBuffer(picture(0), max_length=5000)
    for time in range(3):
        buffer.add(picture(time), done=time == 1)
    return buffer


def rollout():
    from oracle import ACTIONS, step

    buffer = sb3buf.CompressedRolloutBuffer(5, spaces.Box(0, 255, (3, 24, 40), np.uint8), ACTIONS, "cpu", n_envs=2)
    for time in range(5):
        buffer.add(*step(stack(time), 2))
    return buffer


def model(name):
    from stable_baselines3 import DQN, PPO
    from toys import Masks

    from sb3buf.envs import MaskCNN

    network = {"features_extractor_class": MaskCNN, "features_extractor_kwargs": {"features_dim": 4, "stride": 1}}
    shared = {"policy_kwargs": {**network, "net_arch": []}, "batch_size": 8, "seed": 0, "device": "cpu"}
    options = {"compression_method": sb3buf.codecs.get("gzip1")}
    replaying = {"buffer_size": 50, "learning_starts": 8, "n_steps": 3, **shared}
    if name == "dqn":
        return sb3buf.compress(DQN("CnnPolicy", Masks(), **replaying), **options)
    if name == "compressed":
        return sb3buf.compressed(DQN, **options)("CnnPolicy", Masks(), **replaying)
    if name == "prioritized":
        return sb3buf.PrioritizedDQN("CnnPolicy", Masks(), alpha=0.5, double_q=True, **replaying, **options)
    buffer = {"rollout_buffer_class": sb3buf.CompressedRolloutBuffer, "rollout_buffer_kwargs": options}
    return PPO("CnnPolicy", Masks(), n_steps=8, **buffer, **shared)


def build(name):
    if name.startswith("array-"):
        dense, options = arrays()[name.removeprefix("array-")]
        return sb3buf.CompressedArray.from_array(dense, **options)
    others = {
        "trajectory": trajectory,
        "ranked-trajectory": ranked_trajectory,
        "rollout": rollout,
        "unfilled": unfilled,
    }
    return others.get(name, lambda: replay(name))()


PRIORITIZED = ["prioritized", "prioritized-dict"]
BUFFERS = ["trajectory", "replay", "dict-replay", "her", *PRIORITIZED]
FILES = [*(f"array-{name}" for name in arrays()), *BUFFERS, "ranked-trajectory"]
PICKLES = ["array-tiles", "trajectory", "replay", "dict-replay", "her", "rollout"]  # in every format
SNAPSHOTS = ["array-planes", "trajectory", "her", "prioritized"]
MODELS = {  # and their buffers' classes
    "ppo": sb3buf.CompressedRolloutBuffer,
    "dqn": sb3buf.CompressedReplayBuffer,
    "compressed": sb3buf.CompressedReplayBuffer,
    "prioritized": sb3buf.CompressedPrioritizedReplayBuffer,
}

if __name__ == "__main__":
    from safetensors.torch import save_file

    NEWEST.mkdir(exist_ok=True)
    for name in [*FILES, "unfilled"]:
        if not (path := NEWEST / f"{name}.sb3buf").exists():
            sb3buf.save(build(name), path)
    for name in PICKLES + PRIORITIZED:
        if not (path := NEWEST / f"{name}.pkl").exists():
            path.write_bytes(pickle.dumps(build(name), protocol=4))
    for name in SNAPSHOTS:
        if not (path := NEWEST / f"{name}.snapshot").exists():
            sb3buf.save(build(name), path, incremental=True)
    for name, setting in SETTINGS.items():
        if not (path := fixture(f"{name}.frame")).exists():
            path.write_bytes(sb3buf.codecs.get(setting).encode(np.tile(picture(3), (3, 3))))
    for name in MODELS:
        if not (path := NEWEST / f"model-{name}.zip").exists():
            trained = model(name).learn(16)
            trained.save(path)
            weights = {key: tensor.clone() for key, tensor in trained.policy.state_dict().items()}
            save_file(weights, path.with_suffix(".safetensors"))
