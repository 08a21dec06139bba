"""Recording play: the layout of a recording, and the recorders for Gymnasium's envs."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper, spaces
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from sb3buf.buffers.nests import children, flatten, unflatten
from sb3buf.buffers.spaces import items_of, space_from_example
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.fields import subscripts
from sb3buf.storage.inputs import as_numbers, fit_batch, fit_dtype

_FINAL_KEYS = "final_obs", "final_observation"  # the second is that of ManiSkill, and of Gymnasium before 1.0


class Recorder:
    """What all recorders know between calls. Ctrl-C can strike anywhere, so a call counts as failed until its end."""

    _piped: bool  # the envs are in other processes
    _observation: Any = None
    _playing: np.ndarray | None = None  # the envs whose next step starts from _observation; None after a failed call
    _unanswered = False  # answers to an earlier call may still lie in the pipes

    @property
    def buffer(self) -> TrajectoryBuffer:
        """The recording. Another of the same fields and envs may be assigned, and is then continued."""
        return vars(self)["buffer"]  # where the wrappers around a VecRecorder look for it

    @buffer.setter
    def buffer(self, buffer: TrajectoryBuffer) -> None:
        if "buffer" in vars(self):
            _check_suits(buffer, self.buffer.space, self.buffer.batch_size)
        _leave_gap(buffer)
        vars(self)["buffer"] = buffer

    def _leave(self) -> np.ndarray:
        """Call this before the envs move. Returns which of them were playing."""
        if self._unanswered:
            raise RuntimeError(
                "a call to the envs' processes did not finish, so they may give its results as those of the next. "
                "Make the envs again, and give their new recorder this one's buffer"
            )
        playing, self._playing = self._playing, None
        if playing is None:
            _leave_gap(self.buffer)
            playing = np.zeros(self.buffer.batch_size, np.bool_)
        self._unanswered = self._piped
        return playing

    def _ask(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the envs. They and their wrappers raise ordinary errors before sending, or after receiving."""
        try:
            return call(*args, **kwargs)
        except Exception as error:
            self._unanswered &= isinstance(error, MemoryError)
            raise

    def _record(self, step: dict[str, Any], ended: np.ndarray, played: np.ndarray) -> None:
        # The env's own word counts, and no key of its observations that is named like a mark.
        done = ended if self.buffer.end_fields is None else None
        self.buffer.add_batch(step, done, mask=played)
        unrecorded_ends = ended & ~played
        if unrecorded_ends.any():
            self.buffer.end_episodes(unrecorded_ends)  # what follows there begins an episode, even after a gap

    def _arrive(self, observation: Any, playing: np.ndarray) -> None:
        """Call this once the recording is up to date."""
        self._observation = copy.deepcopy(observation)  # some envs and wrappers reuse their array
        self._playing = playing


class EnvRecorder(Recorder, Wrapper[Any, Any, Any, Any]):
    """Records one Gymnasium env in ``self.buffer``, and changes nothing that passes through.

    The steps and the arguments are those of :class:`VectorRecorder`. A step that follows an episode's end without a
    ``reset`` is left out as a reset. Without an ``Autoreset`` wrapper, one with a reward or an end is kept.
    """

    _piped = False
    _resetting = False  # the next step is only presumed to be a reset

    def __init__(self, env: Env[Any, Any], buffer: int | TrajectoryBuffer, **options: Any) -> None:
        if not isinstance(env, Env):
            raise TypeError(
                f"EnvRecorder takes one Gymnasium env, not a {type(env).__name__}. For a vector env, use "
                "VectorRecorder; for SB3's VecEnv, use VecRecorder"
            )
        super().__init__(env)
        self.buffer = recording_for(env.observation_space, env.action_space, 1, buffer, options)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._resetting = False
        self._leave()
        observation, info = self.env.reset(seed=seed, options=options)
        self.buffer.end_episodes(cut=True)
        self._arrive(observation, np.ones(1, np.bool_))
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise RuntimeError("call reset() on the EnvRecorder before step()")
        step = {"observation": self._observation, "action": copy.deepcopy(action)}
        resetting = self._resetting
        self._resetting = False
        played = self._leave()
        observation, reward, terminated, truncated, info = self.env.step(action)
        ended = bool(terminated or truncated)
        if resetting and (ended or reward != 0):  # play goes on beyond the end
            _leave_gap(self.buffer)
            played = np.ones(1, np.bool_)
        step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        step["terminal_observation"] = terminal_batch(self.observation_space, 1, {0: observation} if ended else {})
        self._record(step, np.array([ended]), played)
        self._arrive(observation, np.array([not ended]))
        self._resetting = ended and not self.has_wrapper_attr("autoreset")
        return observation, reward, terminated, truncated, info


