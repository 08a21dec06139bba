"""Reading a recording as transitions: which rows are transitions, and how their episodes end. See docs/data.md.

The recording's steps are taken as one long column of *rows*: all those of its first env in time order, then those of
the second, and so on. Every array of flags here has one for each row.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from sb3buf.buffers.episodes import any_in_item, differ, is_start_mark, marks_end
from sb3buf.buffers.names import END_FLAGS, last_name, role_of
from sb3buf.buffers.ring import Flags
from sb3buf.buffers.roles import FLAG_ROLES, Roles
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.field import Array, take_slots
from sb3buf.storage.inputs import piece_length

RowOffsets = Mapping[str, int]  # 1 for each role that lies in the row after the observation that it belongs to
FlagsByRole = dict[str, Flags]

_ROLES_WITH_OFFSETS = ["action", "reward", *FLAG_ROLES]
_SPARE_ROWS = (
    "each episode may have a row that is no transition. Say which fields lie a row after the observation that they "
    "belong to: offsets={'action': 1, 'reward': 1} for the layout of DrQ and DreamerV2, {'reward': 1} for DreamerV3's, "
    "{'terminated': 1} for RLDS's, or {} if every row is a transition. If the rows are the resets of a Gymnasium "
    "vector env, leave them out, as VectorRecorder does"
)


class Transitions:
    """A recording's transitions. Making this raises if there are two ways to read them. Hold the recording's lock.

    :ivar envs: the env of each row.
    :ivar has_next: the row is a transition, and its next observation is known.
    :ivar usable: the row is a transition, and its next observation is known or does not matter.
    :ivar is_last: no transition of its episode comes in the following row.
    :ivar ended: a field says that the transition ends its episode.
    :ivar terminated: the transition reaches a terminal state.
    :ivar has_final_rows: each episode's last row is no transition, but only holds its final observation.
    """

    def __init__(self, recording: TrajectoryBuffer, roles: Roles, offsets: RowOffsets | None) -> None:
        ring = recording.ring
        self.roles = roles
        self._slots = ring.slots_at(ring.positions_by_env())
        self.envs = self._slots % ring.envs
        self._goes_on = np.diff(self.envs, append=-1) == 0  # the following row is of the same env
        self._ends = ring.ends.take(self._slots)

        # This field may hold an episode's final observation.
        final_role = None
        for role in ("next_observation", "terminal_observation"):
            if role in roles:
                final_role = role
        self._offsets = _checked_offsets(offsets, final_role)
        self.has_final_rows = any(self._offsets.values())

        # How does each episode end?
        flags = {role: self._nonzero(roles.numbers(role)) for role in FLAG_ROLES if role in roles}
        self.terminated, self.ended = self._outcomes(flags)
        self._check_unused_fields(flags, knows_next=self.has_final_rows or final_role is not None)
        self._check_reasons(flags, ring.cuts.take(self._slots))

        # Which rows lead on to the following one, and which have a next observation of their own?
        self.is_last = self.ended | self._ends | ~self._goes_on
        if recording.end_fields != []:
            self.is_last |= self._marked_ends()
        self.has_next = ~self.is_last
        if "next_observation" in roles:
            self.is_last |= self._differs("next_observation", self.has_next, rows_on=1)
            self.has_next[:] = True
        if "terminal_observation" in roles:
            self.has_next |= self.ended
        resets = self._resets(final_role)
        self.has_next &= ~resets
        if offsets is None and "terminal_observation" not in roles:
            self._check_no_spare_rows(resets)

        if self.has_final_rows:
            # The flags of an episode's last transition lie in the row after it.
            self.usable = self.has_next
            self.is_last, self.ended, self.terminated = np.roll([self.is_last, self.ended, self.terminated], -1, axis=1)
        else:
            self.usable = self.has_next | self.terminated

    def take(self, array: Array, rows: np.ndarray) -> np.ndarray:
        """A field's items in some rows, as (*rows.shape, ...)."""
        items = take_slots(array, self._slots[rows.ravel()])
        return items.reshape(rows.shape + items.shape[1:])

    def values(self, role: str, rows: np.ndarray, size: int = 1) -> np.ndarray:
        """The actions or the rewards of the transitions in some rows, wherever their offset puts them."""
        return self.take(self.roles.numbers(role, size), rows + self._offsets.get(role, 0))

    def _nonzero(self, array: Array) -> Flags:
        """The rows in which a field has anything but zeros."""
        return any_in_item(take_slots(array, self._slots))

    def _outcomes(self, flags: FlagsByRole) -> tuple[Flags, Flags]:
        """Which rows are terminal, and which end an episode, by these flags."""
        never = np.zeros_like(self._ends)
        terminated = flags.get("terminated", never)
        truncated = flags.get("truncated", never)
        done = flags.get("done", never)
        ended = terminated | truncated | done
        if "discount" in flags:
            terminated = ~flags["discount"]
            if not ((ended | self._ends) & self._goes_on).any():  # otherwise play may go on after a terminal state
                ended |= terminated
        elif "terminated" not in flags:
            terminated = done & ~truncated
        return terminated, ended

    def _marked_ends(self) -> Flags:
        """Ends that the recording may lack, because its caller stated others or an earlier release made it."""
        marked = np.zeros_like(self._ends)
        for name in self.roles.unused():
            is_mark = is_start_mark(name) or (name in END_FLAGS and not role_of(name))
            if is_mark and self.roles.is_number(name):
                values = take_slots(self.roles.arrays[name], self._slots)
                marked[:-1] |= marks_end(name, values[:-1], values[1:])
        return marked

    def _differs(self, role: str, among: Flags, rows_on: int) -> Flags:
        """Where, among some rows, a role's value is not the observation that lies some rows on."""
        rows = np.flatnonzero(among)
        differs = np.zeros_like(among)
        for key in self.roles.found[role].keys() & self.roles.found["observation"].keys():
            array = self.roles.array(role, key)
            observations = self.roles.array("observation", key)
            if array.shape == observations.shape:
                for piece in in_pieces(rows, array):
                    some = rows[piece]
                    differs[some] |= differ(self.take(array, some), self.take(observations, some + rows_on))
        return differs

    def _resets(self, role: str | None) -> Flags:
        """The ends at which a role holds the next episode's first observation in place of the final one."""
        if role is None or self.roles.stated.get("terminal_observation"):
            return np.zeros_like(self._ends)
        ends = self.ended
        if role == "next_observation":
            ends = ends | self._ends
        moved = self._differs(role, ends, rows_on=0)  # a scene that stands still is no evidence
        telling = moved & self._goes_on
        restarts = telling & ~self._differs(role, telling, rows_on=1)
        if 2 * restarts.sum() <= telling.sum():  # a few episodes may end where the next begins
            return np.zeros_like(ends)
        return restarts | (moved & ~self._goes_on)

    # Refusing what can be read in two ways

    def _check_unused_fields(self, flags: FlagsByRole, knows_next: bool) -> None:
        """Refuse a field that has no role, if it looks like one that would change the transitions."""
        roles = self.roles
        shapes = {roles.arrays[name].shape for name in roles.found["observation"].values()}
        for name in roles.unused():
            role = role_of(name)
            if role in FLAG_ROLES and roles.is_number(name):
                # In RLDS, the discount of a final row is a dummy.
                is_dummy = last_name(name) == "discount" and "terminated" in flags
                is_overruled = role == "discount" and roles.stated.get("terminated")
                terminated, ended = self._outcomes(flags | {role: self._nonzero(roles.arrays[name])})
                changes = (terminated != self.terminated) | ((ended != self.ended) & ~self._ends)
                if is_dummy or is_overruled or not changes.any():
                    continue
            elif name == roles.followers.get(roles.lone_name("reward")):
                role = "reward"
            elif not knows_next and roles.arrays[name].shape in shapes and re.search("next|new_|final", name):
                role = "terminal_observation" if "final" in name else "next_observation"
            else:
                continue
            if role not in roles.stated:
                otherwise = roles.found.get(role, {}).get("")
                raise ValueError(
                    f"{name!r} has no role, though it would change the transitions. Give names={{{role!r}: {name!r}}} "
                    f"to use it, or names={{{role!r}: {otherwise!r}}} to ignore it"
                )

    def _check_reasons(self, flags: FlagsByRole, cuts: Flags) -> None:
        """Refuse an end of which nothing says whether it is terminal."""
        if flags.keys() - {"truncated"} or "terminated" in self.roles.stated:
            return
        unexplained = self._ends & ~cuts & ~self.ended
        if "next_observation" not in self.roles:  # then an env's newest row is left out anyway
            unexplained &= self._goes_on
        if unexplained.any():
            raise ValueError(
                "the recording has no field that says why an episode ended. Name the one that is true at a terminal "
                "state, as in names={'terminated': ...}, or give names={'terminated': None} if there is no such state"
            )

    def _check_no_spare_rows(self, resets: Flags) -> None:
        """Refuse signs of rows that are no transitions. Layouts that have them fill the spare fields with zeros."""
        rewarded = self._nonzero(self.roles.array("reward"))
        lasts = self.ended | self._ends
        follows_end = np.roll(lasts & self._goes_on, 1)
        is_oldest = ~np.roll(self._goes_on, 1)
        firsts = follows_end | (is_oldest & ~rewarded)  # an env's oldest row need not begin an episode
        begins_unrewarded = firsts.any() and not rewarded[firsts].any()
        if begins_unrewarded and rewarded.any() and (resets & self.ended).any():
            _refuse("the next observation at an episode's end comes again in the following row, whose reward is zero")
        if "next_observation" in self.roles:
            return

        telling_names = {"is_last", "is_terminal", "step_type"}
        if begins_unrewarded:
            telling_names |= {"is_first", "discount"}
        telling_names &= self.roles.arrays.keys()
        if telling_names:
            _refuse(f"the recording has {sorted(telling_names)}")
        if follows_end.any() and _stand_out(~rewarded, firsts, inwards=1):
            _refuse("the reward is zero in every episode's first row")

        actions = np.asarray(self.roles.array("action"))
        idle = ~self._nonzero(actions)
        is_continuous = lasts.any() and (actions % 1).any()  # a discrete 0 is an action like any other
        if is_continuous and begins_unrewarded and _stand_out(idle, firsts, inwards=1):
            _refuse("the action is zero in every episode's first row")
        if is_continuous and _stand_out(idle, lasts, inwards=-1):
            _refuse("the action is zero in every episode's last row")
        if lasts.sum() > 3 and idle[lasts].all() and _stand_out(~rewarded, lasts, inwards=-1):
            _refuse("the action, like the reward, is zero in every episode's last row")


