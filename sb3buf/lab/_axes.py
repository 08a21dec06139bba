"""Which axes of an array count its steps and its envs. They are stated, or the shape leaves one reading."""

from collections.abc import Sequence

from sb3buf.storage.keys import Shape

MOST_CHANNELS = 4  # a longer last axis is taken for the width
_LETTERS = "T (time), E (envs or episodes), S (stack), C (channels), H (height) and W (width)"


def stated_letters(axes: str, shape: Shape) -> str:
    """A letter for each axis. ``axes`` has them all, or only a leading ``T`` and ``E``; the others get a dot."""
    letters = axes.upper()
    known = set(letters) & set("TESCHW")
    is_lead = known <= set("TE") and 0 < len(letters) <= len(shape)
    if len(known) < len(letters) or not (is_lead or len(letters) == len(shape)):
        raise ValueError(
            f"axes {axes!r} do not fit shape {shape}: give {len(shape)} different letters of {_LETTERS}. "
            "If T and E come first, those alone will do"
        )
    return letters.ljust(len(shape), ".")


def only_reading(shape: Shape, beside: Sequence[Shape], is_part: bool) -> str:
    """The leading axes of a shape that has one reading. For any other, an error lists the readings.

    :param beside: the shapes of the actions, rewards and flags that come with the array.
    :param is_part: the array is one of several, each of which is an episode or a step.
    """
    may_be_step = () in beside or (len(shape) == 3 and shape[-1] <= MOST_CHANNELS)
    # An observation may have one step more than the others.
    beside = [other for other in beside if other and shape[0] - other[0] in (0, 1)]
    if len(shape) <= 2:
        may_have_envs = all(other[1:2] == shape[1:] for other in beside)
    else:
        may_have_envs = any(_may_share(shape[1], other[1]) for other in beside if other[1:])

    if len(shape) == 5 and shape[1] == 1:
        return "TE"
    needed = 1 if len(shape) < 5 else 2  # beside so many axes, lone rewards may be those of whole episodes
    if len(shape) == 1 or (len(beside) >= needed and not may_have_envs):
        return "T"
    if not beside:
        is_picture = len(shape) == 3 and shape[-1] > MOST_CHANNELS
        has_channels = len(shape) == 4 and (shape[-1] <= MOST_CHANNELS or shape[1] == 1)
        if is_part and not may_be_step:
            return "T"
        if not is_part and (is_picture or has_channels):
            return "T"

    first, second = shape[:2]
    raise ValueError(
        f"the axes of shape {shape} are ambiguous; say which with --axes (axes= in Python): T for {first} steps of "
        f"{shape[1:]}, TE for {first} steps of {second} envs, or ET for {first} episodes or envs of {second} steps. "
        "If it is one image, give a letter for each axis, as in HWC. If each of several arrays is one step, put a T "
        "before those, as in THWC"
    )


def _may_share(length: int, other: int) -> bool:
    """Whether an axis of the frames and one of another array may count the same envs or steps."""
    return length == other > 1 or length - 1 == other > MOST_CHANNELS
