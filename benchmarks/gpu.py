"""Batches on a GPU: from stock SB3, decoded on the host, and decoded on the device. It needs only shipped frames."""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

import sb3buf
from benchmarks.markdown import Row
from benchmarks.timing import steady_allocator
from sb3buf.gpu.support import SIMULATED
from sb3buf.hub import load_recording

_ENVS = 4


class Size(NamedTuple):
    steps: int
    side: int
    batches: tuple[int, ...]
    rounds: int


FULL, TINY = Size(2048, 84, (32, 256), 200), Size(4, 12, (1,), 1)


def gpu(shrink: int) -> Iterator[Row]:
    """In numba's simulator the workloads are tiny, and the times mean nothing."""
    if SIMULATED:
        device = "cpu"
        size = TINY
        machine = "numba's simulator"
    elif torch.cuda.is_available():
        device = "cuda"
        size = FULL._replace(rounds=max(FULL.rounds // shrink, 1))
        machine = torch.cuda.get_device_name()
    else:
        raise SystemExit("This needs a GPU and a CUDA build of torch.")
    yield {"GPU": machine, "torch": f"version {torch.__version__}"}
    steady_allocator()  # stock SB3 is at its best so, and the setting holds for all three
    for name, *workload in _workloads(size):
        yield from _measure(name, *workload, device, size)


def _workloads(size: Size) -> Iterator[tuple[str, np.ndarray, int, str]]:
    """A name, frames of (steps, envs, channels, height, width), how many make an observation, and a codec."""
    masks = load_recording("masks").fields["observation"][: size.steps]
    screens = load_recording("rgb").fields["observation"][:]
    ys, xs = (np.arange(size.side) * side // size.side for side in masks.shape[-2:])
    small = np.ascontiguousarray(masks[..., ys[:, None], xs])  # or take() would copy it all at each step
    yield "masks", small if SIMULATED else masks, 1, "auto"
    yield "Atari-sized stacks of masks", small, 4, "auto"
    yield "the same, in Atari's codec", small, 4, "tiles"
    # The recording is short, so each pass through it shows another part of the screen.
    corners = np.random.default_rng(0).integers(np.array(screens.shape[-2:]) - size.side, size=(size.steps, 2))
    passes = (screens[..., y : y + size.side, x : x + size.side] for y, x in corners)
    yield (
        "DrQ-sized stacks of RGB",
        np.stack(list(islice((it for each in passes for it in each), size.steps))),
        3,
        "auto",
    )


def _steps(frames: np.ndarray, stack: int) -> Iterator[tuple[Any, ...]]:
    """The arguments of ``add``, without end."""
    zeros, infos = np.zeros(_ENVS, np.float32), [{}] * _ENVS
    for step in cycle(range(len(frames))):
        window = frames.take(range(step, step + stack + 1), 0, mode="wrap")
        yield np.concatenate(window[:-1], 1), np.concatenate(window[1:], 1), zeros, zeros, zeros, infos


def _measure(name: str, frames: np.ndarray, stack: int, codec: str, device: str, size: Size) -> Iterator[Row]:
    space = spaces.Box(0, 255, (stack * frames.shape[2], *frames.shape[3:]), np.uint8)
    arguments = size.steps * _ENVS, space, spaces.Discrete(2), device, _ENVS
    buffers = [ReplayBuffer(*arguments)]
    buffers += [
        sb3buf.CompressedReplayBuffer(*arguments, compression_method=codec, decode_on=it) for it in ("cpu", "gpu")
    ]
    feeds = [_steps(frames, stack) for _ in buffers]
    for buffer, feed in zip(buffers, feeds, strict=True):
        for step in islice(feed, size.steps):
            buffer.add(*step)
    for batch_size in size.batches:
        stock, host, on_device = (_sampling(*pair, batch_size, size) for pair in zip(buffers, feeds, strict=True))
        _check_equal(buffers, batch_size)
        yield {
            "Frames": f"{name}, {space.shape}",
            "Codec": buffers[-1].memory_report().codec,
            "Batch": batch_size,
            "Stock, µs": stock,
            "Stock ÷ host": stock / host,
            "Stock ÷ device": stock / on_device,
        }


def _sampling(buffer: ReplayBuffer, feed: Iterator[tuple[Any, ...]], batch_size: int, size: Size) -> float:
    """A step is added before each batch, as in training, so the mirror always has something to catch up on."""
    return _seconds(lambda: buffer.sample(batch_size), lambda: buffer.add(*next(feed)), size)


def _seconds(call: Callable[[], Any], prepare: Callable[[], Any], size: Size) -> float:
    """The median time until a call's result is on the device. The first, which may compile, is left out."""
    wait, durations = (lambda: None) if SIMULATED else torch.cuda.synchronize, []
    for _ in range(1 + size.rounds):
        prepare()
        wait()
        start = perf_counter()
        _result = call()  # the previous batch is alive while this one is drawn, as in training
        wait()
        durations.append(perf_counter() - start)
    return median(durations[1:])


def _check_equal(buffers: list[ReplayBuffer], batch_size: int) -> None:
    batches = []
    for buffer in buffers:
        np.random.seed(0)
        batches.append(buffer.sample(batch_size)[:5])
    if not all(torch.equal(*pair) for batch in batches[1:] for pair in zip(batch, batches[0], strict=True)):
        raise RuntimeError("a batch differs from stock SB3's")
    if not buffers[-1].memory_report().device_bytes:
        raise RuntimeError("the device has not been decoding")
