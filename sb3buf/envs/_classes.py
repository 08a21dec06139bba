"""ViZDoom's per-object labels turned into classes that mean the same in every frame."""

from collections.abc import Sequence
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
_RESERVED = {0: _CLASS_OF["Wall"], 1: _CLASS_OF["Floor/ceiling"]}  # ViZDoom's labels for what is no object
_UNCLAIMED = 255
_MOST_LABELS = 256  # ViZDoom lists no more, although it draws more


def class_mask(labels_buffer: np.ndarray, labels: Sequence[Any]) -> np.ndarray:
    """The class of each pixel, given one frame's labels buffer and the labels that explain it."""
    if len(labels) >= _MOST_LABELS:
        raise RuntimeError(
            f"{_MOST_LABELS} or more objects are in view, and ViZDoom does not give the classes of so many. "
            "Put fewer into the map, or observe the screen with observation='rgb'"
        )
    classes = dict(_RESERVED)
    shared = set()
    for label in labels:
        own = _class_of(label)
        if classes.setdefault(label.value, own) != own:
            shared.add(label.value)
    table = np.full(256, _UNKNOWN, np.uint8)
    table[list(classes)] = list(classes.values())
    mask = table.take(labels_buffer)
    # Labels are one byte, so in a crowd an object has that of the floor, or of another object.
    for value in shared:
        owners = [label for label in labels if label.value == value]
        np.copyto(mask, _classes_by_box(owners, mask.shape), where=labels_buffer == value)
    return mask


def _class_of(label: Any) -> int:
    return _CLASS_OF.get(label.object_category, _UNKNOWN)


def _classes_by_box(owners: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Tell apart the objects of one label by their bounding boxes. A pixel that could have two classes is unknown."""
    value = owners[0].value
    classes = np.full(shape, _UNCLAIMED, np.uint8)
    for label in owners:
        box = classes[label.y : label.y + label.height, label.x : label.x + label.width]
        own = _class_of(label)
        # An object touches each side of its box, so it fills one of two pixels. A larger one may show the floor.
        if value in _RESERVED and label.width * label.height > 2:
            own = _UNKNOWN
        box[box == _UNCLAIMED] = own
        box[box != own] = _UNKNOWN
    classes[classes == _UNCLAIMED] = _RESERVED.get(value, _UNKNOWN)
    return classes
