"""The inner layer of a compressed buffer, which lies directly over SB3's code and puts CompressedArrays under it."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer

from sb3buf.buffers.nests import check_names
from sb3buf.buffers.sb3 import delivery
from sb3buf.storage.array import CompressedArray, env_after_env, store_behind
from sb3buf.storage.atomic import finish
from sb3buf.storage.fields import Fields, Row
from sb3buf.storage.inputs import as_numbers

UNKNOWN = (object(),)  # no attribute holds this, so the next call looks at them all


class InnerBuffer(BaseBuffer):
    """What the inner layers of rollout and replay buffers share."""

    # The outer layer gives these their values, so that no parent class between the layers can hide one.
    _takes_dict: ClassVar[bool]
    _columns: ClassVar[tuple[str, ...]]  # the attributes that hold observations

    observations: Any
    _fields: Fields
    _exposed: Sequence[Any] = UNKNOWN  # the arrays that those attributes held when the fields last looked
    _commits = 0  # it goes up whenever a change that an outer layer waits for has taken effect
    _copying = True  # False while SB3's code hands to_torch only arrays that it has no more use for

    def to_torch(self, array: np.ndarray, copy: bool = True) -> th.Tensor:
        tensor = delivery.quick_tensor(array, self.device, copy, spare=not self._copying)
        return super().to_torch(array, copy) if tensor is None else tensor

    @staticmethod
    def swap_and_flatten(arr: Any) -> Any:
        whole = isinstance(arr, CompressedArray) and store_behind(arr)
        return env_after_env(arr) if whole else BaseBuffer.swap_and_flatten(arr)

    def _has_own_hooks(self) -> bool:
        """Whether a subclass has its own code for a batch's arrays."""
        cls = type(self)
        return cls.to_torch is not InnerBuffer.to_torch or cls._normalize_obs is not BaseBuffer._normalize_obs

    def _meanwhile(self, attributes: dict[str, Any], work: Callable[[], Any]) -> Any:
        """Do some work with other values in some attributes."""
        bookmark = partial(self._bookmark_of, *attributes)
        put_back = bookmark()

        def work_meanwhile() -> Any:
            self._set_attributes(attributes)
            result = work()
            put_back()
            return result

        return finish(work_meanwhile, mend=put_back, bookmark=bookmark)

    def _bookmark(self) -> Callable[[], None]:
        """A call that puts back what SB3's ``add`` both reads and changes, after which that may be repeated."""
        return partial(self._set_attributes, {"pos": self.pos, "full": self.full})

    def _bookmark_of(self, *names: str) -> Callable[[], None]:
        return partial(self._set_attributes, {name: getattr(self, name) for name in names})

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)

    # The attributes are the truth, since a user may put other arrays in them. The fields follow.

    def _expose(self) -> None:
        """Put the fields' arrays in the attributes."""
        for name, arrays in zip(self._columns, self._fields.arrays, strict=True):
            setattr(self, name, self._unkeyed(dict(arrays)))
        self._exposed = [array for arrays in self._fields.arrays for array in arrays.values()]

    def _follow(self) -> Fields:
        """The fields, holding whichever arrays the attributes hold now. Hold the lock."""
        exposed = self._exposed
        if self.observations is exposed[0] and getattr(self, self._columns[-1]) is exposed[-1]:
            return self._fields
        columns = [self._as_dict(getattr(self, name)) for name in self._columns]
        arrays = [array for column in columns if isinstance(column, dict) for array in column.values()]
        if len(arrays) != len(exposed) or not all(map(operator.is_, arrays, exposed)):
            for name, column in zip(self._columns, columns, strict=True):
                check_names(column, self._fields.items, name)
            self._exposed = UNKNOWN  # in case this is cut short
            self._adopt(columns)
            self._exposed = arrays
        return self._fields

    def _adopt(self, columns: list[Row]) -> None:
        self._fields.adopt(columns)

    # Fields have keys. The observation of a space that is no Dict has the key None.

    def _as_dict(self, nest: Any) -> Row:
        return nest if self._takes_dict else {None: nest}

    def _unkeyed(self, values: Row) -> Any:
        return values if self._takes_dict else values[None]

    # Checks on the arguments of add

    def _keyed(self, observation: Any, field: str, column: int = 0) -> Row:
        """An observation, checked, by key."""
        if not self._takes_dict:
            return self._fields.conform({None: observation}, field, column=column)
        if not isinstance(observation, dict) or not observation.keys() >= self._fields.items.keys():
            check_names(observation, self._fields.items, field)  # SB3 ignores spare keys, so they alone pass
        return self._fields.conform(observation, field, column=column)

    def _per_env(self, value: Any, field: str, width: int | None = None) -> np.ndarray:
        """``value`` if SB3 can store it: ``width`` numbers for each env, or else one for each or for all."""
        array = as_numbers(value, field)
        if array.size != self.n_envs * (1 if width is None else width) and (width is not None or array.size != 1):
            wanted = (self.n_envs,) if width is None else (self.n_envs, width)
            raise ValueError(f"{field} has shape {array.shape}, but {wanted} is expected for {self.n_envs} envs")
        return array.reshape(-1) if width is None and array.ndim > 1 else array


def without_elements(space: spaces.Space) -> spaces.Space:
    """A stand-in for which SB3's constructors allocate no observations."""
    empty = spaces.Box(0, 0, (0,), np.uint8)
    return spaces.Dict([(key, empty) for key in space.spaces]) if isinstance(space, spaces.Dict) else empty
