"""Filling a replay buffer from a recording."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.names import ROLES
from sb3buf.buffers.spaces import observation_items
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.fields import Item, label, take_slots
from sb3buf.storage.inputs import piece_length

_OBSERVATIONS = "observation", "next_observation", "terminal_observation"
_FLAGS = "terminated", "truncated", "done"


def fill_replay(
    buffer: ReplayBuffer, recording: TrajectoryBuffer, *, names: Mapping[str, str] | None = None,
    scale_actions: bool = True,
) -> int:  # fmt: skip
    """Add a recording's transitions to a replay buffer, ours or SB3's, as an SB3 algorithm would have added them.

    Images are transposed where the buffer's channels lie on the other side. A step is left out if its next observation
    was not recorded, unless it terminated its episode; so are the last few that do not fill a row of ``n_envs``.

    :param names: the recording's field for some of ``observation``, ``action``, ``reward``, ``terminated``,
        ``truncated``, ``done``, ``next_observation`` and ``terminal_observation``. The usual names are found unaided.
    :param scale_actions: map a bounded Box of actions onto [-1, 1], which is how SB3's algorithms store them.
    :return: how many transitions were added.
    """
    if not isinstance(buffer, ReplayBuffer) or not isinstance(recording, TrajectoryBuffer):
        given = f"a {type(buffer).__name__} and a {type(recording).__name__}"
        raise TypeError(f"fill_replay takes a replay buffer and then a TrajectoryBuffer, not {given}")
    with recording._fields.lock:
        source = _Transitions(recording, buffer, names or {})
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


class _Transitions:
    """A recording seen as the transitions that a buffer takes. Its flags are (steps, envs), so places index them."""

    def __init__(self, recording: TrajectoryBuffer, buffer: ReplayBuffer, names: Mapping[str, str]) -> None:
        ring = self._ring = recording._ring
        roles = _find_roles({label(key): it for key, it in recording._fields.arrays[0].items()}, names)
        self._items = observation_items(buffer.observation_space)
        self._observations = {role: self._suited(roles[role], role) for role in _OBSERVATIONS if role in roles}
        self._action = _lone(roles["action"], "action", buffer.action_dim)
        self._reward = _lone(roles["reward"], "reward", 1)
        if self._action.dtype.kind == "f" and buffer.actions.dtype.kind != "f":
            raise ValueError(f"the recording's actions are {self._action.dtype}, but {buffer.action_space} is expected")

        flags = {role: _lone(roles[role], role, 1) for role in _FLAGS if role in roles}
        flags = {role: ring.in_order(np.asarray(it).reshape(ring.ends.shape) != 0) for role, it in flags.items()}
        steps, ends = np.arange(ring.longest)[:, None], ring.in_order(ring.ends)
        terminated, truncated, done = (flags.get(role, np.zeros_like(ends)) for role in _FLAGS)
        if flags.keys() <= {"truncated"} and (ends & ~truncated)[steps < ring.held - 1].any():
            advice = "no field that says why an episode ended; name one, as in names={'terminated': ...}"
            if not flags:
                raise ValueError(f"the recording has {advice}")
            warnings.warn(f"no step counts as terminal, for apart from time limits there is {advice}", stacklevel=3)
        self.terminated = terminated if "terminated" in flags else done & ~truncated
        self.ended = terminated | truncated | done
        self.last = self.ended | ends | (steps == ring.held - 1)
        has_final = self.ended if "terminal_observation" in roles else self.terminated
        self.usable = (steps < ring.held) & (~self.last | has_final | ("next_observation" in roles))

    def read(self, places: np.ndarray) -> tuple[dict[Any, np.ndarray], dict[Any, np.ndarray], np.ndarray, np.ndarray]:
        """The observations and next observations by key, the actions and the rewards."""
        if "next_observation" in self._observations:
            next_obs = self._observe("next_observation", places)
        else:  # with nothing recorded after it, a terminal step is followed by itself, which no target looks at
            next_obs = self._observe("observation", places + self._ring.envs * ~self.last.take(places))
            if "terminal_observation" in self._observations:
                ended = self.ended.take(places)
                for key, finals in self._observe("terminal_observation", places[ended]).items():
                    next_obs[key][ended] = finals
        actions, rewards = self._take(self._action, places), self._take(self._reward, places)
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
            items = self._take(array, places)
            found[key] = np.moveaxis(items, *move) if move else items.reshape(places.shape + self._items[key][0])
        return found

    def _take(self, array: Any, places: np.ndarray) -> np.ndarray:
        items = take_slots(array, self._ring.slots(self._ring.indices(places.ravel())))
        return items.reshape(places.shape + items.shape[1:])


def _find_roles(arrays: dict[str, Any], names: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """For each role that a field plays, its arrays by what remains of their names; "" for a lone one."""

    def under(name: str) -> dict[str, Any]:
        return {it[len(name) + 1 :]: array for it, array in arrays.items() if f"{it}/".startswith(f"{name}/")}

    if unknown := names.keys() - ROLES.keys():
        raise ValueError(f"names takes {', '.join(ROLES)}, not {sorted(unknown)}")
    roles = {}
    for role, usual in ROLES.items():
        candidates = [names[role]] if role in names else [it for it in usual if it not in names.values()]
        if found := next(filter(None, map(under, candidates)), None):
            roles[role] = found
        elif role in names or role in ("observation", "action", "reward"):
            raise ValueError(
                f"the recording has none of {candidates}, only {list(arrays)}; say which it is, as in "
                f"names={{{role!r}: ...}}"
            )
    return roles


def _lone(arrays: dict[str, Any], role: str, size: int) -> Any:
    if "" not in arrays or math.prod(arrays[""].shape[2:]) != size:
        found = f"shape {arrays[''].shape[2:]}" if "" in arrays else f"the keys {list(arrays)}"
        raise ValueError(f"the recording's {role} has {found}, but the buffer takes an array of size {size}")
    return arrays[""]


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
