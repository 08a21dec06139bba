"""Hindsight experience replay."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY

from sb3buf.buffers.decode_on import DecodeOn
from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.sb3 import delivery
from sb3buf.buffers.sb3.replay import CompressedDictReplayBuffer, InnerReplay
from sb3buf.buffers.sb3.settings import checked
from sb3buf.codecs.options import Dtypes, Method, resolve_keys
from sb3buf.io.states import for_pickle, stamp, stored_dtype
from sb3buf.storage import FormatError
from sb3buf.storage.atomic import between_calls, finish_from_start
from sb3buf.storage.budget import Directory
from sb3buf.storage.inputs import check_count


class _InnerHer(InnerReplay, HerReplayBuffer):
    """Runs SB3's code on compressed arrays, which keeps track of episodes and relabels goals."""

    def truncate_last_trajectory(self) -> None:
        with self._fields.lock:
            finish_from_start(super().truncate_last_trajectory, self._bookmark)

    def _commit_reset(self, reset: Callable[[], None]) -> None:
        """SB3 would go on drawing the earlier episodes, and would begin the next one where the last began."""
        self.ep_length[:] = 0
        self._current_ep_start[:] = 0
        super()._commit_reset(reset)

    def _get_real_samples(self, batch_indices: np.ndarray, env_indices: np.ndarray, env: Any = None) -> Any:
        with self._fields.lock:
            return delivery.her_batch(self, super()._get_real_samples, batch_indices, env_indices, env)

    def _get_virtual_samples(self, batch_indices: np.ndarray, env_indices: np.ndarray, env: Any = None) -> Any:
        with self._fields.lock:
            return delivery.her_batch(self, super()._get_virtual_samples, batch_indices, env_indices, env)

    def _bookmark(self) -> Callable[[], None]:
        rewind_ring, row = super()._bookmark(), slice(self.pos, self.pos + 1)
        episodes = self.ep_start[row].copy(), self.ep_length[row].copy(), self._current_ep_start.copy()

        def rewind() -> None:
            rewind_ring()
            self.ep_start[row], self.ep_length[row], self._current_ep_start[:] = episodes

        return rewind


def check_one_step(buffer: HerReplayBuffer, n_steps: int) -> None:
    if n_steps != 1:
        raise ValueError(f"a HER buffer has no n-step returns, so n_steps must be 1, not {n_steps}")


def _check_share(share: float, name: str) -> None:
    if exponent(share, name) > 1:
        raise ValueError(f"{name} is a share of each batch, so it cannot be {share}")


