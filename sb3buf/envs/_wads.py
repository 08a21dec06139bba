"""Checks on a scenario's WAD files, which the engine does not make.

A WAD file is a header, some *lumps* of data, and a directory of those. A map is an empty lump with the map's name,
followed by lumps with its parts. The first of them lists its *things*, such as monsters and the player's start.
"""

from __future__ import annotations

import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vizdoom import DoomGame

_HEADER = struct.Struct("<4sII")  # magic, number of lumps, offset of the directory
_ENTRY = struct.Struct("<II8s")  # a lump's offset, size and name

# Binary maps have Doom's format or Hexen's. These read a thing's type, and skip its other fields.
_DOOM_THING = struct.Struct("<6xH2x")
_HEXEN_THING = struct.Struct("<10xH8x")
_HEXEN_LUMPS = 11  # one more than Doom's format has, which is named BEHAVIOR

# Types of things.
_PLAYER_START = 1
_DEATHMATCH_START = 11


class _Lump(NamedTuple):
    name: str
    path: Path
    offset: int
    size: int


def prepare_wads(game: DoomGame, install: Path, config_folder: Path) -> None:
    """Make the configuration's paths absolute, and refuse files that the engine would mishandle.

    The engine hangs on a missing map, and plays Freedoom's own if the scenario's WAD is damaged. Where it finds
    no place for the player to start, it takes Python down with it.
    """
    for setting in ("doom_scenario_path", "doom_config_path", "doom_game_path", "vizdoom_path"):
        written = getattr(game, f"get_{setting}")().replace("\\", "/")
        if written:
            getattr(game, f"set_{setting}")(str(config_folder / written))

    # ViZDoom is given the result of its own search, so that it plays the file that was checked.
    wads = [_find_game_wad(game, install)]
    game.set_doom_game_path(str(wads[0]))
    if game.get_doom_scenario_path():
        wads.append(Path(game.get_doom_scenario_path()))
    for wad in wads:
        if not wad.is_file():
            raise FileNotFoundError(
                f"the scenario needs {str(wad)!r}, which does not exist. "
                "Mind that a .cfg takes no quotes, and no comment after a value"
            )
    if not any(zipfile.is_zipfile(wad) for wad in wads):  # only the engine can list the maps of a .pk3
        _prepare_map(game, wads)


def _find_game_wad(game: DoomGame, install: Path) -> Path:
    """The WAD with the game's graphics and monsters, looked for where ViZDoom looks."""
    wanted = Path(game.get_doom_game_path() or install / "freedoom2.wad")
    for path in (wanted, Path.cwd() / wanted.name, install / wanted.name):
        if path.is_file():
            return path
    return wanted


def _prepare_map(game: DoomGame, wads: list[Path]) -> None:
    """Check that the player can start in the game's map. One that has only deathmatch starts is played as such."""
    name = game.get_doom_map()
    lumps: list[_Lump] = []
    for wad in wads:
        lumps += _read_directory(wad)
    found = [number for number, lump in enumerate(lumps) if lump.name == name.upper()]
    if not found:
        raise ValueError(f"doom_map {name!r} is not in {' or '.join(wad.name for wad in wads)}")

    title, *parts = lumps[found[-1] :]  # a later map replaces an earlier one of the same name
    things = _thing_types(parts[:_HEXEN_LUMPS])
    if _PLAYER_START in things:
        return
    if _DEATHMATCH_START not in things:
        raise ValueError(f"doom_map {name!r} in {title.path.name} has no place for the player to start")
    game.add_game_args("-deathmatch")


def _read_directory(wad: Path) -> Iterator[_Lump]:
    with wad.open("rb") as file:
        magic, count, directory = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic not in (b"IWAD", b"PWAD") or directory + count * _ENTRY.size > wad.stat().st_size:
            raise ValueError(f"{wad} is not a WAD file, or is cut short")
        file.seek(directory)
        for offset, size, padded_name in _ENTRY.iter_unpack(file.read(count * _ENTRY.size)):
            name = padded_name.split(b"\0")[0].decode("latin-1")
            yield _Lump(name.upper(), wad, offset, size)


def _thing_types(parts: list[_Lump]) -> set[int]:
    """The types of a map's things, from the lumps after its name."""
    if not parts or parts[0].name not in ("TEXTMAP", "THINGS"):
        return set()
    name, wad, offset, size = parts[0]
    with wad.open("rb") as file:
        file.seek(offset)
        data = file.read(size)

    if name == "TEXTMAP":  # outside its strings and comments, only things have a type
        text = re.sub(rb'(?s)"(?:\\.|[^"\\])*"|//[^\n]*|/\*.*?\*/', b" ", data)
        return {int(digits) for digits in re.findall(rb"(?i)\btype\s*=\s*\+?(\d+)", text)}

    is_hexen = any(part.name == "BEHAVIOR" for part in parts)
    thing = _HEXEN_THING if is_hexen else _DOOM_THING
    whole_things = data[: len(data) // thing.size * thing.size]
    return {thing_type for (thing_type,) in thing.iter_unpack(whole_things)}
