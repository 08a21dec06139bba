"""What runs in a Ray actor, and the messages that it exchanges with RayVecEnv.

A *call* is a function of an env with its other arguments, pickled. A *request* is a list of calls or of actions, each
with the number of its env. Requests and replies travel as compressed bytes, since Ray would hand over read-only arrays.

This module imports no SB3, so an actor loads torch only if its envs do.
"""

import copy
import io
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from ray import cloudpickle
from zstandard import DICT_TYPE_RAWCONTENT, ZstdCompressionDict, ZstdCompressor, ZstdDecompressor

from sb3buf import codecs
from sb3buf.distributed._observations import Parts, subspaces, to_parts

# An observation, a reward, an info, and the info of the reset if the episode ended.
Step = tuple[Parts, float, dict, dict | None]

_CODEC = codecs.get("auto")
_SMALLEST_ENCODED_BYTES = 256


class _Pickler(cloudpickle.CloudPickler):
    """Encodes every large array, be it an observation, a terminal one, a rendered image or part of an info."""

    def reducer_override(self, obj: object) -> Any:
        if type(obj) is np.ndarray and obj.dtype.kind in "biuf" and obj.nbytes >= _SMALLEST_ENCODED_BYTES:
            return _decode, (_CODEC.encode(obj), obj.shape, obj.dtype.str)
        return super().reducer_override(obj)


def _decode(data: bytes, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return _CODEC.decode(data, np.empty(shape, dtype))


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def make_call(function: Callable, *arguments: object) -> bytes:
    """The call ``function(env, *arguments)``, with the arguments as they are at this moment."""
    return _dumps((function, arguments))


def sample_messages() -> bytes:
    """A typical step, both ways. The learner makes this and gives it to its actors, so that all have the same."""
    actions = [(0, np.zeros(6, np.int64)), (1, np.ones(6, np.int64)), (2, np.int64(0))]
    frames = np.zeros((2, 1, 16, 16), np.uint8)
    steps = [({None: frame}, 0.0, {"TimeLimit.truncated": False}, None) for frame in frames]
    return _dumps(actions) + _dumps(steps)


class Messages:
    """Pickles that are compressed against a sample, because a pickle's own words take as much room as a mask does."""

    def __init__(self, sample: bytes) -> None:
        self.sample = sample
        dictionary = ZstdCompressionDict(sample, DICT_TYPE_RAWCONTENT)
        self._compressor = ZstdCompressor(dict_data=dictionary)
        self._decompressor = ZstdDecompressor(dict_data=dictionary)

    def pack(self, message: object) -> bytes:
        return self._compressor.compress(_dumps(message))

    def unpack(self, data: bytes) -> Any:
        return pickle.loads(self._decompressor.decompress(data))


class EnvGroup:
    """The envs of one actor, by their numbers in the RayVecEnv."""

    def __init__(self, sample: bytes) -> None:
        self._messages = Messages(sample)
        self._envs: dict[int, gym.Env] = {}

    def build(self, request: bytes) -> bool:
        """Take each env's history: the call that builds the env, which takes no env, and the calls that changed it.

        The reply is True, which tells the learner that the actor lives.
        """
        for number, (first_call, *later_calls) in self._messages.unpack(request).items():
            env_fn, _ = pickle.loads(first_call)
            env = env_fn()
            if not isinstance(env, gym.Env):
                raise TypeError(f"each of env_fns must return a gymnasium.Env, not {type(env).__name__}")
            if any(env.unwrapped is other.unwrapped for other in self._envs.values()):
                raise ValueError("env_fns returned the same env twice; each call must build a new one")
            self._envs[number] = env
            for call in later_calls:
                self._run(number, call)
        return True

    def run(self, request: bytes) -> bytes:
        """Make some calls, and reply with the list of their results."""
        calls = self._messages.unpack(request)
        return self._messages.pack([self._run(number, call) for number, call in calls])

    def step(self, request: bytes) -> bytes:
        """Take an action in each env, and reply with the list of their steps."""
        actions = self._messages.unpack(request)
        return self._messages.pack([step(self._envs[number], action) for number, action in actions])

    def close(self) -> None:
        """Close every env, even after one has raised."""
        with ExitStack() as stack:
            for env in self._envs.values():
                stack.callback(env.close)

    def _run(self, number: int, call: bytes) -> object:
        # Each call is unpickled alone, so that no two envs share an argument.
        function, arguments = pickle.loads(call)
        return function(self._envs[number], *arguments)


# What is done to an env. These functions treat it as DummyVecEnv does.


def reset(env: gym.Env, seed: int | None, options: dict) -> tuple[Parts, dict]:
    maybe_options = {"options": options} if options else {}
    obs, info = env.reset(seed=seed, **maybe_options)
    return to_parts(obs, subspaces(env.observation_space)), info or {}


def step(env: gym.Env, action: object) -> Step:
    obs, reward, terminated, truncated, info = env.step(action)
    info["TimeLimit.truncated"] = truncated and not terminated
    reset_info = None
    if terminated or truncated:
        info["terminal_observation"] = copy.deepcopy(obs)  # the reset may draw into the same array
        obs, reset_info = env.reset()
        reset_info = reset_info or {}
    parts = to_parts(obs, subspaces(env.observation_space))
    return parts, np.asarray(reward, np.float32).item(), info, reset_info


def call_method(env: gym.Env, name: str, args: tuple, kwargs: dict) -> object:
    return env.get_wrapper_attr(name)(*args, **kwargs)
