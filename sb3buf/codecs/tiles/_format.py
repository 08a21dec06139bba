"""The numbers of the ``tiles`` format, which docs/format.md specifies. Changing one makes another format.

A *map* has a tile's id for each position of a frame. A record is a list of *tokens*, each of which puts an id at a
position. A keyframe's first token instead names a *backdrop*: a whole map in the dictionary, from which to start.
A short token lacks an id's top bit. That bit is the *page*, which a token with the ``page_position`` turns.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sb3buf._kernels.jit import helper

TILE = 16  # the bytes of a tile, and of an entry of the dictionary
SECOND_PAGE = 1 << 15  # the bit of an id for which a short token has no room

Corners: TypeAlias = NDArray[np.int32]  # for each position, where its tile starts in the frame
Geometry: TypeAlias = tuple[int, int, Corners]  # a frame's size in bytes, its width, and its corners


class TokenFormat(NamedTuple):
    """A token has a position in its low bits, and a number in the others."""

    size: int  # in bytes
    position_bits: int
    page_position: int  # all of those bits, so it also serves as their mask


SHORT_TOKENS = TokenFormat(3, 9, 511)
LONG_TOKENS = TokenFormat(4, 16, 65535)


@helper
def token_format(positions: int) -> TokenFormat:
    if positions <= SHORT_TOKENS.page_position:
        return SHORT_TOKENS
    return LONG_TOKENS
