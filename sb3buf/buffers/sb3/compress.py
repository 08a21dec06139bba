"""``compress(model)``."""

from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.sb3 import rollout
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.her import CompressedHerReplayBuffer
from sb3buf.buffers.sb3.replay import CompressedDictReplayBuffer, CompressedReplayBuffer

Model = TypeVar("Model", bound=BaseAlgorithm)

_STOCK_REPLAY = (stock.ReplayBuffer, stock.DictReplayBuffer, stock.NStepReplayBuffer, HerReplayBuffer)
_OUR_REPLAY = (CompressedReplayBuffer, CompressedDictReplayBuffer, CompressedHerReplayBuffer)


def compress(model: Model, **options: Any) -> Model:
    """Give a built model the compressed buffer that suits it, and return the model.

    A replay buffer keeps its transitions. The choice lasts through ``model.save`` and ``load``, except for
    RecurrentPPO, which always builds its own buffer: compress that again after loading.

    :param options: the buffer's compression arguments.
    """
    if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is not None:
        _compress_replay(model, _with_earlier(model.replay_buffer, options))
    elif isinstance(model, OnPolicyAlgorithm) and hasattr(model, "rollout_buffer"):
        _compress_rollout(model, _with_earlier(model.rollout_buffer, options))
    else:
        raise TypeError(f"compress takes a built SB3 model that has a buffer; this {type(model).__name__} has none")
    return model


def _refuse(buffer: Any) -> TypeError:
    return TypeError(
        f"compress does not replace a {type(buffer).__name__}, whose own behaviour would be lost. "
        "Derive that class from the matching sb3buf buffer instead."
    )


def _with_earlier(old: Any, options: dict[str, Any]) -> dict[str, Any]:
    """``options``, and whatever else a buffer that is compressed already was set to."""
    if not isinstance(old, CompressedBuffer):
        return options
    earlier = {
        name: getattr(old, name) for name in ("normalize_images", "output_dtype", "max_bytes") if hasattr(old, name)
    }
    if not options.keys() & {"compression_method", "compression_kwargs", "dtypes", "auto_slice"}:
        codec, elem_type = old._fields.options
        earlier["compression_method"] = codec.get_config()
        earlier["dtypes"] = {"elem_type": None if elem_type is None else elem_type.name}
    return earlier | options


def _compress_rollout(model: OnPolicyAlgorithm, options: dict[str, Any]) -> None:
    old = model.rollout_buffer
    if type(old).__module__.split(".")[0] not in ("stable_baselines3", "sb3_contrib", "sb3buf"):
        raise _refuse(old)
    name = "Compressed" + type(old).__name__.removeprefix("Compressed").replace("Dict", "")
    buffer_class = getattr(rollout, name, None) or getattr(import_module("sb3buf.buffers.sb3.contrib"), name)
    recurrent = [old.hidden_state_shape] if hasattr(old, "hidden_state_shape") else []
    model.rollout_buffer = buffer_class(
        old.buffer_size, old.observation_space, old.action_space, *recurrent,
        device=old.device, gae_lambda=old.gae_lambda, gamma=old.gamma, n_envs=old.n_envs, **options,
    )  # fmt: skip
    model.rollout_buffer_class, model.rollout_buffer_kwargs = buffer_class, dict(options)


def _compress_replay(model: OffPolicyAlgorithm, options: dict[str, Any]) -> None:
    old: Any = model.replay_buffer
    if type(old) not in _STOCK_REPLAY + _OUR_REPLAY:
        raise _refuse(old)
    kwargs: dict[str, Any] = {"handle_timeout_termination": old.handle_timeout_termination}
    buffer_class: Any = CompressedReplayBuffer
    env = {}
    if isinstance(old, HerReplayBuffer):
        buffer_class, env = CompressedHerReplayBuffer, {"env": old.env}
        kwargs |= {"n_sampled_goal": old.n_sampled_goal, "copy_info_dict": old.copy_info_dict}
        kwargs["goal_selection_strategy"] = old.goal_selection_strategy.name.lower()
    elif getattr(old, "n_steps", 1) > 1:
        kwargs |= {"n_steps": old.n_steps, "gamma": old.gamma}
    elif model.n_steps > 1 and isinstance(old, CompressedBuffer):  # SB3 did not pass them on
        kwargs |= {"n_steps": model.n_steps, "gamma": model.gamma}
    kwargs |= options
    size = old.buffer_size * old.n_envs
    new = buffer_class(
        size, old.observation_space, old.action_space, device=old.device, n_envs=old.n_envs, **env, **kwargs
    )
    _carry_over(old, new)
    model.replay_buffer, model.replay_buffer_class, model.replay_buffer_kwargs = new, buffer_class, kwargs
    model.optimize_memory_usage = False  # or SB3 would end an episode early at each call of learn()


def _carry_over(old: Any, new: Any) -> None:
    def row(arrays: Any, position: int) -> Any:
        return {key: array[position] for key, array in arrays.items()} if isinstance(arrays, dict) else arrays[position]

    sources = np.arange(old.buffer_size)
    if old.optimize_memory_usage and old.full:
        # The oldest row has lost its obs to the newest next_obs. Its neighbour stands in until the next add.
        sources[old.pos] = (old.pos + 1) % old.buffer_size
    for position in np.roll(np.arange(old.size()), -old.pos).tolist():
        source = int(sources[position])
        if old.optimize_memory_usage:
            following = old.observations[(source + 1) % old.buffer_size]
        else:
            following = row(old.next_observations, source)
        new._fields.write(position, new._keyed(row(old.observations, source), "obs"), new._keyed(following, "next_obs"))
    for name in new._arrays:
        getattr(new, name)[: old.size()] = getattr(old, name)[sources[: old.size()]]
    if isinstance(old, HerReplayBuffer):
        new.infos, new._current_ep_start = old.infos.copy(), old._current_ep_start.copy()
    new.pos, new.full = old.pos, old.full
