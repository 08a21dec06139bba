"""What the inner layers of all buffers share. Such a layer lies directly over SB3's code, and puts fields under it.

A batch reaches its device in one of three ways. On the CPU, a tensor takes over the decoded array. Any other device
gets that array by a plain copy. With ``decode_on="gpu"`` observations are decoded on the device, unless some code
needs them on the host: a subclass's hooks, ``VecNormalize``, or HER's relabelling.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3buf.buffers.nests import check_names
from sb3buf.buffers.sb3._torch_threads import torch_threads
from sb3buf.gpu.batches import decodes_there
from sb3buf.storage.adoption import adopt
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.atomic import atomically
from sb3buf.storage.decoder import is_decoded
from sb3buf.storage.fields import Fields
from sb3buf.storage.inputs import as_numbers
from sb3buf.storage.keys import Key, Shape

Nest = Any  # one array or tensor; or for a Dict space, a dict of them
# What stores observations: a ``CompressedField`` for images, or a ``PlainField`` for short vectors. For a Dict space
# it is the ``Fields``, which take dicts by the same calls.
Storage = Any
Samples = Any  # one of SB3's named tuples, whose fields differ from buffer to buffer
Rewind = Callable[[], None]  # puts some values back
Result = TypeVar("Result")

UNKNOWN = (object(),)  # no attribute holds this, so the next call looks at them all
_CPU = th.device("cpu")


def by_key(nest: Nest) -> dict[Key, Nest]:
    """Observations by key, as fields hold them. Where the space is no Dict, the one key is None."""
    return nest if isinstance(nest, dict) else {None: nest}


def as_nest(values: dict[Key, Nest]) -> Nest:
    """Observations as SB3 holds them, given them by key."""
    return values.get(None, values)


def row_of(arrays: Nest, row: int) -> Nest:
    """One row of an array, or of each in a dict."""
    return as_nest({key: array[row] for key, array in by_key(arrays).items()})


def is_normalized(key: Key, env: VecNormalize | None) -> bool:
    """Whether a ``VecNormalize`` changes the observations of a key."""
    return env is not None and env.norm_obs and (env.norm_obs_keys is None or key in env.norm_obs_keys)


def without_elements(space: spaces.Space) -> spaces.Space:
    """A stand-in for an observation space, for which SB3 allocates nothing."""
    empty = spaces.Box(0, 0, (0,), np.uint8)
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, empty) for key in space])
    return empty


def uploader(device: th.device) -> Callable[[np.ndarray], th.Tensor]:
    """The function that makes a tensor on a device of an array that nothing else will use."""
    if device == _CPU:
        return th.from_numpy
    return lambda array: th.from_numpy(array).to(device)


class InnerBuffer(BaseBuffer):
    """The base of ``InnerReplay`` and ``InnerRollout``."""

    # The outer layer gives these two their values, so that no parent class between the layers can hide one.
    _takes_dict: ClassVar[bool]
    _columns: ClassVar[tuple[str, ...]]  # the attributes that hold observations

    observations: Nest
    _fields: Fields
    _exposed: Sequence[object] = UNKNOWN  # the arrays that those attributes held when the fields last looked
    _checked_form: tuple = ()  # the shapes and dtypes of the last step that passed the checks of add unchanged
    _copying: bool = True  # False while SB3's code hands to_torch only arrays that it has no more use for

    # A user may put other arrays in the attributes, so those are the truth, and the fields follow them.

    def _expose(self) -> None:
        """Put the fields' arrays in the attributes."""
        for name, column in zip(self._columns, self._fields.arrays, strict=True):
            setattr(self, name, as_nest(column))
        # The fields are asked again, since a save that interrupts a rollout's reset gives them other arrays.
        self._exposed = _arrays_in(self._fields.arrays)

    def _refresh_storage(self) -> Storage:
        """Have the fields adopt any array that was replaced, and give what stores observations. Hold the lock."""
        if self.observations is not self._exposed[0] or getattr(self, self._columns[-1]) is not self._exposed[-1]:
            columns = [by_key(getattr(self, name)) for name in self._columns]
            arrays = _arrays_in(columns)
            if len(arrays) != len(self._exposed) or not all(map(operator.is_, arrays, self._exposed)):
                for name, column in zip(self._columns, columns, strict=True):
                    check_names(column, self._fields.items, name)
                self._exposed = UNKNOWN  # in case this is cut short
                self._checked_form = ()
                self._adopt(columns)
                self._exposed = arrays
        if self._takes_dict:
            return self._fields
        return self._fields.by_key[None]

    def _adopt(self, columns: list[Nest]) -> None:
        adopt(self._fields, columns)

    # Checks on the arguments of add

    def _check_keys(self, obs: Nest, name: str) -> None:
        """Refuse a Dict observation that lacks a key. SB3 ignores spare keys, so those pass."""
        if not isinstance(obs, dict) or not obs.keys() >= self._fields.items.keys():
            check_names(obs, self._fields.items, name)

    def _per_env(self, value: ArrayLike, name: str, width: int | None = None) -> np.ndarray:
        """An argument as an array that SB3 can store: ``width`` numbers for each env; or else one for each or all."""
        array = as_numbers(value, name)
        if width is None:
            if array.size == self.n_envs or array.size == 1:
                return array.ravel() if array.ndim > 1 else array
        elif array.size == self.n_envs * width:
            return array
        expected = (self.n_envs,) if width is None else (self.n_envs, width)
        raise ValueError(f"{name} has shape {array.shape}, but {expected} is expected for {self.n_envs} envs")

    # Making a change whole. See "Whole or not at all" in docs/development.md.

    def _bookmark(self, names: Collection[str] = ("pos", "full")) -> Rewind:
        """A call that puts some attributes back. By default they are those that SB3's ``add`` reads and changes."""
        return partial(vars(self).update, {name: getattr(self, name) for name in names})

    def _meanwhile(self, attributes: Mapping[str, object], work: Callable[[], Result]) -> Result:
        """Do some work with other values in some attributes."""
        bookmark = partial(self._bookmark, attributes)
        put_back = bookmark()

        def work_meanwhile() -> Result:
            vars(self).update(attributes)
            result = work()
            put_back()
            return result

        return atomically(work_meanwhile, mend=put_back, bookmark=bookmark)

    # Making a batch's tensors

    def to_torch(self, array: np.ndarray, copy: bool = True) -> th.Tensor:
        """The tensor that SB3 gives, by a quicker way where there is one."""
        if isinstance(array, CompressedArray):
            return uploader(self.device)(np.array(array))
        if isinstance(array, np.ndarray):
            if not self._copying and is_decoded(array):
                return uploader(self.device)(array)
            if copy and self.device == _CPU:
                if array.ndim == 1:
                    return th.from_numpy(array.copy())
                if array.ndim == 2 and array.flags.carray:
                    return th.from_numpy(array).clone()  # a matrix keeps torch's alignment for BLAS
        return super().to_torch(array, copy)

    def _has_own_hooks(self) -> bool:
        """Whether a subclass has its own code for a batch's arrays."""
        cls = type(self)
        return cls.to_torch is not InnerBuffer.to_torch or cls._normalize_obs is not BaseBuffer._normalize_obs  # noqa: SLF001

    def _decodes_on_device(self, env: VecNormalize | None = None) -> bool:
        """Whether observations are decoded on the device, apart from the keys that ``env`` normalises."""
        if not decodes_there(self._fields, self.device) or self._has_own_hooks():
            return False
        return env is None or type(env) is VecNormalize

    def _sb3_batch(self, sample: Callable[[], Samples]) -> Samples:
        """Call SB3's code for a batch. That drops each array which it hands to ``to_torch``, so none is copied."""
        try:
            self._copying = False
            with torch_threads:
                return sample()
        finally:
            self._copying = True

    def _sb3_batch_without(self, keys: Collection[Key], lead: Shape, sample: Callable[[], Samples]) -> Samples:
        """Call SB3's code for a batch while some keys have empty arrays of (*lead, 0), so that it skips those."""
        no_items = dict.fromkeys(keys, np.zeros((*lead, 0), np.uint8))
        attributes = {name: as_nest(by_key(getattr(self, name)) | no_items) for name in self._columns}
        attributes["obs_shape"] = as_nest(by_key(self.obs_shape) | dict.fromkeys(keys, (0,)))
        attributes["_copying"] = False
        return self._meanwhile(attributes, sample)


def _arrays_in(columns: list[Nest]) -> list[object]:
    arrays: list[object] = []
    for column in columns:
        arrays += column.values()
    return arrays
