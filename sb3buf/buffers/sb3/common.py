"""What the outer layers of all buffers share. See "The two layers" in docs/development.md."""

import inspect
import traceback
import weakref
from abc import ABCMeta
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3buf.buffers.decode_on import ChoosesDecoder
from sb3buf.buffers.nests import flatten
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.sb3.inner import InnerBuffer, Nest, as_nest, by_key
from sb3buf.codecs.options import Arguments
from sb3buf.storage.inputs import check_count
from sb3buf.storage.report import MemoryReport

Listener = Callable[["CompressedBuffer", str], None]  # hears of the buffer and the name of a setting that was assigned

# Each is called with a model that is building one of our buffers, as its buffer class. ``__init__.py`` fills the list.
BUILDER_HOOKS: list[Callable[[BaseAlgorithm], None]] = []


def is_library_class(cls: type) -> bool:
    """Whether a class is SB3's, sb3-contrib's or ours, and so not a user's."""
    return _is_stock(cls) or cls.__module__.startswith("sb3buf.")


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith(("stable_baselines3.", "sb3_contrib."))


@dataclass
class Setting:
    """An attribute of a buffer that is checked when it is assigned, and then passed on to the buffer's model.

    The next ``add`` checks its step in full again. There is no ``__get__``, so Python reads the value from the
    buffer's own dict, which is quick.

    :param check: raises, given a bad value and the attribute's name.
    :param suits: raises, given the buffer and a value that does not suit it.
    """

    check: Callable[..., object] | None = None
    suits: Callable[..., None] | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, buffer: "CompressedBuffer", value: object) -> None:
        if self.check:
            self.check(value, self._name)
        if self.suits:
            self.suits(buffer, value)
        vars(buffer).update({"_checked_form": (), self._name: value})  # one call, so that Ctrl-C cannot part the two
        buffer.announce(self._name)


checked: Callable[..., Any] = Setting  # to a type checker, the attribute then has the type of its value


def check_flag(value: object, name: str) -> None:
    if not isinstance(value, Integral | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r:.40}")


class _Layered(ABCMeta):  # a saved model names this, where it holds a user's buffer class
    """The metaclass that, in ``class Both(CompressedReplayBuffer, Mine)``, puts ``Mine`` between the two layers.

    Python would put it under both, where it would get the stand-ins that are meant for SB3's code alone. The order of
    our own classes is the one that is written.
    """

    def mro(cls) -> list[type]:
        order = super().mro()
        inner = [base for base in order if not isinstance(base, _Layered) and InnerBuffer in base.__mro__]
        others = [base for base in order if base not in inner]
        first_stock = [_is_stock(base) for base in others].index(True)
        return others[:first_stock] + inner + others[first_stock:]


class CompressedBuffer(ChoosesDecoder, InnerBuffer, metaclass=_Layered):
    """The base of the outer layers of rollout and replay buffers."""

    _takes_dict = False
    _dict_class: ClassVar[type["CompressedBuffer"]]  # what this class, but no subclass, builds for a Dict space
    model_settings: ClassVar[tuple[str, ...]]  # the attributes that it shares with a model that has them too

    buffer_size: int = checked(check_count)
    n_envs: int = checked(check_count)
    gamma: float = checked(exponent)
    normalize_images: bool = checked(check_flag)
    _listener: "weakref.WeakMethod[Listener] | None" = None  # of the model that used the buffer last

    def __new__(cls, buffer_size: object = None, observation_space: object = None, *args: Any, **kwargs: Any) -> Any:
        variant = cls._variant_for(observation_space)
        if issubclass(variant, cls):
            buffer = super().__new__(variant)  # and Python goes on to call __init__
        else:
            buffer = variant(buffer_size, observation_space, *args, **kwargs)
        model = _model_that_builds(cls)
        if model is not None:
            for hook in BUILDER_HOOKS:
                hook(model)
            buffer.gamma = model.gamma
        return buffer

    @classmethod
    def _variant_for(cls, space: object) -> type["CompressedBuffer"]:
        """This class, or its variant for a Dict space. A subclass's second argument need not be a space at all."""
        if not isinstance(space, spaces.Space) or isinstance(space, spaces.Dict) == cls._takes_dict:
            return cls
        if cls._takes_dict:
            raise ValueError(f"{cls.__name__} needs a Dict observation space, not {space}")
        if "_dict_class" not in vars(cls):
            raise ValueError(f"for a Dict observation space, derive {cls.__name__} from {cls._dict_class.__name__}")
        return cls._dict_class

    @property
    def observation_nbytes(self) -> int:
        """All bytes held for observations: records, indexes, dictionaries, open tails and slack."""
        with self._fields.lock:
            self._refresh_storage()
            return self._fields.nbytes

    def memory_report(self) -> MemoryReport:
        """Stored and uncompressed bytes, their ratio and the codec, for each observation key."""
        with self._fields.lock:
            self._refresh_storage()
            return self._fields.report(lambda _: self.size() * self._fields.envs)

    def codec_arguments(self) -> Arguments:
        """The arguments that choose this buffer's codecs again, as JSON.

        :meta private:
        """
        return self._fields.options.arguments()

    def announce_to(self, listener: Listener) -> None:
        """Have a model's method called whenever a setting is assigned. This does not keep the model alive.

        :meta private:
        """
        self._listener = weakref.WeakMethod(listener)

    def announce(self, name: str) -> None:
        """Tell the buffer's model, if there is one, that a setting has been assigned.

        :meta private:
        """
        if self._listener:
            listener = self._listener()
            if listener:
                listener(self, name)

    @property
    def _own_attributes(self) -> Collection[str]:  # type: ignore[override]
        """The attributes that SB3's classes and ours annotate. Any other is a user's, which only a pickle keeps."""
        names: set[str] = set()
        for cls in type(self).__mro__:
            if is_library_class(cls):
                names.update(inspect.get_annotations(cls))
        return names

    def _scaled(self, observations: Nest, as_float: bool = False) -> Nest:
        """A batch's observations, after ``normalize_images`` and ``output_dtype``."""
        leaves = flatten(self.observation_space)
        scaled = {}
        for key, tensor in by_key(observations).items():
            space = leaves[key]
            is_lone_box = key is None and isinstance(space, spaces.Box)
            if self.normalize_images and len(space.shape) >= 2 and (is_lone_box or space.dtype == np.uint8):
                tensor = tensor.float() / 255.0
            elif as_float:
                tensor = tensor.float()
            scaled[key] = tensor
        return as_nest(scaled)


def _model_that_builds(buffer_class: type) -> Any:
    """The model that is building its buffer of this class, if any. SB3 hands a buffer nothing that leads to it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_setup_model":
            model = frame.f_locals.get("self")
            for name in ("replay_buffer_class", "rollout_buffer_class"):
                chosen = getattr(model, name, None)
                is_function = callable(chosen) and not isinstance(chosen, type)  # such as a partial of the class
                if isinstance(model, BaseAlgorithm) and (chosen is buffer_class or is_function):
                    return model
            break
    return None
