"""What a model does for its compressed buffer, in whichever of the three ways it got one.

- The two share some settings, such as ``gamma``. A new buffer gets the model's (``_share_settings``), and from then on
  assigning to either assigns to both (``__setattr__`` here, and ``tell_model`` in ``settings.py``).
- Before the model lets go of a buffer, or is saved, it notes how to build that buffer again (``_note_buffer``).
- Before each rollout and update, it refuses a buffer that would teach it something wrong (``_check_buffer``). Loading
  refuses none, so that whatever was saved opens.
"""

import io
import warnings
import weakref
from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.sb3 import checkpoints, conversion, portable
from sb3buf.buffers.sb3.common import CompressedBuffer
from sb3buf.buffers.sb3.conversion import is_library_class, options_of, overridden, split_options
from sb3buf.buffers.sb3.her import CompressedHerReplayBuffer, check_one_step
from sb3buf.buffers.sb3.prioritized import CompressedPrioritizedReplayBuffer
from sb3buf.buffers.sb3.replay import DEFAULT_GAMMA, CompressedReplayBuffer
from sb3buf.buffers.sb3.rollout import CompressedRollout
from sb3buf.buffers.sb3.settings import checked
from sb3buf.io.places import is_path
from sb3buf.storage.inputs import check_count

_DEFAULT_RETURNS = {"n_steps": 1, "gamma": DEFAULT_GAMMA}  # of SB3's off-policy algorithms
_PATIENCE = 10  # batches that may be drawn before any priority is updated, as a prefetching loader does
# The replay buffers that a model has let go of since a rollout began with them, by their ids.
_REPLACED: weakref.WeakValueDictionary[int, stock.BaseBuffer] = weakref.WeakValueDictionary()


