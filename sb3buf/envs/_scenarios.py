"""Which Doom scenarios exist, and where their configuration is."""

import os
import re
from pathlib import Path
from typing import Any

from sb3buf.extras import require

#: The Doom scenarios that come with ViZDoom. Each has a Gymnasium id ``sb3buf/<name>-v0``.
SCENARIOS: tuple[str, ...] = (
    "basic",
    "deadly_corridor",
    "deathmatch",
    "defend_the_center",
    "defend_the_line",
    "health_gathering",
    "health_gathering_supreme",
    "my_way_home",
    "predict_position",
    "rocket_basic",
    "simpler_basic",
    "take_cover",
)
_SETTING = re.compile(r"^[ \t]*[^#\s][^\n{]*(?:\s*\{[^}]*)?.*", re.MULTILINE)  # a list may span lines


def is_doom(name: str | os.PathLike[str]) -> bool:
    """Whether ``name`` is a stock scenario or has the form of a user's configuration file."""
    return name in SCENARIOS or Path(name).suffix.lower() == ".cfg"


def find_config(scenario: str | os.PathLike[str]) -> Path:
    """The absolute path of a stock scenario's .cfg, or of the user's own."""
    if not is_doom(scenario):
        raise ValueError(f"unknown scenario {scenario!r}; give a .cfg file or one of {', '.join(SCENARIOS)}")
    if scenario in SCENARIOS:
        return Path(require("vizdoom", "doom").scenarios_path, f"{scenario}.cfg")
    path = Path(scenario).expanduser().absolute()
    if not path.is_file():
        raise FileNotFoundError(f"there is no scenario file {path}")
    return path.parent.resolve() / path.name


def apply_config(game: Any, path: Path) -> None:
    """Give a game the settings of a .cfg file. Its paths stay as they were written."""
    text = path.read_text("utf-8-sig", "replace")  # ViZDoom's own reader takes a byte-order mark for a syntax error
    if game.set_config(text):
        return
    fault = ""  # ViZDoom tells only stderr, which a notebook may not show
    if bad := next((it for it in _SETTING.finditer(text) if not game.set_config(it[0])), None):
        line = text.count("\n", 0, bad.start()) + 1
        fault = f" Line {line} has an unknown key or a bad value: {' '.join(filter(None, bad[0].split(' ')))!r:.200}."
    raise ValueError(
        f"{path} is not a valid ViZDoom configuration.{fault} "
        "Write `key = value` in UTF-8, without quotes, and put each comment on a line of its own"
    )
