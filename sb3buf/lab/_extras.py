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
    "video": ["av"],
}


def require_extras(*extras: str) -> None:
    """Check that some extras of sb3buf, such as ``"doom"``, are installed. Nothing is imported.

    :raises ModuleNotFoundError: with the one command that installs all those that are missing.
    """
    missing = []
    for extra in extras:
        if extra not in _MODULES:
            raise ValueError(f"the extras that can be checked are {', '.join(_MODULES)}, not {extra!r}")
        if not all(find_spec(module) for module in _MODULES[extra]):
            missing.append(extra)
    if missing:
        names = "' and '".join(missing)
        noun = "extras" if len(missing) > 1 else "extra"
        raise ModuleNotFoundError(
            f"this notebook needs sb3buf's '{names}' {noun}. "
            f"Run this in a cell, and then restart the kernel: %{install_command(*missing)}"
        )
