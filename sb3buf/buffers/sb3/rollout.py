"""Rollout buffers, for PPO, A2C and TRPO."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.utils import get_device

from sb3buf.buffers.decode_on import DecodeOn
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.sb3 import delivery
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.inner import UNKNOWN, InnerBuffer, without_elements
from sb3buf.buffers.sb3.settings import checked
from sb3buf.buffers.spaces import observation_items
from sb3buf.codecs.options import Dtypes, Method, resolve_keys
from sb3buf.io.states import for_pickle, stamp
from sb3buf.storage import CompressedArray
from sb3buf.storage.ahead import LookAhead
from sb3buf.storage.array import rows_and_envs
from sb3buf.storage.atomic import between_calls, finish, finish_from_start
from sb3buf.storage.budget import Directory
from sb3buf.storage.fields import Fields, Row
from sb3buf.storage.inputs import fit_quantities


class _InnerRollout(InnerBuffer, RolloutBuffer):
    """Runs SB3's code on compressed arrays."""

    _unbuilt: Any  # the options and the limit, until reset() knows n_envs
    _unflat: dict[str, Any] | None  # the attributes as they were, while SB3 flattens them
    _ahead: LookAhead
    _latest_indices: Any = None  # of a minibatch

    def reset(self) -> None:
        shape = get_obs_shape(without_elements(self.observation_space))
        finish(self._renew, self._fitting_fields(), partial(self._meanwhile, {"obs_shape": shape}, super().reset))

    def _fitting_fields(self) -> Fields:
        """The present ones, unless the buffer has been given another size or space."""
        items, slots = observation_items(self.observation_space), (self.buffer_size, self.n_envs, 1)
        if self._unbuilt:
            return Fields(items, slots, *self._unbuilt)
        old = self._fields
        if (items, slots) == (old.items, (old.rows, old.envs, 1)):
            if old.budget.max_bytes is not None:
                # This raises if empty arrays do not fit, as they may not where smaller ones have replaced ours.
                Fields(items, slots, old.options, old.budget.max_bytes)
            return old
        fields = Fields(items, slots, old.options, old.budget.max_bytes, lock=old.lock)
        fields.budget.use_directory(old.budget.directory)
        fields.suit_device(old.device_codecs)
        return fields

    def _renew(self, fields: Fields, reset_the_rest: Callable[[], None] = lambda: None) -> None:
        reset_the_rest()
        self._fields, self._unbuilt, self._ahead = fields, None, LookAhead(fields.lock)
        self.observations, self._exposed = None, UNKNOWN  # a store that no array refers to any more is used again
        fields.clear()
        self._expose()
        self._commits += 1

    def get(self, *args: Any, **kwargs: Any) -> Any:
        batches = self._batches(super().get(*args, **kwargs))
        yield from self._ahead.over(batches, lambda: delivery.next_rollout_read(self, self._latest_indices))

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        yield self._first_batch(batches)
        yield from batches

    def _first_batch(self, batches: Iterator[Any]) -> Any:
        """SB3 flattens the arrays one after another on the way to it, and must find none flat if it starts again."""
        with self._fields.lock:
            self._unflat = vars(self) | {"observations": self._unkeyed(dict(self._as_dict(self.observations)))}
            try:
                return finish(partial(next, batches), mend=self._unflatten, bookmark=self._bookmark_of_all)
            finally:
                self._unflat = None

    def _unflatten(self) -> None:
        if self._unflat and not self.generator_ready:
            vars(self).update(self._unflat, _exposed=UNKNOWN)

    def _bookmark_of_all(self) -> Callable[[], None]:
        return partial(vars(self).update, vars(self).copy(), _exposed=UNKNOWN)

    def compute_returns_and_advantage(self, *args: Any, **kwargs: Any) -> None:
        with self._fields.lock:
            finish(partial(super().compute_returns_and_advantage, *args, **kwargs))

    def add(
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any, *args: Any,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        """Add one step of every env, or raise and change nothing."""
        with self._fields.lock:
            if self.pos >= self.buffer_size or (self.generator_ready and self.n_envs > 1):
                raise IndexError(f"the rollout buffer is full after {self.buffer_size} steps; call reset() first")
            fields = self._follow()
            if fields.other_locks and (lock := fields.unheld_lock()):
                with lock:
                    return _InnerRollout.add(self, obs, action, reward, episode_start, value, log_prob, *args, **kwargs)
            row = self._keyed(obs, "obs")
            action = self._per_env(action, "action", self.action_dim)
            reward, episode_start = self._per_env(reward, "reward"), self._per_env(episode_start, "episode_start")
            action = fit_quantities(action, self.actions.dtype, "action")
            reward = fit_quantities(reward, self.rewards.dtype, "reward")
            for field, tensor in (("value", value), ("log_prob", log_prob)):
                if not isinstance(tensor, th.Tensor) or tensor.numel() not in (1, self.n_envs):
                    found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, th.Tensor) else type(tensor).__name__
                    raise ValueError(f"{field} must be a tensor of shape {(self.n_envs,)}, not {found}")
            if self.n_envs != fields.envs:
                raise ValueError(f"n_envs is {self.n_envs}, but the arrays are for {fields.envs}; call reset() first")
            step = self._unkeyed(fields.prepare(row)[0]), action, reward, episode_start, value, log_prob, *args
            finish_from_start(partial(super().add, *step, **kwargs), self._bookmark)

    def _get_samples(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        with self._fields.lock:
            self._unflat = None  # a batch may be as large as the arrays, so the old ones go first
            self._latest_indices = batch_inds
            self._ahead.cancel()
            with suppress(TypeError, ValueError):  # only to let go of plain arrays that SB3 has made flat ones of
                self._follow()
            return delivery.rollout_batch(self, partial(super()._get_samples, batch_inds, *args, **kwargs), batch_inds)

    def _adopt(self, columns: list[Row]) -> None:
        super()._adopt([{key: self._unflattened(key, it) for key, it in columns[0].items()}])

    def _unflattened(self, key: Any, array: Any) -> Any:
        fields = self._fields
        if not self.generator_ready:
            return array
        if isinstance(array, CompressedArray):
            return rows_and_envs(array)
        shape = array.shape[1:] if fields.items[key][0] else ()  # SB3 gives a scalar an axis
        return array.reshape(fields.envs, fields.rows, *shape).swapaxes(0, 1)


class CompressedRollout(CompressedBuffer, _InnerRollout):
    """Goes before any of SB3's and sb3-contrib's rollout buffers."""

    _kind, _columns = "CompressedRolloutBuffer", ("observations",)
    _own_attributes = (
        "_fields", "_unbuilt", "_exposed", "_commits", "_copying", "_unflat", "_ahead", "_latest_indices",
        "_leading_model", "observations",
    )  # fmt: skip
    _model_settings = "gamma", "gae_lambda"

    gae_lambda: float = checked(exponent)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
        decode_on: DecodeOn = "cpu",
        directory: Directory = None,
        normalize_images: bool = False,
        **kwargs: Any,
    ) -> None:
        options = resolve_keys(compression_method, compression_kwargs, dtypes, auto_slice, decompression_kwargs)
        self.normalize_images, self._unbuilt = normalize_images, (options, max_bytes)
        super().__init__(buffer_size, observation_space, action_space, *args, **kwargs)
        self.decode_on = decode_on
        self._store_budget.use_directory(directory)

    def __init_subclass__(cls) -> None:
        """Show the arguments that ``*args`` and ``**kwargs`` hand on, which differ from one parent to another."""
        super().__init_subclass__()
        theirs = list(inspect.signature(super().__init__).parameters.values())[1:]
        own = inspect.signature(CompressedRollout.__init__).parameters.values()
        merged = {it.name: it for it in (*theirs, *(it for it in own if it.kind is it.KEYWORD_ONLY))}
        signature = inspect.Signature(sorted(merged.values(), key=lambda it: it.kind))
        cls.__signature__ = signature if cls.__init__ is CompressedRollout.__init__ else None  # type: ignore[attr-defined]

    def reset(self) -> None:
        with nullcontext() if self._unbuilt else self._fields.lock:
            commits = self._commits
            super().reset()
            if self._commits == commits:  # a parent has called SB3's by name
                finish(self._renew, self._fitting_fields())

    def _get_samples(self, *args: Any, **kwargs: Any) -> Any:
        batch = super()._get_samples(*args, **kwargs)
        return batch._replace(observations=self._scaled(batch.observations)) if self.normalize_images else batch

    def _state(self) -> dict[str, Any]:
        raise TypeError("a rollout buffer lasts for one update and has no file format; it can be pickled")

    @between_calls
    def __getstate__(self) -> dict[str, Any]:
        # SB3's own attributes go as SB3 pickles them; ours go as a versioned state.
        with self._fields.lock:
            fields, added = self._follow(), self._added_attributes()
            attributes = {name: it.copy() if isinstance(it, np.ndarray) else it for name, it in added.items()}
            state = stamp(self._kind, attributes=attributes, shape=[fields.rows, fields.envs], fields=fields.state())
        return for_pickle(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.device = get_device(self.device)

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"], _unbuilt=None)
        rows, envs = state["shape"]
        self._fields = Fields.from_state(state["fields"], observation_items(self.observation_space), (rows, envs, 1))
        self._ahead = LookAhead(self._fields.lock)
        self._expose()
        if self.generator_ready:
            flat = {key: self.swap_and_flatten(array) for key, array in self._fields.arrays[0].items()}
            self.observations = self._unkeyed(flat)
            self._follow()


class CompressedRolloutBuffer(CompressedRollout, RolloutBuffer):
    """SB3's ``RolloutBuffer``, or ``DictRolloutBuffer`` for a Dict space, with observations compressed.

    It takes SB3's arguments and these, all by keyword (see docs/arguments.md):

    :param compression_method: ``"auto"``, a name such as ``"zstd3"``, a codec's config, or a codec;
        ``"plain"`` for a NumPy array; or a mapping from a Dict space's keys to any of those.
    :param compression_kwargs: arguments for the codec, such as ``compresslevel``.
    :param decompression_kwargs: accepted for sb3-extra-buffers' sake; no decoder needs any.
    :param dtypes: ``elem_type`` to store values in, and ``len_type`` and ``pos_type`` for ``rle``.
    :param auto_slice: for ``rle``, cut frames so that lengths and positions fit uint8.
    :param normalize_images: give images as float32 in [0, 1], for a loop of your own. A model refuses it, because
        SB3's policies scale images themselves.
    :param max_bytes: raise :class:`MemoryLimitError` rather than take more memory for observations.
    :param directory: keep the frames in files there, instead of in memory (see docs/disk.md).
    :param decode_on: ``"gpu"`` keeps a copy of the frames on a CUDA device, and decodes them there (see docs/gpu.md).
    """


class CompressedDictRolloutBuffer(CompressedRolloutBuffer, DictRolloutBuffer):
    """What :class:`CompressedRolloutBuffer` becomes for a Dict space."""

    _takes_dict = True


CompressedRolloutBuffer._dict_class = CompressedDictRolloutBuffer
