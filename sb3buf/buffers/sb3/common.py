"""The outer layer of a compressed buffer, which takes our arguments. See "The two layers" in docs/architecture.md."""

import sys
import traceback
from abc import ABCMeta
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3buf.buffers.decode_on import ChoosesDecoder
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.sb3.inner import InnerBuffer
from sb3buf.buffers.sb3.settings import check_flag, checked
from sb3buf.storage.inputs import check_count
from sb3buf.storage.report import MemoryReport


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("stable_baselines3", "sb3_contrib")


def _model_that_builds(buffer_class: type) -> Any:
    """The model that is building its buffer of this class, if any. SB3 hands a buffer nothing that leads to it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_setup_model":
            model = frame.f_locals.get("self")
            chosen = getattr(model, "replay_buffer_class", None) or getattr(model, "rollout_buffer_class", None)
            is_function = callable(chosen) and not isinstance(chosen, type)  # such as a partial of the class
            return model if isinstance(model, BaseAlgorithm) and (chosen is buffer_class or is_function) else None
    return None


class _Layered(ABCMeta):  # a saved model names this, where it holds a user's buffer class
    """In ``class Both(CompressedReplayBuffer, Mine)``, puts ``Mine`` between the outer layer and the inner.

    Python would put it under both, where it would get the stand-ins that are meant for SB3's code alone.
    The order of our own classes is the one that is written.
    """

    def mro(cls) -> list[type]:
        order = super().mro()
        inner = [it for it in order if not isinstance(it, _Layered) and InnerBuffer in it.__mro__]
        others = [it for it in order if it not in inner]
        stock = next(at for at, it in enumerate(others) if is_stock(it))
        return [*others[:stock], *inner, *others[stock:]]


class CompressedBuffer(ChoosesDecoder, InnerBuffer, metaclass=_Layered):
    """What the outer layers of rollout and replay buffers share."""

    _takes_dict = False
    _dict_class: ClassVar[Any]  # what the class itself, but not a subclass, builds for a Dict space
    _model_settings: ClassVar[tuple[str, ...]]  # the attributes that it shares with a model that has them too

    buffer_size: int = checked(check_count)
    n_envs: int = checked(check_count)
    gamma: float = checked(exponent)
    normalize_images: bool = checked(check_flag)

    def __new__(cls, buffer_size: Any = None, observation_space: Any = None, *args: Any, **kwargs: Any) -> Any:
        buffer = cls._for_space(buffer_size, observation_space, *args, **kwargs)
        model = _model_that_builds(cls)
        if model is not None:
            import_module("sb3buf.buffers.sb3.algorithms").adopt(model)  # which imports the buffer classes
            buffer.gamma = model.gamma
        return buffer

    @classmethod
    def _for_space(cls, buffer_size: Any, observation_space: Any, *args: Any, **kwargs: Any) -> Any:
        """A new object of this class, or of its variant for a Dict space."""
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
