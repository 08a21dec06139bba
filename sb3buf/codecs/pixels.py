"""Between *pixels*, whose channels lie side by side, and *planes*, of which each has one channel."""

import numpy as np

from sb3buf._kernels.calls import Stage
from sb3buf._kernels.jit import Bytes, helper, kernel
from sb3buf._kernels.words import MOST_CHANNELS, interleave_channels, load8, move, separate_channels, store8

_VECTOR = 32  # pixels that one vector operation moves, if they have few enough channels
# These numbers of channels are moved in two passes, the first of which divides them into so many parts.
_PARTS = {parts * rest: parts for parts in (2, 3, 4) for rest in range(parts, MOST_CHANNELS + 1) if parts * rest > 8}


def channels_first(pixels: np.ndarray) -> np.ndarray:
    """A view of (..., height, width, channels) as (..., channels, height, width). ``np.moveaxis`` is slower."""
    return pixels.swapaxes(-2, -1).swapaxes(-3, -2)


def as_pixels(items: np.ndarray) -> np.ndarray | None:
    """The contiguous channels-last array of which ``items`` is a channels-first view, as VecTransposeImage gives."""
    if items.ndim < 4 or items.flags.c_contiguous:
        return None
    pixels = items.swapaxes(-3, -2).swapaxes(-2, -1)
    return pixels if pixels.flags.c_contiguous else None


def separate(pixels: Bytes, planes: Bytes, channels: int, area: int) -> None:
    """Turn the bytes of (n, area, channels) into those of (n, channels, area)."""
    parts = _PARTS.get(channels, 1)
    if parts > 1:
        halfway = np.empty_like(planes)
        _separate(pixels, halfway, parts, area * channels // parts, 1)
        pixels = halfway
    _separate(pixels, planes, channels // parts, area, parts)


def separating(channels: int, area: int) -> Stage:
    """The stage that does what :func:`separate` does, for at most four channels."""
    return Stage(_separate, (channels, area, 1))


def interleaving(channels: int, area: int, element: int = 1) -> list[Stage]:
    """The stages that turn (n, channels, area) into (n, area, channels), where each element has so many bytes."""
    if element > 1:
        return [Stage(_interleave_wide, (channels, area, element))]
    parts = _PARTS.get(channels, 1)
    stages = [Stage(_interleave, (channels // parts, area, parts))]
    if parts > 1:
        stages.append(Stage(_interleave, (parts, area * channels // parts, 1)))
    return stages


@kernel
def _interleave_wide(planes: Bytes, pixels: Bytes, channels: int, area: int, element: int) -> None:
    # Each call is compiled for its own constants, and so with vectors or at least without a call of libc.
    if element == 4 and channels == 4:
        _interleave_elements(planes, pixels, 4, area, 4)
    elif element == 4 and channels == 5:
        _interleave_elements(planes, pixels, 5, area, 4)
    elif element == 4:
        _interleave_elements(planes, pixels, channels, area, 4)
    elif element == 2:
        _interleave_elements(planes, pixels, channels, area, 2)
    elif element == 8:
        _interleave_elements(planes, pixels, channels, area, 8)
    else:
        _interleave_elements(planes, pixels, channels, area, element)


@helper
def _interleave_elements(planes: Bytes, pixels: Bytes, channels: int, area: int, element: int) -> None:
    for image in range(0, len(planes), channels * area * element):
        for i in range(area):
            for channel in range(channels):
                to = image + (i * channels + channel) * element
                move(pixels, to, planes, image + (channel * area + i) * element, element)


@kernel
def _separate(pixels: Bytes, planes: Bytes, channels: int, area: int, parts: int) -> None:
    """One pass of :func:`separate`. The planes of ``parts`` consecutive images alternate in the result."""
    apart = parts * area  # from one plane of an image to its next
    for image in range(len(pixels) // (channels * area)):
        start = image * channels * area
        to = image // parts * channels * apart + image % parts * area
        if channels <= MOST_CHANNELS and area >= _VECTOR:
            separate_channels(planes, to, apart, pixels, start, channels, area)
            continue
        for channel in range(channels):
            for i in range(area):
                store8(planes, to + channel * apart + i, load8(pixels, start + i * channels + channel))


@kernel
def _interleave(planes: Bytes, pixels: Bytes, channels: int, area: int, parts: int) -> None:
    """The inverse of :func:`_separate`."""
    apart = parts * area
    for image in range(len(pixels) // (channels * area)):
        start = image // parts * channels * apart + image % parts * area
        to = image * channels * area
        if channels <= MOST_CHANNELS and area >= _VECTOR:
            interleave_channels(pixels, to, planes, start, apart, channels, area)
            continue
        for channel in range(channels):
            for i in range(area):
                store8(pixels, to + i * channels + channel, load8(planes, start + channel * apart + i))
