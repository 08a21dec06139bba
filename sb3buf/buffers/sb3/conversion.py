"""Making the compressed buffer that takes another buffer's place."""

from collections.abc import Collection
from contextlib import nullcontext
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
from sb3buf.codecs.options import ATTRIBUTE_OPTIONS, CODEC_OPTIONS, OPTIONS
from sb3buf.storage.inputs import check_count

STOCK_REPLAY = (stock.ReplayBuffer, stock.DictReplayBuffer, stock.NStepReplayBuffer, HerReplayBuffer)
PRIORITIZED = (CompressedPrioritizedReplayBuffer, CompressedPrioritizedDictReplayBuffer)
OUR_REPLAY = (CompressedReplayBuffer, CompressedDictReplayBuffer, CompressedHerReplayBuffer, *PRIORITIZED)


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
    return options | ({"directory": buffer._store_budget.directory} if buffer._store_budget.directory else {})


def split_options(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The compression arguments, and the others."""
    options = {name: value for name, value in kwargs.items() if name in OPTIONS}
    others = {name: value for name, value in kwargs.items() if name not in OPTIONS}
    return options, others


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
    name = "Compressed" + type(old).__name__.removeprefix("Compressed").replace("Dict", "")
    buffer_class = getattr(rollout, name, None) or getattr(import_module("sb3buf.buffers.sb3.contrib"), name)
    return buffer_class(
        steps, old.observation_space, old.action_space, *recurrent,
        device=old.device, gae_lambda=old.gae_lambda, gamma=old.gamma, n_envs=old.n_envs, **options,
    )  # fmt: skip


def replay_class(old_class: type, arguments: Collection[str] = ()) -> type:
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


def replay_like(old: Any, kwargs: dict[str, Any], buffer_size: int | None = None) -> Any:
    """A buffer that is built with ``kwargs``, and holds what ``old`` holds; in another size, the newest that fit."""
    buffer_class, rows = replay_class(type(old), kwargs), _rows(old)
    if buffer_size is not None:
        check_count(buffer_size, "buffer_size")
    size = buffer_size or rows * old.n_envs
    env = {"env": old.env} if isinstance(old, HerReplayBuffer) else {}
    spaces = old.observation_space, old.action_space
    if isinstance(old, CompressedBuffer):
        old._store_budget.verify_frames()
    new = buffer_class(size, *spaces, device=old.device, n_envs=old.n_envs, **env, **kwargs)
    with old._fields.lock if isinstance(old, CompressedBuffer) else nullcontext():
        if buffer_size is None:
            _carry_over(old, new, rows)
        else:
            _carry_newest(old, new)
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
    """Put each transition in the row that it had."""
    sources = np.arange(rows)
    if old.optimize_memory_usage and old.full:
        # The oldest row has lost its obs to the newest next_obs. Its neighbour stands in until the next add.
        sources[old.pos] = (old.pos + 1) % rows
    filled = old.size() if rows == old.buffer_size else rows
    new.buffer_size, new.pos, new.full = old.buffer_size, old.pos, old.full
    _copy_rows(old, new, sources, np.roll(np.arange(filled), -old.pos))
    if isinstance(old, HerReplayBuffer):
        new._current_ep_start = old._current_ep_start.copy()


def _carry_newest(old: Any, new: Any) -> None:
    """Put as many of the newest transitions as fit in the first rows, the oldest first."""
    held = np.roll(np.arange(old.size()), -old.pos)[int(old.optimize_memory_usage and old.full) :]
    sources = held[-new.buffer_size :]
    count = len(sources)
    new.pos, new.full = count % new.buffer_size, count == new.buffer_size
    _copy_rows(old, new, sources, np.arange(count))
    if isinstance(old, HerReplayBuffer):
        # As when SB3 overwrites it, an episode that has lost its start is no longer drawn from.
        starts = np.arange(count)[:, None] - (sources[:, None] - old.ep_start[sources]) % old.buffer_size
        new.ep_start[:count] = np.maximum(starts, 0)
        new.ep_length[:count] *= starts >= 0
        running = (old.pos - old._current_ep_start) % old.buffer_size
        new._current_ep_start = (count - np.minimum(running, count)) % new.buffer_size


def _copy_rows(old: Any, new: Any, sources: np.ndarray, order: np.ndarray) -> None:
    """Give the first rows of ``new`` the ``sources`` rows of ``old``. Frames are shared best in time ``order``."""

    def row(arrays: Any, position: int) -> Any:
        return {key: array[position] for key, array in arrays.items()} if isinstance(arrays, dict) else arrays[position]

    for position in order.tolist():
        source = int(sources[position])
        if old.optimize_memory_usage:
            following = old.observations[(source + 1) % old.buffer_size]
        else:
            following = row(old.next_observations, source)
        rows = new._keyed(row(old.observations, source), "obs"), new._keyed(following, "next_obs")
        with new._fields.lock:
            new._fields.commit(position, new._fields.prepare(*rows))
    for name in new._arrays:
        array = getattr(old, name)
        setattr(new, name, np.zeros((new._fields.rows, *array.shape[1:]), array.dtype))
        getattr(new, name)[: len(sources)] = array[sources]
    if isinstance(old, HerReplayBuffer):
        new.infos[: len(sources)] = old.infos[sources]
        if new.n_sampled_goal == old.n_sampled_goal:  # SB3 samples by the ratio, which a user may have set
            new.her_ratio = old.her_ratio
    if isinstance(old, PRIORITIZED) and isinstance(new, PRIORITIZED):
        state = old._follow_tree().state()
        priorities = state["priorities"].reshape(-1, old.n_envs)[sources[: new.size()]].ravel()
        new._take_priorities(state | {"priorities": priorities, "alpha": new.alpha})
    added = old._added_attributes() if isinstance(old, CompressedBuffer) else vars(old)
    vars(new).update({name: value for name, value in added.items() if not hasattr(new, name)})  # a user's own
