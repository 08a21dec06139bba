"""Making the compressed buffer that takes another buffer's place.

*Options* are the compression arguments of docs/arguments.md. A replay buffer has other arguments too, which decide what
it records and samples.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.sb3.common import CompressedBuffer, is_library_class
from sb3buf.buffers.sb3.her import CompressedHerReplayBuffer
from sb3buf.buffers.sb3.inner import by_key
from sb3buf.buffers.sb3.prioritized import CompressedPrioritizedDictReplayBuffer, CompressedPrioritizedReplayBuffer
from sb3buf.buffers.sb3.replay import CompressedDictReplayBuffer, CompressedReplayBuffer
from sb3buf.buffers.sb3.rollout import CompressedRolloutBuffer
from sb3buf.buffers.spaces import observation_items
from sb3buf.codecs.options import ATTRIBUTE_OPTIONS, CODEC_OPTIONS, Arguments
from sb3buf.storage.inputs import check_count

OUR_REPLAY = (
    CompressedReplayBuffer,
    CompressedDictReplayBuffer,
    CompressedHerReplayBuffer,
    CompressedPrioritizedReplayBuffer,
    CompressedPrioritizedDictReplayBuffer,
)
REPLACEABLE = ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, HerReplayBuffer, *OUR_REPLAY


def options_of(buffer: object) -> Arguments:
    """The options that would build a buffer again, as JSON. One of SB3's has none."""
    if not isinstance(buffer, CompressedBuffer):
        return {}
    options = buffer.codec_arguments()
    for name in ATTRIBUTE_OPTIONS:
        if hasattr(buffer, name):
            options[name] = getattr(buffer, name)
    if buffer.store_budget.directory:
        options["directory"] = buffer.store_budget.directory
    return options


def overridden(earlier: Arguments, options: Arguments) -> Arguments:
    """``options`` over ``earlier``. Those of the codec go together, as one codec's would not fit another."""
    if options.keys() & (CODEC_OPTIONS - {"decompression_kwargs"}):
        earlier = {name: value for name, value in earlier.items() if name not in CODEC_OPTIONS}
    return earlier | options


def _refusal(buffer_class: type) -> TypeError:
    return TypeError(
        f"sb3buf does not replace a {buffer_class.__name__}, whose own behaviour would be lost. "
        "Derive that class from the matching sb3buf buffer, and give it to the algorithm as its buffer class."
    )


def rollout_like(old: RolloutBuffer, steps: int, options: Arguments) -> RolloutBuffer:
    """An empty compressed buffer of ``steps`` that is otherwise like ``old``."""
    if not is_library_class(type(old)):
        raise _refusal(type(old))
    kwargs = {name: getattr(old, name) for name in ("device", "gae_lambda", "gamma", "n_envs")}
    buffer_class: type = CompressedRolloutBuffer
    if hasattr(old, "hidden_state_shape"):
        from sb3buf.buffers.sb3.contrib import CompressedRecurrentRolloutBuffer as buffer_class  # needs an extra

        kwargs["hidden_state_shape"] = steps, *old.hidden_state_shape[1:]
    elif "Maskable" in type(old).__name__:
        from sb3buf.buffers.sb3.contrib import CompressedMaskableRolloutBuffer as buffer_class
    return buffer_class(steps, old.observation_space, old.action_space, **kwargs, **options)


def replay_class(old_class: type, arguments: Collection[str]) -> type:
    """The class that takes the place of ``old_class``. It has priorities if ``alpha`` is among its arguments."""
    if old_class not in REPLACEABLE:
        raise _refusal(old_class)
    if issubclass(old_class, HerReplayBuffer):
        return CompressedHerReplayBuffer
    if "alpha" in arguments:
        return CompressedPrioritizedReplayBuffer
    return CompressedReplayBuffer


def replay_arguments(buffer: Any) -> Arguments:
    """The arguments, other than options, that decide what a replay buffer records and samples."""
    kwargs = {"handle_timeout_termination": buffer.handle_timeout_termination}
    if isinstance(buffer, HerReplayBuffer):
        kwargs["n_sampled_goal"] = buffer.n_sampled_goal
        kwargs["copy_info_dict"] = buffer.copy_info_dict
        kwargs["goal_selection_strategy"] = buffer.goal_selection_strategy.name.lower()
    elif getattr(buffer, "n_steps", 1) > 1:
        kwargs["n_steps"] = buffer.n_steps
        kwargs["gamma"] = buffer.gamma
    if isinstance(buffer, CompressedPrioritizedReplayBuffer):
        kwargs["alpha"] = buffer.alpha
    return kwargs


