"""Envs on a Ray cluster, games that run elsewhere, and RLlib's replay. See docs/distributed.md.

``__init__.pyi`` lists the names. Each is imported when first used, so that a ``PolicyClient`` loads neither torch, SB3
nor Ray.
"""

from typing import Any

import lazy_loader

from sb3buf.extras import require as _require

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    try:
        return _load(name)
    except ModuleNotFoundError as error:
        _require(str(error.name), "remote" if name.startswith("Policy") else "ray")  # fails too, and names the extra
        raise
