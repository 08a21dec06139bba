"""What travels between RayVecEnv and its actors. It goes as bytes, since Ray would hand over read-only arrays."""

import io
import pickle
from typing import Any

import numpy as np
import zstandard
from ray import cloudpickle

from sb3buf import codecs

_CODEC = codecs.get("auto")
_SMALLEST_ENCODED = 256  # bytes


class _Pickler(cloudpickle.CloudPickler):
    """Encodes every large array, be it an observation, a terminal one, a rendered image or part of an info."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and obj.dtype.kind in "biuf" and obj.nbytes >= _SMALLEST_ENCODED:
            return _decode, (_CODEC.encode(obj), obj.shape, obj.dtype.str)
        return super().reducer_override(obj)


def _decode(data: bytes, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return _CODEC.decode(data, np.empty(shape, dtype))


def _dumps(message: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(message)
    return file.getvalue()


def sample_messages() -> bytes:
    """A typical step, both ways. The driver makes this and gives it to its actors, so that all have the same."""
    frames = np.zeros((2, 1, 16, 16), np.uint8)
    request = "step", [(0, np.zeros(6, np.int64)), (1, np.ones(6, np.int64)), (2, np.int64(0))]
    return _dumps(request) + _dumps([({None: frame}, 0.0, {"TimeLimit.truncated": False}, None) for frame in frames])


class Messages:
    """Pickles, compressed against a sample, because a pickle's own words take as much room as a mask does."""

    def __init__(self, sample: bytes) -> None:
        dictionary = zstandard.ZstdCompressionDict(sample, zstandard.DICT_TYPE_RAWCONTENT)
        self._compressor = zstandard.ZstdCompressor(dict_data=dictionary)
        self._decompressor = zstandard.ZstdDecompressor(dict_data=dictionary)
        self.sample = sample

    def pack(self, message: Any) -> bytes:
        return self._compressor.compress(_dumps(message))

    def unpack(self, data: bytes) -> Any:
        return pickle.loads(self._decompressor.decompress(data))
