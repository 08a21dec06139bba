"""Unless a CUDA device decodes them, batches reach any device as SB3's do: by a plain copy, which blocks."""

import warnings

import numpy as np
import pytest
import torch as th
from oracle import assert_same, step
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import Pixels, Reach, transitions

import sb3buf

KINDS = ["replay", "keyed", "n-step", "prioritized", "her", "rollout", "trajectory"]


class Copies(th.overrides.TorchFunctionMode):
    """Plays a device that this machine need not have, and lists each call that pins memory or does not block."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.count = 0
        self.unsafe = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is th.device:  # which only names one
            return function(*args, **kwargs)
        if kwargs.pop("non_blocking", False) or kwargs.pop("pin_memory", False) or function is th.Tensor.pin_memory:
            self.unsafe.append(function)
        args = [self.on_the_host(value) for value in args]
        kwargs = {name: self.on_the_host(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)

    def on_the_host(self, value):
        if isinstance(value, th.device | str) and str(value).startswith(self.device):
            self.count += 1
            return "cpu"
        return value


def sampler(kind, decode_on="cpu"):
    """A filled buffer, and a call that draws the same batch each time."""
    toy = Reach(shape=(24, 32, 1)) if kind == "her" else Pixels((24, 32, 1), keyed=kind == "keyed")
    env = DummyVecEnv([lambda: toy])
    steps = list(transitions(env, 40))
    arguments = 40, env.observation_space, env.action_space
    options = {"device": "cpu", "decode_on": decode_on}

    if kind == "trajectory":
        frames = np.stack([added[0] for added in steps])  # one window, so every draw is the same
        buffer = sb3buf.TrajectoryBuffer.from_arrays({"image": frames}, decode_on=decode_on)
        return buffer, lambda: buffer.sample(2, 40, cross_episodes=True)
    if kind == "rollout":
        buffer = sb3buf.CompressedRolloutBuffer(*arguments, **options)
        for added in steps:
            buffer.add(*step(added[0], 1))
        return buffer, lambda: (np.random.seed(0), list(buffer.get(16)))[1]

    if kind == "her":
        buffer = sb3buf.CompressedHerReplayBuffer(*arguments, env, **options)
    elif kind == "prioritized":
        buffer = sb3buf.CompressedPrioritizedReplayBuffer(*arguments, **options)
    else:
        buffer = sb3buf.CompressedReplayBuffer(*arguments, n_steps=3 if kind == "n-step" else 1, gamma=0.9, **options)
    for added in steps:
        buffer.add(*added)
    return buffer, lambda: (np.random.seed(0), buffer.sample(8))[1]


def quiet_sampler(kind, decode_on):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "decode_on='gpu' needs a CUDA device")
        return sampler(kind, decode_on)


@pytest.mark.parametrize(
    ("kind", "device", "decode_on"),
    [
        *((kind, device, "cpu") for kind in KINDS[:-1] for device in ("cuda", "mps")),  # trajectories give arrays then
        *((kind, "mps", "gpu") for kind in KINDS),
    ],
)
def test_no_copy_is_pinned_or_asynchronous(kind, device, decode_on):
    buffer, draw = quiet_sampler(kind, decode_on)
    buffer.device = th.device("cpu")
    expected = draw()
    buffer.device = th.device(device, 0)
    with Copies(device) as copies:
        batch = draw()
    assert_same(batch, expected)
    assert copies.count and not copies.unsafe


@pytest.mark.parametrize("decode_on", ["cpu", "gpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_torch_s_default_device_changes_no_batch(kind, decode_on):
    buffer, draw = quiet_sampler(kind, decode_on)
    buffer.device = th.device("cpu")
    expected = draw()
    with th.device("meta"):
        batch = draw()
    assert_same(batch, expected)
