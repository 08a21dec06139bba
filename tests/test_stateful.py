"""Any order of adding, sampling, editing, copying and saving agrees with stock SB3, or raises and changes nothing."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from oracle import ACTIONS, assert_same_epoch, assert_same_samples, assert_same_slots, box, noise, step, transition
from stable_baselines3.common import buffers as stock

import sb3buf

FRAMES = st.tuples(
    st.sampled_from([(1, 13, 17), (3, 9, 20), (16, 21, 1), (12, 15, 3), (25, 26), (150,), (2,)]),
    st.sampled_from(["uint8", "uint8", "bool", "int16", "float32", "float64"]),
    st.integers(1, 4),
    st.sampled_from([0, -1]),
)
COLUMNS = st.sampled_from(["observations", "next_observations"])


class Camera:
    """One key's observations: stacks of frames that drift, cut, go blank or turn to noise."""

    def __init__(self, random, n_envs, shape, dtype, depth, axis):
        self.random, self.axis = random, axis
        self.values = noise(random, (4,), dtype)
        self.frames = [[np.zeros(shape, dtype)] * depth for _ in range(n_envs)]
        self.space = box(self.observe().shape[1:], dtype)

    def observe(self):
        return np.stack([np.concatenate(frames, self.axis) for frames in self.frames])

    def advance(self, env, content):
        frame = self.frames[env][-1].copy()
        if content == "noise":
            frame = noise(self.random, frame.shape, frame.dtype)
        elif content == "blank":
            frame[...] = 0
        elif content == "drift":
            start = self.random.integers(frame.size)
            frame.reshape(-1)[start : start + 9] = self.random.choice(self.values)
        self.frames[env] = [*self.frames[env][1:], frame]

    def restart(self, env, repeat):
        self.advance(env, "drift")
        first = self.frames[env][-1]
        self.frames[env] = [first if repeat else np.zeros_like(first)] * (len(self.frames[env]) - 1) + [first]


