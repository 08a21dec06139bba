"""Replay buffers, for DQN, SAC, TD3 and the like."""

import operator
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.decode_on import DecodeOn
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.samplers import uniform_slots
from sb3buf.buffers.sb3 import delivery
from sb3buf.buffers.sb3._returns import n_step, one_step
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.inner import UNKNOWN, InnerBuffer, without_elements
from sb3buf.buffers.sb3.settings import check_flag, check_output_dtype, checked
from sb3buf.buffers.spaces import check_storable, observation_items, space_from_state, space_state
from sb3buf.codecs.options import Dtypes, Method, Options, resolve_keys
from sb3buf.io.arrays import copy_filled
from sb3buf.io.states import stored_array
from sb3buf.storage import FormatError
from sb3buf.storage.atomic import between_calls, finish, finish_from_start
from sb3buf.storage.budget import Directory
from sb3buf.storage.fields import Fields, Row
from sb3buf.storage.inputs import as_numbers, check_count, fit_quantities

_CUT = "TimeLimit.truncated"
_FLAGS = frozenset((bool, np.bool_))
_ARRAYS = "actions", "rewards", "dones", "timeouts"
_COUNTERS = "buffer_size", "n_envs", "pos"
_SETTINGS = "n_steps", "gamma", "normalize_images", "output_dtype", "handle_timeout_termination"


class _Unstated(float):
    """An argument's default, as distinct from the same number when it is given."""


DEFAULT_GAMMA = _Unstated(0.99)


