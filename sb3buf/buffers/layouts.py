"""Reading a recording as transitions: which field plays which role, in which row, and what speaks against that."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sb3buf.buffers.contradictions import before_marked_start, not_followed, where
from sb3buf.buffers.names import LIKELY_ENDS, ROLES, last_name, next_step_keys
from sb3buf.buffers.trajectory import TrajectoryBuffer
from sb3buf.storage.fields import label, take_slots

_FLAGS = "terminated", "truncated", "done", "discount"
_OUTCOMES = "reward", *_FLAGS
_FINAL_ROWS = (
    "each episode may end with a row for its final observation. Say which fields lie a row after the observation that "
    "they belong to: offsets={'action': 1, 'reward': 1} for the layout of DrQ and DreamerV2, {'reward': 1} for "
    "DreamerV3's, {'terminated': 1} for RLDS's, or {} if none do"
)


class Layout:
    """A recording's transitions. Its flags are (steps, envs), so places index them. Hold the recording's lock.

    :param keys: those of the observations that are wanted, or [""] for a lone array.
    """

    def __init__(
        self, recording: TrajectoryBuffer, keys: Collection[str], names: Mapping[str, str],
        offsets: Mapping[str, int] | None,
    ) -> None:  # fmt: skip
        self._recording, self._ring = recording, recording._ring
        self._arrays = {label(key): it for key, it in recording._fields.arrays[0].items()}
        self._followers = {label(it): label(key) for key, it in next_step_keys(recording._fields.items).items()}
        self._names = self._find_roles(keys, names)
        self.roles = {role: {key: self._arrays[it] for key, it in found.items()} for role, found in self._names.items()}
        self.offsets = _checked_offsets(offsets, self.roles)
        self.final_rows = any(self.offsets.values())  # each episode's last row is only its final observation
        self._stated = offsets is not None
        self.doubts: list[str] = []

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
        """Set ``usable``, ``last`` (of a run of transitions), ``ended`` and ``terminated``; and gather the doubts."""
        ring = self._ring
        steps, ends = np.arange(ring.longest)[:, None], ring.in_order(ring.ends)
        self._held, inner = steps < ring.held, steps < ring.held - 1
        flags = {role: self._flags(self.lone(role)) for role in _FLAGS if role in self.roles}
        terminated, truncated, done = (flags.get(role, np.zeros_like(ends)) for role in _FLAGS[:3])
        if "discount" in flags:
            terminated = ~flags["discount"] & self._held
        elif "terminated" not in flags:
            terminated = done & ~truncated
        ended = terminated | truncated | done
        self._check_rows(ends | ended)
        if flags.keys() <= {"truncated"} and (ends & ~truncated & inner).any():
            advice = "no field that says why an episode ended; name one, as in names={'terminated': ...}"
            if not flags:
                raise ValueError(f"the recording has {advice}")
            self.doubts.append(f"no step counts as terminal, for apart from time limits there is {advice}")
        last = ended | ends | ~inner
        last |= self._breaks(last, ended & ~terminated & inner)
        self._check_unused(last, terminated)
        if self.final_rows:
            self.usable = ~last
            self.last, self.ended, self.terminated = (np.roll(it, -1, axis=0) for it in (last, ended, terminated))
        else:
            has_final = ended if "terminal_observation" in self.roles else terminated
            self.usable = self._held & (~last | has_final | ("next_observation" in self.roles))
            self.last, self.ended, self.terminated = last, ended, terminated

    def _flags(self, array: Any) -> np.ndarray:
        return self._ring.in_order(np.asarray(array).reshape(self._ring.ends.shape) != 0) & self._held

    def _find_roles(self, keys: Collection[str], names: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """For each role that fields play, their names by what remains of them; "" for a lone one."""

        def under(name: str) -> dict[str, str]:
            return {it[len(name) + 1 :]: it for it in self._arrays if f"{it}/".startswith((f"{name}/", f"{name}."))}

        if unknown := names.keys() - ROLES.keys():
            raise ValueError(f"names takes {', '.join(ROLES)}, not {sorted(unknown)}")
        roles: dict[str, dict[str, str]] = {}
        for role, usual in ROLES.items():
            # Where there is a next/done, the plain one speaks of the step before.
            prefixes = ("next/", "next.", "") if role in _OUTCOMES else ("",)
            unnamed = [it for prefix in prefixes for name in usual if (it := prefix + name) not in names.values()]
            found = list(map(under, [names[role]] if role in names else unnamed))
            if role == "observation" and role not in names:  # its keys may lie among the other fields
                found.append({it: it for it in keys} if self._arrays.keys() >= set(keys) else {})
            if role == "next_observation" and role not in names:
                following = {key: self._followers.get(roles["observation"].get(key, ""), "") for key in keys}
                found.insert(0, following if all(following.values()) else {})
            if any(found):
                roles[role] = next(filter(None, found))
            elif role in names or role in ("observation", "action", "reward"):
                raise ValueError(
                    f"the recording has none of {[names[role]] if role in names else list(usual)}, only "
                    f"{list(self._arrays)}; say which it is, as in names={{{role!r}: ...}}"
                )
        if "discount" not in names and roles.keys() & {"terminated", "done"}:
            roles.pop("discount", None)
        return roles

    def _check_rows(self, ends: np.ndarray) -> None:
        """Look for the zeros with which the layouts that have final rows fill an episode's spare action and reward."""
        if self._stated or self.roles.keys() & {"next_observation", "terminal_observation"}:
            return
        ends = ends & self._held
        firsts, lasts = np.flatnonzero(np.roll(ends, 1, axis=0)[1:] & self._held[1:]), np.flatnonzero(ends)
        firsts += self._ring.envs
        if not len(firsts):
            firsts = np.flatnonzero(self._held[:1])
        action, reward = self.roles["action"][""], self.roles["reward"][""]
        blank_firsts = not (self.take(action, firsts).any() or self.take(reward, firsts).any())
        blank = (blank_firsts or (len(lasts) and not self.take(action, lasts).any())) and np.asarray(action).any()
        signs = [it for it in self._arrays if it in ("is_first", "is_last", "is_terminal", "discount", "step_type")]
        zeros = f"the action is zero in every episode's {'first' if blank_firsts else 'last'} row"
        if signs and blank:
            raise ValueError(f"the recording has {signs}, and {zeros}, so {_FINAL_ROWS}")
        if signs or (blank and len(lasts) and action.dtype.kind == "f"):
            self.doubts.append(f"{f'the recording has {signs}' if signs else zeros}, so {_FINAL_ROWS}")

    def _breaks(self, last: np.ndarray, time_limits: np.ndarray) -> np.ndarray:
        """The steps after which the data itself says that something else comes."""
        breaks, cut = np.zeros_like(last), "so the episode is cut there, as by a time limit"
        for key in self._recording._end_fields.start_marks:
            if (found := before_marked_start(self._recording._fields, self._ring, key) & ~last & ~breaks).any():
                self.doubts.append(f"{label(key)!r} begins an episode {where(found)}, but none ends there, {cut}")
                breaks |= found
        if following := self.roles.get("next_observation"):
            pairs = [(it, following[key]) for key, it in self.roles["observation"].items() if key in following]
            differs = not_followed(self._ring, pairs)
            if (found := differs & ~last & ~breaks).any():
                self.doubts.append(f"the next observation is not the one that comes {where(found)}, {cut}")
                breaks |= found
            if time_limits.any() and not differs[time_limits].any():
                self.doubts.append(
                    "at every time limit, the next observation is the following episode's first. If the env was "
                    "reset there, the final observations are lost, and these transitions are wrong"
                )
        return breaks

    def _check_unused(self, last: np.ndarray, terminated: np.ndarray) -> None:
        used = {name for found in self._names.values() for name in found.values()}
        shapes = {it.shape for it in self.roles["observation"].values()}
        has_next = self.final_rows or self.roles.keys() & {"next_observation", "terminal_observation"}
        for name, array in self._arrays.items():
            word, is_number, role = last_name(name), math.prod(array.shape[2:]) == 1, None
            if name in used or self._followers.get(name) in used:
                continue
            if is_number and word in ROLES["truncated"] and "truncated" not in self.roles:
                role = "truncated" if (self._flags(array) & (terminated | ~last)).any() else None
            elif is_number and word in LIKELY_ENDS:
                role = "done" if (self._flags(array) & ~last).any() else None
            elif name == self._followers.get(self._names["reward"][""]):
                role = "reward"
            elif not has_next and array.shape in shapes and any(it in name for it in ("next", "new_", "final")):
                role = "terminal_observation" if "final" in name else "next_observation"
            if role:
                self.doubts.append(
                    f"{name!r} is ignored, though it would change the transitions. To use it, give "
                    f"names={{{role!r}: {name!r}}}; otherwise leave it out of the recording"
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
        if own := [role for role in ("next_observation", "terminal_observation") if role in roles]:
            raise ValueError(f"with an offset of 1, the next observation is the next row's, but there is a {own[0]}")
    return {role: int(it) for role, it in offsets.items()}
