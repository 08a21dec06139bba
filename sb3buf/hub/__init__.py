"""Shipped recordings, scores, curves and models, and the code that makes them.

``__init__.pyi`` lists the names. Each is imported when it is first used, so recordings and scores load no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