class BufferModel(BaseAlgorithm):
    """What on-policy and off-policy models share."""

    _buffer_name: ClassVar[str]
    _shared_settings: ClassVar[tuple[str, ...]]

    gamma: float
    # The compression arguments, saved as JSON, which plain SB3 carries along unread.
    _compression: dict[str, Any] = {}  # noqa: RUF012
    _disputes: dict[str, float] = {}  # noqa: RUF012  # settings that the buffer was given, and the model contradicts
    _is_adopted = False  # whether its class was SB3's own, whose ``load`` will then open it

    @property
    def _held_buffer(self) -> Any:
        return vars(self).get(self._buffer_name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self._buffer_name:
            self._note_buffer()
            self._share_settings(value)
        elif name in self._shared_settings:
            if name in self._shared_with(self._held_buffer):
                self._lead(self._held_buffer)
                setattr(self._held_buffer, name, value)  # first, for the buffer checks it
            self._disputes = {other: stated for other, stated in self._disputes.items() if other != name}
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share_settings(self._held_buffer)

    def _shared_with(self, buffer: Any) -> list[str]:
        if not isinstance(buffer, CompressedBuffer):
            return []
        return [name for name in self._shared_settings if name in buffer._model_settings]

    def _share_settings(self, buffer: Any) -> None:
        """Settle the settings that the model and a new buffer come with."""
        self._lead(buffer)

    def _lead(self, buffer: Any) -> None:
        """Give a buffer the model's settings. Of several models that have it, it follows the one that used it last."""
        for name in self._shared_with(buffer):
            buffer._leading_model = weakref.ref(self)
            value = getattr(self, name)
            if getattr(buffer, name) is not value:
                setattr(buffer, name, value)

    def _note_buffer(self) -> None:
        """Copy the buffer's class and options to where SB3 saves them, and where the next buffer finds them."""
        buffer = self._held_buffer
        if isinstance(buffer, CompressedBuffer) and is_library_class(type(buffer)) and not self._has_own_class():
            self._note_arguments(buffer)

    def _note_arguments(self, buffer: Any) -> None:
        self._gather_options()
        setattr(self, f"{self._buffer_name}_class", type(buffer))
        self._compression = options_of(buffer)

    def _has_own_class(self) -> bool:
        """Whether the user has named a buffer class of their own, which may take other arguments than ours."""
        chosen = getattr(self, f"{self._buffer_name}_class")
        return chosen is not None and not is_library_class(chosen)

    def _gather_options(self) -> None:
        """Take the compression arguments out of SB3's buffer kwargs, where stock classes would refuse them."""
        name = f"{self._buffer_name}_kwargs"
        options, others = split_options(getattr(self, name))
        setattr(self, name, others)
        self._compression = overridden(overridden(self._compression, options), vars(self).pop("_overrides", {}))

    def _compress_buffer(self, options: dict[str, Any], buffer_size: int | None = None) -> None:
        """Put a compressed buffer in the place of the present one."""
        raise NotImplementedError

    def _check_buffer(self, buffer: Any) -> None:
        """Refuse a buffer from which the model would learn something wrong."""
        self._lead(self._held_buffer)  # another model may have used it since, or a subclass may compute a setting
        if isinstance(buffer, CompressedBuffer) and buffer.normalize_images:
            raise ValueError(
                "normalize_images=True would scale the images that the policy learns from, and not those that it acts "
                f"on. SB3's policies scale images themselves, so leave it out, or set {self._buffer_name}"
                ".normalize_images = False"
            )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        normalizer = self._vec_normalize_env
        if normalizer is not None and normalizer.norm_obs:
            _check_normalized(self.observation_space, normalizer.norm_obs_keys)
        return super()._setup_learn(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._check_buffer(self._held_buffer)
        return super().train(*args, **kwargs)  # type: ignore[misc]

    def save(self, path: Any, *args: Any, **kwargs: Any) -> None:
        """SB3's ``save``, but atomic, and of a model that opens without sb3buf."""
        self._note_buffer()
        # SB3 saves an object's attributes, so a twin carries those that differ in the file.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **self._saved_buffer_choice())
        # SB3 may start a process as it saves, and on a mount of cloud storage that ends any file that is open.
        saved = io.BytesIO() if is_path(path) else path
        try:
            super(BufferModel, twin).save(saved, *args, **kwargs)
        finally:
            vars(twin).clear()  # or a subclass's __del__ would close what the model still uses
        if is_path(path):
            checkpoints.write_model(saved.getbuffer(), path)

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Any:
        model = super().load(checkpoints.found(path, "zip"), *args, **kwargs)
        given = (kwargs.get("custom_objects") or {}) | kwargs
        for name in cls._shared_settings:
            if name in given:  # it wins over what the saved buffer kwargs say
                setattr(model, name, given[name])
        return model

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(checkpoints.found(load_path_or_dict, "zip"), *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_disputes", "_is_adopted", "_episodes_go_on"]

    def _saved_buffer_choice(self) -> dict[str, object]:
        """The buffer's class and kwargs, as the file holds them."""
        class_name = f"{self._buffer_name}_class"
        kwargs_name = f"{self._buffer_name}_kwargs"
        if self._has_own_class():
            kwargs = getattr(self, kwargs_name)
            settings = {name: getattr(self, name) for name in self._shared_settings if name in kwargs}
            return {kwargs_name: self._compression | kwargs | settings}
        self._gather_options()
        stock_class, stock_kwargs = self._stock_buffer_choice()
        if not self._is_adopted:
            return {class_name: stock_class, kwargs_name: stock_kwargs}
        return {
            class_name: portable.class_where_installed(getattr(self, class_name), stock_class),
            kwargs_name: portable.where_installed(stock_kwargs | self._compression, stock_kwargs),
        }

    def _stock_buffer_choice(self) -> tuple[type | None, dict[str, Any]]:
        """The class and the kwargs with which SB3 alone would build the equal of our buffer."""
        raise NotImplementedError


class RolloutModel(BufferModel, OnPolicyAlgorithm):
    _buffer_name = "rollout_buffer"
    _shared_settings = "gamma", "gae_lambda"

    n_steps: int = checked(check_count)

    def _share_settings(self, buffer: Any) -> None:
        if self._held_buffer is None and not is_library_class(type(buffer)):
            # SB3 has just handed it the settings, so a user's class has changed them on purpose.
            for name in self._shared_with(buffer):
                setattr(self, name, getattr(buffer, name))
        super()._share_settings(buffer)

    def _setup_model(self) -> None:
        self._gather_options()
        chosen = self.rollout_buffer_class
        is_dense = isinstance(chosen, type) and not issubclass(chosen, CompressedBuffer)
        if self._has_own_class() and not is_dense:
            kwargs = self.rollout_buffer_kwargs
            self.rollout_buffer_kwargs = kwargs | self._compression
            super()._setup_model()
            self.rollout_buffer_kwargs = kwargs
            return
        if not is_dense:
            self.rollout_buffer_class = None
        steps = self.n_steps
        # RecurrentPPO takes no class, so let SB3 build a buffer of one step to copy the settings from.
        self.n_steps = 1
        try:
            super()._setup_model()
        finally:
            self.n_steps = steps
        self._compress_buffer({})

    def _compress_buffer(self, options: dict[str, Any], buffer_size: int | None = None) -> None:
        if buffer_size is not None:
            raise ValueError("buffer_size is for a replay buffer; a rollout buffer's size is the model's n_steps")
        self._gather_options()
        options = overridden(options_of(self.rollout_buffer) or self._compression, options)
        self.rollout_buffer = conversion.rollout_like(self.rollout_buffer, self.n_steps, options)
        self._note_arguments(self.rollout_buffer)

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, *args: Any, **kwargs: Any
    ) -> bool:
        self._check_buffer(rollout_buffer)
        if getattr(type(rollout_buffer), "add", None) is CompressedRollout.add:  # so it has one row for each step
            rollout_buffer.buffer_size = n_rollout_steps  # SB3 is about to reset the buffer, which resizes it
            if hasattr(rollout_buffer, "hidden_state_shape"):
                rollout_buffer.hidden_state_shape = (n_rollout_steps, *rollout_buffer.hidden_state_shape[1:])
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, *args, **kwargs)

    def train(self) -> None:
        if isinstance(self.rollout_buffer, CompressedBuffer) and self.rollout_buffer.size() == 0:
            raise ValueError(
                "the rollout buffer is empty, as when it is replaced in the middle of a rollout. Call compress before "
                "learn, or in a callback's _on_training_start"
            )
        super().train()

    def _stock_buffer_choice(self) -> tuple[type | None, dict[str, Any]]:
        return None, self.rollout_buffer_kwargs


class ReplayModel(BufferModel, OffPolicyAlgorithm):
    _buffer_name = "replay_buffer"
    _shared_settings: ClassVar[tuple[str, ...]] = "gamma", "n_steps"

    _episodes_go_on = False  # whether load_replay_buffer has been told so, and no step has been stored since

    def __setattr__(self, name: str, value: Any) -> None:
        held = self._held_buffer
        if name == "buffer_size" and isinstance(held, CompressedBuffer):
            self._resize_buffer(value)
        super().__setattr__(name, value)
        if name == "replay_buffer" and isinstance(held, stock.BaseBuffer):
            _REPLACED[id(held)] = held

    def _resize_buffer(self, buffer_size: int) -> None:
        check_count(buffer_size, "buffer_size")
        buffer = self._held_buffer
        if max(buffer_size // buffer.n_envs, 1) == buffer.buffer_size:
            return
        if not is_library_class(type(buffer)):
            raise ValueError(
                f"sb3buf cannot resize a {type(buffer).__name__}; first assign a replay_buffer of that size"
            )
        self._compress_buffer({}, buffer_size)

    def _share_settings(self, buffer: Any) -> None:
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
        super()._share_settings(buffer)

    def _note_arguments(self, buffer: Any) -> None:
        super()._note_arguments(buffer)
        arguments = conversion.replay_arguments(buffer)
        if "alpha" in arguments and "alpha" not in self._shared_settings:
            self._compression["alpha"] = arguments["alpha"]  # SB3 alone will draw uniformly
        self.replay_buffer_kwargs = _without_settings(arguments)

    def _setup_model(self) -> None:
        self._gather_options()
        chosen = self.replay_buffer_class
        if chosen is stock.NStepReplayBuffer and self.n_steps == 1:
            self.replay_buffer_kwargs = {"n_steps": 3} | self.replay_buffer_kwargs  # that class's default
        if chosen in (None, stock.NStepReplayBuffer):
            self.replay_buffer_class = self._plain_class()
        buffer = self._held_buffer  # there is one if it was saved with the model, or if that is set up again
        self.replay_buffer = self._new_buffer() if buffer is None else buffer
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
            super()._setup_model()

    def _plain_class(self) -> type[stock.ReplayBuffer]:
        return stock.DictReplayBuffer if isinstance(self.observation_space, spaces.Dict) else stock.ReplayBuffer

    def _new_buffer(self, **more: Any) -> Any:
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
            buffer_class = conversion.replay_class(buffer_class, kwargs)
        sizes = self.buffer_size, self.observation_space, self.action_space
        return buffer_class(*sizes, device=self.device, n_envs=self.n_envs, optimize_memory_usage=False, **kwargs)

    def _compress_buffer(self, options: dict[str, Any], buffer_size: int | None = None) -> None:
        self._note_buffer()
        self._gather_options()
        old = self._held_buffer
        kwargs = overridden(self._compression | conversion.replay_arguments(old), options)
        if "n_steps" in kwargs:
            kwargs.setdefault("gamma", self.gamma)
        self.replay_buffer = conversion.replay_like(old, kwargs, buffer_size)
        self._disputes = {}  # SB3's buffer does not follow its model, so the model has the later word
        for name in self._shared_settings:
            if name in options:
                setattr(self, name, options[name])
        if buffer_size is not None:
            self.buffer_size = buffer_size
        self._note_buffer()

    def _check_buffer(self, buffer: Any) -> None:
        super()._check_buffer(buffer)
        for name, stated in self._disputes.items():
            raise ValueError(
                f"the model has {name}={getattr(self, name)}, but its replay buffer was given {name}={stated}. Leave "
                f"it out of the buffer's arguments, or assign model.{name} the value that you mean"
            )
        if isinstance(buffer, CompressedHerReplayBuffer):
            check_one_step(buffer, self.n_steps)
        if isinstance(buffer, CompressedPrioritizedReplayBuffer) and self._ignores_priorities(buffer):
            raise ValueError(
                f"{type(self).__name__}.train does not update the priorities of its {type(buffer).__name__}. Use "
                "sb3buf.PrioritizedDQN, or a train that calls update_priorities and weighs its loss. To draw "
                "uniformly, set the buffer's alpha to 0"
            )

    def _ignores_priorities(self, buffer: CompressedPrioritizedReplayBuffer) -> bool:
        if not buffer.alpha:
            return False
        if type(self).train is BufferModel.train and is_library_class(type(buffer)):  # no code of the user's has a say
            return True
        has_trained = self.num_timesteps > self.learning_starts and buffer._draws >= _PATIENCE
        return has_trained and not buffer._is_ranked

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        buffer = self._held_buffer
        resets_envs = reset_num_timesteps or self._last_obs is None
        if isinstance(buffer, CompressedReplayBuffer) and resets_envs and not self._episodes_go_on:
            buffer.end_episodes()
        if isinstance(buffer, CompressedPrioritizedReplayBuffer):
            buffer._draws = 0  # those so far were not the model's
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def collect_rollouts(
        self, env: Any, callback: Any, train_freq: Any, replay_buffer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._check_buffer(replay_buffer)
        _REPLACED.pop(id(replay_buffer), None)
        return super().collect_rollouts(env, callback, train_freq, replay_buffer, *args, **kwargs)

    def _store_transition(self, replay_buffer: Any, *args: Any, **kwargs: Any) -> None:
        if id(replay_buffer) in _REPLACED:  # by a callback, whereas SB3 keeps the buffer with which the rollout began
            replay_buffer = self.replay_buffer
        super()._store_transition(replay_buffer, *args, **kwargs)
        self._episodes_go_on = False

    def _stock_buffer_choice(self) -> tuple[type | None, dict[str, Any]]:
        kwargs = _without_settings(self.replay_buffer_kwargs)
        if issubclass(self.replay_buffer_class or stock.ReplayBuffer, HerReplayBuffer):
            return HerReplayBuffer, kwargs
        if self.n_steps > 1 and not isinstance(self.observation_space, spaces.Dict):
            return None, kwargs  # only then does SB3 build its n-step buffer with the model's settings
        return self._plain_class(), kwargs

    def save_replay_buffer(self, path: Any) -> None:
        """Save atomically, in the format of :func:`sb3buf.save`, under the name that SB3 would use.

        A buffer with a directory is saved as a snapshot, which is a folder.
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
            self._share_settings(like)
        buffer = checkpoints.load_buffer(path, like)
        if isinstance(buffer, HerReplayBuffer):
            buffer.set_env(self.env)  # type: ignore[arg-type]
        if truncate_last_traj:
            buffer.end_episodes()
        self.replay_buffer = buffer
        self._episodes_go_on = not truncate_last_traj
        if buffer.buffer_size > like.buffer_size:  # no transition is dropped to fit a smaller size
            self.buffer_size = buffer.buffer_size * buffer.n_envs


def _without_settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A replay buffer's kwargs, less those that a model saves in other places."""
    _, others = split_options(kwargs)
    return {name: value for name, value in others.items() if name not in ("n_steps", "gamma", "alpha")}


def _check_normalized(space: spaces.Space, keys: list[str] | None) -> None:
    """SB3 casts some normalised observations to the space's dtype before a buffer could refuse them."""
    for key, part in flatten(space).items():
        if (keys is None or key in keys) and part.dtype.kind != "f":
            raise ValueError(
                f"VecNormalize turns observations into fractions, which the space {part} cannot hold. Give the space "
                "a dtype of floats, or give VecNormalize norm_obs=False or other norm_obs_keys"
            )
