"""The store behind every buffer. It needs neither torch nor SB3."""

from sb3buf.codecs.contract import FormatError
from sb3buf.codecs.options import find_buffer_dtypes
from sb3buf.storage.array import CompressedArray
from sb3buf.storage.budget import MemoryLimitError

__all__ = ["CompressedArray", "FormatError", "MemoryLimitError", "find_buffer_dtypes"]
