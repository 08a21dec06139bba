"""Hindsight experience replay (HER)."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY

from sb3buf.buffers.priorities import exponent
from sb3buf.buffers.sb3.common import checked
from sb3buf.buffers.sb3.infos import decode_info, encode_info
from sb3buf.buffers.sb3.inner import Nest, Rewind, Samples, is_normalized
from sb3buf.buffers.sb3.replay import CompressedDictReplayBuffer, Infos, InnerReplay
from sb3buf.gpu import batches
from sb3buf.io.states import State, for_pickle, stamp
from sb3buf.storage.atomic import atomically, atomically_from_start, between_calls
from sb3buf.storage.inputs import check_count, fit_quantities

_GOALS = "achieved_goal", "desired_goal"


class InnerHer(InnerReplay, HerReplayBuffer):
    """The inner layer. It runs SB3's own code, which keeps track of episodes and relabels goals."""

    def add(
        self, obs: Nest, next_obs: Nest, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: Infos
    ) -> None:
        """Add one transition of every env, or raise and change nothing."""
        with self._fields.lock:
            storage = self._refresh_storage()
            lock = self._fields.unheld_lock()
            if lock:  # rare: take one more lock, and start again
                with lock:
                    return InnerHer.add(self, obs, next_obs, action, reward, done, infos)

            # 1. Check. HER indexes done and infos by env, so one for all will not do.
            done = self._per_env(done, "done", 1).ravel()
            if self.copy_info_dict and (not hasattr(infos, "__len__") or len(infos) != self.n_envs):
                raise ValueError(f"infos must be a list of {self.n_envs} dicts, one for each env, not {infos!r:.80}")
            obs, next_obs, action, reward, done = self._conform(storage, None, obs, next_obs, action, reward, done)
            self._time_limits(infos)

            # 2. Prepare.
            action = fit_quantities(action, self.actions.dtype, "action")
            reward = fit_quantities(reward, self.rewards.dtype, "reward")
            obs, next_obs = storage.prepare(obs, next_obs)

            # 3. Commit, by SB3's own add. That assigns the prepared frames as it would arrays.
            def commit() -> None:
                self.timeouts[self.pos] = 0.0  # SB3 leaves it as it was where it does not handle time limits
                HerReplayBuffer.add(self, obs, next_obs, action, reward, done, infos)

            atomically_from_start(commit, self._bookmark_episodes)

    def truncate_last_trajectory(self) -> None:
        with self._fields.lock:
            atomically_from_start(super().truncate_last_trajectory, self._bookmark_episodes)

    def reset(self) -> None:
        def forget_episodes() -> None:
            # SB3 would go on drawing the earlier episodes, and would begin the next one where the last began.
            self.ep_length[:] = 0
            self._current_ep_start[:] = 0
            HerReplayBuffer.reset(self)

        with self._fields.lock:
            atomically(forget_episodes)

    def _bookmark_episodes(self) -> Rewind:
        """A call that puts back all that SB3's ``add`` both reads and changes, after which that may be repeated."""
        rewind_position = self._bookmark()
        row = slice(self.pos, self.pos + 1)
        starts = self.ep_start[row].copy()
        lengths = self.ep_length[row].copy()
        current_starts = self._current_ep_start.copy()

        def rewind() -> None:
            rewind_position()
            self.ep_start[row] = starts
            self.ep_length[row] = lengths
            self._current_ep_start[:] = current_starts

        return rewind

    def _get_real_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> Samples:
        """The transitions that keep their goals, which are those of any replay buffer."""
        with self._fields.lock:
            return self._gather(batch_indices * self.rewards.shape[1] + env_indices, env)

    def _get_virtual_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> Samples:
        """The transitions that SB3 relabels. With ``decode_on="gpu"``, it gathers only what the host must see."""
        sample = partial(super()._get_virtual_samples, batch_indices, env_indices, env)
        # A subclass's own way of choosing goals might read any key.
        has_own_goals = type(self)._sample_goals is not HerReplayBuffer._sample_goals  # noqa: SLF001
        fields = self._fields
        with fields.lock:
            if has_own_goals or not self._decodes_on_device(env):
                return self._sb3_batch(sample)

            self._refresh_storage()
            keys = [key for key in fields.stores if key not in _GOALS and not is_normalized(key, env)]
            batch = self._sb3_batch_without(keys, (fields.rows, fields.envs), sample)
            slots = batch_indices * fields.envs + env_indices
            (obs, next_obs), _ = batches.gather(fields, (slots, slots), th.device(self.device), keys=keys)
        batch.observations.update(obs)
        batch.next_observations.update(next_obs)
        return batch


