"""Turns each name that docs/api.md lists into its documentation, so that page can stay plain Markdown."""

import importlib
import inspect
import re
import sys

from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.inspect import stringify_signature

from sb3buf.buffers.sb3.common import CompressedBuffer


def directive(module: str, name: str) -> str:
    value = getattr(importlib.import_module(module), name)
    if inspect.isfunction(value):
        return f".. autofunction:: {module}.{name}\n"
    if not inspect.isclass(value):
        return f".. data:: {module}.{name}\n\n   {comment_on(module, name)}\n\n   ``{value!r}``\n"
    if "Dict" in name:  # a buffer's variant, which would only repeat the buffer
        return f".. autoclass:: {module}.{name}(...)\n"
    foreign = ", ".join(base.__name__ for base in value.__mro__ if not base.__module__.startswith("sb3buf"))
    signature = ""
    if issubclass(value, CompressedBuffer):  # autodoc would show that of __new__, which only picks the variant
        signature = stringify_signature(inspect.signature(value), show_annotation=False)
    return f".. autoclass:: {module}.{name}{signature}\n   :members:\n   :inherited-members: {foreign}\n"


def comment_on(package: str, constant: str) -> str:
    """Its ``#:`` comment. autodoc looks for that only in the package, and not in the module that defines it."""
    modules = [name for name in sys.modules if name.startswith(f"{package}.")]
    comments = (ModuleAnalyzer.for_module(name).find_attr_docs().get(("", constant)) for name in modules)
    return " ".join(next(filter(None, comments)))


def expand_names(app: Sphinx, page: str, source: list[str]) -> None:
    def expand(match: re.Match[str]) -> str:
        module, name = match.groups()
        names = importlib.import_module(module).__all__ if name == "*" else [name]
        return "```{eval-rst}\n" + "\n".join(directive(module, name) for name in names) + "```"

    if page == "docs/api":
        source[0] = re.sub(r"^- `([\w.]+)\.(\w+|\*)`$", expand, source[0], flags=re.MULTILINE)


def link_docstring(app: Sphinx, what: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Docstrings name pages as ``docs/gpu.md``, and classes and functions without their module."""
    if what == "class" and name.endswith(("Buffer", "Array", "Recorder")) and "docs/arguments.md" not in "".join(lines):
        lines[lines.index("") : lines.index("")] = ["", "Its compression is set as docs/arguments.md describes."]
    for number, line in enumerate(lines):
        linked = re.sub(r"\bdocs/([\w-]+)\.md\b", r":doc:`/docs/\1`", line)
        lines[number] = re.sub(r":(class|func):`(\w+)`", r":\1:`.\2`", linked)


def setup(app: Sphinx) -> None:
    app.connect("source-read", expand_names)
    app.connect("autodoc-process-docstring", link_docstring)
