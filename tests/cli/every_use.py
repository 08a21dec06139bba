"""Every kind of use that might hand a kernel an array of a new type, for which numba would compile it anew."""

import gc
import pickle
from itertools import pairwise, product
from unittest.mock import patch

import numba
import numpy as np
import samples
from oracle import ACTIONS, box, noise, step, transition

import sb3buf
from sb3buf import hub
from sb3buf.storage import housekeeping

DTYPES = bool, np.uint8, np.int16, np.float32, np.float64, np.complex128


def kernels():
    dispatchers = [it for it in gc.get_objects() if type(it) is numba.core.registry.CPUDispatcher]
    return [it for it in dispatchers if type(it._cache).__name__ == "KernelCache"]


def variants():
    """Each kernel, with each set of types that it has been compiled or loaded for."""
    return {f"{it.__module__}.{it.__name__}{types}" for it in kernels() for types in it.signatures}


def guises(array):
    """The same values as they are, read-only, with gaps in memory, and with their second axis last in memory."""
    array = np.asarray(array)
    yield array
    yield frozen(array)
    yield np.stack([array, array], axis=-1)[..., 0]
    if array.ndim > 1:
        yield np.moveaxis(frozen(np.moveaxis(array, 1, -1)), -1, 1)


def frozen(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def indices():
    for dtype in (np.int64, np.int32, np.uint8):
        yield from guises(np.array([0, 2, 1], dtype))


def use_codecs_alone(folder):
    for name, dtype in product(sb3buf.codecs.names(), DTYPES):
        codec = sb3buf.codecs.get(name)
        for frame in guises(samples.views(1)[0].astype(dtype)):
            codec.decode(codec.encode(frame), np.empty(frame.shape, dtype))


def use_arrays(folder):
    for frames, options in samples.arrays().values():
        for given in guises(frames[:6]):
            array = sb3buf.CompressedArray.from_array(given, **options)
        for index in indices():
            array[index] = frozen(array[index])
    for dtype, axis in product(DTYPES, (1, 2, 3)):
        speckle = np.random.default_rng(0).integers(1 << 16, size=(6, 4, 32, 40))
        for frames in (speckle, samples.views(6)):
            sb3buf.CompressedArray.from_array(frozen(np.moveaxis(frames, 1, axis).astype(dtype)))[:]


def use_wide_references(folder):
    for method in ("tiles", "gzip"):
        with patch.object(housekeeping, "_MOST_NARROW_FRAMES", 2):
            array = sb3buf.CompressedArray.from_array(samples.scroller(40), compression_method=method)
        assert array.store.index.by_slot.dtype == np.uint64
        array[:3] = array[3:6]
        pickle.loads(pickle.dumps(array))[:]


def use_a_directory(folder):
    np.save(f"{folder}/noise.npy", noise(np.random.default_rng(0), (80, 1, 64, 64)))
    frames = np.load(f"{folder}/noise.npy", mmap_mode="r")
    for method in ("auto", "none", "edges", "tiles", "matches", "planes", "zstd"):
        options = {"compression_method": method, "directory": folder}
        buffer = sb3buf.CompressedReplayBuffer(60, box((64, 64)), ACTIONS, "cpu", **options)
        for obs, next_obs in pairwise(frames):
            buffer.add(*transition(obs, next_obs, 1))
        buffer.sample(8)
        sb3buf.CompressedArray.from_array(frames, **options)[:]


def use_stored_buffers(folder):
    for name in [*samples.BUFFERS, "ranked-trajectory", "array-planes"]:
        built = samples.build(name)
        loaded = [pickle.loads(pickle.dumps(built, protocol=5))]
        for incremental in (False, True):
            path = f"{folder}/{name}-{incremental}"
            sb3buf.save(built, path, incremental=incremental)
            loaded.append(sb3buf.load(path, mmap=True))
        for buffer in loaded:
            if name.startswith("array"):
                buffer[1:3] = buffer[:2]
            elif "trajectory" in name:
                samples.trajectory(range(3), buffer).sample(4, 2)
            elif name != "her":  # which needs an env to sample
                samples.replay(name, range(3), buffer).sample(4)


def use_samplers(folder):
    replay = samples.build("prioritized")
    recording = samples.build("ranked-trajectory")
    for index in indices():
        replay.gather(index)
        recording.gather(index + 10, 2)
        for dtype in (np.float64, np.float32, np.int64):
            for priorities in guises(np.ones(3, dtype)):
                replay.update_priorities(index, priorities)
                recording.update_priorities(index + 10, priorities)
    for count, cross_episodes in product((int, np.int64), (False, True)):
        recording.sample(count(4), count(2), cross_episodes=cross_episodes)
        samples.build("trajectory").sample(count(4), count(9), cross_episodes=cross_episodes)
        flat = sb3buf.TrajectoryBuffer.from_arrays({"action": np.zeros((6, 2))}, max_length=count(6))
        flat.sample(count(2), offsets={"action": np.array([-1, 1], count)})
        space = box((3, 24, 40))
        returns = {"n_steps": count(2), "gamma": 0.5}
        buffer = sb3buf.CompressedPrioritizedReplayBuffer(count(20), space, ACTIONS, "cpu", count(2), **returns)
        for time in range(4):
            buffer.add(*transition(samples.stack(time), samples.stack(time + 1), 2))
        buffer.sample(count(4))


def use_real_frames(folder):
    for name in ("masks", "rgb"):
        frames = hub.load_recording(name).fields["observation"][:10]
        envs = frames.shape[1]
        rollout = sb3buf.CompressedRolloutBuffer(10, box(frames.shape[2:]), ACTIONS, "cpu", n_envs=envs)
        for obs in frames:
            rollout.add(*step(obs, envs))
        list(rollout.get(4))


USES = [use for name, use in globals().copy().items() if name.startswith("use_")]
