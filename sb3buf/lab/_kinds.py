"""Judging from its values what a frame shows: colours, a mask or depth, or several of those."""

import itertools

import numpy as np

from sb3buf.codecs.groups import likely_bounds

_CLASS_VALUES = [*range(64), 255, 65535, -1]  # the last three are how data sets mark unlabelled pixels
# What a mask's values are multiplied by to give its classes, the likeliest first. One of floats often ends at 1.
_MASK_SCALES = [1, 255, *range(2, 64), *(1 / np.arange(127, 1, -1))]


def picture_bounds(planes: np.ndarray) -> list[int]:
    """Where each picture's channels start, and the last ones stop, in (planes, samples, height, width)."""
    count, samples = planes.shape[:2]
    edges = np.count_nonzero(planes[..., 1:] != planes[..., :-1], axis=(1, 2, 3))
    are_alike = edges.max() < 3 * edges.min()
    likely = likely_bounds(planes.swapaxes(0, 1))
    # In a frame or two, a colour may be all but missing.
    if count % 3 == 0 and (are_alike or (count == 3 and samples < 3)):
        return [*range(0, count + 1, 3)]
    if (count == 4 and are_alike) or has_alpha(planes) or (len(likely) == 2 and count != 2):
        return [0, count]
    # Three channels that belong together are colours. Any other channel is a picture of its own.
    bounds = [0]
    for start, stop in itertools.pairwise(likely):
        if stop - start == 3:
            bounds.append(stop)
        else:
            bounds += range(start + 1, stop + 1)
    return bounds


def has_alpha(planes: np.ndarray) -> bool:
    """Alpha is mostly opaque or clear, and the colours are less so. The planes of a stack are all alike."""
    if len(planes) != 4:
        return False
    opaque = planes[3].max()
    if (planes[3] == opaque).all():
        return opaque > 0
    if opaque < planes.max():
        return False
    *colours, alpha = np.isin(planes, [0, opaque]).mean(axis=(1, 2, 3))
    return alpha > max(np.mean(colours) + 0.02, 0.5)


def mask_scale(values: np.ndarray) -> float:
    """What turns the values into classes, or 0 if they are no mask."""
    levels = np.unique(values)
    if len(levels) <= len(_CLASS_VALUES):
        for scale in _MASK_SCALES:
            # Any two shades are multiples of something, so they are not scaled down.
            if (scale >= 1 or len(levels) > 2) and are_classes(levels, scale):
                return scale
    return 0


@np.errstate(all="ignore")
def are_classes(values: np.ndarray, scale: float) -> bool:
    """Whether every scaled value is a class, as nearly as float16 can tell."""
    scaled = values.astype(float) * scale
    classes = np.rint(scaled)
    return np.allclose(scaled, classes, rtol=5e-4) and bool(np.isin(classes, _CLASS_VALUES).all())


@np.errstate(all="ignore")
def is_ramp(values: np.ndarray, scale: float) -> bool:
    """Whether the scaled values rise as depth does: in flat steps of one, at many levels."""
    levels = np.rint(values.astype(float) * scale)
    left = levels[..., :-1]
    right = levels[..., 1:]
    _, steps = np.unique(np.minimum(left, right)[abs(left - right) == 1], return_counts=True)  # by level
    edges = np.count_nonzero(left != right)
    return edges < left.size / 2 and steps.sum() > edges / 2 and steps.max() < steps.sum() / 2
