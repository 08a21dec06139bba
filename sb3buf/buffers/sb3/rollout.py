"""Rollout buffers, for PPO, A2C and TRPO."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.utils import get_device

from sb3buf.buffers.sb3.common import CompressedBuffer, without_elements
from sb3buf.buffers.spaces import observation_items
from sb3buf.codecs.options import Dtypes, Method, resolve
from sb3buf.io.states import stamp
from sb3buf.storage import CompressedArray
from sb3buf.storage.fields import Fields

if TYPE_CHECKING:
    _Base = RolloutBuffer
else:
    _Base = object


class CompressedRollout(CompressedBuffer, _Base):
    """Goes before any of SB3's and sb3-contrib's rollout buffers."""

    _kind = "CompressedRolloutBuffer"
    observations: Any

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
        normalize_images: bool = False,
        **kwargs: Any,
    ) -> None:
        options = resolve(compression_method, compression_kwargs, dtypes, auto_slice)
        self.normalize_images = normalize_images
        self._unbuilt: Any = observation_items(observation_space), options, max_bytes  # until reset() knows n_envs
        super().__init__(buffer_size, observation_space, action_space, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Show the arguments that ``*args`` and ``**kwargs`` hand on, which differ from one parent to another."""
        super().__init_subclass__()
        theirs = list(inspect.signature(super().__init__).parameters.values())[1:]
        own = inspect.signature(CompressedRollout.__init__).parameters.values()
        merged = {it.name: it for it in (*theirs, *(it for it in own if it.kind is it.KEYWORD_ONLY))}
        signature = inspect.Signature(sorted(merged.values(), key=lambda it: it.kind))
        cls.__signature__ = signature if cls.__init__ is CompressedRollout.__init__ else None  # type: ignore[attr-defined]

    def reset(self) -> None:
        shape: Any = self.obs_shape
        self.obs_shape = get_obs_shape(without_elements(self.observation_space))  # type: ignore[assignment]
        try:
            super().reset()
        finally:
            self.obs_shape = shape
        if self._unbuilt:
            self._fields = Fields(self._unbuilt[0], (self.buffer_size, self.n_envs, 1), *self._unbuilt[1:])
            self._unbuilt = None
        else:
            self._fields.clear()
        self.observations = self._unkeyed(self._fields.arrays[0])

    def add(
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any, **kwargs: Any
    ) -> None:
        """Add one step of every env, or raise and change nothing."""
        if self.pos >= self.buffer_size:
            raise IndexError(f"the rollout buffer is full after {self.buffer_size} steps; call reset() first")
        row = self._keyed(obs, "obs")
        action = self._per_env(action, "action", self.action_dim)
        reward, episode_start = self._per_env(reward, "reward"), self._per_env(episode_start, "episode_start")
        for field, tensor in (("value", value), ("log_prob", log_prob)):
            if not isinstance(tensor, th.Tensor) or tensor.numel() not in (1, self.n_envs):
                found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, th.Tensor) else type(tensor).__name__
                raise ValueError(f"{field} must be a tensor of shape {(self.n_envs,)}, not {found}")
        super().add(self._unkeyed(self._fields.stage(row)[0]), action, reward, episode_start, value, log_prob, **kwargs)

    def _get_samples(self, *args: Any, **kwargs: Any) -> Any:
        if not self._takes_dict:  # SB3 has put a flattened copy in a plain array's place
            self._fields.arrays[0][None] = self.observations
        batch = super()._get_samples(*args, **kwargs)
        return batch._replace(observations=self._scaled(batch.observations)) if self.normalize_images else batch

    def _state(self) -> dict[str, Any]:
        raise TypeError("a rollout buffer lasts for one update and has no file format; it can be pickled")

    def __getstate__(self) -> dict[str, Any]:
        # SB3's own attributes go as SB3 pickles them; ours go as a versioned state.
        private = ("_fields", "_unbuilt", "observations")
        attributes = {name: value for name, value in vars(self).items() if name not in private}
        fields = self._fields.state()
        current = self.observations if self._takes_dict else {None: self.observations}
        for number, (key, (shape, _)) in enumerate(self._fields.items.items()):
            if self.generator_ready and not isinstance(current[key], CompressedArray):
                fields["arrays"][number] = [current[key].reshape(self.n_envs, self.buffer_size, *shape).swapaxes(0, 1)]
        return stamp(self._kind, attributes=attributes, fields=fields)

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self.device, self._unbuilt = get_device(self.device), None
        items = observation_items(self.observation_space)
        self._fields = Fields.from_state(state["fields"], items, (self.buffer_size, self.n_envs, 1))
        arrays = self._fields.arrays[0]
        if self.generator_ready:
            arrays.update({key: self.swap_and_flatten(array) for key, array in arrays.items()})
        self.observations = self._unkeyed(arrays)


class CompressedRolloutBuffer(CompressedRollout, RolloutBuffer):
    """SB3's ``RolloutBuffer``, or ``DictRolloutBuffer`` for a Dict space, with observations compressed.

    It takes SB3's arguments and these, all by keyword (see docs/buffers.md):

    :param compression_method: ``"auto"``, a name such as ``"zstd3"``, a codec's config, or a codec.
    :param compression_kwargs: arguments for the codec, such as ``compresslevel``.
    :param decompression_kwargs: accepted for sb3-extra-buffers' sake; no decoder needs any.
    :param dtypes: ``elem_type`` to store values in, and ``len_type`` and ``pos_type`` for ``rle``.
    :param auto_slice: for ``rle``, cut frames so that lengths and positions fit uint8.
    :param normalize_images: give images as float32 in [0, 1]. SB3's policies do that themselves.
    :param max_bytes: raise :class:`MemoryLimitError` rather than hold more for observations.
    """


class CompressedDictRolloutBuffer(CompressedRolloutBuffer, DictRolloutBuffer):
    """What :class:`CompressedRolloutBuffer` becomes for a Dict space."""

    _takes_dict = True


CompressedRolloutBuffer._dict_class = CompressedDictRolloutBuffer
