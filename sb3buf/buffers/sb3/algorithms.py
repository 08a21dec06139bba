"""``compressed(Algorithm)``, which is also the class that the two other ways to get a buffer give their model.

The class has two layers. The outer one takes the options. The inner one, in ``models.py``, looks after the buffer. It
lies directly over the library's algorithm, under any subclass of the user's, so that such a subclass sees only true
settings.
"""

from functools import cache
from typing import Any, ClassVar, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.conversion import is_library_class, overridden, split_options
from sb3buf.buffers.sb3.models import BufferModel, ReplayModel, RolloutModel
from sb3buf.codecs.options import OPTIONS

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
    made: Any = algorithm if issubclass(algorithm, BufferModel) else _layered(algorithm)
    if not options:
        return made
    named = made._algorithm if made.__module__ == __name__ else made  # what a pickle can find by its name
    return _derive(made.__name__, made, _algorithm=named, _options=overridden(made._options, options))


def adopt(model: Any) -> None:
    """Make a model of any algorithm an instance of ``compressed(Algorithm)``."""
    if isinstance(model, BufferModel):
        return
    model.__class__ = compressed(type(model))
    model._is_adopted = True
    model._share_settings(model._held_buffer)


@cache
def _layered(algorithm: type) -> type:
    name = f"Compressed{algorithm.__name__}"
    library = next(base for base in algorithm.__mro__ if is_library_class(base) and issubclass(base, BaseAlgorithm))
    inner = _derive(name, ReplayModel if issubclass(algorithm, OffPolicyAlgorithm) else RolloutModel, library)
    users = () if algorithm is library else (algorithm,)

    # No mixin can be this layer: Python lets an object change its class only to one whose first bases are alike.
    class Outer(*users, inner):  # type: ignore[misc, valid-type]
        __doc__ = algorithm.__doc__
        _algorithm = algorithm
        _options: ClassVar[dict[str, Any]] = {}

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            options, kwargs = split_options(kwargs)
            self._compression = overridden(self._options, options)
            super().__init__(*args, **kwargs)
            self._check_buffer(self._held_buffer)  # ``load`` has none yet, so whatever was saved opens

        @classmethod
        def load(cls, *args: Any, **kwargs: Any) -> Any:
            """SB3's ``load``. Compression arguments that are given here or to ``compressed`` replace the saved ones."""
            options, kwargs = split_options(kwargs)
            if options or cls._options:  # a subclass's own load may take no other arguments
                kwargs["_overrides"] = overridden(cls._options, options)
            return super().load(*args, **kwargs)

        def _setup_model(self) -> None:
            super()._setup_model()
            if not isinstance(self._held_buffer, CompressedBuffer):  # a subclass has built its own
                self._compress_buffer({})

        def __reduce_ex__(self, protocol: Any) -> Any:
            reduced = super().__reduce_ex__(max(protocol, 2))
            made_here = type(self).__module__ == __name__  # then pickle cannot find the class by its name
            return (_blank, (self._algorithm,), *reduced[2:]) if made_here else reduced

    Outer.__name__ = name
    Outer.__qualname__ = name
    return Outer


def _derive(name: str, *bases: type, **attributes: Any) -> Any:
    return type(name, bases, {"__module__": __name__, **attributes})


def _blank(algorithm: type[BaseAlgorithm]) -> BaseAlgorithm:  # pickles of whole models name this
    return object.__new__(compressed(algorithm))
