"""Checks on a scenario's WAD files, which the engine does not make."""

import struct
import zipfile
from pathlib import Path
from typing import Any

_HEADER = struct.Struct("<4sII")  # magic, number of lumps, offset of the directory
_ENTRY = struct.Struct("<8x8s")  # offset and size, then the name


def prepare_wads(game: Any, install: Path, config_folder: Path) -> None:
    """Pin the game's WAD, and refuse files that the engine would mishandle.

    The engine hangs on a missing map, and plays Freedoom's own if the scenario's WAD is damaged.
    """
    wanted = _as_written(game.get_doom_game_path() or install / "freedoom2.wad", config_folder)
    # ViZDoom's own search order; the engine starts in another folder, so it gets the result.
    places = (wanted, Path.cwd() / wanted.name, install / wanted.name)
    paths = [next((path for path in places if path.is_file()), wanted).absolute()]
    game.set_doom_game_path(str(paths[0]))
    if game.get_doom_scenario_path():
        paths.append(_as_written(game.get_doom_scenario_path(), config_folder))
        game.set_doom_scenario_path(str(paths[1]))
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"the scenario needs {path}, which does not exist")
    if any(zipfile.is_zipfile(path) for path in paths):  # a .pk3, whose maps only the engine can list
        return
    if game.get_doom_map().upper() not in set().union(*map(_lump_names, paths)):
        names = " or ".join(path.name for path in paths)
        raise ValueError(f"doom_map {game.get_doom_map()!r} is not in {names}")


def _as_written(path: str | Path, config_folder: Path) -> Path:
    """ViZDoom puts the configuration's folder before a WAD's path even when that is absolute."""
    path = Path(path)
    if not path.is_file() and path.is_relative_to(config_folder):
        absolute = Path(path.anchor, path.relative_to(config_folder))
        if absolute.is_file():
            return absolute
    return path


def _lump_names(path: Path) -> set[str]:
    size = path.stat().st_size
    with path.open("rb") as file:
        magic, count, offset = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if magic not in (b"IWAD", b"PWAD") or offset + count * _ENTRY.size > size:
            raise ValueError(f"{path} is not a WAD file, or is cut short")
        file.seek(offset)
        directory = file.read(count * _ENTRY.size)
    return {name.split(b"\0")[0].decode("latin-1").upper() for (name,) in _ENTRY.iter_unpack(directory)}
