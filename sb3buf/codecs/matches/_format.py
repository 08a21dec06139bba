"""The numbers of the ``matches`` format, which docs/format.md explains. Changing one makes another format."""

from typing import NamedTuple

from sb3buf._kernels.jit import Bytes, helper
from sb3buf._kernels.words import fill, store32

HEADER = 12  # four 24-bit numbers: how many tokens, words and literals, and where the palette starts
PLAIN_LITERALS = 0xFFFFFF  # in place of a palette's start: the literals have no codes
NO_PALETTE = 0xFFFFFE
MARGIN = 128  # bytes of the dictionary that follow anything that a record uses

# A token has a count of literals in bits 0 to 2, a source in bits 3 to 8, and a length in the rest.
MANY_LITERALS = 7  # a word has the count
LONG_MATCH = 127  # a word has the length
NEIGHBOURS = 5  # sources below this are neighbours; from here on they repeat an earlier displacement
NEW_SOURCE = 32  # from here on, they and a word give a place

# A literal's code. Below the first of these it is a step from the literal before, and above the last a recent colour.
FROM_PALETTE = 64
WHOLE_COLOUR = 80
RECENT_COLOURS = 255 - WHOLE_COLOUR
PALETTE_BITS = 12
PALETTE_SIZE = 1 << PALETTE_BITS


class Geometry(NamedTuple):
    """A frame as pixels."""

    depth: int  # the bytes of a pixel
    width: int  # the pixels of a row
    area: int  # and those of the frame


@helper
def start_displacements(displacements: Bytes, geometry: Geometry) -> None:
    """Begin a record's list of displacements, which are 32-bit numbers of bytes, with NEW_SOURCE of them.

    The neighbours come first. Zeros follow, which are never valid, so that every source finds something in the list.
    """
    depth, width, _ = geometry
    fill(displacements, 0, 0, 4 * NEW_SOURCE)
    for number, distance in enumerate((width, 1, width - 1, width + 1, 2 * width)):
        store32(displacements, 4 * number, -distance * depth)
