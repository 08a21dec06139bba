"""``compress(model)`` and ``compress(replay_buffer)``."""

from typing import Any, TypeVar, overload

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.sb3 import conversion
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.conversion import options_of, overridden
from sb3buf.buffers.sb3.prioritized import DEFAULT_ALPHA
from sb3buf.buffers.sb3.replay import CompressedReplayBuffer

Model = TypeVar("Model", bound=BaseAlgorithm)


@overload
def compress(model: Model, *, buffer_size: int | None = None, **options: Any) -> Model: ...
@overload
def compress(model: ReplayBuffer, *, buffer_size: int | None = None, **options: Any) -> CompressedReplayBuffer: ...
def compress(model: Any, *, buffer_size: int | None = None, **options: Any) -> Any:
    """Give a built model the compressed buffer that suits it, and return the model.

    A replay buffer keeps its transitions. The choice lasts through ``model.save`` and ``load``, except for
    RecurrentPPO, which always builds its own buffer: compress that again after loading.

    :param model: an SB3 model. Or a replay buffer alone, SB3's or ours, which is left as it is; a compressed copy is
        then returned.
    :param buffer_size: another size for the replay buffer, in transitions. It keeps the newest that fit.
    :param options: any of those in docs/arguments.md.
    """
    if isinstance(model, ReplayBuffer):
        kwargs = overridden(conversion.replay_arguments(model) | options_of(model), options)
        return conversion.replay_like(model, kwargs, buffer_size)
    if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is not None:
        _compress_replay(model, options, buffer_size)
    elif isinstance(model, OnPolicyAlgorithm) and hasattr(model, "rollout_buffer"):
        if buffer_size is not None:
            raise ValueError("buffer_size is for a replay buffer; a rollout buffer's size is the model's n_steps")
        old = model.rollout_buffer
        options = overridden(options_of(old) or _asked(model), options)
        model.rollout_buffer = conversion.rollout_like(old, old.buffer_size, options)
        model.rollout_buffer_class, model.rollout_buffer_kwargs = conversion.rollout_class(old), options
    else:
        raise TypeError(
            f"compress takes a replay buffer, or a built SB3 model that has a buffer; this {type(model).__name__} "
            "has none"
        )
    return model


def _asked(model: BaseAlgorithm) -> dict[str, Any]:
    """The options of a model that ``compressed(Algorithm)`` built or saved."""
    return getattr(model, "_compression", {})


def _compress_replay(model: OffPolicyAlgorithm, options: dict[str, Any], buffer_size: int | None) -> None:
    old: Any = model.replay_buffer
    chosen: Any = model.replay_buffer_class
    buffer_class, kwargs = conversion.replay_class(type(old)), conversion.replay_arguments(old)
    asked = _asked(model)
    was_compressed = issubclass(chosen, CompressedBuffer)
    if isinstance(old, CompressedBuffer):
        # A pickle that has been loaded over the model's buffer does not hold its directory.
        kwargs |= {name: it for name, it in model.replay_buffer_kwargs.items() if name == "directory"} | options_of(old)
    elif was_compressed or asked:  # a stock pickle has been loaded over the buffer that the model asks for
        if conversion.replay_class(chosen) is not buffer_class:
            raise ValueError(f"the model asks for a {chosen.__name__}, but holds a {type(old).__name__}")
        recorded = {name: kwargs[name] for name in ("handle_timeout_termination", "copy_info_dict") if name in kwargs}
        kwargs = overridden(asked, model.replay_buffer_kwargs) | recorded
        if chosen in conversion.PRIORITIZED:
            kwargs.setdefault("alpha", DEFAULT_ALPHA)
    if was_compressed and "n_steps" not in kwargs and not isinstance(old, HerReplayBuffer):
        returns = {"n_steps": model.n_steps, "gamma": model.gamma}  # SB3 did not pass them on
        returns |= {name: value for name, value in model.replay_buffer_kwargs.items() if name in returns}
        kwargs |= returns if returns["n_steps"] > 1 else {}
    kwargs = overridden(kwargs, options)
    if "n_steps" in options:
        kwargs.setdefault("gamma", model.gamma)
    model.replay_buffer = conversion.replay_like(old, kwargs, buffer_size)
    model.buffer_size = int(buffer_size or model.buffer_size)
    model.replay_buffer_class, model.replay_buffer_kwargs = conversion.replay_class(type(old), kwargs), kwargs
    model.optimize_memory_usage = False  # or SB3 would end an episode early at each call of learn()
