"""The store behind every buffer. It needs neither torch nor SB3."""

from sb3buf.codecs._base import FormatError
from sb3buf.storage._array import CompressedArray
from sb3buf.storage._budget import MemoryLimitError
from sb3buf.storage._options import find_buffer_dtypes

__all__ = ["CompressedArray", "FormatError", "MemoryLimitError", "find_buffer_dtypes"]
