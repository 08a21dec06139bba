"""Where episodes end. One rule serves every way in which steps arrive:

1. What the caller states wins outright: ``done``, ``first`` or ``end_fields``.
2. Otherwise the marks in ``names.py`` count.
3. Where a next observation is not the following step's, the episode is cut.
4. Where two readings remain, an error is raised before anything is stored.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3buf.buffers.names import END_FLAGS, EPISODE_NUMBERS, ROLES, START_FLAGS, last_name, next_step_keys, role_of
from sb3buf.buffers.sources import Arrays
from sb3buf.storage.fields import Item, Row, label, path
from sb3buf.storage.inputs import piece_length

# Further down in a nest, a flag may be that of one agent, one life or one goal.
_EPISODES_OWN = re.compile(r"(next[/.])?[^/.]+|.*TimeLimit[/.]truncated")
_PLAIN_FLAGS = {*START_FLAGS, *END_FLAGS} - set(ROLES["done"])
_ADVICE = "Name the flags that end episodes as end_fields=[...], or pass done=; from_arrays also takes first="


class EpisodeRule:
    """The rule for steps that have these items. Its methods take some steps as (count, *item) by key.

    :ivar end_keys: the fields that :meth:`ends` reads.
    :ivar earlier_keys: those that :meth:`between` reads in the earlier step. Without any, it has nothing to find.
    :ivar pairs: for each next observation, the observation that it should equal in the following step.
    """

    def __init__(self, items: Mapping[Any, Item], end_fields: str | Sequence[str] | None = None) -> None:
        names = {key: label(key) for key in items if key is not None}
        scalars = {key: name for key, name in names.items() if math.prod(items[key][0]) == 1}
        self.end_fields: list[str] | None = None
        self.pairs: dict[Any, Any] = {}
        self._starts: list[Any] = []
        self._doubtful: list[Any] = []
        if end_fields is not None:
            self.end_fields = [end_fields] if isinstance(end_fields, str) else list(map(str, end_fields))
            unknown = [name for name in self.end_fields if name not in scalars.values()]
            if unknown:
                raise ValueError(f"end_fields names {unknown}, but the fields of one number are {[*scalars.values()]}")
            self.end_keys = [key for key, name in scalars.items() if name in self.end_fields]
        else:
            # Where there is a next/done, the plain one speaks of the step before.
            superseded = next_step_keys(items).values()
            flags = [key for key, name in names.items() if last_name(name) in END_FLAGS and key not in superseded]
            self.end_keys = [key for key in flags if key in scalars and _EPISODES_OWN.fullmatch(names[key])]
            self.pairs = _observation_pairs(items)
            self._starts = [key for key, name in scalars.items() if is_start_mark(name)]
            self._doubtful = [key for key in flags if key not in self.end_keys]
            if not (self.end_keys or self._starts or self.pairs):  # play may go on after a discount of 0, or not
                self._doubtful += [key for key, name in scalars.items() if role_of(name) == "discount"]
        self.earlier_keys = [*self._starts, *self._doubtful, *self.pairs]
        if self._starts:
            self.earlier_keys += self.end_keys

    def ends(self, steps: Row, count: int) -> np.ndarray:
        """Which steps say themselves that they end an episode."""
        ends = np.zeros(count, np.bool_)
        for key in self.end_keys:
            flags = steps[key].ravel()
            if self.end_fields is None:
                _check_flags(key, flags)
            np.logical_or(ends, flags, out=ends)
        return ends

    def plainly_follows(self, earlier: Row | None, later: Row) -> bool:
        """A quick way past :meth:`between`: there are only pairs to compare, and their bytes are the same."""
        if earlier is None or self._starts or self._doubtful:
            return False
        return all(earlier[follower].tobytes() == later[leader].tobytes() for follower, leader in self.pairs.items())

    def between(
        self, earlier: Row, later: Row, ended: np.ndarray, judged: np.ndarray | bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """After which of the earlier steps the later ones show that a running episode is over, and that it is cut.

        :param ended: the earlier steps that are known to end an episode.
        :param judged: False where a later step does not follow the earlier one at all.
        """
        running = ~ended & judged
        starts = {key: marks_end(label(key), earlier[key], later[key]) for key in self._starts}
        ends = np.zeros(len(ended), np.bool_)
        for marked in starts.values():
            ends |= marked & running
        for key, marked in starts.items():
            _check_flags(key, later[key])
            flagged = self.ends(earlier, len(ended)) & ended & judged
            if np.count_nonzero((flagged | ends) & ~marked):
                raise ValueError(f"{label(key)!r} says that an episode goes on where another mark ends it. {_ADVICE}")
        running &= ~ends
        cuts = np.zeros(len(ended), np.bool_)
        for follower, leader in self.pairs.items():
            cuts |= differ(earlier[follower], later[leader]) & running
        for key in self._doubtful:
            if np.count_nonzero(marks_end(label(key), earlier[key], later[key]) & running & ~cuts):
                raise ValueError(f"{label(key)!r} may mark the end of an episode, but nothing else does. {_ADVICE}")
        return ends | cuts, cuts

    def midway(self, steps: Row, count: int) -> np.ndarray:
        """Which steps say themselves that they do not begin an episode."""
        midway = np.zeros(count, np.bool_)
        for key in self._starts:
            if last_name(label(key)) in START_FLAGS:
                midway |= steps[key].ravel() == 0
        return midway


def find_ends(
    arrays: Arrays, rule: EpisodeRule, done: ArrayLike | None = None, first: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays of (steps, envs) flags: the last step of each episode, and the steps beside a cut."""
    shape = arrays.steps, arrays.envs
    ends = np.zeros(shape, np.bool_)
    cuts = np.zeros(shape, np.bool_)
    if done is not None:
        ends |= arrays.numbers(done, "done") != 0
    elif first is None or rule.end_fields is not None:
        ends |= rule.ends(arrays.read(0, arrays.steps, rule.end_keys), ends.size).reshape(shape)
    if first is not None:
        starts = arrays.numbers(first, "first")
        if not np.isin(starts, (0, 1)).all():
            raise ValueError("first must be flags; from episodes' numbers, np.diff(numbers, axis=0, prepend=-1) != 0")
        ends[:-1] |= starts[1:] != 0
        ends[-1] = True
    if done is not None or first is not None or not rule.earlier_keys:
        return ends, cuts

    keys = [*rule.earlier_keys, *rule.pairs.values()]
    cuts[0] = rule.midway(arrays.read(0, 1, keys), arrays.envs)
    length = piece_length(arrays.step_bytes)
    for start in range(0, arrays.steps - 1, length):
        stop = min(start + length, arrays.steps - 1)
        steps = arrays.read(start, stop + 1, keys)
        earlier = {key: values[: -arrays.envs] for key, values in steps.items()}
        later = {key: values[arrays.envs :] for key, values in steps.items()}
        ended, cut = np.reshape(rule.between(earlier, later, ends[start:stop].ravel()), (2, -1, arrays.envs))
        ends[start:stop] |= ended
        cuts[start:stop] |= cut
        cuts[start + 1 : stop + 1] |= cut  # steps may be missing, so what follows need not be a start
    return ends, cuts