class VectorRecorder(Recorder, VectorWrapper):
    """Records a Gymnasium vector env in ``self.buffer``, and changes nothing that passes through.

    The steps are those of :class:`VecRecorder`, whatever the env's autoreset mode. A step in which an env only
    resets is left out of that env's recording.

    If a call raises, as under Ctrl-C, its step and the next may be left out. No episode runs on across such a gap.

    :param buffer: how many steps to keep for each env, or an earlier recording to go on with.
    :param options: arguments for a new :class:`TrajectoryBuffer`.
    """

    def __init__(self, env: VectorEnv, buffer: int | TrajectoryBuffer, **options: Any) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"VectorRecorder takes a Gymnasium vector env, not a {type(env).__name__}. For a lone env, use "
                "EnvRecorder; for SB3's VecEnv, use VecRecorder"
            )
        if not (hasattr(env, "single_observation_space") and hasattr(env, "single_action_space")):
            raise TypeError(
                f"this {type(env).__name__} lacks single_observation_space or single_action_space; assign it one env's "
                "spaces. With SuperSuit, give concat_vec_envs_v1 base_class='stable_baselines3', and use VecRecorder"
            )
        super().__init__(env)
        self.buffer = recording_for(
            env.single_observation_space, env.single_action_space, env.num_envs, buffer, options
        )
        self._piped = isinstance(env.unwrapped, AsyncVectorEnv)
        self._resetting = np.zeros(self.num_envs, np.bool_)  # the envs whose next step is only presumed to be a reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, np.bool_))  # the env takes it out
        playing = self._leave()
        self._resetting &= np.logical_not(mask)  # first, in case the env resets and this call is then cut short
        observation, infos = self._ask(self.env.reset, seed=seed, options=options)
        self._unanswered = False
        self.buffer.end_episodes(mask, cut=True)
        self._arrive(observation, playing | mask)
        return observation, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._observation is None:
            raise RuntimeError("call reset() on the VectorRecorder before step()")
        step = {"observation": self._observation, "action": copy.deepcopy(actions)}
        played, resetting, self._resetting = self._leave(), self._resetting, np.zeros(self.num_envs, np.bool_)
        observation, rewards, terminated, truncated, infos = self._ask(self.env.step, actions)
        self._unanswered = False
        step |= {"reward": rewards, "terminated": terminated, "truncated": truncated}
        ended = np.logical_or(as_numbers(terminated, "terminated"), as_numbers(truncated, "truncated"))
        mode = autoreset_mode(self.env, infos)
        if (resetting & (ended | (as_numbers(rewards, "rewards").ravel() != 0))).any():
            raise ValueError(
                "the env names no autoreset mode, so the step after an episode's end was taken for a reset. But that "
                "step had a reward or ended an episode. If the env resets in the ending step, its info must have "
                "'final_obs'; if not, set env.unwrapped.autoreset_mode to 'NextStep' or 'Disabled'"
            )
        if mode == "NextStep" and _has_finals(infos) and not getattr(self.env.unwrapped, "autoreset_mode", None):
            raise ValueError(
                "the env's metadata says that it resets on the next step, but its info has a final observation. Set "
                "env.unwrapped.autoreset_mode to 'SameStep' if it resets in the ending step, or else to 'NextStep'"
            )
        self._resetting = ended & (mode == "NextStep" and not _named_mode(self.env))
        finals = final_observations(self.env, observation, ended, infos)
        step["terminal_observation"] = terminal_batch(self.single_observation_space, self.num_envs, finals)
        self._record(step, ended, played)
        self._arrive(observation, ~ended | (mode == "SameStep"))
        return observation, rewards, terminated, truncated, infos


