"""What a model does for its compressed buffer, in whichever of the three ways it got one.

- The two share some settings, such as ``gamma``. A new buffer gets the model's (``_settle_settings``), and from then on
  assigning to either assigns to both (``__setattr__`` and ``_take_setting``).
- Before the model lets go of a buffer, or is saved, it notes how to build that buffer again (``_note_buffer``).
- Before each rollout and update, it refuses a buffer that would teach it something wrong (``check_buffer``). Loading
  refuses none, so that whatever was saved opens.
"""

import io
import warnings
import weakref
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer, DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.sb3 import checkpoints
from sb3buf.buffers.sb3.common import CompressedBuffer, is_library_class
from sb3buf.buffers.sb3.conversion import (
    options_of,
    overridden,
    replay_arguments,
    replay_class,
    replay_like,
    rollout_like,
)
from sb3buf.buffers.sb3.her import CompressedHerReplayBuffer, check_one_step
from sb3buf.buffers.sb3.inner import is_normalized
from sb3buf.buffers.sb3.prioritized import CompressedPrioritizedReplayBuffer
from sb3buf.buffers.sb3.replay import DEFAULT_GAMMA, CompressedReplayBuffer
from sb3buf.buffers.sb3.rollout import CompressedRollout
from sb3buf.codecs.options import OPTIONS, Arguments, split_options
from sb3buf.io.paths import is_path
from sb3buf.storage.inputs import check_count

Buffer = Any  # whatever a model holds as its buffer: ours, SB3's, a user's, or None
StockChoice = tuple[type | None, Arguments]  # a buffer class of SB3's, or None for its default; and that class's kwargs

_DEFAULT_RETURNS = {"n_steps": 1, "gamma": DEFAULT_GAMMA}  # of SB3's off-policy algorithms
_SAVED_ELSEWHERE = OPTIONS | {"n_steps", "gamma", "alpha"}  # than in a model's replay_buffer_kwargs
_PATIENCE = 10  # batches that may be drawn before any priority is updated, as a prefetching loader does
# The replay buffers that a model has let go of since a rollout began with them, by their ids.
_REPLACED: weakref.WeakValueDictionary[int, BaseBuffer] = weakref.WeakValueDictionary()


