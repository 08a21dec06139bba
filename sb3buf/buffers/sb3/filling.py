"""Filling a replay buffer from a recording."""

from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.her import HerReplayBuffer

from sb3buf.buffers.nests import flatten
from sb3buf.buffers.roles import Names, Roles
from sb3buf.buffers.sb3.inner import Nest, as_nest, by_key, row_of
from sb3buf.buffers.sb3.replay import CompressedReplayBuffer, cut_newest
from sb3buf.buffers.spaces import observation_items
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.buffers.transitions import RowOffsets, Transitions, in_pieces
from sb3buf.storage.atomic import atomically
from sb3buf.storage.inputs import fit_dtype
from sb3buf.storage.keys import Key, Shape

Bound: TypeAlias = Any  # a number, or an array of one for each element
Writes: TypeAlias = list[tuple[np.ndarray, np.ndarray]]  # each of a buffer's arrays, with its new rows

_OBSERVATION_ROLES = "observation", "next_observation", "terminal_observation"
_OVERSHOOT = 10  # in widths of its range: how far a sensor may exceed its declared bounds, as many envs' do
_ROUNDING = 1e-5  # likewise for an action, which SB3 can push beyond a bound when it unscales it
_PLAIN_ADDS = ReplayBuffer.add, DictReplayBuffer.add, CompressedReplayBuffer.add  # these only write a row of each array


class _Steps(NamedTuple):
    """What several calls of ``add`` store, as (steps, envs, ...), under the names of the buffer's attributes."""

    observations: Nest
    next_observations: Nest
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray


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
    if names is None:
        names = {}
    with recording.lock:
        keys = observation_items(buffer.observation_space)
        roles = Roles(recording.fields, [_key_name(key) for key in keys], names)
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
                _add_steps(buffer, _Steps(obs, next_obs, actions[piece], rewards[piece], dones[piece], timeouts[piece]))
        except BaseException:
            _end_running_episodes(buffer)
            raise
    return rows.size


def _add_steps(buffer: ReplayBuffer, steps: _Steps) -> None:
    """Leave a buffer as a call of ``add`` for each step would."""
    _add_step(buffer, steps, 0)  # which raises if the buffer takes no step at all, as with a read-only array
    lock = buffer.store_budget.lock if isinstance(buffer, CompressedReplayBuffer) else nullcontext()
    with lock:
        writes = _plain_writes(buffer, steps)
        if writes:
            atomically(_write_rows, buffer, buffer.pos, writes)
            return
    for step in range(1, len(steps.dones)):
        _add_step(buffer, steps, step)


def _add_step(buffer: ReplayBuffer, steps: _Steps, step: int) -> None:
    *arguments, timeouts = (row_of(values, step) for values in steps)
    infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts.tolist()]
    buffer.add(*arguments, infos)


def _plain_writes(buffer: ReplayBuffer, steps: _Steps) -> Writes | None:
    """What ``add`` would write for the steps after the first; or None, if it might do anything else."""
    if "add" in vars(buffer) or type(buffer).add not in _PLAIN_ADDS or buffer.optimize_memory_usage:
        return None
    if isinstance(buffer, CompressedReplayBuffer) and buffer.codec_arguments()["dtypes"]["elem_type"]:
        return None  # add checks each value against that

    by_name = steps._asdict()
    by_name["actions"] = steps.actions.reshape(*steps.dones.shape, buffer.action_dim)
    if not buffer.handle_timeout_termination:
        del by_name["timeouts"]  # SB3's add leaves these as they are
        if isinstance(buffer, CompressedReplayBuffer):
            by_name["timeouts"] = np.zeros_like(steps.timeouts)

    writes: Writes = []
    for name, nest in by_name.items():
        for key, values in by_key(nest).items():
            # An array may be compressed, or a user may have put any other in its place.
            array = by_key(getattr(buffer, name))[key]
            if type(array) is not np.ndarray or array.shape != (buffer.buffer_size, *values.shape[1:]):
                return None
            if any(np.may_share_memory(array, other) for other, _ in writes):
                return None
            try:
                writes.append((array, fit_dtype(values[1:], array.dtype, name)))
            except ValueError:  # our add refuses such a value, and SB3's casts it
                return None
    return writes


def _write_rows(buffer: ReplayBuffer, start: int, writes: Writes) -> None:
    """Write rows from a position on, and move the buffer's position past them. It may be repeated."""
    size = buffer.buffer_size
    stop = start + len(writes[0][1])
    rows = np.arange(start, stop)[-size:] % size  # any earlier ones would be overwritten
    for array, values in writes:
        array[rows] = values[-size:]
    if stop >= size:
        buffer.full = True
    buffer.pos = stop % size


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
        checked = [slice(0)]  # no rows are needed to check the shapes
        if not self._always_fits:
            checked += pieces
        for piece in checked:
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


def _bounds(space: spaces.Space) -> tuple[Bound, Bound]:
    """The least and the greatest value of each element."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, np.add(space.start, space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, np.add(space.start, space.nvec) - 1
    return 0, 1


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
