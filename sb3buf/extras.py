"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; it comes with sb3buf's '{extra}' extra. Run: {install_command(extra)}",
            name=error.name,
        ) from error


def install_command(*extras: str) -> str:
    """pip keeps the sb3buf that is installed, wherever that came from, and adds what these extras need."""
    return f'pip install "sb3buf[{",".join(extras)}]"'
