"""What the names of a step's fields mean, by the customs of Gymnasium, SB3, Minari, D4RL, RLDS and others."""

import re
from collections.abc import Collection
from functools import cache

from sb3buf.storage.keys import Key, label, path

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


@cache
def last_name(name: str) -> str:
    """``done`` for ``next/done``, ``next.done`` and ``next_done``."""
    return re.split("[/.]", name)[-1].removeprefix("next_")


def role_of(name: str) -> str | None:
    """The role that a name stands for, in a step or under ``next``."""
    for role, names in ROLES.items():
        if last_name(name) in names:
            return role
    return None


def next_step_keys(keys: Collection[Key]) -> dict[Key, Key]:
    """For each key like ``next_obs``, ``obs_next`` or ``next/obs``, its *leader*: the key ``obs`` that it follows."""
    by_path = {path(key): key for key in keys}
    leaders: dict[Key, Key] = {}
    # Short names go first, and no key is in two pairs. So next_next_obs stays alone.
    for key in sorted(keys, key=lambda key: len(label(key))):
        names = path(key)
        for depth, name in enumerate(names):
            stem = [re.sub("^next[_/.]|_next$", "", str(name))]
            if name == "next":
                stem = []
            leader = by_path.get((*names[:depth], *stem, *names[depth + 1 :]), key)
            if leader not in (key, *leaders, *leaders.values()):
                leaders[key] = leader
    return leaders