def in_pieces(rows: np.ndarray, *arrays: Array) -> list[slice]:
    """Slices of some rows' first axis whose items of these fields fit in memory."""
    item_bytes = sum(math.prod(array.shape[2:]) * array.dtype.itemsize for array in arrays)
    length = piece_length(item_bytes * math.prod(rows.shape[1:]))
    return [slice(start, start + length) for start in range(0, len(rows), length)]


def _refuse(sign: str) -> None:
    raise ValueError(f"{sign}, so {_SPARE_ROWS}")


def _stand_out(zeros: Flags, edges: Flags, inwards: int) -> bool:
    """Whether the first or last rows all have zeros, which are rare elsewhere. An idle start or stop lasts longer."""
    others = ~edges
    beside = np.roll(edges, inwards) & others
    are_rare = 10 * (zeros[others].sum() + 1) <= others.sum()  # a few rows cannot show that
    return are_rare and zeros[edges].all() and not zeros[beside].any()


def _checked_offsets(offsets: RowOffsets | None, final_role: str | None) -> RowOffsets:
    if offsets is None:
        return {}
    if not isinstance(offsets, Mapping) or offsets.keys() - _ROLES_WITH_OFFSETS:
        raise ValueError(f"offsets must be a dict with some of {_ROLES_WITH_OFFSETS}, not {offsets!r:.80}")
    if not all(np.ndim(offset) == 0 and offset in (0, 1) for offset in offsets.values()):
        raise ValueError(f"each offset must be 0 for the observation's own row, or 1 for the next, not {offsets}")
    if any(offsets.values()):
        if not all(offsets.get(role, 1) for role in FLAG_ROLES):
            raise ValueError(
                "with an offset of 1, an episode ends in the row of its final observation, as its flags do"
            )
        if final_role:
            raise ValueError(
                f"with an offset of 1, the next observation is the next row's, but there is a {final_role}"
            )
    return {role: int(offset) for role, offset in offsets.items()}
