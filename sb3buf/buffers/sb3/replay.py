"""Replay buffers, for DQN, SAC, TD3 and the like.

A *row* is what one ``add`` writes. A *slot* is one env's transition in a row, and is numbered ``row * envs + env``.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer, DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.returns import follow_episodes, return_tables
from sb3buf.buffers.sb3._torch_threads import torch_threads
from sb3buf.buffers.sb3.common import CompressedBuffer, check_flag, checked
from sb3buf.buffers.sb3.inner import (
    UNKNOWN,
    InnerBuffer,
    Nest,
    Samples,
    Storage,
    as_nest,
    by_key,
    is_normalized,
    row_of,
    uploader,
    without_elements,
)
from sb3buf.buffers.spaces import check_storable, observation_items, space_from_state, space_state
from sb3buf.codecs.options import Options, split_options
from sb3buf.gpu import batches
from sb3buf.io.arrays import copy_filled
from sb3buf.io.states import State, stored_array, stored_dtype
from sb3buf.storage.atomic import atomically, between_calls
from sb3buf.storage.field import check_writable, take_slots
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import as_numbers, check_count, fit_quantities

Infos = list[dict[str, Any]]

_TIME_LIMIT = "TimeLimit.truncated"
_MOST_ROWS = 1 << 40  # beyond this, the numbers of slots might overflow

# The attributes that a state holds as plain values, and the type of each there.
_SCALARS = {
    "device": str,
    "buffer_size": int,
    "n_envs": int,
    "pos": int,
    "n_steps": int,
    "full": bool,
    "normalize_images": bool,
    "handle_timeout_termination": bool,
    "gamma": float,
    "output_dtype": str,
}


class _Unstated(float):
    """An argument's default, as distinct from the same number when it is given."""


DEFAULT_GAMMA = _Unstated(0.99)


