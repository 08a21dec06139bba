"""The package's public objects, each of which the API reference must describe."""

import importlib

MODULES = ["", ".codecs", ".envs", ".hub", ".lab", ".distributed"]
CONTRIB = [f"Compressed{kind}{keyed}RolloutBuffer" for kind in ("Maskable", "Recurrent") for keyed in ("", "Dict")]


def public_objects():
    for module in (importlib.import_module(f"sb3buf{suffix}") for suffix in MODULES):
        for name in [*module.__all__, *(CONTRIB if module.__name__ == "sb3buf" else [])]:
            yield f"{module.__name__}.{name}", getattr(module, name)
