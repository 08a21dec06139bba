"""Rollout buffers, for PPO, A2C and TRPO."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.utils import get_device

from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.sb3.common import CompressedBuffer, checked
from sb3buf.buffers.sb3.inner import UNKNOWN, InnerBuffer, Nest, Rewind, Samples, as_nest, by_key, without_elements
from sb3buf.buffers.spaces import observation_items
from sb3buf.codecs.options import ROLLOUT_OPTIONS, Arguments, Options, split_options
from sb3buf.gpu import batches
from sb3buf.io.states import State, for_pickle, stamp
from sb3buf.storage.ahead import Guess, LookAhead
from sb3buf.storage.array import CompressedArray, env_after_env, is_env_after_env, rows_and_envs, store_behind
from sb3buf.storage.atomic import atomically, between_calls
from sb3buf.storage.fields import Fields
from sb3buf.storage.indexing import in_bounds
from sb3buf.storage.inputs import fit_quantities
from sb3buf.storage.keys import Key
from sb3buf.storage.store import Store


class InnerRollout(InnerBuffer, RolloutBuffer):
    """The inner layer. It runs SB3's own code, and sb3-contrib's, on compressed arrays."""

    _ahead: LookAhead  # decodes the next minibatch; each reset makes a new one
    _unflat: dict[str, object] | None = None  # the attributes as they were, while SB3 flattens them
    _latest_indices: np.ndarray  # of a minibatch

    # Adding

    def add(
        self,
        obs: Nest,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: th.Tensor,
        log_prob: th.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Add one step of every env, or raise and change nothing."""
        with self._fields.lock:
            if self.pos >= self.buffer_size or (self.generator_ready and self.n_envs > 1):
                raise IndexError(f"the rollout buffer is full after {self.buffer_size} steps; call reset() first")
            storage = self._refresh_storage()
            lock = self._fields.unheld_lock()
            if lock:  # rare: take one more lock, and start again
                with lock:
                    return InnerRollout.add(self, obs, action, reward, episode_start, value, log_prob, *args, **kwargs)

            # 1. Check.
            if self._takes_dict:
                self._check_keys(obs, "obs")
            obs = storage.conform(obs, "obs")
            action = self._per_env(action, "action", self.action_dim)
            reward = self._per_env(reward, "reward")
            episode_start = self._per_env(episode_start, "episode_start")
            for name, tensor in (("value", value), ("log_prob", log_prob)):
                if not isinstance(tensor, th.Tensor) or tensor.numel() not in (1, self.n_envs):
                    raise ValueError(f"{name} must be a tensor of shape {(self.n_envs,)}, not {tensor!r:.80}")
            if self.n_envs != self._fields.envs:
                raise ValueError(
                    f"n_envs is {self.n_envs}, but the arrays are for {self._fields.envs}; call reset() first"
                )

            # 2. Prepare. A cast can be refused, and storing frames can run out of memory.
            if action.dtype is not self.actions.dtype:
                action = fit_quantities(action, self.actions.dtype, "action")
            if reward.dtype is not self.rewards.dtype:
                reward = fit_quantities(reward, self.rewards.dtype, "reward")
            (prepared,) = storage.prepare(obs)

            # 3. Commit. If Ctrl-C cuts this short, it is done again.
            step = prepared, action, reward, episode_start, value, log_prob, *args
            atomically(self._commit, self.pos, step, kwargs, bookmark=self._bookmark)

    def _commit(self, pos: int, step: tuple, kwargs: Arguments) -> None:
        """SB3's ``add``, in a form that may be repeated. It assigns the prepared frames as it would an array."""
        self.pos = pos
        super().add(*step, **kwargs)

    def compute_returns_and_advantage(self, *args: Any, **kwargs: Any) -> None:
        with self._fields.lock:
            atomically(partial(super().compute_returns_and_advantage, *args, **kwargs))

    # Resetting

    def reset(self) -> None:
        # SB3 allocates its arrays anew, and with this shape it allocates no observations.
        empty_shape = get_obs_shape(without_elements(self.observation_space))
        reset_the_rest = partial(self._meanwhile, {"obs_shape": empty_shape}, super().reset)
        self._renew(reset_the_rest)

    def _renew(self, reset_the_rest: Callable[[], None] = lambda: None) -> None:
        """Empty the fields, or make new ones if the buffer has been given another size or space."""
        fields = self._fields.fitted(observation_items(self.observation_space), (self.buffer_size, self.n_envs, 1))

        def renew() -> None:
            reset_the_rest()
            self._fields = fields
            self._ahead = LookAhead(fields.lock)
            # A store that no array refers to any more is used again.
            self._exposed = UNKNOWN
            self.observations = None
            fields.clear()
            self._expose()

        atomically(renew)

    # Flattening. Before its first batch, SB3 gives each array one leading axis, which goes through env after env.

    @staticmethod
    def swap_and_flatten(arr: Nest) -> Nest:
        if isinstance(arr, CompressedArray) and store_behind(arr):
            return env_after_env(arr)  # a view, so nothing is decoded
        return BaseBuffer.swap_and_flatten(arr)

    def _adopt(self, columns: list[Nest]) -> None:
        """Have the fields adopt arrays of (rows, envs, ...), also where the attributes hold flattened ones."""
        arrays = dict(columns[0])
        if self.generator_ready:
            for key, array in arrays.items():
                if isinstance(array, CompressedArray):
                    arrays[key] = rows_and_envs(array)
                else:
                    item_shape, _ = self._fields.items[key]
                    shape = array.shape[1:] if item_shape else ()  # SB3 gives a scalar an axis
                    arrays[key] = array.reshape(self._fields.envs, self._fields.rows, *shape).swapaxes(0, 1)
        super()._adopt([arrays])

    def _flattening(self, minibatches: Iterator[Samples]) -> Iterator[Samples]:
        """SB3's minibatches. It flattens one array after another, and must find none flat if it has to start again."""
        yield self._first_of(minibatches)
        yield from minibatches

    def _first_of(self, minibatches: Iterator[Samples]) -> Samples:
        def unflatten() -> None:
            if self._unflat and not self.generator_ready:
                vars(self).update(self._unflat, _exposed=UNKNOWN)

        def bookmark() -> Rewind:
            return partial(vars(self).update, vars(self).copy(), _exposed=UNKNOWN)

        with self._fields.lock:
            self._unflat = vars(self) | {"observations": as_nest(by_key(self.observations).copy())}
            try:
                return atomically(minibatches.__next__, mend=unflatten, bookmark=bookmark)
            finally:
                self._unflat = None

    # Sampling

    def get(self, *args: Any, **kwargs: Any) -> Samples:
        minibatches = self._flattening(super().get(*args, **kwargs))
        yield from self._ahead.over(minibatches, self._next_read)

    def _get_samples(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Samples:
        """SB3's minibatch. As SB3 indexes the flattened observations, they decode what it asks for."""
        with self._fields.lock:
            self._latest_indices = batch_inds
            self._ahead.cancel()
            # A batch may be as large as the arrays, so first let go of plain ones that SB3 has made flat copies of.
            self._unflat = None
            with suppress(TypeError, ValueError):
                self._refresh_storage()

            sample = partial(super()._get_samples, batch_inds, *args, **kwargs)
            if self._decodes_on_device() and type(batch_inds) is np.ndarray and batch_inds.dtype.kind == "i":
                return self._sample_on_device(sample, batch_inds)
            return self._sb3_batch(sample)

    def _sample_on_device(self, sample: Callable[[], Samples], indices: np.ndarray) -> Samples:
        """A minibatch for ``decode_on="gpu"``. SB3 gathers all but the compressed observations."""
        keys = self._flattened_stores()
        batch = self._sb3_batch_without(keys, (self._fields.rows * self._fields.envs,), sample)
        (decoded,), _ = batches.gather(self._fields, [self._slots_of(indices)], th.device(self.device), keys=keys)
        observations = by_key(batch.observations)
        for key, flat in decoded.items():
            tensor = flat.reshape(indices.shape + flat.shape[1:])
            if hasattr(self, "seq_start_indices"):  # a recurrent buffer pads each sequence to the length of the longest
                sequences = tensor.tensor_split(self.seq_start_indices[1:].tolist())
                tensor = th.nn.utils.rnn.pad_sequence(list(sequences), batch_first=True).flatten(0, 1)
            observations[key] = tensor
        return batch._replace(observations=as_nest(observations))

    def _next_read(self) -> Guess | None:
        """What the next minibatch will decode on the host. SB3 cuts each from one shuffled array of indices.

        A subclass may draw in another way. The guess is then wrong or fails, neither of which changes a batch.
        """
        latest = self._latest_indices
        order = latest.base
        if order is None or batches.decodes_there(self._fields, self.device):
            return None
        start = (latest.ctypes.data - order.ctypes.data) // order.itemsize + len(latest)
        following = order[start : start + len(latest)]
        if not len(following):
            return None
        return Guess(list(self._flattened_stores().values()), self._slots_of(following))

    def _flattened_stores(self) -> dict[Key, Store]:
        """The stores that ``observations`` shows env after env, by key."""
        arrays = by_key(self.observations)
        return {key: store for key, store in self._fields.stores.items() if is_env_after_env(arrays.get(key), store)}

    def _slots_of(self, indices: np.ndarray) -> np.ndarray:
        """The slots that some indices into a flattened array mean."""
        fields = self._fields
        envs, rows = np.divmod(in_bounds(indices.ravel(), fields.rows * fields.envs, 0), fields.rows)
        return rows * fields.envs + envs


class CompressedRollout(CompressedBuffer, InnerRollout):
    """The outer layer, which goes before any of SB3's and sb3-contrib's rollout buffers."""

    _kind = "CompressedRolloutBuffer"
    _columns = ("observations",)
    model_settings = "gamma", "gae_lambda"

    gae_lambda: float = checked(exponent)

    def __init__(
        self, buffer_size: int, observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any
    ) -> None:
        given, for_parent = split_options(kwargs)
        options = Options.parse(type(self).__name__, given, ROLLOUT_OPTIONS)
        self.normalize_images = options.normalize_images
        # SB3's constructor ends in reset, which gives the fields their size.
        self._fields = Fields(observation_items(observation_space), (1, 1, 1), options.compression, options.max_bytes)
        self._ahead = LookAhead(self._fields.lock)
        super().__init__(buffer_size, observation_space, action_space, *args, **for_parent)
        self.decode_on = options.decode_on
        self.store_budget.use_directory(options.directory)

    def reset(self) -> None:
        with self._fields.lock:
            earlier = self._ahead
            super().reset()
            if self._ahead is earlier:  # a parent has called SB3's reset by name, and so skipped the inner layer
                self._renew()

    def _get_samples(self, *args: Any, **kwargs: Any) -> Samples:
        batch = super()._get_samples(*args, **kwargs)
        if self.normalize_images:
            return batch._replace(observations=self._scaled(batch.observations))
        return batch

    # Pickling. SB3's attributes and our settings go as SB3 pickles them, and the fields go as a versioned state.

    @property
    def _own_attributes(self) -> Collection[str]:  # type: ignore[override]
        return [name for name in super()._own_attributes if name.startswith("_") or name in self._columns]

    def _state(self) -> State:
        raise TypeError("a rollout buffer lasts for one update and has no file format; it can be pickled")

    @between_calls
    def __getstate__(self) -> State:
        with self._fields.lock:
            self._refresh_storage()
            attributes = self.added_attributes()
            for name, value in attributes.items():
                if isinstance(value, np.ndarray):
                    attributes[name] = value.copy()
            shape = [self._fields.rows, self._fields.envs]
            state = stamp(self._kind, attributes=attributes, shape=shape, fields=self._fields.state())
        return for_pickle(state)

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self.device = get_device(self.device)

    def _restore(self, state: State) -> None:
        vars(self).update(state["attributes"])
        rows, envs = state["shape"]
        self._fields = Fields.from_state(state["fields"], observation_items(self.observation_space), (rows, envs, 1))
        self._ahead = LookAhead(self._fields.lock)
        self._expose()
        if self.generator_ready:
            flat = {key: self.swap_and_flatten(array) for key, array in by_key(self.observations).items()}
            self.observations = as_nest(flat)
            self._refresh_storage()


class CompressedRolloutBuffer(CompressedRollout, RolloutBuffer):
    """SB3's ``RolloutBuffer``, or ``DictRolloutBuffer`` for a Dict space, with observations compressed.

    It takes SB3's arguments, which are ``buffer_size``, ``observation_space``, ``action_space``, ``device``,
    ``gae_lambda``, ``gamma`` and ``n_envs``. It also takes these, all by keyword (see docs/arguments.md):

    :param compression_method: ``"auto"``, a name such as ``"zstd3"``, a codec's config, or a codec;
        ``"plain"`` for a NumPy array; or a mapping from a Dict space's keys to any of those.
    :param compression_kwargs: arguments for the codec, such as ``compresslevel``.
    :param decompression_kwargs: accepted for sb3-extra-buffers' sake; no decoder needs any.
    :param dtypes: ``elem_type`` to store values in, and ``len_type`` and ``pos_type`` for ``rle``.
    :param auto_slice: for ``rle``, cut frames so that lengths and positions fit uint8.
    :param normalize_images: give images as float32 in [0, 1], for a loop of your own. A model refuses it, because
        SB3's policies scale images themselves.
    :param max_bytes: raise :class:`MemoryLimitError` rather than take more memory for observations.
    :param directory: keep the frames in files there, instead of in memory (see docs/memory.md).
    :param decode_on: ``"gpu"`` keeps a copy of the frames on a CUDA device, and decodes them there (see docs/gpu.md).
    """


class CompressedDictRolloutBuffer(CompressedRolloutBuffer, DictRolloutBuffer):
    """What :class:`CompressedRolloutBuffer` becomes for a Dict space."""

    _takes_dict = True


CompressedRolloutBuffer._dict_class = CompressedDictRolloutBuffer  # noqa: SLF001  (it derives from the class)
