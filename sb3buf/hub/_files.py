"""Where the hub's files lie, and how they are read and written."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

from sb3buf.hub._names import agent_name, task_name, whole_number

Folder: TypeAlias = str | os.PathLike[str] | None

FORMAT = 1
_RECORD_KEYS = ("agent", "task", "seed", "steps", "returns", "curves")


def data_folder(folder: Folder = None) -> Path:
    """The folder of the shipped data, inside an installed wheel or in a checkout; or else ``folder``, as a path."""
    if folder is None:
        here = Path(__file__).resolve().parent
        path = here / "_data" if (here / "_data").is_dir() else here.parents[1] / "data"
    else:
        path = Path(folder).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {path}")
    return path


def record_path(root: Path, agent: str, env_id: str, seed: int) -> Path:
    return root / "runs" / agent_name(agent) / task_name(env_id) / f"seed{whole_number('seed', seed, 0)}.json"


def weights_path(record: Path) -> Path:
    return record.with_suffix(".safetensors")


def recording_path(root: Path, name: str) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f"a recording's name holds only letters, digits, '_' and '-', unlike {name!r}")
    return root / "recordings" / f"{name}.sb3buf"


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict) or "format" not in record:
        raise ValueError(f"{path} is not the record of an sb3buf run")
    if record["format"] != FORMAT:
        raise ValueError(f"{path} has format {record['format']!r}, and this sb3buf reads format {FORMAT}")
    if missing := [key for key in _RECORD_KEYS if key not in record]:
        raise ValueError(f"{path} lacks {', '.join(missing)}")
    return record


def write_files(contents: dict[Path, bytes]) -> None:
    """Write every file in full before any of them takes its name."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in contents}
    try:
        for path, draft in drafts.items():
            draft.write_bytes(contents[path])
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
