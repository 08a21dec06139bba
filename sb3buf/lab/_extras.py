"""Telling a reader what to install, before a notebook fails halfway."""

from importlib.util import find_spec

from sb3buf.extras import install_command

_MODULES = {
    "atari": ["ale_py", "cv2"],
    "contrib": ["sb3_contrib"],
    "doom": ["vizdoom"],
    "notebooks": ["ipywidgets", "matplotlib"],
    "ray": ["ray", "websockets"],
    "remote": ["websockets"],
}


def require_extras(*extras: str) -> None:
    """Check that some extras of sb3buf, such as ``"doom"``, are installed. Nothing is imported.

    :raises ModuleNotFoundError: with the one command that installs all those that are missing.
    """
    if unknown := [extra for extra in extras if extra not in _MODULES]:
        raise ValueError(f"the extras that can be checked are {', '.join(_MODULES)}, not {unknown[0]!r}")
    if missing := [extra for extra in extras if not all(map(find_spec, _MODULES[extra]))]:
        raise ModuleNotFoundError(
            f"this notebook needs sb3buf's {' and '.join(map(repr, missing))} extra{'s' * (len(missing) > 1)}. "
            f"Run this in a cell, and then restart the kernel: %{install_command(*missing)}"
        )
