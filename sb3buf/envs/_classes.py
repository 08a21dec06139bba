"""ViZDoom's per-object labels turned into classes that mean the same in every frame."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

# Spelled out, not read from ViZDoom: recordings and trained policies depend on these positions.
#: The class that each value of a mask stands for.
CLASS_NAMES: tuple[str, ...] = (
    "Wall",
    "Floor/ceiling",
    "Unknown",
    "Ammo",
    "Armor",
    "Artifact",
    "Breakable",
    "Bridge",
    "Decoration",
    "DynamicLight",
    "Explosive",
    "Gibs",
    "Gore",
    "Hazard",
    "Health",
    "InteractiveObject",
    "Internal",
    "Key",
    "LightSource",
    "MapSpot",
    "Monster",
    "Player",
    "Power",
    "Powerup",
    "PuzzleItem",
    "QuestItem",
    "Self",
    "SFX",
    "ScriptThing",
    "Token",
    "Vegetation",
    "Weapon",
)
_CLASS_OF = {name: value for value, name in enumerate(CLASS_NAMES)}
_UNKNOWN = _CLASS_OF["Unknown"]
_COLLISION = (
    "so many objects are in view that ViZDoom's labels collide, and the mask gives some of them the class of a wall, "
    "the floor or another object. Keep fewer than 127 objects in view, or observe the screen"
)


def class_mask(labels_buffer: np.ndarray, labels: Iterable[Any]) -> np.ndarray:
    """The class of each pixel, given one frame's labels buffer and the labels that explain it."""
    classes = {0: 0, 1: 1}  # ViZDoom reserves these for walls and for floor and ceiling
    for label in labels:
        own = _CLASS_OF.get(label.object_category, _UNKNOWN)
        if classes.get(label.value, own) != own:
            warnings.warn(_COLLISION, RuntimeWarning, stacklevel=2)
        if label.value > 1:
            classes[label.value] = own
    table = np.full(256, _UNKNOWN, np.uint8)
    table[list(classes)] = list(classes.values())
    return table.take(labels_buffer)
