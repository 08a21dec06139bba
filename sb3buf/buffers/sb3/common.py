"""What the compressed rollout and replay buffers share."""

import operator
from abc import ABCMeta
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3buf.buffers.decoding import ChoosesDecoder
from sb3buf.buffers.nests import check_names
from sb3buf.gpu import batches, pinned
from sb3buf.storage.array import CompressedArray, env_after_env, store_behind
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import as_numbers
from sb3buf.storage.pool import is_decoded
from sb3buf.storage.report import MemoryReport

if TYPE_CHECKING:
    _Base = BaseBuffer
else:
    _Base = object

_CPU = th.device("cpu")


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("stable_baselines3", "sb3_contrib")


class _Layered(ABCMeta):
    """Keeps a base that is marked ``_next_to_stock`` right before SB3's classes, whatever else is derived from.

    Such a base hands SB3's code stand-ins for spaces and observations, which a user's class must never see.
    """

    def mro(cls) -> list[type]:
        order = super().mro()
        inner = [it for it in order if "_next_to_stock" in vars(it)]
        others = [it for it in order if it not in inner]
        at = next((at for at, it in enumerate(others) if is_stock(it)), None)
        return order if at is None else [*others[:at], *inner, *others[at:]]


class CompressedBuffer(ChoosesDecoder, _Base, metaclass=_Layered):
    """Goes before an SB3 buffer among a class's bases, and puts CompressedArrays under its code."""

    _takes_dict: ClassVar[bool] = False
    _dict_class: ClassVar[Any]  # what the class itself, but not a subclass, builds for a Dict space

    _columns: ClassVar[tuple[str, ...]]  # the attributes that hold observations

    normalize_images: bool
    _exposed: list[Any]  # the arrays that those attributes held when the fields last looked
    _copying = True

    def __new__(cls, buffer_size: Any = None, observation_space: Any = None, *args: Any, **kwargs: Any) -> Any:
        keyed = isinstance(observation_space, spaces.Dict)
        if keyed == cls._takes_dict or not isinstance(observation_space, spaces.Space):  # a subclass's own arguments
            return super().__new__(cls)
        if cls._takes_dict:
            raise ValueError(f"{cls.__name__} needs a Dict observation space, not {observation_space}")
        if "_dict_class" not in vars(cls):
            raise ValueError(f"for a Dict observation space, derive {cls.__name__} from {cls._dict_class.__name__}")
        if issubclass(cls._dict_class, cls):  # then Python calls __init__
            return super().__new__(cls._dict_class)
        return cls._dict_class(buffer_size, observation_space, *args, **kwargs)

    @property
    def observation_nbytes(self) -> int:
        """All bytes held for observations: records, indexes, dictionaries, open tails and slack."""
        with self._fields.lock:
            return self._follow().nbytes

    def memory_report(self) -> MemoryReport:
        """Stored and uncompressed bytes, their ratio and the codec, for each observation key."""
        with self._fields.lock:
            fields = self._follow()
            return fields.report(lambda _: self.size() * fields.envs)

    def to_torch(self, array: np.ndarray, copy: bool = True) -> th.Tensor:
        if isinstance(array, CompressedArray):
            return self._uploader()(np.asarray(array))
        if not isinstance(array, np.ndarray):
            return super().to_torch(array, copy)
        if not self._copying and (is_decoded(array) or (self._on_cuda and array.flags.carray)):
            return self._uploader()(array)
        if copy and array.ndim == 1 and self.device == _CPU:  # these two are quicker than SB3's way
            return th.from_numpy(array.copy())
        if copy and array.ndim == 2 and array.flags.carray and self.device == _CPU:
            return th.from_numpy(array).clone()  # a matrix keeps torch's alignment for BLAS
        return super().to_torch(array, copy)

    def _without_copies(self, gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call SB3's code for a batch. It drops each array that it hands to ``to_torch``, so none needs copying."""
        with self._fields.lock:
            try:  # as _meanwhile would, which is too slow for every small batch
                self._copying = False
                batch = gather(*args, **kwargs)
                self._copying = True
            except BaseException:
                self._copying = True
                raise
        return batch

    def _meanwhile(self, attributes: dict[str, Any], work: Callable[[], Any]) -> Any:
        """Do some work with other values in some attributes."""
        held = {name: getattr(self, name) for name in attributes}
        try:
            self._set_attributes(attributes)
            result = work()
            self._set_attributes(held)
        except BaseException:  # Ctrl-C could cut a `finally` short
            self._set_attributes(held)
            raise
        return result

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)

    def _bookmark(self) -> Callable[[], None]:
        """A call that puts back what SB3's ``add`` both reads and changes, after which that may be repeated."""
        return partial(self._set_attributes, {"pos": self.pos, "full": self.full})

    def _uploader(self) -> Callable[[np.ndarray], th.Tensor]:
        """How to make a tensor of an array that nothing else will use."""
        return th.from_numpy if self.device == _CPU else partial(pinned.upload, device=th.device(self.device))

    @property
    def _on_cuda(self) -> bool:
        return self.device != _CPU and th.device(self.device).type == "cuda"

    def _has_own_hooks(self) -> bool:
        """Whether a subclass has its own code for a batch's arrays."""
        cls = type(self)
        return cls.to_torch is not CompressedBuffer.to_torch or cls._normalize_obs is not BaseBuffer._normalize_obs

    def _delivers(self, env: VecNormalize | None = None) -> bool:
        """Whether observations go from the fields to the device directly, apart from :meth:`_normalised_keys`."""
        if not self._on_cuda and not batches.decodes_there(self._fields, self.device):
            return False
        return (env is None or type(env) is VecNormalize) and not self._has_own_hooks()

    def _normalised_keys(self, env: VecNormalize | None) -> list[Any]:
        if env is None or not env.norm_obs:
            return []
        return [key for key in self._fields.items if env.norm_obs_keys is None or key in env.norm_obs_keys]

    def _hiding(self, keys: Collection[Any], slots: tuple[int, ...], work: Callable[[], Any]) -> Any:
        """Show SB3's code arrays of (*slots, 0) for some keys, so that it decodes none of those. Hold the lock."""

        def hidden(name: str, stand_in: Any) -> Any:
            nest = self._as_dict(getattr(self, name))
            return self._unkeyed({key: stand_in if key in keys else it for key, it in nest.items()})

        arrays = {name: hidden(name, np.zeros((*slots, 0), np.uint8)) for name in self._columns}
        return self._meanwhile({**arrays, "obs_shape": hidden("obs_shape", (0,))}, work)

    @staticmethod
    def swap_and_flatten(arr: Any) -> Any:
        whole = isinstance(arr, CompressedArray) and store_behind(arr)
        return env_after_env(arr) if whole else BaseBuffer.swap_and_flatten(arr)

    def _expose(self) -> None:
        for name, arrays in zip(self._columns, self._fields.arrays, strict=True):
            setattr(self, name, self._unkeyed(dict(arrays)))
        self._exposed = [array for arrays in self._fields.arrays for array in arrays.values()]

    def _follow(self) -> Fields:
        """The fields, holding whichever arrays the buffer's attributes hold now. Hold the lock."""
        nests = [getattr(self, name) for name in self._columns]
        columns = nests if self._takes_dict else [{None: array} for array in nests]
        arrays = [array for column in columns if isinstance(column, dict) for array in column.values()]
        if len(arrays) != len(self._exposed) or not all(map(operator.is_, arrays, self._exposed)):
            for name, column in zip(self._columns, columns, strict=True):
                check_names(column, self._fields.items, name)
            self._exposed = [None]  # should this be cut short, the next call looks again
            self._adopt(columns)
            self._exposed = arrays
        return self._fields

    def _adopt(self, columns: list[dict[Any, Any]]) -> None:
        self._fields.adopt(columns)

    def _keyed(self, observation: Any, field: str, column: int = 0) -> dict[Any, np.ndarray]:
        """An observation, checked, by key."""
        if not self._takes_dict:
            return self._fields.conform({None: observation}, field, True, column)
        if not isinstance(observation, dict) or not observation.keys() >= self._fields.items.keys():
            check_names(observation, self._fields.items, field)  # SB3 ignores spare keys, so they alone pass
        return self._fields.conform(observation, field, True, column)

    def _as_dict(self, nest: Any) -> dict[Any, Any]:
        return nest if self._takes_dict else {None: nest}

    def _unkeyed(self, values: dict[Any, Any]) -> Any:
        return values if self._takes_dict else values[None]

    def _per_env(self, value: Any, field: str, width: int | None = None) -> np.ndarray:
        """``value`` if SB3 can store it: ``width`` numbers for each env, or else one for each or for all."""
        array = as_numbers(value, field)
        if array.size != self.n_envs * (1 if width is None else width) and (width is not None or array.size != 1):
            wanted = (self.n_envs,) if width is None else (self.n_envs, width)
            raise ValueError(f"{field} has shape {array.shape}, but {wanted} is expected for {self.n_envs} envs")
        return array.reshape(-1) if width is None and array.ndim > 1 else array

    def _scaled(self, batch: Any, as_float: bool = False) -> Any:
        """A batch's observations, after ``normalize_images`` and ``output_dtype``."""

        def scale(tensor: th.Tensor, space: spaces.Space) -> th.Tensor:
            alone = isinstance(space, spaces.Box) and not self._takes_dict
            if self.normalize_images and len(space.shape or ()) >= 2 and (alone or space.dtype == np.uint8):
                return tensor.float() / 255.0
            return tensor.float() if as_float else tensor

        if isinstance(self.observation_space, spaces.Dict):
            return {key: scale(tensor, self.observation_space[key]) for key, tensor in batch.items()}
        return scale(batch, self.observation_space)


def without_elements(space: spaces.Space) -> spaces.Space:
    """A stand-in for which SB3's constructors allocate no observations."""
    empty = spaces.Box(0, 0, (0,), np.uint8)
    return spaces.Dict([(key, empty) for key in space.spaces]) if isinstance(space, spaces.Dict) else empty
