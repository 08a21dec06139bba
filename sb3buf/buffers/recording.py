"""Recording play: the layout of a recording, and the recorders for Gymnasium's envs."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper, spaces
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from sb3buf.buffers.nests import children, flatten, unflatten
from sb3buf.buffers.spaces import items_of, space_from_example
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.inputs import as_numbers

_FINAL_KEYS = "final_obs", "final_observation"  # the second is that of ManiSkill, and of Gymnasium before 1.0


class Recorder:
    """What all recorders know between calls. Ctrl-C can strike anywhere, so a call counts as failed until its end."""

    buffer: TrajectoryBuffer
    _piped: bool  # the envs are in other processes
    _observation: Any = None
    _playing: np.ndarray | None = None  # the envs whose next step starts from _observation; None after a failed call
    _unanswered = False  # answers to an earlier call may still lie in the pipes

    def _leave(self) -> np.ndarray:
        """Call this before the envs move. Returns which of them were playing."""
        if self._unanswered:
            raise RuntimeError(
                "a call to the envs' processes did not finish, so they may give its results as those of the next. "
                "Make the envs again, and give their new recorder this one's buffer"
            )
        playing, self._playing = self._playing, None
        if playing is None:
            self.buffer.end_episodes()  # no window may bridge the missing step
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

    def _arrive(self, observation: Any, playing: np.ndarray) -> None:
        """Call this once the recording is up to date."""
        self._observation = copy.deepcopy(observation)  # some envs and wrappers reuse their array
        self._playing = playing


class EnvRecorder(Recorder, Wrapper[Any, Any, Any, Any]):
    """Records one Gymnasium env in ``self.buffer``, and changes nothing that passes through.

    The steps and the arguments are those of :class:`VectorRecorder`. A step that follows an episode's end without a
    ``reset`` is left out, since it is an ``Autoreset`` wrapper's reset.
    """

    _piped = False

    def __init__(self, env: Env[Any, Any], buffer: int | TrajectoryBuffer, **options: Any) -> None:
        if not isinstance(env, Env):
            raise TypeError(
                f"EnvRecorder takes one Gymnasium env, not a {type(env).__name__}. For a vector env, use "
                "VectorRecorder; for SB3's VecEnv, use VecRecorder"
            )
        super().__init__(env)
        self.buffer = recording_for(env.observation_space, env.action_space, 1, buffer, options)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._leave()
        observation, info = self.env.reset(seed=seed, options=options)
        self.buffer.end_episodes()
        self._arrive(observation, np.ones(1, np.bool_))
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise RuntimeError("call reset() on the EnvRecorder before step()")
        step = {"observation": self._observation, "action": copy.deepcopy(action)}
        played = self._leave()
        observation, reward, terminated, truncated, info = self.env.step(action)
        ended = bool(terminated or truncated)
        step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        step["terminal_observation"] = terminal_batch(self.observation_space, 1, {0: observation} if ended else {})
        self.buffer.add_batch(step, mask=played)
        self._arrive(observation, np.array([not ended]))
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
        super().__init__(env)
        self.buffer = recording_for(
            env.single_observation_space, env.single_action_space, env.num_envs, buffer, options
        )
        self._piped = isinstance(env.unwrapped, AsyncVectorEnv)
        self._resetting = np.zeros(self.num_envs, np.bool_)  # the envs whose next step is only presumed to be a reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, np.bool_))  # the env takes it out
        playing = self._leave()
        observation, infos = self._ask(self.env.reset, seed=seed, options=options)
        self._unanswered = False
        self._resetting &= np.logical_not(mask)
        self.buffer.end_episodes(mask)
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
            warnings.warn(
                "the env names no autoreset mode, so the step after an episode's end is left out as a reset. But that "
                "step had a reward or ended an episode. If the env resets in the ending step, its info must have "
                "'final_obs'; if not, set its metadata['autoreset_mode'] to 'NextStep'",
                stacklevel=2,
            )
        if mode == "NextStep" and _has_finals(infos):
            warnings.warn(
                "the env's autoreset mode is 'NextStep', but its info has a final observation, which is ignored. If it "
                "resets in the ending step, set its metadata['autoreset_mode'] to 'SameStep'",
                stacklevel=2,
            )
        self._resetting = ended & (mode == "NextStep" and not _named_mode(self.env))
        finals = final_observations(self.env, observation, ended, infos)
        step["terminal_observation"] = terminal_batch(self.single_observation_space, self.num_envs, finals)
        self.buffer.add_batch(step, mask=played)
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
    if options or buffer.batch_size != envs or items_of(buffer.space) != items_of(space):
        raise ValueError(f"to go on with a buffer, give no options, {buffer.batch_size} envs and its own spaces")
    return buffer


def terminal_batch(space: spaces.Space, envs: int, finals: Mapping[int, Any]) -> Any:
    """A batch that has the final observations of some envs, and zeros for the others."""
    arrays = {key: np.zeros((envs, *shape), dtype) for key, (shape, dtype) in items_of(space).items()}
    for env, final in finals.items():
        for key, value in flatten(final, space).items():
            arrays[key][env] = as_numbers(value, "the final observation")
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
