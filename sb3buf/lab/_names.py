"""What the names of files and arrays say: their order, their episodes and their series."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

EPISODE_NAME = re.compile(r"(?<![a-z])(ep|episode|demo|traj|trajectory|rollout|run|trial)s?[\W_]?\d+", re.IGNORECASE)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Names as a person would order them: ``frame_2`` before ``frame_10``, and ``t=0.25`` before ``t=0.5``."""
    names = list(names)
    # With a 1.10 and no 1.05, the dots part two counts, so it follows 1.9.
    tails = re.findall(r"\d\.(\d{2,4})(?!\d)", " ".join(names))
    has_counts = any(tail.endswith("0") for tail in tails) and not any(tail.startswith("0") for tail in tails)
    fraction = "" if has_counts else r"(?:\.\d+)?"
    number = re.compile(rf"((?:(?<![^_=])-)?\d+{fraction})")

    def key(name: str) -> tuple[list, str]:
        stem = re.sub(r"\.[a-z]\w*$", "", name.casefold())
        pieces: list[Any] = number.split(stem)
        pieces[1::2] = map(Decimal, pieces[1::2])
        return pieces, name

    return sorted(names, key=key)


def names_of(entries: Iterable[Path]) -> str:
    """The first few names."""
    return textwrap.shorten(", ".join(in_natural_order(entry.name for entry in entries)), 120)


def series_of(files: list[Path]) -> Counter:
    """How many files there are of each name, apart from its numbers."""
    return Counter(re.sub(r"\d", "", file.stem) for file in files)


def are_views(files: list[Path]) -> bool:
    """Whether the files are several series of one length, such as ``rgb_0``, ``rgb_1``, ``seg_0`` and ``seg_1``."""
    series = series_of(files)
    return len(series) > 1 and min(series.values()) == max(series.values()) > 1


def is_frame_name(stem: str) -> bool:
    """Whether a name has a number that is not an episode's."""
    return bool(re.search(r"\d", EPISODE_NAME.sub("", stem)))
