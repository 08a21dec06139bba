"""The public names, signatures and command-line flags, as JSON.

`python tests/interface.py FILE` records them. A release's record goes in tests/fixtures/interfaces, and is never
changed: it stands for the programs that were written against that release.
"""

import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path

MODULES = ["", ".codecs", ".storage", ".buffers", ".envs", ".hub", ".lab", ".distributed"]
CONTRIB = [f"Compressed{kind}{keyed}RolloutBuffer" for kind in ("Maskable", "Recurrent") for keyed in ("", "Dict")]
# Classes that users are handed, and that no module lists.
RETURNED = {"sb3buf.lab.open_frames()": ("sb3buf.lab._lazy_frames", "Frames")}
PROTOCOLS = {"__array__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__setitem__"}


def signature(function):
    """[name, kind, default] for each parameter, but for private options."""
    parameters = inspect.signature(function).parameters.values()
    parameters = [it for it in parameters if it.name[0] != "_" or it.default is it.empty]
    return [[it.name, it.kind.name, None if it.default is it.empty else repr(it.default)] for it in parameters]


def describe_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sb3buf")]
    if not issubclass(cls, BaseException):
        yield name, signature(cls)
    for base in cls.__mro__[1:]:
        if base not in ours and base.__name__ not in ("ABC", "Generic", "object"):
            yield f"{name} is a {base.__name__}", None
    members = {member for base in ours for member in vars(base)}
    members |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(it for it in members if it[0] != "_" or it in PROTOCOLS):
        value = getattr(cls, member, None)
        yield f"{name}.{member}", signature(value) if inspect.isroutine(value) else None


def public_objects():
    for module in (importlib.import_module(f"sb3buf{suffix}") for suffix in MODULES):
        for name in [*module.__all__, *(CONTRIB if module.__name__ in ("sb3buf", "sb3buf.buffers") else [])]:
            yield f"{module.__name__}.{name}", getattr(module, name)
    for name, (module, attribute) in RETURNED.items():
        yield name, getattr(importlib.import_module(module), attribute)


def interface():
    """{name: its signature, or None for a name that is not called}"""
    from sb3buf import cli, codecs

    found = {"sb3buf.cli.main": signature(cli.main)}
    for name, value in public_objects():
        if inspect.isclass(value):
            found |= {name: None, **dict(describe_class(name, value))}
        else:
            found[name] = signature(value) if inspect.isroutine(value) else None
    for name in codecs.names():
        found[f"codec {name}"] = signature(type(codecs.get(name)))
    for command, parser in cli._parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            found |= {f"sb3buf {command} {flag}": None for flag in action.option_strings or [action.dest]}
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in interface().items())
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