class Buffers(RuleBasedStateMachine):
    @initialize(
        frames=st.lists(FRAMES, min_size=1, max_size=2),
        n_envs=st.integers(1, 3),
        size=st.integers(1, 120),
        method=st.sampled_from(["auto", "auto", "auto", "plain", *sb3buf.codecs.names()]),
        n_steps=st.sampled_from([1, 1, 3]),
        seed=st.integers(0, 99),
    )
    def build(self, frames, n_envs, size, method, n_steps, seed):
        self.random, self.n_envs = np.random.default_rng(seed), n_envs
        self.cameras = {f"key{n}": Camera(self.random, n_envs, *frame) for n, frame in enumerate(frames)}
        keyed = len(frames) > 1
        space = (
            spaces.Dict({key: it.space for key, it in self.cameras.items()}) if keyed else self.cameras["key0"].space
        )
        returns = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 and not keyed else {}
        replay = stock.DictReplayBuffer if keyed else stock.NStepReplayBuffer if returns else stock.ReplayBuffer
        rollout = stock.DictRolloutBuffer if keyed else stock.RolloutBuffer
        arguments, options = (space, ACTIONS, "cpu"), {"n_envs": n_envs, "compression_method": method}
        self.ours = sb3buf.CompressedReplayBuffer(size, *arguments, **returns, **options)
        self.stock = replay(size, *arguments, n_envs=n_envs, **returns)
        self.rollouts = [
            sb3buf.CompressedRolloutBuffer(23, *arguments, **options),
            rollout(23, *arguments, n_envs=n_envs),
        ]

    def observe(self):
        observations = {key: camera.observe() for key, camera in self.cameras.items()}
        return observations if len(observations) > 1 else observations["key0"]

    @rule(
        count=st.integers(1, 45),
        content=st.sampled_from(["drift", "drift", "noise", "blank", "still"]),
        ending=st.sampled_from([0, 0.1, 1]),
        repeat=st.booleans(),
    )
    def add(self, count, content, ending, repeat):
        for _ in range(count):
            obs, done = self.observe(), self.random.random(self.n_envs) < ending
            for camera in self.cameras.values():
                for env in range(self.n_envs):
                    camera.advance(env, content)
            cut = done & (self.random.random(self.n_envs) < 0.5)
            arguments = transition(obs, self.observe(), self.n_envs, done, cut, self.random.random())
            if self.stock.pos < len(self.stock.rewards):
                for buffer in (self.ours, self.stock):
                    buffer.add(*arguments)
            else:  # buffer_size was put where the position never meets it
                with pytest.raises(IndexError):
                    self.ours.add(*arguments)
            for buffer in self.rollouts:
                buffer.add(*step(obs, self.n_envs))
            if self.rollouts[1].full:
                assert_same_epoch(*self.rollouts, 16)
                for buffer in self.rollouts:
                    buffer.reset()
            for camera in self.cameras.values():
                for env in np.flatnonzero(done):
                    camera.restart(env, repeat)

    @precondition(lambda self: 0 < self.stock.size() <= len(self.stock.rewards))
    @rule(batch_size=st.integers(1, 40), seed=st.integers(0, 99))
    def sample(self, batch_size, seed):
        assert_same_samples(self.ours, self.stock, batch_size, seed)

    @rule()
    def reset(self):
        self.ours.reset()
        self.stock.reset()

    @rule(share=st.sampled_from([0.3, 0.7, 1.0]), steps=st.integers(1, 30))
    def resize(self, share, steps):
        size = max(int(share * len(self.stock.rewards)), 1)
        if self.stock.pos < len(self.stock.rewards):
            self.ours.buffer_size = self.stock.buffer_size = size
        for buffer in self.rollouts:
            buffer.buffer_size = steps
            buffer.reset()

    def places(self, name):
        """For each replay buffer, the mapping and the key at which its first array of that name lies."""
        keyed = len(self.cameras) > 1
        return [(getattr(it, name), "key0") if keyed else (vars(it), name) for it in (self.ours, self.stock)]

    @rule(name=COLUMNS, edit=st.sampled_from([np.array, np.flipud, copy.deepcopy, np.zeros_like]))
    def replace(self, name, edit):
        for holder, key in self.places(name):
            holder[key] = edit(holder[key]) if edit is copy.deepcopy else np.array(edit(holder[key][:]))

    @rule(name=COLUMNS, count=st.integers(1, 60))
    def overwrite(self, name, count):
        (mine, key), (theirs, _) = self.places(name)
        rows, envs = self.random.integers(theirs[key].shape[:2], size=(count, 2)).T
        for row, env in zip(rows, envs, strict=True):
            mine[key][row, env] = theirs[key][row, env] = noise(self.random, theirs[key].shape[2:], theirs[key].dtype)

    @rule(name=COLUMNS)
    def replace_by_too_many_rows(self, name):
        (holder, key), _ = self.places(name)
        before, obs = holder[key], self.observe()
        holder[key] = np.concatenate([before[:], before[:]])
        for use in (lambda: self.ours.add(*transition(obs, obs, self.n_envs)), lambda: pickle.dumps(self.ours)):
            with pytest.raises(ValueError, match="rows, envs"):
                use()
        holder[key] = before

    @rule(how=st.sampled_from(["pickle", "deepcopy", "file", "mmap"]))
    def reload(self, how):
        self.rollouts[0] = pickle.loads(pickle.dumps(self.rollouts[0]))
        if how in ("pickle", "deepcopy"):
            self.ours = pickle.loads(pickle.dumps(self.ours)) if how == "pickle" else copy.deepcopy(self.ours)
            return
        with tempfile.TemporaryDirectory() as folder:
            sb3buf.save(self.ours, Path(folder, "buffer"))
            self.ours = sb3buf.load(Path(folder, "buffer"), mmap=how == "mmap")

    @invariant()
    def every_slot_agrees(self):
        assert_same_slots(self.ours, self.stock)
        assert self.ours.buffer_size == self.stock.buffer_size


TestBuffers = Buffers.TestCase
TestBuffers.settings = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=120,
    stateful_step_count=24,
    suppress_health_check=list(HealthCheck),
)
