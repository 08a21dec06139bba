"""Filling a replay buffer from a recording."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.layouts import Layout
from sb3buf.buffers.spaces import observation_items
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.fields import Item
from sb3buf.storage.inputs import piece_length

_OBSERVATIONS = "observation", "next_observation", "terminal_observation"


def fill_replay(
    buffer: ReplayBuffer, recording: TrajectoryBuffer, *, names: Mapping[str, str] | None = None,
    offsets: Mapping[str, int] | None = None, scale_actions: bool = True,
) -> int:  # fmt: skip
    """Add a recording's transitions to a replay buffer, ours or SB3's, as an SB3 algorithm would have added them.

    Images are transposed where the buffer's channels lie on the other side. A step is left out if its next observation
    was not recorded, unless it terminated its episode; so are the last few that do not fill a row of ``n_envs``.

    :param names: the recording's field for some of ``observation``, ``action``, ``reward``, ``terminated``,
        ``truncated``, ``done``, ``discount``, ``next_observation`` and ``terminal_observation``. The usual names are
        found unaided.
    :param offsets: 1 for each of ``action``, ``reward`` and ``terminated`` that lies in the row after the observation
        that it belongs to. An episode's last row then has only its final observation, and its flags.
    :param scale_actions: map a bounded Box of actions onto [-1, 1], which is how SB3's algorithms store them.
    :return: how many transitions were added.
    """
    if not isinstance(buffer, ReplayBuffer) or not isinstance(recording, TrajectoryBuffer):
        given = f"a {type(buffer).__name__} and a {type(recording).__name__}"
        raise TypeError(f"fill_replay takes a replay buffer and then a TrajectoryBuffer, not {given}")
    with recording._fields.lock:
        source = _Transitions(recording, buffer, names or {}, offsets)
        for doubt in source.doubts:
            warnings.warn(doubt, stacklevel=2)
        places = _deal(source.usable, buffer.n_envs)
        if not len(places):
            return 0
        # Where a column stops following one episode, a time limit keeps n-step returns and HER from running on.
        stops = source.last.take(places)
        stops |= np.diff(places, axis=0, append=-1) != recording.batch_size
        dones = stops if _marks_stops(buffer) else source.ended.take(places)
        timeouts = dones & ~source.terminated.take(places)
        _end_running_episodes(buffer)
        length = piece_length(recording._fields.item_bytes * buffer.n_envs)
        try:
            for start in range(0, len(places), length):
                obs, next_obs, actions, rewards = source.read(places[start : start + length])
                actions = _scaled(actions, buffer.action_space) if scale_actions else actions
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
        self, recording: TrajectoryBuffer, buffer: ReplayBuffer, names: Mapping[str, str],
        offsets: Mapping[str, int] | None,
    ) -> None:  # fmt: skip
        self._items = observation_items(buffer.observation_space)
        super().__init__(recording, ["" if key is None else str(key) for key in self._items], names, offsets)
        self._observations = {it: self._suited(self.roles[it], it) for it in _OBSERVATIONS if it in self.roles}
        self._action, self._reward = self.lone("action", buffer.action_dim), self.lone("reward")
        if self._action.dtype.kind == "f" and buffer.actions.dtype.kind != "f":
            raise ValueError(f"the recording's actions are {self._action.dtype}, but {buffer.action_space} is expected")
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
        return self._observe("observation", places), next_obs, actions, rewards.reshape(places.shape)

    def _suited(self, arrays: dict[str, Any], role: str) -> dict[Any, tuple[Any, tuple[int, int] | None]]:
        """For each of the buffer's keys, the recording's array and the channel axis to move, or an error."""
        suited = {}
        for key, item in self._items.items():
            if (name := "" if key is None else str(key)) not in arrays:
                needed, found = ("one array" if it == [""] else f"the keys {it}" for it in ([name], list(arrays)))
                raise ValueError(f"the buffer needs {needed}, but the recording's {role} has {found}")
            suited[key] = arrays[name], _channel_move(arrays[name], item, f"{role} {name}".strip())
        return suited

    def _observe(self, role: str, places: np.ndarray) -> dict[Any, np.ndarray]:
        found = {}
        for key, (array, move) in self._observations[role].items():
            items = self.take(array, places)
            found[key] = np.moveaxis(items, *move) if move else items.reshape(places.shape + self._items[key][0])
        return found


def _channel_move(array: Any, item: Item, name: str) -> tuple[int, int] | None:
    (shape, dtype), found = item, array.shape[2:]
    if not (np.can_cast(array.dtype, dtype) or array.dtype.kind == dtype.kind == "f"):
        raise ValueError(f"the recording's {name} is {array.dtype}, which the buffer's {dtype} cannot hold")
    if shape in (found, (*found, 1)):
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


def _marks_stops(buffer: ReplayBuffer) -> bool:
    """Whether to end an episode that was only cut. Without time limits that is harmful, but running on can be worse."""
    reads_next_row = buffer.optimize_memory_usage or isinstance(buffer, HerReplayBuffer)
    return buffer.handle_timeout_termination or reads_next_row


def _end_running_episodes(buffer: ReplayBuffer) -> None:
    """What the buffer holds does not go on in what is added next."""
    if isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif buffer.size() and _marks_stops(buffer):
        newest = (buffer.pos - 1) % buffer.buffer_size
        running = buffer.dones[newest] == 0
        buffer.dones[newest, running], buffer.timeouts[newest, running] = 1, buffer.handle_timeout_termination


def _scaled(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    if not isinstance(space, spaces.Box) or not space.is_bounded() or ((space.low == -1) & (space.high == 1)).all():
        return actions
    return 2.0 * ((actions.reshape(actions.shape[:2] + space.shape) - space.low) / (space.high - space.low)) - 1.0


def _row(arrays: dict[Any, np.ndarray], at: int) -> Any:
    return arrays[None][at] if None in arrays else {key: array[at] for key, array in arrays.items()}
