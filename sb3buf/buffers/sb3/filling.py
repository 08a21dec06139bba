"""Filling a replay buffer from a recording."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.layouts import Layout, Names
from sb3buf.buffers.nests import flatten
from sb3buf.buffers.sb3.replay import cut_newest
from sb3buf.buffers.spaces import observation_items
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.atomic import finish
from sb3buf.storage.inputs import fit_dtype, piece_length

_OBSERVATIONS = "observation", "next_observation", "terminal_observation"
_OVERSHOOT = 10  # in widths of its range: how far a sensor may exceed its declared bounds, as many envs' do
_ROUNDING = 1e-5  # the same for an action, which SB3 can push beyond a bound when it unscales it


def fill_replay(
    buffer: ReplayBuffer, recording: TrajectoryBuffer, *, names: Names | None = None,
    offsets: Mapping[str, int] | None = None, scale_actions: bool = True,
) -> int:  # fmt: skip
    """Add a recording's transitions to a replay buffer, ours or SB3's, as an SB3 algorithm would have added them.

    Images are transposed where the buffer's channels lie on the other side. A step is left out if its next observation
    was not recorded, unless it terminated its episode; so are the last few that do not fill a row of ``n_envs``.
    Nothing is added if the recording can be read in two ways, or if a value does not fit the buffer's spaces.

    :param names: the recording's field for some of ``observation``, ``action``, ``reward``, ``terminated``,
        ``truncated``, ``done``, ``discount``, ``next_observation`` and ``terminal_observation``. The usual names are
        found unaided. None says that no field has that role.
    :param offsets: 1 for each of ``action``, ``reward`` and ``terminated`` that lies in the row after the observation
        that it belongs to. An episode's last row then has only its final observation, and its flags.
    :param scale_actions: map a bounded Box of actions onto [-1, 1], which is how SB3's algorithms store them.
    :return: how many transitions were added.
    """
    if not isinstance(buffer, ReplayBuffer) or not isinstance(recording, TrajectoryBuffer):
        given = f"a {type(buffer).__name__} and a {type(recording).__name__}"
        raise TypeError(f"fill_replay takes a replay buffer and then a TrajectoryBuffer, not {given}")
    with recording._fields.lock:
        source = _Transitions(recording, buffer, names or {}, offsets, scale_actions)
        usable = source.usable
        if isinstance(buffer, HerReplayBuffer):  # it reads the achieved goal even after a terminal step
            usable = usable & source.has_next
        places = _deal(usable, buffer.n_envs)
        if not len(places):
            return 0
        terminated = source.terminated.take(places)
        dones = source.ended.take(places) | terminated
        # Where a column stops following one episode, a time limit keeps n-step returns and HER from running on.
        stops = source.last.take(places) | (np.diff(places, axis=0, append=-1) != recording.batch_size)
        if buffer.handle_timeout_termination:
            dones |= stops
        else:
            _check_needs_no_cuts(buffer, (stops & ~dones).any())
        timeouts = dones & ~terminated
        length = piece_length(recording._fields.item_bytes * buffer.n_envs)
        for start in range(0, len(places), length):
            source.read(places[start : start + length])  # which checks the values
        _end_running_episodes(buffer)
        try:
            for start in range(0, len(places), length):
                obs, next_obs, actions, rewards = source.read(places[start : start + length])
                for at, row in enumerate(range(start, start + len(rewards))):
                    infos = [{"TimeLimit.truncated": it} for it in timeouts[row].tolist()]
                    buffer.add(_row(obs, at), _row(next_obs, at), actions[at], rewards[at], dones[row], infos)
        except BaseException:
            _end_running_episodes(buffer)
            raise
    return places.size


class _Transitions(Layout):
    """A recording's transitions, in the shapes that a buffer takes."""

    def __init__(
        self,
        recording: TrajectoryBuffer,
        buffer: ReplayBuffer,
        names: Names,
        offsets: Mapping[str, int] | None,
        scale_actions: bool,
    ) -> None:
        self._items = observation_items(buffer.observation_space)
        self._spaces = flatten(buffer.observation_space)
        self._action_space = buffer.action_space
        self._scale_actions = scale_actions
        super().__init__(recording, ["" if key is None else str(key) for key in self._items], names, offsets)
        self._observations = {it: self._suited(self.roles[it], it) for it in _OBSERVATIONS if it in self.roles}
        self._action, self._reward = self.lone("action", buffer.action_dim), self.lone("reward")
        self.judge()

    def read(self, places: np.ndarray) -> tuple[dict[Any, np.ndarray], dict[Any, np.ndarray], np.ndarray, np.ndarray]:
        """The observations and next observations by key, the actions and the rewards."""
        row = self._ring.envs
        if "next_observation" in self._observations:
            next_obs = self._observe("next_observation", places)
        else:  # with nothing recorded after it, a terminal step is followed by itself, which no target looks at
            next_obs = self._observe("observation", places + row * (self.final_rows | ~self.last.take(places)))
        if "terminal_observation" in self._observations:
            ended = self.ended.take(places)
            for key, finals in self._observe("terminal_observation", places[ended]).items():
                next_obs[key][ended] = finals
        actions = self.take(self._action, places + row * self.offsets.get("action", 0))
        rewards = self.take(self._reward, places + row * self.offsets.get("reward", 0))
        if np.isnan(rewards).any():
            raise ValueError("the recording's reward holds nan. If that is a dummy for a first row, give offsets")
        actions = self._fit_actions(actions.reshape(*places.shape, *(self._action_space.shape or ())))
        return self._observe("observation", places), next_obs, actions, rewards.reshape(places.shape)

    def _fit_actions(self, actions: np.ndarray) -> np.ndarray:
        space = self._action_space
        low, high = _bounds(space)
        fitted = fit_dtype(actions, np.dtype(space.dtype), "the recording's action")
        if not (isinstance(space, spaces.Box) and fitted.dtype.kind == "f" and space.is_bounded()):
            _check_bounds(fitted, low, high, "action", space)
            return fitted
        if not self._scale_actions:  # they may be scaled already
            low = np.minimum(low, -1)
            high = np.maximum(high, 1)
        _check_bounds(fitted, low, high, "action", space, _ROUNDING)
        if not self._scale_actions or ((low == -1) & (high == 1)).all():
            return fitted
        return 2.0 * ((actions - low) / (high - low)) - 1.0

    def _suited(self, arrays: dict[str, Any], role: str) -> dict[Any, tuple[Any, tuple[int, int] | None]]:
        """For each of the buffer's keys, the recording's array and the channel axis to move, or an error."""
        suited = {}
        for key, (shape, _) in self._items.items():
            if (name := "" if key is None else str(key)) not in arrays:
                needed, found = ("one array" if it == [""] else f"the keys {it}" for it in ([name], list(arrays)))
                raise ValueError(f"the buffer needs {needed}, but the recording's {role} has {found}")
            suited[key] = arrays[name], _channel_move(arrays[name].shape[2:], shape, f"{role} {name}".strip())
        return suited

    def _observe(self, role: str, places: np.ndarray) -> dict[Any, np.ndarray]:
        found = {}
        for key, (array, move) in self._observations[role].items():
            shape, dtype = self._items[key]
            name = role if key is None else f"{role} {key}"
            items = fit_dtype(self.take(array, places), dtype, f"the recording's {name}")
            found[key] = np.moveaxis(items, *move) if move else items.reshape(places.shape + shape)
            space = self._spaces[key]
            is_sensor = dtype.kind == "f" and len(shape) < 3
            _check_bounds(found[key], *_bounds(space), name, space, _OVERSHOOT * is_sensor)
        return found


