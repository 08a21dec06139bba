"""Checks on a scenario's WAD files, which the engine does not make."""

import re
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

_HEADER = struct.Struct("<4sII")  # magic, number of lumps, offset of the directory
_ENTRY = struct.Struct("<II8s")  # offset, size and name
_DOOM_THING, _HEXEN_THING = struct.Struct("<6xH2x"), struct.Struct("<10xH8x")  # the type, among other fields
_BINARY_MAP_LUMPS = 11  # Hexen's format ends with one more than Doom's, named BEHAVIOR
_PLAYER_START, _DEATHMATCH_START = 1, 11


class _Lump(NamedTuple):
    name: str
    path: Path
    offset: int
    size: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def prepare_wads(game: Any, install: Path, config_folder: Path) -> None:
    """Make the configuration's paths absolute, and refuse files that the engine would mishandle.

    The engine hangs on a missing map, and plays Freedoom's own if the scenario's WAD is damaged. Where it finds
    no place for the player to start, it takes Python down with it.
    """
    for setting in ("doom_scenario_path", "doom_config_path", "doom_game_path", "vizdoom_path"):
        if written := getattr(game, f"get_{setting}")():
            getattr(game, f"set_{setting}")(str(config_folder / written.replace("\\", "/")))
    wanted = Path(game.get_doom_game_path() or install / "freedoom2.wad")
    # ViZDoom's own search order. It gets the result, so that it plays the file that was checked.
    places = (wanted, Path.cwd() / wanted.name, install / wanted.name)
    paths = [next((path for path in places if path.is_file()), wanted).absolute()]
    game.set_doom_game_path(str(paths[0]))
    if game.get_doom_scenario_path():
        paths.append(Path(game.get_doom_scenario_path()))
    for path in paths:
        if not path.is_file():
            hint = "; a .cfg takes no quotes, and no comment after a value" * bool(re.search("[#\"']", path.name))
            raise FileNotFoundError(f"the scenario needs {str(path)!r}, which does not exist{hint}")
    if not any(zipfile.is_zipfile(path) for path in paths):  # a .pk3, whose maps only the engine can list
        _prepare_map(game, paths)


def _prepare_map(game: Any, paths: list[Path]) -> None:
    name, lumps = game.get_doom_map(), [lump for path in paths for lump in _lumps(path)]
    places = [place for place, lump in enumerate(lumps) if lump.name == name.upper()]
    if not places:
        raise ValueError(f"doom_map {name!r} is not in {' or '.join(path.name for path in paths)}")
    things = _thing_types(lumps[places[-1] + 1 :][:_BINARY_MAP_LUMPS])
    if _PLAYER_START in things:
        return
    if _DEATHMATCH_START not in things:
        raise ValueError(f"doom_map {name!r} in {lumps[places[-1]].path.name} has no place for the player to start")
    game.add_game_args("-deathmatch")


def _thing_types(lumps: list[_Lump]) -> set[int]:
    """The types of a map's things, from the lumps after its name."""
    if not lumps or lumps[0].name not in ("TEXTMAP", "THINGS"):
        return set()
    data = lumps[0].read()
    if lumps[0].name == "TEXTMAP":  # only things have a type
        text = re.sub(rb'"(?:\\.|[^"\\])*"|//[^\n]*|/\*.*?\*/', b" ", data, flags=re.DOTALL)
        return set(map(int, re.findall(rb"\btype\s*=\s*\+?(\d+)", text, re.IGNORECASE)))
    thing = _HEXEN_THING if any(lump.name == "BEHAVIOR" for lump in lumps) else _DOOM_THING
    return {kind for (kind,) in thing.iter_unpack(data[: len(data) // thing.size * thing.size])}


def _lumps(path: Path) -> list[_Lump]:
    size = path.stat().st_size
    with path.open("rb") as file:
        magic, count, offset = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if magic not in (b"IWAD", b"PWAD") or offset + count * _ENTRY.size > size:
            raise ValueError(f"{path} is not a WAD file, or is cut short")
        file.seek(offset)
        entries = _ENTRY.iter_unpack(file.read(count * _ENTRY.size))
    return [_Lump(name.split(b"\0")[0].decode("latin-1").upper(), path, *place) for *place, name in entries]