class InnerReplay(InnerBuffer, ReplayBuffer):
    """Takes the place of SB3's ``add`` and ``_get_samples``, which would copy each observation several times."""

    _arrays: ClassVar[tuple[str, ...]]  # the attributes, other than the observations, that have a row for each step

    observations: Any = None
    next_observations: Any = None
    n_steps: int
    _checked_step: tuple[Any, ...] = ()  # the shapes and dtypes of the last step that needed no conversion

    def __init__(self, buffer_size: int, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        super().__init__(buffer_size, without_elements(observation_space), *args, **kwargs)
        self.observation_space, self.obs_shape = observation_space, get_obs_shape(observation_space)  # type: ignore[assignment]
        self._expose()

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Any]
    ) -> None:
        """Add one transition of every env, or raise and change nothing."""
        try:
            cuts: Any = [info.get(_CUT, False) for info in infos]
            uncut = cuts.count(False) == len(cuts)
            step = (
                obs.shape, obs.dtype, next_obs.shape, next_obs.dtype, action.shape, action.dtype,
                reward.shape, reward.dtype, done.shape, done.dtype, len(cuts), self.n_envs,
            )  # fmt: skip
        except (AttributeError, TypeError, ValueError, RuntimeError):  # the checks will say what is wrong
            step = None
        with self._fields.lock:
            fields = self._follow()
            if fields.other_locks and (lock := fields.unheld_lock()):
                with lock:
                    return InnerReplay.add(self, obs, next_obs, action, reward, done, infos)

            # Check. That costs as much as the add, so a step that is shaped like the last to pass is spared it.
            rows: tuple[Row, ...]
            if step == self._checked_step and (uncut or _FLAGS.issuperset(map(type, cuts))):
                rows = () if fields.all_plain else ({None: obs}, {None: next_obs})
                cuts = 0.0 if uncut else cuts  # a number is assigned much faster than a list
            else:
                given = obs, next_obs, action, reward, done
                rows = self._keyed(obs, "obs"), self._keyed(next_obs, "next_obs", 1)
                action = self._per_env(action, "action", self.action_dim)
                action = action if action.shape[:1] == (self.n_envs,) else action.reshape(self.n_envs, -1)
                reward, done = self._per_env(reward, "reward"), self._per_env(done, "done")
                done = done if done.dtype.kind in "biu" else fit_quantities(done, self.dones.dtype, "done")
                cuts = self._time_limits(infos)
                self._check_arrays(exact_envs=True)
                unchanged = all(map(operator.is_, given, (*map(self._unkeyed, rows), action, reward, done)))
                if step and unchanged and not fields.narrows:
                    self._checked_step = step

            # Prepare. A cast can be refused, so none is left for the commit.
            if action.dtype is not self.actions.dtype:
                action = fit_quantities(action, self.actions.dtype, "action")
            if reward.dtype is not self.rewards.dtype:
                reward = fit_quantities(reward, self.rewards.dtype, "reward")
            rows = rows and fields.prepare(*rows)

            # Commit.
            if self._parent_adds:  # HER's add ends in SB3's, which assigns the prepared rows
                add = partial(self._add_by_parent, *map(self._unkeyed, rows), action, reward, done, infos)
                finish_from_start(add, self._bookmark)
            else:
                finish(self._commit_step, self.pos, rows, obs, next_obs, action, reward, done, cuts)

    def _add_by_parent(self, *transition: Any) -> None:
        self.timeouts[self.pos] = 0.0  # SB3 leaves it as it was where it does not handle time limits
        super().add(*transition)

    def _commit_step(
        self, pos: int, rows: tuple[Row, ...], obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray,
        done: np.ndarray, cuts: Any,
    ) -> None:  # fmt: skip
        if rows:
            self._fields.commit(pos, rows)
        else:
            self.observations[pos], self.next_observations[pos] = obs, next_obs
        if action.ndim == 1:
            self.actions[pos, :, 0] = action
        else:
            self.actions[pos] = action if action.ndim == 2 else action.reshape(self.n_envs, -1)
        self.rewards[pos], self.dones[pos] = reward, done
        if self.handle_timeout_termination:
            self.timeouts[pos] = cuts
        else:
            self.timeouts[pos] = 0.0  # end_episodes may have marked the step that was here
        if pos + 1 == self.buffer_size:
            self.full, self.pos = True, 0
        else:
            self.pos = pos + 1
        self._commits += 1

    def reset(self) -> None:
        with self._fields.lock:
            finish(self._commit_reset, super().reset)

    def _commit_reset(self, reset: Callable[[], None]) -> None:
        reset()
        self._commits += 1

    @cached_property
    def _parent_adds(self) -> bool:
        return super().add.__module__ != ReplayBuffer.__module__

    def _adopt(self, columns: list[Row]) -> None:
        self._checked_step = ()
        super()._adopt(columns)

    def _time_limits(self, infos: Any) -> list[Any]:
        if not self.handle_timeout_termination:
            return []
        if not (
            hasattr(infos, "__len__")
            and len(infos) in (1, self.n_envs)
            and all(hasattr(it, "get") and np.size(it.get(_CUT)) == 1 for it in infos)
        ):
            raise ValueError(
                f"infos must be a list of {self.n_envs} dicts, with at most one {_CUT} each, not {infos!r:.80}"
            )
        return np.array([np.asarray(info.get(_CUT, False)).item() for info in infos], self.timeouts.dtype).tolist()

    def _check_arrays(self, exact_envs: bool = False) -> None:
        """Slots are numbered across rows and envs, so every array must have the same of each. Hold the lock."""
        fields = self._follow()
        size = fields.rows, fields.envs
        if not size == self.rewards.shape == self.dones.shape == self.timeouts.shape == self.actions.shape[:2]:
            shapes = ", ".join(f"{name} has shape {getattr(self, name).shape}" for name in self._arrays)
            raise ValueError(f"the observations have (rows, envs) of {size}, but {shapes}")
        if self.n_envs > size[1] or (exact_envs and self.n_envs < size[1]):
            raise ValueError(f"n_envs is {self.n_envs}, but the buffer's arrays are for {size[1]} envs")

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        with self._fields.lock:
            self._check_arrays()
            return self._gather(uniform_slots(batch_inds, self.n_envs, self._fields.envs), env)

    def _gather(self, slots: np.ndarray, env: VecNormalize | None) -> Any:
        """The transitions that start at these slots, as tensors. Nothing is decoded or copied twice."""
        last, *numbers = (n_step if self.n_steps > 1 else one_step)(self, slots, env)
        obs, next_obs, (actions, *rest) = delivery.replay_batch(self, (slots, last), numbers, env)
        samples: Any = DictReplayBufferSamples if self._takes_dict else ReplayBufferSamples
        return samples(obs, actions, next_obs, *rest)


