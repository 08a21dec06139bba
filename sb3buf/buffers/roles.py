"""Which of a recording's fields plays which role in a transition. See "Which field is which" in docs/data.md."""

import math
from collections.abc import Collection, Mapping

from sb3buf.buffers.names import ROLES, last_name, next_step_keys
from sb3buf.buffers.nests import Nest, flatten
from sb3buf.storage.field import Array
from sb3buf.storage.keys import label

Names = Mapping[str, str | None]  # for some roles, the field that plays it, or None if no field does

FLAG_ROLES = "terminated", "truncated", "done", "discount"
_NEEDED_ROLES = "observation", "action", "reward"


class Roles:
    """The roles of some fields.

    :param keys: those of the observations that are wanted, or [""] for a lone array.
    :ivar arrays: every field, by its name.
    :ivar stated: the names that the caller gave.
    :ivar found: for each role that is played, the names of its fields by their keys within it; "" for a lone one.
    :ivar followers: for a name like ``obs``, the one like ``next_obs``.
    """

    def __init__(self, fields: Nest, keys: Collection[str], stated: Names) -> None:
        unknown = stated.keys() - ROLES.keys()
        if unknown:
            raise ValueError(f"names takes {', '.join(ROLES)}, not {sorted(unknown)}")
        leaves = flatten(fields)
        self.arrays = {label(key): array for key, array in leaves.items()}
        self.followers = {label(leader): label(key) for key, leader in next_step_keys(leaves).items()}
        self.stated = stated
        self.found: dict[str, dict[str, str]] = {}
        for role, usual in ROLES.items():
            name = stated.get(role)
            found = {}
            if role not in stated:
                found = self._find(role, keys)
            elif name is not None:
                found = self._under(name)
            if found:
                self.found[role] = found
            elif name is not None or role in _NEEDED_ROLES:
                sought = [name] if name else list(usual)
                raise ValueError(
                    f"the recording has none of {sought}, only {list(self.arrays)}; "
                    f"say which it is, as in names={{{role!r}: ...}}"
                )
        if "discount" in self and "discount" not in stated and self._outranks_discount():
            del self.found["discount"]

    def __contains__(self, role: str) -> bool:
        return role in self.found

    def array(self, role: str, key: str = "") -> Array:
        """The field that plays a role, or the one with a key among those that do."""
        names = self.found[role]
        if key not in names:
            raise ValueError(f"the buffer needs {_in_words([key])}, but the recording's {role} has {_in_words(names)}")
        return self.arrays[names[key]]

    def numbers(self, role: str, size: int = 1) -> Array:
        """The one field that plays a role, which must have ``size`` numbers for each step."""
        array = self.array(role)
        if math.prod(array.shape[2:]) != size:
            raise ValueError(
                f"the recording's {role} has shape {array.shape[2:]}, but the buffer takes an array of size {size}"
            )
        return array

    def lone_name(self, role: str) -> str:
        """The name of the one field that plays a role, or else ""."""
        return self.found.get(role, {}).get("", "")

    def is_number(self, name: str) -> bool:
        """Whether there is such a field, and it has one number for each step."""
        return name in self.arrays and math.prod(self.arrays[name].shape[2:]) == 1

    def unused(self) -> list[str]:
        """The fields that have no role, and that no ``next`` field stands in for."""
        used: list[str] = []
        for names in self.found.values():
            used += names.values()
        return [name for name in self.arrays if name not in used and self.followers.get(name) not in used]

    def _find(self, role: str, keys: Collection[str]) -> dict[str, str]:
        """The fields that play a role by their usual names, if any do."""
        if role == "next_observation":
            observations = self.found["observation"]
            if all(observations.get(key) in self.followers for key in keys):
                return {key: self.followers[observations[key]] for key in keys}
        for name in self._usual_names(role):
            if name not in self.stated.values() and self._under(name):
                return self._under(name)
        if role == "observation" and self.arrays.keys() >= set(keys):  # its keys may lie among the other fields
            return {key: key for key in keys}
        return {}

    def _usual_names(self, role: str) -> list[str]:
        """The names that a role may go by, the likeliest first."""
        # Where there is a next/done, the plain one speaks of the step before. But a next_reward may be the next step's.
        prefixes = [""]
        if role == "reward":
            prefixes = ["next/", "next.", ""]
        elif role in FLAG_ROLES:
            prefixes = ["next_", "next/", "next.", ""]
        names = [prefix + name for prefix in prefixes for name in ROLES[role]]
        if role == "truncated":
            names += [name for name in self.arrays if name.endswith("TimeLimit.truncated")]
        if role == "discount":  # other masks are pictures
            names = [name for name in names if self.is_number(name)]
        return names

    def _under(self, outer: str) -> dict[str, str]:
        """The field of a name, or the fields within it, by what remains of their names."""
        starts = f"{outer}/", f"{outer}."
        return {name[len(outer) + 1 :]: name for name in self.arrays if f"{name}/".startswith(starts)}

    def _outranks_discount(self) -> bool:
        """Whether a flag says better than the discount which states are terminal."""
        flags = {last_name(self.lone_name(role)) for role in ("terminated", "done") if role in self}
        if last_name(self.lone_name("discount")) == "masks":  # beside that, these only say where an episode ends
            flags -= {"terminals", *ROLES["done"]}
        return bool(flags or self.stated.get("terminated"))


def _in_words(keys: Collection[str]) -> str:
    return "one array" if "" in keys else f"the keys {list(keys)}"
