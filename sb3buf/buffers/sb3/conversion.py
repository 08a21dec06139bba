"""Making the compressed buffer that takes another buffer's place."""

from collections.abc import Collection
from importlib import import_module
from typing import Any

import numpy as np
from stable_baselines3.common import buffers as stock
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.sb3 import rollout
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.her import CompressedHerReplayBuffer
from sb3buf.buffers.sb3.prioritized import CompressedPrioritizedDictReplayBuffer, CompressedPrioritizedReplayBuffer
from sb3buf.buffers.sb3.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
from sb3buf.buffers.spaces import observation_items

UNIFORM_STOCK = (stock.ReplayBuffer, stock.DictReplayBuffer, stock.NStepReplayBuffer)
STOCK_REPLAY = (*UNIFORM_STOCK, HerReplayBuffer)
PRIORITIZED = (CompressedPrioritizedReplayBuffer, CompressedPrioritizedDictReplayBuffer)
OUR_REPLAY = (CompressedReplayBuffer, CompressedDictReplayBuffer, CompressedHerReplayBuffer, *PRIORITIZED)

CODEC_OPTIONS = frozenset(("compression_method", "compression_kwargs", "decompression_kwargs", "dtypes", "auto_slice"))
ATTRIBUTE_OPTIONS = ("normalize_images", "output_dtype", "max_bytes", "decode_on")
OPTIONS = CODEC_OPTIONS.union(ATTRIBUTE_OPTIONS)


def is_library_class(cls: type) -> bool:
    return cls.__module__.split(".")[0] in ("stable_baselines3", "sb3_contrib", "sb3buf")


def refusal(buffer_class: type) -> TypeError:
    return TypeError(
        f"sb3buf does not replace a {buffer_class.__name__}, whose own behaviour would be lost. "
        "Derive that class from the matching sb3buf buffer, and give it to the algorithm as its buffer class."
    )


def options_of(buffer: Any) -> dict[str, Any]:
    """The compression arguments that would build this buffer again, as JSON; none for one of SB3's."""
    if not isinstance(buffer, CompressedBuffer):
        return {}
    codec: dict[str, Any] = buffer._fields.options.arguments()
    options = codec | {name: getattr(buffer, name) for name in ATTRIBUTE_OPTIONS if hasattr(buffer, name)}
    if buffer.decode_on == "cpu":  # so that the saved model also opens in a release that lacks the argument
        del options["decode_on"]
    return options


