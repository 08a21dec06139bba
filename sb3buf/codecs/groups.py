"""Finding the groups of channels that differ in kind, such as a screen and its mask.

Frames come as (steps, channels, height, width). *Bounds* are the first channel of each group, and then the number of
channels. So (0, 3, 4) stands for a screen in channels 0 to 2, and a mask in channel 3.
"""

from functools import cache
from itertools import pairwise

import numpy as np

from sb3buf.codecs.selection import size_under_auto
from sb3buf.codecs.transforms import ColourTable, Transform, ValueTable

Bounds = tuple[int, ...]

_MOST_CHANNELS = 256
_FEWEST_PIXELS = 256  # a smaller plane is a grid of symbols, which takes less time than a call for its group would
_SAMPLED_ROWS = 32
_COLOURS = 3
_LEAST_OVERLAP = 0.18  # the share of their edges that the channels of a colour picture have in common,
_ALIKE = 0.9  # and the share with which any other number of channels are one picture

_GROUP_BYTES = 24  # what one more group costs for each frame, besides its records
# Pictures that are apart each get the pipeline that suits them. So they are joined only for a gain in size.
_TO_JOIN = 0.95
_TO_CHANGE = 0.92  # of the size under the present bounds
_FEW_PICTURES = 3


def likely_bounds(frames: np.ndarray) -> Bounds:
    """Bounds between the pictures in some frames. The channels of one picture have their edges at the same pixels."""
    _, channels, height, width = frames.shape
    if not 1 < channels <= _MOST_CHANNELS or height * width < _FEWEST_PIXELS or width < 2:
        return 0, channels
    rows = frames[:, :, :: max(len(frames) * height // _SAMPLED_ROWS, 1)].real.swapaxes(0, 1)
    with np.errstate(all="ignore"):
        slopes = np.abs(np.diff(rows.astype(np.float32))).reshape(channels, -1)
        slopes[~np.isfinite(slopes)] = 0
        # Any edge tells a flat picture from a textured one. Only steep edges tell two textured ones apart.
        edges = np.array([slopes > 0, slopes > slopes.mean(axis=1, keepdims=True)])
    in_both = np.count_nonzero(edges[:, 1:] & edges[:, :-1], axis=2)
    in_either = np.count_nonzero(edges[:, 1:] | edges[:, :-1], axis=2)
    overlaps = ((in_both + 1) / (in_either + 1)).mean(axis=0)  # of each channel with the next

    def stops_within(start: int, stop: int) -> list[int]:
        links = overlaps[start : stop - 1]
        if (links >= (_LEAST_OVERLAP if stop - start == _COLOURS else _ALIKE)).all():
            return [stop]
        weakest = start + 1 + int(links.argmin())
        return stops_within(start, weakest) + stops_within(weakest, stop)

    return 0, *stops_within(0, channels)


def best_bounds(
    frames: np.ndarray, likely: Bounds, current: Bounds, narrow: bool, may_overflow: bool, is_eager: bool
) -> Bounds:
    """Those of the likely bounds and the current ones that pay in a trial.

    :param narrow: whether wide values may go through a value table.
    :param may_overflow: whether tables have proved too small for these frames.
    :param is_eager: whether to part pictures for the sake of speed. Groups would take decoding away from a GPU.
    """
    bounds = sorted({*likely, *current})

    @cache
    def size(start: int, stop: int) -> float:
        # A few frames of several pictures often fit in a table that a whole game would overflow.
        is_mixed = any(start < bound < stop for bound in likely)
        barred: list[type[Transform]] = []
        if is_mixed and (may_overflow or stop - start != _COLOURS):
            barred.append(ColourTable)
        if not narrow or (is_mixed and may_overflow):
            barred.append(ValueTable)
        return size_under_auto(frames[:, start:stop], barred)

    def total(groups: Bounds) -> float:
        return sum(size(start, stop) + _GROUP_BYTES for start, stop in pairwise(groups))

    def should_join(*groups: int) -> bool:
        return total((groups[0], groups[-1])) < _TO_JOIN * total(groups)

    # From left to right, each picture may join the group before it. In the end, all may still do better as one.
    starts = [0]
    for start, stop in pairwise(bounds[1:]):
        if not should_join(starts[-1], start, stop):
            starts.append(start)
    if len(starts) > 2 and should_join(*starts, bounds[-1]):
        starts = [0]
    best = (*starts, bounds[-1])

    # A few pictures are parted even for no gain in size. Many, such as a softmax's, would be regrouped without end.
    parts_a_few = best == likely and len(current) < len(best) <= _FEW_PICTURES + 1
    if (parts_a_few and is_eager) or total(best) + _GROUP_BYTES * len(current) < _TO_CHANGE * total(current):
        return best
    return current


def channels_in_words(start: int, stop: int) -> str:
    if stop - start == 1:
        return f"channel {start}"
    return f"channels {start}–{stop - 1}"
