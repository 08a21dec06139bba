"""Recording play: what all recorders share, and those for Gymnasium's envs. SB3's is in ``sb3/recorder.py``."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper, spaces
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper
from numpy.typing import ArrayLike

from sb3buf.buffers.nests import Nest, children, flatten, unflatten
from sb3buf.buffers.spaces import items_of, space_from_example
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.codecs.options import Arguments
from sb3buf.storage.inputs import as_numbers, fit_batch, fit_dtype
from sb3buf.storage.keys import subscripts

Infos = dict | list[dict]  # of a vector env: batches by name, or a dict for each env
Finals = dict[int, Nest]  # for each env whose episode a step has ended, the observation on which it ended
Begun = tuple[Nest, np.ndarray]  # a step under way: its actions, and the envs in which it is to be recorded


class Recorder:
    """The one recorder under the three wrappers, each of which only translates its env's calls.

    A wrapper calls ``_begin_call`` or ``_begin_step``, then the envs, and then ``_finish_reset`` or ``_finish_step``.
    Ctrl-C can strike anywhere, so a call counts as failed until its end.
    """

    _observation: Nest = None  # what the envs showed last
    _playing: np.ndarray | None = None  # the envs whose next step starts from _observation; None after a failed call
    _piped = False  # the envs are in other processes
    _unanswered = False  # answers to an earlier call may still lie in the pipes

    @property
    def buffer(self) -> TrajectoryBuffer:
        """The recording. Another of the same fields and envs may be assigned, and is then continued."""
        return self.__dict__["buffer"]  # where the wrappers around a VecRecorder look for it

    @buffer.setter
    def buffer(self, buffer: TrajectoryBuffer) -> None:
        self._go_on_with(buffer, self.buffer.space, self.buffer.batch_size)

    def _set_up(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        envs: int,
        buffer: int | TrajectoryBuffer,
        options: Arguments,
    ) -> None:
        """Start a recording of ``buffer`` steps for each env, or go on with ``buffer`` itself."""
        step = {
            "observation": observation_space,
            "action": action_space,
            "reward": np.float64(0),  # most vector envs give float64
            "terminated": False,
            "truncated": False,
            "terminal_observation": observation_space,
        }
        space = space_from_example(step)
        if not isinstance(buffer, TrajectoryBuffer):
            buffer = TrajectoryBuffer(space, envs, buffer, **options)
        elif options:
            raise ValueError(f"to go on with a buffer, give no options such as {list(options)}")
        self._go_on_with(buffer, space, envs)

    def _go_on_with(self, buffer: TrajectoryBuffer, space: spaces.Space, envs: int) -> None:
        """Record in this buffer from now on, if it holds the steps of that many envs in that space."""
        if not isinstance(buffer, TrajectoryBuffer):
            raise TypeError(f"a recorder's buffer must be a TrajectoryBuffer, not a {type(buffer).__name__}")
        if buffer.batch_size != envs or items_of(buffer.space) != items_of(space):
            raise ValueError(f"to go on with a buffer, give {buffer.batch_size} envs and its own spaces")
        _leave_gap(buffer)
        self.__dict__["buffer"] = buffer

    def _begin_call(self) -> np.ndarray:
        """Call this before the envs move. Returns which of them were playing."""
        if self._unanswered:
            raise RuntimeError(
                "a call to the envs' processes did not finish, so they may give its results as those of the next. "
                "Make the envs again, and give their new recorder this one's buffer"
            )
        playing = self._playing
        self._playing = None
        if playing is None:
            _leave_gap(self.buffer)
            playing = np.zeros(self.buffer.batch_size, np.bool_)
        self._unanswered = self._piped
        return playing

    def _begin_step(self, actions: Nest) -> Begun:
        if self._observation is None:
            raise RuntimeError(f"call reset() on the {type(self).__name__} before step()")
        return copy.deepcopy(actions), self._begin_call()  # an env may change its actions

    def _call_envs(self, call: Callable, *args: Any, **kwargs: Any) -> Any:
        """Call envs that may be in other processes. An ordinary error comes before sending or after receiving."""
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, MemoryError):
                self._unanswered = False
            raise

    def _finish_reset(self, observation: Nest, playing: np.ndarray, mask: ArrayLike = True) -> None:
        """Cut the running episodes of the envs in the mask, which now play from ``observation``."""
        self._unanswered = False
        mask = np.broadcast_to(mask, playing.shape)
        self.buffer.end_episodes(mask, cut=True)
        self._observation = copy.deepcopy(observation)  # some envs and wrappers reuse their array
        self._playing = playing | mask

    def _finish_step(self, begun: Begun, observation: Nest, outcome: tuple, finals: Finals, is_reset: bool) -> None:
        """Record a step.

        :param outcome: the rewards, and the flags ``terminated`` and ``truncated``.
        :param is_reset: the envs that the step has ended have also been reset, and show their first observation.
        """
        buffer = self.buffer
        actions, played = begun
        step = {"observation": self._observation, "action": actions}
        step["reward"], step["terminated"], step["truncated"] = outcome
        step["terminal_observation"] = _batch_of_finals(finals, buffer.space, buffer.batch_size)
        ended = np.zeros_like(played)
        ended[list(finals)] = True

        # The env's own word counts, and no key of its observations that is named like a mark.
        done = ended if buffer.end_fields is None else None
        buffer.add_batch(step, done, mask=played)
        unrecorded_ends = ended & ~played
        if unrecorded_ends.any():
            buffer.end_episodes(unrecorded_ends)  # what follows there begins an episode, even after a gap
        self._observation = copy.deepcopy(observation)
        self._playing = ~ended | is_reset


class EnvRecorder(Recorder, Wrapper):
    """Records one Gymnasium env in ``self.buffer``, and changes nothing that passes through.

    The steps and the arguments are those of :class:`VectorRecorder`. A step that follows an episode's end without a
    ``reset`` is left out as a reset. Without an ``Autoreset`` wrapper, one with a reward or an end is kept.
    """

    def __init__(self, env: Env, buffer: int | TrajectoryBuffer, **options: Any) -> None:
        if not isinstance(env, Env):
            raise TypeError(
                f"EnvRecorder takes one Gymnasium env, not a {type(env).__name__}. For a vector env, use "
                "VectorRecorder; for SB3's VecEnv, use VecRecorder"
            )
        super().__init__(env)
        self._set_up(env.observation_space, env.action_space, 1, buffer, options)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Nest, dict]:
        playing = self._begin_call()
        observation, info = self.env.reset(seed=seed, options=options)
        self._finish_reset(observation, playing)
        return observation, info

    def step(self, action: Nest) -> tuple[Nest, Any, bool, bool, dict]:
        follows_end = self._playing is not None and not self._playing[0]
        recorded_action, played = self._begin_step(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        finals = {0: observation} if terminated or truncated else {}
        if follows_end and (finals or reward != 0) and not self.has_wrapper_attr("autoreset"):
            # That was no reset: play goes on beyond the end.
            _leave_gap(self.buffer)
            played = ~played
        outcome = reward, terminated, truncated
        self._finish_step((recorded_action, played), observation, outcome, finals, is_reset=False)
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
        self._set_up(env.single_observation_space, env.single_action_space, env.num_envs, buffer, options)
        self._piped = isinstance(env.unwrapped, AsyncVectorEnv)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Nest, dict]:
        mask = True
        if options:
            mask = options.get("reset_mask", True)  # now, since the env takes it out
        playing = self._begin_call()
        observation, infos = self._call_envs(self.env.reset, seed=seed, options=options)
        self._finish_reset(observation, playing, mask)
        return observation, infos

    def step(self, actions: Nest) -> tuple[Nest, Any, Any, Any, dict]:
        playing = self._playing
        begun = self._begin_step(actions)
        observation, rewards, terminated, truncated, infos = self._call_envs(self.env.step, actions)
        self._unanswered = False
        ended = np.logical_or(as_numbers(terminated, "terminated"), as_numbers(truncated, "truncated"))
        mode = autoreset_mode(self.env, infos)

        # Where the mode is only presumed, the steps must bear it out.
        is_eventful = ended | (as_numbers(rewards, "rewards").ravel() != 0)
        if playing is not None and (is_eventful & ~playing).any() and not _named_mode(self.env):
            raise ValueError(
                "the env names no autoreset mode, so the step after an episode's end was taken for a reset. But that "
                "step had a reward or ended an episode. If the env resets in the ending step, its info must have "
                "'final_obs'; if not, set env.unwrapped.autoreset_mode to 'NextStep' or 'Disabled'"
            )
        has_finals = _finals_in(infos) is not None
        if mode == "NextStep" and has_finals and not getattr(self.env.unwrapped, "autoreset_mode", None):
            raise ValueError(
                "the env's metadata says that it resets on the next step, but its info has a final observation. Set "
                "env.unwrapped.autoreset_mode to 'SameStep' if it resets in the ending step, or else to 'NextStep'"
            )

        finals = final_observations(self.env, observation, ended, infos)
        self._finish_step(begun, observation, (rewards, terminated, truncated), finals, mode == "SameStep")
        return observation, rewards, terminated, truncated, infos


def autoreset_mode(env: VectorEnv, infos: Infos | None = None) -> str:
    """``"NextStep"``, ``"SameStep"`` or ``"Disabled"``, given the infos of a step.

    An env that names none resets in the ending step if that gives a final observation, as ManiSkill's does. Otherwise
    it resets on the next step, as those of Gymnasium 1.0 do.
    """
    mode = _named_mode(env)
    if mode:
        return mode
    if infos and _finals_in(infos) is not None:
        return "SameStep"
    return "NextStep"


def final_observations(env: VectorEnv, observation: Nest, ended: np.ndarray, infos: Infos) -> Finals:
    """For each env whose episode a step has ended, the observation on which it ended."""
    finals = {}
    for number in np.flatnonzero(ended).tolist():
        batch = observation
        if autoreset_mode(env, infos) == "SameStep":
            batch = _finals_in(infos)
        if batch is None:
            raise ValueError("the env resets in the step that ends an episode, but its info has no 'final_obs'")
        if batch is observation or children(batch):
            finals[number] = item_of(batch, env.single_observation_space, number)
        else:  # it has an entry for each env
            finals[number] = batch[number]
    return finals


def item_of(batch: Nest, space: spaces.Space, env: int) -> Nest:
    """One env's part of a batch of observations."""
    return unflatten({key: array[env] for key, array in flatten(batch, space).items()}, space)


