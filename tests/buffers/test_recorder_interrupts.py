"""Recording on after a call has raised. The oracle is the diary that each env keeps of its own steps."""

import inspect
import itertools
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from test_vector_recorder import HAS_MODES, MODES

import sb3buf

FILES = {__file__, *map(inspect.getfile, [sb3buf.VecRecorder, sb3buf.VectorRecorder, DummyVecEnv, SyncVectorEnv])}


class Diarist(gym.Env):
    """No observation comes twice, in any env."""

    observation_space, action_space = gym.spaces.Box(0, 9999, (1,), np.int64), gym.spaces.Discrete(99)

    def __init__(self, longest):
        self.longest, self.clock, self.diary = longest, itertools.count(1000 * longest), {}

    def reset(self, *, seed=None, options=None):
        self.now, self.age = next(self.clock), 0
        return np.array([self.now]), {}

    def step(self, action):
        before, self.now, self.age = self.now, next(self.clock), self.age + 1
        self.diary[before] = int(action), self.now, self.age >= self.longest
        return np.array([self.now]), float(self.now), self.age >= self.longest, False, {}


MAKERS = [partial(Diarist, 2), partial(Diarist, 9)]


class Player:
    def __init__(self, mode):
        self.mode, self.turns = mode, itertools.count()
        if mode == "SB3":
            self.envs = DummyVecEnv(MAKERS)
            self.recorder = sb3buf.VecRecorder(self.envs, 50)
        elif mode == "lone":
            self.envs = SimpleNamespace(envs=[Diarist(2)])
            self.recorder = sb3buf.EnvRecorder(gym.wrappers.Autoreset(self.envs.envs[0]), 50)
        else:
            self.envs = SyncVectorEnv(MAKERS, copy=False, **({"autoreset_mode": mode} if HAS_MODES else {}))
            self.recorder = sb3buf.VectorRecorder(self.envs, 50)

    def reset(self):
        self.recorder.reset()

    def step(self):
        if self.mode == "Disabled" and (ended := self.envs._autoreset_envs.copy()).any():
            self.recorder.reset(options={"reset_mask": ended})
        self.recorder.step(np.full(() if self.mode == "lone" else 2, next(self.turns)))

    def step_wait(self):
        self.recorder.step_wait()

    def recorded(self):
        """The observations of the recording, once each step is known to be true and to lead to the next."""
        diary, seen = {now: it for env in self.envs.envs for now, it in env.diary.items()}, []
        for episode in self.recorder.buffer.episodes():
            observations, rewards = episode["observation"].ravel().tolist(), episode["reward"].tolist()
            steps = zip(episode["action"].tolist(), rewards, episode["terminated"].tolist(), strict=True)
            assert list(steps) == [diary.get(it) for it in observations]
            assert rewards[:-1] == observations[1:]
            assert episode["terminal_observation"].ravel().tolist() == (rewards * episode["terminated"]).tolist()
            seen += observations
        assert len(set(seen)) == len(seen)
        for episode in self.recorder.buffer.episodes(whole_only=True):
            longest = episode["observation"][0, 0] // 1000
            assert len(episode["reward"]) == longest, "a fragment counts as whole"
        return set(seen)


@contextmanager
def raising(error, at):
    """Raise before the line with this number among those that run in FILES."""
    lines, before = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == at:
            raise error
        return trace if frame.f_code.co_filename in FILES and frame.f_code.co_name != "raising" else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(("call", "error"), [("step", KeyboardInterrupt), ("reset", MemoryError)])
@pytest.mark.parametrize(
    ("mode", "then"), [*itertools.product(["SB3", *MODES], ["step", "reset"]), ("SB3", "step_wait")]
)
def test_the_recording_is_true_wherever_a_call_is_interrupted(mode, call, error, then):
    for earlier in (1, 2):  # the interrupted step ends an episode of env 0, or follows its end
        for line in itertools.count():
            player = Player(mode)
            player.reset()
            for _ in range(earlier):
                player.step()
            before = player.recorded()
            try:
                with raising(error, line):
                    getattr(player, call)()
                break
            except error:
                pass
            for name in (then, "step", "step", "step"):
                getattr(player, name)()
            assert player.recorded() >= before | set(list(player.envs.envs[1].diary)[-2:])
        assert line > 20


@pytest.mark.parametrize("call", ["step", "reset"])
@pytest.mark.parametrize("earlier", [1, 2])
def test_the_recording_of_a_lone_env_is_true_wherever_a_call_is_interrupted(call, earlier):
    for line in itertools.count():
        player = Player("lone")
        for name in ["reset", *["step"] * earlier]:
            getattr(player, name)()
        before = player.recorded()
        try:
            with raising(KeyboardInterrupt, line):
                getattr(player, call)()
            break
        except KeyboardInterrupt:
            for _ in range(4):
                player.step()
        assert player.recorded() >= before | {list(player.envs.envs[0].diary)[-1]}
    assert line > 10


@pytest.mark.parametrize("piped", [SubprocVecEnv, AsyncVectorEnv])
@pytest.mark.parametrize("call", ["step", "reset"])
def test_envs_in_processes_go_on_unless_they_owe_an_answer(piped, call):
    is_sb3 = piped is SubprocVecEnv
    envs = piped([partial(gym.make, "CartPole-v1")] * 2)
    recorder = (sb3buf.VecRecorder if is_sb3 else sb3buf.VectorRecorder)(envs, 50)
    try:
        calls = {"reset": recorder.reset, "step": partial(recorder.step, np.zeros(2, int))}
        recorder.reset()
        with mock.patch.object(recorder.buffer, "add_batch", side_effect=MemoryError), pytest.raises(MemoryError):
            calls["step"]()
        for _ in range(3):
            calls["step"]()
        assert len(recorder.buffer) == 2

        refusing = mock.patch.object(envs, "step_async" if call == "step" else "reset", side_effect=ValueError)
        with refusing, pytest.raises(ValueError):  # as a wrapper does for a bad action or seed
            calls[call]()
        calls["reset"]()
        calls["step"]()
        assert len(recorder.buffer) == 3

        last = (envs.remotes if is_sb3 else envs.parent_pipes)[-1]
        with mock.patch.object(last, "send", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            calls[call]()
        for each in calls.values():
            with pytest.raises(RuntimeError, match="Make the envs again"):
                each()
    finally:  # a plain close would wait for answers that never come
        for process in envs.processes:
            process.kill()  # a forked env inherits whatever handler of SIGTERM an earlier test has left
            process.join()
        envs.closed = True
