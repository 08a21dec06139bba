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

    def __set__(self, buffer: Any, value: object) -> None:
        self._check(value, self._name)
        if self._suits is not None:
            self._suits(buffer, value)
        vars(buffer)[self._name] = value
        tell_model(buffer, self._name)


def checked(check: Check, suits: Suits | None = None) -> Any:
    """An attribute that keeps its earlier value if ``check(value, name)`` or ``suits(buffer, value)`` raises."""
    return _Checked(check, suits)


def tell_model(buffer: Any, name: str) -> None:
    """Pass a setting that has been assigned to a buffer on to its model."""
    if "_leading_model" not in vars(buffer):
        return
    model = buffer._leading_model()
    if getattr(model, "_held_buffer", None) is not buffer or name not in model._shared_with(buffer):
        return
    value = getattr(buffer, name)
    if getattr(model, name) != value:
        object.__setattr__(model, name, value)  # the model's own __setattr__ would pass it back


def check_flag(value: object, name: str) -> None:
    if not isinstance(value, Integral | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r:.40}")


def check_output_dtype(value: object, name: str) -> None:
    if value not in ("raw", "float"):
        raise ValueError(f"{name} must be 'raw' or 'float', not {value!r:.40}")
