"""Writing the notebooks, the recipes and the manual to a reader's folder."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from sb3buf.io.places import writing

# Laid out as in a checkout, so that every link holds. pyproject.toml puts these into the wheel.
_PARTS = (
    "notebooks/*.*",
    "notebooks/images/*",
    "recipes/*.*",
    "docs/*.md",
    "docs/images/*",
    "README.md",
    "CHANGELOG.md",
    "data/README.md",
    "data/*-LICENSE.txt",
    "tests/reference*.py",
    "tests/codecs/test_extension.py",
)
# The checksum of each file as it was written, which tells an older release's file from one that the reader changed.
_RECORD = ".sb3buf-notebooks.json"


class Outcome(NamedTuple):
    """Files by their paths within the folder. Those that were up to date are in neither list."""

    written: list[str]
    kept: list[str]


def write_course(folder: str | os.PathLike[str]) -> Outcome:
    """Write the files that are missing, update those that the reader has not changed, and keep the others."""
    root, shipped = Path(folder).expanduser(), _shipped()
    for parent in {parent for name in shipped for parent in (root / name).parents}:
        if os.path.lexists(parent) and not parent.is_dir():
            raise NotADirectoryError(f"{parent} must be a folder, and is not; nothing was written")

    record, outcome = _read_record(root / _RECORD), Outcome([], [])
    try:
        for name, content in shipped.items():
            path, checksum = root / name, _checksum(content)
            found = _checksum(path.read_bytes()) if path.is_file() else None
            if found != checksum:
                unchanged = found is not None and found == record.get(name) and not path.is_symlink()
                if os.path.lexists(path) and not unchanged:
                    outcome.kept.append(name)
                    continue
                _write(path, content)
                outcome.written.append(name)
            record[name] = checksum
    finally:  # after an interrupt too, or a later release would take these files for the reader's
        if outcome.written:
            _write(root / _RECORD, json.dumps(record, indent=1).encode())
    return outcome


def _shipped() -> dict[str, bytes]:
    """From inside an installed wheel, or from the checkout."""
    package = Path(__file__).resolve().parent
    root = package / "_course" if (package / "_course").is_dir() else package.parent
    paths = [path for part in _PARTS for path in sorted(root.glob(part)) if path.is_file() and path.name[0] != "."]
    if not any(path.suffix == ".ipynb" for path in paths):
        raise FileNotFoundError(f"this install of sb3buf has no notebooks in {root}; install it again")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def _read_record(path: Path) -> dict[str, str]:
    """Without a readable record, every file that differs counts as the reader's."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)
