"""What the notebooks call: tables, figures and widgets, for the shipped frames or your own.

``__init__.pyi`` lists the names. Each is imported when first used, so the tables work without the ``notebooks`` extra.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