def check_one_step(buffer: HerReplayBuffer, n_steps: int) -> None:
    if n_steps != 1:
        raise ValueError(f"a HER buffer has no n-step returns, so n_steps must be 1, not {n_steps}")


def _check_ratio(ratio: float, name: str) -> None:
    if exponent(ratio, name) > 1:
        raise ValueError(f"{name} is a share of each batch, so it cannot be {ratio}")


class CompressedHerReplayBuffer(CompressedDictReplayBuffer, InnerHer):
    """SB3's ``HerReplayBuffer``, for hindsight experience replay, with each frame stored once.

    It is saved without its env, which ``load_replay_buffer`` gives it again. After :func:`load`, call ``set_env``.

    :param options: the compression arguments of docs/arguments.md, as :class:`CompressedReplayBuffer` lists them.
    """

    _kind = "CompressedHerReplayBuffer"
    _arrays = "actions", "rewards", "dones", "timeouts", "ep_start", "ep_length"
    model_settings = ()

    n_steps: int = checked(check_count, check_one_step)
    her_ratio: float = checked(_check_ratio)
    _n_sampled_goal: int
    _goal_selection_strategy: GoalSelectionStrategy

    # SB3 sets these without annotating them, and an attribute that no class annotates counts as a user's.
    copy_info_dict: bool
    infos: np.ndarray
    ep_start: np.ndarray
    ep_length: np.ndarray
    _current_ep_start: np.ndarray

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
        **options: Any,
    ) -> None:
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            gamma=1.0,  # it is not used, but the state holds it
            env=env,
            n_sampled_goal=n_sampled_goal,
            goal_selection_strategy=goal_selection_strategy,
            copy_info_dict=copy_info_dict,
            **options,
        )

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

    def copy_rows(self, source: Any, rows: np.ndarray) -> None:
        super().copy_rows(source, rows)
        self.infos[: len(rows)] = source.infos[rows]
        if self.n_sampled_goal == source.n_sampled_goal:  # SB3 samples by the ratio, which a user may have set
            self.her_ratio = source.her_ratio

    @between_calls
    def _state(self, pickling: bool = False) -> State:
        with self._fields.lock:
            state = super()._state()
            state["current_ep_start"] = self._current_ep_start.copy()
            infos = self.infos.flatten()  # a copy, so that other threads can add while it is encoded
        state["n_sampled_goal"] = int(self.n_sampled_goal)
        state["her_ratio"] = float(self.her_ratio)
        state["goal_selection_strategy"] = self.goal_selection_strategy.name
        if not self.copy_info_dict:
            state["infos"] = None
        elif pickling:  # a pickle can hold any info as it is
            state["infos"] = [["any", info] for info in infos]
        else:
            state["infos"] = [encode_info(info) for info in infos]
        return state

    def __getstate__(self) -> State:
        return for_pickle(stamp(self._kind, **self._state(pickling=True), attributes=self.added_attributes()))

    def _restore(self, state: State) -> None:
        self.env = None
        self.n_sampled_goal = state["n_sampled_goal"]
        self.her_ratio = float(state["her_ratio"])
        self.goal_selection_strategy = state["goal_selection_strategy"]
        self._current_ep_start = np.array(state["current_ep_start"])
        self.copy_info_dict = state["infos"] is not None
        if self.copy_info_dict:
            infos = [decode_info(info) for info in state["infos"]]
        else:
            infos = [{} for _ in range(state["rewards"].size)]
        self.infos = np.fromiter(infos, object).reshape(state["rewards"].shape)
        super()._restore(state | {"n_steps": 1})  # earlier releases stored whatever was assigned, and never used it

    def _check_loadable(self) -> None:
        super()._check_loadable()
        starts = self._current_ep_start
        if starts.shape != self.rewards.shape[1:] or starts.dtype.kind not in "iu":
            raise ValueError(f"the episode starts should be an integer for each env, not {starts.dtype} {starts.shape}")
        if not self.ep_start.shape == self.ep_length.shape == self.rewards.shape:
            raise ValueError(f"ep_start and ep_length must have the shape of the rewards, {self.rewards.shape}")
        for array in (starts, self.ep_start, self.ep_length):
            if not 0 <= array.min() <= array.max() <= len(self.rewards):
                raise ValueError("an episode lies outside the buffer")
        if self.copy_info_dict and self.infos.size != self.rewards.size:
            raise ValueError(f"there are {self.infos.size} infos for {self.rewards.size} transitions")