def overridden(earlier: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """``options`` over ``earlier``. Those of the codec go together, as one codec's would not fit another."""
    if options.keys() & (CODEC_OPTIONS - {"decompression_kwargs"}):
        earlier = {name: value for name, value in earlier.items() if name not in CODEC_OPTIONS}
    return earlier | options


def rollout_like(old: Any, steps: int, options: dict[str, Any]) -> Any:
    """An empty buffer of ``steps`` that is otherwise like ``old``."""
    if not is_library_class(type(old)):
        raise refusal(type(old))
    recurrent = [(steps, *old.hidden_state_shape[1:])] if hasattr(old, "hidden_state_shape") else []
    return rollout_class(old)(
        steps, old.observation_space, old.action_space, *recurrent,
        device=old.device, gae_lambda=old.gae_lambda, gamma=old.gamma, n_envs=old.n_envs, **options,
    )  # fmt: skip


def rollout_class(old: Any) -> Any:
    name = "Compressed" + type(old).__name__.removeprefix("Compressed").replace("Dict", "")
    return getattr(rollout, name, None) or getattr(import_module("sb3buf.buffers.sb3.contrib"), name)


def replay_class(old_class: type, arguments: Collection[str] = ()) -> Any:
    """The class that takes the place of ``old_class``. It has priorities if ``alpha`` is among its arguments."""
    if old_class not in STOCK_REPLAY + OUR_REPLAY:
        raise refusal(old_class)
    if issubclass(old_class, HerReplayBuffer):
        return CompressedHerReplayBuffer
    return CompressedPrioritizedReplayBuffer if "alpha" in arguments else CompressedReplayBuffer


def replay_arguments(old: Any) -> dict[str, Any]:
    """The arguments, other than those of compression, that decide what a replay buffer records and samples."""
    kwargs: dict[str, Any] = {"handle_timeout_termination": old.handle_timeout_termination}
    if isinstance(old, HerReplayBuffer):
        kwargs |= {"n_sampled_goal": old.n_sampled_goal, "copy_info_dict": old.copy_info_dict}
        kwargs["goal_selection_strategy"] = old.goal_selection_strategy.name.lower()
    elif getattr(old, "n_steps", 1) > 1:
        kwargs |= {"n_steps": old.n_steps, "gamma": old.gamma}
    return kwargs | ({"alpha": old.alpha} if isinstance(old, PRIORITIZED) else {})


def replay_like(old: Any, kwargs: dict[str, Any]) -> Any:
    """A buffer that is built with ``kwargs``, and holds what ``old`` holds."""
    buffer_class, rows = replay_class(type(old), kwargs), _rows(old)
    env = {"env": old.env} if isinstance(old, HerReplayBuffer) else {}
    spaces = old.observation_space, old.action_space
    new = buffer_class(rows * old.n_envs, *spaces, device=old.device, n_envs=old.n_envs, **env, **kwargs)
    _carry_over(old, new, rows)
    return new


def _rows(old: Any) -> int:
    """The length of a buffer's arrays, which is more than its ``buffer_size`` once someone has lowered that."""
    arrays = [old.actions, old.rewards, old.dones, old.timeouts]
    for held in [old.observations] if old.optimize_memory_usage else [old.observations, old.next_observations]:
        keyed = flatten(held)
        if {key: (it.shape[2:], it.dtype) for key, it in keyed.items()} != observation_items(old.observation_space):
            raise ValueError(f"cannot compress a buffer whose observations do not fit {old.observation_space}")
        arrays += keyed.values()
    rows, shapes = len(old.rewards), {tuple(array.shape[:2]) for array in arrays}
    resized = rows != old.buffer_size
    if shapes != {(rows, old.n_envs)} or rows < old.buffer_size or (resized and old.optimize_memory_usage):
        raise ValueError(
            f"cannot compress a buffer with buffer_size={old.buffer_size} and n_envs={old.n_envs}, "
            f"whose arrays have (rows, envs) of {sorted(shapes)}"
        )
    return rows


def _carry_over(old: Any, new: Any, rows: int) -> None:
    def row(arrays: Any, position: int) -> Any:
        return {key: array[position] for key, array in arrays.items()} if isinstance(arrays, dict) else arrays[position]

    sources = np.arange(rows)
    if old.optimize_memory_usage and old.full:
        # The oldest row has lost its obs to the newest next_obs. Its neighbour stands in until the next add.
        sources[old.pos] = (old.pos + 1) % rows
    filled = old.size() if rows == old.buffer_size else rows
    for position in np.roll(np.arange(filled), -old.pos).tolist():
        source = int(sources[position])
        if old.optimize_memory_usage:
            following = old.observations[(source + 1) % rows]
        else:
            following = row(old.next_observations, source)
        new._fields.write(position, new._keyed(row(old.observations, source), "obs"), new._keyed(following, "next_obs"))
    for name in new._arrays:
        setattr(new, name, getattr(old, name)[sources])
    if isinstance(old, HerReplayBuffer):
        new.infos, new._current_ep_start = old.infos.copy(), old._current_ep_start.copy()
        if new.n_sampled_goal == old.n_sampled_goal:  # SB3 samples by the ratio, which a user may have set
            new.her_ratio = old.her_ratio
    new.buffer_size, new.pos, new.full = old.buffer_size, old.pos, old.full
    if isinstance(old, PRIORITIZED) and isinstance(new, PRIORITIZED):
        new._take_priorities(old._follow_tree().state() | {"alpha": new.alpha})
    added = old._added_attributes() if isinstance(old, CompressedBuffer) else vars(old)
    vars(new).update({name: value for name, value in added.items() if not hasattr(new, name)})  # a user's own
