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
    readings = [
        f"T{_frame_letters(shape[1:])} for {first} steps of {shape[1:]}",
        f"TE{_frame_letters(shape[2:])} for {first} steps of {second} envs",
        f"ET{_frame_letters(shape[2:])} for {first} episodes or envs of {second} steps",
    ]
    if is_part and not beside:
        readings[1:] = [f"T{_frame_letters(shape)} if each array is one step"]
    elif len(shape) <= 3 and not beside:
        readings.append(f"{_frame_letters(shape)} for one image")
    raise ValueError(
        f"the axes of shape {shape} are ambiguous; say which with --axes (axes= in Python): {', or '.join(readings)}"
    )


def _may_share(length: int, other: int) -> bool:
    """Whether an axis of the frames and one of another array may count the same envs or steps."""
    return length == other > 1 or length - 1 == other > MOST_CHANNELS


def _frame_letters(shape: Shape) -> str:
    """The likely letters of one frame, or none if it has more axes than there are letters."""
    if len(shape) <= 2:
        return "HW"[2 - len(shape) :]
    if len(shape) > 4:
        return ""
    if shape[-1] > MOST_CHANNELS:
        return "SCHW"[-len(shape) :]
    if len(shape) == 4 and shape[-2] <= MOST_CHANNELS:
        return "HWCS"
    return "SHWC"[-len(shape) :]