class CompressedHerReplayBuffer(CompressedDictReplayBuffer, _InnerHer):
    """SB3's ``HerReplayBuffer``, for hindsight experience replay, with each frame stored once.

    It takes SB3's arguments, and those of :class:`CompressedReplayBuffer` except ``n_steps`` and ``gamma``.

    It is saved without its env, which ``load_replay_buffer`` gives it again. After :func:`load`, call ``set_env``.
    """

    _kind = "CompressedHerReplayBuffer"
    _arrays = (*CompressedDictReplayBuffer._arrays, "ep_start", "ep_length")
    _own_attributes = (
        *CompressedDictReplayBuffer._own_attributes, *_arrays, "_current_ep_start", "env", "infos", "copy_info_dict",
        "_n_sampled_goal", "her_ratio", "_goal_selection_strategy",
    )  # fmt: skip
    _model_settings = ()

    n_steps: int = checked(check_count, check_one_step)
    her_ratio: float = checked(_check_share)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        normalize_images: bool = False,
        output_dtype: Literal["raw", "float"] = "raw",
        compression_method: Method = "auto",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        dtypes: Dtypes = None,
        auto_slice: bool = False,
        max_bytes: int | None = None,
        decode_on: DecodeOn = "cpu",
        directory: Directory = None,
    ) -> None:
        options = resolve_keys(compression_method, compression_kwargs, dtypes, auto_slice, decompression_kwargs)
        self._set_up(
            self._make_fields(buffer_size, observation_space, action_space, n_envs, options, max_bytes),
            observation_space, action_space, device, 1, 1.0, normalize_images, output_dtype, handle_timeout_termination,
            env=env, n_sampled_goal=n_sampled_goal, goal_selection_strategy=goal_selection_strategy,
            copy_info_dict=copy_info_dict,
        )  # fmt: skip
        self.decode_on = decode_on
        self._store_budget.use_directory(directory)

    @property
    def n_sampled_goal(self) -> int:
        """Relabelled transitions for each real one. Assigning to it sets ``her_ratio``, by which batches are drawn."""
        return self._n_sampled_goal

    @n_sampled_goal.setter
    def n_sampled_goal(self, count: int) -> None:
        self.her_ratio = 1 - 1.0 / (exponent(count, "n_sampled_goal") + 1)
        self._n_sampled_goal = count

    @property
    def goal_selection_strategy(self) -> GoalSelectionStrategy:
        """Which steps of an episode give the new goals. It can be assigned by name."""
        return self._goal_selection_strategy

    @goal_selection_strategy.setter
    def goal_selection_strategy(self, strategy: GoalSelectionStrategy | str) -> None:
        if isinstance(strategy, str):
            strategy = KEY_TO_GOAL_STRATEGY.get(strategy.lower(), strategy)
        if not isinstance(strategy, GoalSelectionStrategy):
            raise ValueError(f"goal_selection_strategy must be one of {list(KEY_TO_GOAL_STRATEGY)}, not {strategy!r}")
        self._goal_selection_strategy = strategy

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Any]
    ) -> None:
        done = self._per_env(done, "done", 1).reshape(-1)  # HER indexes these by env
        if self.copy_info_dict and (not hasattr(infos, "__len__") or len(infos) != self.n_envs):
            raise ValueError(f"infos must be a list of {self.n_envs} dicts, one for each env, not {infos!r:.80}")
        super().add(obs, next_obs, action, reward, done, infos)

    @between_calls
    def _state(self, pickling: bool = False) -> dict[str, Any]:
        with self._fields.lock:
            infos = self.infos.reshape(-1).tolist() if self.copy_info_dict else None
            state = {**super()._state(), "current_ep_start": self._current_ep_start.copy()}
        state |= {
            "n_sampled_goal": int(self.n_sampled_goal),
            "her_ratio": float(self.her_ratio),
            "goal_selection_strategy": self.goal_selection_strategy.name,
            "infos": infos and [["any", info] if pickling else _encode(info) for info in infos],
        }
        _check_episodes(state, ValueError)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return for_pickle(stamp(self._kind, **self._state(pickling=True), attributes=self._added_attributes()))

    def _restore(self, state: dict[str, Any], **parents: Any) -> None:
        her = {name: state[name] for name in ("n_sampled_goal", "goal_selection_strategy")}
        state = state | {"n_steps": 1}  # earlier releases stored whatever was assigned, and never used it
        super()._restore(state, env=None, copy_info_dict=state["infos"] is not None, **her)
        _check_episodes(state, FormatError)
        self.her_ratio, self._current_ep_start = float(state["her_ratio"]), np.array(state["current_ep_start"])
        if state["infos"] is not None:
            self.infos.reshape(-1)[:] = [_decode(info) for info in state["infos"]]


def _check_episodes(state: dict[str, Any], error: type[ValueError]) -> None:
    """Checked on the way out as well, so whatever saves also loads."""
    (rows, envs), starts = state["rewards"].shape, state["current_ep_start"]
    if starts.shape != (envs,) or starts.dtype.kind not in "iu":
        raise error(f"the episode starts should be {envs} integers, not {starts.dtype} {starts.shape}")
    if not all(0 <= it.min() <= it.max() <= rows for it in (starts, state["ep_start"], state["ep_length"])):
        raise error("an episode lies outside the buffer")
    if state["infos"] is not None and len(state["infos"]) != rows * envs:
        raise error(f"there are {len(state['infos'])} infos for {rows * envs} transitions")


def _encode(value: Any) -> Any:
    """An info as JSON that keeps its types: scalars as they are, anything else as [tag, ...]."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        native = value.astype(value.dtype.newbyteorder("="))
        return ["array", value.dtype.name, shape, base64.b64encode(native.tobytes()).decode()]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return ["dict", *(_encode(part) for pair in value.items() for part in pair)]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(_encode, value)]
    raise TypeError(f"an info holds a {type(value).__name__}, which only a pickle (save_replay_buffer) can store")


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if tag == "any":
        return parts[0]
    if tag == "array":
        array = np.frombuffer(base64.b64decode(parts[2]), stored_dtype(parts[0])).copy()
        return array[0] if parts[1] is None else array.reshape(parts[1])
    items = list(map(_decode, parts))
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    return {"list": list, "tuple": tuple}[tag](items)
