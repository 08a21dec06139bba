"""ViZDoom's per-object labels turned into classes that mean the same in every frame."""

from collections.abc import Iterable
from typing import Any

import numpy as np

# Spelled out, not read from ViZDoom: recordings and trained policies depend on these positions.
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


def class_mask(labels_buffer: np.ndarray, labels: Iterable[Any]) -> np.ndarray:
    """The class of each pixel, given one frame's labels buffer and the labels that explain it."""
    table = np.full(256, _UNKNOWN, np.uint8)
    for label in labels:
        table[label.value] = _CLASS_OF.get(label.object_category, _UNKNOWN)
    table[:2] = 0, 1  # ViZDoom reserves these for walls and for floor and ceiling
    return table.take(labels_buffer)
