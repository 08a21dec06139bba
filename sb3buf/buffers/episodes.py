"""Where episodes end. One rule serves every way in which steps arrive:

1. What the caller states wins outright: ``done``, ``first`` or ``end_fields``.
2. Otherwise the marks in ``names.py`` count.
3. Where a next observation is not the following step's, the episode is cut.
4. Where two readings remain, an error is raised before anything is stored.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from sb3buf.buffers.names import END_FLAGS, EPISODE_NUMBERS, ROLES, START_FLAGS, last_name, next_step_keys, role_of
from sb3buf.buffers.ring import Flags
from sb3buf.storage.keys import Item, Key, Row, label, path

EndFields = str | Sequence[str] | None

# The flags that speak of the episode itself. Further down in a nest, one may be that of an agent, a life or a goal.
_OF_THE_EPISODE = re.compile(r"(next[/.])?[^/.]+|.*TimeLimit[/.]truncated")
# Some envs number their reasons for being done, but a timeout of 30 is no flag.
_ZERO_OR_ONE = {*START_FLAGS, *END_FLAGS} - set(ROLES["done"])
_ADVICE = "Name the flags that end episodes as end_fields=[...], or pass done=; from_arrays also takes first="


class EpisodeRule:
    """The rule for steps that have these items. Its methods take some steps as (count, *item) by key.

    :ivar end_fields: the names that the caller has stated, or None.
    :ivar earlier_keys: the fields that :meth:`between` reads in the earlier step. Without any, it has nothing to find.
    """

    def __init__(self, items: Mapping[Key, Item], end_fields: EndFields = None) -> None:
        scalars = {key: label(key) for key, (shape, _) in items.items() if key is not None and math.prod(shape) == 1}
        self.end_fields: list[str] | None = None
        self._starts: dict[Key, str] = {}  # the names of the marks that show an end only in the following step
        self._ambiguous_keys: list[Key] = []  # marks that must agree with the others, but do not count on their own
        self._pairs: dict[Key, Key] = {}  # for each next observation, what it should equal in the following step

        if end_fields is not None:
            if isinstance(end_fields, str):
                end_fields = [end_fields]
            self.end_fields = [str(name) for name in end_fields]
            names = list(scalars.values())
            unknown = [name for name in self.end_fields if name not in names]
            if unknown:
                raise ValueError(f"end_fields names {unknown}, but the fields of one number are {names}")
            self._end_keys = [key for key in scalars if label(key) in self.end_fields]
        else:
            # Where there is a next/done, the plain one speaks of the step before.
            superseded = next_step_keys(items).values()
            flags = [key for key in items if last_name(label(key)) in END_FLAGS and key not in superseded]
            self._end_keys = [key for key in flags if key in scalars and _OF_THE_EPISODE.fullmatch(label(key))]
            self._starts = {key: name for key, name in scalars.items() if is_start_mark(name)}
            self._pairs = _observation_pairs(items)
            self._ambiguous_keys = [key for key in flags if key not in self._end_keys]
            if not (self._end_keys or self._starts or self._pairs):  # play may go on after a discount of 0, or not
                self._ambiguous_keys += [key for key in scalars if role_of(label(key)) == "discount"]

        self.earlier_keys = [*self._starts, *self._ambiguous_keys, *self._pairs]
        if self._starts:
            self.earlier_keys += self._end_keys

    def ends(self, steps: Row, count: int) -> Flags:
        """Which steps say themselves that they end an episode."""
        ends = np.zeros(count, np.bool_)
        for key in self._end_keys:
            flags = steps[key].ravel()
            if self.end_fields is None:
                _check_flags(key, flags)
            np.logical_or(ends, flags, out=ends)
        return ends

    def plainly_follows(self, earlier: Row, later: Row) -> bool:
        """A quick way past :meth:`between`: there are only observations to compare, and their bytes are the same."""
        if self._starts or self._ambiguous_keys:
            return False
        return all(earlier[follower].tobytes() == later[leader].tobytes() for follower, leader in self._pairs.items())

    def between(self, earlier: Row, later: Row, ended: Flags, follows: Flags) -> tuple[Flags, Flags]:
        """Which of the later steps show that a running episode is over, and which may lack the start of their own.

        :param ended: the earlier steps that are known to end an episode.
        :param follows: false where a later step has no earlier one.
        """
        running = follows & ~ended
        starts = np.zeros(len(ended), np.bool_)
        cuts = starts.copy()

        marks = {key: marks_end(name, earlier[key], later[key]) for key, name in self._starts.items()}
        for marked in marks.values():
            starts |= marked & running
        for key, marked in marks.items():
            _check_flags(key, later[key])
            flagged = self.ends(earlier, len(ended)) & ended & follows
            if np.count_nonzero((flagged | starts) & ~marked):
                raise ValueError(f"{label(key)!r} says that an episode goes on where another mark ends it. {_ADVICE}")
            # An env's very first step may say that it begins no episode.
            if last_name(self._starts[key]) in START_FLAGS:
                cuts |= ~follows & ~marked

        running &= ~starts
        for follower, leader in self._pairs.items():
            cuts |= differ(earlier[follower], later[leader]) & running
        for key in self._ambiguous_keys:
            if np.count_nonzero(marks_end(label(key), earlier[key], later[key]) & running & ~cuts):
                raise ValueError(f"{label(key)!r} may mark the end of an episode, but nothing else does. {_ADVICE}")
        return starts | (cuts & follows), cuts


def is_mark(name: str) -> bool:
    """Whether a field of this name says where episodes end."""
    return last_name(name) in END_FLAGS or is_start_mark(name)


def describes_step(name: str) -> bool:
    """Whether this is a usual name for a part of a step."""
    return bool(role_of(name)) or is_mark(name)


def is_start_mark(name: str) -> bool:
    """Whether a field of this name shows an episode's end only once the following step has come."""
    # Further down in a nest, `first` is more likely the first of several things.
    if name.endswith(("/first", ".first")) or name.startswith("next"):
        return False
    return last_name(name) in (*START_FLAGS, *EPISODE_NUMBERS, "step_type")


