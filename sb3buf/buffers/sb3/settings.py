"""Attributes of a buffer that are checked when they are assigned."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

Check = Callable[[Any, str], object]
Suits = Callable[[Any, Any], None]


class _Checked:
    """Without a ``__get__``, Python reads the value from the buffer's own dict, which is quick."""

    def __init__(self, check: Check, suits: Suits | None) -> None:
        self._check = check
        self._suits = suits

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, buffer: object, value: object) -> None:
        self._check(value, self._name)
        if self._suits is not None:
            self._suits(buffer, value)
        vars(buffer)[self._name] = value


def checked(check: Check, suits: Suits | None = None) -> Any:
    """An attribute that keeps its earlier value if ``check(value, name)`` or ``suits(buffer, value)`` raises."""
    return _Checked(check, suits)


def check_count(value: object, name: str) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r:.40}")


def check_flag(value: object, name: str) -> None:
    if not isinstance(value, Integral | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r:.40}")


def check_output_dtype(value: object, name: str) -> None:
    if value not in ("raw", "float"):
        raise ValueError(f"{name} must be 'raw' or 'float', not {value!r:.40}")