def is_start_mark(name: str) -> bool:
    """Whether a field of this name shows an episode's end only once the following step has come."""
    if name.endswith(("/first", ".first")):  # further down, that is more likely the first of several things
        return False
    return last_name(name) in (*START_FLAGS, *EPISODE_NUMBERS, "step_type") and not name.startswith("next")


def marks_end(name: str, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Where a mark says that an episode ends between two steps."""
    word = last_name(name)
    if word in EPISODE_NUMBERS:
        marked = earlier != later
    elif word in START_FLAGS:
        marked = later == 1
    elif word == "step_type":
        marked = earlier == 2  # dm_env's LAST
    elif word in ROLES["discount"]:
        marked = earlier == 0
    else:
        marked = earlier != 0
    return marked.all(axis=tuple(range(1, marked.ndim)))  # there may be a flag for each agent


def differ(items: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of some items are not the same as the others. Floats count at the precision of the shorter."""
    if items.dtype.kind == others.dtype.kind == "f":
        shorter = min(items.dtype, others.dtype, key=lambda dtype: dtype.itemsize)
        different = items.astype(shorter, copy=False) != others.astype(shorter, copy=False)
        different &= ~(np.isnan(items) & np.isnan(others))
    else:
        different = items != others
    return different.any(axis=tuple(range(1, different.ndim)))


def _check_flags(key: Any, values: np.ndarray) -> None:
    """A timeout of 30 is no flag. But some envs number their reasons for being done."""
    if values.dtype.kind == "b" or not np.count_nonzero(values):
        return
    if np.count_nonzero(values) != np.count_nonzero(values == 1) and last_name(label(key)) in _PLAIN_FLAGS:
        raise ValueError(f"{label(key)!r} is named like a flag that marks episodes, but is neither 0 nor 1. {_ADVICE}")


def _observation_pairs(items: Mapping[Any, Item]) -> dict[Any, Any]:
    pairs = next_step_keys(items)
    keys = {path(key): key for key in items if key is not None}
    for (name, *rest), key in keys.items():
        if name in ROLES["next_observation"]:
            for usual in ROLES["observation"]:
                pairs[key] = keys.get((usual, *rest), pairs.get(key))
    observations = [key for key in keys.values() if _is_observation(key)]
    if not observations:  # then any array may be one, as `pixels` is, but not a number such as a `value`
        observations = [key for key in keys.values() if math.prod(items[key][0]) > 1 and not role_of(label(key))]
    # A `next_piece` within the observation is something that the agent sees.
    pairs = {key: leader for key, leader in pairs.items() if leader in observations and not _is_observation(key)}
    return {key: leader for key, leader in pairs.items() if items[key][0] == items[leader][0]}


def _is_observation(key: Any) -> bool:
    return re.split("[/.]", label(key))[0] in ROLES["observation"]
