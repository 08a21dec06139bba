"""Writing the notebooks, the recipes and the manual to a reader's folder."""

import json
import os
from hashlib import sha256
from pathlib import Path

from sb3buf.io.paths import open_to_write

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
_CHECKSUMS = ".sb3buf-notebooks.json"


def write_course(folder: str | os.PathLike[str]) -> tuple[list[str], list[str]]:
    """Write the files that are missing, update those that the reader has not changed, and keep the others.

    :return: the paths within the folder that were written, and those that were kept. A file that was up to date is
        in neither list.
    """
    if folder == "":  # as from an unset shell variable
        raise ValueError("folder must be the path of a folder, and is empty; '.' is the current one")
    root = Path(folder).expanduser()
    shipped = _shipped()
    for name in shipped:
        for parent in (root / name).parents:
            if os.path.lexists(parent) and not parent.is_dir():
                raise NotADirectoryError(f"{parent} must be a folder, and is not; nothing was written")

    checksums = _read_checksums(root / _CHECKSUMS)
    written = []
    kept = []
    try:
        for name, content in shipped.items():
            path = root / name
            is_up_to_date = path.is_file() and path.read_bytes() == content
            if not is_up_to_date:
                if _is_readers_own(path, checksums.get(name)):
                    kept.append(name)
                    continue
                _write(path, content)
                written.append(name)
            checksums[name] = sha256(content).hexdigest()
    finally:  # after an interrupt too, or a later release would take these files for the reader's
        if written:
            _write(root / _CHECKSUMS, json.dumps(checksums, indent=1).encode())
    return written, kept


def _shipped() -> dict[str, bytes]:
    """The course's files by their paths, from inside an installed wheel or from the checkout."""
    package = Path(__file__).resolve().parent
    root = package / "_course"
    if not root.is_dir():
        root = package.parent
    if not any(root.glob("notebooks/*.ipynb")):
        raise FileNotFoundError(f"this install of sb3buf has no notebooks in {root}; install it again")
    files = {}
    for part in _PARTS:
        for path in sorted(root.glob(part)):
            if path.is_file() and not path.name.startswith("."):
                files[path.relative_to(root).as_posix()] = path.read_bytes()
    return files


def _is_readers_own(path: Path, checksum: str | None) -> bool:
    """Whether ``path`` holds anything but the file that we wrote there with this checksum."""
    if path.is_file() and not path.is_symlink():
        return sha256(path.read_bytes()).hexdigest() != checksum
    return os.path.lexists(path)


def _read_checksums(path: Path) -> dict[str, str]:
    """Without readable checksums, every file that differs from ours counts as the reader's."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _write(path: Path, content: bytes) -> None:
    with open_to_write(path) as file:
        file.write(content)
