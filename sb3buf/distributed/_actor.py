"""What runs in a Ray actor. It imports no SB3, so an actor loads torch only if its envs do."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from sb3buf.distributed._messages import Messages
from sb3buf.distributed._observations import Parts, subspaces
from sb3buf.storage.inputs import as_numbers, fit_batch, fit_dtype


class EnvGroup:
    """Several envs, stepped as DummyVecEnv steps them."""

    def __init__(self, sample: bytes) -> None:
        self._envs: list[gym.Env] = []
        self._messages = Messages(sample)

    def call(self, request: bytes) -> bytes:
        """Run a method for some envs."""
        method, jobs = self._messages.unpack(request)
        return self._messages.pack([getattr(self, method)(*job) for job in jobs])

    def run(self, at: int, packed_call: bytes) -> Any:
        """Unpack a call for this env alone, so that it shares no argument with the others of its actor."""
        method, arguments = self._messages.unpack(packed_call)
        return getattr(self, method)(at, *arguments)

    def make(self, _: int, env_fn: Callable[[], gym.Env]) -> None:
        env = env_fn()
        if not isinstance(env, gym.Env):
            raise TypeError(f"each of env_fns must return a gymnasium.Env, not {type(env).__name__}")
        if any(env.unwrapped is other.unwrapped for other in self._envs):
            raise ValueError("env_fns returned the same env twice; each call must build a new one")
        self._envs.append(env)

    def reset(self, at: int, seed: int | None, options: dict[str, Any]) -> tuple[Parts, dict[str, Any]]:
        obs, info = self._envs[at].reset(seed=seed, **({"options": options} if options else {}))
        return self._parts(at, obs), info

    def step(self, at: int, action: Any) -> tuple[Parts, float, dict[str, Any], dict[str, Any] | None]:
        """The last item is the reset's info if the episode ended, and otherwise None."""
        obs, reward, terminated, truncated, info = self._envs[at].step(action)
        info["TimeLimit.truncated"], reset_info = truncated and not terminated, None
        if terminated or truncated:
            info["terminal_observation"] = copy.deepcopy(obs)  # the reset may draw into the same array
            obs, reset_info = self._envs[at].reset()
            reset_info = reset_info or {}
        return self._parts(at, obs), float(np.asarray(reward, np.float32).item()), info, reset_info

    def has_attr(self, at: int, name: str) -> bool:
        try:
            self.get_attr(at, name)
        except AttributeError:
            return False
        return True

    def get_attr(self, at: int, name: str) -> Any:
        return self._envs[at].get_wrapper_attr(name)

    def set_attr(self, at: int, name: str, value: Any) -> None:
        setattr(self._envs[at], name, value)

    def env_method(self, at: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.get_attr(at, name)(*args, **kwargs)

    def is_wrapped(self, at: int, wrapper: type) -> bool:
        env = self._envs[at]
        while isinstance(env, gym.Wrapper):
            if isinstance(env, wrapper):
                return True
            env = env.env
        return False

    def close(self) -> None:
        with ExitStack() as stack:  # it goes on past an env that raises
            for env in self._envs:
                stack.callback(env.close)

    def _parts(self, at: int, obs: Any) -> Parts:
        parts = {}
        for key, space in subspaces(self._envs[at].observation_space).items():
            name = "the observation" if key is None else f"observation {key!r}"
            shape = space.shape or ()
            values = as_numbers(obs if key is None else obs[key], name)
            values = fit_batch(values[None], 1, shape, name).reshape(shape)
            parts[key] = fit_dtype(values, np.dtype(space.dtype), name).copy()
        return parts
