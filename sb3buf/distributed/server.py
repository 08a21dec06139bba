"""PolicyServer: a VecEnv whose games run elsewhere."""

import copy
import os
import threading
import time
import warnings
import weakref
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3buf.buffers.nests import unflatten
from sb3buf.distributed._listener import Episode, Listener
from sb3buf.distributed._observations import batch, interrupted, subspaces


class PolicyServer(VecEnv):
    """A VecEnv that any :class:`PolicyClient` can feed. It listens until it is closed or collected.

    Each env plays the next episode that any client begins. A step waits for all ``n_envs`` of them.

    :param observation_space: of a single frame; wrap the server in ``VecFrameStack`` to stack them.
    :param action_space: a Box, Discrete, MultiDiscrete or MultiBinary.
    :param n_envs: how many clients play at once.
    :param host: the address to listen on. Any but loopback needs a token.
    :param port: 0 takes a free one; ``address`` says which.
    :param token: a secret that clients must present.
    :param step_timeout: seconds that a client may take over a step before it is dropped, or None.
    :param wait_timeout: seconds to wait for a new episode before raising TimeoutError, or None.
    :param reset_timeout: seconds for which ``reset`` plays running episodes on before raising TimeoutError, or None.
    :param endless: the games never end, so ``reset`` goes on from their current frames.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        n_envs: int = 1,
        *,
        host: str = "127.0.0.1",
        port: int = 9900,
        token: str | None = None,
        step_timeout: float | None = 60.0,
        wait_timeout: float | None = None,
        reset_timeout: float | None = 600.0,
        endless: bool = False,
    ) -> None:
        if not all(key is None or isinstance(key, str) for key in subspaces(observation_space)):
            raise ValueError(f"observations are arrays, or a Dict of them with string keys, not {observation_space}")
        if not isinstance(action_space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"actions are a Box, Discrete, MultiDiscrete or MultiBinary, not {action_space}")
        if not isinstance(n_envs, int) or n_envs < 1:
            raise ValueError(f"n_envs must be a positive integer, not {n_envs!r}")
        timeouts = {"step_timeout": step_timeout, "wait_timeout": wait_timeout, "reset_timeout": reset_timeout}
        for name, seconds in timeouts.items():
            if seconds is not None and not 0 < seconds < np.inf:
                raise ValueError(f"{name} must be a positive number of seconds or None, not {seconds!r}")
        self.render_mode = None
        super().__init__(n_envs, observation_space, action_space)
        self._step_timeout, self._wait_timeout = step_timeout, wait_timeout
        self._reset_timeout = reset_timeout
        self._endless = endless
        self._random_actions = copy.deepcopy(action_space)  # the model draws from the original
        self._random_actions.seed(0)
        self._episodes: dict[int, Episode] = {}
        self._asked: set[int] = set()  # envs whose action has gone out, and whose reply has not been read
        self._can_step = False  # whether the caller has seen the frames that the games are at
        self._listener = Listener(observation_space, action_space, n_envs, host, port, token, step_timeout)
        weakref.finalize(self, _close_dropped, os.getpid(), self._listener).atexit = False
        self.address = self._listener.address
        """What a client connects to."""

    def reset(self) -> VecEnvObs:
        """Wait until every env is at the start of an episode. A running one is played to its end at random."""
        self._check_open()
        self._can_step = False
        for env in sorted(self._asked):
            self._advance(env)
        if not self._endless:
            self._finish_episodes()
        for env, episode in list(self._episodes.items()):
            if not episode.is_connected:  # its client has left since the last step
                del self._episodes[env]
        return self._observe()

    def step_async(self, actions: np.ndarray) -> None:
        self._check_open()
        if not self._can_step:
            raise RuntimeError("call step_wait() or reset() first" if self._asked else "call reset() before step()")
        values, shape = np.asarray(actions, self.action_space.dtype), (self.num_envs, *(self.action_space.shape or ()))
        if values.size != np.prod(shape):
            raise ValueError(f"actions have shape {values.shape}, but {shape} is expected")
        self._can_step = False
        for env, action in enumerate(values.reshape(shape).tolist()):
            self._ask(env, action)

    def step_wait(self) -> VecEnvStepReturn:
        if len(self._asked) < self.num_envs:
            raise RuntimeError("call step_async() first")
        rewards, dones, infos = zip(*map(self._advance, range(self.num_envs)), strict=True)
        return self._observe(), np.array(rewards, np.float32), np.array(dones), list(infos)

    def close(self) -> None:
        self._listener.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name not in ("render_mode", "observation_space", "action_space"):
            raise AttributeError(f"a PolicyServer's games run elsewhere, so it cannot read their {attr_name!r}")
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"a PolicyServer's games run elsewhere, so it cannot set their {attr_name!r}")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"a PolicyServer's games run elsewhere, so it cannot call their {method_name!r}")

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        each = options if isinstance(options, list) else [options]
        if any(each):
            raise ValueError(f"a PolicyServer's games reset themselves, so it cannot give them the options {options}")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _check_open(self) -> None:
        if self._listener.closed:
            raise RuntimeError("this PolicyServer is closed")

    def _finish_episodes(self) -> None:
        """A remote game cannot be restarted from here, and the rest of its episode must not pass for a whole one."""
        started = time.monotonic()
        while True:
            running = [env for env, episode in self._episodes.items() if episode.has_acted]
            if not running:
                return
            if self._reset_timeout is not None and time.monotonic() - started > self._reset_timeout:
                raise TimeoutError(
                    f"reset() played for reset_timeout={self._reset_timeout} s, and the episodes of envs {running} "
                    "have not ended. Raise that, or give PolicyServer endless=True if the games never end"
                )
            for env in running:
                self._ask(env, np.asarray(self._random_actions.sample()).tolist())
            for env in running:
                self._advance(env)

    def _ask(self, env: int, action: object) -> None:
        self._episodes[env].act(action)
        self._asked.add(env)

    def _advance(self, env: int) -> tuple[float, bool, dict[str, Any]]:
        episode = self._episodes[env]
        reply = episode.reply(self._step_timeout)
        self._asked.remove(env)
        if isinstance(reply, str):
            del self._episodes[env]
            self._check_open()
            message = f"client {episode.client} was dropped, and its episode ends as truncated: {reply}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return 0.0, True, interrupted(self.observation_space, episode.observation, reply)
        done = reply.type == "end"
        info = {**reply.info, "TimeLimit.truncated": done and reply.truncated}
        episode.observation = reply.observation
        if done:
            del self._episodes[env]
            info["terminal_observation"] = unflatten(reply.observation, self.observation_space)
        return reply.reward, done, info

    def _observe(self) -> VecEnvObs:
        for env in range(self.num_envs):
            if env not in self._episodes:
                self._episodes[env] = self._listener.next_episode(self._wait_timeout)
                self.reset_infos[env] = self._episodes[env].info
        self._can_step = True
        return batch(self.observation_space, [self._episodes[env].observation for env in range(self.num_envs)])


def _close_dropped(owner: int, listener: Listener) -> None:
    """The collector may call this on one of the listener's own threads, which closing waits for."""
    if os.getpid() == owner and not listener.closed:  # a forked child shares its parent's sockets
        threading.Thread(target=listener.close, daemon=True).start()