class InnerReplay(InnerBuffer, ReplayBuffer):
    """The inner layer. It replaces SB3's ``add`` and ``_get_samples``, which copy each observation several times."""

    _arrays: ClassVar[tuple[str, ...]]  # the attributes, other than the observations, that have a row for each step

    next_observations: Nest
    actions: np.ndarray = checked()
    rewards: np.ndarray = checked()
    dones: np.ndarray = checked()
    timeouts: np.ndarray = checked()
    n_steps: int
    gamma: float
    _commits: int = 0  # rises with each commit, so that an outer layer can tell whether a step has been written

    def __init__(self, buffer_size: int, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        super().__init__(buffer_size, without_elements(observation_space), *args, **kwargs)
        self.observation_space = observation_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self._expose()

    # Adding

    def add(
        self, obs: Nest, next_obs: Nest, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: Infos
    ) -> None:
        """Add one transition of every env, or raise and change nothing."""
        fields = self._fields
        with fields.lock:
            storage = self._refresh_storage()
            if fields.other_locks:  # rare: take one more lock, and start again
                lock = fields.unheld_lock()
                if lock:
                    with lock:
                        return InnerReplay.add(self, obs, next_obs, action, reward, done, infos)

            # 1. Check. That costs as much as the rest, so a step that is shaped like the last to pass is spared it.
            try:
                form = (
                    obs.shape,
                    obs.dtype,
                    next_obs.shape,
                    next_obs.dtype,
                    action.shape,
                    action.dtype,
                    reward.shape,
                    reward.dtype,
                    done.shape,
                    done.dtype,
                    self.n_envs,
                )
            except AttributeError:  # a dict or a list, which is checked each time
                form = None
            if form != self._checked_form:
                obs, next_obs, action, reward, done = self._conform(storage, form, obs, next_obs, action, reward, done)
            timeout = self._time_limits(infos)

            # 2. Prepare. A cast can be refused, and storing frames can run out of memory.
            if action.dtype is not self.actions.dtype:
                action = fit_quantities(action, self.actions.dtype, "action")
            if reward.dtype is not self.rewards.dtype:
                reward = fit_quantities(reward, self.rewards.dtype, "reward")
            prepared = storage.prepare(obs, next_obs)

            # 3. Commit. If Ctrl-C cuts this short, it is done again.
            atomically(self._commit, self.pos, storage, prepared, action, reward, done, timeout)

    def _commit(
        self,
        pos: int,
        storage: Storage,
        prepared: Sequence[Nest],
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        timeout: ArrayLike,
    ) -> None:
        """The assignments of SB3's ``add``, in a form that may be repeated."""
        storage.commit(pos, prepared)
        if action.ndim == 1:  # one number for each env
            self.actions[pos, :, 0] = action
        else:
            self.actions[pos] = action
        self.rewards[pos] = reward
        self.dones[pos] = done
        self.timeouts[pos] = timeout

        if pos + 1 == self.buffer_size:
            self.full = True
            self.pos = 0
        else:
            self.pos = pos + 1
        self._commits += 1

    def _conform(self, storage: Storage, form: tuple | None, *step: Nest) -> tuple[Nest, ...]:
        """``obs``, ``next_obs``, ``action``, ``reward`` and ``done`` in the shapes that are stored; or ValueError.

        :param form: the step's shapes and dtypes, which are remembered if they vouch for any other step that has them.
        """
        obs, next_obs, action, reward, done = step
        if self._takes_dict:
            self._check_keys(obs, "obs")
            self._check_keys(next_obs, "next_obs")
        obs = storage.conform(obs, "obs")
        next_obs = storage.conform(next_obs, "next_obs", 1)
        action = self._per_env(action, "action", self.action_dim)
        if action.shape not in ((self.n_envs,), (self.n_envs, self.action_dim)):
            action = action.reshape(self.n_envs, self.action_dim)
        reward = self._per_env(reward, "reward")
        done = self._per_env(done, "done")
        if done.dtype.kind not in "biu":
            done = fit_quantities(done, self.dones.dtype, "done")
        self._check_arrays(exact_envs=True)
        for name in self._arrays:
            check_writable(getattr(self, name), name)

        conformed = obs, next_obs, action, reward, done
        # With an elem_type, the values of each observation must be checked too.
        if form and self._fields.options.elem_type is None and list(map(id, conformed)) == list(map(id, step)):
            self._checked_form = form
        return conformed

    def _time_limits(self, infos: Infos) -> ArrayLike:
        """For each env or for all, whether a time limit has ended the episode; or ValueError."""
        if not self.handle_timeout_termination:
            return 0.0  # which SB3 would not write, but end_episodes may have marked the step that was in this row
        try:
            if len(infos) == self.n_envs or len(infos) == 1:
                for info in infos:
                    if info.get(_TIME_LIMIT):
                        flags = [np.asarray(info.get(_TIME_LIMIT, False)).item() for info in infos]
                        return np.array(flags, self.timeouts.dtype)
                return 0.0  # one number is assigned much faster than an array
        except (AttributeError, TypeError, ValueError, RuntimeError):
            pass
        raise ValueError(
            f"infos must be a list of {self.n_envs} dicts, with at most one {_TIME_LIMIT} each, not {infos!r:.80}"
        )

    def _check_arrays(self, exact_envs: bool = False) -> None:
        """Refuse arrays that differ in their rows or envs, since slots are numbered across those. Hold the lock."""
        envs = self._fields.envs
        size = self._fields.rows, envs
        if not size == self.rewards.shape == self.dones.shape == self.timeouts.shape == self.actions.shape[:2]:
            shapes = ", ".join(f"{name} has shape {getattr(self, name).shape}" for name in self._arrays)
            raise ValueError(f"the observations have (rows, envs) of {size}, but {shapes}")
        if self.n_envs > envs or (exact_envs and self.n_envs < envs):  # a batch may be drawn from fewer envs
            raise ValueError(f"n_envs is {self.n_envs}, but the buffer's arrays are for {envs} envs")

    def reset(self) -> None:
        with self._fields.lock:
            atomically(super().reset)

    # Sampling

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Samples:
        """The batch for the rows that SB3 has drawn. An env is drawn for each, as SB3 draws it."""
        with self._fields.lock:
            slots = np.multiply(np.asarray(batch_inds), self.rewards.shape[1], dtype=np.int64)
            if self.n_envs > 1:  # NumPy draws nothing for a choice of one
                slots += np.random.randint(0, self.n_envs, size=len(slots))
            return self._gather(slots, env)

    def _gather(self, slots: np.ndarray, env: VecNormalize | None) -> Samples:
        """The transitions that start at these slots, as tensors. Nothing is decoded or copied twice. Hold the lock."""
        storage = self._refresh_storage()
        self._check_arrays()

        # 1. The numbers. With n-step returns, next_obs and dones are those of each return's last step.
        actions = take_slots(self.actions, slots)
        if self.n_steps == 1:
            last_slots = slots
            rewards = self._normalize_reward(self.rewards.take(slots[:, None]), env)
            numbers = [actions, self._terminations(slots), rewards]
        else:
            last_slots, rewards, discounts = self._n_step_returns(slots, env)
            numbers = [actions, self._terminations(last_slots).astype(np.float32, copy=False), rewards, discounts]
        if self._decodes_on_device(env):
            return self._gather_on_device((slots, last_slots), numbers, env)

        # 2. The observations.
        if self._fields.all_plain:  # even asking torch for its threads shows in so quick a batch
            obs, next_obs = storage.gather(slots, last_slots)
        else:
            with torch_threads:
                obs, next_obs = storage.gather(slots, last_slots)

        # 3. The tensors. All these arrays are new, so they need no copy unless other code has a say.
        if env is None and not self._has_own_hooks():
            to_torch = uploader(self.device)
        else:
            to_torch = self.to_torch
            obs = self._normalize_obs(obs, env)
            next_obs = self._normalize_obs(next_obs, env)
        action_tensor, *others = map(to_torch, numbers)
        if not self._takes_dict:
            return ReplayBufferSamples(to_torch(obs), action_tensor, to_torch(next_obs), *others)
        obs = {key: to_torch(array) for key, array in obs.items()}
        next_obs = {key: to_torch(array) for key, array in next_obs.items()}
        return DictReplayBufferSamples(obs, action_tensor, next_obs, *others)

    def _terminations(self, slots: np.ndarray) -> np.ndarray:
        """A column of the dones that are not due to a time limit."""
        column = slots[:, None]
        return self.dones.take(column) * (1 - self.timeouts.take(column))

    def _n_step_returns(self, slots: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, ...]:
        """The slot of each return's last step, its discounted reward, and the discount of the value that follows.

        The arithmetic is that of SB3's ``NStepReplayBuffer``, in the same order and dtypes.
        """
        envs = self._fields.envs
        offsets, powers, discounts = return_tables(self.n_steps, self.gamma, envs)
        windows = (slots[:, None] + offsets) % (self.buffer_size * envs)
        counts = np.logical_or(self.dones.take(windows), self.timeouts.take(windows))
        last_slots = np.empty(len(slots), np.int64)
        last_steps = np.empty((len(slots), 1), np.int64)
        newest_row = (self.pos - 1) % self._fields.rows
        follow_episodes(windows, int(newest_row), envs, counts, last_slots, last_steps)

        rewards = self._normalize_reward(self.rewards.take(windows), env)
        returns = np.add.reduce(rewards * powers * counts, axis=1, keepdims=True)
        return last_slots, returns, discounts.take(last_steps)

    def _gather_on_device(
        self, slots: Sequence[np.ndarray], numbers: list[np.ndarray], env: VecNormalize | None
    ) -> Samples:
        """The rest of :meth:`_gather`, for ``decode_on="gpu"``. Normalised keys go up with the numbers, all at once."""
        on_host = [key for key in self._fields.items if is_normalized(key, env)]
        arrays = list(numbers)
        if on_host:
            for decoded in self._fields.gather(*slots, keys=on_host):
                arrays += by_key(self._normalize_obs(as_nest(decoded), env)).values()
        on_device = [key for key in self._fields.items if key not in on_host]
        rows, tensors = batches.gather(self._fields, slots, th.device(self.device), arrays, on_device)

        observations = []
        for row in rows:
            for key in on_host:
                row[key] = tensors.pop(len(numbers))
            observations.append(as_nest({key: row[key] for key in self._fields.items}))
        samples = DictReplayBufferSamples if self._takes_dict else ReplayBufferSamples
        return samples(observations[0], tensors[0], observations[1], *tensors[1:])


def _check_has_gamma(buffer: "CompressedReplayBuffer", n_steps: int) -> None:
    if n_steps > 1 and buffer.gamma is DEFAULT_GAMMA:
        raise ValueError(f"n_steps={n_steps} needs the gamma with which to discount; give or assign gamma first")


def _check_new_size(buffer: "CompressedReplayBuffer", rows: int) -> None:
    """A full buffer would draw rows that it does not hold, or follow an episode from its last row into another."""
    if not getattr(buffer, "full", False) or rows == buffer.buffer_size:
        return
    if rows > buffer.buffer_size or buffer.n_steps > 1 or isinstance(buffer, HerReplayBuffer):
        raise ValueError(
            f"this buffer is full, so it cannot take buffer_size={rows}; use compress(buffer, buffer_size=)"
        )


def _check_output_dtype(value: object, name: str) -> None:
    if value not in ("raw", "float"):
        raise ValueError(f"{name} must be 'raw' or 'float', not {value!r:.40}")


class CompressedReplayBuffer(CompressedBuffer, InnerReplay):
    """SB3's ``ReplayBuffer``, ``DictReplayBuffer`` or ``NStepReplayBuffer``, with each frame stored once.

    It takes SB3's arguments, and these:

    :param optimize_memory_usage: accepted and without effect, since ``next_obs`` is shared anyway.
    :param n_steps: steps of return. A model's buffer follows the model's.
    :param gamma: the discount of those steps. A model's buffer follows the model's, and any other needs one if
        ``n_steps`` is more than 1.
    :param kwargs: the compression arguments of docs/arguments.md: ``compression_method``, ``compression_kwargs``,
        ``max_bytes``, ``directory``, ``decode_on``, ``normalize_images``, ``output_dtype``, ``dtypes``, ``auto_slice``
        and ``decompression_kwargs``.
    """

    # ``add`` and the gathering of a batch are in InnerReplay, above.

    _kind = "CompressedReplayBuffer"
    _columns = "observations", "next_observations"
    _arrays: ClassVar[tuple[str, ...]] = "actions", "rewards", "dones", "timeouts"
    model_settings: ClassVar[tuple[str, ...]] = "gamma", "n_steps"

    buffer_size: int = checked(check_count, _check_new_size)
    n_steps: int = checked(check_count, _check_has_gamma)
    output_dtype: str = checked(_check_output_dtype)
    handle_timeout_termination: bool = checked(check_flag)

    # SB3 sets these without annotating them, and an attribute that no class annotates counts as a user's.
    action_space: spaces.Space
    action_dim: int
    device: th.device
    pos: int
    full: bool
    optimize_memory_usage: bool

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
        **kwargs: Any,
    ) -> None:
        given, for_parent = split_options(kwargs)
        options = Options(**given)
        items = observation_items(observation_space)
        check_storable(observation_space)
        check_storable(action_space)
        rows = max(buffer_size // n_envs, 1)
        self._fields = Fields(items, (rows, n_envs, len(self._columns)), options.compression, options.max_bytes)
        self.normalize_images = options.normalize_images
        self.output_dtype = options.output_dtype
        if gamma is DEFAULT_GAMMA:
            gamma = vars(self).get("gamma", gamma)  # the model's, if one is building this buffer

        super().__init__(
            rows * n_envs,
            observation_space,
            action_space,
            device=device,
            n_envs=n_envs,
            handle_timeout_termination=handle_timeout_termination,
            **for_parent,
        )
        if self._exposed is UNKNOWN:  # a parent has called SB3's constructor by name, and so skipped the inner layer
            self._expose()
        # These two come after the parents, which may have defaults of their own.
        self.gamma = gamma
        self.n_steps = n_steps
        self.decode_on = options.decode_on
        self.store_budget.use_directory(options.directory)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """The batch that SB3's buffer would draw, from NumPy's global generator.

        :param env: a ``VecNormalize`` with which to normalise observations and rewards.
        """
        with self._fields.lock:
            if not self.full and not self.pos:
                raise ValueError("cannot sample from an empty replay buffer")
            batch = super().sample(batch_size, env)  # SB3 draws the rows, and calls _get_samples
        return self._scaled_batch(batch)

    def gather(self, indices: ArrayLike, env: VecNormalize | None = None) -> Samples:
        """The batch that ``sample`` would give had it drawn these transitions. HER's keep their own goals.

        :param indices: an array, a tensor or a list of ``row * n_envs + env``, each below ``size() * n_envs``.
        """
        with self._fields.lock:
            batch = self._gather(self._slots_of(checked_indices(indices, self._held())), env)
        return self._scaled_batch(batch)

    def end_episodes(self) -> None:
        """Say that the next ``add`` begins new episodes, as it does once the envs have been reset.

        A running episode ends as if at a time limit: its last step still bootstraps, and no n-step return goes past it.
        """
        with self._fields.lock:
            if self.size():
                atomically(cut_newest, self)

    def size(self) -> int:
        with self._fields.lock:  # it reads two counters, which change together when the buffer wraps
            return super().size()

    def copy_rows(self, source: ReplayBuffer, rows: np.ndarray) -> None:
        """Fill the first rows of a new buffer with some rows of another, which may be SB3's. Set ``pos`` first.

        :meta private:
        """
        with self._fields.lock:
            storage = self._refresh_storage()
            # Frames are shared best in the order of time.
            for position in np.roll(np.arange(len(rows)), -self.pos).tolist():
                row = int(rows[position])
                obs = row_of(source.observations, row)
                if source.optimize_memory_usage:
                    next_obs = source.observations[(row + 1) % source.buffer_size]
                else:
                    next_obs = row_of(source.next_observations, row)
                prepared = storage.prepare(storage.conform(obs, "obs"), storage.conform(next_obs, "next_obs", 1))
                storage.commit(position, prepared)
        for name in self._arrays:
            original = getattr(source, name)
            array = np.zeros((self._fields.rows, *original.shape[1:]), original.dtype)
            array[: len(rows)] = original[rows]
            setattr(self, name, array)
        self._check_arrays()

    def _held(self) -> int:
        """How many transitions there are to draw from. They have the lowest indices. Hold the lock."""
        rows = self.buffer_size if self.full else self.pos
        return min(rows, len(self.rewards)) * self.n_envs

    def _slots_of(self, indices: np.ndarray) -> np.ndarray:
        """The slots of some indices. The two differ only where someone has lowered ``n_envs``."""
        spare_envs = self.rewards.shape[1] - self.n_envs
        if spare_envs:
            return indices + indices // self.n_envs * spare_envs
        return indices

    def _scaled_batch(self, batch: Samples) -> Samples:
        as_float = self.output_dtype == "float"
        if not as_float and not self.normalize_images:
            return batch
        return batch._replace(
            observations=self._scaled(batch.observations, as_float),
            next_observations=self._scaled(batch.next_observations, as_float),
        )

    # Saving and loading

    @between_calls
    def _state(self) -> State:
        with self._fields.lock:
            self._refresh_storage()
            self._check_loadable()
            state: State = {
                "observation_space": space_state(self.observation_space),
                "action_space": space_state(self.action_space),
            }
            for name, plain_type in _SCALARS.items():
                state[name] = plain_type(getattr(self, name))
            if isinstance(self.gamma, np.generic):  # as in SB3, its dtype decides that of n-step returns
                state["gamma_dtype"] = self.gamma.dtype.name
            for name in self._arrays:
                state[name] = copy_filled(getattr(self, name))
            state["fields"] = self._fields.state()
        return state

    def _restore(self, state: State) -> None:
        observation_space = space_from_state(state["observation_space"])
        if isinstance(observation_space, spaces.Dict) != self._takes_dict:
            raise ValueError(f"it cannot have the space {observation_space}")

        # Only the base's constructor runs, since the others would allocate what the state holds already.
        BaseBuffer.__init__(self, 1, observation_space, space_from_state(state["action_space"]))
        self.optimize_memory_usage = False
        for name in _SCALARS:
            setattr(self, name, state[name])
        self.device = _device_or_cpu(state["device"])
        self.full = bool(self.full)
        if "gamma_dtype" in state:
            self.gamma = stored_dtype(state["gamma_dtype"]).type(self.gamma)
        elif self.n_steps == 1 and self.gamma == DEFAULT_GAMMA:  # a state does not say whether that gamma was given
            self.gamma = DEFAULT_GAMMA

        for name in self._arrays:
            array = state[name]  # a user may have narrowed its dtype
            setattr(self, name, stored_array(array, array.dtype, array.shape, f"array of {name}"))
        rows, envs = self.rewards.shape
        dims = rows, envs, len(self._columns)
        self._fields = Fields.from_state(state["fields"], observation_items(observation_space), dims)
        self._expose()
        self._check_loadable()

    def _check_loadable(self) -> None:
        """Refuse attributes that disagree. Both saving and loading check this, so whatever saves also loads."""
        self._check_arrays()
        if observation_items(self.observation_space) != self._fields.items:
            raise ValueError(f"the buffer was not made for its present observation space, {self.observation_space}")
        if self.actions.shape[2:] != (get_action_dim(self.action_space),):
            raise ValueError(f"actions of shape {self.actions.shape} do not fit {self.action_space}")
        # Only a buffer whose size has been changed can stand at the end of its arrays.
        rows = self._fields.rows
        check_count(self.pos, "pos", least=0)
        if self.pos > rows or self.pos == rows == self.buffer_size or self.buffer_size >= _MOST_ROWS:
            raise ValueError(f"pos {self.pos} and buffer_size {self.buffer_size} do not fit arrays of {rows} rows")


class CompressedDictReplayBuffer(CompressedReplayBuffer, DictReplayBuffer):
    """What :class:`CompressedReplayBuffer` becomes for a Dict space."""

    _kind = "CompressedDictReplayBuffer"
    _takes_dict = True


CompressedReplayBuffer._dict_class = CompressedDictReplayBuffer  # noqa: SLF001  (it derives from the class)


def cut_newest(buffer: ReplayBuffer) -> None:
    """Mark the newest step of each running episode as a time limit would, in any replay buffer. It may be repeated."""
    newest = (buffer.pos - 1) % buffer.buffer_size
    running = buffer.dones[newest] == 0
    buffer.timeouts[newest, running] = 1
    buffer.dones[newest, running] = 1
    if isinstance(buffer, HerReplayBuffer):
        for env in range(buffer.n_envs):
            buffer._compute_episode_length(env)  # noqa: SLF001


def checked_indices(indices: ArrayLike, count: int) -> np.ndarray:
    """Indices as a flat array of int64; or an error, unless each is an integer below ``count``."""
    given = as_numbers(indices, "indices")
    is_sequence = given.ndim > 0 and given.shape[1:] in ((), (1,))
    if not is_sequence or (given.size and given.dtype.kind not in "iu"):
        raise ValueError(f"indices must be a sequence of integers, not {given.dtype} of shape {given.shape}")
    flat = given.astype(np.int64).ravel()
    unsigned = flat.view(np.uint64)  # in which a negative index is huge
    if len(flat) and unsigned.max() >= count:
        raise IndexError(f"index {given.flat[unsigned.argmax()]} is not among the buffer's {count} transitions")
    return flat


def _device_or_cpu(name: str) -> th.device:
    """The device of this name, or the CPU where this machine has no such device."""
    with suppress(RuntimeError):  # someone assigned a number or None, or it needs a plug-in
        device = th.device(name)
        has_cuda = device.type == "cuda" and (device.index or 0) < th.cuda.device_count()
        has_mps = device.type == "mps" and th.backends.mps.is_available()
        if has_cuda or has_mps:
            return device
    return th.device("cpu")
