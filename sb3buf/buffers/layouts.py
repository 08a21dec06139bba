"""Reading a recording as transitions: which field plays which role, and in which row."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sb3buf.buffers.episodes import differ, is_start_mark, marks_end
from sb3buf.buffers.names import END_FLAGS, ROLES, last_name, next_step_keys, role_of
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.fields import label, take_slots
from sb3buf.storage.inputs import piece_length

Names = Mapping[str, str | None]  # for some roles, the field that plays it, or None if no field does

_NEEDED = "observation", "action", "reward"
_FINALS = "terminal_observation", "next_observation"  # what may hold an episode's final observation, the likelier first
_FLAGS = "terminated", "truncated", "done", "discount"
_OUTCOMES = "reward", *_FLAGS
_SPARE_ROWS = (
    "each episode may have a row that is no transition. Say which fields lie a row after the observation that they "
    "belong to: offsets={'action': 1, 'reward': 1} for the layout of DrQ and DreamerV2, {'reward': 1} for DreamerV3's, "
    "{'terminated': 1} for RLDS's, or {} if every row is a transition. If the rows are the resets of a Gymnasium "
    "vector env, leave them out, as VectorRecorder does"
)


class Layout:
    """A recording's transitions. Its flags are (steps, envs), so places index them. Hold the recording's lock.

    :param keys: those of the observations that are wanted, or [""] for a lone array.
    """

    def __init__(
        self, recording: TrajectoryBuffer, keys: Collection[str], names: Names, offsets: Mapping[str, int] | None
    ) -> None:
        self._recording, self._ring = recording, recording._ring
        self._arrays = {label(key): it for key, it in recording._fields.arrays[0].items()}
        self._followers = {label(it): label(key) for key, it in next_step_keys(recording._fields.items).items()}
        self._named = names
        self._names = self._find_roles(keys, names)
        self.roles = {role: {key: self._arrays[it] for key, it in found.items()} for role, found in self._names.items()}
        self.offsets = _checked_offsets(offsets, self.roles)
        self.final_rows = any(self.offsets.values())  # each episode's last row is only its final observation
        self._has_offsets = offsets is not None

    def lone(self, role: str, size: int = 1) -> Any:
        arrays = self.roles[role]
        if "" not in arrays or math.prod(arrays[""].shape[2:]) != size:
            found = f"shape {arrays[''].shape[2:]}" if "" in arrays else f"the keys {list(arrays)}"
            raise ValueError(f"the recording's {role} has {found}, but the buffer takes an array of size {size}")
        return arrays[""]

    def take(self, array: Any, places: np.ndarray) -> np.ndarray:
        items = take_slots(array, self._ring.slots(self._ring.indices(places.ravel())))
        return items.reshape(places.shape + items.shape[1:])

    def judge(self) -> None:
        """Work out these flags, or raise where the recording can be read in two ways.

        ``usable``: the row is a transition. ``has_next``: its next observation is known. ``last``: no transition of
        its episode comes in the following row. ``ended``: a field says that it ends its episode. ``terminated``.
        """
        ring = self._ring
        steps = np.arange(ring.longest)[:, None]
        self._held = steps < ring.held
        self._inner = steps < ring.held - 1
        self._ends = ring.in_order(ring.ends) & self._held
        flags = {role: self._flags(self.lone(role)) for role in _FLAGS if role in self.roles}
        terminated, ended = self._outcomes(flags)
        self._check_unused(flags, terminated, ended)
        self._check_reasons(flags, ended)
        last = ended | self._ends | ~self._inner | self._marked_ends()
        has_next = ~last
        if "next_observation" in self.roles:
            has_next = self._held.copy()
            last |= self._differ("next_observation", ~last, 1)
        resets = np.zeros_like(last)
        final = next((role for role in _FINALS if role in self.roles), None)
        if final == "terminal_observation":
            has_next |= ended
        if final and not self._named.get("terminal_observation"):
            resets = self._resets(final, ended | (self._ends & (final == "next_observation")))
        if not self._has_offsets and final != "terminal_observation":
            sign = self._sign_of_spare_rows(ended | self._ends, resets & ended)
            if sign:
                raise ValueError(f"{sign}, so {_SPARE_ROWS}")
        if self.final_rows:
            self.usable = self.has_next = ~last
            self.last, self.ended, self.terminated = np.roll([last, ended, terminated], -1, axis=1)
        else:
            self.has_next = has_next & ~resets
            self.usable = self.has_next | terminated
            self.last, self.ended, self.terminated = last, ended, terminated

    def _outcomes(self, flags: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are terminal, and which end an episode, by these flags."""
        terminated, truncated, done = (flags.get(role, np.zeros_like(self._held)) for role in _FLAGS[:3])
        ended = terminated | truncated | done
        if "discount" in flags:
            terminated = ~flags["discount"] & self._held
            if not ((ended | self._ends) & self._inner).any():  # otherwise play may go on after a terminal state
                ended = ended | terminated
        elif "terminated" not in flags:
            terminated = done & ~truncated
        return terminated, ended

    def _flags(self, array: Any) -> np.ndarray:
        """The rows in which an array is not zero."""
        values = np.asarray(array).reshape(*self._ring.ends.shape, -1)
        return self._ring.in_order(np.count_nonzero(values, axis=2) > 0) & self._held

    def _find_roles(self, keys: Collection[str], names: Names) -> dict[str, dict[str, str]]:
        """For each role that fields play, their names by what remains of them; "" for a lone one."""

        def under(name: str) -> dict[str, str]:
            return {it[len(name) + 1 :]: it for it in self._arrays if f"{it}/".startswith((f"{name}/", f"{name}."))}

        if unknown := names.keys() - ROLES.keys():
            raise ValueError(f"names takes {', '.join(ROLES)}, not {sorted(unknown)}")
        roles: dict[str, dict[str, str]] = {}
        for role, usual in ROLES.items():
            named = names.get(role)
            # Where there is a next/done, the plain one speaks of the step before.
            prefixes = ["next/", "next.", ""] if role in _OUTCOMES else [""]
            if role in _FLAGS:  # unlike a next_reward, which may be the following step's
                prefixes.insert(0, "next_")
            candidates = [prefix + name for prefix in prefixes for name in usual]
            if role == "truncated":
                candidates += [name for name in self._arrays if name.endswith("TimeLimit.truncated")]
            if role == "discount":  # other masks are pictures
                candidates = [name for name in candidates if self._is_number(name)]
            found = [under(name) for name in candidates if name not in names.values()]
            if role == "observation" and self._arrays.keys() >= set(keys):  # its keys may lie among the other fields
                found.append({key: key for key in keys})
            if role == "next_observation":
                following = {key: self._followers.get(roles["observation"].get(key, ""), "") for key in keys}
                found.insert(0, following if all(following.values()) else {})
            if role in names:
                found = [] if named is None else [under(named)]
            if any(found):
                roles[role] = next(filter(None, found))
            elif named is not None or role in _NEEDED:
                raise ValueError(
                    f"the recording has none of {[named] if named else list(usual)}, only {list(self._arrays)}; "
                    f"say which it is, as in names={{{role!r}: ...}}"
                )
        if "discount" in roles and "discount" not in names:
            rivals = {last_name(roles[role].get("", "")) for role in ("terminated", "done") if role in roles}
            if last_name(roles["discount"][""]) == "masks":  # beside that, these only say where an episode ends
                rivals -= {"terminals", *ROLES["done"]}
            if rivals or names.get("terminated"):
                del roles["discount"]
        return roles

    def _is_number(self, name: str) -> bool:
        return name in self._arrays and math.prod(self._arrays[name].shape[2:]) == 1

    def _unused(self) -> list[str]:
        used = {name for found in self._names.values() for name in found.values()}
        return [name for name in self._arrays if name not in used and self._followers.get(name) not in used]

    def _marked_ends(self) -> np.ndarray:
        """Ends that the recording may lack, because its caller stated others or an earlier release made it."""
        marked = np.zeros_like(self._held)
        for name in self._unused() if self._recording.end_fields != [] else ():
            if self._is_number(name) and (is_start_mark(name) or (name in END_FLAGS and not role_of(name))):
                values = self._ring.in_order(np.asarray(self._arrays[name]).reshape(self._ring.ends.shape))
                marked[:-1] |= marks_end(name, values[:-1].ravel(), values[1:].ravel()).reshape(-1, self._ring.envs)
        return marked

    def _differ(self, role: str, among: np.ndarray, rows_on: int) -> np.ndarray:
        """Where among some rows a role's value is not the observation that lies some rows on."""
        places = np.flatnonzero(among)
        different = np.zeros(among.shape, np.bool_)
        length = piece_length(self._recording._fields.item_bytes)
        for key, array in self.roles[role].items():
            observations = self.roles["observation"].get(key)
            if observations is None or observations.shape != array.shape:
                continue
            for start in range(0, len(places), length):
                piece = places[start : start + length]
                expected = self.take(observations, piece + rows_on * self._ring.envs)
                different.flat[piece] |= differ(self.take(array, piece), expected)
        return different

    def _resets(self, role: str, ends: np.ndarray) -> np.ndarray:
        """The ends at which a role holds the next episode's first observation in place of the final one."""
        moved = self._differ(role, ends, 0)  # a scene that stands still is no evidence
        telling = moved & self._inner
        restarts = telling & ~self._differ(role, telling, 1)
        if 2 * restarts.sum() <= telling.sum():  # a few episodes may end where the next begins
            return np.zeros_like(ends)
        return restarts | (moved & ~self._inner)

    def _check_reasons(self, flags: Mapping[str, np.ndarray], ended: np.ndarray) -> None:
        if flags.keys() - {"truncated"} or "terminated" in self._named:
            return
        unexplained = self._ends & ~self._ring.in_order(self._ring.cuts) & ~ended
        if (unexplained & (self._inner | ("next_observation" in self.roles))).any():
            raise ValueError(
                "the recording has no field that says why an episode ended. Name the one that is true at a terminal "
                "state, as in names={'terminated': ...}, or give names={'terminated': None} if there is no such state"
            )

    def _sign_of_spare_rows(self, ends: np.ndarray, resets: np.ndarray) -> str | None:
        """What suggests rows that are no transitions. Layouts that have them fill the spare fields with zeros."""
        rewarded = self._flags(self.roles["reward"][""])
        firsts = np.roll(ends & self._inner, 1, axis=0)
        firsts[:1] = self._held[:1] & ~rewarded[:1]  # the oldest row need not begin an episode
        begins_unrewarded = firsts.any() and not rewarded[firsts].any()
        if resets.any() and begins_unrewarded and rewarded.any():
            return "the next observation at an episode's end comes again in the following row, whose reward is zero"
        if "next_observation" in self.roles:
            return None
        signs = {"is_last", "is_terminal", "step_type"}
        if begins_unrewarded:
            signs |= {"is_first", "discount"}
        if signs & self._arrays.keys():
            return f"the recording has {sorted(signs & self._arrays.keys())}"
        if firsts[1:].any() and self._stand_out(~rewarded, firsts, 1):
            return "the reward is zero in every episode's first row"
        action = np.asarray(self.roles["action"][""])
        idle = ~self._flags(action)
        if ends.any() and (action % 1).any():  # a discrete 0 is an action like any other
            if begins_unrewarded and self._stand_out(idle, firsts, 1):
                return "the action is zero in every episode's first row"
            if self._stand_out(idle, ends, -1):
                return "the action is zero in every episode's last row"
        if ends.sum() > 3 and idle[ends].all() and self._stand_out(~rewarded, ends, -1):
            return "the action, like the reward, is zero in every episode's last row"
        return None

    def _stand_out(self, zeros: np.ndarray, rows: np.ndarray, inwards: int) -> bool:
        """Whether all of some rows have zeros, which are rare elsewhere. An idle start or stop lasts longer."""
        others = self._held & ~rows
        beside = np.roll(rows, inwards, axis=0) & others
        are_rare = 10 * (zeros[others].sum() + 1) <= others.sum()  # a few rows cannot show that
        return bool(are_rare and zeros[rows].all() and not zeros[beside].any())

    def _check_unused(self, flags: Mapping[str, np.ndarray], terminated: np.ndarray, ended: np.ndarray) -> None:
        shapes = {array.shape for array in self.roles["observation"].values()}
        has_next = self.final_rows or self.roles.keys() & set(_FINALS)
        for name in self._unused():
            role = role_of(name)
            if role in _FLAGS and self._is_number(name):
                # In RLDS, the discount of a final row is a dummy.
                is_settled = last_name(name) == "discount" and "terminated" in flags
                is_settled |= role == "discount" and bool(self._named.get("terminated"))
                terminated_then, ended_then = self._outcomes({**flags, role: self._flags(self._arrays[name])})
                changes = (terminated_then != terminated) | ((ended_then != ended) & ~self._ends)
                if is_settled or not changes.any():
                    continue
            elif name == self._followers.get(self._names["reward"][""]):
                role = "reward"
            elif not has_next and self._arrays[name].shape in shapes and re.search("next|new_|final", name):
                role = "terminal_observation" if "final" in name else "next_observation"
            else:
                continue
            if role not in self._named:
                otherwise = self._names.get(role, {}).get("")
                raise ValueError(
                    f"{name!r} has no role, though it would change the transitions. Give names={{{role!r}: {name!r}}} "
                    f"to use it, or names={{{role!r}: {otherwise!r}}} to ignore it"
                )


def _checked_offsets(offsets: Mapping[str, int] | None, roles: Collection[str]) -> dict[str, int]:
    offsets = {} if offsets is None else offsets
    if not isinstance(offsets, Mapping) or offsets.keys() - {"action", *_OUTCOMES}:
        raise ValueError(f"offsets must be a dict with some of {['action', *_OUTCOMES]}, not {offsets!r:.80}")
    if not all(np.ndim(it) == 0 and it in (0, 1) for it in offsets.values()):
        raise ValueError(f"each offset must be 0 for the observation's own row, or 1 for the next, not {offsets}")
    if any(offsets.values()):
        if not all(offsets.get(role, 1) for role in _FLAGS):
            raise ValueError(
                "with an offset of 1, an episode ends in the row of its final observation, as its flags do"
            )
        if own := [role for role in _FINALS if role in roles]:
            raise ValueError(f"with an offset of 1, the next observation is the next row's, but there is a {own[0]}")
    return {role: int(it) for role, it in offsets.items()}
