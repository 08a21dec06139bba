"""Buffers for SB3 and for your own loops.

``__init__.pyi`` lists them. Each is imported when first named, as most of them load torch.
"""

import lazy_loader

from sb3buf.storage.report import MemoryReport

__getattr__, _, _LAZY = lazy_loader.attach_stub(__name__, __file__)
# Without the sb3-contrib buffers, so that `import *` works where that package is missing.
__all__ = ["MemoryReport", *(name for name in _LAZY if "Maskable" not in name and "Recurrent" not in name)]
