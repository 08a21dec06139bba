"""RayVecEnv: envs in Ray actors."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3buf.distributed._actor import EnvGroup
from sb3buf.distributed._local_ray import local_ray
from sb3buf.distributed._messages import Messages, sample_messages
from sb3buf.distributed._observations import Parts, batch, interrupted, subspaces

# A token share of a CPU: a second RayVecEnv, or an actor whose node is gone, still finds room.
_ACTOR_OPTIONS = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
_CLOSE_SECONDS = 30

Jobs = dict[int, tuple[Any, ...]]  # env number: arguments


@dataclass(eq=False)
class _Group:
    """An actor and the envs it runs."""

    envs: range
    actor: Any = None
    attributes: dict[tuple[int, str], Any] = field(default_factory=dict)  # from set_attr, for a new actor
    deaths: int = 0  # since its last good step
    lost: str | None = None  # why its episodes ended, until a step or reset has said so


class RayVecEnv(VecEnv):
    """A VecEnv whose envs run in Ray actors and send their observations encoded.

    It joins the Ray that you initialised, or else starts one on loopback and stops it on ``close()``.

    :param env_fns: for each env, a function that builds it.
    :param envs_per_actor: by default, the envs are spread over one actor for each CPU of the cluster.
    :param actor_options: Ray's options for each actor, such as ``num_cpus`` or ``resources``.
    :param max_restarts: give up on an actor that dies more often than this without completing a step.
    :param start_timeout: seconds for Ray to place an actor and for that to build its envs.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        envs_per_actor: int | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
        max_restarts: int = 3,
        start_timeout: float = 300.0,
    ) -> None:
        self._env_fns = list(env_fns)
        if not self._env_fns or not all(map(callable, self._env_fns)):
            raise ValueError(f"env_fns must be one or more functions that each build an env, not {self._env_fns}")
        if envs_per_actor is not None and (not isinstance(envs_per_actor, int) or envs_per_actor < 1):
            raise ValueError(f"envs_per_actor must be a positive integer, not {envs_per_actor!r}")
        if max_restarts < 0 or not start_timeout > 0:
            raise ValueError(
                f"max_restarts ({max_restarts}) must be 0 or more, and start_timeout ({start_timeout}) > 0"
            )
        self._actor_options = {**_ACTOR_OPTIONS, **(actor_options or {}), "max_restarts": 0}
        self._max_restarts, self._start_timeout = max_restarts, start_timeout
        self.num_envs = count = len(self._env_fns)
        self.bytes_received = 0
        """The size of the actors' replies so far, without Ray's framing."""
        self._messages = Messages(sample_messages())
        self._last: list[Parts] = []
        self._restart_seeds: dict[int, np.random.Generator] = {}
        self._stepping: dict[_Group, Any] | None = None
        self._groups: list[_Group] = []
        self._closed = False
        self._ray = ExitStack()
        self._ray.enter_context(local_ray())
        try:
            size = envs_per_actor or -(-count // max(int(ray.cluster_resources().get("CPU", 1)), 1))
            self._groups = [_Group(range(first, min(first + size, count))) for first in range(0, count, size)]
            for group, started in [(group, self._start(group)) for group in self._groups]:
                if (death := self._await_start(group, started)) is not None:
                    self._restart(group, death)
            super().__init__(count, self._common("observation_space"), self._common("action_space"))
            subspaces(self.observation_space)
            self.metadata = self.get_attr("metadata", 0)[0]
        except BaseException:
            self.close()
            raise

    def reset(self) -> VecEnvObs:
        self._stepping = None
        replies = self._call("reset", {env: (self._seeds[env], self._options[env]) for env in range(self.num_envs)})
        self._last, self.reset_infos = map(list, zip(*replies.values(), strict=True))
        for env, seed in enumerate(self._seeds):
            if seed is not None:
                self._restart_seeds[env] = np.random.default_rng([seed, 1])
        for group in self._groups:
            group.lost = None
        self._reset_seeds()
        self._reset_options()
        return batch(self.observation_space, self._last)

    def step_async(self, actions: np.ndarray) -> None:
        if not self._last or self._stepping is not None:
            raise RuntimeError("call step_wait() first" if self._last else "call reset() before step()")
        if len(actions) != self.num_envs:
            raise ValueError(f"there are {self.num_envs} envs, but {len(actions)} actions")
        jobs = {env: (action,) for env, action in enumerate(actions)}
        self._stepping = {group: self._send(group, "step", jobs) for group in self._groups if not group.lost}

    def step_wait(self) -> VecEnvStepReturn:
        stepping, self._stepping = self._stepping, None
        if stepping is None:
            raise RuntimeError("call step_async() first")
        results: dict[int, tuple[Any, ...]] = {}
        for group, reply in self._gather(stepping).items():
            results.update(zip(group.envs, reply, strict=True))
            group.deaths = 0
        for group in self._groups:
            if group.lost:
                results.update(self._start_episodes(group, group.lost))
        ordered = [results[env] for env in range(self.num_envs)]
        self._last, rewards, infos, reset_infos = map(list, zip(*ordered, strict=True))
        self.reset_infos = [old if new is None else new for old, new in zip(self.reset_infos, reset_infos, strict=True)]
        dones = np.array([info is not None for info in reset_infos])
        return batch(self.observation_space, self._last), np.array(rewards, np.float32), dones, infos

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self._ray:
            actors = [group.actor for group in self._groups if group.actor is not None and ray.is_initialized()]
            request = self._messages.pack(("close", [()]))
            # An actor of a Ray that was shut down since is gone already, and Ray refuses its handle.
            with suppress(RayError, ValueError):
                ray.get([actor.call.remote(request) for actor in actors], timeout=_CLOSE_SECONDS)
            for actor in actors:
                with suppress(RayError, ValueError):
                    ray.kill(actor)

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"images need the render mode 'rgb_array', not {self.render_mode!r}", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._each(indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        envs = self._numbers(indices)
        self._each(envs, "set_attr", attr_name, value)
        for group in self._groups:
            group.attributes.update({(env, attr_name): value for env in envs if env in group.envs})

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._each(indices, "env_method", method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._each(indices, "is_wrapped", wrapper_class)

    def _common(self, name: str) -> gym.Space:
        first, *others = self.get_attr(name)
        for env, space in enumerate(others, 1):
            if space.shape != first.shape or space.dtype != first.dtype:
                raise ValueError(f"env {env} has the {name} {space}, but env 0 has {first}")
        return first

    # Calling actors

    def _numbers(self, indices: VecEnvIndices) -> list[int]:
        envs = list(self._get_indices(indices))
        if not all(-self.num_envs <= env < self.num_envs for env in envs):
            raise IndexError(f"there are {self.num_envs} envs, so {envs} is out of range")
        return [int(env) % self.num_envs for env in envs]

    def _each(self, indices: VecEnvIndices, method: str, *args: Any) -> list[Any]:
        envs = self._numbers(indices)
        replies = self._call(method, dict.fromkeys(envs, args))
        return [replies[env] for env in envs]

    def _call(self, method: str, jobs: Jobs) -> dict[int, Any]:
        """Each env's result, in order of envs. An actor that dies is replaced, and asked again."""
        results: dict[int, Any] = {}
        while groups := [g for g in self._groups if any(env in jobs and env not in results for env in g.envs)]:
            for group, reply in self._gather({group: self._send(group, method, jobs) for group in groups}).items():
                results.update(zip((env for env in group.envs if env in jobs), reply, strict=True))
        return dict(sorted(results.items()))

    def _send(self, group: _Group, method: str, jobs: Jobs) -> Any:
        if self._closed:
            raise RuntimeError("this RayVecEnv is closed")
        own = [(at, *jobs[env]) for at, env in enumerate(group.envs) if env in jobs]
        return group.actor.call.remote(self._messages.pack((method, own)))

    def _gather(self, pending: dict[_Group, Any]) -> dict[_Group, list[Any]]:
        """The replies of the actors that live. An env's exception is raised once all have answered."""
        replies, failures = {}, []
        for group, reference in pending.items():
            try:
                data = ray.get(reference)
            except RayTaskError as error:  # first, since it also has the class of whatever the env raised
                failures.append(error)
            except RayActorError as error:
                self._restart(group, error)
            else:
                self.bytes_received += len(data)
                replies[group] = self._messages.unpack(data)
        if failures:
            raise failures[0]
        return replies

    # Starting actors

    def _start(self, group: _Group) -> list[Any]:
        group.actor = ray.remote(EnvGroup).options(**self._actor_options).remote(self._messages.sample)
        started = [self._send(group, "make", {env: (self._env_fns[env],) for env in group.envs})]
        for (env, name), value in group.attributes.items():
            started.append(self._send(group, "set_attr", {env: (name, value)}))
        return started

    def _await_start(self, group: _Group, started: list[Any]) -> RayActorError | None:
        """Returns the actor's death, if it dies."""
        try:
            ray.get(started, timeout=self._start_timeout)
        except RayTaskError:
            raise
        except RayActorError as error:
            return error
        except GetTimeoutError:
            ray.kill(group.actor)
            raise TimeoutError(
                f"the actor for envs {list(group.envs)} did not start within start_timeout={self._start_timeout} s. "
                f"It asks for {self._actor_options}, and the cluster has {ray.available_resources()} free"
            ) from None
        return None

    def _restart(self, group: _Group, death: RayActorError | None) -> None:
        while death is not None:
            ray.kill(group.actor)  # it may only be out of reach
            group.deaths += 1
            group.lost = f"the actor for envs {list(group.envs)} died"
            if group.deaths > self._max_restarts:
                raise RuntimeError(
                    f"{group.lost}, and max_restarts={self._max_restarts} is used up without a completed step"
                ) from death
            message = f"{group.lost}. It is being restarted, and its episodes end as truncated. Ray says: {death}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            death = self._await_start(group, self._start(group))

    def _start_episodes(self, group: _Group, reason: str) -> dict[int, tuple[Any, ...]]:
        """A restarted actor's step. Its seeds are new, or it would replay the run's first episodes."""
        seeds = {env: int(rng.integers(2**31)) for env, rng in self._restart_seeds.items() if env in group.envs}
        replies = self._call("reset", {env: (seeds.get(env), {}) for env in group.envs})
        group.lost = None
        return {
            env: (obs, 0.0, interrupted(self.observation_space, self._last[env], reason), info or {})
            for env, (obs, info) in replies.items()
        }
