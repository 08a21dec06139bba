"""Values for a saved model that depend on whether sb3buf is installed where the model is opened.

SB3 pickles a buffer class by its name, so one of ours would keep the model from opening anywhere else. These values
are pickled as calls of the standard library instead.
"""

import importlib.util
import operator
import pkgutil

from sb3buf.io.sharing import CallOnLoad


def where_installed(value: object, otherwise: object) -> object:
    """What is loaded as ``value`` with sb3buf, and as ``otherwise`` without it. Neither may need sb3buf to load."""
    is_installed = CallOnLoad(bool, CallOnLoad(importlib.util.find_spec, "sb3buf"))
    return CallOnLoad(operator.getitem, (otherwise, value), is_installed)


def class_where_installed(ours: type, stock: type | None) -> object:
    """What is loaded as a class of ours with sb3buf, and as ``stock`` without it."""
    stock_name = "builtins:None" if stock is None else f"{stock.__module__}:{stock.__name__}"
    return CallOnLoad(pkgutil.resolve_name, where_installed(f"{ours.__module__}:{ours.__name__}", stock_name))
