"""The numbers of the ``matches`` format, which docs/format.md explains. Changing one makes another format."""

from typing import NamedTuple

HEADER = 12  # four 24-bit numbers: how many tokens, words and literals, and where the palette starts
PLAIN_LITERALS, NO_PALETTE = 0xFFFFFF, 0xFFFFFE  # in place of a palette's start
MARGIN = 128  # bytes of the dictionary that follow anything that a record uses

# A token: literals in bits 0 to 2, a source in bits 3 to 8, a length in the rest. Full fields call for a word.
MANY_LITERALS, LONG_MATCH = 7, 127
NEIGHBOURS, NEW_SOURCE = 5, 32  # sources between these two repeat an earlier displacement
REMEMBERED = NEW_SOURCE - NEIGHBOURS

# A literal's code: below the first of these, a step from the literal before; above the last, a recent colour.
FROM_PALETTE, WHOLE_COLOUR = 64, 80
RECENT_COLOURS = 255 - WHOLE_COLOUR
PALETTE_BITS = 12
PALETTE_SIZE = 1 << PALETTE_BITS


class Geometry(NamedTuple):
    """A frame as pixels."""

    depth: int  # the bytes of a pixel
    width: int  # the pixels of a row
    area: int  # and those of the frame
