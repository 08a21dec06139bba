"""Folders of PNG frames."""

import fnmatch
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sb3buf.lab._frames import Frames

_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def natural_order(path: Path) -> tuple[list[Any], str]:
    """``frame_2`` comes before ``frame_10``."""
    parts = re.split(r"([0-9]+)", path.name.lower())
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], path.name


def list_pngs(path: Path, match: str | None = None) -> dict[Path, tuple[tuple[int, int], str]]:
    """Each file's (width, height) and mode, in natural order. Only headers are read."""
    files = [path]
    if path.is_dir():
        files = [it for it in path.iterdir() if it.suffix.lower() == ".png" and it.name[0] != "." and it.is_file()]
    files = [it for it in files if fnmatch.fnmatchcase(it.name, match or "*")]
    if not files:
        raise ValueError(f"{path} holds no PNG files" + (f" that match {match!r}" if match else ""))
    headers = {}
    for file in sorted(files, key=natural_order):
        try:
            with Image.open(file, formats=["PNG"]) as image:
                headers[file] = image.size, image.mode
        except _UNREADABLE as error:
            raise ValueError(f"{file} is not a readable PNG file: {error}") from None
    return headers


def from_pngs(path: Path, size: tuple[int, int] | None, match: str | None) -> Frames:
    headers = list_pngs(path, match)
    sizes = {file: "{}x{}".format(*found) for file, (found, _) in headers.items()}
    files = [file for file, (found, _) in headers.items() if size is None or found == tuple(size)]
    if not files:
        raise ValueError(f"no PNG file in {path} has the size asked for; there are {_census(sizes)}")
    if len({sizes[file] for file in files}) > 1:
        raise ValueError(
            f"the PNG files have mixed sizes: {_census(sizes)}; keep one with --size WIDTHxHEIGHT (size= in Python)"
        )
    modes = {file: headers[file][1] for file in files}
    if len(set(modes.values())) > 1:
        raise ValueError(
            f"the PNG files have mixed colour modes: {_census(modes)}; "
            "choose files by name with --match PATTERN (match= in Python)"
        )
    first = _pixels(files[0])
    return Frames(
        lambda steps: np.stack([_pixels(files[step]) for step in steps])[:, None],
        len(files),
        1,
        first.shape,
        first.dtype,
    )


def _pixels(file: Path) -> np.ndarray:
    """Without conversion, so that a palette image gives its ids and not their colours."""
    try:
        with Image.open(file, formats=["PNG"]) as image:
            pixels = np.asarray(image)
    except _UNREADABLE as error:
        raise ValueError(f"{file} is not a readable PNG file: {error}") from None
    return pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels  # Pillow's true is the byte 255


def _census(kinds: dict[Path, str]) -> str:
    examples = {kind: file.name for file, kind in reversed(kinds.items())}
    counts = Counter(kinds.values())
    listed = ", ".join(f"{count} of {kind} (such as {examples[kind]})" for kind, count in counts.most_common(4))
    return listed + (f" and {len(counts) - 4} more kinds" if len(counts) > 4 else "")
