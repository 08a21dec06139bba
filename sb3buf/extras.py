"""The error that names a missing extra."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put this around the imports of optional packages, so that a failed one says which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; it comes with sb3buf's '{extra}' extra. Run: {install_command(extra)}",
            name=error.name,
        ) from error


def install_command(*extras: str) -> str:
    """The command that adds what some extras need. It keeps the installed sb3buf, wherever that came from."""
    return f'pip install "sb3buf[{",".join(extras)}]"'
