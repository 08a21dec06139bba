"""Envs on a Ray cluster, games that run elsewhere, and RLlib's replay. See docs/distributed.md.

``__init__.pyi`` lists the names. Each is imported when it is first used, so that a ``PolicyClient`` loads neither
torch, SB3 nor Ray.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
