"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; it comes with sb3buf's '{extra}' extra. "
            f'In your sb3buf checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