def recording_for(
    observation_space: spaces.Space, action_space: spaces.Space, envs: int, buffer: int | TrajectoryBuffer,
    options: dict[str, Any],
) -> TrajectoryBuffer:  # fmt: skip
    """A new recording of ``buffer`` steps for each env; or ``buffer`` itself, if it is one that suits."""
    space = space_from_example(
        {
            "observation": observation_space,
            "action": action_space,
            "reward": np.float64(0),  # most vector envs give float64
            "terminated": False,
            "truncated": False,
            "terminal_observation": observation_space,
        }
    )
    if not isinstance(buffer, TrajectoryBuffer):
        return TrajectoryBuffer(space, envs, buffer, **options)
    if options:
        raise ValueError(f"to go on with a buffer, give no options such as {list(options)}")
    _check_suits(buffer, space, envs)
    return buffer


def _check_suits(buffer: TrajectoryBuffer, space: spaces.Space, envs: int) -> None:
    if not isinstance(buffer, TrajectoryBuffer):
        raise TypeError(f"a recorder's buffer must be a TrajectoryBuffer, not a {type(buffer).__name__}")
    if buffer.batch_size != envs or items_of(buffer.space) != items_of(space):
        raise ValueError(f"to go on with a buffer, give {buffer.batch_size} envs and its own spaces")


def _leave_gap(buffer: TrajectoryBuffer) -> None:
    """Steps are missing here. No window may bridge them, and neither side is whole, unless a reset follows."""
    buffer.end_episodes(cut=True)
    buffer._ring.midway.fill(True)


def terminal_batch(space: spaces.Space, envs: int, finals: Mapping[int, Any]) -> Any:
    """A batch that has the final observations of some envs, and zeros for the others."""
    arrays = {key: np.zeros((envs, *shape), dtype) for key, (shape, dtype) in items_of(space).items()}
    for env, final in finals.items():
        for key, value in flatten(final, space).items():
            name = "the final observation" + subscripts(key)
            value = fit_batch(as_numbers(value, name), 1, arrays[key].shape[1:], name)
            arrays[key][env] = fit_dtype(value, arrays[key].dtype, name)[0]
    return unflatten(arrays, space)


def item_of(batch: Any, space: spaces.Space, env: int) -> Any:
    return unflatten({key: it[env] for key, it in flatten(batch, space).items()}, space)


def autoreset_mode(env: VectorEnv, infos: Any = ()) -> str:
    """``"NextStep"``, ``"SameStep"`` or ``"Disabled"``, given the infos of a step.

    An env that names none resets in the ending step if that gives a final observation, as ManiSkill's does. Otherwise
    it resets on the next step, as those of Gymnasium 1.0 do.
    """
    return _named_mode(env) or ("SameStep" if _has_finals(infos) else "NextStep")


def _has_finals(infos: Any) -> bool:
    return any(key in info for info in (infos if isinstance(infos, list) else [infos]) for key in _FINAL_KEYS)


def _named_mode(env: VectorEnv) -> str | None:
    # The metadata belongs to the class of the envs inside, so making another vector env of them overwrites it.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return getattr(mode, "value", mode)


def final_observations(env: VectorEnv, observation: Any, ended: np.ndarray, infos: Any) -> dict[int, Any]:
    """For each env whose episode a step has ended, the observation on which it ended."""
    space, finals = env.single_observation_space, {}
    for at in np.flatnonzero(ended).tolist():
        if autoreset_mode(env, infos) != "SameStep":
            finals[at] = item_of(observation, space, at)
            continue
        info = infos[at] if isinstance(infos, list) else infos
        if (final := next((info[key] for key in _FINAL_KEYS if key in info), None)) is None:
            raise ValueError("the env resets in the step that ends an episode, but its info has no 'final_obs'")
        if info is infos:  # either a nest of batches, or something with an entry for each env
            final = final[at] if children(final) is None else item_of(final, space, at)
        finals[at] = final
    return finals