class BufferModel(BaseAlgorithm):
    """What on-policy and off-policy models share.

    Each of the two kinds also has these methods:

    - ``compress_buffer`` puts a compressed buffer in the place of the present one.
    - ``_settle_settings`` makes one set of the settings that the model and a new buffer come with.
    - ``_stock_choice`` says how SB3 alone would build the equal of our buffer.
    """

    _buffer_name: ClassVar[str]  # SB3 names the buffer's class and kwargs after it, with ``_class`` and ``_kwargs``
    _shared_settings: ClassVar[tuple[str, ...]]
    _settle_settings: Callable[[Buffer], None]
    _stock_choice: Callable[[], StockChoice]

    _compression: Arguments = {}  # noqa: RUF012  # the options, saved as JSON, which plain SB3 carries along unread
    _disputes: Arguments = {}  # noqa: RUF012  # settings that the buffer was given, and the model contradicts
    _is_adopted = False  # whether its class was SB3's own, whose ``load`` will then open it

    @property
    def _held_buffer(self) -> Buffer:
        return vars(self).get(self._buffer_name)

    def note_adoption(self) -> None:
        """Go on as a compressed model, having been built as one of SB3's.

        :meta private:
        """
        self._is_adopted = True
        self._settle_settings(self._held_buffer)

    # The settings that the model shares with its buffer

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self._buffer_name:
            self._note_buffer()
            self._settle_settings(value)
        elif name in self._shared_settings:
            buffer = self._held_buffer
            if name in self._shared_with(buffer):
                self._give_settings(buffer)
                setattr(buffer, name, value)  # first, for the buffer checks it
            self._disputes = _without(self._disputes, [name])
        super().__setattr__(name, value)

    def __setstate__(self, state: Arguments) -> None:
        vars(self).update(state)
        self._settle_settings(self._held_buffer)

    def _shared_with(self, buffer: Buffer) -> list[str]:
        return [name for name in self._shared_settings if name in getattr(buffer, "model_settings", ())]

    def _give_settings(self, buffer: Buffer) -> None:
        """Give a buffer the model's settings. Of several models that have it, it follows the one that used it last."""
        for name in self._shared_with(buffer):
            buffer.announce_to(self._take_setting)
            value = getattr(self, name)
            if getattr(buffer, name) is not value:
                setattr(buffer, name, value)

    def _take_setting(self, buffer: Buffer, name: str) -> None:
        """Take over a setting that has been assigned to the buffer."""
        value = getattr(buffer, name)
        if buffer is self._held_buffer and name in self._shared_with(buffer) and getattr(self, name) != value:
            object.__setattr__(self, name, value)  # our own __setattr__ would pass it back

    # How to build the buffer again

    def _note_buffer(self) -> None:
        """Note the present buffer's arguments, unless a class of the user's has a say in them."""
        buffer = self._held_buffer
        if isinstance(buffer, CompressedBuffer) and is_library_class(type(buffer)) and not self._has_own_class():
            self._note_arguments(buffer)

    def _note_arguments(self, buffer: Buffer) -> None:
        """Copy a buffer's class and options to where SB3 saves them, and where the next buffer finds them."""
        self._gather_options()
        setattr(self, f"{self._buffer_name}_class", type(buffer))
        self._compression = options_of(buffer)

    def _has_own_class(self) -> bool:
        """Whether the user has named a buffer class of their own, which may take other arguments than ours."""
        chosen = getattr(self, f"{self._buffer_name}_class")
        return chosen is not None and not is_library_class(chosen)

    def _gather_options(self) -> None:
        """Move all options to ``_compression``: from the buffer's kwargs, where SB3 refuses them, and from ``load``."""
        kwargs_name = f"{self._buffer_name}_kwargs"
        options, others = split_options(getattr(self, kwargs_name))
        setattr(self, kwargs_name, others)
        self._compression = overridden(self._compression, options)
        self._compression = overridden(self._compression, vars(self).pop("_overrides", {}))

    # Learning

    def check_buffer(self, buffer: Buffer) -> None:
        """Refuse a buffer from which the model would learn something wrong.

        :meta private:
        """
        # Another model may have used the buffer since, or a subclass may compute a setting.
        self._give_settings(self._held_buffer)
        if isinstance(buffer, CompressedBuffer) and buffer.normalize_images:
            raise ValueError(
                "normalize_images=True would scale the images that the policy learns from, and not those that it acts "
                f"on. SB3's policies scale images themselves, so leave it out, or set {self._buffer_name}"
                ".normalize_images = False"
            )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        # SB3 casts some normalised observations to the space's dtype before a buffer could refuse them.
        for key, space in flatten(self.observation_space).items():
            if is_normalized(key, self._vec_normalize_env) and space.dtype.kind != "f":
                raise ValueError(
                    f"VecNormalize turns observations into fractions, which the space {space} cannot hold. Give the "
                    "space a dtype of floats, or give VecNormalize norm_obs=False or other norm_obs_keys"
                )
        return super()._setup_learn(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> None:
        self.check_buffer(self._held_buffer)
        return super().train(*args, **kwargs)  # type: ignore[misc]

    # Saving and loading

    def save(self, path: Any, *args: Any, **kwargs: Any) -> None:
        """SB3's ``save``, but atomic, and of a model that opens without sb3buf."""
        self._note_buffer()
        # SB3 saves an object's attributes, so a twin carries those that differ in the file.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **self._saved_choice())
        # SB3 may start a process as it saves, and on a mount of cloud storage that ends any file that is open.
        file = io.BytesIO() if is_path(path) else path
        try:
            super(BufferModel, twin).save(file, *args, **kwargs)
        finally:
            vars(twin).clear()  # or a subclass's __del__ would close what the model still uses
        if is_path(path):
            checkpoints.write_model(file.getbuffer(), path)

    def _saved_choice(self) -> Arguments:
        """The attributes that hold the buffer's class and kwargs, with the values that they have in the file."""
        class_name = f"{self._buffer_name}_class"
        kwargs_name = f"{self._buffer_name}_kwargs"
        if self._has_own_class():
            kwargs = getattr(self, kwargs_name)
            settings = {name: getattr(self, name) for name in self._shared_settings if name in kwargs}
            return {kwargs_name: self._compression | kwargs | settings}
        self._gather_options()
        stock_class, stock_kwargs = self._stock_choice()
        if not self._is_adopted:
            return {class_name: stock_class, kwargs_name: stock_kwargs}
        return {
            class_name: checkpoints.class_where_installed(getattr(self, class_name), stock_class),
            kwargs_name: checkpoints.where_installed(stock_kwargs | self._compression, stock_kwargs),
        }

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_disputes", "_is_adopted", "_episodes_go_on"]

    @classmethod
    def load(cls, path: object, *args: Any, **kwargs: Any) -> Any:
        model = super().load(checkpoints.find(path, "zip"), *args, **kwargs)
        custom_objects = kwargs.get("custom_objects") or {}
        given = custom_objects | kwargs
        for name in cls._shared_settings:
            if name in given:  # it wins over what the saved buffer kwargs say
                setattr(model, name, given[name])
        return model

    def set_parameters(self, load_path_or_dict: object, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(checkpoints.find(load_path_or_dict, "zip"), *args, **kwargs)


class RolloutModel(BufferModel, OnPolicyAlgorithm):
    """The inner layer of an on-policy model, such as PPO."""

    _buffer_name = "rollout_buffer"
    _shared_settings = "gamma", "gae_lambda"

    def __setattr__(self, name: str, value: object) -> None:
        if name == "n_steps":
            check_count(value, name)
        super().__setattr__(name, value)

    def _settle_settings(self, buffer: Buffer) -> None:
        if self._held_buffer is None and not is_library_class(type(buffer)):
            # SB3 has just handed it the settings, so a user's class has changed them on purpose.
            for name in self._shared_with(buffer):
                setattr(self, name, getattr(buffer, name))
        self._give_settings(buffer)

    def _setup_model(self) -> None:
        self._gather_options()
        chosen = self.rollout_buffer_class
        is_dense = isinstance(chosen, type) and not issubclass(chosen, CompressedBuffer)
        if self._has_own_class() and not is_dense:
            # SB3 builds the user's compressed buffer, with the options among its kwargs.
            kwargs = self.rollout_buffer_kwargs
            self.rollout_buffer_kwargs = kwargs | self._compression
            super()._setup_model()
            self.rollout_buffer_kwargs = kwargs
            return

        # RecurrentPPO takes no class, so let SB3 build a dense buffer of one step to copy the settings from.
        if not is_dense:
            self.rollout_buffer_class = None
        steps = self.n_steps
        self.n_steps = 1
        try:
            super()._setup_model()
        finally:
            self.n_steps = steps
        self.compress_buffer({})

    def compress_buffer(self, options: Arguments, buffer_size: int | None = None) -> None:
        """Put an empty compressed buffer in the place of the present one.

        :meta private:
        """
        if buffer_size is not None:
            raise ValueError("buffer_size is for a replay buffer; a rollout buffer's size is the model's n_steps")
        self._gather_options()
        earlier = options_of(self.rollout_buffer) or self._compression
        self.rollout_buffer = rollout_like(self.rollout_buffer, self.n_steps, overridden(earlier, options))
        self._note_arguments(self.rollout_buffer)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: Buffer,
        n_rollout_steps: int,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        self.check_buffer(rollout_buffer)
        if getattr(type(rollout_buffer), "add", None) is CompressedRollout.add:  # so it has one row for each step
            rollout_buffer.buffer_size = n_rollout_steps  # SB3 is about to reset the buffer, which resizes it
            if hasattr(rollout_buffer, "hidden_state_shape"):
                rollout_buffer.hidden_state_shape = n_rollout_steps, *rollout_buffer.hidden_state_shape[1:]
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, *args, **kwargs)

    def train(self) -> None:
        if isinstance(self.rollout_buffer, CompressedBuffer) and self.rollout_buffer.size() == 0:
            raise ValueError(
                "the rollout buffer is empty, as when it is replaced in the middle of a rollout. Call compress before "
                "learn, or in a callback's _on_training_start"
            )
        super().train()

    def _stock_choice(self) -> StockChoice:
        return None, self.rollout_buffer_kwargs


class ReplayModel(BufferModel, OffPolicyAlgorithm):
    """The inner layer of an off-policy model, such as DQN or SAC."""

    _buffer_name = "replay_buffer"
    _shared_settings = "gamma", "n_steps"

    _episodes_go_on = False  # whether load_replay_buffer has been told so, and no step has been stored since

    def __setattr__(self, name: str, value: Any) -> None:
        buffer = self._held_buffer
        if name == "buffer_size" and isinstance(buffer, CompressedBuffer):
            check_count(value, name)
            if max(value // buffer.n_envs, 1) != buffer.buffer_size:
                if not is_library_class(type(buffer)):
                    raise ValueError(
                        f"sb3buf cannot resize a {type(buffer).__name__}; first assign a replay_buffer of that size"
                    )
                self.compress_buffer({}, value)
        super().__setattr__(name, value)
        if name == "replay_buffer" and isinstance(buffer, BaseBuffer):
            _REPLACED[id(buffer)] = buffer

    def _settle_settings(self, buffer: Buffer) -> None:
        """A buffer may come with n-step returns of its own. Those hold where the model has only SB3's defaults."""
        self._disputes = {}
        self.optimize_memory_usage = False  # or SB3 would store a false end of an episode at each call of learn
        is_users = self._shared_with(buffer) and not is_library_class(type(buffer))
        if isinstance(buffer, CompressedReplayBuffer) and buffer.n_steps > 1:
            for name, default in _DEFAULT_RETURNS.items():
                stated = getattr(buffer, name)
                if getattr(self, name) == default:
                    object.__setattr__(self, name, stated)  # and not to the buffer that is being replaced
                elif getattr(self, name) != stated:
                    self._disputes[name] = stated
        elif is_users and buffer.gamma not in (DEFAULT_GAMMA, self.gamma):  # it may have its own use for gamma
            self._disputes["gamma"] = buffer.gamma
        self._give_settings(buffer)

    # Building the buffer

    def _setup_model(self) -> None:
        self._gather_options()
        if self.replay_buffer_class is NStepReplayBuffer and self.n_steps == 1:
            self.replay_buffer_kwargs.setdefault("n_steps", 3)  # that class's default
        if self.replay_buffer_class in (None, NStepReplayBuffer):
            self.replay_buffer_class = self._plain_class()
        buffer = self._held_buffer  # there is one if it was saved with the model, or if that is set up again
        if buffer is None:
            buffer = self._new_buffer()
        self.replay_buffer = buffer  # so SB3 builds none
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
            super()._setup_model()

    def _plain_class(self) -> type[ReplayBuffer]:
        if isinstance(self.observation_space, spaces.Dict):
            return DictReplayBuffer
        return ReplayBuffer

    def _new_buffer(self, **more: object) -> CompressedReplayBuffer:
        """An empty compressed buffer, of the class and kwargs that the model was given."""
        buffer_class: Any = self.replay_buffer_class
        kwargs = self._compression | self.replay_buffer_kwargs | more
        if issubclass(buffer_class, HerReplayBuffer):
            if self.env is None:
                raise ValueError("a model with a HER buffer needs its env")
            kwargs["env"] = self.env
        if "n_steps" in kwargs:
            kwargs.setdefault("gamma", self.gamma)
        gains_priorities = "alpha" in kwargs and is_library_class(buffer_class)
        if gains_priorities or not issubclass(buffer_class, CompressedBuffer):
            buffer_class = replay_class(buffer_class, kwargs)
        return buffer_class(
            self.buffer_size,
            self.observation_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=False,
            **kwargs,
        )

    def compress_buffer(self, options: Arguments, buffer_size: int | None = None) -> None:
        """Replace the buffer by one that has its arguments and transitions, and the model's options.

        :meta private:
        """
        self._note_buffer()
        self._gather_options()
        kwargs = overridden(self._compression | replay_arguments(self._held_buffer), options)
        if "n_steps" in kwargs:
            kwargs.setdefault("gamma", self.gamma)
        self.replay_buffer = replay_like(self._held_buffer, kwargs, buffer_size)
        self._disputes = {}  # SB3's buffer does not follow its model, so the model has the later word
        for name in self._shared_settings:
            if name in options:
                setattr(self, name, options[name])
        if buffer_size is not None:
            self.buffer_size = buffer_size
        self._note_buffer()

    def _note_arguments(self, buffer: Buffer) -> None:
        super()._note_arguments(buffer)
        arguments = replay_arguments(buffer)
        if "alpha" in arguments and "alpha" not in self._shared_settings:
            self._compression["alpha"] = arguments["alpha"]  # SB3 alone will draw uniformly
        self.replay_buffer_kwargs = _without(arguments, _SAVED_ELSEWHERE)

    def _stock_choice(self) -> StockChoice:
        kwargs = _without(self.replay_buffer_kwargs, _SAVED_ELSEWHERE)
        if self.replay_buffer_class and issubclass(self.replay_buffer_class, HerReplayBuffer):
            return HerReplayBuffer, kwargs
        if self.n_steps > 1 and self._plain_class() is ReplayBuffer:
            return None, kwargs  # only then does SB3 build its n-step buffer with the model's settings
        return self._plain_class(), kwargs

    # Learning

    def check_buffer(self, buffer: Buffer) -> None:
        super().check_buffer(buffer)
        for name, stated in self._disputes.items():
            raise ValueError(
                f"the model has {name}={getattr(self, name)}, but its replay buffer was given {name}={stated}. Leave "
                f"it out of the buffer's arguments, or assign model.{name} the value that you mean"
            )
        if isinstance(buffer, CompressedHerReplayBuffer):
            check_one_step(buffer, self.n_steps)
        if isinstance(buffer, CompressedPrioritizedReplayBuffer) and buffer.alpha and self._ignores_priorities(buffer):
            raise ValueError(
                f"{type(self).__name__}.train does not update the priorities of its {type(buffer).__name__}. Use "
                "sb3buf.PrioritizedDQN, or a train that calls update_priorities and weighs its loss. To draw "
                "uniformly, set the buffer's alpha to 0"
            )

    def _ignores_priorities(self, buffer: CompressedPrioritizedReplayBuffer) -> bool:
        if type(self).train is BufferModel.train and is_library_class(type(buffer)):  # no code of the user's has a say
            return True
        has_trained = self.num_timesteps > self.learning_starts and buffer.batches_drawn >= _PATIENCE
        return has_trained and not buffer.was_prioritized

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        buffer = self._held_buffer
        resets_envs = reset_num_timesteps or self._last_obs is None
        if isinstance(buffer, CompressedReplayBuffer) and resets_envs and not self._episodes_go_on:
            buffer.end_episodes()
        if isinstance(buffer, CompressedPrioritizedReplayBuffer):
            buffer.batches_drawn = 0  # those so far were not the model's
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Buffer,
        *args: Any,
        **kwargs: Any,
    ) -> RolloutReturn:
        self.check_buffer(replay_buffer)
        _REPLACED.pop(id(replay_buffer), None)
        return super().collect_rollouts(env, callback, train_freq, replay_buffer, *args, **kwargs)

    def _store_transition(self, replay_buffer: Buffer, *args: Any, **kwargs: Any) -> None:
        if id(replay_buffer) in _REPLACED:  # by a callback, whereas SB3 keeps the buffer with which the rollout began
            replay_buffer = self.replay_buffer
        super()._store_transition(replay_buffer, *args, **kwargs)
        self._episodes_go_on = False

    # Saving and loading the buffer

    def save_replay_buffer(self, path: Any) -> None:
        """Save atomically, in the format of :func:`sb3buf.save`, under the name that SB3 would use.

        A buffer with a directory is saved as a snapshot, which is a folder. One that the format cannot hold whole,
        such as an instance of your own subclass, is saved as a pickle.
        """
        if self.replay_buffer is None:
            raise ValueError("the model has no replay buffer to save")
        checkpoints.save_buffer(self.replay_buffer, path)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Open a file, a snapshot or a pickle, ours or SB3's, as a compressed buffer with the model's settings.

        :param truncate_last_traj: end the episodes that were running. Pass False if the envs really go on with them.
        """
        like = self._held_buffer
        if not isinstance(like, CompressedBuffer):
            like = self._new_buffer()
            self._settle_settings(like)
        buffer = checkpoints.load_buffer(path, like)
        if isinstance(buffer, HerReplayBuffer):
            buffer.set_env(self.env)  # type: ignore[arg-type]
        if truncate_last_traj:
            buffer.end_episodes()
        self.replay_buffer = buffer
        self._episodes_go_on = not truncate_last_traj
        if buffer.buffer_size > like.buffer_size:  # no transition is dropped to fit a smaller size
            self.buffer_size = buffer.buffer_size * buffer.n_envs


def _without(arguments: Arguments, names: Collection[str]) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in names}
