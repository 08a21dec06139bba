"""Filling a replay buffer from a recording."""

from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.roles import Names, Roles
from sb3buf.buffers.sb3.bulk import Steps, add_steps
from sb3buf.buffers.sb3.inner import as_nest
from sb3buf.buffers.sb3.replay import cut_newest
from sb3buf.buffers.spaces import observation_items
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.buffers.transitions import RowOffsets, Transitions, in_pieces
from sb3buf.storage.atomic import atomically
from sb3buf.storage.inputs import fit_dtype
from sb3buf.storage.keys import Key, Shape

Bound: TypeAlias = Any  # a number, or an array of one for each element

_OBSERVATION_ROLES = "observation", "next_observation", "terminal_observation"
_OVERSHOOT = 10  # in widths of its range: how far a sensor may exceed its declared bounds, as many envs' do
_ROUNDING = 1e-5  # likewise for an action, which SB3 can push beyond a bound when it unscales it


def fill_replay(
    buffer: ReplayBuffer,
    recording: TrajectoryBuffer,
    *,
    names: Names | None = None,
    offsets: RowOffsets | None = None,
    scale_actions: bool = True,
) -> int:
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
    with recording.lock:
        keys = observation_items(buffer.observation_space)
        roles = Roles(recording.fields, [_key_name(key) for key in keys], names or {})
        transitions = Transitions(recording, roles, offsets)
        usable = transitions.usable
        if isinstance(buffer, HerReplayBuffer):  # it reads the achieved goal even after a terminal step
            usable = transitions.has_next
        rows = _deal(np.flatnonzero(usable), transitions.envs[usable], recording.batch_size, buffer.n_envs)

        # All that can be refused comes before the first add.
        pieces = in_pieces(rows, *roles.arrays.values())
        readers = {key: _ObservationReader(transitions, buffer.observation_space, key) for key in keys}
        for reader in readers.values():
            reader.check(rows, pieces)
        actions = transitions.values("action", rows, buffer.action_dim)
        actions = _fit_actions(actions, buffer.action_space, scale_actions)
        rewards = transitions.values("reward", rows).reshape(rows.shape)
        if np.isnan(rewards).any():
            raise ValueError("the recording's reward holds nan. If that is a dummy for a first row, give offsets")
        if not rows.size:
            return 0
        dones = _dones(buffer, transitions, rows)
        timeouts = dones & ~transitions.terminated[rows]

        _end_running_episodes(buffer)
        try:
            for piece in pieces:
                obs = as_nest({key: reader.obs(rows[piece]) for key, reader in readers.items()})
                next_obs = as_nest({key: reader.next_obs(rows[piece]) for key, reader in readers.items()})
                add_steps(buffer, Steps(obs, next_obs, actions[piece], rewards[piece], dones[piece], timeouts[piece]))
        except BaseException:
            _end_running_episodes(buffer)
            raise
    return rows.size


class _ObservationReader:
    """Reads one key of a buffer's space from (steps, envs) rows, in its shape and dtype; or raises ValueError."""

    def __init__(self, transitions: Transitions, space: spaces.Space, key: Key) -> None:
        self._transitions = transitions
        self._key = _key_name(key)
        self._space = flatten(space)[key]
        self._shape, self._dtype = observation_items(space)[key]
        # Any byte fits an image, so images of bytes are decoded only once, to be added.
        roles = transitions.roles
        dtypes = {roles.array(role, self._key).dtype.name for role in _OBSERVATION_ROLES if role in roles}
        self._always_fits = dtypes == {"uint8"} and is_image_space(self._space)

    def check(self, rows: np.ndarray, pieces: list[slice]) -> None:
        """Raise if reading some pieces of the rows would."""
        if self._always_fits:
            pieces = [slice(0)]  # no rows are needed to check the shapes
        for piece in pieces:
            self.next_obs(rows[piece])
            self.obs(rows[piece])

    def obs(self, rows: np.ndarray, role: str = "observation") -> np.ndarray:
        name = f"the recording's {role} {self._key}".strip()
        array = self._transitions.roles.array(role, self._key)
        items = _fit_shape(self._transitions.take(array, rows), rows.shape, self._shape, name)
        if self._always_fits:
            return items
        items = fit_dtype(items, self._dtype, name)
        is_sensor = self._dtype.kind == "f" and len(self._shape) < 3
        slack = _OVERSHOOT if is_sensor else 0
        _check_bounds(items, *_bounds(self._space), slack, name, self._space)
        return items

    def next_obs(self, rows: np.ndarray) -> np.ndarray:
        transitions = self._transitions
        if "next_observation" in transitions.roles:
            items = self.obs(rows, "next_observation")
        else:
            # With nothing recorded after it, a terminal step is followed by itself, which no target looks at.
            is_followed = transitions.has_final_rows | ~transitions.is_last[rows]
            items = self.obs(np.where(is_followed, rows + 1, rows))
        if "terminal_observation" in transitions.roles:
            ended = transitions.ended[rows]
            items[ended] = self.obs(rows[ended], "terminal_observation")
        return items


