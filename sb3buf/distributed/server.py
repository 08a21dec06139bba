"""PolicyServer: a VecEnv whose games run elsewhere. ``_listener.py`` talks to the clients."""

import copy
import os
import threading
import time
import warnings
import weakref

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3buf.buffers.nests import LEAF_SPACES, unflatten
from sb3buf.distributed._listener import Episode, Listener
from sb3buf.distributed._observations import interrupted_info, stack, subspaces
from sb3buf.storage.inputs import check_count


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
        if not all(isinstance(key, str | None) for key in subspaces(observation_space)):
            raise ValueError(f"observations are arrays, or a Dict of them with string keys, not {observation_space}")
        if not isinstance(action_space, LEAF_SPACES):
            raise ValueError(f"actions are a Box, Discrete, MultiDiscrete or MultiBinary, not {action_space}")
        check_count(n_envs, "n_envs")
        for name, seconds in {"step": step_timeout, "wait": wait_timeout, "reset": reset_timeout}.items():
            if seconds is not None and not 0 < seconds < np.inf:
                raise ValueError(f"{name}_timeout must be a positive number of seconds or None, not {seconds!r}")
        self._wait_timeout = wait_timeout
        self._reset_timeout = reset_timeout
        self._endless = endless
        self.render_mode = None
        super().__init__(n_envs, observation_space, action_space)

        self._random_actions = copy.deepcopy(action_space)  # the model draws from the original
        self._random_actions.seed(0)
        self._episodes: dict[int, Episode] = {}  # by the env that plays each
        self._awaited: set[int] = set()  # the envs whose action has gone out, and whose reply has not been read
        self._can_step = False  # whether the caller has seen the frames that the games are at
        self._listener = Listener(observation_space, action_space, n_envs, host, port, token, step_timeout)
        weakref.finalize(self, _close_dropped, os.getpid(), self._listener).atexit = False
        self.address = self._listener.address
        """What a client connects to."""

    def reset(self) -> VecEnvObs:
        """Wait until every env is at the start of an episode. A running one is played to its end at random."""
        self._listener.check_open()
        self._can_step = False
        for env in sorted(self._awaited):  # those of a step that was interrupted
            self._receive_step(env)
        if not self._endless:
            self._finish_episodes()
        # A client may have left since the last step.
        self._episodes = {env: episode for env, episode in self._episodes.items() if episode.is_connected}
        return self._observe()

    def step_async(self, actions: np.ndarray) -> None:
        self._listener.check_open()
        if self._awaited:
            raise RuntimeError("call step_wait() or reset() first")
        if not self._can_step:
            raise RuntimeError("call reset() before step()")
        actions = np.asarray(actions, self.action_space.dtype)
        shape = (self.num_envs, *(self.action_space.shape or ()))
        if actions.size != np.prod(shape):
            raise ValueError(f"actions have shape {actions.shape}, but {shape} is expected")
        self._can_step = False
        for env, action in enumerate(actions.reshape(shape)):
            self._send_action(env, action)

    def step_wait(self) -> VecEnvStepReturn:
        if len(self._awaited) < self.num_envs:
            raise RuntimeError("call step_async() first")
        steps = [self._receive_step(env) for env in range(self.num_envs)]
        rewards, dones, infos = zip(*steps, strict=True)
        return self._observe(), np.array(rewards, np.float32), np.array(dones), list(infos)

    def close(self) -> None:
        self._listener.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list:
        if attr_name not in ("render_mode", "observation_space", "action_space"):
            raise AttributeError(f"a PolicyServer's games run elsewhere, so it cannot read their {attr_name!r}")
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"a PolicyServer's games run elsewhere, so it cannot set their {attr_name!r}")

    def env_method(self, method_name: str, *args: object, **kwargs: object) -> list:
        raise AttributeError(f"a PolicyServer's games run elsewhere, so it cannot call their {method_name!r}")

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        of_each_env = options if isinstance(options, list) else [options]
        if any(of_each_env):
            raise ValueError(f"a PolicyServer's games reset themselves, so it cannot give them the options {options}")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _finish_episodes(self) -> None:
        """Play the running episodes out. Their games cannot be restarted, and a part must not pass for an episode."""
        started = time.monotonic()
        while True:
            running = [env for env, episode in self._episodes.items() if episode.has_acted]
            if not running:
                return
            if self._reset_timeout and time.monotonic() - started > self._reset_timeout:
                raise TimeoutError(
                    f"reset() played for reset_timeout={self._reset_timeout} s, and the episodes of envs {running} "
                    "have not ended. Raise that, or give PolicyServer endless=True if the games never end"
                )
            for env in running:
                self._send_action(env, self._random_actions.sample())
            for env in running:
                self._receive_step(env)

    def _send_action(self, env: int, action: np.ndarray) -> None:
        episode = self._episodes[env]
        episode.has_acted = True
        episode.actions.put(action.tolist())
        self._awaited.add(env)

    def _receive_step(self, env: int) -> tuple[float, bool, dict]:
        """Wait for what an env's action led to: its reward, whether the episode has ended, and its info."""
        episode = self._episodes[env]
        reply = self._listener.await_reply(episode)
        self._awaited.remove(env)
        if isinstance(reply, str):
            del self._episodes[env]
            self._listener.check_open()
            warnings.warn(f"an episode ends as truncated, because {reply}", RuntimeWarning, stacklevel=2)
            return 0.0, True, interrupted_info(self.observation_space, episode.latest.observation, reply)

        episode.latest = reply
        done = reply.type == "end"
        info = {**reply.info, "TimeLimit.truncated": done and reply.truncated}
        if done:
            del self._episodes[env]
            info["terminal_observation"] = unflatten(reply.observation, self.observation_space)
        return reply.reward, done, info

    def _observe(self) -> VecEnvObs:
        """The frames of all envs. An env without an episode first waits for the next that any client begins."""
        observations = []
        for env in range(self.num_envs):
            if env not in self._episodes:
                self._episodes[env] = self._listener.next_episode(self._wait_timeout)
                self.reset_infos[env] = self._episodes[env].latest.info
            observations.append(self._episodes[env].latest.observation)
        self._can_step = True
        return stack(self.observation_space, observations)


def _close_dropped(owner: int, listener: Listener) -> None:
    """Close the listener of a server that was collected.

    That takes a new thread, because the collector may run on one of the listener's own, which closing waits for.
    """
    if os.getpid() == owner and not listener.closed:  # a forked child shares its parent's sockets
        threading.Thread(target=listener.close, daemon=True).start()
