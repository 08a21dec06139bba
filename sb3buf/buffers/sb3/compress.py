"""``compress(model)`` and ``compress(replay_buffer)``."""

from typing import Any, TypeVar, overload

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer

from sb3buf.buffers.sb3 import conversion
from sb3buf.buffers.sb3.algorithms import adopt
from sb3buf.buffers.sb3.conversion import options_of, overridden
from sb3buf.buffers.sb3.replay import CompressedReplayBuffer

Model = TypeVar("Model", bound=BaseAlgorithm)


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
        kwargs = overridden(conversion.replay_arguments(model) | options_of(model), options)
        return conversion.replay_like(model, kwargs, buffer_size)
    buffer = getattr(model, "replay_buffer", None) or getattr(model, "rollout_buffer", None)
    if not isinstance(model, BaseAlgorithm) or buffer is None:
        raise TypeError(
            f"compress takes a replay buffer, or a built SB3 model that has a buffer; this {type(model).__name__} "
            "has none"
        )
    adopted: Any = model
    algorithm = type(model)
    attributes = vars(model).copy()
    try:
        adopt(adopted)
        adopted._compress_buffer(options, buffer_size)
        adopted._check_buffer(adopted._held_buffer)
    except BaseException:
        adopted.__dict__ = attributes
        adopted.__class__ = algorithm
        raise
    return adopted
