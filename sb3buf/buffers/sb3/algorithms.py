"""``compressed(Algorithm)``.

The new class has two layers. The outer one takes the options. The inner one builds the buffer, and lies directly over
the library's algorithm, under any subclass of the user's, so that such a subclass sees only true settings.
"""

import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from gymnasium import spaces
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.sb3 import checkpoints, conversion
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.compress import compress
from sb3buf.buffers.sb3.conversion import OPTIONS, is_library_class, options_of, overridden
from sb3buf.buffers.sb3.prioritized import DEFAULT_ALPHA
from sb3buf.io.places import is_path, writing

if TYPE_CHECKING:
    _Any = BaseAlgorithm
    _Off = OffPolicyAlgorithm
    _On = OnPolicyAlgorithm
else:
    _Any = object
    _Off = object
    _On = object

Model = TypeVar("Model", bound=BaseAlgorithm)


def compressed(algorithm: type[Model], **options: Any) -> type[Model]:
    """A subclass of an SB3 algorithm that builds a compressed buffer, and otherwise behaves like it.

    Use it as ``compressed(SAC)("CnnPolicy", env, n_steps=3)``. It never allocates SB3's uncompressed buffer, it saves
    models that open without sb3buf, and it saves replay buffers atomically, in the format of :func:`save`.

    :param algorithm: a class such as ``PPO`` or ``SAC``, from SB3 or sb3-contrib, or your own subclass of one.
    :param options: any of those in docs/arguments.md. The constructor and ``load`` take them too.
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, OffPolicyAlgorithm | OnPolicyAlgorithm)):
        raise TypeError(
            f"compressed takes the class of an SB3 algorithm that has a buffer, such as PPO, not {algorithm!r}. "
            "For a built model, use compress"
        )
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"compressed takes {', '.join(sorted(OPTIONS))}, not {', '.join(sorted(unknown))}")
    made: Any = algorithm if issubclass(algorithm, _TakesOptions) else _layered(algorithm)
    if not options:
        return made
    named = made._algorithm if made.__module__ == __name__ else made  # what a pickle can find by its name
    return _derive(made.__name__, made, _algorithm=named, _options=overridden(made._options, options))


@cache
def _layered(algorithm: type) -> type:
    name = f"Compressed{algorithm.__name__}"
    library = next(it for it in algorithm.__mro__ if is_library_class(it) and issubclass(it, BaseAlgorithm))
    inner = _derive(name, _BuildsReplay if issubclass(algorithm, OffPolicyAlgorithm) else _BuildsRollout, library)
    users = () if algorithm is library else (algorithm,)
    return _derive(name, _TakesOptions, *users, inner, _algorithm=algorithm, __doc__=algorithm.__doc__)


def _derive(name: str, *bases: type, **attributes: Any) -> Any:
    return type(name, bases, {"__module__": __name__, **attributes})


def _blank(algorithm: type[BaseAlgorithm]) -> BaseAlgorithm:
    return object.__new__(compressed(algorithm))


def _split(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The compression arguments, and the others."""
    options = {name: value for name, value in kwargs.items() if name in OPTIONS}
    return options, {name: value for name, value in kwargs.items() if name not in OPTIONS}


