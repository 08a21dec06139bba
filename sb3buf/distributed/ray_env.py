"""RayVecEnv: envs in Ray actors. ``_actor.py`` is the other end, and says what a *call* is."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from operator import methodcaller
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3buf.extras import needs_extra

with needs_extra("ray"):
    import ray

from sb3buf.distributed import _actor
from sb3buf.distributed._actor import Messages, Step, make_call, sample_messages
from sb3buf.distributed._handle import GroupHandle, History
from sb3buf.distributed._local_ray import local_ray, ray_session
from sb3buf.distributed._observations import Parts, interrupted_info, stack, subspaces
from sb3buf.storage.inputs import check_count

# A token share of a CPU: a second RayVecEnv, or an actor whose node is gone, still finds room.
_ACTOR_OPTIONS = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD", "max_restarts": 0}
_CLOSE_SECONDS = 30
_GETTERS = ("render", "action_masks", "compute_reward")  # SB3 and sb3-contrib call these

Request = list[tuple[int, bytes]]  # calls, each with the number of its env
Pending = dict[GroupHandle, ray.ObjectRef]  # the replies that actors still owe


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
        if not env_fns or not all(callable(env_fn) for env_fn in env_fns):
            raise ValueError(f"env_fns must be one or more functions that each build an env, not {env_fns}")
        if envs_per_actor is not None:
            check_count(envs_per_actor, "envs_per_actor")
        if max_restarts < 0:  # infinity is allowed
            raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}")
        if not start_timeout > 0:
            raise ValueError(f"start_timeout must be a positive number of seconds, not {start_timeout}")
        if isinstance(setters, str) or isinstance(getters, str) or set(setters) & set(getters):
            raise ValueError(f"setters and getters are two lists of different names, not {setters!r} and {getters!r}")
        options = {**_ACTOR_OPTIONS, **(actor_options or {})}
        if options["max_restarts"]:
            raise ValueError("give max_restarts to RayVecEnv and not in actor_options; Ray would not restore the envs")

        self.num_envs = len(env_fns)
        self.bytes_received = 0
        """The size of the actors' replies so far, without Ray's framing."""
        self._setters = set(setters)
        self._getters = {*getters, *_GETTERS}
        self._histories = [History(make_call(env_fn)) for env_fn in env_fns]
        self._messages = Messages(sample_messages())
        self._handles: list[GroupHandle] = []
        self._last_obs: list[Parts] = []
        self._stepping: Pending | None = None
        self._can_step = False  # whether the caller has seen the observations that the envs are at
        self._closed = False

        self._ray = ExitStack()
        self._ray.enter_context(local_ray())
        self._session = ray_session()
        try:
            cpus = max(int(ray.cluster_resources().get("CPU", 1)), 1)
            self._envs_per_actor = envs_per_actor or math.ceil(self.num_envs / cpus)
            for first in range(0, self.num_envs, self._envs_per_actor):
                histories = dict(enumerate(self._histories[first : first + self._envs_per_actor], first))
                self._handles.append(GroupHandle(histories, self._messages, options, max_restarts, start_timeout))
            for handle in self._handles:
                handle.await_start()
            super().__init__(self.num_envs, self._common_space("observation_space"), self._common_space("action_space"))
            subspaces(self.observation_space)  # which checks the space
            self.metadata = self.get_attr("metadata", 0)[0]
        except BaseException:
            with suppress(Exception):  # the first error is the cause
                self.close()
            raise

    def reset(self) -> VecEnvObs:
        self._stepping = None
        self._can_step = False
        envs = range(self.num_envs)
        request = [(env, make_call(_actor.reset, self._seeds[env], self._options[env])) for env in envs]
        with self._changing([env for env in envs if self._options[env]], "reset"):
            replies = self._run(request)

        for history, seed, options in zip(self._histories, self._seeds, self._options, strict=False):
            # An env may keep its options, and a method may need what the first reset built.
            if options or not self._last_obs:
                history.add(make_call(_actor.reset, None, options))
            if seed is not None:
                history.rng = np.random.default_rng([seed, 1])
        for handle in self._handles:
            handle.lost = ""
        self._last_obs = [obs for obs, _ in replies]
        self.reset_infos = [info for _, info in replies]
        self._reset_seeds()
        self._reset_options()
        self._can_step = True
        return stack(self.observation_space, self._last_obs)

    def step_async(self, actions: np.ndarray) -> None:
        self._check_open()
        if self._stepping is not None:
            raise RuntimeError("call step_wait() first")
        if not self._can_step:
            raise RuntimeError("call reset() before step(), at the start and after a step that raised or was stopped")
        if len(actions) != self.num_envs:
            raise ValueError(f"there are {self.num_envs} envs, but {len(actions)} actions")
        self._can_step = False
        stepping = {}
        for handle in self._handles:
            if not handle.lost:
                request = [(env, actions[env]) for env in handle.envs]
                stepping[handle] = handle.actor.step.remote(self._messages.pack(request))
        self._stepping = stepping

    def step_wait(self) -> VecEnvStepReturn:
        self._check_open()
        if self._stepping is None:
            raise RuntimeError("call step_async() first")
        # A call since step_async may have found a death, which must not count against the new actor.
        stepping = {handle: reply for handle, reply in self._stepping.items() if not handle.lost}
        self._stepping = None
        replies = self._gather(stepping)

        steps: list[Step] = []
        for handle in self._handles:
            if handle.lost:
                steps += self._start_episodes(handle)
            else:
                handle.deaths = 0
                steps += replies[handle]
        observations, rewards, infos, reset_infos = zip(*steps, strict=True)
        dones = np.array([info is not None for info in reset_infos])
        for env in np.flatnonzero(dones):
            self.reset_infos[env] = reset_infos[env]
        self._last_obs = list(observations)
        self._can_step = True
        return stack(self.observation_space, observations), np.array(rewards, np.float32), dones, list(infos)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self._ray:
            if ray_session() != self._session:
                return  # Ray was shut down, and the actors ended with it
            try:
                self._close_envs()
            finally:
                for handle in self._handles:
                    ray.kill(handle.actor)

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask(None, make_call(methodcaller("has_wrapper_attr", attr_name))))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list:
        return self._ask(indices, make_call(methodcaller("get_wrapper_attr", attr_name)))

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._ask(indices, make_call(is_wrapped, wrapper_class))

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._change(self._numbers(indices), make_call(setattr, attr_name, value), attr_name, attribute=attr_name)

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list:
        envs = self._numbers(indices)
        call = make_call(_actor.call_method, method_name, args, kwargs)
        is_getter = method_name in self._getters or method_name.startswith("get_")
        if method_name in self._setters or (method_name.startswith("set_") and not is_getter):
            return self._change(envs, call, method_name)
        if is_getter:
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

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this RayVecEnv is closed")
        # Ray's functions would start a new Ray, which does not keep to this machine.
        if ray_session() != self._session:
            raise RuntimeError("Ray was shut down, and this RayVecEnv's actors with it. Build a new RayVecEnv")

    def _common_space(self, name: str) -> gym.Space:
        first, *others = self.get_attr(name)
        for env, space in enumerate(others, 1):
            if space.shape != first.shape or space.dtype != first.dtype:
                raise ValueError(f"env {env} has the {name} {space}, but env 0 has {first}")
        return first

    def _numbers(self, indices: VecEnvIndices) -> list[int]:
        """The numbers of the envs that ``indices`` selects, none of them negative."""
        envs = list(self._get_indices(indices))
        if not all(-self.num_envs <= env < self.num_envs for env in envs):
            raise IndexError(f"there are {self.num_envs} envs, so {envs} is out of range")
        return [int(env) % self.num_envs for env in envs]

    def _handle_of(self, env: int) -> GroupHandle:
        return self._handles[env // self._envs_per_actor]

    def _ask(self, indices: VecEnvIndices, call: bytes) -> list:
        """Make the same call on some envs."""
        return self._run([(env, call) for env in self._numbers(indices)])

    def _change(self, envs: list[int], call: bytes, name: str, attribute: str | None = None) -> list:
        """Make a call that a restarted env must get too."""
        with self._changing(envs, name):
            results = self._ask(envs, call)
            for env in envs:
                self._histories[env].add(call, attribute)
        return results

    @contextmanager
    def _changing(self, envs: list[int], name: str) -> Iterator[None]:
        """Change some envs. If the block raises, nobody knows what a restart would have to repeat for them."""
        self._check_open()
        for env in envs:
            self._handle_of(env).revive()  # outside the `try`, since a restart that fails has changed nothing
        try:
            yield
        except BaseException:
            for env in envs:
                self._histories[env].give_up(f"a call for {name!r} did not finish, and may have changed it in part")
            raise

    def _run(self, request: Request) -> list:
        """The result of each call, in order. An actor that dies is replaced, and asked again."""
        unanswered: dict[GroupHandle, Request] = {}
        for env, call in request:
            unanswered.setdefault(self._handle_of(env), []).append((env, call))
        replies = {}
        while unanswered:
            self._check_open()
            for handle in unanswered:
                handle.revive()
            pending = {}
            for handle, calls in unanswered.items():
                pending[handle] = handle.actor.run.remote(self._messages.pack(calls))
            for handle, reply in self._gather(pending).items():
                replies[handle] = reply
                del unanswered[handle]
        return [replies[self._handle_of(env)].pop(0) for env, _ in request]

    def _gather(self, pending: Pending) -> dict[GroupHandle, list]:
        """The replies of the actors that live."""
        replies = {}
        for handle, reply in pending.items():
            data = handle.receive(reply)
            if data is not None:
                self.bytes_received += len(data)
                replies[handle] = self._messages.unpack(data)
        return replies

    def _start_episodes(self, handle: GroupHandle) -> list[Step]:
        """The steps of an actor that has died: each ends an episode, and shows the start of the next."""
        request = []
        for env, history in handle.envs.items():
            seed = int(history.rng.integers(2**31))  # a new one, or the env would replay the run's first episodes
            request.append((env, make_call(_actor.reset, seed, {})))
        steps: list[Step] = []
        for env, (obs, reset_info) in zip(handle.envs, self._run(request), strict=True):
            info = interrupted_info(self.observation_space, self._last_obs[env], handle.lost)
            steps.append((obs, 0.0, info, reset_info))
        handle.lost = ""
        return steps

    def _close_envs(self) -> None:
        closing = {handle: handle.actor.close.remote() for handle in self._handles if handle.death is None}
        # ray.get would return at the first failure, while other envs are still writing their files.
        _, late = ray.wait(list(closing.values()), num_returns=len(closing), timeout=_CLOSE_SECONDS)
        if late:
            raise TimeoutError(
                f"some envs did not close within {_CLOSE_SECONDS} s, and were killed. "
                "To give them all the time they need, call env_method('close') before close()"
            )
        for handle, reply in closing.items():
            handle.receive(reply)
            if handle.death is not None:
                raise RuntimeError(f"{handle.lost} before they were closed") from handle.death
