"""``compressed``, ``compress`` and ``MemoryCallback``.

There are three ways to get a buffer, and each ends in the one class ``compressed(Algorithm)``: ``compress`` and a
buffer class both call :func:`adopt`, which changes a built model's class to it.

That class has two layers. The outer one, made here, takes the options. The inner one, in ``models.py``, looks after the
buffer. It lies directly over the library's algorithm, under any subclass of the user's, so that such a subclass sees
only true settings.
"""

from functools import cache
from typing import Any, ClassVar, TypeVar, overload

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3buf.buffers.sb3.common import CompressedBuffer, is_library_class
from sb3buf.buffers.sb3.conversion import options_of, overridden, replay_arguments, replay_like
from sb3buf.buffers.sb3.models import BufferModel, ReplayModel, RolloutModel
from sb3buf.buffers.sb3.replay import CompressedReplayBuffer
from sb3buf.codecs.options import OPTIONS, Arguments, split_options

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
    for name in options:
        if name not in OPTIONS:
            raise TypeError(f"compressed takes {', '.join(sorted(OPTIONS))}, not {name}")
    layered: Any = algorithm
    if not issubclass(algorithm, BufferModel):
        layered = _layered(algorithm)
    if options:
        return layered.with_options(options)
    return layered


@overload
def compress(model: Model, *, buffer_size: int | None = None, **options: Any) -> Model: ...
@overload
def compress(model: ReplayBuffer, *, buffer_size: int | None = None, **options: Any) -> CompressedReplayBuffer: ...
def compress(model: Any, *, buffer_size: int | None = None, **options: Any) -> Any:
    """Give a built model a compressed buffer, and everything else that :func:`compressed` gives; and return the model.

    A replay buffer keeps its transitions. The choice lasts through ``model.save`` and the algorithm's own ``load``,
    except for RecurrentPPO, which takes no buffer class: load that with ``compressed(RecurrentPPO).load``.

    :param model: an SB3 model. Or a replay buffer alone, SB3's or ours, which is left as it is; a compressed copy is
        then returned.
    :param buffer_size: another size for the replay buffer, in transitions. It keeps the newest that fit.
    :param options: any of those in docs/arguments.md.
    """
    if isinstance(model, ReplayBuffer):
        kwargs = overridden(replay_arguments(model) | options_of(model), options)
        return replay_like(model, kwargs, buffer_size)
    if _buffer_of(model) is None:
        raise TypeError(
            f"compress takes a replay buffer, or a built SB3 model that has a buffer; this {type(model).__name__} "
            "has none"
        )
    algorithm = type(model)
    attributes = vars(model).copy()
    try:
        adopt(model)
        model.compress_buffer(options, buffer_size)
        model.check_buffer(_buffer_of(model))
    except BaseException:  # a refusal leaves the model as it was
        model.__dict__ = attributes
        model.__class__ = algorithm
        raise
    return model


def adopt(model: Any) -> None:
    """Make a model of any algorithm an instance of ``compressed(Algorithm)``."""
    if not isinstance(model, BufferModel):
        model.__class__ = compressed(type(model))
        model.note_adoption()


@cache
def _layered(algorithm: type) -> type:
    """``compressed(algorithm)``, without options."""
    name = f"Compressed{algorithm.__name__}"
    library = next(base for base in algorithm.__mro__ if is_library_class(base) and issubclass(base, BaseAlgorithm))
    inner_layer = ReplayModel if issubclass(algorithm, OffPolicyAlgorithm) else RolloutModel
    bases = [type(name, (inner_layer, library), {"__module__": __name__})]
    if algorithm is not library:
        bases.insert(0, algorithm)

    # No mixin can be this layer: Python lets an object change its class only to one whose first bases are alike.
    class Outer(*bases):  # type: ignore[misc]
        __doc__ = algorithm.__doc__
        __qualname__ = name
        _algorithm = algorithm  # the class that a pickle names in place of one that is made here
        _options: ClassVar[Arguments] = {}  # those that were given to ``compressed``

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            options, kwargs = split_options(kwargs)
            self._compression = overridden(self._options, options)
            super().__init__(*args, **kwargs)
            self.check_buffer(self._held_buffer)  # ``load`` has none yet, so whatever was saved opens

        @classmethod
        def with_options(cls, options: Arguments) -> type:
            """A subclass whose models have these options, unless they are given others.

            :meta private:
            """
            named = cls._algorithm if cls.__module__ == __name__ else cls
            attributes = {"__module__": __name__, "_algorithm": named, "_options": overridden(cls._options, options)}
            return type(cls.__name__, (cls,), attributes)

        @classmethod
        def load(cls, *args: Any, **kwargs: Any) -> BaseAlgorithm:
            """SB3's ``load``. Compression arguments that are given here or to ``compressed`` replace the saved ones."""
            options, kwargs = split_options(kwargs)
            if options or cls._options:  # a subclass's own load may take no other arguments
                kwargs["_overrides"] = overridden(cls._options, options)  # SB3 makes that an attribute
            return super().load(*args, **kwargs)

        def _setup_model(self) -> None:
            super()._setup_model()
            if not isinstance(self._held_buffer, CompressedBuffer):  # a subclass has built its own
                self.compress_buffer({})

        def __reduce_ex__(self, protocol: Any) -> tuple:
            reduced = super().__reduce_ex__(max(protocol, 2))
            if type(self).__module__ == __name__:  # then pickle cannot find the class by its name
                return _blank, (self._algorithm,), *reduced[2:]
            return reduced

    Outer.__name__ = name
    return Outer


def _blank(algorithm: type[BaseAlgorithm]) -> BaseAlgorithm:  # pickles of whole models name this
    return object.__new__(compressed(algorithm))


def _buffer_of(model: object) -> object:
    if isinstance(model, OnPolicyAlgorithm):
        return getattr(model, "rollout_buffer", None)
    return getattr(model, "replay_buffer", None)


class MemoryCallback(BaseCallback):
    """Logs ``buffer/stored_bytes`` and ``buffer/ratio`` through SB3's logger, after each rollout.

    Use it as ``model.learn(steps, callback=MemoryCallback())``. The model's buffer must be a compressed one.
    """

    def _init_callback(self) -> None:
        self._buffer()

    def _on_step(self) -> bool:
        # Off-policy algorithms write their logs in mid-rollout, when an episode ends.
        if "replay_buffer" in self.locals and self.locals["dones"].any():
            self._on_rollout_end()
        return True

    def _on_rollout_end(self) -> None:
        report = self._buffer().memory_report()
        self.logger.record("buffer/stored_bytes", report.stored)
        self.logger.record("buffer/ratio", report.ratio)

    def _buffer(self) -> CompressedBuffer:
        buffer = _buffer_of(self.model)
        if not isinstance(buffer, CompressedBuffer):
            raise TypeError(
                f"MemoryCallback needs a compressed buffer, not a {type(buffer).__name__}: call compress(model)"
            )
        return buffer
