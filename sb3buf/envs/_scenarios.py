"""Doom's scenarios, and how a game is set up from a scenario's .cfg file.

ViZDoom is imported only when a game is set up, since the names of the scenarios are needed without it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sb3buf.envs._wads import prepare_wads
from sb3buf.extras import needs_extra

if TYPE_CHECKING:
    from vizdoom import DoomGame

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
Scenario = str | os.PathLike[str]  # one of SCENARIOS, or the path of a .cfg file

# One setting of a .cfg: a line that is no comment, and the further lines of a list in braces.
_SETTING = re.compile(r"^[ \t]*[^#\s][^\n{]*(?:\s*\{[^}]*)?.*", re.MULTILINE)


def is_doom(name: Scenario) -> bool:
    """Whether ``name`` is a stock scenario or has the form of a user's configuration file."""
    return name in SCENARIOS or Path(name).suffix.lower() == ".cfg"


def configure_game(scenario: Scenario, resolution: tuple[int, int], buttons: Sequence[str] | None) -> DoomGame:
    """A game that is ready to start: it has the scenario's settings, and over those the ones that we depend on."""
    with needs_extra("doom"):
        import vizdoom

    if not is_doom(scenario):
        raise ValueError(f"unknown scenario {scenario!r}; give a .cfg file or one of {', '.join(SCENARIOS)}")
    if os.path.exists("_vizdoom.cfg"):
        raise ValueError(
            "ViZDoom would apply the working folder's _vizdoom.cfg over the scenario and the arguments. "
            "Move what you need of it into the .cfg that you give as scenario, and remove it"
        )
    if scenario in SCENARIOS:
        scenario = Path(vizdoom.scenarios_path, f"{scenario}.cfg")
    config = Path(scenario).expanduser()
    install = Path(vizdoom.root_path).absolute()

    game = vizdoom.DoomGame()
    game.set_vizdoom_path(str(install / "vizdoom"))  # or a ./vizdoom would come first
    _apply_config(game, config)
    prepare_wads(game, install, config.parent.resolve())
    _set_resolution(game, resolution)
    _set_buttons(game, buttons)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_labels_buffer_enabled(True)
    game.set_window_visible(False)
    game.set_mode(vizdoom.Mode.PLAYER)
    return game


def _apply_config(game: DoomGame, path: Path) -> None:
    """Give a game the settings of a .cfg file. The paths in it stay as they were written."""
    text = path.read_text("utf-8-sig", "replace")  # ViZDoom's own reader takes a byte-order mark for a syntax error
    if game.set_config(text):
        return

    # ViZDoom names the fault only on stderr, which a notebook may not show. So try the settings one by one.
    fault = ""
    for setting in _SETTING.finditer(text):
        if not game.set_config(setting[0]):
            line = text.count("\n", 0, setting.start()) + 1
            fault = f" Line {line} has an unknown key or a bad value: {setting[0]!r:.200}."
            break
    raise ValueError(
        f"{path} is not a valid ViZDoom configuration.{fault} "
        "Write `key = value` in UTF-8, without quotes, and put each comment on a line of its own"
    )


def _set_resolution(game: DoomGame, resolution: tuple[int, int]) -> None:
    from vizdoom import ScreenResolution

    offered = {}
    for name, member in ScreenResolution.__members__.items():
        width, height = name.removeprefix("RES_").split("X")
        offered[int(width), int(height)] = member
    if tuple(resolution) not in offered:
        raise ValueError(f"resolution {resolution!r} is not a (width, height) of ViZDoom's: {list(offered)}")
    game.set_screen_resolution(offered[resolution[0], resolution[1]])


def _set_buttons(game: DoomGame, names: Sequence[str] | None) -> None:
    """Leave the game the buttons that are named, or else the scenario's own on/off buttons."""
    from vizdoom import Button, is_binary_button

    on_off = {name: button for name, button in Button.__members__.items() if is_binary_button(button)}
    if names is None:
        names = [button.name for button in game.get_available_buttons() if button.name in on_off]
    if not names or len(on_off.keys() & names) < len(names):
        raise ValueError(
            f"the game needs a list of distinct on/off buttons, and has {names!r}. ViZDoom's are {', '.join(on_off)}"
        )
    game.set_available_buttons([on_off[name] for name in names])
