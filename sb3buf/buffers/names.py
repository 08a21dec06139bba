"""What the names of a step's fields mean, by the customs of Gymnasium, SB3, Minari, D4RL, RLDS and others."""

import re
from collections.abc import Mapping
from typing import Any

from sb3buf.storage.fields import Item, label, path

# For each part of a transition, the names that it goes by.
ROLES = {
    "observation": ("observation", "observations", "obs"),
    "next_observation": ("next_observation", "next_observations", "next_obs", "new_obs"),
    "terminal_observation": ("terminal_observation", "terminal_observations", "final_observation", "final_obs"),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "terminated": ("terminated", "terminateds", "termination", "terminations", "terminal", "terminals", "is_terminal"),
    "truncated": ("truncated", "truncateds", "truncation", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones", "dones_float"),
    "discount": ("masks", "not_done", "not_dones", "discount", "discounts"),
}

# The marks of episodes: flags that end one, flags that begin one, and numbers that change from one to the next.
END_FLAGS = (*ROLES["terminated"], *ROLES["truncated"], *ROLES["done"], "is_last", "episode_end")
START_FLAGS = ("is_first", "is_init", "first", "episode_start", "episode_starts")
EPISODE_NUMBERS = ("episode_index", "episode_id", "eps_id", "traj_ids")


def last_name(name: str) -> str:
    """``done`` for ``next/done``, ``next.done`` and ``next_done``."""
    return re.split("[/.]", name)[-1].removeprefix("next_")


def role_of(name: str) -> str | None:
    """The role that a name stands for, in a step or under ``next``."""
    return next((role for role, names in ROLES.items() if last_name(name) in names), None)


def is_terminal_observation(key: Any) -> bool:
    return any(name in ROLES["terminal_observation"] for name in path(key))


def next_step_keys(items: Mapping[Any, Item]) -> dict[Any, Any]:
    """For each key like ``next_obs``, ``obs_next`` or ``next/obs``, the key ``obs`` that it is the next step of."""
    keys = {path(key): key for key in items}
    leaders: dict[Any, Any] = {}
    for names, key in sorted(keys.items(), key=lambda pair: len(label(pair[1]))):
        for at, name in enumerate(map(str, names)):
            stem = () if name == "next" else (re.sub("^next[_/.]|_next$", "", name),)
            leader = keys.get((*names[:at], *stem, *names[at + 1 :]), key)
            if leader != key and leader not in leaders and leader not in leaders.values():
                leaders[key] = leader
    return leaders