def _key_name(key: Key) -> str:
    """A key of the buffer's observations, as :class:`Roles` names it."""
    return "" if key is None else str(key)


def _deal(rows: np.ndarray, their_envs: np.ndarray, recorded_envs: int, envs: int) -> np.ndarray:
    """Rows as (steps, envs), in long runs of one recorded env. If the envs match, each keeps its own column."""
    steps = len(rows) // envs
    if recorded_envs != envs:
        return rows[: steps * envs].reshape(envs, steps).T
    dealt = np.full((envs, steps), -1)
    step_in_env = np.arange(len(rows)) - np.searchsorted(their_envs, their_envs)
    fits = step_in_env < steps
    dealt[their_envs[fits], step_in_env[fits]] = rows[fits]
    # The longer envs fill up the shorter.
    gaps = dealt < 0
    dealt[gaps] = rows[~fits][: gaps.sum()]
    return dealt.T


def _dones(buffer: ReplayBuffer, transitions: Transitions, rows: np.ndarray) -> np.ndarray:
    """The buffer's done flags for some (steps, envs) rows."""
    dones = transitions.ended[rows] | transitions.terminated[rows]
    # Where a column stops following one episode, a time limit keeps n-step returns and HER from running on.
    stops = transitions.is_last[rows] | (np.diff(rows, axis=0, append=-1) != 1)
    if buffer.handle_timeout_termination:
        return dones | stops

    # Without time limits, a buffer has no way to mark a cut. That is harmless unless it reads on into the next row.
    reads_on = getattr(buffer, "n_steps", 1) > 1 or buffer.optimize_memory_usage or isinstance(buffer, HerReplayBuffer)
    is_running = buffer.size() and not buffer.dones[buffer.pos - 1].all()
    if reads_on and (is_running or (stops & ~dones).any()):
        raise ValueError(
            "an episode of the recording or of the buffer stops before its end, and this buffer would run on from "
            "there into other data. Make it with handle_timeout_termination=True and optimize_memory_usage=False"
        )
    return dones


def _end_running_episodes(buffer: ReplayBuffer) -> None:
    """What the buffer holds does not go on in what is added next."""
    if buffer.size() and buffer.handle_timeout_termination:
        atomically(cut_newest, buffer)


def _fit_shape(items: np.ndarray, lead: Shape, shape: Shape, name: str) -> np.ndarray:
    """Items as (*lead, *shape). Axes of length 1 may come or go, and channels may move to the other side."""
    found = items.shape[len(lead) :]
    if [length for length in found if length != 1] == [length for length in shape if length != 1]:
        return items.reshape(lead + shape)
    if len(found) >= 3:
        for moved in (np.moveaxis(items, -1, -3), np.moveaxis(items, -3, -1)):
            if moved.shape == lead + shape:
                return moved
    raise ValueError(f"{name} has shape {found}, but the buffer's has {shape}")


def _fit_actions(actions: np.ndarray, space: Any, scale: bool) -> np.ndarray:
    """Actions of (steps, envs, ...) as an SB3 algorithm would store them."""
    name = "the recording's action"
    actions = actions.reshape(actions.shape[:2] + space.shape)
    fitted = fit_dtype(actions, space.dtype, name)
    low, high = _bounds(space)
    is_continuous = space.dtype.kind == "f" and space.is_bounded()
    if is_continuous and not scale:  # they may be scaled already
        low = np.minimum(low, -1)
        high = np.maximum(high, 1)
    slack = _ROUNDING if is_continuous else 0
    _check_bounds(fitted, low, high, slack, name, space)
    if is_continuous and scale and ((low != -1) | (high != 1)).any():
        return 2.0 * ((actions - low) / (high - low)) - 1.0
    return fitted


def _bounds(space: Any) -> tuple[Bound, Bound]:
    """The least and the greatest value of each element."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + count - 1


def _check_bounds(values: np.ndarray, low: Bound, high: Bound, slack: float, name: str, space: spaces.Space) -> None:
    """Refuse values that lie outside some bounds by more than ``slack`` widths of their range."""
    if slack:
        with np.errstate(over="ignore"):
            margin = slack * (high - low)
            low = low - margin
            high = high + margin
    inside = (values >= low) & (values <= high)
    if not inside.all():
        raise ValueError(
            f"{name} holds {values[~inside][0]}, which lies outside the buffer's {space!s:.120}. "
            "Rescale or clip the data, or give the buffer a space that holds it"
        )
