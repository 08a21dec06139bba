"""Doom's views in one array, against the same views as the keys of a Dict."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
from gymnasium import spaces

import sb3buf
from benchmarks.markdown import Row
from sb3buf.envs import DoomEnv

STEPS = 2048
TURNS = 21
CHANNELS = {"screen": slice(0, 3), "mask": slice(3, 4), "depth": slice(4, 5)}
# The views, the frames in a stack, whether channels come last, and the dtype.
CASES = [
    (("screen", "mask"), 1, False, "uint8"),
    (("screen", "depth", "mask"), 1, False, "uint8"),
    (("screen", "mask"), 4, False, "uint8"),
    (("screen", "mask"), 1, True, "uint8"),
    (("screen", "mask"), 1, True, "float32"),
]


def play(steps: int) -> np.ndarray:
    random = np.random.default_rng(0)
    frames = []
    buttons = ["MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT", "ATTACK"]
    with DoomEnv("deathmatch", ("rgb", "mask", "depth"), buttons=buttons) as env:
        obs, _ = env.reset(seed=0)
        for _ in range(steps):
            frames.append(obs)
            obs, _, terminated, truncated, _ = env.step(random.choice([1, 1, 1, 2, 2, 3, 4]))
            if terminated or truncated:
                obs, _ = env.reset()
    return np.array(frames)


def filled(keys: dict[str, np.ndarray], stack: int, last: bool, dtype: str) -> sb3buf.CompressedReplayBuffer:
    """A replay buffer with a key for each array of frames."""

    def observe(step: int) -> dict[str, np.ndarray]:
        obs = {}
        for key, frames in keys.items():
            item = np.concatenate(frames[step : step + stack])
            if last:
                item = item.transpose(1, 2, 0)
            if dtype != "uint8":
                item = item / 255
            obs[key] = np.ascontiguousarray(item[None], dtype)
        return obs

    count = min(map(len, keys.values())) - stack
    space = spaces.Dict({key: spaces.Box(0, 255, it.shape[1:], it.dtype.type) for key, it in observe(0).items()})
    buffer = sb3buf.CompressedReplayBuffer(count, space, spaces.Discrete(2), "cpu")
    for step in range(count):
        buffer.add(observe(step), observe(step + 1), np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    return buffer


def time_ratio(buffers: list[sb3buf.CompressedReplayBuffer], batch_size: int) -> float:
    """The median of the first buffer's time over the second's, as they take turns to draw the same steps."""
    seconds = np.zeros((TURNS, 2))
    for turn in range(TURNS):
        for number, buffer in enumerate(buffers):
            np.random.seed(turn)
            start = perf_counter()
            buffer.sample(batch_size)
            seconds[turn, number] = perf_counter() - start
    return float(np.median(seconds[:, 0] / seconds[:, 1]))


def views(shrink: int) -> Iterator[Row]:
    frames = play(max(STEPS // shrink, 16))
    for names, stack, last, dtype in CASES:
        apart = {name: frames[:, CHANNELS[name]] for name in names}
        together = {"all": np.concatenate(list(apart.values()), axis=1)}
        buffers = [filled(keys, stack, last, dtype) for keys in (together, apart)]
        joined, keyed = (buffer.observation_nbytes for buffer in buffers)
        yield {
            "Views": " + ".join(names),
            "Stack": stack,
            "Channels": "last" if last else "first",
            "Dtype": dtype,
            "Size ÷ Dict": f"{joined / keyed:.3f}×",
            "Time ÷ Dict": time_ratio(buffers, 128),
        }
