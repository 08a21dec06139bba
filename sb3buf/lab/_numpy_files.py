"""Reading .npy and .npz files, never through pickle."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

Header = tuple[tuple[int, ...], np.dtype]

_PIECE_BYTES = 1 << 20
_DAMAGED = (ValueError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def list_arrays(path: Path) -> dict[str, Header]:
    """The shape and dtype of each array, without reading its data. That of a .npy file is named ""."""
    with _reading(path), open(path, "rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            return {"": _header(file, path.stat().st_size)}
        with zipfile.ZipFile(file) as archive:
            members = [it for it in archive.infolist() if it.filename.endswith(".npy")]
            headers = {it.filename.removesuffix(".npy"): _header(archive.open(it), it.file_size) for it in members}
    if not headers:
        raise ValueError(f"{path} is a ZIP archive without arrays: neither a .npz file nor one of sb3buf's")
    return headers


def read_array(path: Path, name: str, header: Header) -> np.ndarray:
    if header[1].hasobject:
        raise ValueError(
            f"{path} holds pickled Python objects, which are never loaded. NumPy saves frames of mixed sizes "
            "that way; save one numeric array for each size instead"
        )
    with _reading(path):
        if not name:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with zipfile.ZipFile(path) as archive:
            return np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False)


def verify_archive(path: Path) -> None:
    """Check the checksums of a .npz file. A .npy file has none."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        if name := archive.testzip():
            raise ValueError(f"{name} does not match its checksum")


def members_of(path: Path) -> list[str]:
    """The files within a .npz file."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        return archive.namelist()


def read_through(path: Path, member: str | None = None) -> None:
    """Read a file, or a member of it, to its end, where a member's checksum is compared. Nothing is kept."""
    with _reading(path if member is None else f"{member} in {path}"), ExitStack() as stack:
        source = path if member is None else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)), member)
        with source.open("rb") as file:
            while file.read(_PIECE_BYTES):
                pass


def _header(file: IO[bytes], size: int) -> Header:
    oldest = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if oldest else np.lib.format.read_array_header_2_0)(file)
    needed, found = math.prod(shape) * dtype.itemsize, size - file.tell()
    if found < needed and not dtype.hasobject:
        raise ValueError(f"an array of shape {shape} and dtype {dtype} takes {needed:,} bytes, and {found:,} are there")
    return shape, dtype


@contextmanager
def _reading(what: Path | str) -> Iterator[None]:
    try:
        yield
    except _DAMAGED as error:
        raise ValueError(f"{what} is damaged or truncated: {error}") from None