class _TakesOptions(_Any):
    _algorithm: ClassVar[type]
    _options: ClassVar[dict[str, Any]] = {}
    _buffer_name: ClassVar[str]
    _name_stock_buffer: Callable[[], None]
    _compression: dict[str, Any]  # saved with the model as JSON, which plain SB3 carries along unread

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options, kwargs = self._split_arguments(kwargs)
        self._compression = overridden(self._options, options)
        super().__init__(*args, **kwargs)

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Any:
        """SB3's ``load``. The saved compression arguments hold, apart from those given here or to ``compressed``."""
        options, kwargs = cls._split_arguments(kwargs)
        return super().load(*args, **kwargs, _overrides=overridden(cls._options, options))

    @classmethod
    def _split_arguments(cls, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        options, others = _split(kwargs)
        if "directory" in options and "directory" in inspect.signature(cls._algorithm).parameters:
            others["directory"] = options.pop("directory")  # so common a name may be a subclass's own argument
        return options, others

    def _setup_model(self) -> None:
        super()._setup_model()  # type: ignore[safe-super]
        if not isinstance(getattr(self, self._buffer_name), CompressedBuffer):  # a subclass has built its own
            compress(self, **overridden(self._compression, vars(self).pop("_overrides", {})))
        self._note_options()

    def _note_options(self) -> None:
        self._name_stock_buffer()
        buffer = getattr(self, self._buffer_name, None)
        if isinstance(buffer, CompressedBuffer) and is_library_class(type(buffer)):  # a user's class may take fewer
            self._compression = _split(self._compression)[1] | options_of(buffer)

    def save(self, path: Any, *args: Any, **kwargs: Any) -> None:
        """SB3's ``save``, of a model that opens without sb3buf."""
        self._note_options()  # compress may have been called since
        super().save(path, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(max(protocol, 2))
        made_here = type(self).__module__ == __name__  # then pickle cannot find the class by its name
        return (_blank, (self._algorithm,), *reduced[2:]) if made_here else reduced


class _Builds(_Any):
    _buffer_name: ClassVar[str]
    _compression: dict[str, Any]

    def _gather_options(self) -> None:
        """Take the compression arguments out of SB3's buffer kwargs, where stock classes would refuse them."""
        name = f"{self._buffer_name}_kwargs"
        options, others = _split(getattr(self, name))
        setattr(self, name, others)
        self._compression = overridden(overridden(self._compression, options), vars(self).pop("_overrides", {}))

    def save(self, path: Any, *args: Any, **kwargs: Any) -> None:
        with writing(checkpoints.named(path, "zip")) if is_path(path) else nullcontext(path) as file:
            super().save(file, *args, **kwargs)


class _BuildsRollout(_Builds, _On):
    _buffer_name = "rollout_buffer"
    n_steps: int

    def _name_stock_buffer(self) -> None:
        self._gather_options()
        chosen = self.rollout_buffer_class
        if chosen is not None and issubclass(chosen, CompressedBuffer) and is_library_class(chosen):
            self.rollout_buffer_class = None

    def _setup_model(self) -> None:
        self._name_stock_buffer()
        chosen, steps, kwargs = self.rollout_buffer_class, self.n_steps, self.rollout_buffer_kwargs
        if chosen is not None and issubclass(chosen, CompressedBuffer):  # the user's own
            self.rollout_buffer_kwargs = kwargs | self._compression
            super()._setup_model()
            self.rollout_buffer_kwargs = kwargs
            return
        self.n_steps = 1  # RecurrentPPO takes no class, so let SB3 build a buffer of one step to copy the settings from
        try:
            super()._setup_model()
        finally:
            self.n_steps = steps
        self.rollout_buffer = conversion.rollout_like(self.rollout_buffer, steps, self._compression)


class _BuildsReplay(_Builds, _Off):
    _buffer_name = "replay_buffer"

    def _name_stock_buffer(self) -> None:
        """Set the class and the kwargs to those with which SB3 alone would build the equal of our buffer."""
        self._gather_options()
        self.optimize_memory_usage = False  # as compress does
        chosen, kwargs = self.replay_buffer_class, self.replay_buffer_kwargs
        if chosen is conversion.CompressedHerReplayBuffer:
            self.replay_buffer_class = HerReplayBuffer
        elif chosen is stock.NStepReplayBuffer:
            kwargs.setdefault("n_steps", 3)  # that class's default
        elif chosen is None or chosen in conversion.OUR_REPLAY:
            if self.n_steps > 1 or (chosen is None and "n_steps" in kwargs):
                kwargs = {"n_steps": self.n_steps, "gamma": self.gamma} | kwargs
            returns: dict[str, Any] = {name: kwargs.pop(name) for name in ("n_steps", "gamma") if name in kwargs}
            self._compression = _split(self._compression)[0]
            if chosen in conversion.PRIORITIZED:  # SB3 alone will draw uniformly
                self._compression["alpha"] = kwargs.pop("alpha", DEFAULT_ALPHA)
            if isinstance(self.observation_space, spaces.Dict):  # SB3 has no n-step buffer for these
                self.replay_buffer_class = stock.DictReplayBuffer
                self._compression |= returns
            elif returns.get("n_steps", 1) > 1:
                self.replay_buffer_class, kwargs = stock.NStepReplayBuffer, kwargs | returns
            else:
                self.replay_buffer_class = stock.ReplayBuffer
            self.replay_buffer_kwargs = kwargs

    def _new_buffer(self, **more: Any) -> Any:
        chosen: Any = self.replay_buffer_class
        kwargs = self.replay_buffer_kwargs | self._compression | more
        if issubclass(chosen, HerReplayBuffer):
            if self.env is None:
                raise ValueError("a model with a HER buffer needs its env")
            kwargs["env"] = self.env
        buffer_class = chosen if issubclass(chosen, CompressedBuffer) else conversion.replay_class(chosen, kwargs)
        sizes = self.buffer_size, self.observation_space, self.action_space
        return buffer_class(*sizes, device=self.device, n_envs=self.n_envs, optimize_memory_usage=False, **kwargs)

    def _setup_model(self) -> None:
        self._name_stock_buffer()
        if self.replay_buffer is None:
            self.replay_buffer = self._new_buffer()
        with warnings.catch_warnings():
            if getattr(self.replay_buffer, "n_steps", 1) == self.n_steps:
                warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
            super()._setup_model()

    def save_replay_buffer(self, path: Any) -> None:
        """Save atomically, in the format of :func:`sb3buf.save`, under the name that SB3 would use.

        A buffer with a directory is saved as a snapshot, which is a folder.
        """
        if self.replay_buffer is None:
            raise ValueError("the model has no replay buffer to save")
        checkpoints.save_buffer(self.replay_buffer, path)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Open a file, a snapshot or a pickle, ours or SB3's, as a compressed buffer with the model's settings."""
        like = self.replay_buffer if isinstance(self.replay_buffer, CompressedBuffer) else self._new_buffer()
        buffer = checkpoints.load_buffer(path, like)
        if isinstance(buffer, HerReplayBuffer):
            buffer.set_env(self.env)  # type: ignore[arg-type]
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        self.replay_buffer = buffer
