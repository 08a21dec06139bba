"""RayVecEnv: envs in Ray actors."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import ray
from ray.exceptions import (
    GetTimeoutError,
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3buf.distributed._actor import EnvGroup
from sb3buf.distributed._history import History
from sb3buf.distributed._local_ray import local_ray, ray_session
from sb3buf.distributed._messages import Messages, sample_messages
from sb3buf.distributed._observations import Parts, batch, interrupted, subspaces

# A token share of a CPU: a second RayVecEnv, or an actor whose node is gone, still finds room.
_ACTOR_OPTIONS = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
_CLOSE_SECONDS = 30
_DEATHS = (RayActorError, OutOfMemoryError, NodeDiedError, ObjectLostError)  # how Ray says that an actor is gone
_GETTERS = ("render", "action_masks", "compute_reward")  # SB3 and sb3-contrib call these

Jobs = list[tuple[int, Any]]  # an env's number, with its action or a packed call


@dataclass(eq=False)
class _Group:
    """An actor and the envs it runs."""

    envs: range
    actor: Any = None
    death: RayError | None = None  # the latest, until a new actor has restored every env
    deaths: int = 0  # since its last good step
    lost: str | None = None  # why its episodes ended, until a step or reset has said so

    def note_death(self, death: RayError) -> None:
        self.lost = f"the actor for envs {list(self.envs)} died"
        self.death = death
        self.deaths += 1


class RayVecEnv(VecEnv):
    """A VecEnv whose envs run in Ray actors and send their observations encoded.

    It joins the Ray that you initialised, or else starts one on loopback and stops it on ``close()``.

    :param env_fns: for each env, a function that builds it.
    :param envs_per_actor: by default, the envs are spread over one actor for each CPU of the cluster.
    :param actor_options: Ray's options for each actor, such as ``num_cpus`` or ``resources``.
    :param max_restarts: give up on an actor that dies more often than this without completing a step.
    :param start_timeout: seconds for Ray to place an actor and for that to build its envs.
    :param setters: methods whose calls by ``env_method`` are repeated on a restarted env, besides any ``set_*``.
    :param getters: methods that change nothing in an env, besides any ``get_*`` and those that SB3 calls.
        After a call of a method that is neither, the death of an actor raises RuntimeError.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        envs_per_actor: int | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
        max_restarts: int = 3,
        start_timeout: float = 300.0,
        setters: Collection[str] = (),
        getters: Collection[str] = (),
    ) -> None:
        env_fns = list(env_fns)
        if not env_fns or not all(map(callable, env_fns)):
            raise ValueError(f"env_fns must be one or more functions that each build an env, not {env_fns}")
        if envs_per_actor is not None and (not isinstance(envs_per_actor, int) or envs_per_actor < 1):
            raise ValueError(f"envs_per_actor must be a positive integer, not {envs_per_actor!r}")
        if max_restarts < 0 or not start_timeout > 0:
            raise ValueError(
                f"max_restarts ({max_restarts}) must be 0 or more, and start_timeout ({start_timeout}) > 0"
            )
        if isinstance(setters, str) or isinstance(getters, str) or set(setters) & set(getters):
            raise ValueError(f"setters and getters are two lists of different names, not {setters!r} and {getters!r}")
        if actor_options and actor_options.get("max_restarts"):
            raise ValueError("give max_restarts to RayVecEnv and not in actor_options; Ray would not restore the envs")
        self._setters = set(setters)
        self._getters = {*getters, *_GETTERS} - self._setters
        self._actor_options = {**_ACTOR_OPTIONS, **(actor_options or {}), "max_restarts": 0}
        self._max_restarts, self._start_timeout = max_restarts, start_timeout
        self.num_envs = count = len(env_fns)
        self.bytes_received = 0
        """The size of the actors' replies so far, without Ray's framing."""
        self._messages = Messages(sample_messages())
        self._histories = [History(self._pack("make", env_fn)) for env_fn in env_fns]
        self._last: list[Parts] = []
        self._can_step = False  # whether the caller has seen the observations that the envs are at
        self._restart_seeds: dict[int, np.random.Generator] = {}
        self._stepping: dict[_Group, Any] | None = None
        self._groups: list[_Group] = []
        self._closed = False
        self._ray = ExitStack()
        self._ray.enter_context(local_ray())
        self._session = ray_session()
        try:
            size = envs_per_actor or -(-count // max(int(ray.cluster_resources().get("CPU", 1)), 1))
            self._groups = [_Group(range(first, min(first + size, count))) for first in range(0, count, size)]
            starts = {group: self._start(group) for group in self._groups}
            for group, started in starts.items():
                self._await_start(group, started)
            super().__init__(count, self._common("observation_space"), self._common("action_space"))
            subspaces(self.observation_space)
            self.metadata = self.get_attr("metadata", 0)[0]
        except BaseException:
            with suppress(Exception):  # the first error is the cause
                self.close()
            raise

    def reset(self) -> VecEnvObs:
        self._stepping = None
        self._can_step = False
        jobs = [(env, self._pack("reset", self._seeds[env], self._options[env])) for env in range(self.num_envs)]
        given_options = [env for env, options in enumerate(self._options) if options]
        with self._changing(given_options, "reset"):
            replies = self._call(jobs)
        for history, options in zip(self._histories, self._options, strict=True):
            # An env may keep its options, and a method may need what the first reset built.
            if options or not self._last:
                history.add(self._pack("reset", None, options))
        self._last, self.reset_infos = map(list, zip(*replies, strict=True))
        for env, seed in enumerate(self._seeds):
            if seed is not None:
                self._restart_seeds[env] = np.random.default_rng([seed, 1])
        for group in self._groups:
            group.lost = None
        self._reset_seeds()
        self._reset_options()
        self._can_step = True
        return batch(self.observation_space, self._last)

    def step_async(self, actions: np.ndarray) -> None:
        self._check_open()
        if self._stepping is not None:
            raise RuntimeError("call step_wait() first")
        if not self._can_step:
            raise RuntimeError("call reset() before step(), at the start and after a step that raised or was stopped")
        if len(actions) != self.num_envs:
            raise ValueError(f"there are {self.num_envs} envs, but {len(actions)} actions")
        self._can_step = False
        jobs = list(enumerate(actions))
        stepping = {}
        for group in self._groups:
            if not group.lost:
                stepping[group] = self._send(group, "step", jobs[group.envs.start : group.envs.stop])
        self._stepping = stepping

    def step_wait(self) -> VecEnvStepReturn:
        self._check_open()
        stepping, self._stepping = self._stepping, None
        if stepping is None:
            raise RuntimeError("call step_async() first")
        # A call since step_async may have found a death, which must not count against the new actor.
        stepping = {group: reference for group, reference in stepping.items() if not group.lost}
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
        self._can_step = True
        return batch(self.observation_space, self._last), np.array(rewards, np.float32), dones, infos

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self._ray:
            if ray_session() != self._session:
                return  # Ray was shut down, and the actors ended with it
            groups = [group for group in self._groups if group.actor is not None]
            try:
                self._close_envs([group for group in groups if group.death is None])
            finally:
                for group in groups:
                    ray.kill(group.actor)

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask(None, self._pack("has_attr", attr_name)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask(indices, self._pack("get_attr", attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._change(self._numbers(indices), self._pack("set_attr", attr_name, value), attr_name, is_attribute=True)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        envs = self._numbers(indices)
        call = self._pack("env_method", method_name, args, kwargs)
        if method_name in self._getters:
            return self._ask(envs, call)
        if method_name in self._setters or method_name.startswith("set_"):
            return self._change(envs, call, method_name)
        if method_name.startswith("get_"):
            return self._ask(envs, call)
        # To repeat the call could do harm, as when it writes a file. To leave it out could lose a setting.
        try:
            return self._ask(envs, call)
        finally:
            for env in envs:
                self._histories[env].give_up(
                    f"env_method({method_name!r}) may have changed it. Give RayVecEnv setters=[{method_name!r}] to "
                    f"repeat such calls on a new env, or getters=[{method_name!r}] if they change nothing"
                )

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._ask(indices, self._pack("is_wrapped", wrapper_class))

    def _common(self, name: str) -> gym.Space:
        first, *others = self.get_attr(name)
        for env, space in enumerate(others, 1):
            if space.shape != first.shape or space.dtype != first.dtype:
                raise ValueError(f"env {env} has the {name} {space}, but env 0 has {first}")
        return first

    # Calling actors

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this RayVecEnv is closed")
        # Ray's functions would start a new Ray, which does not keep to this machine.
        if ray_session() != self._session:
            raise RuntimeError("Ray was shut down, and this RayVecEnv's actors with it. Build a new RayVecEnv")

    def _numbers(self, indices: VecEnvIndices) -> list[int]:
        envs = list(self._get_indices(indices))
        if not all(-self.num_envs <= env < self.num_envs for env in envs):
            raise IndexError(f"there are {self.num_envs} envs, so {envs} is out of range")
        return [int(env) % self.num_envs for env in envs]

    def _group_of(self, env: int) -> _Group:
        envs_per_actor = len(self._groups[0].envs)
        return self._groups[env // envs_per_actor]

    def _pack(self, method: str, *arguments: Any) -> bytes:
        """A call of one of EnvGroup's methods, with its arguments as they are at this moment."""
        return self._messages.pack((method, arguments))

    def _ask(self, indices: VecEnvIndices, call: bytes) -> list[Any]:
        return self._call([(env, call) for env in self._numbers(indices)])

    def _change(self, envs: list[int], call: bytes, name: str, is_attribute: bool = False) -> list[Any]:
        """Make a call that a restarted env must get too."""
        with self._changing(envs, name):
            results = self._ask(envs, call)
            for env in envs:
                self._histories[env].add(call, name if is_attribute else None)
        return results

    @contextmanager
    def _changing(self, envs: list[int], name: str) -> Iterator[None]:
        """If the block raises, nobody knows what a restart would have to repeat for these envs."""
        for env in envs:
            self._revive(self._group_of(env))  # first, since a restart that fails has changed nothing
        try:
            yield
        except BaseException:
            for env in envs:
                self._histories[env].give_up(f"a call for {name!r} did not finish, and may have changed it in part")
            raise

    def _call(self, jobs: Jobs) -> list[Any]:
        """Each packed call's result, in order. An actor that dies is replaced, and asked again."""
        jobs_of: dict[_Group, Jobs] = {group: [] for group in self._groups}
        for env, call in jobs:
            jobs_of[self._group_of(env)].append((env, call))
        replies: dict[_Group, list[Any]] = {}
        waiting = [group for group in self._groups if jobs_of[group]]
        while waiting:
            for group in waiting:
                self._revive(group)
            pending = {group: self._send(group, "run", jobs_of[group]) for group in waiting}
            replies.update(self._gather(pending))
            waiting = [group for group in waiting if group not in replies]
        return [replies[self._group_of(env)].pop(0) for env, _ in jobs]

    def _send(self, group: _Group, method: str, jobs: Jobs) -> Any:
        """Send a group its own jobs. Its actor numbers the envs from 0."""
        own = [(env - group.envs.start, argument) for env, argument in jobs]
        return group.actor.call.remote(self._messages.pack((method, own)))

    def _gather(self, pending: dict[_Group, Any]) -> dict[_Group, list[Any]]:
        """The replies of the actors that live. An env's exception is raised once all have answered."""
        replies, failures = {}, []
        for group, reference in pending.items():
            try:
                data = ray.get(reference)
            except RayTaskError as error:  # first, since it also has the class of whatever the env raised
                failures.append(error)
            except _DEATHS as error:
                group.note_death(error)
            else:
                self.bytes_received += len(data)
                replies[group] = self._messages.unpack(data)
        if failures:
            raise failures[0]
        return replies

    def _close_envs(self, groups: list[_Group]) -> None:
        request = self._messages.pack(("close", [()]))
        closing = {group: group.actor.call.remote(request) for group in groups}
        # ray.get would return at the first failure, while other envs are still writing their files.
        _, late = ray.wait(list(closing.values()), num_returns=len(closing), timeout=_CLOSE_SECONDS)
        if late:
            raise TimeoutError(
                f"some envs did not close within {_CLOSE_SECONDS} s, and were killed. "
                "To give them all the time they need, call env_method('close') before close()"
            )
        self._gather(closing)
        for group in groups:
            if group.death is not None:
                raise RuntimeError(f"{group.lost} before they were closed") from group.death

    # Starting actors

    def _start(self, group: _Group) -> Any:
        """Build the group's envs in a new actor, and repeat the calls that have changed them."""
        jobs = [(env, call) for env in group.envs for call in self._histories[env].calls()]
        group.actor = ray.remote(EnvGroup).options(**self._actor_options).remote(self._messages.sample)
        return self._send(group, "run", jobs)

    def _await_start(self, group: _Group, started: Any) -> None:
        try:
            ray.get(started, timeout=self._start_timeout)
        except RayTaskError:
            raise
        except _DEATHS as error:
            group.note_death(error)
        except GetTimeoutError:
            ray.kill(group.actor)  # or close() would wait for it too
            raise TimeoutError(
                f"the actor for envs {list(group.envs)} did not start within start_timeout={self._start_timeout} s. "
                f"It asks for {self._actor_options}, and the cluster has {ray.available_resources()} free"
            ) from None
        else:
            group.death = None

    def _revive(self, group: _Group) -> None:
        """Make sure that the group has an actor to send a call to."""
        self._check_open()
        while group.death is not None:
            self._restart(group)

    def _restart(self, group: _Group) -> None:
        """Replace the group's actor. If this raises, the group stays dead and the next call tries again."""
        # The actor may be out of reach, or hold envs that were restored in part. It can answer for a moment after this.
        ray.kill(group.actor)
        for env in group.envs:
            obstacle = self._histories[env].obstacle
            if obstacle:
                raise RuntimeError(f"{group.lost}, and env {env} cannot be restored: {obstacle}") from group.death
        if group.deaths > self._max_restarts:
            raise RuntimeError(
                f"{group.lost}, and max_restarts={self._max_restarts} is used up without a completed step"
            ) from group.death
        message = f"{group.lost}. It is being restarted, and its episodes end as truncated. Ray says: {group.death}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._await_start(group, self._start(group))

    def _start_episodes(self, group: _Group, reason: str) -> dict[int, tuple[Any, ...]]:
        """A restarted actor's step. Its seeds are new, or it would replay the run's first episodes."""
        seeds = {env: int(rng.integers(2**31)) for env, rng in self._restart_seeds.items() if env in group.envs}
        replies = self._call([(env, self._pack("reset", seeds.get(env), {})) for env in group.envs])
        group.lost = None
        return {
            env: (obs, 0.0, interrupted(self.observation_space, self._last[env], reason), info or {})
            for env, (obs, info) in zip(group.envs, replies, strict=True)
        }