def marks_end(name: str, earlier: np.ndarray, later: np.ndarray) -> Flags:
    """Where a mark says that an episode ends between two steps."""
    word = last_name(name)
    if word in EPISODE_NUMBERS:
        goes_on = earlier == later
    elif word in START_FLAGS:
        goes_on = later != 1
    elif word == "step_type":
        goes_on = earlier != 2  # dm_env's LAST
    elif word in ROLES["discount"]:
        goes_on = earlier != 0
    else:
        goes_on = earlier == 0
    return ~any_in_item(goes_on)  # there may be a flag for each agent


def differ(items: np.ndarray, others: np.ndarray) -> Flags:
    """Which of some items are not the same as the others. Floats count at the precision of the shorter."""
    if items.dtype.kind == others.dtype.kind == "f":
        shorter = min(items.dtype, others.dtype)
        different = items.astype(shorter, copy=False) != others.astype(shorter, copy=False)
        different &= ~(np.isnan(items) & np.isnan(others))
    else:
        different = items != others
    return any_in_item(different)


def any_in_item(items: np.ndarray) -> Flags:
    """Which of (count, *item) have an element that is not zero."""
    return np.logical_or.reduce(items, axis=tuple(range(1, items.ndim)))


def _check_flags(key: Key, values: np.ndarray) -> None:
    if values.dtype.kind == "b":
        return
    if np.count_nonzero(values) != np.count_nonzero(values == 1) and last_name(label(key)) in _ZERO_OR_ONE:
        raise ValueError(f"{label(key)!r} is named like a flag that marks episodes, but is neither 0 nor 1. {_ADVICE}")


def _observation_pairs(items: Mapping[Key, Item]) -> dict[Key, Key]:
    """For each next observation, the observation of the same shape that it follows."""
    shapes = {key: shape for key, (shape, _) in items.items() if key is not None}
    observations = [key for key in shapes if _is_observation(key)]
    if not observations:  # then any array may be one, as `pixels` is, but not a number such as a `value`
        observations = [key for key in shapes if math.prod(shapes[key]) > 1 and not role_of(label(key))]

    # The usual names need not match, as in `new_obs` and `observations`.
    leaders = next_step_keys(items)
    by_rest = {path(key)[1:]: key for key in observations if path(key)[0] in ROLES["observation"]}
    pairs = {}
    for key, shape in shapes.items():
        leader = leaders.get(key)
        if path(key)[0] in ROLES["next_observation"]:
            leader = by_rest.get(path(key)[1:], leader)
        # A `next_piece` within the observation is something that the agent sees.
        if leader in observations and shapes[leader] == shape and not _is_observation(key):
            pairs[key] = leader
    return pairs


def _is_observation(key: Key) -> bool:
    return re.split("[/.]", label(key))[0] in ROLES["observation"]
