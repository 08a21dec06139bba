"""Lossless compressed buffers for Stable-Baselines3 (SB3).

``__init__.pyi`` lists the public names. Each is imported when it is first used, so torch and SB3 are loaded only by a
program that names one of the SB3 buffers.

To read the source, start at ``buffers/sb3/__init__.py``, which says where ``add``, ``sample`` and a save lead.
"""

import lazy_loader

# A program may first save in a signal's handler or as Python exits, where importing is not safe.
from sb3buf import files  # noqa: F401

__version__ = "0.4.0"
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)

# sb3-contrib's buffers are left out, so that `import *` and `help` work where that package is missing.
__all__ = [name for name in _names if "Maskable" not in name and "Recurrent" not in name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
