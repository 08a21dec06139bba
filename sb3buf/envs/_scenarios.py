"""Which Doom scenarios exist, and where their configuration is."""

import os
from pathlib import Path

from sb3buf.extras import require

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
    return path.parent.resolve() / path.name  # without '..', as ViZDoom will report paths beside it