def replay_like(old: ReplayBuffer, kwargs: Arguments, buffer_size: int | None = None) -> CompressedReplayBuffer:
    """A buffer that is built with ``kwargs``, and holds what ``old`` holds; in another size, the newest that fit."""
    buffer_class = replay_class(type(old), kwargs)
    _check_arrays(old)
    if buffer_size is None:
        size = old.rewards.size
        copy = _copy_in_place
    else:
        check_count(buffer_size, "buffer_size")
        size = buffer_size
        copy = _copy_newest
    if isinstance(old, HerReplayBuffer):
        kwargs = kwargs | {"env": old.env}
    new = buffer_class(size, old.observation_space, old.action_space, device=old.device, n_envs=old.n_envs, **kwargs)

    if isinstance(old, CompressedBuffer):
        old.store_budget.verify_frames()
        with old.store_budget.lock:
            copy(old, new)
        added = old.added_attributes()
    else:
        copy(old, new)
        added = vars(old)
    for name, value in added.items():
        if not hasattr(new, name):  # it is a user's own
            vars(new)[name] = value
    return new


def _check_arrays(old: ReplayBuffer) -> None:
    """Refuse a buffer whose arrays do not fit its space and size. Someone may have lowered that size, though."""
    # With optimize_memory_usage, SB3 has no array of next observations.
    for column in (old.observations, getattr(old, "next_observations", old.observations)):
        items = {key: (array.shape[2:], array.dtype) for key, array in by_key(column).items()}
        if items != observation_items(old.observation_space):
            raise ValueError(f"cannot compress a buffer whose observations do not fit {old.observation_space}")

    rows, envs = old.rewards.shape
    if envs != old.n_envs or rows < old.buffer_size or (rows > old.buffer_size and old.optimize_memory_usage):
        raise ValueError(
            f"cannot compress a buffer with buffer_size={old.buffer_size} and n_envs={old.n_envs}, "
            f"whose arrays have {rows} rows of {envs} envs"
        )


def _copy_in_place(old: ReplayBuffer, new: Any) -> None:
    """Put each transition in the row that it had."""
    rows = np.arange(old.size())
    if old.buffer_size < len(old.rewards):  # its size was lowered, and the later rows may hold transitions too
        rows = np.arange(len(old.rewards))
    if old.optimize_memory_usage and old.full:
        # The oldest row has lost its obs to the newest next_obs. Its neighbour stands in until the next add.
        rows[old.pos] = (old.pos + 1) % len(rows)
    new.buffer_size = old.buffer_size
    new.pos = old.pos
    new.full = old.full
    new.copy_rows(old, rows)
    if isinstance(old, HerReplayBuffer):
        new._current_ep_start = old._current_ep_start.copy()  # noqa: SLF001


def _copy_newest(old: ReplayBuffer, new: Any) -> None:
    """Put as many of the newest transitions as fit in the first rows, the oldest first."""
    rows = np.roll(np.arange(old.size()), -old.pos)
    if old.optimize_memory_usage and old.full:
        rows = rows[1:]  # the oldest row has lost its obs
    rows = rows[-new.buffer_size :]
    count = len(rows)
    new.pos = count % new.buffer_size
    new.full = count == new.buffer_size
    new.copy_rows(old, rows)
    if isinstance(old, HerReplayBuffer):
        # As when SB3 overwrites it, an episode that has lost its start is no longer drawn from.
        steps_into_episode = (rows[:, None] - old.ep_start[rows]) % old.buffer_size
        starts = np.arange(count)[:, None] - steps_into_episode
        new.ep_start[:count] = np.maximum(starts, 0)
        new.ep_length[:count][starts < 0] = 0
        running = (old.pos - old._current_ep_start) % old.buffer_size  # noqa: SLF001
        new._current_ep_start = np.maximum(count - running, 0) % new.buffer_size  # noqa: SLF001