def _bounds(space: spaces.Space) -> tuple[Any, Any]:
    """The least and the greatest value of each element."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, np.add(space.start, space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, np.add(space.start, space.nvec) - 1
    return 0, 1


def _check_bounds(values: np.ndarray, low: Any, high: Any, name: str, space: spaces.Space, slack: float = 0) -> None:
    if slack:
        with np.errstate(over="ignore"):
            margin = slack * (high - low)
            low = low - margin
            high = high + margin
    inside = (values >= low) & (values <= high)
    if not inside.all():
        raise ValueError(
            f"the recording's {name} holds {values[~inside][0]}, which lies outside the buffer's {space!s:.120}. "
            "Rescale or clip the data, or give the buffer a space that holds it"
        )


def _channel_move(found: tuple[int, ...], shape: tuple[int, ...], name: str) -> tuple[int, int] | None:
    if [length for length in found if length != 1] == [length for length in shape if length != 1]:
        return None
    for move in ((-1, -3), (-3, -1)) if len(found) >= 3 else ():
        if np.moveaxis(np.broadcast_to(0, found), *move).shape == shape:
            return move
    raise ValueError(f"the recording's {name} has shape {found}, but the buffer's has {shape}")


def _deal(usable: np.ndarray, envs: int) -> np.ndarray:
    """The usable places as (rows, envs), in long runs of one recorded env; each in its own column, if they match."""
    rows, recorded = int(usable.sum()) // envs, usable.shape[1]
    runs = [np.flatnonzero(usable[:, env]) * recorded + env for env in range(recorded)]
    kept = rows if recorded == envs else 0
    spare, dealt = np.concatenate([run[kept:] for run in runs]), np.empty((rows, envs), np.int64)
    for env in range(envs):
        own = runs[env % recorded][:kept]
        borrowed, spare = np.split(spare, [rows - len(own)])
        dealt[:, env] = np.concatenate([own, borrowed])
    return dealt


def _check_needs_no_cuts(buffer: ReplayBuffer, has_cuts: bool) -> None:
    """Without time limits, a buffer has no way to mark a cut. That is harmless unless it reads on into the next row."""
    reads_on = getattr(buffer, "n_steps", 1) > 1 or buffer.optimize_memory_usage or isinstance(buffer, HerReplayBuffer)
    is_running = buffer.size() and not buffer.dones[buffer.pos - 1].all()
    if reads_on and (has_cuts or is_running):
        raise ValueError(
            "an episode of the recording or of the buffer stops before its end, and this buffer would run on from "
            "there into other data. Make it with handle_timeout_termination=True and optimize_memory_usage=False"
        )


def _end_running_episodes(buffer: ReplayBuffer) -> None:
    """What the buffer holds does not go on in what is added next."""
    if buffer.size() and buffer.handle_timeout_termination:
        finish(cut_newest, buffer)


def _row(arrays: dict[Any, np.ndarray], at: int) -> Any:
    return arrays[None][at] if None in arrays else {key: array[at] for key, array in arrays.items()}
