"""Lossless codecs: frames to bytes and back."""

from sb3buf.codecs._base import Codec
from sb3buf.codecs._registry import get, names, register

__all__ = ["Codec", "get", "names", "register"]
