"""Masks: ViZDoom's labels of objects, turned into classes that mean the same in every frame."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from vizdoom import Label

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
_UNKNOWN = CLASS_NAMES.index("Unknown")
_SCENERY = {0: 0, 1: 1}  # ViZDoom's labels for walls and for floors, and their classes
_UNCLAIMED = 255  # in place of a class, for a pixel that lies in no object's box
_MOST_LABELS = 256  # ViZDoom lists no more objects, although it draws more


def class_mask(labels_buffer: np.ndarray, labels: list[Label]) -> np.ndarray:
    """The class of each pixel, given one frame's labels buffer and the labels that explain it."""
    if len(labels) >= _MOST_LABELS:
        raise RuntimeError(
            f"{_MOST_LABELS} or more objects are in view, and ViZDoom does not give the classes of so many. "
            "Put fewer into the map, or observe the screen with observation='rgb'"
        )
    # A label's value is one byte, so in a crowd an object has that of the floor, or of another object.
    classes = dict(_SCENERY)
    ambiguous = set()
    for label in labels:
        own_class = _class_of(label)
        if classes.setdefault(label.value, own_class) != own_class:
            ambiguous.add(label.value)

    table = np.full(256, _UNKNOWN, np.uint8)
    table[list(classes)] = list(classes.values())
    mask = table.take(labels_buffer)
    for value in ambiguous:
        np.copyto(mask, _classes_by_box(value, labels, mask.shape), where=labels_buffer == value)
    return mask


def _class_of(label: Label) -> int:
    if label.object_category in CLASS_NAMES:
        return CLASS_NAMES.index(label.object_category)
    return _UNKNOWN


def _classes_by_box(value: int, labels: list[Label], shape: tuple[int, ...]) -> np.ndarray:
    """Tell apart the objects that share a value by their bounding boxes.

    A pixel that could have two classes is unknown.
    """
    classes = np.full(shape, _UNCLAIMED, np.uint8)
    for label in labels:
        if label.value != value:
            continue
        own_class = _class_of(label)
        # An object touches each side of its box, so it fills a box of two pixels. A larger box may show the floor.
        if value in _SCENERY and label.width * label.height > 2:
            own_class = _UNKNOWN
        box = classes[label.y : label.y + label.height, label.x : label.x + label.width]
        box[box == _UNCLAIMED] = own_class
        box[box != own_class] = _UNKNOWN
    classes[classes == _UNCLAIMED] = _SCENERY.get(value, _UNKNOWN)
    return classes
