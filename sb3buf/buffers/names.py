"""What the names of a step's fields mean, by the customs of Gymnasium, SB3, Minari, D4RL, RLDS and others."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3buf.storage.fields import Item, Row, label, path

# For each part of a transition, the names that it goes by.
ROLES = {
    "observation": ("observation", "observations", "obs"),
    "next_observation": ("next_observation", "next_observations", "next_obs"),
    "terminal_observation": ("terminal_observation", "terminal_observations", "final_observation", "final_obs"),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "terminated": ("terminated", "termination", "terminations", "terminal", "terminals", "is_terminal"),
    "truncated": ("truncated", "truncation", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones"),
    "discount": ("discount", "discounts"),
}

_DEFAULT_ENDS = "done", "terminated", "truncated"
# These names never decide where an episode ends. They only give a warning where the episodes disagree with them.
LIKELY_ENDS = frozenset((*ROLES["terminated"], *ROLES["truncated"], *ROLES["done"], "is_last", "episode_end"))
_LIKELY_STARTS = frozenset(("is_first", "is_init", "first", "episode_start", "episode_starts"))
_LIKELY_NUMBERS = frozenset(("episode_index", "episode_id", "traj_ids"))


class EndFields:
    """The fields that end an episode: those named, or else the default ones."""

    def __init__(self, items: Mapping[Any, Item], names: str | Sequence[str] | None) -> None:
        flags = {key: label(key) for key, (shape, _) in items.items() if key is not None and math.prod(shape) == 1}
        self.names = None if names is None else [names] if isinstance(names, str) else list(map(str, names))
        if unknown := [name for name in self.names or () if name not in flags.values()]:
            raise ValueError(f"end_fields names {unknown}, but the fields of one number each are {[*flags.values()]}")
        wanted = _DEFAULT_ENDS if self.names is None else self.names
        self._keys = [key for name in wanted for key in flags if flags[key] == name]  # two keys may print alike
        likely = [key for key in flags if last_name(label(key)) in LIKELY_ENDS and key not in self._keys]
        self._suspects = likely if names is None else []
        marks = _LIKELY_STARTS | _LIKELY_NUMBERS if self.names != [] else ()
        self.start_marks = [key for key in flags if last_name(label(key)) in marks]
        self.watches_starts = bool(self.start_marks)

    def of(self, items: Row, count: int, stacklevel: int = 3, known: np.ndarray | None = None) -> np.ndarray:
        """Which of ``count`` steps end an episode. It warns once, when a field that looks like an end is ignored."""
        ends = np.zeros(count, np.bool_) if known is None else known.copy()
        for key in self._keys:
            np.logical_or(ends, items[key].ravel(), out=ends)
        if ignored := [label(key) for key in self._suspects if items[key].ravel()[~ends].any()]:
            likely = list(map(label, self._keys + self._suspects))
            warnings.warn(
                f"{ignored[0]!r} is true in a step that does not end its episode, because only {_DEFAULT_ENDS} do so "
                f"by default. Name the fields that end episodes, as in end_fields={likely}",
                stacklevel=stacklevel,
            )
            self._suspects = []
        return ends


def last_name(name: str) -> str:
    """``done`` for ``next/done``, ``next.done`` and ``next_done``."""
    return re.split("[/.]", name)[-1].removeprefix("next_")


def marks_start(key: Any, before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Where one of the ``start_marks`` says that an episode begins: it is a flag that is true, or a new number."""
    return now.ravel() != (before.ravel() if last_name(label(key)) in _LIKELY_NUMBERS else 0)


def is_terminal_observation(key: Any) -> bool:
    return any(name in ROLES["terminal_observation"] for name in path(key))


def next_step_keys(items: Mapping[Any, Item]) -> dict[Any, Any]:
    """For each key like ``next_obs``, ``obs_next`` or ``next/obs``, the key ``obs`` that it is the next step of."""
    keys = {path(key): key for key in items}
    leaders: dict[Any, Any] = {}
    for names, key in sorted(keys.items(), key=lambda pair: len(label(pair[1]))):
        for at, name in enumerate(map(str, names)):
            stem = () if name == "next" else (name.removeprefix("next_").removesuffix("_next"),)
            leader = keys.get((*names[:at], *stem, *names[at + 1 :]), key)
            if leader != key and leader not in leaders and leader not in leaders.values():
                leaders[key] = leader
    return leaders
