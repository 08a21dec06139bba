"""Replay buffers, for DQN, SAC, TD3 and the like."""

import operator
from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3buf.buffers.samplers import uniform_slots
from sb3buf.buffers.sb3._returns import n_step, one_step
from sb3buf.buffers.sb3.common import CompressedBuffer, without_elements
from sb3buf.buffers.spaces import observation_items, space_from_state, space_state
from sb3buf.codecs.options import Dtypes, Method, Options, resolve
from sb3buf.io.states import state_of, stored_array
from sb3buf.storage import FormatError
from sb3buf.storage.fields import Fields

_CUT = "TimeLimit.truncated"
_FLAGS = frozenset((bool, np.bool_))
_SETTINGS = "n_steps", "gamma", "normalize_images", "output_dtype", "handle_timeout_termination"


class _SetOnce:
    """Sampling and saving go to the store, so they would silently ignore an array put in its place."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, buffer: Any, value: Any) -> None:
        if "_fields" in vars(buffer):
            raise AttributeError(f"{self._name} cannot be replaced; assign to its rows instead")
        vars(buffer)[self._name] = value


class CompressedReplayBuffer(CompressedBuffer, ReplayBuffer):
    """SB3's ``ReplayBuffer``, ``DictReplayBuffer`` or ``NStepReplayBuffer``, with each frame stored once.

    It takes the arguments of SB3 and of :class:`CompressedRolloutBuffer`, and:

    :param optimize_memory_usage: accepted and without effect, since ``next_obs`` is shared anyway.
    :param n_steps: steps of return. SB3 passes neither this nor ``gamma`` to a custom class, so give both
        in ``replay_buffer_kwargs``, or use :func:`compress`.
    :param output_dtype: ``"raw"`` for the space's dtype, as SB3 gives, or ``"float"`` for float32.
    """

    _kind: ClassVar[str] = "CompressedReplayBuffer"
    _arrays: ClassVar[tuple[str, ...]] = ("actions", "rewards", "dones", "timeouts")

    observations: Any = _SetOnce()
    next_observations: Any = _SetOnce()
    n_steps: int
    output_dtype: str
    _own_attributes: set[str]

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        normalize_images: bool = False,
        output_dtype: Literal["raw", "float"] = "raw",
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        options = resolve(compression_method, compression_kwargs, dtypes, auto_slice)
        fields = self._make_fields(buffer_size, observation_space, n_envs, options, max_bytes)
        settings = n_steps, gamma, normalize_images, output_dtype, handle_timeout_termination
        self._set_up(fields, observation_space, action_space, device, *settings)

    @staticmethod
    def _make_fields(size: int, space: spaces.Space, envs: int, options: Options, max_bytes: int | None) -> Fields:
        return Fields(observation_items(space), (max(size // envs, 1), envs, 2), options, max_bytes)

    def _set_up(
        self, fields: Fields, observation_space: spaces.Space, action_space: spaces.Space, device: th.device | str,
        n_steps: int, gamma: float, normalize_images: bool, output_dtype: str, handle_timeout_termination: bool,
        **parents: Any,
    ) -> None:  # fmt: skip
        if not isinstance(n_steps, Integral) or n_steps < 1:
            raise ValueError(f"n_steps must be a positive integer, not {n_steps!r}")
        if output_dtype not in ("raw", "float"):
            raise ValueError(f"output_dtype must be 'raw' or 'float', not {output_dtype!r}")
        before = set(vars(self))
        super().__init__(
            fields.rows * fields.envs,
            without_elements(observation_space),
            action_space,
            device=device,
            n_envs=fields.envs,
            handle_timeout_termination=bool(handle_timeout_termination),
            **parents,
        )
        self.observation_space = observation_space
        self.obs_shape = get_obs_shape(observation_space)
        self.observations, self.next_observations = map(self._unkeyed, fields.arrays)
        self.n_steps, self.gamma = int(n_steps), float(gamma)
        self.normalize_images, self.output_dtype = bool(normalize_images), output_dtype
        self._fields = fields
        self._checked_step: tuple[Any, ...] = ()
        self._parent_adds: bool = super().add.__module__ != ReplayBuffer.__module__
        self._parent_samples: bool = super()._get_samples.__module__ != ReplayBuffer.__module__
        self._own_attributes = {*vars(self), "_own_attributes"} - before

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Any]
    ) -> None:
        """Add one transition of every env, or raise and change nothing."""
        try:
            cuts = [info.get(_CUT, False) for info in infos]
            step = (
                obs.shape, obs.dtype, next_obs.shape, next_obs.dtype, action.shape, action.dtype,
                reward.shape, reward.dtype, done.shape, done.dtype, len(cuts),
            )  # fmt: skip
        except (AttributeError, TypeError):
            step = None
        # The checks cost as much as the add, so a step that is shaped like the last to pass is spared them.
        if step == self._checked_step and _FLAGS.issuperset(map(type, cuts)):
            rows = {None: obs}, {None: next_obs}
        else:
            given = obs, next_obs, action, reward, done
            rows = self._keyed(obs, "obs"), self._keyed(next_obs, "next_obs")
            action = self._per_env(action, "action", self.action_dim)
            reward, done = self._per_env(reward, "reward"), self._per_env(done, "done")
            cuts = self._time_limits(infos)
            unchanged = all(map(operator.is_, given, (*map(self._unkeyed, rows), action, reward, done)))
            if step and unchanged and self._fields.options.elem_type is None:
                self._checked_step = step
        if self._parent_adds:  # HER, or a user's class. It ends in SB3's add, which assigns the staged rows.
            super().add(*map(self._unkeyed, self._fields.stage(*rows)), action, reward, done, infos)  # type: ignore[call-arg]
            return
        pos = self.pos
        self._fields.write(pos, *rows)
        self.actions[pos], self.rewards[pos], self.dones[pos] = action.reshape(self.n_envs, -1), reward, done
        if self.handle_timeout_termination:
            self.timeouts[pos] = cuts
        self.pos = (pos + 1) % self.buffer_size
        self.full = self.full or not self.pos

    def _time_limits(self, infos: Any) -> list[Any]:
        if not self.handle_timeout_termination:
            return []
        if not (
            hasattr(infos, "__len__")
            and len(infos) in (1, self.n_envs)
            and all(hasattr(it, "get") and not np.ndim(it.get(_CUT)) for it in infos)
        ):
            raise ValueError(
                f"infos must be a list of {self.n_envs} dicts, with at most one {_CUT} each, not {infos!r:.80}"
            )
        return [info.get(_CUT, False) for info in infos]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        if not self.full and not self.pos:
            raise ValueError("cannot sample from an empty replay buffer")
        batch = super().sample(batch_size, env)
        if self.normalize_images or self.output_dtype == "float":
            names, as_float = ("observations", "next_observations"), self.output_dtype == "float"
            return batch._replace(**{it: self._scaled(getattr(batch, it), as_float) for it in names})
        return batch

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        if self._parent_samples and self.n_steps == 1:  # a user's class, between this one and SB3's
            return super()._get_samples(batch_inds, env)
        return self._gather(uniform_slots(batch_inds, self.n_envs), env)

    def _gather(self, slots: np.ndarray, env: VecNormalize | None) -> Any:
        """The transitions that start at these slots, as tensors. Nothing is decoded or copied twice."""
        last, *numbers = (n_step if self.n_steps > 1 else one_step)(self, slots, env)
        obs, next_obs = map(self._unkeyed, self._fields.gather(slots, last))
        if env is not None:
            obs, next_obs = self._normalize_obs(obs, env), self._normalize_obs(next_obs, env)
        own = env is None and type(self).to_torch is CompressedBuffer.to_torch
        convert = self._uploader() if own else self.to_torch
        actions, *rest = map(convert, numbers)
        if self._takes_dict:
            obs, next_obs = ({key: convert(array) for key, array in each.items()} for each in (obs, next_obs))
            return DictReplayBufferSamples(obs, actions, next_obs, *rest)
        return ReplayBufferSamples(convert(obs), actions, convert(next_obs), *rest)

    def _state(self) -> dict[str, Any]:
        return {
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            "device": str(self.device),
            "pos": int(self.pos),
            "full": bool(self.full),
            **{name: getattr(self, name) for name in _SETTINGS + self._arrays},
            "fields": self._fields.state(),
        }

    def _restore(self, state: dict[str, Any], **parents: Any) -> None:
        # SB3's constructor allocates by these sizes, so arrays that are really there must vouch for them.
        rows, envs = state["rewards"].shape
        observation_space, action_space = (space_from_state(state[f"{it}_space"]) for it in ("observation", "action"))
        if state["actions"].shape != (rows, envs, get_action_dim(action_space)):
            raise FormatError(f"actions of shape {state['actions'].shape} do not fit {action_space}")
        if type(state["pos"]) is not int or not 0 <= state["pos"] < rows or not envs:
            raise FormatError(f"position {state['pos']} is outside a buffer of {rows} rows and {envs} envs")
        if isinstance(observation_space, spaces.Dict) != self._takes_dict:
            raise FormatError(f"a {self._kind} cannot have the space {observation_space}")
        fields = Fields.from_state(state["fields"], observation_items(observation_space), (rows, envs, 2))
        device = _present(th.device(state["device"]))
        self._set_up(fields, observation_space, action_space, device, *(state[it] for it in _SETTINGS), **parents)
        for name in self._arrays:
            dtype = state[name].dtype  # a user may have narrowed it
            setattr(self, name, stored_array(state[name], dtype, getattr(self, name).shape, f"array of {name}"))
        self.pos, self.full = state["pos"], bool(state["full"])

    def __getstate__(self) -> dict[str, Any]:
        return {**state_of(self), "attributes": self._added_attributes()}

    def _added_attributes(self) -> dict[str, Any]:
        """Those of a user's subclass, which a pickle keeps and a file does not."""
        return {name: value for name, value in vars(self).items() if name not in self._own_attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).update(state["attributes"])


class CompressedDictReplayBuffer(CompressedReplayBuffer, DictReplayBuffer):
    """What :class:`CompressedReplayBuffer` becomes for a Dict space."""

    _takes_dict = True
    _kind = "CompressedDictReplayBuffer"


CompressedReplayBuffer._dict_class = CompressedDictReplayBuffer


def _present(device: th.device) -> th.device | str:
    """``device``, or the CPU where this machine has no such device."""
    if device.type == "cuda":
        return device if (device.index or 0) < th.cuda.device_count() else "cpu"
    return device if device.type == "mps" and th.backends.mps.is_available() else "cpu"