def _named_mode(env: VectorEnv) -> str | None:
    # The metadata comes last. It belongs to the class of the envs inside, so another vector env of them overwrites it.
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    if mode is None:
        mode = env.metadata.get("autoreset_mode")
    return getattr(mode, "value", mode)


def _finals_in(infos: Infos) -> Nest:
    """The final observations in some infos, as a batch or with an entry for each env; or None if there are none."""
    if not isinstance(infos, list):
        # The second name is that of ManiSkill, and of Gymnasium before 1.0.
        return infos.get("final_obs", infos.get("final_observation"))
    finals = [_finals_in(info) for info in infos]
    return finals if any(final is not None for final in finals) else None


def _batch_of_finals(finals: Finals, step_space: Nest, envs: int) -> Nest:
    """A batch that has the final observations of some envs, and zeros for the others."""
    space = step_space["observation"]
    batch = {key: np.zeros((envs, *leaf.shape), leaf.dtype) for key, leaf in flatten(space).items()}
    for env, final in finals.items():
        for key, value in flatten(final, space).items():
            name = "the final observation" + subscripts(key)
            value = fit_batch(as_numbers(value, name), 1, batch[key].shape[1:], name)
            batch[key][env] = fit_dtype(value, batch[key].dtype, name)[0]
    return unflatten(batch, space)


def _leave_gap(buffer: TrajectoryBuffer) -> None:
    """Steps are missing here. No window may bridge them, and neither side is whole, unless a reset follows."""
    buffer.end_episodes(cut=True)
    buffer.ring.lacks_start.fill(True)