def _check_has_gamma(buffer: "CompressedReplayBuffer", n_steps: int) -> None:
    if n_steps > 1 and getattr(buffer, "gamma", None) is DEFAULT_GAMMA:
        raise ValueError(f"n_steps={n_steps} needs the gamma with which to discount; give or assign gamma first")


def _check_new_size(buffer: "CompressedReplayBuffer", rows: int) -> None:
    """A full buffer would draw rows that it does not hold, or follow an episode from its last row into another."""
    if not getattr(buffer, "full", False) or rows == buffer.buffer_size:
        return
    if rows > buffer.buffer_size or buffer.n_steps > 1 or isinstance(buffer, HerReplayBuffer):
        raise ValueError(
            f"this buffer is full, so it cannot take buffer_size={rows}; use compress(buffer, buffer_size=)"
        )


class CompressedReplayBuffer(CompressedBuffer, InnerReplay):
    """SB3's ``ReplayBuffer``, ``DictReplayBuffer`` or ``NStepReplayBuffer``, with each frame stored once.

    It takes the arguments of SB3 and of :class:`CompressedRolloutBuffer`, and:

    :param optimize_memory_usage: accepted and without effect, since ``next_obs`` is shared anyway.
    :param n_steps: steps of return. A model's buffer follows the model's.
    :param gamma: the discount of those steps. A model's buffer follows the model's, and any other needs one if
        ``n_steps`` is more than 1.
    :param output_dtype: ``"raw"`` for the space's dtype, as SB3 gives, or ``"float"`` for float32.
    """

    _kind: ClassVar[str] = "CompressedReplayBuffer"
    _columns = "observations", "next_observations"
    _arrays: ClassVar[tuple[str, ...]] = _ARRAYS
    _own_attributes: tuple[str, ...] = (
        *_columns, *_ARRAYS, *_COUNTERS, *_SETTINGS,
        "observation_space", "action_space", "obs_shape", "action_dim", "full", "device", "optimize_memory_usage",
        "_fields", "_exposed", "_commits", "_copying", "_checked_step", "_parent_adds", "_leading_model",
    )  # fmt: skip

    _model_settings: ClassVar[tuple[str, ...]] = "gamma", "n_steps"

    buffer_size: int = checked(check_count, _check_new_size)
    n_steps: int = checked(check_count, _check_has_gamma)
    output_dtype: str = checked(check_output_dtype)
    handle_timeout_termination: bool = checked(check_flag)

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
        gamma: float = DEFAULT_GAMMA,
        normalize_images: bool = False,
        output_dtype: Literal["raw", "float"] = "raw",
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
        decode_on: DecodeOn = "cpu",
        directory: Directory = None,
    ) -> None:
        options = resolve_keys(compression_method, compression_kwargs, dtypes, auto_slice, decompression_kwargs)
        fields = self._make_fields(buffer_size, observation_space, action_space, n_envs, options, max_bytes)
        if gamma is DEFAULT_GAMMA:
            gamma = vars(self).get("gamma", gamma)  # the model's, if one is building this
        settings = n_steps, gamma, normalize_images, output_dtype, handle_timeout_termination
        self._set_up(fields, observation_space, action_space, device, *settings)
        self.decode_on = decode_on
        self._store_budget.use_directory(directory)

    @staticmethod
    def _make_fields(
        size: int, space: spaces.Space, action_space: spaces.Space, envs: int, options: Options, max_bytes: int | None
    ) -> Fields:
        items = observation_items(space)
        check_storable(space)
        check_storable(action_space)
        return Fields(items, (max(size // envs, 1), envs, 2), options, max_bytes)

    def _set_up(
        self, fields: Fields, observation_space: spaces.Space, action_space: spaces.Space, device: th.device | str,
        n_steps: int, gamma: float, normalize_images: bool, output_dtype: str, handle_timeout_termination: bool,
        **parents: Any,
    ) -> None:  # fmt: skip
        self._fields = fields
        self.gamma = exponent(gamma, "gamma")
        self.n_steps = n_steps
        self.normalize_images = normalize_images
        self.output_dtype = output_dtype
        parents |= {
            "device": device,
            "n_envs": fields.envs,
            "handle_timeout_termination": handle_timeout_termination,
        }
        super().__init__(fields.rows * fields.envs, observation_space, action_space, **parents)
        if self._exposed is UNKNOWN:  # a parent has called SB3's by name
            self._expose()
        # Again, whatever a parent's defaults are.
        self.gamma = gamma if gamma is DEFAULT_GAMMA else float(gamma)
        self.n_steps = int(n_steps)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """The batch that SB3's buffer would draw, from NumPy's global generator.

        :param env: a ``VecNormalize`` with which to normalise observations and rewards.
        """
        with self._fields.lock:
            if not self.full and not self.pos:
                raise ValueError("cannot sample from an empty replay buffer")
            batch = super().sample(batch_size, env)
        return self._finished(batch)

    def gather(self, indices: Any, env: VecNormalize | None = None) -> Any:
        """The batch that ``sample`` would give had it drawn these transitions. HER's keep their own goals.

        :param indices: an array, a tensor or a list of ``row * n_envs + env``, each below ``size() * n_envs``.
        """
        with self._fields.lock:
            batch = self._gather_indices(self._checked_indices(indices, self._held()), env)
        return self._finished(batch)

    def end_episodes(self) -> None:
        """Say that the next ``add`` begins new episodes, as it does once the envs have been reset.

        A running episode ends as if at a time limit: its last step still bootstraps, and no n-step return goes past it.
        """
        with self._fields.lock:
            if self.size():
                finish(cut_newest, self)

    def size(self) -> int:
        with self._fields.lock:  # it reads two counters, which change together when the buffer wraps
            return super().size()

    def _held(self) -> int:
        """How many transitions there are to draw from. They have the lowest indices."""
        return min(self.size(), len(self.rewards)) * self.n_envs

    @staticmethod
    def _checked_indices(indices: Any, held: int) -> np.ndarray:
        given = as_numbers(indices, "indices")
        if not given.ndim or given.shape[1:] not in ((), (1,)) or (given.size and given.dtype.kind not in "iu"):
            raise ValueError(f"indices must be a sequence of integers, not {given.dtype} of shape {given.shape}")
        checked = given.astype(np.int64).reshape(-1)
        if len(checked) and (unsigned := checked.view(np.uint64)).max() >= held:  # a negative one becomes huge
            raise IndexError(f"index {given.flat[unsigned.argmax()]} is not among the buffer's {held} transitions")
        return checked

    def _gather_indices(self, indices: np.ndarray, env: VecNormalize | None) -> Any:
        self._check_arrays()
        spare = self._fields.envs - self.n_envs  # where someone has lowered n_envs
        return self._gather(indices + indices // self.n_envs * spare if spare else indices, env)

    def _finished(self, batch: Any) -> Any:
        if self.normalize_images or self.output_dtype == "float":
            names, as_float = ("observations", "next_observations"), self.output_dtype == "float"
            return batch._replace(**{it: self._scaled(getattr(batch, it), as_float) for it in names})
        return batch

    def reset(self) -> None:
        with self._fields.lock:
            super().reset()

    @between_calls
    def _state(self) -> dict[str, Any]:
        with self._fields.lock:
            self._check_arrays()
            fields = self._fields
            state: dict[str, Any] = {
                "observation_space": space_state(self.observation_space),
                "action_space": space_state(self.action_space),
                "device": str(self.device),
                **{name: int(getattr(self, name)) for name in (*_COUNTERS, "n_steps")},
                **{
                    name: bool(getattr(self, name))
                    for name in ("full", "normalize_images", "handle_timeout_termination")
                },
                "gamma": float(self.gamma),
                "output_dtype": self.output_dtype,
                **{name: copy_filled(getattr(self, name)) for name in self._arrays},
                "fields": fields.state(),
            }
        if observation_items(self.observation_space) != fields.items:
            raise ValueError(f"the buffer was not made for its present observation space, {self.observation_space}")
        if odd := [name for name in self._arrays if state[name].shape[:2] != state["rewards"].shape]:
            raise ValueError(f"{odd[0]} has shape {state[odd[0]].shape}, but the rewards have {state['rewards'].shape}")
        _check_sizes(state, self.action_space, ValueError)
        return state

    def _restore(self, state: dict[str, Any], **parents: Any) -> None:
        # SB3's constructor allocates by these sizes, so arrays that are really there must vouch for them.
        rows, envs = state["rewards"].shape
        observation_space, action_space = (space_from_state(state[f"{it}_space"]) for it in ("observation", "action"))
        _check_sizes(state, action_space, FormatError)
        if isinstance(observation_space, spaces.Dict) != self._takes_dict:
            raise FormatError(f"a {self._kind} cannot have the space {observation_space}")
        fields = Fields.from_state(state["fields"], observation_items(observation_space), (rows, envs, 2))
        device = _present(state["device"])
        if state["n_steps"] == 1 and state["gamma"] == DEFAULT_GAMMA:  # a state does not say whether that was given
            state = state | {"gamma": DEFAULT_GAMMA}
        self._set_up(fields, observation_space, action_space, device, *(state[it] for it in _SETTINGS), **parents)
        for name in self._arrays:
            dtype = state[name].dtype  # a user may have narrowed it
            setattr(self, name, stored_array(state[name], dtype, getattr(self, name).shape, f"array of {name}"))
        vars(self).update({name: state[name] for name in _COUNTERS}, full=bool(state["full"]))


class CompressedDictReplayBuffer(CompressedReplayBuffer, DictReplayBuffer):
    """What :class:`CompressedReplayBuffer` becomes for a Dict space."""

    _takes_dict = True
    _kind = "CompressedDictReplayBuffer"


CompressedReplayBuffer._dict_class = CompressedDictReplayBuffer


def _check_sizes(state: dict[str, Any], action_space: spaces.Space, error: type[ValueError]) -> None:
    """What a state must keep to. It is checked on the way out as well, so whatever saves also loads."""
    (rows, envs), (size, n_envs, pos) = state["rewards"].shape, (state[name] for name in _COUNTERS)
    if state["actions"].shape != (rows, envs, get_action_dim(action_space)):
        raise error(f"actions of shape {state['actions'].shape} do not fit {action_space}")
    if any(type(it) is not int for it in (size, n_envs, pos)) or not (0 < size < 1 << 40 and 0 < n_envs <= envs):
        raise error(f"buffer_size {size} and n_envs {n_envs} do not fit arrays of {rows} rows and {envs} envs")
    if not 0 <= pos <= rows - (size == rows):
        raise error(f"position {pos} is outside a buffer of {rows} rows and {envs} envs")


def _present(name: str) -> th.device | str:
    """The device of this name, or the CPU where this machine has no such device."""
    try:
        device = th.device(name)
    except RuntimeError:  # someone assigned a number or None, or it needs a plug-in
        return "cpu"
    if device.type == "cuda":
        return device if (device.index or 0) < th.cuda.device_count() else "cpu"
    return device if device.type == "mps" and th.backends.mps.is_available() else "cpu"


def cut_newest(buffer: ReplayBuffer) -> None:
    """Mark the newest step of each running episode as a time limit would, in any replay buffer. It may be repeated."""
    newest = (buffer.pos - 1) % buffer.buffer_size
    running = buffer.dones[newest] == 0
    buffer.timeouts[newest, running] = 1
    buffer.dones[newest, running] = 1
    if isinstance(buffer, HerReplayBuffer):
        for env in range(buffer.n_envs):
            buffer._compute_episode_length(env)
