"""Lossless codecs: frames to bytes and back."""

from sb3buf.codecs.contract import Batch, Codec, Context, Encoder, FrameType, Traits
from sb3buf.codecs.registry import get, names, register

__all__ = ["Batch", "Codec", "Context", "Encoder", "FrameType", "Traits", "get", "names", "register"]
